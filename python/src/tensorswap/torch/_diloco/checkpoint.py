"""DiLoCo's state as plain data: for a checkpoint, for a joiner, and for the comparison of two sites."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

from ..._errors import TensorSwapError
from .._group_site import Site
from .outer import Outer
from .replica import Replica
from .schedule import Round, Schedule
from .settings import Settings, difference
from .views import Views, are_finite

FORMAT = 1

State = dict[str, Any]


def copied(value: Any) -> Any:
    """A copy that shares nothing, with its tensors on the CPU, where `map_location` may not have left them."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {key: copied(item) for key, item in value.items()}
    return type(value)(map(copied, value)) if type(value) in (list, tuple) else value


def state_of(replica: Replica) -> State:
    """It shares the replica's tensors."""
    schedule = {**vars(replica.schedule), "rounds": [dict(vars(each)) for each in replica.schedule.rounds]}
    return {"outer": dict(vars(replica.outer)), "schedule": schedule}


def restore(replica: Replica, state: State) -> None:
    """It keeps the state's tensors."""
    replica.outer = Outer(**state["outer"])
    rounds = [Round(**each) for each in state["schedule"]["rounds"]]
    replica.schedule = Schedule(**{**state["schedule"], "rounds": rounds})


def compared(replica: Replica, settings: Settings) -> State:
    """What the sites of one run have alike. Their counts of steps are not among it, since a site may skip some."""
    outer, schedule = replica.outer, replica.schedule
    travelling = set(outer.travelling)
    weights = {}
    for name, view in replica.views.items():
        # A site that has unfrozen a parameter keeps outer weights for it before the others do.
        is_kept = name in outer.weights
        weights[name] = outer.weights[name] if name in travelling else outer.rounded(view) if is_kept else view.part()
    has_sums = any(each.sums is not None for each in schedule.rounds)
    progress = 1 + bool(schedule.step or outer.rounds) + (settings.fragments + 2) * outer.rounds
    is_finite = are_finite(weights[name] for name in travelling if not replica.views[name].is_buffer)
    return {
        # Of founders that differ, the one with the highest `step` gives its state.
        "step": progress + len(schedule.rounds) + has_sums if is_finite else 0,
        "settings": asdict(settings),
        "outer": {**vars(outer), "weights": weights, "travelling": sorted(travelling)},
        "schedule": [schedule.started, schedule.is_closing],
    }


def _identity(site: Site, settings: Settings) -> State:
    return {"the format": FORMAT, "the size of the site": site.size, "the rank": site.rank, **asdict(settings)}


def wrapped(state: State, site: Site, views: Views, settings: Settings) -> State:
    """A checkpoint, in a shape that suits torch.distributed.checkpoint.

    That keeps only one rank's value for each key, so each process has its own key. It loads only the keys that a new
    object's state has, but treats a tuple as one value, whatever is in it.
    """
    process = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return {f"rank {process}": ({"identity": _identity(site, settings), "kinds": views.kinds(), **copied(state)},)}


def unwrapped(checkpoint: object, site: Site, views: Views, settings: Settings) -> State:
    """A copy of what `wrapped` was given, if it fits this rank."""
    values = list(checkpoint.values()) if isinstance(checkpoint, Mapping) else []
    saved = values[0][0] if len(values) == 1 and isinstance(values[0], tuple | list) and values[0] else None
    if not isinstance(saved, Mapping) or not isinstance(saved.get("identity"), Mapping):
        raise TensorSwapError("BAD_ARGUMENT", "load_state_dict takes what DiLoCo.state_dict returned, and this is not")
    if found := difference(_identity(site, settings), saved["identity"], "in the saved state"):
        advice = "each rank must load the state that it saved, with the same settings"
        raise TensorSwapError("BAD_ARGUMENT", f"DiLoCo cannot load this state: {found}; {advice}")
    if found := difference(views.kinds(), saved["kinds"], "in the saved state"):
        raise TensorSwapError("SHAPE_MISMATCH", f"DiLoCo cannot load the state of another model: {found}")
    return {key: copied(value) for key, value in saved.items() if key not in ("identity", "kinds")}
