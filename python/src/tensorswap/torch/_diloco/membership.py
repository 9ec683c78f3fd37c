"""DiLoCo's syncs, which align the founders and let joiners in, and what follows from a call that has failed."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch

from ..._errors import TensorSwapError
from .._group import Group
from .._group_state import Holder
from .._group_sync import Synced
from . import checkpoint
from .replica import Replica, log
from .schedule import NOTHING
from .settings import Settings, difference

_SETTINGS_BYTES = 512
# After these the group goes on, and a sync puts its members back in step.
_PASSING_CODES = ("NO_QUORUM", "WORKER_LOST", "TIMEOUT", "SHAPE_MISMATCH", "BAD_ARGUMENT")
_MAX_FAILURES = 8
_QUORUM_WARNING_SECONDS = 60


def gravest(told: Sequence[object]) -> TensorSwapError | None:
    """The error on which all ranks of a site act. Those that failed have told their error's `args`."""
    errors = [TensorSwapError(*each) for each in told if isinstance(each, tuple)]
    return min(errors, key=lambda error: error.code in _PASSING_CODES, default=None)


class Failures:
    """The calls that have failed since the last round was merged. A wait for a quorum is not counted."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._errors: list[TensorSwapError] = []
        self._warned_at: float | None = None

    def clear(self) -> None:
        self._errors, self._warned_at = [], None

    def note(self, error: TensorSwapError) -> None:
        """Raises the error, unless the call is worth making again. Every rank of the site must give the same one."""
        if error.code == "CLOSED" and self._errors:
            # The group has put this worker out, and the earlier error says why.
            raise self._errors[-1]
        if error.code not in _PASSING_CODES or self._group._has_left or len(self._errors) >= _MAX_FAILURES:
            raise error
        if error.code != "NO_QUORUM":
            if not self._errors or str(self._errors[-1]) != str(error):
                log.warning("a call in the group failed, and is made again: %s", error)
            self._errors.append(error)
        elif self._warned_at is None or time.monotonic() > self._warned_at + _QUORUM_WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("training waits for another site to join: %s", error)


def check_settings(group: Group, settings: Settings) -> None:
    """The members that begin a block together compare their settings, and only a majority may go on.

    A sync would refuse only those who differ from its donor, and could leave the donor waiting for them for ever.
    """
    text = json.dumps(asdict(settings)).encode().ljust(_SETTINGS_BYTES)
    try:
        came = [bytes(each.tolist()) for each in group.all_gather(torch.frombuffer(bytearray(text), dtype=torch.uint8))]
    except TensorSwapError as error:
        # A joiner is in no round yet. Its settings are checked when it takes the state.
        if error.code not in _PASSING_CODES:
            raise
        return
    if 2 * came.count(text) <= len(came):
        theirs = json.loads(next(each for each in came if each != text))
        group.leave()
        found = difference(asdict(settings), theirs, "on another site")
        raise TensorSwapError("SHAPE_MISMATCH", f"all sites must give DiLoCo the same settings, but {found}")


class _Lazy(Mapping[str, Any]):
    """Most syncs compare nothing, and then the state is never made."""

    def __init__(self, make: Callable[[], dict[str, Any]]) -> None:
        self._make = make

    @cached_property
    def _state(self) -> dict[str, Any]:
        return self._make()

    def __getitem__(self, key: str) -> Any:
        return self._state[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)


class _Carrier:
    """Holds a state that comes, so that the replica is untouched unless every other holder fits too."""

    def __init__(self, replica: Replica, settings: Settings) -> None:
        self.state = {"settings": asdict(settings), **checkpoint.state_of(replica)}

    def state_dict(self) -> checkpoint.State:
        return self.state

    def load_state_dict(self, state: Any) -> None:
        if not isinstance(state, dict) or state.keys() != self.state.keys():
            raise ValueError("the group's members are not in a DiLoCo block")
        if found := difference(self.state["settings"], state["settings"], "in the group"):
            raise ValueError(f"all sites must give DiLoCo the same settings, but {found}")
        self.state = state


def sync(
    group: Group, replica: Replica, settings: Settings, holders: Sequence[Holder], rank: int | None, compare: bool
) -> Synced:
    """With `compare`, the members compare their states even if an earlier sync has made them equal."""
    carrier = _Carrier(replica, settings)
    outer: Any = _Lazy(lambda: checkpoint.compared(replica, settings))
    # The group counts the rounds behind the first holder, and prefers the state with most. This one is always new, so
    # the counts of the outer state decide, also after a checkpoint has been loaded.
    given = [carrier, *holders, replica.views.outside_model]
    synced = group._sync(given, compared=[outer], rank=rank, must_compare=compare)
    if synced.has_taken:
        checkpoint.restore(replica, carrier.state)
        log.info("took the group's state at outer step %d", replica.outer.steps)
        for round in replica.schedule.rounds:
            # The donor sends these changes itself.
            round.unshared, round.is_spoiled = round.unshared if round.sums else NOTHING, False
        if not replica.is_sound():
            log.warning("the state that came is not finite, so this site begins from the outer weights")
            replica.recover()
    return synced
