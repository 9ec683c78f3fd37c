"""A state dict as a safetensors file, and back."""

import ctypes
import json
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._errors import TensorSwapError, disk_error
from ._dtypes import DTYPES, tensor_over

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def _describe(name: object, tensor: object) -> dict[str, Any]:
    if not isinstance(name, str) or name == "__metadata__":
        raise TensorSwapError("BAD_ARGUMENT", f"{name!r} cannot be the name of a tensor")
    if not isinstance(tensor, torch.Tensor):
        raise TensorSwapError("BAD_ARGUMENT", f"{name} is a {type(tensor).__name__}, and not a tensor")
    if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "__tensor_flatten__"):
        raise TensorSwapError("BAD_ARGUMENT", f"{name} is meta, sparse or sharded; publish a whole, dense tensor")
    if tensor.dtype not in _NAMES:
        raise TensorSwapError("UNSUPPORTED_FORMAT", f"{name} is {tensor.dtype}, which safetensors does not have")
    dtype, shape = _NAMES[tensor.dtype], list(tensor.shape)
    # safetensors counts 4-bit values, and torch counts pairs of them.
    return {"dtype": dtype, "shape": [*shape[:-1], 2 * (shape or [1])[-1]] if dtype == "F4" else shape}


def write_file(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Tied tensors are written under each name. Their blocks are the same blocks, so they travel once."""
    header = {name: _describe(name, tensor) for name, tensor in tensors.items()}
    if not header:
        raise TensorSwapError("BAD_ARGUMENT", "the state dict is empty")
    # Wider elements come first, which keeps every tensor aligned.
    names = sorted(header, key=lambda name: -tensors[name].element_size())
    end = 0
    for name in names:
        start, end = end, end + tensors[name].nbytes
        header[name]["data_offsets"] = [start, end]
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    try:
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in names:
                dense = tensors[name].detach().resolve_conj().resolve_neg().cpu().contiguous()
                if dense.nbytes > 0:
                    file.write((ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr()))
    except OSError as error:
        raise disk_error(f"write {path}", error) from None


def map_tensors(folder: Path, listed: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
    """`listed` is the peer's choice of a folder's tensors, with the place of each in its file."""
    files: dict[str, memoryview] = {}
    tensors: dict[str, torch.Tensor] = {}
    for about in listed:
        if about["file"] not in files:
            with (folder / about["file"]).open("rb") as file:
                files[about["file"]] = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        own = files[about["file"]][about["offset"] : about["offset"] + about["byteLength"]]
        if about["offset"] % getattr(DTYPES.get(about["dtype"]), "itemsize", 1):
            own = memoryview(bytearray(own))
        tensors[about["name"]] = tensor_over(own, about["name"], about["dtype"], about["shape"])
    return tensors
