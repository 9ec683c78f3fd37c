"""A version's tensors as a list of steps, so that their names and shapes are known before any is computed."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._errors import TensorSwapError
from ._channel_files import TensorSpec, spec_of
from ._shards import is_dtensor

Tensors = dict[str, torch.Tensor]
# Gives the dtype in which a tensor of that name and dtype is published.
Cast = Callable[[str, torch.dtype], torch.dtype]


class Input(NamedTuple):
    """One of the trainer's tensors, which may be a DTensor, and the dtype in which a step wants the whole of it."""

    name: str
    tensor: torch.Tensor
    dtype: torch.dtype


@dataclass
class Step:
    """`make` is given the inputs whole. It must not change them, since they may be the trainer's own."""

    inputs: list[Input]
    outputs: dict[str, TensorSpec]
    make: Callable[[Sequence[torch.Tensor]], Tensors]


def cast_to(dtype: torch.dtype | None, is_kept: Callable[[str], object] = lambda _: False) -> Cast:
    """Floats of one byte are quantized values, which mean nothing without their scales, so they stay as they are."""
    return lambda name, own: (
        dtype if dtype and own.is_floating_point and own.itemsize > 1 and not is_kept(name) else own
    )


def checked_spec(name: str, tensor: torch.Tensor) -> TensorSpec:
    if hasattr(tensor, "ds_id"):
        problem = f"{name} is partitioned by DeepSpeed ZeRO-3, so this rank does not have its values"
        raise TensorSwapError("BAD_ARGUMENT", f"{problem}; publish the folder that DeepSpeed saves")
    if not is_dtensor(tensor):
        return spec_of(name, tensor)
    return TensorSpec(spec_of(name, tensor._local_tensor).dtype, tuple(tensor.shape))  # type: ignore[attr-defined]


def plain_step(name: str, tensor: torch.Tensor, cast: Cast) -> Step:
    own = checked_spec(name, tensor)
    spec = TensorSpec(cast(name, own.dtype), own.shape)
    return Step([Input(name, tensor, spec.dtype)], {name: spec}, lambda whole: {name: whole[0]})


def joined(steps: Sequence[Step]) -> Step:
    def make(whole: Sequence[torch.Tensor]) -> Tensors:
        made: Tensors = {}
        for step in steps:
            made |= step.make(whole[: len(step.inputs)])
            whole = whole[len(step.inputs) :]
        return made

    outputs = {name: spec for step in steps for name, spec in step.outputs.items()}
    return steps[0] if len(steps) == 1 else Step([each for step in steps for each in step.inputs], outputs, make)


def memory_of(tensors: Iterable[torch.Tensor]) -> Hashable:
    """A key that is equal for tied tensors. A DTensor's shard may be empty on one rank only, so its identity counts."""
    return frozenset(
        id(each) if is_dtensor(each) or each.numel() == 0 else (each.device, each.data_ptr(), each.nbytes)
        for each in tensors
    )
