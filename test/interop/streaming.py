"""Reads tensors with the reference reader, and runs the example's network with NumPy."""

import hashlib
import json
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from safetensors import deserialize

request = json.load(sys.stdin)
if request["job"] == "read":
    result = {
        name: [tensor["dtype"], tensor["shape"], hashlib.sha256(tensor["data"]).hexdigest()]
        for path in request["paths"]
        for name, tensor in deserialize(Path(path).read_bytes())
    }
elif request["job"] == "slice":
    tensor = load_file(request["path"])[request["name"]]
    part = np.take(tensor, range(request["start"], request["end"]), axis=request["dim"])
    result = [list(part.shape), hashlib.sha256(part.tobytes()).hexdigest()]
else:
    random = np.random.default_rng(0)
    widths = [300, 1100, 640, 7, 900, 500, 64, 256, 256, 128, 96, 10]
    weights = [random.normal(0, (2 / i) ** 0.5, (o, i)).astype(np.float32) for i, o in pairwise(widths)]
    save_file({f"layers.{layer}.weight": weight for layer, weight in enumerate(weights)}, request["path"])
    values = np.sin(np.arange(4 * widths[0])).astype(np.float32).reshape(4, -1)
    for layer, weight in enumerate(weights):
        values = np.einsum("bi,oi->bo", np.maximum(values, 0) if layer else values, weight)
    result = values.ravel().tolist()
json.dump(result, sys.stdout)
