"""A state dict as a safetensors file, and back."""

import ctypes
import io
import json
import math
import mmap
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._bridge import Bridge
from .._errors import TensorSwapError, disk_error, some_of
from ._dtypes import DTYPES, tensor_over

# The most that is copied off a device at once, and how often the peer is told that it may read on.
PIECE_BYTES = 16 << 20

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class TensorSpec(NamedTuple):
    """What a file's header says of a tensor."""

    dtype: torch.dtype
    shape: Sequence[int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def spec_of(name: object, tensor: object) -> TensorSpec:
    if not isinstance(tensor, torch.Tensor):
        raise TensorSwapError("BAD_ARGUMENT", f"{name} is a {type(tensor).__name__}, and not a tensor")
    if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "__tensor_flatten__"):
        raise TensorSwapError("BAD_ARGUMENT", f"{name} is meta, sparse or sharded; publish a whole, dense tensor")
    return TensorSpec(tensor.dtype, tuple(tensor.shape))


def in_file_order(specs: Mapping[str, TensorSpec]) -> list[str]:
    """Wider elements come first, which keeps every tensor aligned."""
    return sorted(specs, key=lambda name: -specs[name].dtype.itemsize)


def _describe(name: object, spec: TensorSpec) -> dict[str, Any]:
    if not isinstance(name, str) or name == "__metadata__":
        raise TensorSwapError("BAD_ARGUMENT", f"{name!r} cannot be the name of a tensor")
    if spec.dtype not in _NAMES:
        raise TensorSwapError("UNSUPPORTED_FORMAT", f"{name} is {spec.dtype}, which safetensors does not have")
    dtype, shape = _NAMES[spec.dtype], list(spec.shape)
    # safetensors counts 4-bit values, and torch counts pairs of them.
    return {"dtype": dtype, "shape": [*shape[:-1], 2 * (shape or [1])[-1]] if dtype == "F4" else shape}


def _lay_out(specs: Mapping[str, TensorSpec], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int], int]:
    """A file's header, where each tensor starts in the file, and the file's size."""
    header = {name: _describe(name, spec) for name, spec in specs.items()}
    if not header:
        raise TensorSwapError("BAD_ARGUMENT", "the state dict is empty")
    end = 0
    for name in in_file_order(specs):
        start, end = end, end + specs[name].nbytes
        header[name]["data_offsets"] = [start, end]
    text = json.dumps({"__metadata__": {"format": "pt", **metadata}, **header}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    return head, {name: len(head) + entry["data_offsets"][0] for name, entry in header.items()}, len(head) + end


def _pieces(tensor: torch.Tensor) -> Iterator[memoryview]:
    """The tensor's bytes in order. Each piece is valid until the next, and no larger copy is made on any device."""
    tensor = tensor.detach()
    if tensor.nbytes > PIECE_BYTES:
        rows = tensor.view(-1) if tensor.is_contiguous() else tensor
        step = PIECE_BYTES // (tensor.nbytes // len(rows))
        for part in rows.split(step) if step > 0 else rows.unbind():
            yield from _pieces(part)
    elif tensor.nbytes > 0:
        dense = tensor.resolve_conj().resolve_neg().contiguous()
        # torch keeps pinned memory for reuse, and a GPU fills it several times faster than fresh pages.
        dense = torch.empty_like(dense, device="cpu", pin_memory=True).copy_(dense) if dense.is_cuda else dense.cpu()
        yield memoryview((ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr())).cast("B")


def write_file(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """The file that a `Draft` would make of these tensors."""
    specs = {name: spec_of(name, tensor) for name, tensor in tensors.items()}
    head, _, _ = _lay_out(specs, {})
    try:
        with path.open("wb") as file:
            file.write(head)
            for name in in_file_order(specs):
                file.writelines(_pieces(tensors[name]))
    except OSError as error:
        raise disk_error(f"write {path}", error) from None


class _DraftFile:
    """A file that the peer has made at its full size, and that may still hold the bytes of a retired version."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.written = 0
        """How far the file has been written from its start without a gap."""
        self.reported = 0
        self._ends_by_start: dict[int, int] = {}
        self._file: io.FileIO | None = None

    def write(self, folder: Path, data: memoryview, start: int) -> None:
        """Closes the file after its last byte, which is when a network file system reports a failed write."""
        try:
            self._file = self._file or io.FileIO(folder / self.name, "r+")
            done = 0
            while done < len(data):
                done += os.pwrite(self._file.fileno(), data[done:], start + done)
            self._ends_by_start[start] = start + done
            while self.written in self._ends_by_start:
                self.written = self._ends_by_start.pop(self.written)
            if self.written == self.size:
                self.close()
        except OSError as error:
            raise disk_error(f"write {folder / self.name}", error) from None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class Draft:
    """A version that is written into the publisher's folder, while the peer hashes and compares it right behind.

    Tensors may come in any order, and `in_file_order` is the fastest. Tied tensors are written under each name. Their
    blocks are the same blocks, so they travel once. Leaving the `with` block without `commit` changes nothing.
    """

    def __init__(
        self,
        bridge: Bridge,
        weight_files: Mapping[str, Mapping[str, TensorSpec]],
        small_files: Mapping[str, bytes] | None = None,
        header_metadata: Mapping[str, str] | None = None,
        **args: Any,
    ) -> None:
        self._bridge = bridge
        self._unwritten: dict[str, tuple[TensorSpec, _DraftFile, int]] = {}
        heads = [(_DraftFile(name, len(data)), data) for name, data in (small_files or {}).items()]
        for file_name, specs in weight_files.items():
            head, starts, size = _lay_out(specs, header_metadata or {})
            heads.append((file := _DraftFile(file_name, size), head))
            self._unwritten.update({name: (specs[name], file, start) for name, start in starts.items()})
        self._files = [file for file, _ in heads]
        draft = bridge.call("channel.draft", files=[{"name": f.name, "size": f.size} for f in self._files], **args)
        self._handle: int = draft["handle"]
        self._folder = Path(draft["path"])
        self._reports: deque[Future[Any]] = deque()
        try:
            for file, head in heads:
                self._put(file, memoryview(head), 0)
        except BaseException:
            self.close()
            raise

    def write(self, name: str, tensor: torch.Tensor) -> None:
        """The tensor may change, or be freed, once this has returned."""
        if name not in self._unwritten:
            raise TensorSwapError("BAD_ARGUMENT", f"{name} came twice, or is not among the version's tensors")
        spec, file, start = self._unwritten[name]
        dtype, shape = spec_of(name, tensor)
        if dtype != spec.dtype or shape != tuple(spec.shape):
            given, expected = f"{dtype} {list(shape)}", f"{spec.dtype} {list(spec.shape)}"
            raise TensorSwapError("BAD_ARGUMENT", f"{name} is {given}, but was announced as {expected}")
        for piece in _pieces(tensor):
            self._put(file, piece, start)
            start += len(piece)
        del self._unwritten[name]

    def commit(self) -> dict[str, Any]:
        """Returns once the version has been announced."""
        if self._unwritten:
            raise TensorSwapError("BAD_ARGUMENT", f"the version lacks {some_of(list(self._unwritten))}")
        while self._reports:
            self._bridge.wait(self._reports.popleft())
        result: dict[str, Any] = self._bridge.call("channel.commit", handle=self._handle)
        return result

    def close(self) -> None:
        for file in self._files:
            with suppress(OSError):
                file.close()
        self._bridge.release(self._handle)

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _put(self, file: _DraftFile, data: memoryview, start: int) -> None:
        # A peer that has failed or gone is noticed here, before the whole model has been written for nothing.
        while self._reports and self._reports[0].done():
            self._reports.popleft().result()
        if len(data) == 0:
            return
        file.write(self._folder, data, start)
        if start == 0 or file.written == file.size or file.written - file.reported >= PIECE_BYTES:
            file.reported = file.written
            report = self._bridge.submit("channel.wrote", handle=self._handle, name=file.name, bytes=file.written)
            self._reports.append(report)


def map_tensors(folder: Path, listed: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
    """`listed` is the peer's choice of a folder's tensors, with the place of each in its file."""
    files: dict[str, memoryview] = {}
    tensors: dict[str, torch.Tensor] = {}
    for about in listed:
        if about["file"] not in files:
            with (folder / about["file"]).open("rb") as file:
                files[about["file"]] = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        own = files[about["file"]][about["offset"] : about["offset"] + about["byteLength"]]
        if about["offset"] % getattr(DTYPES.get(about["dtype"]), "itemsize", 1):
            own = memoryview(bytearray(own))
        tensors[about["name"]] = tensor_over(own, about["name"], about["dtype"], about["shape"])
    return tensors
