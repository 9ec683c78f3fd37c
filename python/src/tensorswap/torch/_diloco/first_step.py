"""Notices weights that change between the start of a block and its first step, which no optimizer step explains."""

import torch

from ..._errors import TensorSwapError
from .replica import log
from .views import View, Views

_SAMPLES = 64
# SAM and its like move the weights for a forward pass and then put them back, so a few passes prove nothing.
_PASSES_BEFORE_WARNING = 16

NEVER_STEPPED = (
    "the weights have changed, but the optimizer that DiLoCo was given has not stepped, so nothing is averaged; "
    "give DiLoCo the optimizer that trains, and give the same one to a Trainer"
)


def _sample(view: View) -> torch.Tensor:
    flat = view.local().detach().reshape(-1)
    return flat[:: max(1, len(flat) // _SAMPLES)].to(torch.float64, copy=True)


class FirstStep:
    """It makes no collective, since the ranks of a site need not make the same forward passes."""

    def __init__(self, views: Views) -> None:
        self._samples = {view: _sample(view) for view in views.values() if view.is_trained and view.local().numel()}
        self._passes = 0

    def changed_share(self) -> float:
        """Of this rank's trained elements, as far as the samples tell."""
        changed = total = 0.0
        for view, then in self._samples.items():
            is_same = torch.isclose(_sample(view).to(then.device), then, rtol=0, atol=0, equal_nan=True)
            changed += view.nbytes * int((~is_same).sum()) / len(then)
            total += view.nbytes
        return changed / total if total else 0.0

    def note_pass(self) -> None:
        """A few layers may set themselves up from the data, so only a change to most of the model counts."""
        self._passes += 1
        if self._passes == 1 and self.changed_share() > 0.5:
            raise TensorSwapError(
                "BAD_ARGUMENT",
                "the model's weights were replaced inside the DiLoCo block before its first step, and the outer step "
                "would overshoot them; load checkpoints before the block, and give a site's ranks equal weights there",
            )
        if self._passes == _PASSES_BEFORE_WARNING and self.changed_share() > 0.5:
            log.warning(NEVER_STEPPED)

    def note_step(self) -> None:
        """The forward passes of compiled code are not seen."""
        if not self._passes:
            self.note_pass()
