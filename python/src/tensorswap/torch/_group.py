"""Training in a group. docs/guides/python-training.md describes the calls."""

import atexit
import itertools
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Literal, overload

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._bridge import Bridge
from .._connect import connect
from .._errors import TensorSwapError
from .._tickets import ticket_argument
from ._group_buckets import Buckets
from ._group_holders import by_shared_name
from ._group_loading import layout_of
from ._group_ranks import Ranks
from ._group_rounds import Op, Result, RoundOptions, Rounds, Wire
from ._group_state import Holder, check_holders
from ._group_sync import SyncStep, count_rounds, give_state, give_summary, message_of, take_state

Tensors = torch.Tensor | Mapping[str, torch.Tensor]

# No parameter's name starts with a dot.
_HAS_GRADIENT = ".has_gradient"
_GRADIENT_LAYOUTS = (torch.strided, torch.sparse_coo)


def join(ticket: str | None = None, timeout: float = 30, *, round_timeout: float = 600, **options: Any) -> "Group":
    """Joins a group as a worker, and returns once the group has its minimum number of workers.

    With no ticket, under torchrun, rank 0 makes a group of all the ranks. A worker or the coordinator may be silent for
    `timeout` seconds, and a live but slow worker is awaited for `round_timeout` seconds.

    Example:
        with ts.join(ticket, wait=600) as group:
            group.sync_state(model, optimizer)
    """
    timeout_ms, round_timeout_ms = _milliseconds("timeout", timeout), _milliseconds("round_timeout", round_timeout)
    given = ticket and ticket_argument(ticket)
    ranks = Ranks(timeout) if ticket is None else None
    # Given a peer option, `connect` starts a child, and a worker needs a peer of its own.
    bridge = connect(timeout=f"{timeout_ms}ms", **options)
    try:
        if ranks is not None:
            terms = {"minWorkers": ranks.size, "onFailure": "throw"}
            given = ticket = ranks.share_ticket(lambda: bridge.call("group.create", **terms)["ticket"])
        joining = bridge.submit("group.join", ticket=given, roundTimeoutMs=round_timeout_ms)
        if ranks is not None and ticket is not None:
            ranks.answer_until(ticket, joining.done)
        return Group(bridge, bridge.wait(joining)["handle"], ranks)
    except BaseException:
        bridge.close()
        raise


def _milliseconds(name: str, seconds: object) -> int:
    if isinstance(seconds, int | float) and 0 < seconds < math.inf:
        return math.ceil(1000 * seconds)
    raise TensorSwapError("BAD_ARGUMENT", f"{name} must be a number of seconds above 0, not {seconds!r}")


def _dense_gradient(parameter: torch.Tensor) -> torch.Tensor:
    if parameter.grad is None:
        return torch.zeros_like(parameter)
    return parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad


class Work:
    """A round that is under way. Its tensors get their results when it commits, so do not use them until then."""

    def __init__(self, group: "Group", outcome: Future[Result]) -> None:
        self._group = group
        self._outcome = outcome

    def is_completed(self) -> bool:
        """Returns whether the round has committed or failed, without waiting.

        Example:
            work = group.all_reduce(torch.ones(4), async_op=True)
            print(work.is_completed())
        """
        return self._outcome.done()

    def wait(self) -> Result:
        """Waits until the results are in place, or raises the round's error.

        Example:
            counts = torch.ones(4)
            work = group.all_reduce(counts, async_op=True)
            print(work.wait().round, counts)
        """
        with self._group._leaving_if_interrupted():
            return self._group._bridge.wait(self._outcome)


class Group:
    """One worker's membership of a group, from `join`. The end of a `with` block leaves the group.

    Every worker must make the same calls in the same order. A call with a bad argument fails that round for all.
    """

    def __init__(self, bridge: Bridge, worker: int, ranks: Ranks | None) -> None:
        self._bridge = bridge
        self._worker = worker
        self._ranks = ranks
        self._rounds = Rounds(bridge, worker)
        self._buckets = Buckets()
        # Two models may give their parameters the same names, so each has a scope of its own for int8's error feedback.
        self._scopes = WeakIdKeyDictionary()
        self._scope_numbers = itertools.count()
        self._has_synced = False
        self._pid = os.getpid()
        self._has_left = False
        atexit.register(self._at_exit)

    @overload
    def all_reduce(
        self,
        tensors: Tensors,
        op: Op = ...,
        weight: float = ...,
        wire: Wire = ...,
        async_op: Literal[False] = ...,
        *,
        step: int | None = ...,
    ) -> Result: ...
    @overload
    def all_reduce(
        self,
        tensors: Tensors,
        op: Op = ...,
        weight: float = ...,
        wire: Wire = ...,
        *,
        async_op: Literal[True],
        step: int | None = ...,
    ) -> Work: ...
    def all_reduce(
        self,
        tensors: Tensors,
        op: Op = "sum",
        weight: float = 1,
        wire: Wire = "exact",
        async_op: bool = False,
        *,
        step: int | None = None,
    ) -> Result | Work:
        """Sums or averages a tensor or a dict of tensors over all workers, in place.

        This worker's inputs are multiplied by `weight`, and `mean` divides by the sum of all weights. `wire="bf16"`
        halves the bytes of float32, and `"int8"` quarters them. If workers give different values of `step`, all get an
        error. With `async_op`, the call returns a `Work` at once. A round that fails leaves the tensors as they were.

        Example:
            loss = torch.tensor([0.25])
            result = group.all_reduce(loss, op="mean")
            print(f"{loss.item()} over {len(result.contributors)} workers")
        """
        with self._taking_turn():
            if isinstance(tensors, torch.Tensor):
                outcome = self._rounds.start({"tensor": tensors}, RoundOptions(op, weight, wire, step, scope=False))
            elif isinstance(tensors, Mapping):
                outcome = self._rounds.start(tensors, RoundOptions(op, weight, wire, step))
            else:
                raise TensorSwapError(
                    "BAD_ARGUMENT", f"all_reduce takes a tensor or a dict of them, not {type(tensors).__name__}"
                )
        work = Work(self, outcome)
        return work if async_op else work.wait()

    def all_reduce_grads(
        self, model: torch.nn.Module, weight: float = 1, wire: Wire = "exact", *, step: int | None = None
    ) -> Result:
        """Replaces the model's gradients with their weighted mean over all workers, in one round.

        A missing gradient counts as zero, and stays None if it is missing for all. The other arguments are as for
        `all_reduce`.

        Example:
            model(inputs).sum().backward()
            group.all_reduce_grads(model, weight=len(inputs))
            optimizer.step()
        """
        with self._taking_turn():
            if not isinstance(model, torch.nn.Module):
                raise TensorSwapError("BAD_ARGUMENT", f"all_reduce_grads takes a module, not {type(model).__name__}")
            named = by_shared_name(dict(model.named_parameters()))
            parameters = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
            grads = {name: _dense_gradient(parameter) for name, parameter in parameters.items()}
            layouts = [None if p.grad is None else p.grad.layout for p in parameters.values()]
            # Infinity serves as the flag, because no weight and no wire format can round it away.
            rows = [[math.inf if layout == kind else 0 for layout in layouts] for kind in _GRADIENT_LAYOUTS]
            marks = torch.tensor(rows, dtype=torch.float32, device="cpu")
            scope = self._scopes.setdefault(model, f"model {next(self._scope_numbers)}")
            terms = RoundOptions("mean", weight, wire, step, scope)
            outcome = self._rounds.start({**grads, _HAS_GRADIENT: marks}, terms, list(parameters.values()))
        result = Work(self, outcome).wait()
        for (name, parameter), is_dense, is_sparse in zip(
            parameters.items(), *(~marks.isfinite()).tolist(), strict=True
        ):
            parameter.grad = grads[name] if is_dense else grads[name].to_sparse(1) if is_sparse else None
        return result

    def sync_state(self, *holders: Holder) -> bool:
        """Makes the founders' states equal, and lets waiting workers in. Every worker calls it before each step.

        A holder is a dict, or has `state_dict` and `load_state_dict`, as models, optimizers and schedulers do. It
        returns whether this worker's holders now have another worker's state.

        Example:
            progress = {"step": 0}
            if group.sync_state(model, optimizer, progress):
                print(f"took the group's state at step {progress['step']}")
        """
        with self._taking_turn(is_sync=True):
            check_holders(holders)
            if not self._has_synced:
                # A joiner hears of holders that no state could fit before it has waited to be let in.
                layout_of(holders)
        with self._leaving_if_interrupted():
            self._finish_rounds()
            outcome, has_compared = self._sync(holders)
            is_fresh = has_compared or bool(outcome.get("hasAdmitted"))
            self._rounds.fingerprints.sample(holders, outcome["totalRounds"], is_fresh)
        self._has_synced = True
        self._rounds.round_count.rounds = outcome["totalRounds"]
        count_rounds(holders, self._rounds.round_count)
        if outcome.get("hasAdmitted"):
            self._buckets.forget_agreements()
        return "lengths" in outcome

    def leave(self) -> None:
        """Leaves the group, once the calls that are under way have finished. The others count it as no failure.

        Example:
            group.all_reduce(torch.ones(4), async_op=True)
            group.leave()  # that round still counts this worker
        """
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

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.leave()
        self._close()

    def _at_exit(self) -> None:
        if not hasattr(sys, "last_value"):
            self.leave()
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

    def _finish_rounds(self) -> None:
        if self._rounds.last is not None:
            # A round's error is for whoever waits for that round.
            with suppress(TensorSwapError):
                Work(self, self._rounds.last).wait()

    def _sync(self, holders: Sequence[Holder]) -> tuple[SyncStep, bool]:
        """The outcome, and whether the members compared their states."""
        turn: SyncStep = self._bridge.call("group.sync", worker=self._worker)
        if (sync := turn.get("handle")) is None:
            return turn, False
        has_compared = turn.get("needs") == "summary"
        try:
            while "needs" in turn:
                turn = (give_summary if turn["needs"] == "summary" else give_state)(self._bridge, sync, holders)
            if "lengths" in turn:
                self._take_state(sync, turn["lengths"], holders)
            return turn, has_compared
        finally:
            self._bridge.release(sync)

    def _take_state(self, sync: int, lengths: list[int], holders: Sequence[Holder]) -> None:
        try:
            take_state(self._bridge, sync, lengths, holders)
        except Exception:
            # The others count it as a member by now, and it must not train from the wrong state.
            self.leave()
            raise
