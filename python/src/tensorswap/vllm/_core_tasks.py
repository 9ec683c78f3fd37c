"""Runs long tasks on the thread of an engine's core, between its steps, so that it goes on generating.

A task is a generator that yields whenever it has to wait. Tasks run one after another.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from vllm.v1.engine import EngineCoreRequestType

T = TypeVar("T")
Task = Generator[None, None, T]

_BUSY_SECONDS = 0.005
_IDLE_SECONDS = 0.1


def result_of(future: Future[T]) -> Task[T]:
    while not future.done():
        yield
    return future.result()


class CoreTasks:
    def __init__(self, core: Any, idle_task: Callable[[], Task[None] | None]) -> None:
        """`idle_task` is asked from time to time while no task runs."""
        self._core = core
        self._idle_task = idle_task
        self._tasks = deque[tuple[Task[Any], Future[Any]]]()
        self._idle_at = 0.0
        self.has_loop = hasattr(core, "input_queue")
        """False for a core in its caller's process, which steps only when it is told to."""
        if self.has_loop:
            self._added, self._answered = threading.Event(), threading.Event()
            self._join_loop()
        else:
            self._join_steps()

    def run(self, task: Task[T]) -> T | Future[T]:
        """A core with a loop of its own takes a future as a call's answer."""
        if not self.has_loop:
            return self.wait(task)
        future = Future[T]()
        self._tasks.append((task, future))
        self._added.set()
        return future

    def wait(self, task: Task[T]) -> T:
        """Runs a task to its end, while the core does not step."""
        future = Future[T]()
        self._tasks.append((task, future))
        try:
            self._advance()
            while not future.done():
                time.sleep(_BUSY_SECONDS)
                self._advance()
        finally:
            # After Ctrl-C, the task must not go on in some later step.
            task.close()
        return future.result()

    def _advance(self) -> None:
        if not self._tasks and time.monotonic() >= self._idle_at:
            self._idle_at = time.monotonic() + _IDLE_SECONDS
            if (idle := self._idle_task()) is not None:
                self._tasks.append((idle, Future()))
        while self._tasks:
            task, future = self._tasks[0]
            try:
                return next(task)
            except StopIteration as end:
                future.set_result(end.value)
            except Exception as error:
                future.set_exception(error)
            self._tasks.popleft()

    def _join_steps(self) -> None:
        post_step = self._core.post_step

        def after_step(*args: Any, **kwargs: Any) -> None:
            post_step(*args, **kwargs)
            self._advance()

        self._core.post_step = after_step

    def _join_loop(self) -> None:
        handle = self._core._handle_client_request

        def handle_ours(kind: Any, request: Any) -> None:
            if request is not self:
                return handle(kind, request)  # type: ignore[no-any-return]
            self._advance()
            self._answered.set()

        self._core._handle_client_request = handle_ours
        threading.Thread(target=self._wake, name="tensorswap tasks", daemon=True).start()

    def _wake(self) -> None:
        while True:
            self._added.wait(_BUSY_SECONDS if self._tasks else _IDLE_SECONDS)
            self._added.clear()
            self._core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, self))
            self._answered.wait()
            self._answered.clear()
