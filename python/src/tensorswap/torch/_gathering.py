"""Brings the trainer's tensors whole to rank 0, one at a time. No other rank receives any of their bytes."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._errors import TensorSwapError
from ._lockstep import Lockstep
from ._shards import Piece, assemble, is_dtensor, pieces_of, placements_of
from ._steps import Input


class _Mesh(NamedTuple):
    """A device mesh of rank 0. Another rank's may be a different slice of the job, and then it sends nothing."""

    writer: tuple[int, ...]
    # The rank in the process group at each coordinate, where the group has one.
    ranks: dict[tuple[int, ...], int]


def layout_of(each: Input) -> str:
    """What the ranks must agree on."""
    tensor: Any = each.tensor
    layout = f"{tensor.dtype} {list(tensor.shape)}"
    if not is_dtensor(tensor):
        return layout
    return (
        f"{layout} as {list(tensor.placements)} on a {tensor.device_mesh.device_type} mesh {tensor.device_mesh.shape}"
    )


class Gatherer:
    """Every rank makes one with the same inputs, and then asks for them in the same order."""

    def __init__(self, lockstep: Lockstep, inputs: Sequence[Input]) -> None:
        self._lockstep = lockstep
        known: dict[int, _Mesh] = {}
        meshes: dict[str, _Mesh] = {}
        for name, tensor, _ in inputs if lockstep.rank == 0 else ():
            if is_dtensor(tensor):
                mesh = tensor.device_mesh  # type: ignore[attr-defined]
                if id(mesh) not in known:
                    known[id(mesh)] = self._describe(name, mesh)
                meshes[name] = known[id(mesh)]
        self._meshes = lockstep.share(meshes)

    def whole(self, each: Input) -> torch.Tensor | None:
        """The tensor in the wanted dtype on rank 0, and None on the others."""
        is_writer = self._lockstep.rank == 0
        if each.name not in self._meshes:
            return each.tensor.detach().to(each.dtype) if is_writer else None
        tensor: Any = each.tensor
        placements, shape = placements_of(each.name, tensor), tuple(tensor.shape)
        pieces = self._pieces_by_rank(each.name, pieces_of(shape, placements, self._meshes[each.name].writer))
        local = tensor.detach().to_local()
        # The result of a collective may still be on its way.
        local = local.wait() if hasattr(local, "trigger_wait") else local
        if (own := pieces.get(self._lockstep.rank)) is not None:
            _check_shard(each.name, tensor, local, own)
        if len(pieces) == 1 or tensor.numel() == 0:
            return local.to(each.dtype).reshape(shape) if is_writer else None
        # The terms of a partial tensor are added up before they are rounded.
        dtype = tensor.dtype if any(placement.reduction for placement in placements) else each.dtype
        device = self._lockstep.device_for(tensor.device_mesh.device_type)
        sent = torch.empty(0, dtype=torch.uint8, device=device)
        if own is not None and own.numel:
            sent = _as_bytes(local.to(dtype).to(device))
        sizes = [0] * len(self._lockstep.global_ranks)
        for rank, piece in pieces.items():
            sizes[rank] = piece.numel * dtype.itemsize
        received = torch.empty(sum(sizes) if is_writer else 0, dtype=torch.uint8, device=device)
        self._lockstep.collect(sent, received, sizes)
        del sent
        return (
            assemble(shape, placements, [*pieces.values()], received.view(dtype)).to(each.dtype) if is_writer else None
        )

    def _describe(self, name: str, mesh: Any) -> _Mesh:
        if (writer := mesh.get_coordinate()) is None:
            raise TensorSwapError("BAD_ARGUMENT", f"{name} is on a device mesh that rank 0 is not part of")
        ours = {number: rank for rank, number in enumerate(self._lockstep.global_ranks)}
        places = zip(itertools.product(*map(range, mesh.shape)), mesh.mesh.flatten().tolist(), strict=True)
        return _Mesh(tuple(writer), {at: ours[number] for at, number in places if number in ours} | {tuple(writer): 0})

    def _pieces_by_rank(self, name: str, pieces: Sequence[Piece]) -> dict[int, Piece]:
        ranks = self._meshes[name].ranks
        if all(piece.coordinate in ranks for piece in pieces):
            return dict(sorted((ranks[piece.coordinate], piece) for piece in pieces))
        if self._lockstep.global_ranks:
            problem = f"{name} has shards on ranks that are not in the Publisher's process_group"
            raise TensorSwapError("BAD_ARGUMENT", f"{problem}; give it a group that has them all")
        advice = "make the Publisher with process_group=dist.group.WORLD, and call it on every rank"
        raise TensorSwapError("BAD_ARGUMENT", f"{name} is a DTensor with shards on other ranks; {advice}")


def _check_shard(name: str, tensor: Any, local: torch.Tensor, piece: Piece) -> None:
    if tuple(tensor.device_mesh.get_coordinate() or ()) != piece.coordinate:
        raise TensorSwapError("BAD_ARGUMENT", f"{name} is on another device mesh here than on rank 0")
    # FSDP2 gives an empty shard one dimension, whatever the tensor has.
    if tuple(local.shape) != piece.shape and (local.numel() or piece.numel):
        shapes = f"{list(local.shape)}, and its placements call for {list(piece.shape)}"
        raise TensorSwapError("SHAPE_MISMATCH", f"the local shard of {name} is {shapes}")


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Every back end can send bytes, and none can send every dtype."""
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    # A single element counts as contiguous with any stride, but can be viewed as bytes only with a stride of 1.
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)
