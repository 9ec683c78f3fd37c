"""Finds what a model's `load_weights` reads and writes. It needs no vLLM.

vLLM's loaders do not check that a checkpoint fits. They leave the rest of a fused weight as it was if a part is
missing, and cut a tensor that is too large.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._errors import TensorSwapError, some_of

Reads = dict[str, bool]
"""For each tensor of a version that a rank has read from, whether it has read the last element."""


def memory_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class LoadTrace(TorchDispatchMode):
    def __init__(self, sources: Mapping[str, torch.Tensor], live: Iterable[tuple[str, torch.Tensor]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sources = {memory_of(tensor): name for name, tensor in sources.items()}
        self._live = {memory_of(tensor): name for name, tensor in live}
        self.written = Counter[int]()
        """The number of elements that were written, by `memory_of`."""
        self.reads: Reads = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            for each in args:
                for tensor in each if isinstance(each, list) else [each]:
                    if isinstance(tensor, torch.Tensor):
                        self._note_read(tensor)
            target = (kwargs or {}).get("out", args[0] if args else None)
            if func._schema.is_mutable and isinstance(target, torch.Tensor):
                if name := self._live.get(memory_of(target)):
                    message = f"this architecture loads {name} in a way that cannot be prepared while it generates"
                    raise TensorSwapError("UNSUPPORTED_FORMAT", message)
                self.written[memory_of(target)] += target.numel()
        return func(*args, **(kwargs or {}))

    def _note_read(self, tensor: torch.Tensor) -> None:
        if (name := self._sources.get(memory_of(tensor))) is not None and tensor.numel() > 0:
            steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            end = (tensor.storage_offset() + steps + 1) * tensor.element_size()
            self.reads[name] = self.reads.get(name, False) or end == tensor.untyped_storage().nbytes()


def check_reads(number: int, names: Sequence[str], by_rank: Sequence[Reads], is_quantized: bool) -> None:
    """Each rank reads its own part of a tensor, so only all of them together can tell that it is too large."""
    read = {name for reads in by_rank for name in reads}
    if cut := sorted(read - {name for reads in by_rank for name, is_to_end in reads.items() if is_to_end}):
        raise TensorSwapError("SHAPE_MISMATCH", f"{some_of(cut)} of version {number} is larger than the engine's")
    # vLLM passes over any bias that it has no place for, since some quantizers write zeros there.
    biases = [name for name in names if name.endswith(".bias") and name not in read]
    if not is_quantized and (added := [name for name in biases if f"{name.removesuffix('bias')}weight" in read]):
        raise TensorSwapError("NO_MATCH", f"version {number} does not fit the engine: it adds {some_of(added)}")
