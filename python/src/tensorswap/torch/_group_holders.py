"""Finds and names the models, optimizers and parameters among the holders, which are `sync_state`'s arguments."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from ._group_sharding import local_of
from ._shards import is_dtensor
from ._update_names import unwrapped

Path = tuple[Any, ...]
"""The keys that lead from the list of holders to a value."""

_WEIGHT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_INNER_DDP = re.compile(r"(?<![^.])module\.")


@lru_cache(maxsize=16)
def _shared_names(names: tuple[str, ...]) -> Sequence[str]:
    # A model may call a part of its own `module`, and two of its names must not become one.
    for spelled in ([unwrapped(_INNER_DDP.sub("", name)) for name in names], [unwrapped(name) for name in names]):
        if len(set(spelled)) == len(names):
            return spelled
    return names


def shared_names(names: Collection[str]) -> Sequence[str]:
    """A model's names as all workers spell them, whichever wrappers each has, such as `torch.compile` and DDP."""
    return _shared_names(tuple(names))


def by_shared_name(named: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(shared_names(named), named.values(), strict=True))


def parts_of(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each model, optimizer and tensor. No `state_dict` is called, so those inside other objects are not found."""
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer | torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from parts_of(item, (*path, key))
    elif isinstance(value, list | tuple):
        for at, item in enumerate(value):
            # Loading may replace a whole list, so its tensors need not be alike on two workers.
            if not isinstance(item, torch.Tensor):
                yield from parts_of(item, (*path, at))


def optimized_by(optimizer: torch.optim.Optimizer, path: Path) -> Iterator[tuple[Path, torch.Tensor, str | None]]:
    """Each parameter with its path, and its name if the optimizer was given names."""
    for number, group in enumerate(optimizer.param_groups):
        names = shared_names(group.get("param_names", ()))
        for at, parameter in enumerate(group["params"]):
            yield (*path, "param_groups", number, at), parameter, names[at] if at < len(names) else None


def parameters_of(holders: Sequence[Any]) -> list[torch.Tensor]:
    """Each parameter once, if this rank holds plain floats of it. Each worker keeps its own buffers."""
    found: list[torch.Tensor] = []
    for _, part in parts_of(holders):
        if isinstance(part, torch.nn.Module):
            found += part.parameters()
        elif isinstance(part, torch.optim.Optimizer):
            found += (parameter for group in part.param_groups for parameter in group["params"])
        elif isinstance(part, torch.nn.Parameter):
            found.append(part)
    return [parameter for parameter in {id(each): each for each in found}.values() if _is_plain(parameter)]


def _is_plain(tensor: torch.Tensor) -> bool:
    tensor = local_of(tensor) if is_dtensor(tensor) else tensor
    if torch.nn.parameter.is_lazy(tensor) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return (
        tensor.dtype in _WEIGHT_DTYPES and tensor.layout == torch.strided and not tensor.is_meta and tensor.numel() > 0
    )
