"""Reads tensors straight from the files that a peer on this host holds.

The bytes are copied and never mapped, so a tensor stays as it is whatever then happens to the file.
"""

import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

from ._bridge import Bridge
from ._copying import BATCH_BYTES, BATCH_PARTS, Bytes, Copier, Destination, ItemInfo, Part, read_into


class Unusable(Exception):
    """A file cannot be opened from this process, or has changed. The first `yielded` items were read before that."""

    def __init__(self, yielded: int) -> None:
        self.yielded = yielded


def _stamp(status: os.stat_result) -> str:
    """As `stampOf` in src/store/stamp.ts."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


@dataclass(frozen=True)
class _HeldFile:
    # In another mount namespace a path may lead to some other file, which has another stamp.
    paths: list[str]
    stamp: str

    def read(self, places: list[tuple[int, memoryview]]) -> None:
        """Fills each view from its offset. Raises OSError or EOFError unless the bytes are those that were hashed."""
        fd = self._open()
        try:
            runs: list[tuple[int, list[memoryview]]] = []
            end = -1
            for offset, view in places:
                if offset != end:
                    runs.append((offset, []))
                runs[-1][1].append(view)
                end = offset + len(view)
            for offset, views in runs:
                read_into(fd, views, offset)
            # A writer moves the file's times before its bytes.
            if _stamp(os.fstat(fd)) != self.stamp:
                raise OSError("the file changed while it was read")
        finally:
            os.close(fd)

    def _open(self) -> int:
        for path in self.paths:
            with suppress(OSError):
                # O_NONBLOCK keeps a pipe that has taken the file's name from blocking the thread.
                fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                if _stamp(os.fstat(fd)) == self.stamp:
                    return fd
                os.close(fd)
        raise OSError("no path leads to the file as it was hashed")


@dataclass
class _Batch:
    parts: list[Part] = field(default_factory=list)
    # The index of the file and the offset that each part comes from.
    places: list[tuple[int, int]] = field(default_factory=list)
    size: int = 0
    # The items that are whole once this batch and those before it have been read.
    whole: deque[tuple[ItemInfo, Any]] = field(default_factory=deque)


def _batches(items: list[ItemInfo], to: Destination[Bytes]) -> Iterator[_Batch]:
    """Large items are cut at multiples of a batch, so that two threads seldom fault in the same huge page."""
    batch = _Batch()
    for info in items:
        data = to.allocate(info["byteLength"])
        for start in range(0, info["byteLength"], BATCH_BYTES):
            size = min(BATCH_BYTES, info["byteLength"] - start)
            if batch.size + size > BATCH_BYTES or len(batch.parts) == BATCH_PARTS:
                yield batch
                batch = _Batch()
            batch.parts.append(Part(data, start, size))
            batch.places.append((info["file"], info["offset"] + start))
            batch.size += size
        batch.whole.append((info, data))
    yield batch


def _fill(files: list[_HeldFile], places: list[tuple[int, int]], views: list[memoryview]) -> None:
    for file, indexes in groupby(sorted(range(len(places)), key=places.__getitem__), lambda index: places[index][0]):
        files[file].read([(places[index][1], views[index]) for index in indexes])


def read_located(
    bridge: Bridge, located: dict[str, Any], to: Destination[Bytes], copier: Copier, ahead_bytes: int
) -> Generator[tuple[ItemInfo, Bytes], None, None]:
    """`located` is the result of `weights.locate`."""
    roots = ["", f"/proc/{pid}/root"] if (pid := bridge.peer_pid()) else [""]
    files = [_HeldFile([root + file["path"] for root in roots], file["stamp"]) for file in located["files"]]
    batches = _batches(located["items"], to)
    reading: deque[tuple[Future[None], deque[tuple[ItemInfo, Bytes]]]] = deque()
    yielded = 0

    def read_ahead() -> None:
        while len(reading) * BATCH_BYTES < ahead_bytes and (batch := next(batches, None)):
            bridge.check_process()
            job = partial(to.write, batch.parts, partial(_fill, files, batch.places))
            reading.append((copier.start(job), batch.whole))

    read_ahead()
    while reading:
        future, whole = reading.popleft()
        try:
            bridge.wait(future)
        except (OSError, EOFError):
            raise Unusable(yielded) from None
        read_ahead()
        while whole:
            yielded += 1
            yield whole.popleft()
