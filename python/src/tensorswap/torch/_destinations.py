"""Where the bytes of arriving tensors go, for each kind of device."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate, pairwise
from typing import Any, Protocol

import torch

from .._copying import BATCH_BYTES, Destination, HostMemory, ItemInfo, Part
from .._errors import TensorSwapError
from ._dtypes import tensor_over, torch_layout

# The device may have this many pinned buffers yet to empty. Each copying thread can be filling one more.
QUEUED_BUFFERS = 4


def checked_device(given: Any) -> torch.device:
    """Finds a device that this machine lacks before anything is fetched for it."""
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        advice = "only from_pretrained takes 'auto'" if given == "auto" else "write it like 'cpu' or 'cuda:0'"
        raise TensorSwapError("BAD_ARGUMENT", f"device {given!r} is not one that torch can use; {advice}") from None
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise TensorSwapError("BAD_ARGUMENT", f"device '{device}' cannot be used here: {cause}") from None
    return device


class TensorDestination(Destination[Any], Protocol):
    def tensor(self, info: ItemInfo, data: Any) -> torch.Tensor:
        """Called once all of `data` has been written. The result is complete, for any stream."""


class _ThroughHost(HostMemory):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def tensor(self, info: ItemInfo, data: memoryview) -> torch.Tensor:
        return tensor_over(data, info["name"], info["dtype"], info["shape"]).to(self._device)


class CopyStream:
    """All that staging needs of CUDA. The copies have their own stream, and do not wait for the caller's."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    def allocate(self, size: int) -> torch.Tensor:
        with self._current():
            return torch.empty(size, dtype=torch.uint8, device=self._stream.device)

    def pin(self, size: int) -> torch.Tensor:
        # A new thread's current device is the first one, on which pinning would otherwise make a context.
        with self._current():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Callable[[], None]:
        """Queues a copy into the first of each pair from the second. The result waits for them all."""
        with self._current():
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        wait: Callable[[], None] = self._stream.record_event().synchronize
        return wait

    def hand_over(self, data: torch.Tensor) -> None:
        self._stream.synchronize()
        # Once it is freed, its memory must not take a later tensor while the caller's kernels still read it.
        data.record_stream(torch.cuda.current_stream(data.device))

    def _current(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream)


class ThroughPinnedBuffers:
    """No tensor is ever whole on the host."""

    def __init__(self, stream: CopyStream) -> None:
        self._stream = stream
        # Oldest first, each with what waits until the device has emptied it.
        self._queued: deque[tuple[torch.Tensor, Callable[[], None]]] = deque()
        self._taking = threading.Lock()

    def allocate(self, size: int) -> torch.Tensor:
        return self._stream.allocate(size)

    def write(self, parts: Sequence[Part], fill: Callable[[list[memoryview]], None]) -> None:
        pinned = self._empty_buffer()
        view = memoryview((ctypes.c_ubyte * BATCH_BYTES).from_address(pinned.data_ptr())).cast("B")
        cuts = [slice(*ends) for ends in pairwise(accumulate((part.size for part in parts), initial=0))]
        fill([view[cut] for cut in cuts])
        # The tensor may have been allocated in inference mode, outside which it could not be written.
        with torch.inference_mode():
            pairs = [(into[at : at + size], pinned[cut]) for (into, at, size), cut in zip(parts, cuts, strict=True)]
            self._queued.append((pinned, self._stream.copy(pairs)))

    def tensor(self, info: ItemInfo, data: torch.Tensor) -> torch.Tensor:
        dtype, shape = torch_layout(info["name"], info["dtype"], info["shape"])
        if data.numel() == 0:
            return torch.empty(shape, dtype=dtype, device=data.device)
        self._stream.hand_over(data)
        return data.view(dtype).view(shape).detach()

    def _empty_buffer(self) -> torch.Tensor:
        with self._taking:
            oldest = self._queued.popleft() if len(self._queued) >= QUEUED_BUFFERS else None
        if oldest is None:
            return self._stream.pin(BATCH_BYTES)
        pinned, wait = oldest
        wait()
        return pinned


def destination_on(device: torch.device) -> TensorDestination:
    return ThroughPinnedBuffers(CopyStream(device)) if device.type == "cuda" else _ThroughHost(device)
