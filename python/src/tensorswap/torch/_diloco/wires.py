"""How a round's values travel: summed by an all-reduce, or gathered as sparse payloads that each site adds up."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch

from .._group import Group
from .._group_rounds import RoundOptions
from .settings import Settings

# No parameter's name starts with a dot.
_EXACT = ".exact"


@dataclass
class Sums:
    """What a round that has committed gives."""

    exact: torch.Tensor
    """The sum of the float64 values that no wire rounds. Each site's first is 1 if it contributes, and else 0."""
    changes: dict[str, torch.Tensor]
    own: dict[str, torch.Tensor] | None = None
    """If the round was sparse, how much of this site's changes it carried."""


@dataclass(frozen=True)
class Flight:
    outcome: Future[Any]
    sums: Callable[[], Sums]
    """It may be called once the outcome is a success."""


class Wires:
    def __init__(self, group: Group, settings: Settings) -> None:
        self.residuals: dict[str, tuple[list[str], torch.Tensor]] = {}
        """int8's error feedback for each fragment, with the names of the tensors that it is for."""
        self._group = group
        self._settings = settings

    def send_dense(self, number: int, fragment: int, exact: torch.Tensor, changes: dict[str, torch.Tensor]) -> Flight:
        """The sums take the place of the inputs."""
        named = {_EXACT: exact, **changes}
        residual = self._residual(fragment, named) if self._settings.wire == "int8" else None
        with self._group._taking_turn():
            options = RoundOptions("sum", 1, self._settings.wire, number, residual=residual)
            return Flight(self._group._rounds.start(named, options), lambda: Sums(exact, changes))

    def send_sparse(self, number: int, exact: torch.Tensor, changes: dict[str, torch.Tensor]) -> Flight:
        from .sparse import SparseWire

        wire = SparseWire(self._settings.density)
        sizes = {name: len(change) for name, change in changes.items()}
        payload = wire.encode(changes)

        def sums() -> Sums:
            came = outcome.result().tensors
            total = torch.zeros_like(exact)
            for each in came:
                total.add_(each[_EXACT])
            payloads = [each["payload"] for each in came if each[_EXACT][0]]
            return Sums(total, wire.decode(payloads, sizes), wire.decode([payload], sizes))

        with self._group._taking_turn():
            outcome = self._group._rounds.gather({_EXACT: exact, "payload": payload}, number)
        return Flight(outcome, sums)

    def _residual(self, fragment: int, named: Mapping[str, torch.Tensor]) -> torch.Tensor:
        length = sum(map(len, named.values()))
        names, residual = self.residuals.get(f"fragment {fragment}", ([], None))
        if residual is None or names != list(named) or len(residual) != length:
            residual = torch.zeros(length, dtype=torch.float32, device="cpu")
            self.residuals[f"fragment {fragment}"] = (list(named), residual)
        return residual
