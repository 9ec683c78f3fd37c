"""Loads another worker's state. Afterwards the holders have it bit for bit, or else they are as they were."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch

from .._errors import TensorSwapError
from ._group_holders import Path, by_shared_name, optimized_by, parts_of, shared_names
from ._group_sharding import check_meshes, local_of, meshes_of, rebuilt
from ._group_site import Site
from ._group_state import (
    Holder,
    Received,
    Shard,
    Stateful,
    Strides,
    dense_strides,
    fingerprint_of,
    kind_of,
    leaves_of,
    problem_in_state,
    spelled,
    unsendable,
)
from ._shards import is_dtensor


def layout_of(holders: Sequence[Holder], site: Site) -> dict[str, str]:
    """What loading cannot change, and so must be alike on two workers: parameters, and optimizers' rules and orders."""
    layout = {"the count of holders": str(len(holders))}
    parts = list(parts_of(holders))
    tensors = [(path, part) for path, part in parts if isinstance(part, torch.Tensor)]
    for path, part in parts:
        if isinstance(part, torch.nn.Module):
            tensors += (((*path, name), each) for name, each in by_shared_name(dict(part.named_parameters())).items())
    # A tensor that stands in two places has one name, however the holders are ordered.
    names = dict(sorted(((id(tensor), spelled(path)) for path, tensor in tensors), reverse=True))
    for path, part in parts:
        if isinstance(part, torch.optim.Optimizer):
            layout[f"the optimizer {spelled(path)}"] = inspect.unwrap(type(part).step).__qualname__
            # An optimizer loads by position, so another order would give each parameter another's moments.
            for place, parameter, own_name in optimized_by(part, path):
                tensors.append((place, parameter))
                name = names.get(id(parameter), own_name or "in none of the models")
                layout[f"the optimizer's parameter {spelled(place)}"] = name
    check_meshes(site, {spelled(path): tensor for path, tensor in tensors})
    return layout | dict(_kinds(tensors, site))


def _kinds(tensors: Sequence[tuple[Path, torch.Tensor]], site: Site) -> Iterator[tuple[str, str]]:
    for path, tensor in tensors:
        if not torch.nn.parameter.is_lazy(tensor):
            if problem := problem_in_state(tensor):
                raise unsendable(path, problem)
            is_replica = not site.is_alone and not is_dtensor(tensor)
            yield spelled(path), kind_of(tensor) + (" and not sharded" if is_replica else "")


def load(holders: Sequence[Holder], came: Received, site: Site) -> None:
    """Every rank of the site calls it, inside `site.together()`. If the state does not fit one, all keep their own."""
    with ExitStack() as undo:
        try:
            _load(holders, came, site, undo)
        except Exception as error:
            reason = error.message if isinstance(error, TensorSwapError) else str(error)
            whose = f"the state of the site {came.site}" if came.site else "the group's state"
            here = f"this site, {site.id}" if site.id else "this worker"
            raise TensorSwapError("SHAPE_MISMATCH", f"{whose} does not fit {here}, which has left: {reason}") from error
        site.agree({"the group's state": "loaded"})
        undo.pop_all()


def _load(holders: Sequence[Holder], came: Received, site: Site, undo: ExitStack) -> None:
    layout, own_layout = came.layout, layout_of(holders, site)
    _check_alike(layout, own_layout, [key for key in layout if key in own_layout], "and here")
    states = _with_dtensors(came.states, (), cache(lambda: meshes_of(_tensors_of(holders))))
    wanted = _fingerprints(states)
    for at, (holder, state) in enumerate(zip(holders, states, strict=True)):
        _loaded(holder, state, (at,), undo)
    _follow_own_parameters(holders, came.strides)
    got = _fingerprints(holders)
    _check_alike(wanted, got, [*wanted, *got], "and after loading it")


def _tensors_of(holders: Sequence[Holder]) -> Iterator[Any]:
    """An optimizer that has never stepped has no tensor in its state, so its parameters are searched too."""
    yield from leaves_of(holders).values()
    for path, part in parts_of(holders):
        if isinstance(part, torch.optim.Optimizer):
            yield from (parameter for _, parameter, _ in optimized_by(part, path))


def _with_dtensors(value: Any, path: Path, meshes: Callable[[], Any]) -> Any:
    if isinstance(value, Shard):
        return rebuilt(spelled(path), value.local, value.outline, meshes())
    if isinstance(value, dict):
        return type(value)({key: _with_dtensors(item, (*path, key), meshes) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(_with_dtensors(item, (*path, at), meshes) for at, item in enumerate(value))
    return value


def _follow_own_parameters(holders: Sequence[Holder], strides: Strides) -> None:
    """A fused optimizer pairs a parameter's elements with its state's in the order in which they lie in memory.

    So a state that lay like the giver's parameter must lie like this worker's, which may be in another memory format.
    """
    for path, part in parts_of(holders):
        for place, parameter, _ in optimized_by(part, path) if isinstance(part, torch.optim.Optimizer) else ():
            theirs = strides.get(spelled(place))
            if theirs is None or theirs == dense_strides(parameter):
                continue
            state = part.state.get(parameter, {})
            for key, value in state.items():
                is_alike = isinstance(value, torch.Tensor) and not value.is_sparse and value.shape == parameter.shape
                if is_alike and list(value.stride()) == theirs:
                    state[key] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


def _fingerprints(states: Sequence[Any]) -> dict[str, str]:
    return {spelled(path): fingerprint_of(leaf) for path, leaf in leaves_of(states).items()}


def _check_alike(theirs: Mapping[str, str], ours: Mapping[str, str], keys: Sequence[str], here: str) -> None:
    for key in keys:
        if theirs.get(key) != ours.get(key):
            raise ValueError(f"{key} is {theirs.get(key, 'missing')}, {here} {ours.get(key, 'missing')}")


def _loaded(own: Any, came: Any, path: Path, undo: ExitStack) -> Any:
    """Fills `own` in place where it can, since the caller may refer to it elsewhere."""
    if isinstance(own, Stateful):
        before = _copied(own.state_dict())
        undo.callback(_load_exactly, own, before)
        _copied(before, lambda tensor: _keep(tensor, undo))
        if isinstance(own, torch.nn.Module) and isinstance(came, dict):
            own_names = dict(zip(shared_names(before), before, strict=True))
            came = {own_names.get(name, name): item for name, item in came.items()}
        _load_exactly(own, came, getattr(before, "_metadata", None))
    elif isinstance(own, torch.Tensor) and isinstance(came, torch.Tensor) and not own.is_sparse:
        if kind_of(own) != kind_of(came):
            raise ValueError(f"{spelled(path)} is {kind_of(came)}, and here {kind_of(own)}")
        _write(_keep(own, undo), came)
    elif isinstance(own, MutableMapping) and isinstance(came, dict):
        undo.callback(_refill, own, dict(own))
        _refill(own, {key: _loaded(own.get(key), item, (*path, key), undo) for key, item in came.items()})
    elif isinstance(own, list | tuple) and isinstance(came, list | tuple) and len(own) == len(came):
        return type(came)(_loaded(own[at], item, (*path, at), undo) for at, item in enumerate(came))
    else:
        return came
    return own


def _refill(mapping: MutableMapping[Any, Any], items: Mapping[Any, Any]) -> None:
    mapping.clear()
    for key, item in items.items():
        mapping[key] = item


# Inference mode may write to any tensor, even a parameter or one that was made in inference mode.
@torch.inference_mode()
def _write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    local_of(tensor).copy_(local_of(values))


def _keep(tensor: torch.Tensor, undo: ExitStack) -> torch.Tensor:
    if not torch.nn.parameter.is_lazy(tensor):
        undo.callback(_write, tensor, local_of(tensor).to("cpu", copy=True))
    return tensor


def _copied(value: Any, on_tensor: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor) -> Any:
    """New containers around the same tensors. A `load_state_dict` may keep or change those that it is given."""
    if isinstance(value, torch.Tensor):
        return on_tensor(value)
    if isinstance(value, dict):
        twin = copy.copy(value)
        _refill(twin, {key: _copied(item, on_tensor) for key, item in value.items()})
        return twin
    if type(value) in (list, tuple):
        return type(value)(_copied(item, on_tensor) for item in value)
    return value


class _VersionedState(dict[str, Any]):
    """Without the versions of their layers, some modules would take a state for an old checkpoint."""

    _metadata: object


def _load_exactly(holder: Stateful, state: Any, versions: object = None) -> None:
    given = _copied(state)
    if versions is not None:
        given = _VersionedState(given)
        given._metadata = versions
    holder.load_state_dict(given)
    _undo_casts(holder.state_dict(), state)


def _undo_casts(loaded: Any, came: Any) -> None:
    """An optimizer casts what it loads to each parameter's dtype, which would ruin fp32 master weights.

    Its `state_dict` holds the live dict of each parameter, also behind a wrapper, so that is mended in place.
    """
    if not (isinstance(loaded, dict) and isinstance(came, dict)):
        return
    if "param_groups" in loaded and all(isinstance(each.get("state"), dict) for each in (loaded, came)):
        _uncast(loaded["state"], came["state"])
    else:
        for key in loaded.keys() & came.keys():
            _undo_casts(loaded[key], came[key])


def _uncast(loaded: Any, came: Any) -> Any:
    if isinstance(loaded, torch.Tensor) and isinstance(came, torch.Tensor):
        return loaded if loaded.dtype == came.dtype else came.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(came, dict):
        for key in loaded.keys() & came.keys():
            loaded[key] = _uncast(loaded[key], came[key])
    elif isinstance(loaded, list | tuple) and isinstance(came, list | tuple) and len(loaded) == len(came):
        return type(came)(map(_uncast, loaded, came))
    # An optimizer takes a string for a sequence, and rebuilds it wrongly.
    return came if isinstance(came, str) else loaded
