"""An optimizer may keep master weights in its state, and set the model from them in each step.

They must move with an outer step, or the next inner step would undo it. torch has no name for them, so they are found
by their values.
"""

from collections.abc import Iterable, Sequence

import torch

from .._group_sharding import local_of

_SAMPLE_LENGTH = 256

Masters = dict[int, list[torch.Tensor]]
"""This rank's shards of them, by the `id` of their parameter."""


def _is_like(value: object, parameter: object) -> bool:
    if not isinstance(value, torch.Tensor) or not isinstance(parameter, torch.Tensor) or value.is_sparse:
        return False
    is_float = value.is_floating_point() and parameter.is_floating_point()
    return is_float and value.shape == parameter.shape and value.element_size() >= max(4, parameter.element_size())


def _are_copies(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """Whether the values round to their parameters, up or down. Zeros alone would match unused moments too."""
    device = pairs[0][0].device
    values, weights = (
        torch.cat([local_of(each).reshape(-1)[:_SAMPLE_LENGTH].to(device, torch.float32) for each in tensors])
        for tensors in zip(*((value, parameter) for parameter, value in pairs), strict=True)
    )
    coarsest = max((torch.finfo(parameter.dtype) for parameter, _ in pairs), key=lambda info: info.eps)
    return bool(weights.any()) and torch.allclose(values, weights, rtol=coarsest.eps, atol=coarsest.tiny)


def masters_in(optimizers: Iterable[torch.optim.Optimizer]) -> Masters:
    """A key of the state holds master weights if it has a copy of each parameter that has the key."""
    masters: Masters = {}
    for optimizer in optimizers:
        by_key: dict[object, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for parameter, state in optimizer.state.items():
            for key, value in state.items() if isinstance(state, dict) else ():
                if _is_like(value, parameter) and parameter.ndim:
                    by_key.setdefault(key, []).append((parameter, value))
        for key, pairs in by_key.items():
            if _are_copies(pairs):
                for parameter, state in optimizer.state.items():
                    if isinstance(state, dict) and _is_like(state.get(key), parameter):
                        masters.setdefault(id(parameter), []).append(local_of(state[key]))
    return masters


def take_out(masters: Iterable[torch.Tensor], weights: torch.Tensor) -> None:
    """Leaves the low bits that only a master has."""
    for master in masters:
        master.sub_(weights.to(master.device))


def put_in(masters: Iterable[torch.Tensor], weights: torch.Tensor) -> None:
    """Low bits that would round a master to another value are dropped, so that it is found again."""
    for master in masters:
        new = weights.to(master.device)
        master.copy_(torch.where(master.add_(new).to(new.dtype) == new, master, new))
