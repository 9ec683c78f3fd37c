"""A worker's rounds: tensors go into shared memory when it calls, and results come out once they are committed."""

import math
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal

import torch

from .._bridge import Bridge
from .._errors import TensorSwapError
from ._group_drift import Fingerprints
from ._group_staging import Span, Staging, StagingPool, lay_out
from ._group_state import problem_with
from ._group_sync import RoundCount

Op = Literal["sum", "mean"]
Wire = Literal["exact", "bf16", "int8"]

_DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
# No parameter's name starts with a dot.
_RESIDUAL = ".residual"


@dataclass(frozen=True)
class Result:
    """The outcome of a round that has committed."""

    contributors: list[str]
    """The peer ids of the workers that were counted."""
    round: int
    """Counts the group's committed rounds, from 1."""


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

    def checked(self) -> dict[str, Any]:
        """The options as arguments of `group.reduce`. It checks only what the child cannot."""
        # The weight may be a scalar of torch or NumPy, such as a count of tokens.
        weight = self.weight.item() if hasattr(self.weight, "item") else self.weight
        if not isinstance(self.op, str):
            raise TensorSwapError("BAD_ARGUMENT", f"op must be 'sum' or 'mean', not {self.op!r}")
        if isinstance(weight, float) and not math.isfinite(weight):
            raise TensorSwapError("BAD_ARGUMENT", f"weight must be finite, not {weight}")
        return {**vars(self), "weight": weight, "residual": None if self.residual is None else _RESIDUAL}


def _is_expanded(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    return any(size > 1 and step == 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _describe(name: object, tensor: object) -> dict[str, Any]:
    """A tensor's name, dtype and shape. One that could not take a result is refused now, before the round starts."""
    if not isinstance(name, str):
        problem = "needs a string as its name"
    elif not isinstance(tensor, torch.Tensor):
        problem = f"must be a torch.Tensor, not {type(tensor).__name__}"
    elif tensor.dtype not in _DTYPES:
        problem = f"is {tensor.dtype}, and only float32, float16 and bfloat16 are reduced"
    elif found := problem_with(tensor):
        problem = found
    elif tensor.layout != torch.strided:
        problem = "is sparse, and all_reduce takes only dense data"
    elif _is_expanded(tensor):
        problem = "is expanded, so its elements cannot each take a result; clone it"
    else:
        return {"name": name, "dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape)}
    raise TensorSwapError("BAD_ARGUMENT", f"the tensor {name!r} {problem}")


class Rounds:
    """A thread of its own writes results back, in the order of the calls, so that nobody has to be waiting."""

    def __init__(self, bridge: Bridge, worker: int) -> None:
        self.last: Future[Result] | None = None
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
        described = [_describe(name, tensor) for name, tensor in named.items()]
        tensors = list(named.values())
        spans, size = lay_out([tensor.nbytes for tensor in tensors] * 2)
        inputs, results = spans[: len(tensors)], spans[len(tensors) :]
        outcome = Future[Result]()
        outcome.set_running_or_notify_cancel()

        def end() -> None:
            try:
                try:
                    reply = call.result()
                    self._fill(staging, tensors, results)
                finally:
                    self._pool.give_back(staging)
            except Exception as error:
                outcome.set_exception(error)
            else:
                self.round_count.rounds = reply["totalRounds"]
                self.fingerprints.note_averaged(parameters or ())
                outcome.set_result(Result(reply["contributors"], reply["round"]))

        with self._starting:
            staging = self._pool.take(size)
            try:
                staging.put(tensors, inputs)
                where = {"worker": self._worker, "staging": staging.handle, "inputs": inputs, "results": results}
                call = self._bridge.submit("group.reduce", tensors=described, **arguments, **where)
            except Exception:
                self._pool.give_back(staging)
                raise
            self._endings.put(end)
            self.last = outcome
        return outcome

    def close(self) -> None:
        """The bridge must be closed first, which ends every call."""
        self._endings.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self._pool.close()

    def _fill(self, staging: Staging, tensors: list[torch.Tensor], spans: list[Span]) -> None:
        try:
            staging.fill(tensors, spans)
        except Exception:
            # The others have this round's result, so a worker that lacks it must not go on with them.
            self._bridge.submit("group.leave", worker=self._worker)
            raise

    def _run(self) -> None:
        while (end := self._endings.get()) is not None:
            end()
            # The function holds the caller's tensors, which must not stay alive while this thread waits.
            del end
