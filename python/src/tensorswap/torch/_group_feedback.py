"""int8's error feedback for the DDP hook. It is kept by parameter, since DDP moves parameters between buckets."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.utils.weak import WeakIdKeyDictionary

_Layout = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class _Kept:
    """A parameter's residual, as a view of that of the last round that it was in."""

    own: torch.Tensor
    whole: torch.Tensor
    layout: _Layout


class Feedback:
    def __init__(self) -> None:
        self._by_parameter = WeakIdKeyDictionary()

    def residual_for(self, tensors: Mapping[str, torch.Tensor], owners: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """What a round of these tensors updates in place. `owners` has the parameter of each that is a gradient."""
        names = sorted(tensors)
        layout = tuple((id(owners.get(name)), tensors[name].numel()) for name in names)
        kept = [self._by_parameter.get(parameter) for parameter in owners.values()]
        if all(each is not None and each.whole is kept[0].whole for each in kept) and kept[0].layout == layout:
            return kept[0].whole  # type: ignore[no-any-return]
        counts = [count for _, count in layout]
        whole = torch.zeros(sum(counts), dtype=torch.float32, device="cpu")
        for name, own in zip(names, whole.split(counts), strict=True):
            if name in owners:
                before = self._by_parameter.get(owners[name])
                if before is not None and len(before.own) == len(own):
                    own.copy_(before.own)
                self._by_parameter[owners[name]] = _Kept(own, whole, layout)
        return whole

    def forget(self) -> None:
        self._by_parameter.clear()
