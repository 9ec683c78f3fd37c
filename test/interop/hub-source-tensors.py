"""Prints the SHA-256 of each tensor that an early read of a model yields, and of each that safetensors reads from a file."""

import hashlib
import json
import sys

import torch
from safetensors.torch import load_file
from tensorswap.torch import iter_weights


def described(tensors):
    return {
        name: [str(t.dtype), list(t.shape), hashlib.sha256(t.flatten().view(torch.uint8).numpy()).hexdigest()]
        for name, t in tensors
    }


model, path = sys.argv[1:]
found = {"early": described(iter_weights(model, early=True)), "reference": described(load_file(path).items())}
print(json.dumps({"event": "tensors", **found}))
