"""How the ranks of a site hold a tensor: each a shard of a DTensor, or else each a replica of a plain one."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from .._errors import TensorSwapError
from ._group_site import Site
from ._shards import is_dtensor

_PLACEMENT_FIELDS = {
    "Replicate": (),
    "Shard": ("dim",),
    "_StridedShard": ("dim", "split_factor"),
    "Partial": ("reduce_op",),
}


@dataclass(frozen=True)
class Sharding:
    replicas: tuple[int, ...]
    """The ranks of the site that hold the same elements as this one, which is among them."""
    text: str
    """It is the same on all ranks."""


def local_of(tensor: Any) -> torch.Tensor:
    """The values that this rank holds. They share the tensor's memory."""
    if is_dtensor(tensor):
        with torch.no_grad():
            tensor = tensor.to_local()
        # Tensor parallelism leaves the results of its collectives to be waited for when they are first used.
        tensor = tensor.wait() if hasattr(tensor, "wait") else tensor
    return tensor.detach()  # type: ignore[no-any-return]


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass, FSDP2 may leave whole copies of the parameters where the shards were."""
    if kind := getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None):
        for module in model.modules():
            if isinstance(module, kind):
                module.reshard()


def _placements_of(tensor: Any) -> list[tuple[str, dict[str, Any]]]:
    kinds = [(type(each).__name__, each) for each in tensor.placements]
    return [(kind, {field: getattr(each, field) for field in _PLACEMENT_FIELDS.get(kind, ())}) for kind, each in kinds]


def _text_of(tensor: Any) -> str:
    spelled = [f"{kind}({', '.join(map(str, fields.values()))})" for kind, fields in _placements_of(tensor)]
    return f"{', '.join(spelled)} on a mesh of {list(tensor.device_mesh.shape)}"


def shard_text(tensor: Any) -> str:
    """Ranks of two sites hold the same elements of a DTensor if this, and its shape, are the same on both."""
    return f"{_text_of(tensor)} at {list(tensor.device_mesh.get_coordinate() or ())}"


def operand_text(tensor: Any) -> str:
    """What a round compares of a tensor whose shard or part it is given."""
    return f"{list(tensor.shape)} " + (f"as {shard_text(tensor)}" if is_dtensor(tensor) else "and not sharded")


@lru_cache(maxsize=256)
def _replicas(mesh: Any, is_sharded: tuple[bool, ...], site_ranks: tuple[int, ...]) -> tuple[int, ...] | None:
    """None unless the site consists of meshes like this one, as it does of the slices of a larger mesh."""
    ranks = mesh.mesh.cpu()
    offsets = ranks - ranks.min()
    if mesh.get_coordinate() is None or not set(ranks.flatten().tolist()) <= set(site_ranks):
        return None
    own = tuple(at if cut else slice(None) for at, cut in zip(mesh.get_coordinate(), is_sharded, strict=True))
    rest, found, has_own = set(site_ranks), [], False
    while rest:
        twin = offsets + min(rest)
        if not (taken := set(twin.flatten().tolist())) <= rest:
            return None
        rest -= taken
        has_own |= torch.equal(twin, ranks)
        found += twin[own].flatten().tolist()
    return tuple(sorted(map(site_ranks.index, found))) if has_own else None


def _foreign_mesh(site: Site, name: str, tensor: Any) -> TensorSwapError:
    ranks = sorted(tensor.device_mesh.mesh.flatten().tolist())
    return TensorSwapError(
        "BAD_ARGUMENT",
        f"{name} is a DTensor on the ranks {ranks}, but this site is the ranks {site.global_ranks}; "
        "give join, as site, the process group of exactly the ranks that share the model",
    )


def sharding_of(site: Site, name: str, tensor: Any) -> Sharding:
    if not is_dtensor(tensor):
        return Sharding(tuple(range(site.size)), "not sharded")
    if not site.is_given:
        advice = "call join(ticket, site=dist.group.WORLD) on every rank of the job, after init_process_group"
        raise TensorSwapError("BAD_ARGUMENT", f"{name} is a DTensor, but this worker joined without a site; {advice}")
    kinds = [type(each).__name__ for each in tensor.placements]
    if unknown := [kind for kind in kinds if kind not in _PLACEMENT_FIELDS]:
        raise TensorSwapError("BAD_ARGUMENT", f"{name} is placed as {unknown[0]}; redistribute it first")
    is_sharded = tuple("dim" in _PLACEMENT_FIELDS[kind] for kind in kinds)
    if (replicas := _replicas(tensor.device_mesh, is_sharded, tuple(site.global_ranks))) is None:
        raise _foreign_mesh(site, name, tensor)
    return Sharding(replicas, _text_of(tensor))


def check_meshes(site: Site, named: Mapping[str, object]) -> None:
    """Some of a model's DTensors may be on slices of its mesh. If all are, the site is more than one job."""
    sharded: dict[str, Any] = {name: tensor for name, tensor in named.items() if is_dtensor(tensor)}
    for name, tensor in sharded.items():
        sharding_of(site, name, tensor)
    if sharded and all(tensor.device_mesh.size() < site.size for tensor in sharded.values()):
        raise _foreign_mesh(site, *next(iter(sharded.items())))


def _mesh_facts(mesh: Any) -> list[Any]:
    """Its shape and this rank's place, and then what tells two slices of one mesh apart."""
    offsets = (mesh.mesh - mesh.mesh.min()).tolist()
    return [list(mesh.shape), list(mesh.get_coordinate()), list(mesh.mesh_dim_names or ()), offsets]


def outline_of(tensor: Any) -> list[Any]:
    """All of a DTensor but its values, as JSON."""
    return [_mesh_facts(tensor.device_mesh), _placements_of(tensor), list(tensor.shape), list(tensor.stride())]


def meshes_of(values: Iterable[Any]) -> list[tuple[Any, list[Any]]]:
    """The meshes of the DTensors among the values, for `rebuilt`."""
    meshes = dict.fromkeys(value.device_mesh for value in values if is_dtensor(value))
    return [(mesh, _mesh_facts(mesh)) for mesh in meshes]


def rebuilt(name: str, local: torch.Tensor, outline: Sequence[Any], meshes: Sequence[tuple[Any, list[Any]]]) -> Any:
    """A DTensor from another site's shard, on the one of this rank's meshes that is most like the sender's."""
    theirs, placements, shape, stride = outline
    fitting = [(mesh, facts) for mesh, facts in meshes if facts[:2] == theirs[:2]]
    if not fitting:
        raise ValueError(f"{name} is a DTensor on a mesh of {theirs[0]}, and here nothing is on such a mesh")
    mesh, _ = max(fitting, key=lambda each: (each[1][2] == theirs[2], each[1][3] == theirs[3]))
    # Importing it takes a second, which a job without DTensors must not pay.
    from torch.distributed.tensor import DTensor, placement_types

    kinds = {kind: getattr(placement_types, kind) for kind in _PLACEMENT_FIELDS}
    placed = [kinds[kind](**fields) for kind, fields in placements]
    return DTensor.from_local(local, mesh, placed, run_check=False, shape=torch.Size(shape), stride=tuple(stride))
