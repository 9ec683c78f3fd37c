"""Copies bytes from a descriptor into the memory of tensors, on several threads."""

import ctypes
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol, TypeVar

from ._bridge import Bridge
from ._errors import TensorSwapError

# What one thread copies at a time. It is a whole number of huge pages.
BATCH_BYTES = 4 << 20
# The least IOV_MAX among the systems that we run on.
BATCH_PARTS = 1024
MAX_THREADS = 8
# Smaller things are not worth a mapping of their own.
LARGE_BYTES = 256 << 10
# What torch's own allocator gives.
ALIGNMENT_BYTES = 64

# What the bridge says of a tensor or a file that it sends: its `byteLength`, and a tensor's name, dtype and shape.
ItemInfo = dict[str, Any]
Bytes = TypeVar("Bytes", covariant=True)


class Part(NamedTuple):
    """`size` bytes from `start` of something that a destination has allocated."""

    into: Any
    start: int
    size: int


class Destination(Protocol[Bytes]):
    """Where the things that a read yields are put."""

    def allocate(self, size: int) -> Bytes: ...

    def write(self, parts: Sequence[Part], fill: Callable[[list[memoryview]], None]) -> None:
        """Has `fill` write one view for each part. Several threads call it at once, each with a batch at most."""


def allocate(size: int) -> memoryview:
    """Private, aligned memory. A large piece costs nothing until it is written."""
    if size < LARGE_BYTES:
        padded = bytearray(size + ALIGNMENT_BYTES)
        start = -ctypes.addressof(ctypes.c_char.from_buffer(padded)) % ALIGNMENT_BYTES
        return memoryview(padded)[start : start + size]
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise TensorSwapError("TOO_LARGE", f"cannot have {size:,} bytes of memory: {error}") from None
    # All of it is advised, so that the kernel merges neighbouring mappings and their number stays small.
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


class HostMemory:
    def allocate(self, size: int) -> memoryview:
        return allocate(size)

    def write(self, parts: Sequence[Part], fill: Callable[[list[memoryview]], None]) -> None:
        fill([into[start : start + size] for into, start, size in parts])


HOST = HostMemory()


def read_into(fd: int, views: list[memoryview], offset: int) -> None:
    """Fills the views with the bytes that follow each other from `offset`. Raises EOFError if there are too few."""
    while views:
        if hasattr(os, "preadv"):
            count = os.preadv(fd, views, offset)
        else:
            data = os.pread(fd, len(views[0]), offset)
            views[0][: (count := len(data))] = data
        if count == 0:
            raise EOFError
        offset, full = offset + count, 0
        while full < len(views) and count >= len(views[full]):
            count, full = count - len(views[full]), full + 1
        views = [views[full][count:], *views[full + 1 :]] if full < len(views) else []


def _thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)


class Copier:
    """The threads of one read. Those of `concurrent.futures` would refuse work once the main thread has ended.

    A job holds all that it reads and writes, so one that outlasts the read touches nothing that has been freed.
    """

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._jobs: SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = SimpleQueue()
        self._limit = _thread_count()
        self._threads = 0
        self._is_closed = False

    def start(self, job: Callable[[], None]) -> Future[None]:
        if self._threads < self._limit:
            threading.Thread(target=self._work, name="tensorswap copy", daemon=True).start()
            self._threads += 1
        future = Future[None]()
        self._jobs.put((job, future))
        return future

    def run(self, jobs: Sequence[Callable[[], None]]) -> None:
        """Returns once all are done. The calling thread does the first."""
        others = [self.start(job) for job in jobs[1:]]
        for job in jobs[:1]:
            job()
        for future in others:
            self._bridge.wait(future)

    def close(self) -> None:
        self._is_closed = True
        for _ in range(self._threads):
            self._jobs.put(None)

    def _work(self) -> None:
        while (taken := self._jobs.get()) is not None:
            job, future = taken
            del taken
            if self._is_closed or not future.set_running_or_notify_cancel():
                continue
            try:
                job()
            except BaseException as error:
                future.set_exception(error)
            else:
                # The job would otherwise keep its tensors alive after their user has dropped them.
                del job
                future.set_result(None)
