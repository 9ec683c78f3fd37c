"""Reads what the peer's workers put into a window. docs/formats/bridge.md describes a flow."""

from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from ._bridge import Bridge
from ._copying import BATCH_BYTES, BATCH_PARTS, Bytes, Copier, Destination, ItemInfo, Part, read_into
from ._errors import TensorSwapError
from ._memory import SharedMemory


def _fill(window: SharedMemory, position: int, views: list[memoryview]) -> None:
    try:
        read_into(window.fd, views, position % window.size)
    except (OSError, EOFError) as error:
        raise TensorSwapError("IO_ERROR", f"cannot read the memory shared with tensorswap: {error!r}") from error


def read_flow(
    bridge: Bridge, request: dict[str, Any], window: SharedMemory, to: Destination[Bytes], copier: Copier
) -> Generator[tuple[ItemInfo, Bytes], None, None]:
    handle = bridge.call("weights.flow", memory=window.handle, **request)["handle"]
    items: deque[tuple[ItemInfo, Bytes]] = deque()
    whole: deque[tuple[ItemInfo, Bytes]] = deque()
    # How many bytes of the flow, and of the first of `items`, have been put into batches.
    position = taken = 0

    def next_batch(end: int) -> list[Part]:
        nonlocal position, taken
        parts: list[Part] = []
        limit = min(end, position + BATCH_BYTES, position + window.size - position % window.size)
        while items and len(parts) < BATCH_PARTS:
            info, data = items[0]
            if size := min(info["byteLength"] - taken, limit - position):
                parts.append(Part(data, taken, size))
            position, taken = position + size, taken + size
            if taken < info["byteLength"]:
                break
            whole.append(items.popleft())
            taken = 0
        return parts

    def copy_up_to(end: int) -> None:
        jobs: list[Callable[[], None]] = []
        while True:
            fill = partial(_fill, window, position)
            if not (parts := next_batch(end)):
                return copier.run(jobs)
            jobs.append(partial(to.write, parts, fill))

    try:
        asked = bridge.submit("weights.next", handle=handle, consumed=0)
        while True:
            answer = bridge.wait(asked)
            if not answer["done"]:
                asked = bridge.submit("weights.next", handle=handle, consumed=position)
            items.extend((info, to.allocate(info["byteLength"])) for info in answer["begun"])
            copy_up_to(answer["end"])
            while whole:
                yield whole.popleft()
            if answer["done"]:
                return
    finally:
        bridge.release(handle)
