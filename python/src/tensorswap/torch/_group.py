"""Training in a group. docs/python-training.md describes the calls."""

import atexit
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from typing import Any, Literal, overload

import torch

from .._bridge import Bridge
from .._connect import connect
from .._errors import TensorSwapError
from .._saved_text import ticket_text
from ._group_ranks import Ranks
from ._group_rounds import Result, Rounds
from ._group_staging import Staging, lay_out
from ._group_state import Holder, check_holders, pack, restore, unpack

Tensors = torch.Tensor | Mapping[str, torch.Tensor]
Op = Literal["sum", "mean"]
Wire = Literal["exact", "bf16", "int8"]

# No parameter's name starts with a dot.
_HAS_GRADIENT = ".has_gradient"


def join(ticket: str | None = None, timeout: float = 30, *, round_timeout: float = 600, **options: Any) -> "Group":
    """Returns once the group has its least number of workers. Times are in seconds, and `options` are the peer's.

    With no ticket, under torchrun, rank 0 makes a group of all the ranks.
    """
    timeout_ms, round_timeout_ms = _milliseconds("timeout", timeout), _milliseconds("round_timeout", round_timeout)
    ticket = ticket and ticket_text(ticket)
    ranks = Ranks(timeout) if ticket is None else None
    # Given a peer option, `connect` starts a child, and a worker needs a peer of its own.
    bridge = connect(timeout=f"{timeout_ms}ms", **options)
    try:
        if ranks is not None:
            terms = {"minWorkers": ranks.size, "onFailure": "throw"}
            ticket = ranks.share_ticket(lambda: bridge.call("group.create", **terms)["ticket"])
        worker = bridge.call("group.join", ticket=ticket, roundTimeoutMs=round_timeout_ms)["handle"]
        return Group(bridge, worker, ranks)
    except BaseException:
        bridge.close()
        raise


def _milliseconds(name: str, seconds: object) -> int:
    if isinstance(seconds, int | float) and 0 < seconds < math.inf:
        return math.ceil(1000 * seconds)
    raise TensorSwapError("BAD_ARGUMENT", f"{name} must be a number of seconds above 0, not {seconds!r}")


class Work:
    """A round that is under way. Its tensors take their results when it commits, so leave them be until then."""

    def __init__(self, group: "Group", outcome: Future[Result]) -> None:
        self._group = group
        self._outcome = outcome

    def is_completed(self) -> bool:
        return self._outcome.done()

    def wait(self) -> Result:
        with self._group._leaving_if_interrupted():
            return self._group._bridge.wait(self._outcome)


class Group:
    """One worker's place in a group, from `join`. Every worker makes the same calls in the same order."""

    def __init__(self, bridge: Bridge, worker: int, ranks: Ranks | None) -> None:
        self._bridge = bridge
        self._worker = worker
        self._ranks = ranks
        self._rounds = Rounds(bridge, worker)
        self._pid = os.getpid()
        self._has_left = False
        atexit.register(self._at_exit)

    @overload
    def all_reduce(
        self, tensors: Tensors, op: Op = ..., weight: float = ..., wire: Wire = ..., async_op: Literal[False] = ...
    ) -> Result: ...
    @overload
    def all_reduce(
        self, tensors: Tensors, op: Op = ..., weight: float = ..., wire: Wire = ..., *, async_op: Literal[True]
    ) -> Work: ...
    def all_reduce(
        self, tensors: Tensors, op: Op = "sum", weight: float = 1, wire: Wire = "exact", async_op: bool = False
    ) -> Result | Work:
        """Reduces in place. A round that fails leaves the tensors as they were."""
        named = {"tensor": tensors} if isinstance(tensors, torch.Tensor) else tensors
        if not isinstance(named, Mapping):
            raise TensorSwapError(
                "BAD_ARGUMENT", f"all_reduce takes a tensor or a dict of them, not {type(tensors).__name__}"
            )
        # Such as a count of tokens, summed by torch or NumPy.
        weight = weight.item() if hasattr(weight, "item") else weight
        if not isinstance(op, str):
            raise TensorSwapError("BAD_ARGUMENT", f"op must be 'sum' or 'mean', not {op!r}")
        if isinstance(weight, float) and not math.isfinite(weight):
            raise TensorSwapError("BAD_ARGUMENT", f"weight must be finite, not {weight}")
        self._check_present()
        with self._leaving_if_interrupted():
            work = Work(self, self._rounds.start(named, op, weight, wire))
            return work if async_op else work.wait()

    def all_reduce_grads(self, model: torch.nn.Module, weight: float = 1, wire: Wire = "exact") -> Result:
        """The weighted mean of the gradients. A missing one counts as zero, and stays None if it is missing for all."""
        if not isinstance(model, torch.nn.Module):
            raise TensorSwapError("BAD_ARGUMENT", f"all_reduce_grads takes a module, not {type(model).__name__}")
        parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        grads = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in parameters.items()}
        # Infinity is the one mark that no weight and no wire can round away.
        marks = torch.tensor(
            [0 if p.grad is None else math.inf for p in parameters.values()], dtype=torch.float32, device="cpu"
        )
        result = self.all_reduce({**grads, _HAS_GRADIENT: marks}, "mean", weight, wire)
        for (name, parameter), is_unused in zip(parameters.items(), marks.isfinite().tolist(), strict=True):
            parameter.grad = None if is_unused else grads[name]
        return result

    def sync_state(self, *holders: Holder) -> bool:
        """Lets joiners in, and returns whether this worker was one, whose `holders` now have the others' state.

        A holder is a dict, or has `state_dict` and `load_state_dict`, as models, optimizers and schedulers do.
        """
        check_holders(holders)
        self._check_present()
        with self._leaving_if_interrupted():
            self._finish_rounds()
            turn = self._bridge.call("group.sync", worker=self._worker)
            if turn is None:
                return False
            try:
                if "lengths" in turn:
                    self._take_state(turn["handle"], turn["lengths"], holders)
                else:
                    self._give_state(turn["handle"], holders)
            finally:
                self._bridge.release(turn["handle"])
            return "lengths" in turn

    def leave(self) -> None:
        """Lets calls that are under way finish. The others do not count it as a failure."""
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

    def _give_state(self, sync: int, holders: Sequence[Holder]) -> None:
        try:
            tensors = pack(holders)
            spans, size = lay_out(tensor.nbytes for tensor in tensors)
            staging = Staging(self._bridge, size)
        except Exception as error:
            failure = error.message if isinstance(error, TensorSwapError) else repr(error)
            self._bridge.call("group.supply", sync=sync, failure=failure)
            return
        with closing(staging):
            staging.put(tensors, spans)
            self._bridge.call("group.supply", sync=sync, staging=staging.handle, spans=spans)

    def _take_state(self, sync: int, lengths: list[int], holders: Sequence[Holder]) -> None:
        try:
            if not lengths:
                raise TensorSwapError("UNSUPPORTED_FORMAT", "the state that came is not from Python's sync_state")
            spans, size = lay_out(lengths)
            with closing(Staging(self._bridge, size)) as staging:
                self._bridge.call("group.take", sync=sync, staging=staging.handle, spans=spans)
                self._bridge.release(sync)
                states = unpack([staging.bytes_at(span) for span in spans])
            restore(holders, states)
        except TensorSwapError:
            # The others count it as a member by now, and it must not train from the wrong state.
            self.leave()
            raise
