"""Checks the tensors of a round. One that could not take its result is refused before the round starts."""

from collections.abc import Mapping
from typing import Any

import torch

from .._errors import TensorSwapError
from ._dtypes import DTYPES
from ._group_state import problem_with
from ._shards import is_dtensor

Tensors = torch.Tensor | Mapping[str, torch.Tensor]

_REDUCED = {DTYPES[name]: name for name in ("F32", "F16", "BF16", "F64", "I32", "I64")}
# safetensors counts the elements of F4 differently from torch.
_MOVED = {dtype: name for name, dtype in DTYPES.items() if name != "F4"}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def by_name(call: str, tensors: object) -> Mapping[str, torch.Tensor]:
    if isinstance(tensors, torch.Tensor):
        return {"tensor": tensors}
    if isinstance(tensors, Mapping):
        return tensors
    raise TensorSwapError("BAD_ARGUMENT", f"{call} takes a tensor or a dict of them, not {type(tensors).__name__}")


def storages_of(named: Mapping[str, object]) -> set[int]:
    """The addresses of the tensors' storages. It passes over values that a round would refuse."""
    dense = (each for each in named.values() if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return {each.untyped_storage().data_ptr() for each in dense if not is_dtensor(each)} - {0}


def _is_expanded(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    return any(size > 1 and step == 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _refusal(name: object, problem: str) -> TensorSwapError:
    return TensorSwapError("BAD_ARGUMENT", f"the tensor {name!r} {problem}")


def _checked(name: object, tensor: object, is_written: bool) -> torch.Tensor:
    if not isinstance(name, str):
        problem = "needs a string as its name"
    elif not isinstance(tensor, torch.Tensor):
        problem = f"must be a torch.Tensor, not {type(tensor).__name__}"
    elif found := problem_with(tensor):
        problem = found
    elif tensor.layout != torch.strided:
        problem = "is sparse, and a round takes only dense data"
    elif is_written and _is_expanded(tensor):
        problem = "is expanded, so its elements cannot each take a result; clone it"
    else:
        return tensor
    raise _refusal(name, problem)


def describe_reduced(name: object, given: object) -> dict[str, Any]:
    """The name, dtype and shape of a tensor of an all-reduce."""
    tensor = _checked(name, given, is_written=True)
    if tensor.dtype not in _REDUCED:
        reduced = "float32, float16, bfloat16, float64, int32 and int64"
        raise _refusal(name, f"is {tensor.dtype}, and only {reduced} are reduced")
    return {"name": name, "dtype": _REDUCED[tensor.dtype], "shape": list(tensor.shape)}


def describe_moved(name: object, given: object, is_written: bool) -> dict[str, Any]:
    """The same for a broadcast or a gather. A dtype that safetensors lacks counts as its bytes."""
    tensor = _checked(name, given, is_written)
    if tensor.dtype in _MOVED:
        return {"name": name, "dtype": _MOVED[tensor.dtype], "shape": list(tensor.shape)}
    return {"name": name, "dtype": "U8", "shape": [*tensor.shape, tensor.element_size()]}


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which every device copies without touching a NaN's payload."""
    integers = _INTEGERS.get(tensor.element_size())
    # A lazy conjugate or negation does not hold its own values, so only a copy of its dtype gives them.
    if integers is None or tensor.is_conj() or tensor.is_neg():
        return tensor
    return tensor.detach().view(integers)
