"""A thread for the work that an engine must not wait for."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Background:
    """Runs jobs one after another. Unlike a `ThreadPoolExecutor`, it does not hold up the end of the process."""

    def __init__(self) -> None:
        self._jobs = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]()
        threading.Thread(target=_serve, args=[self._jobs], name="tensorswap updates", daemon=True).start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future = Future[T]()
        self._jobs.put((job, future))
        return future


def _serve(jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]]) -> None:
    while True:
        _run(*jobs.get())


def _run(job: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(job())
    except Exception as error:
        future.set_exception(error)
