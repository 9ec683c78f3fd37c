"""The order in which a site starts, sends and merges rounds, and lets joiners in."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

import torch

from ..._errors import TensorSwapError
from .._group import Group
from .._group_rounds import Result
from .._group_state import Holder
from . import checkpoint, membership
from .replica import Replica, Tally, log
from .settings import Settings
from .views import are_finite
from .wires import Flight, Sums, Wires

MAX_SPOILED_ROUNDS = 5


@contextmanager
def plain_mode() -> Iterator[None]:
    """The caller may be in inference mode, whose tensors could not be changed later."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Run:
    """One block. Every site makes the same calls in its group: a round, a sync, the next round, and so on.

    A sync may give the state away, so it waits for the top of the loop, and so does whatever must come after it.
    """

    def __init__(self, group: Group, replica: Replica, settings: Settings, holders: Sequence[Holder]) -> None:
        self.replica = replica
        self.last_round: Result | None = None
        self.waited_seconds = 0.0
        self.has_joined_late = False
        self._group = group
        self._settings = settings
        self._holders = holders
        self._wires = Wires(group, settings)
        self._failures = membership.Failures(group)
        self._flight: Flight | None = None
        self._rank: int | None = None
        self._error: TensorSwapError | None = None
        self._owes_sync = self._must_compare = self._is_finishing = self._has_finished = self._is_changing = False

    def begin(self, state: checkpoint.State | None) -> None:
        """Goes on from a saved state, or else from the model's weights."""
        if self._flight is not None:
            self._outcome()
        if state is not None:
            checkpoint.restore(self.replica, state)
            self._wires.residuals, self._rank = state["residuals"], state["rank"]
        schedule, site = self.replica.schedule, self._group._site
        saved_at = {"the step of DiLoCo's state": f"{schedule.step}, after {self.replica.outer.rounds} rounds"}
        if not all(site.gather(any(each.sums for each in schedule.rounds), saved_at)):
            # A site that lost its group may have heard of a commit on only some of its ranks.
            for round in schedule.rounds:
                round.sums = None
        if not schedule.step:
            self.replica.begin()
        self._flight = self._error = None
        self._owes_sync = self._must_compare = True
        self.at_top()

    def state(self) -> checkpoint.State:
        """It shares the run's tensors. It makes no collective, and changes nothing that the run does later."""
        if self._is_changing:
            raise TensorSwapError("BAD_ARGUMENT", "DiLoCo was interrupted in an outer step, so it has no state to save")
        state = checkpoint.state_of(self.replica)
        if self._flight is not None:
            wait([self._flight.outcome])
            if self._flight.outcome.exception() is None:
                state["schedule"]["rounds"][0]["sums"] = vars(self._flight.sums())
        return {**state, "residuals": self._wires.residuals, "rank": self._rank}

    def at_top(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error
        if self._owes_sync:
            self._advance(is_at_top=True)

    def after_step(self) -> None:
        self.replica.schedule.count_step()
        self.has_joined_late = False
        try:
            self._advance(is_at_top=False)
        except TensorSwapError as error:
            # It is raised once the loop has counted this step too, so that what the loop then saves belongs together.
            self._error = error

    def finish(self) -> None:
        """Runs the schedule on without steps, until no site has anything left to give."""
        self._is_finishing = True
        self.at_top()
        while not self._has_finished:
            schedule = self.replica.schedule
            schedule.step = max(schedule.step, schedule.next_event(self._settings))
            self._advance(is_at_top=True)
        with plain_mode(), self._changing():
            self.replica.end()

    @plain_mode()
    def _advance(self, is_at_top: bool) -> None:
        while not self._has_finished:
            schedule = self.replica.schedule
            # A merge comes before a start of the same step, which may be of the same fragment.
            if not schedule.is_merge_due and schedule.next_start(self._settings) <= schedule.step:
                with self._changing():
                    self.replica.start_round(not self._is_finishing)
            elif self._owes_sync:
                if not is_at_top:
                    return
                self._sync()
            elif schedule.rounds and self._flight is None and schedule.rounds[0].sums is None:
                self._flight = self._send()
            elif schedule.is_merge_due:
                self._owes_sync = True
                self._merge()
            else:
                return

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """An exception in the block leaves the state half changed, and marked as such."""
        self._is_changing = True
        yield
        self._is_changing = False

    def _sync(self) -> None:
        group = self._group
        try:
            synced = membership.sync(group, self.replica, self._settings, self._holders, self._rank, self._must_compare)
        except TensorSwapError as own:
            error = membership.gravest(group._site.gather(own.args)) or own
            if error.code == "NO_QUORUM" and self._is_finishing:
                self._finish_without_quorum()
            else:
                self._failures.note(error)
            return
        self._owes_sync = self._must_compare = False
        self._rank = group.rank
        if synced.has_taken:
            self._wires.residuals = {}
            self.has_joined_late = not synced.has_compared and self.replica.schedule.step > 0

    def _finish_without_quorum(self) -> None:
        """Training is over, so a site that stays away must not keep the others from saving the model."""
        self._has_finished = True
        if self._group.size <= 2:
            log.warning("no other site came back for the last rounds, so this site ends with its own weights")
            with self._changing():
                self.replica.keep_own_weights()
        else:
            log.warning("too few sites came back for the last rounds, so all end with those of the last outer step")

    def _send(self) -> Flight:
        schedule, number = self.replica.schedule, self.replica.outer.rounds
        # The closing rounds are dense, so that they take in all that the sparse wire has left.
        is_sparse = self._settings.density < 1 and not schedule.is_closing
        exact, changes = self.replica.terms(self._is_finishing, is_sparse)
        try:
            if is_sparse:
                return self._wires.send_sparse(number, exact, changes)
            return self._wires.send_dense(number, schedule.rounds[0].fragment, exact, changes)
        except TensorSwapError as error:
            # The site's other ranks learn of it at the merge, as they do of any other failure.
            refused = Future[Any]()
            refused.set_exception(error)
            return Flight(refused, lambda: Sums(exact, changes))

    def _outcome(self) -> Sums | TensorSwapError:
        if self._flight is None:
            return Sums(**self.replica.schedule.rounds[0].sums or {})
        try:
            result = self._group._wait(self._flight.outcome)
            self.last_round = Result(**{name: getattr(result, name) for name in Result.__dataclass_fields__})
            return self._flight.sums()
        except TensorSwapError as error:
            return error

    def _merge(self) -> None:
        began = time.monotonic()
        sums = self._outcome()
        self.waited_seconds = time.monotonic() - began
        # A rank that loses the group may miss a commit that the others saw.
        own = are_finite(sums.changes.values()) if isinstance(sums, Sums) else sums.args
        told = self._group._site.gather(own)
        if (error := membership.gravest(told)) is not None:
            self._flight = None
            self._failures.note(error)
            return
        assert isinstance(sums, Sums)
        with self._changing():
            self._flight = None
            tally = self.replica.merge(sums, all(told))
        self._failures.clear()
        self._rank = self._group.rank
        self._has_finished = not tally.unfinished
        self._report(tally)

    def _report(self, tally: Tally) -> None:
        outer = self.replica.outer
        if tally.contributing:
            log.debug("outer step %d has the changes of %d of the sites", outer.steps, tally.contributing)
            if tally.spoiled:
                log.warning("outer step %d leaves out %d of the sites as not finite", outer.steps, tally.spoiled)
        elif tally.spoiled:
            log.warning("no site's change is finite, so all go back to the weights of outer step %d", outer.steps)
            if outer.spoiled_rounds >= MAX_SPOILED_ROUNDS:
                outer.spoiled_rounds = 0
                raise TensorSwapError(
                    "LIMIT_EXCEEDED",
                    f"no site's change was finite in {MAX_SPOILED_ROUNDS} rounds in a row, and the model has the "
                    f"weights of outer step {outer.steps}; lower the learning rate, or check the data",
                )
