"""Keeps the ranks of a process group in step during one call, so that an error on one is raised on all.

A rank that fails cannot simply leave, since the others would wait for it in their next collective. So every exchange
starts with a meeting, which is one small all-reduce. A rank that fails goes to the next meeting and says so there.
"""

import hashlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._errors import TensorSwapError

T = TypeVar("T")

# During a long wait the ranks meet this often, so that no collective reaches the group's own timeout.
MEETING_SECONDS = 0.25


@contextmanager
def _holding_ctrl_c() -> Iterator[list[Callable[[], object]]]:
    """Gives a list that gets a call of the handler for each SIGINT that comes during the block."""
    held: list[Callable[[], object]] = []
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield held
        return
    signal.signal(signal.SIGINT, lambda number, frame: held.append(lambda: handler(number, frame)))
    try:
        yield held
    finally:
        signal.signal(signal.SIGINT, handler)


def _report(error: BaseException) -> tuple[str, str, bool]:
    if isinstance(error, TensorSwapError):
        return error.code, error.message, error.retryable
    code = "INTERNAL" if isinstance(error, Exception) else "ABORTED"
    return code, f"{type(error).__name__}: {error}".removesuffix(": "), False


def _disagreement(facts: list[Mapping[str, str]]) -> TensorSwapError:
    rank, theirs = next((rank, each) for rank, each in enumerate(facts) if list(each.items()) != list(facts[0].items()))
    advice = "every rank must make the same calls, with the same arguments"
    for key in (*facts[0], *theirs):
        if facts[0].get(key) != theirs.get(key):
            both = f"{facts[0].get(key, 'absent')} on rank 0, and {theirs.get(key, 'absent')} on rank {rank}"
            return TensorSwapError("BAD_ARGUMENT", f"the ranks disagree: {key} is {both}; {advice}")
    return TensorSwapError("BAD_ARGUMENT", f"rank {rank} has the tensors in another order than rank 0; {advice}")


class Lockstep:
    """One call, as a `with` block whose last act is `finish`. Without a group, this process is the only rank."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self._group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        # The numbers that a device mesh knows the ranks by.
        self.global_ranks: list[int] = [] if group is None else dist.get_process_group_ranks(group)
        self.is_alone = len(self.global_ranks) <= 1
        self._expects_meeting = not self.is_alone

    def __enter__(self) -> "Lockstep":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None and self._expects_meeting:
            with suppress(TensorSwapError), self._exchanging():
                self._meet({}, error)

    def device_for(self, wanted: str) -> torch.device:
        """Where the group can send from. Gloo claims to serve GPUs too, but copies through the host to do so."""
        backends = dict(each.split(":") for each in dist.get_backend_config(self._group).split(","))
        usable = [kind for kind, backend in backends.items() if kind == "cpu" or backend != "gloo"] or ["cpu"]
        kind = wanted if wanted in usable else usable[0]
        return torch.device(kind) if kind == "cpu" else torch.device(kind, getattr(torch, kind).current_device())

    def agree(self, facts: Mapping[str, str]) -> None:
        """Fails on every rank unless all give the same facts, in the same order."""
        if not self.is_alone:
            with self._exchanging():
                self._meet(facts)

    def share(self, value: T, is_last: bool = False) -> T:
        """Gives every rank the value of rank 0."""
        if self.is_alone:
            return value
        box = [value]
        with self._exchanging(is_last):
            self._meet({})
            dist.broadcast_object_list(box, self.global_ranks[0], self._group, self.device_for("cpu"))
        return box[0]

    def finish(self, job: Callable[[], T]) -> T:
        """Runs the job on rank 0, and gives every rank its result."""
        result: Any = job() if self.rank == 0 else None
        return self.share(result, is_last=True)  # type: ignore[no-any-return]

    def finish_waiting(self, job: Callable[[], object]) -> None:
        """The same for a job that only waits, perhaps for longer than a collective may take."""
        if self.is_alone:
            job()
            return
        future: Future[object] = Future()

        def run() -> None:
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

        if self.rank == 0:
            threading.Thread(target=run, name="tensorswap wait", daemon=True).start()
        self.finish_when(future)

    def finish_when(self, future: Future[Any]) -> None:
        """Waits for the future of rank 0, and raises its error on every rank."""
        while not self.share(self.rank == 0 and bool(wait([future], MEETING_SECONDS).done)):
            pass
        self.finish(future.result)

    def collect(self, sent: torch.Tensor, received: torch.Tensor, sizes: list[int]) -> None:
        """Fills `received` on rank 0 with what each rank has `sent`, whose `sizes` are in bytes.

        Unlike `gather`, an all-to-all takes unequal sizes. Unlike `send`, it needs no new NCCL communicators.
        """
        nothing = [0] * len(sizes)
        with self._exchanging():
            self._meet({})
            wanted = sizes if self.rank == 0 else nothing
            dist.all_to_all_single(received, sent, wanted, [sizes[self.rank], *nothing[1:]], self._group)

    @contextmanager
    def _exchanging(self, is_last: bool = False) -> Iterator[None]:
        """Ctrl-C waits for the end of the block, since no rank may stop between a meeting and what follows it."""
        with _holding_ctrl_c() as held:
            # After an error in here, either every rank knows of it or the group is broken.
            self._expects_meeting = False
            try:
                yield
                self._expects_meeting = not is_last
            except RuntimeError as error:
                raise TensorSwapError("UNREACHABLE", f"the process group has failed: {error}") from error
            finally:
                for handle in held[:1]:
                    handle()

    def _meet(self, facts: Mapping[str, str], error: BaseException | None = None) -> None:
        digest = int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:7], "little")
        state = torch.tensor([error is not None, digest, -digest], device=self.device_for("cpu"))
        dist.all_reduce(state, dist.ReduceOp.MAX, self._group)
        has_failed, highest, negated_lowest = state.tolist()
        if not has_failed and highest == -negated_lowest:
            return
        told: list[Any] = [None] * len(self.global_ranks)
        dist.all_gather_object(told, (None if error is None else _report(error), facts), self._group)
        for rank, (report, _) in enumerate(told):
            if report is not None:
                raise TensorSwapError(report[0], f"on rank {rank}: {report[1]}", report[2])
        raise _disagreement([each for _, each in told])
