"""What all of a worker's calls share: their turns, their waits, and leaving the group."""

import atexit
import os
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from .._bridge import Bridge
from .._errors import TensorSwapError
from ._group_ranks import Ranks
from ._group_rounds import Outcome, Rounds
from ._group_site import Site
from ._group_sync import message_of


class Membership:
    """One worker's stay in a group. `Group` adds the public calls."""

    def __init__(self, bridge: Bridge, worker: int, rounds: Rounds, site: Site, ranks: Ranks | None) -> None:
        self._bridge = bridge
        self._worker = worker
        self._rounds = rounds
        self._site = site
        self._ranks = ranks
        self._pid = os.getpid()
        self._has_left = False
        atexit.register(self._at_exit)

    def _leave(self) -> None:
        if self._has_left or self._pid != os.getpid():
            return
        try:
            self._finish_rounds()
            # It fails only if the child has ended, and then this worker is out already.
            with suppress(TensorSwapError):
                self._bridge.call("group.leave", worker=self._worker)
            if self._ranks is not None:
                self._ranks.outstay_others()
        finally:
            self._close()

    def _at_exit(self) -> None:
        if not hasattr(sys, "last_value"):
            self._leave()
        self._close()

    def _close(self) -> None:
        """Unless `leave` came first, the others count this worker as lost."""
        if self._has_left or self._pid != os.getpid():
            return
        self._has_left = True
        atexit.unregister(self._at_exit)
        self._bridge.close()
        self._rounds.close()
        if self._ranks is not None:
            self._ranks.note_departure()

    def _check_present(self) -> None:
        self._bridge.check_process()
        if self._has_left:
            raise TensorSwapError("CLOSED", "this worker has left the group")

    @contextmanager
    def _taking_turn(self, is_sync: bool = False) -> Iterator[None]:
        """Wraps the start of a call. If that fails the group is told, or it would take the next call for this one."""
        self._check_present()
        with self._leaving_if_interrupted():
            try:
                yield
            except Exception as error:
                self._bridge.submit("group.refuse", worker=self._worker, isSync=is_sync, message=message_of(error))
                if isinstance(error, TensorSwapError):
                    raise
                raise TensorSwapError("BAD_ARGUMENT", f"the call cannot be made: {error!r}") from error

    @contextmanager
    def _leaving_if_interrupted(self) -> Iterator[None]:
        """The others cannot go on without this worker's answer, and its tensors must not change after the call."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, TensorSwapError):
                self._close()
            raise

    def _wait(self, outcome: Future[Outcome]) -> Outcome:
        with self._leaving_if_interrupted():
            result = self._bridge.wait(outcome)
        self._rounds.roster.follow(result.contributors, result.round)
        return result

    def _finish_rounds(self) -> None:
        if self._rounds.last is not None:
            # A round's error is for whoever waits for that round.
            with suppress(TensorSwapError):
                self._wait(self._rounds.last)
