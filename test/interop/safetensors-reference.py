"""Writes or reads files with the reference implementation of safetensors."""

import json
import sys
from pathlib import Path

import numpy as np

# isort: split
from safetensors import SafetensorError, TensorSpec, deserialize, serialize_file


def write(path, tensors, metadata):
    buffers = [np.frombuffer(bytes.fromhex(t["hex"]), np.uint8) for t in tensors]
    specs = {
        tensor["name"]: TensorSpec(
            dtype=tensor["dtype"],
            shape=tensor["shape"],
            data_ptr=buffer.ctypes.data,
            data_len=buffer.nbytes,
        )
        for tensor, buffer in zip(tensors, buffers, strict=True)
    }
    serialize_file(specs, path, metadata)


def read(path):
    """Returns the file's tensors sorted by name, or None if it is refused."""
    try:
        tensors = deserialize(Path(path).read_bytes())
    except SafetensorError:
        return None
    return [
        {"name": name, "dtype": t["dtype"], "shape": t["shape"], "hex": t["data"].hex()}
        for name, t in sorted(tensors, key=lambda item: item[0].encode("utf-16-be"))
    ]


request = json.load(sys.stdin)
if "write" in request:
    write(**request["write"])
json.dump([read(path) for path in request["read"]], sys.stdout)
