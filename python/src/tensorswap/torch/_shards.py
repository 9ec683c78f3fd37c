"""Which part of a DTensor each rank holds, and how the parts make up the whole."""

import itertools
import math
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from .._errors import TensorSwapError

_REDUCTIONS = {"sum": torch.add, "avg": torch.add, "product": torch.mul, "max": torch.maximum, "min": torch.minimum}

# Ranges of indices along one dimension, in the order in which a rank stores them.
Runs = tuple[range, ...]


class Placement(NamedTuple):
    """What one dimension of the mesh does to a tensor. With neither `dim` nor `reduction`, it replicates."""

    size: int
    dim: int | None = None
    # A strided shard, as FSDP2 makes over tensor parallelism, takes its share out of each of so many sections.
    sections: int = 1
    reduction: str | None = None


@dataclass(frozen=True)
class Piece:
    coordinate: tuple[int, ...]
    runs: tuple[Runs, ...]
    shape: tuple[int, ...]
    # Whether it is combined with an earlier piece, as the terms of a `Partial` tensor are.
    is_further_term: bool

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def is_dtensor(tensor: object) -> bool:
    # No tensor can be one unless the module has been imported, which takes a second.
    module = sys.modules.get("torch.distributed.tensor") or sys.modules.get("torch.distributed._tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def placements_of(name: str, tensor: Any) -> tuple[Placement, ...]:
    found = []
    for size, each in zip(tensor.device_mesh.shape, tensor.placements, strict=True):
        kind = type(each).__name__
        if size == 1 or each.is_replicate():
            found.append(Placement(size))
        elif kind in ("Shard", "_StridedShard"):
            found.append(Placement(size, each.dim % tensor.ndim, int(getattr(each, "split_factor", 1))))
        elif kind == "Partial" and each.reduce_op in _REDUCTIONS:
            found.append(Placement(size, reduction=each.reduce_op))
        else:
            raise TensorSwapError("UNSUPPORTED_FORMAT", f"{name} is placed as {each!r}; redistribute it first")
    if len({_REDUCTIONS[each.reduction] for each in found if each.reduction}) > 1:
        raise TensorSwapError("UNSUPPORTED_FORMAT", f"{name} is partial in two different ways; redistribute it first")
    return tuple(found)


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """Cuts as `torch.chunk` does, so the last chunks may be short or empty."""
    size = -(-sum(map(len, runs)) // count)
    start, taken = size * index, []
    for run in runs:
        taken.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return tuple(filter(None, taken))


def _piece(shape: Sequence[int], placements: Sequence[Placement], coordinate: tuple[int, ...]) -> Piece:
    runs: list[Runs] = [(range(length),) for length in shape]
    for each, index in zip(placements, coordinate, strict=True):
        if each.dim is not None:
            sections = [_chunk(runs[each.dim], each.sections, at) for at in range(each.sections)]
            runs[each.dim] = tuple(run for section in sections for run in _chunk(section, each.size, index))
    is_further_term = any(each.reduction and index for each, index in zip(placements, coordinate, strict=True))
    return Piece(coordinate, tuple(runs), tuple(sum(map(len, each)) for each in runs), is_further_term)


@lru_cache(maxsize=1024)
def pieces_of(shape: tuple[int, ...], placements: tuple[Placement, ...], writer: tuple[int, ...]) -> tuple[Piece, ...]:
    """The pieces that make up the tensor. Of several replicas, it takes that of the rank at `writer`."""
    choices = [
        range(each.size) if each.dim is not None or each.reduction else [index]
        for each, index in zip(placements, writer, strict=True)
    ]
    return tuple(_piece(shape, placements, coordinate) for coordinate in itertools.product(*choices))


def assemble(
    shape: Sequence[int], placements: Collection[Placement], pieces: Sequence[Piece], received: torch.Tensor
) -> torch.Tensor:
    """`received` has the values of the pieces, one piece after another."""
    reductions = [each for each in placements if each.reduction]
    filled = [piece for piece in pieces if piece.numel]
    if not reductions and all(piece.shape[1:] == tuple(shape[1:]) for piece in filled):
        # Whole rows that came in order are the tensor already, which is the usual case under FSDP2.
        rows = [run for piece in filled for each in piece.runs[:1] for run in each]
        if all(a.stop == b.start for a, b in itertools.pairwise(rows)):
            return received.view(shape)
    whole = received.new_empty(shape)
    parts = zip(pieces, received.split([piece.numel for piece in pieces]), strict=True)
    for piece, values in sorted(parts, key=lambda part: part[0].is_further_term):
        for block in itertools.product(*map(_places, piece.runs)):
            target = whole[tuple(ours for ours, _ in block)]
            source = values.view(piece.shape)[tuple(theirs for _, theirs in block)]
            if piece.is_further_term:
                _REDUCTIONS[str(reductions[0].reduction)](target, source, out=target)  # type: ignore[operator]
            else:
                target.copy_(source)
    terms = math.prod(each.size for each in reductions if each.reduction == "avg")
    return whole if terms == 1 else whole.div_(terms)


def _places(runs: Runs) -> list[tuple[slice, slice]]:
    """Where each run is in the whole tensor, and where it is in the piece."""
    ends = itertools.accumulate(map(len, runs))
    return [(slice(run.start, run.stop), slice(end - len(run), end)) for run, end in zip(runs, ends, strict=True)]
