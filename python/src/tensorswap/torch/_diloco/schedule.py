"""Which tensors make up each fragment, and at which steps the fragments' rounds start and are merged."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .settings import Settings

# What a site's copy of a fragment holds that no round has been given: nothing, only the rest that the sparse wire left,
# or the work of steps.
NOTHING, REST, STEPS = range(3)


def split(sizes: Mapping[str, int], count: int) -> list[list[str]]:
    """Cuts the names, in their order, into `count` runs of which the largest has as few bytes as it can."""

    def runs_within(limit: int) -> list[list[str]]:
        runs: list[list[str]] = [[]]
        room = limit
        for at, (name, size) in enumerate(sizes.items()):
            # No run is left empty while another has two names.
            if runs[-1] and (size > room or len(sizes) - at <= count - len(runs)):
                runs.append([])
                room = limit
            runs[-1].append(name)
            room -= size
        return runs

    low, high = max(sizes.values(), default=0), sum(sizes.values())
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(runs_within(middle)) <= count else (middle + 1, high)
    runs = runs_within(low)
    return runs + [[] for _ in range(count - len(runs))]


@dataclass
class Round:
    """One fragment's round, from its start until it is merged. It holds all that is needed to send it again."""

    fragment: int
    merge_step: int
    unshared: int
    """What the snapshot holds for the others. A site that is left out has nothing."""
    is_training: bool
    """Whether the site was still in its loop at the start."""
    wanted: list[str]
    """The fragment's tensors that this site trains or has changed."""
    snapshot: dict[str, torch.Tensor]
    """This rank's part of each tensor that travels, as it was at the start."""
    is_spoiled: bool = False
    sums: dict[str, Any] | None = None
    """The fields of its `Sums`, if it had committed before a checkpoint was taken."""


@dataclass
class Schedule:
    """Where a site stands in one block."""

    unshared: list[int]
    """For each fragment, one of `NOTHING`, `REST` and `STEPS`."""
    step: int = 0
    started: int = 0
    is_closing: bool = False
    """Whether the last round showed that every site has left its loop."""
    rounds: list[Round] = field(default_factory=list)
    """Those that have started and are not merged, oldest first. Only the first is ever in flight."""

    def next_start(self, settings: Settings) -> int:
        """The starts are evenly spaced, and the last fragment's fall on the multiples of `every`."""
        return -(-(self.started + 1) * settings.every // settings.fragments)

    def next_event(self, settings: Settings) -> int:
        return self.rounds[0].merge_step if self.rounds else self.next_start(settings)

    @property
    def is_merge_due(self) -> bool:
        return bool(self.rounds) and self.rounds[0].merge_step <= self.step

    def count_step(self) -> None:
        self.step += 1
        self.unshared = [STEPS] * len(self.unshared)
