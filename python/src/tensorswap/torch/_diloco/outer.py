"""The outer weights and their arithmetic, which gives the same bits on every processor.

Each multiplication and each addition is an operation of its own. torch's `alpha`, `addcmul` and `lerp` fuse the two
where the processor can, and so round differently on different machines.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from .settings import Settings
from .views import View

# The step runs on pieces that stay in the processor's cache, so that it passes over memory only once.
_PIECE_ELEMENTS = 1 << 17
_MAX_INTEGER_CHANGE = 2.0**62


def nesterov(weights: torch.Tensor, momentum: torch.Tensor, total: torch.Tensor, count: int, terms: Settings) -> None:
    """As `torch.optim.SGD(nesterov=True)` with the gradient `total / count`. It overwrites `total`."""
    for own, velocity, mean in zip(*(each.split(_PIECE_ELEMENTS) for each in (weights, momentum, total)), strict=True):
        mean.mul_(1 / count)
        velocity.mul_(terms.outer_momentum).add_(mean)
        own.sub_(mean.add_(velocity * terms.outer_momentum).mul_(terms.outer_lr))


def subtract(first: torch.Tensor, second: torch.Tensor, into: torch.Tensor) -> torch.Tensor:
    """The difference of two 16-bit tensors is not rounded to 16 bits."""
    return torch.sub(first.to(torch.promote_types(first.dtype, torch.float32)), second, out=into)


def is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    return not len(first) or torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))


def buffer_term(outer: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """A float buffer travels as its values, since an infinity has no difference. An integer travels as its change."""
    return own.double() if own.is_floating_point() else (own.long() - outer.long()).double()


def _mean_buffer(outer: torch.Tensor, total: torch.Tensor, count: int) -> torch.Tensor:
    if outer.is_floating_point():
        return (total / count).to(outer.dtype)
    change = (total / count).floor_().clamp_(-_MAX_INTEGER_CHANGE, _MAX_INTEGER_CHANGE)
    return (outer.long() + change.long()).to(outer.dtype)


def merged_buffer(outer: torch.Tensor, snapshot: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """The mean and what has changed since the snapshot, kept between the two so that a variance stays positive."""
    dtype = torch.float64 if outer.is_floating_point() else torch.int64
    mean, then, now = outer.to(dtype), snapshot.to(dtype), own.to(dtype)
    moved = (mean + (now - then)).clamp_(torch.minimum(mean, now), torch.maximum(mean, now))
    return torch.where((now == then) | moved.isnan(), mean, moved).to(outer.dtype)


def has_new_infinity(outer: torch.Tensor, own: torch.Tensor) -> bool:
    """Whether a buffer has an infinity or a NaN where it had none. A mask has some from the start."""
    if not own.is_floating_point():
        return False
    before, now = outer.double(), own.double()
    return bool(((before.isfinite() & now.isinf()) | (~before.isnan() & now.isnan())).any())


@dataclass
class Outer:
    """What the like ranks of all sites hold alike. Each tensor is a flat part on the CPU."""

    fragments: list[list[str]]
    travelling: list[str] = field(default_factory=list)
    """The tensors that the next rounds carry."""
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    """It has the buffers too, and lacks the parameters that have always been frozen."""
    momentum: dict[str, torch.Tensor] = field(default_factory=dict)
    rounds: int = 0
    steps: int = 0
    """The rounds to which some site contributed."""
    spoiled_rounds: int = 0
    """The rounds since the last step in which no change was finite."""

    def take(self, view: View, part: torch.Tensor) -> None:
        """Makes the model's values the outer ones. Where they are only those rounded, the precise ones are kept."""
        if view.name not in self.weights or not is_same(self.rounded(view), part):
            dtype = part.dtype if view.is_buffer else torch.promote_types(part.dtype, torch.float32)
            self.weights[view.name] = part.to(dtype, copy=True)

    def rounded(self, view: View) -> torch.Tensor:
        """The weights as the model holds them. Changes are measured from these, so rounding is never taken for one."""
        return self.weights[view.name].to(view.dtype)

    def step(self, totals: Mapping[View, torch.Tensor], count: int, terms: Settings | None) -> None:
        """Applies the sums of `count` sites' terms, and overwrites them. With no `terms`, it takes the plain mean."""
        for view, total in totals.items():
            weights = self.weights[view.name]
            if view.is_buffer:
                weights.copy_(_mean_buffer(weights, total, count))
            elif terms is None:
                weights.sub_(total.mul_(1 / count))
            elif not terms.outer_momentum:
                weights.sub_(total.mul_(1 / count).mul_(terms.outer_lr))
            else:
                if view.name not in self.momentum:
                    self.momentum[view.name] = torch.zeros_like(total)
                nesterov(weights, self.momentum[view.name], total, count, terms)
        self.steps += 1
        self.spoiled_rounds = 0
