"""Turns DDP's buckets into rounds that mean the same on every worker.

DDP lays its buckets out anew after its first step, in the order in which its own gradients came. So a joiner's buckets
differ from the others', and two sites' may differ for good. Until all workers have shown the same layout, a step's
buckets are held back, and go in one round with a tensor for each parameter. After that each bucket goes as it comes.
With int8 it still has a tensor for each parameter, so that no two parameters share a scale or their error feedback.
"""

import gc
import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ._group_reducer import Reducer
from ._group_rounds import Result, Wire

# With `static_graph`, DDP keeps its first layout for two steps.
_STEPS_TO_SETTLE = 3
_LAYOUT_BITS = 64


@dataclass
class Bucket:
    buffer: torch.Tensor
    parameters: Sequence[torch.Tensor]
    wire: Wire
    mean: Future[torch.Tensor] = field(default_factory=Future)


def _ddp_wrappers(kind: type[DistributedDataParallel] = DistributedDataParallel) -> Iterator[DistributedDataParallel]:
    """Every live DDP, found through the garbage collector, since a hook is not told which one calls it."""
    yield from (each for each in gc.get_referrers(kind) if type(each) is kind and hasattr(each, "module"))
    for subclass in kind.__subclasses__():
        yield from _ddp_wrappers(subclass)


def _gradients(bucket: Bucket) -> Iterator[torch.Tensor]:
    """Each parameter's part of the buffer. DDP lays it out like the parameter, which may be channels-last."""
    start = 0
    for parameter in bucket.parameters:
        like = parameter.detach()
        like = torch.view_as_real(like) if like.is_complex() and not bucket.buffer.is_complex() else like
        part = bucket.buffer[start : start + like.numel()]
        start += like.numel()
        is_dense = torch.empty_like(like, device="meta").stride() == like.stride()
        yield part.as_strided(like.shape, like.stride()) if is_dense else part.view(like.shape)


def _marks_of(digest: bytes | None) -> torch.Tensor:
    """A digest as a tensor to be averaged. Each bit sets one of two elements to infinity.

    The mean has exactly one infinity for each bit only if all workers have the same digest.
    """
    number = int.from_bytes(digest or b"", "little")
    marked = [digest is None or (number >> bit & 1) == value for bit in range(_LAYOUT_BITS) for value in (0, 1)]
    return torch.tensor([math.inf if mark else 0 for mark in marked], dtype=torch.float32, device="cpu")


class Buckets:
    """One worker's buckets in one group. A failure is put in each bucket's `mean`, and never raised."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer
        self._positions = WeakIdKeyDictionary()
        # By a bucket's first parameter: the ids of all of them, and the name under which every worker sends it.
        self._agreed = WeakIdKeyDictionary()
        self._times_seen = Counter[bytes]()
        self._held: list[Bucket] = []
        self._is_between_steps = True
        self._has_overflowed = False

    def forget_agreements(self) -> None:
        """Every worker calls it at the same moment: after a sync that has let joiners in."""
        self._agreed.clear()

    def add(self, bucket: Bucket, is_last: bool) -> None:
        if self._is_between_steps and self._has_overflowed:
            # A GradScaler skips such a step, and what was rounded off its other, huge gradients would swamp the next.
            self._has_overflowed = False
            self._reducer.forget_feedback()
        self._is_between_steps = is_last
        ids, name = self._agreed.get(bucket.parameters[0], (None, ""))
        if ids == [id(parameter) for parameter in bucket.parameters]:
            self._send_alone(bucket, name)
        else:
            self._held.append(bucket)
        if not is_last:
            return
        held, self._held = self._held, []
        dense = [each for each in held if not each.buffer.is_sparse]
        for wire in sorted({each.wire for each in dense}):
            self._send_by_parameter([each for each in dense if each.wire == wire])
        for each in sorted((each for each in held if each.buffer.is_sparse), key=self._places):
            self._send_sparse(each)
        self._reducer.end_step()

    def _settle(self, bucket: Bucket, outcome: Future[Result], mean: torch.Tensor) -> None:
        if (error := outcome.exception()) is not None:
            bucket.mean.set_exception(error)
            return
        if bucket.wire == "int8" and not mean.sum(dtype=torch.float32).isfinite():
            self._has_overflowed = True
        bucket.mean.set_result(mean)

    def _send_alone(self, bucket: Bucket, name: str) -> None:
        tensors, owners = {name: bucket.buffer}, {}
        if bucket.wire == "int8":
            tensors = {f"parameter {at} of {name}": gradient for at, gradient in enumerate(_gradients(bucket))}
            owners = dict(zip(tensors, bucket.parameters, strict=True))
        outcome = self._reducer.start(tensors, "mean", bucket.parameters, bucket.wire, owners)
        outcome.add_done_callback(lambda done: self._settle(bucket, done, bucket.buffer))

    def _places(self, bucket: Bucket) -> list[int]:
        """Where the bucket's parameters stand among those of the model, which is the same on every worker."""
        if any(parameter not in self._positions for parameter in bucket.parameters):
            for wrapper in _ddp_wrappers():
                parameters = list(wrapper.module.parameters())
                if {id(each) for each in parameters} >= {id(each) for each in bucket.parameters}:
                    for position, parameter in enumerate(parameters):
                        self._positions[parameter] = position
        # After `gc.freeze()` the wrapper cannot be found. Its first step has the parameters in a fixed order too.
        return [self._positions.setdefault(parameter, len(self._positions)) for parameter in bucket.parameters]

    def _send_by_parameter(self, buckets: Sequence[Bucket]) -> None:
        gradients: dict[str, torch.Tensor] = {}
        layout = []
        for bucket in buckets:
            places = list(zip(self._places(bucket), _gradients(bucket), strict=True))
            layout.append([(place, gradient.stride()) for place, gradient in places])
            for place, gradient in places:
                name = f"parameter {place}"
                # One backward pass may run through several DDPs.
                while name in gradients:
                    name += " of another model"
                gradients[name] = gradient
        digest = hashlib.sha256(repr(layout).encode()).digest()
        self._times_seen[digest] += 1
        marks = _marks_of(digest if self._times_seen[digest] >= _STEPS_TO_SETTLE else None)

        def finish(outcome: Future[Result]) -> None:
            is_agreed = outcome.exception() is None and int(marks.isinf().sum()) == _LAYOUT_BITS
            for index, bucket in enumerate(buckets if is_agreed else []):
                ids = [id(parameter) for parameter in bucket.parameters]
                self._agreed[bucket.parameters[0]] = (ids, f"bucket {index} of layout {digest.hex()[:16]}")
            for bucket in buckets:
                self._settle(bucket, outcome, bucket.buffer)

        parameters = [parameter for bucket in buckets for parameter in bucket.parameters]
        owners = dict(zip(gradients, parameters, strict=True))
        outcome = self._reducer.start({**gradients, "layout": marks}, "mean", parameters, buckets[0].wire, owners)
        outcome.add_done_callback(finish)

    def _send_sparse(self, bucket: Bucket) -> None:
        """One round finds the rows that any worker has, and a second averages only those, always exactly."""
        [place] = self._places(bucket)
        own = bucket.buffer.coalesce()
        own_rows = own.indices()[0]
        marks = torch.zeros(len(own), dtype=torch.bfloat16, device="cpu").index_fill_(0, own_rows.cpu(), 1)
        counted = self._reducer.start({f"rows of parameter {place}": marks}, "sum", bucket.parameters)
        self._reducer.finish()
        if (error := counted.exception()) is not None:
            bucket.mean.set_exception(error)
            return
        rows = marks.nonzero()[:, 0].to(own.device)
        values = own.values().new_zeros(len(rows), *own.shape[1:])
        values[torch.searchsorted(rows, own_rows)] = own.values()
        mean = torch.sparse_coo_tensor(rows[None], values, own.shape, check_invariants=False, is_coalesced=True)
        outcome = self._reducer.start({f"parameter {place}": mean.values()}, "mean", bucket.parameters)
        outcome.add_done_callback(lambda done: self._settle(bucket, done, mean))
