"""An open model's bytes. Nothing here needs torch."""

import mmap
import os
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from ._bridge import Bridge
from ._errors import TensorSwapError
from ._memory import SharedMemory
from ._saved_text import ticket_text

# The bridge fills some slots of a window while this process empties others.
SLOT_BYTES = 4 << 20
SLOTS = 8
# Smaller things are not worth a mapping of their own, nor giving up the GIL to copy.
LARGE_BYTES = 256 << 10

About = dict[str, Any]


@dataclass(frozen=True)
class TensorInfo:
    """`dtype` and `shape` are as safetensors has them. `layer` is None outside the numbered layers."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    file: str
    layer: int | None
    cid: str | None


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
    """Removes those that choose files, which leaves the peer options."""
    taken = {name: options.pop(name, None) for name in ("subfolder", "variant", "include", "exclude")}
    return taken | {name: [taken[name]] for name in ("include", "exclude") if isinstance(taken[name], str)}


class Model:
    def __init__(self, bridge: Bridge, model: str, **options: Any) -> None:
        opened = bridge.call("weights.open", model=ticket_text(model), **options)
        self.bridge = bridge
        self.root: str = opened["root"]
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

    def read_one(self, call: str, /, **args: Any) -> tuple[About, memoryview]:
        with closing(self.read(call, slots=2, **args)) as parcels:
            [parcel] = parcels
        return parcel

    def read(
        self,
        call: str,
        /,
        place: Callable[[About], memoryview] = lambda about: allocate(about["byteLength"]),
        slots: int = SLOTS,
        **args: Any,
    ) -> Generator[tuple[About, memoryview], None, None]:
        """Copies each thing that the call yields to where `place` says. The window is reused, and so is never lent."""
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
            parcels: deque[tuple[About, memoryview]] = deque()
            copied = 0
            while True:
                start, fill = fills.popleft()
                filled = bridge.wait(fill)
                parcels.extend((about, place(about)) for about in filled["begun"])
                at, end, whole = start, start + filled["bytes"], []
                while parcels:
                    data = parcels[0][1]
                    count = min(len(data) - copied, end - at)
                    _copy(window, at, data[copied : copied + count])
                    at, copied = at + count, copied + count
                    if copied < len(data):
                        break
                    whole.append(parcels.popleft())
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


def _copy(window: SharedMemory, at: int, into: memoryview) -> None:
    if len(into) < LARGE_BYTES or not hasattr(os, "preadv") or os.preadv(window.fd, [into], at) < len(into):
        into[:] = memoryview(window.buffer)[at : at + len(into)]
