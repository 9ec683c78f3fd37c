"""Keeps the replicas inside a site equal: each rank takes only its part of them to a round, and then shares the result.

Were each to send the whole tensor, the site would send it several times, and a lossy wire could round it differently
for each rank.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ._group_site import Site


def part_of(flat: torch.Tensor, replicas: Sequence[int], rank: int) -> torch.Tensor:
    """The elements that one of the replicas answers for. The last parts may be short or empty."""
    size = -(-len(flat) // len(replicas))
    start = size * replicas.index(rank)
    return flat[start : start + size]


def complete(site: Site, flats: Sequence[torch.Tensor], replicas_of_each: Sequence[Sequence[int]]) -> None:
    """Fills the other parts of each one-dimensional tensor from the ranks that answer for them."""
    sent: list[list[torch.Tensor]] = [[] for _ in range(site.size)]
    into: list[list[torch.Tensor]] = [[] for _ in range(site.size)]
    for flat, replicas in zip(flats, replicas_of_each, strict=True):
        for rank in (rank for rank in replicas if rank != site.rank):
            sent[rank].append(part_of(flat, replicas, site.rank))
            into[rank].append(part_of(flat, replicas, rank))
    if any(sent):
        site.exchange(sent, into)


class Term(NamedTuple):
    """This rank's share of a tensor. The site's value is the sum of the replicas' values, each times its factor."""

    values: torch.Tensor
    factors: Mapping[int, float]
    """By the rank of each replica, in ascending order."""


class SiteSum:
    """The site's value of each tensor, cut into `parts` for a round. Making it and `complete` are collectives."""

    @torch.no_grad()
    def __init__(self, site: Site, terms: Mapping[str, Term]) -> None:
        self._site = site
        self._shared = {name: term for name, term in terms.items() if len(term.factors) > 1}
        self.parts = {name: term.values for name, term in terms.items()}
        sent: list[list[torch.Tensor]] = [[] for _ in range(site.size)]
        into: list[list[torch.Tensor]] = [[] for _ in range(site.size)]
        came: dict[str, torch.Tensor] = {}
        for name, (values, factors) in self._shared.items():
            flat, replicas = values.reshape(-1), list(factors)
            came[name] = flat.new_empty(len(replicas), len(part_of(flat, replicas, site.rank)))
            for rank, row in zip(replicas, came[name], strict=True):
                sent[rank].append(part_of(flat, replicas, rank))
                into[rank].append(row)
        if self._shared:
            site.exchange(sent, into)
        for name, rows in came.items():
            total = torch.zeros_like(rows[0], dtype=torch.promote_types(rows.dtype, torch.float32))
            for row, factor in zip(rows, self._shared[name].factors.values(), strict=True):
                # As in a round, a weight of 0 keeps even a NaN out.
                if factor:
                    total.add_(row, alpha=factor)
            self.parts[name] = total.to(rows.dtype)

    # Inference mode may write to any tensor, even one that was made in inference mode.
    @torch.inference_mode()
    def complete(self) -> None:
        """Once a round has put its results in `parts`, this puts them in every rank's whole tensors."""
        terms = list(self._shared.values())
        flats = [values.reshape(-1) for values, _ in terms]
        replicas = [list(factors) for _, factors in terms]
        for name, flat, ranks in zip(self._shared, flats, replicas, strict=True):
            part_of(flat, ranks, self._site.rank).copy_(self.parts[name])
        complete(self._site, flats, replicas)
        for (values, _), flat in zip(terms, flats, strict=True):
            if not values.is_contiguous():
                values.copy_(flat.view(values.shape))
