"""Lets any rank read a publisher's followers on its own.

Programs read `followers` under `if rank == 0` to log them, and in loops that each rank leaves at another turn. A
collective would hang in both, so the other ranks ask rank 0 through torch's store, where a thread answers them.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple
from typing import Any

import torch.distributed as dist

from .._errors import TensorSwapError
from ._follower_watch import FollowerStatus

_POLL_SECONDS = 0.05
_ANSWER_SECONDS = 60


@contextmanager
def _using_the_store() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TensorSwapError("UNREACHABLE", f"the process group's store has failed: {error}") from error


class SharedFollowers:
    """One key counts the questions, and another holds the latest answer with the count that it answers.

    Both sides poll, since a wait in the store would hold up torch's own use of it, and would not hear Ctrl-C.
    """

    def __init__(self, key: str) -> None:
        self._store = dist.distributed_c10d._get_default_store()
        self._questions, self._answer = f"tensorswap/{key}/questions", f"tensorswap/{key}/answer"
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def serve(self, statuses: Callable[[], list[FollowerStatus]]) -> None:
        """Runs on rank 0, before any other rank may ask."""
        with _using_the_store():
            self._store.add(self._questions, 0)
            self._tell(0)
        self._thread = threading.Thread(target=self._answer_all, args=[statuses], name="tensorswap ranks", daemon=True)
        self._thread.start()

    def ask(self) -> list[FollowerStatus]:
        deadline = time.monotonic() + _ANSWER_SECONDS
        with _using_the_store():
            question = self._store.add(self._questions, 1)
            while (answer := json.loads(self._store.get(self._answer)))["question"] < question:
                if time.monotonic() > deadline:
                    message = f"rank 0 has not listed the followers within {_ANSWER_SECONDS} s"
                    raise TensorSwapError("TIMEOUT", message, True)
                time.sleep(_POLL_SECONDS / 5)
        if "error" in answer:
            raise TensorSwapError(*answer["error"])
        return [FollowerStatus(id, address, tuple(holds), applied) for id, address, holds, applied in answer["rows"]]

    def close(self) -> None:
        self._closed.set()
        if self._thread is not None:
            self._thread.join()

    def _tell(self, question: float, **answer: Any) -> None:
        self._store.set(self._answer, json.dumps({"question": question, **answer}))

    def _answer_all(self, statuses: Callable[[], list[FollowerStatus]]) -> None:
        answered = 0
        # A store that is gone has ended the job, and nobody is left to ask.
        with suppress(RuntimeError):
            while not self._closed.wait(_POLL_SECONDS):
                if (asked := int(self._store.get(self._questions))) == answered:
                    continue
                try:
                    self._tell(asked, rows=[astuple(status) for status in statuses()])
                except TensorSwapError as error:
                    self._tell(asked, error=[error.code, f"on rank 0: {error.message}", error.retryable])
                answered = asked
            self._tell(float("inf"), error=["CLOSED", "rank 0 has closed the publisher"])
