"""An open model's bytes. Nothing here needs torch."""

import mmap
import os
from collections import deque
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ._bridge import Bridge
from ._errors import TensorSwapError
from ._memory import SharedMemory
from ._tickets import ticket_argument

# A window is shared memory that is cut into slots. The bridge fills some while this process empties others.
SLOT_BYTES = 4 << 20
SLOTS = 8
# Smaller things are not worth a mapping of their own, nor giving up the GIL to copy.
LARGE_BYTES = 256 << 10

# What the bridge says of a tensor or a file that it sends: its `byteLength`, and a tensor's name, dtype and shape.
ItemInfo = dict[str, Any]
Bytes = TypeVar("Bytes")


@dataclass(frozen=True)
class TensorInfo:
    """What a model's manifest says of a tensor."""

    dtype: str
    """The element type as safetensors names it, such as `BF16`."""
    shape: tuple[int, ...]
    """The shape as safetensors has it."""
    nbytes: int
    """The size of its data."""
    file: str
    """The path of the file that holds it."""
    layer: int | None
    """The number of its layer, from 0. None for embeddings, heads and unknown names."""
    cid: str | None
    """The CID of its data. None if the model's blocks were not cut at tensor boundaries."""


def allocate(size: int) -> memoryview:
    """Private memory. A large piece costs nothing until it is written."""
    if size < LARGE_BYTES:
        return memoryview(bytearray(size))
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise TensorSwapError("TOO_LARGE", f"cannot have {size:,} bytes of memory: {error}") from None
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def take_open_options(options: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns the options that choose files, which leaves the peer options."""
    taken = {name: options.pop(name, None) for name in ("subfolder", "variant", "include", "exclude")}
    return taken | {name: [taken[name]] for name in ("include", "exclude") if isinstance(taken[name], str)}


class Destination(Protocol[Bytes]):
    """Where the things that a call yields are put."""

    def allocate(self, size: int) -> Bytes: ...

    def write(self, window: SharedMemory, at: int, into: Bytes, start: int, count: int) -> None:
        """Has finished with the window when it returns."""


class HostMemory:
    def allocate(self, size: int) -> memoryview:
        return allocate(size)

    def write(self, window: SharedMemory, at: int, into: memoryview, start: int, count: int) -> None:
        part = into[start : start + count]
        if count < LARGE_BYTES or not hasattr(os, "preadv") or os.preadv(window.fd, [part], at) < count:
            part[:] = memoryview(window.buffer)[at : at + count]


HOST = HostMemory()


class Model:
    def __init__(self, bridge: Bridge, model: str, **options: Any) -> None:
        opened = bridge.call("weights.open", model=ticket_argument(model), **options)
        self.bridge = bridge
        self.root: str = opened["root"]
        # `org/name`, if the model was named by `hf://`.
        self.repo: str | None = opened.get("repo")
        self._handle: int = opened["handle"]
        self._idle_windows: deque[SharedMemory] = deque()

    def list(self) -> tuple[dict[str, int], dict[str, TensorInfo]]:
        """Each file's size, and the tensors in computation order."""
        listed = self.bridge.call("weights.list", handle=self._handle)
        tensors = {
            t["name"]: TensorInfo(
                t["dtype"], tuple(t["shape"]), t["byteLength"], t["file"], t.get("layer"), t.get("cid")
            )
            for t in listed["tensors"]
        }
        return {file["path"]: file["size"] for file in listed["files"]}, tensors

    def read_one(self, call: str, to: Destination[Bytes], /, **args: Any) -> tuple[ItemInfo, Bytes]:
        with closing(self.read(call, to, slots=2, **args)) as items:
            [item] = items
        return item

    def read_file(self, path: str) -> bytes:
        return bytes(self.read_one("weights.file", HOST, path=path)[1])

    def read(
        self, call: str, to: Destination[Bytes], /, slots: int = SLOTS, **args: Any
    ) -> Generator[tuple[ItemInfo, Bytes], None, None]:
        """Copies each thing that the call yields to memory of its own. The window is reused, and so is never lent."""
        bridge = self.bridge
        try:
            window = self._idle_windows.pop()
        except IndexError:
            window = SharedMemory(bridge, SLOTS * SLOT_BYTES)
        handle = bridge.call(call, handle=self._handle, **args)["handle"]

        def ask(at: int) -> Any:
            return at, bridge.submit("weights.fill", handle=handle, memory=window.handle, offset=at, bytes=SLOT_BYTES)

        try:
            fills = deque(ask(slot * SLOT_BYTES) for slot in range(slots))
            items: deque[tuple[ItemInfo, Bytes]] = deque()
            copied = 0
            while True:
                start, fill = fills.popleft()
                filled = bridge.wait(fill)
                items.extend((info, to.allocate(info["byteLength"])) for info in filled["begun"])
                at, end, whole = start, start + filled["bytes"], []
                while items:
                    info, data = items[0]
                    count = min(info["byteLength"] - copied, end - at)
                    to.write(window, at, data, copied, count)
                    at, copied = at + count, copied + count
                    if copied < info["byteLength"]:
                        break
                    whole.append(items.popleft())
                    copied = 0
                if not filled["done"]:
                    fills.append(ask(start))
                yield from whole
                if filled["done"]:
                    # After any other end, a fill may still be writing to it.
                    self._idle_windows.append(window)
                    return
        finally:
            bridge.release(handle)

    def close(self) -> None:
        self._idle_windows.clear()
        self.bridge.close()
