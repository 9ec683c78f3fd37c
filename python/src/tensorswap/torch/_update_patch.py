"""Changes a tensor on a GPU by a version's list of changes, which spares moving its other elements there.

The list is of use only if the tensor still holds the previous version, and nothing in torch records a write through
`.data` or by a kernel. So each load leaves a keyed checksum of the tensor, and the next load computes it again on the
device. On the CPU that would cost more than the copy that it saves.
"""

import mmap
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import TensorSwapError

# A file of a version, and the offset of a tensor in it.
Place = tuple[str, int]

PATCHED_DEVICES = {"cuda"}
# A smaller tensor is copied in less time than its checksum's kernels take to start.
MIN_PATCHED_BYTES = 1 << 20
# The key, and the products of one chunk, each take 8 bytes of the device's memory for each of these.
_CHUNK_WORDS = 1 << 22
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class _Loaded:
    """A tensor with this checksum has the bits of the one at `place` in the version `root`."""

    root: str
    place: Place
    checksum: torch.Tensor


# For each model, what was last loaded under each name.
_loaded: Any = WeakIdKeyDictionary()


@cache
def _key_on(device: torch.device) -> torch.Tensor:
    generator = torch.Generator("cpu").manual_seed(secrets.randbits(63))
    key = torch.empty(_CHUNK_WORDS, dtype=torch.int64, device="cpu").random_(-(2**63), None, generator=generator)
    return key.to(device)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(-1).view(torch.uint8)


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """For each chunk, the sum of its 16-bit words times random 64-bit ones. A change goes unseen once in 2**48."""
    words = _bytes_of(tensor).view(_INTEGERS[min(2, tensor.element_size())])
    key = _key_on(tensor.device)
    return torch.stack([(chunk * key[: len(chunk)]).sum() for chunk in words.split(_CHUNK_WORDS)])


class Patcher:
    """Writes one version's tensors into a model's, by their changes where that is possible."""

    def __init__(
        self,
        root: str,
        listed: Sequence[Mapping[str, Any]],
        tensors: Mapping[str, torch.Tensor],
        ask_for_changes: Callable[[], Mapping[str, Any] | None],
    ) -> None:
        self._root = root
        self._ask_for_changes = ask_for_changes
        # A tensor that was converted on its way to the model has other memory, and so no place.
        self._places = {
            (tensors[about["name"]].data_ptr(), about["byteLength"]): (about["file"], about["offset"])
            for about in listed
        }

    def write(self, model: torch.nn.Module, name: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
        """Has the result of `ours.copy_(theirs)`, also if it is repeated after an interruption."""
        place = self._place_of(ours, theirs)
        if place is None:
            ours.copy_(theirs)
            return
        loaded = _loaded.setdefault(model, {})
        if not self._patch(ours, place, loaded.pop(name, None)):
            ours.copy_(theirs)
        with suppress(torch.cuda.OutOfMemoryError):
            loaded[name] = _Loaded(self._root, place, _checksum(ours))

    def _place_of(self, ours: torch.Tensor, theirs: torch.Tensor) -> Place | None:
        """None unless the copy would leave the very bytes of a file in `ours`, and is worth sparing."""
        if ours.device.type not in PATCHED_DEVICES or type(ours) not in (torch.Tensor, torch.nn.Parameter):
            return None
        is_dense = all(each.is_contiguous() and not each.is_conj() and not each.is_neg() for each in (ours, theirs))
        if not is_dense or ours.dtype != theirs.dtype or ours.nbytes < MIN_PATCHED_BYTES:
            return None
        return self._places.get((theirs.data_ptr(), theirs.nbytes))

    @cached_property
    def _changes(self) -> dict[tuple[str, Place, Place], list[tuple[int, torch.Tensor, torch.Tensor]]]:
        """By the base's root and the tensor's old and new places: runs of a first byte, positions and values."""
        try:
            if (listed := self._ask_for_changes()) is None:
                return {}
            file = torch.empty(0, dtype=torch.uint8, device="cpu")
            if any(tensor["runs"] for tensor in listed["tensors"]):
                with open(listed["path"], "rb") as opened:
                    file = torch.frombuffer(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)
        except (TensorSwapError, OSError):
            return {}

        def read(start: int, width: int, count: int, at: int) -> tuple[int, torch.Tensor, torch.Tensor]:
            positions, values = file[at : at + 4 * count], file[at + 4 * count : at + (4 + width) * count]
            return start, positions.view(torch.int32), values.view(_INTEGERS[width])

        return {
            (listed["base"], (each["from"]["file"], each["from"]["offset"]), (each["file"], each["offset"])): [
                read(**run) for run in each["runs"]
            ]
            for each in listed["tensors"]
        }

    def _patch(self, ours: torch.Tensor, place: Place, last: _Loaded | None) -> bool:
        """Returns whether `ours` now holds the version. If not, it may hold a part of the changes."""
        if last is None or (runs := self._changes.get((last.root, last.place, place))) is None:
            return False
        try:
            if last.checksum.device != ours.device or not torch.equal(last.checksum, _checksum(ours)):
                return False
            for start, positions, values in runs:
                elements = _bytes_of(ours)[start:].view(values.dtype)
                elements[positions.to(ours.device)] = values.to(ours.device)
        except torch.cuda.OutOfMemoryError:
            return False
        return True
