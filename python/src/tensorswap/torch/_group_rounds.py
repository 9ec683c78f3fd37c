"""A worker's rounds: tensors go into shared memory when it calls, and results come out once they are committed."""

import math
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch

from .._bridge import Bridge
from .._errors import TensorSwapError
from ._group_drift import Fingerprints
from ._group_metrics import RoundMetrics, metrics_of
from ._group_operands import as_bits, describe_moved, describe_reduced
from ._group_roster import Roster
from ._group_staging import Staging, StagingPool, lay_out
from ._group_sync import RoundCount

Op = Literal["sum", "mean", "max", "min"]
Wire = Literal["exact", "bf16", "int8"]
Reply = dict[str, Any]

# No parameter's name starts with a dot.
_RESIDUAL = ".residual"


@dataclass(frozen=True)
class Result:
    """The outcome of a round that has committed."""

    contributors: list[str]
    """The peer ids of the workers that were counted, in rank order."""
    round: int
    """Counts the group's committed rounds, from 1."""
    metrics: RoundMetrics = field(compare=False)
    """What the round cost this worker, and who held it up."""


@dataclass(frozen=True)
class Gathered(Result):
    tensors: list[dict[str, torch.Tensor]]
    """Those of each contributor."""


Outcome = TypeVar("Outcome", bound=Result)


def _outcome_of(reply: Reply) -> dict[str, Any]:
    """The fields of a `Result`."""
    return {"contributors": reply["contributors"], "round": reply["round"], "metrics": metrics_of(reply)}


def _plain(number: Any) -> Any:
    """A weight or a step may be a scalar of torch or NumPy, such as a count of tokens."""
    return number.item() if hasattr(number, "item") else number


def _empty_like(named: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: torch.empty(each.shape, dtype=each.dtype, device=each.device) for name, each in named.items()}


@dataclass(frozen=True)
class RoundOptions:
    """A call's arguments beside its tensors, as the caller gave them."""

    op: Op
    weight: float
    wire: Wire
    step: int | None
    scope: str | Literal[False] = ""
    """int8 keeps its error feedback by scope and tensor name. With `False`, a name may mean any tensor each time."""
    residual: torch.Tensor | None = None
    """int8's error feedback, if the caller holds it: a float32 for each element of the round, zeros at first.

    A round that commits updates it in place. It is not scaled by weights, so those should be 0 or 1.
    """
    shardings: Mapping[str, str] | None = None
    """How the tensors that are shards were cut from their wholes, in words, by name. All members must say the same."""
    generation: int = 0
    """The error feedback that this scope has from another generation is dropped."""

    def checked(self) -> dict[str, Any]:
        """The options as arguments of `group.reduce`. It checks only what the child cannot."""
        weight = _plain(self.weight)
        if not isinstance(self.op, str):
            raise TensorSwapError("BAD_ARGUMENT", f"op must be 'sum', 'mean', 'max' or 'min', not {self.op!r}")
        if isinstance(weight, float) and not math.isfinite(weight):
            raise TensorSwapError("BAD_ARGUMENT", f"weight must be finite, not {weight}")
        residual = None if self.residual is None else _RESIDUAL
        terms = {"op": self.op, "weight": weight, "wire": self.wire, "step": _plain(self.step)}
        return {**terms, "scope": self.scope, "generation": self.generation, "residual": residual}


class _Call:
    """A call of `group.reduce`, and where its tensors lie in shared memory."""

    def __init__(
        self, described: list[dict[str, Any]], arguments: dict[str, Any], tensors: list[torch.Tensor], sets: int = 1
    ) -> None:
        self.described = described
        self.arguments = arguments
        spans, self.size = lay_out([tensor.nbytes for tensor in tensors] * (1 + sets))
        self.inputs, self.results = spans[: len(tensors)], spans[len(tensors) :]


def _with_shardings(described: list[dict[str, Any]], shardings: Mapping[str, str] | None) -> list[dict[str, Any]]:
    return [{**each, "sharding": shardings.get(each["name"])} for each in described] if shardings else described


class Rounds:
    """A thread of its own writes results back, in the order of the calls, so that nobody has to be waiting."""

    def __init__(self, bridge: Bridge, worker: int, roster: Roster) -> None:
        self.roster = roster
        self.last: Future[Any] | None = None
        self.last_result: Result | None = None
        self.round_count = RoundCount()
        self.fingerprints = Fingerprints()
        self._bridge = bridge
        self._worker = worker
        self._pool = StagingPool(bridge)
        self._starting = threading.Lock()
        self._endings: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tensorswap rounds", daemon=True)
        self._thread.start()

    def start(
        self,
        named: Mapping[str, torch.Tensor],
        options: RoundOptions,
        parameters: Sequence[torch.Tensor] | None = None,
    ) -> Future[Result]:
        """`parameters` are those whose gradients the round averages. If it raises, the child has not been called."""
        arguments = options.checked()
        if parameters is not None:
            arguments["fingerprint"] = self.fingerprints.of(parameters)
        if options.residual is not None:
            named = {**named, _RESIDUAL: options.residual}
        described = [describe_reduced(name, tensor) for name, tensor in named.items()]
        tensors = list(named.values())
        call = _Call(_with_shardings(described, options.shardings), arguments, tensors)

        def finish(staging: Staging, reply: Reply) -> Result:
            staging.fill(tensors, call.results)
            self.fingerprints.note_averaged(parameters or ())
            return Result(**_outcome_of(reply))

        return self._submit(call, tensors, finish)

    def broadcast(
        self, named: Mapping[str, torch.Tensor], src: int, step: int | None, shardings: Mapping[str, str] | None = None
    ) -> Future[Result]:
        source = self.roster.source(src)
        is_source = source["id"] == self.roster.own
        described = [describe_moved(name, tensor, is_written=True) for name, tensor in named.items()]
        tensors = [as_bits(tensor) for tensor in named.values()]
        arguments = {"kind": "broadcast", "source": source, "step": _plain(step)}
        call = _Call(_with_shardings(described, shardings), arguments, tensors)

        def finish(staging: Staging, reply: Reply) -> Result:
            if not is_source:
                staging.fill(tensors, call.results)
            return Result(**_outcome_of(reply))

        return self._submit(call, tensors if is_source else [], finish)

    def gather(self, named: Mapping[str, torch.Tensor], step: int | None = None) -> Future[Gathered]:
        described = [describe_moved(name, tensor, is_written=False) for name, tensor in named.items()]
        # Memory on a device belongs to the stream that was current when it was made, so make it on the caller's thread.
        sets = [_empty_like(named) for _ in self.roster.ids]
        tensors = [as_bits(tensor) for tensor in named.values()]
        call = _Call(described, {"kind": "allGather", "step": _plain(step)}, tensors, len(sets))

        def finish(staging: Staging, reply: Reply) -> Gathered:
            count = len(reply["contributors"])
            gathered = sets[:count] + [_empty_like(sets[0]) for _ in range(count - len(sets))]
            targets = [as_bits(tensor) for each in gathered for tensor in each.values()]
            known = min(len(targets), len(call.results))
            staging.fill(targets[:known], call.results[:known])
            if "handle" in reply:
                self._take_surplus(reply["handle"], targets[known:])
            return Gathered(**_outcome_of(reply), tensors=gathered)

        return self._submit(call, tensors, finish)

    def barrier(self, step: int | None) -> Future[Result]:
        call = _Call([], {"kind": "barrier", "step": _plain(step)}, [])
        return self._submit(call, [], lambda _, reply: Result(**_outcome_of(reply)))

    def close(self) -> None:
        """The bridge must be closed first, which ends every call."""
        self._endings.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self._pool.close()

    def _submit(
        self, call: _Call, given: Sequence[torch.Tensor], finish: Callable[[Staging, Reply], Outcome]
    ) -> Future[Outcome]:
        """`given` are all of the inputs, or none. This object's thread calls `finish` if the round commits."""
        outcome = Future[Outcome]()
        outcome.set_running_or_notify_cancel()

        def end() -> None:
            try:
                try:
                    reply = answer.result()
                    with self._leaving_on_error():
                        result = finish(staging, reply)
                finally:
                    self._pool.give_back(staging)
            except Exception as error:
                outcome.set_exception(error)
            else:
                self.round_count.rounds = reply["totalRounds"]
                # A gather's tensors must not stay alive with it.
                self.last_result = Result(result.contributors, result.round, result.metrics)
                outcome.set_result(result)

        with self._starting:
            staging = self._pool.take(call.size)
            try:
                staging.put(given, call.inputs if given else [])
                where = {"staging": staging.handle, "inputs": call.inputs, "results": call.results}
                answer = self._bridge.submit(
                    "group.reduce", worker=self._worker, tensors=call.described, **call.arguments, **where
                )
            except Exception:
                self._pool.give_back(staging)
                raise
            self._endings.put(end)
            self.last = outcome
        return outcome

    def _take_surplus(self, handle: int, targets: list[torch.Tensor]) -> None:
        """Fetches the part of a gather that came from founders who joined after this worker had."""
        spans, size = lay_out(target.nbytes for target in targets)
        staging = self._pool.take(size)
        try:
            self._bridge.call("group.surplus", surplus=handle, staging=staging.handle, spans=spans)
            staging.fill(targets, spans)
        finally:
            self._pool.give_back(staging)
            self._bridge.release(handle)

    @contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            # The others have this round's result, so a worker that lacks it must not go on with them.
            self._bridge.submit("group.leave", worker=self._worker)
            raise

    def _run(self) -> None:
        while (end := self._endings.get()) is not None:
            end()
            # The function holds the caller's tensors, which must not stay alive while this thread waits.
            del end
