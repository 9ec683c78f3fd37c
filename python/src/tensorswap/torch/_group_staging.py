"""The shared memory through which a worker's tensors pass."""

import threading
from collections.abc import Iterable, Sequence
from typing import TypedDict

import torch

from .._bridge import Bridge
from .._memory import SharedMemory

_ALIGNMENT_BYTES = 64
_MAX_CACHED_VIEWS = 16_384


class Span(TypedDict):
    offset: int
    length: int


def lay_out(lengths: Iterable[int]) -> tuple[list[Span], int]:
    """A span for each length, and the bytes that they take."""
    spans: list[Span] = []
    end = 0
    for length in lengths:
        spans.append({"offset": end, "length": length})
        end += length + -length % _ALIGNMENT_BYTES
    return spans, end


class Staging:
    def __init__(self, bridge: Bridge, size: int) -> None:
        self.size = size
        self._bridge = bridge
        self._memory = SharedMemory(bridge, size)
        self._bytes = torch.frombuffer(self._memory.buffer, dtype=torch.uint8)
        self._views: dict[tuple[int, torch.dtype, torch.Size], torch.Tensor] = {}
        self.handle: int = bridge.call("group.stage", memory=self._memory.handle)["handle"]

    def bytes_at(self, span: Span) -> torch.Tensor:
        return self._bytes[span["offset"] : span["offset"] + span["length"]]

    # Inference mode may write to any tensor, even a parameter or one that was made in inference mode.
    @torch.inference_mode()
    def put(self, tensors: Iterable[torch.Tensor], spans: Iterable[Span]) -> None:
        """Call it on the caller's thread. A copy to the host then waits for the stream that produces the tensor."""
        for tensor, span in zip(tensors, spans, strict=True):
            self._like(tensor, span).copy_(tensor)

    @torch.inference_mode()
    def fill(self, tensors: Sequence[torch.Tensor], spans: Iterable[Span]) -> None:
        """When it returns, the values are in place for readers on every stream."""
        for tensor, span in zip(tensors, spans, strict=True):
            tensor.copy_(self._like(tensor, span))
        # A copy into a strided tensor ends in a kernel on this thread's stream, which torch does not wait for.
        for device in {tensor.device for tensor in tensors}:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
            elif device.type != "cpu":
                # On any device, a copy to the host waits for the work that is queued before it.
                torch.empty(1, device=device).cpu()

    def close(self) -> None:
        self._bridge.release(self.handle)
        self._memory.close()
        self._views.clear()
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def _like(self, tensor: torch.Tensor, span: Span) -> torch.Tensor:
        """A loop makes the same call again and again, and making a view costs more than copying a small tensor."""
        key = (span["offset"], tensor.dtype, tensor.shape)
        if (view := self._views.get(key)) is None:
            if len(self._views) >= _MAX_CACHED_VIEWS:
                self._views.clear()
            view = self._views[key] = self.bytes_at(span).view(tensor.dtype).view(tensor.shape)
        return view


class StagingPool:
    """Reuses shared memory, since fresh pages cost more than the copy into them. Each running call has its own."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._free: list[Staging] = []
        self._lock = threading.Lock()

    def take(self, size: int) -> Staging:
        with self._lock:
            self._free.sort(key=lambda staging: staging.size)
            for at, staging in enumerate(self._free):
                if staging.size >= size:
                    return self._free.pop(at)
            if self._free:
                self._free.pop().close()
        return Staging(self._bridge, size)

    def give_back(self, staging: Staging) -> None:
        with self._lock:
            self._free.append(staging)

    def close(self) -> None:
        with self._lock:
            while self._free:
                self._free.pop().close()
