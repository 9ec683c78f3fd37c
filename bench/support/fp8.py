"""Writes a model's matrices in FP8, each tensor or square block scaled so that its largest weight fills the format."""

import json
import sys

import torch
from safetensors.torch import load_file, save_file

request = json.load(sys.stdin)
dtype = getattr(torch, request["dtype"])
largest = torch.finfo(dtype).max
matrices = {}
for name, weights in load_file(request["from"]).items():
    if weights.dim() != 2:
        continue
    side = request.get("block") or max(weights.shape)
    scaled = weights.clone()
    for rows in scaled.split(side):
        for block in rows.split(side, dim=1):
            block *= largest / block.abs().max()
    matrices[name] = scaled.clamp(-largest, largest).to(dtype)
save_file(matrices, request["to"])
json.dump(None, sys.stdout)
