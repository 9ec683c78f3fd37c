"""Where the bytes of arriving tensors go, for each kind of device."""

import ctypes
from collections import deque
from typing import Any, Protocol

import torch

from .._memory import SharedMemory
from .._model import HOST, SLOT_BYTES, Destination, HostMemory, ItemInfo
from ._dtypes import tensor_over, torch_layout

# The device empties some pinned buffers while this thread fills the next.
PINNED_BUFFERS = 4


class TensorDestination(Destination[Any], Protocol):
    def tensor(self, info: ItemInfo, data: Any) -> torch.Tensor:
        """Called once all of `data` has been written. The result is complete, for any stream."""


class _ThroughHost(HostMemory):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def tensor(self, info: ItemInfo, data: memoryview) -> torch.Tensor:
        return tensor_over(data, info["name"], info["dtype"], info["shape"]).to(self._device)


class _ThroughPinnedBuffers:
    """No tensor is ever whole on the host. The copies have their own stream, and do not wait for the caller's."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._buffers: deque[tuple[torch.Tensor, torch.cuda.Event]] = deque()

    def allocate(self, size: int) -> torch.Tensor:
        with torch.cuda.stream(self._stream):
            return torch.empty(size, dtype=torch.uint8, device=self._stream.device)

    def write(self, window: SharedMemory, at: int, into: torch.Tensor, start: int, count: int) -> None:
        if len(self._buffers) < PINNED_BUFFERS:
            pinned = torch.empty(SLOT_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        else:
            pinned, emptied = self._buffers.popleft()
            emptied.synchronize()
        HOST.write(
            window, at, memoryview((ctypes.c_ubyte * SLOT_BYTES).from_address(pinned.data_ptr())).cast("B"), 0, count
        )
        # The caller's loop may enter or leave inference mode between two parts of one tensor.
        with torch.cuda.stream(self._stream), torch.inference_mode():
            into[start : start + count].copy_(pinned[:count], non_blocking=True)
        self._buffers.append((pinned, self._stream.record_event()))

    def tensor(self, info: ItemInfo, data: torch.Tensor) -> torch.Tensor:
        dtype, shape = torch_layout(info["name"], info["dtype"], info["shape"])
        if data.numel() == 0:
            return torch.empty(shape, dtype=dtype, device=data.device)
        self._stream.synchronize()
        # Once it is freed, its memory must not take a later tensor while the caller's kernels still read it.
        data.record_stream(torch.cuda.current_stream(data.device))
        return data.view(dtype).view(shape).detach()


def destination_on(device: torch.device) -> TensorDestination:
    return _ThroughPinnedBuffers(device) if device.type == "cuda" else _ThroughHost(device)
