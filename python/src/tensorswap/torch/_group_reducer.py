"""The rounds of the DDP hook.

A hook replaces DDP's own averaging, so in a site it also averages over the site's ranks: each takes the site's mean of
its part of a bucket to the round, and at the end of the step they give one another the results.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from .._errors import TensorSwapError
from ._group_feedback import Feedback
from ._group_membership import Membership
from ._group_replicas import SiteSum, Term
from ._group_rounds import Op, Result, RoundOptions, Wire
from ._group_sharding import operand_text


class _Incomplete(NamedTuple):
    parts: SiteSum
    round: Future[Result]
    outcome: Future[Result]


class Reducer:
    """Errors go into the futures. One raised from the hook would leave DDP in the middle of a step for good."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._site = membership._site
        self._feedback = Feedback()
        self._incomplete: list[_Incomplete] = []

    def start(
        self,
        tensors: Mapping[str, torch.Tensor],
        op: Op,
        parameters: Sequence[torch.Tensor],
        wire: Wire = "exact",
        owners: Mapping[str, torch.Tensor] | None = None,
    ) -> Future[Result]:
        """Begins a round for the gradients of `parameters`. int8 needs `owners`, the parameter of each gradient."""
        site, outcome = self._site, Future[Result]()
        factors = dict.fromkeys(range(site.size), 1 / site.size if op == "mean" else 1)
        try:
            with site.together(), self._membership._taking_turn():
                kinds = {f"DDP's {name}": f"{each.dtype} {list(each.shape)}" for name, each in tensors.items()}
                site.agree({"the call": "the DDP hook", "wire": wire, **kinds})
                summed = SiteSum(site, {name: Term(tensor, factors) for name, tensor in tensors.items()})
                residual = self._feedback.residual_for(summed.parts, owners) if wire == "int8" and owners else None
                shardings = {name: operand_text(tensor) for name, tensor in tensors.items() if not site.is_alone}
                terms = RoundOptions(op, 1, wire, None, residual=residual, shardings=shardings)
                started = self._membership._rounds.start(summed.parts, terms, parameters)
        except TensorSwapError as error:
            outcome.set_exception(error)
            return outcome
        if site.is_alone:
            return started
        self._incomplete.append(_Incomplete(summed, started, outcome))
        return outcome

    def finish(self) -> None:
        """Waits for the rounds that are under way, and settles their futures."""
        incomplete, self._incomplete = self._incomplete, []
        try:
            with self._site.together(), self._membership._leaving_if_interrupted():
                self._membership._finish_rounds()
                results = [each.round.result() for each in incomplete]
                for each in incomplete:
                    each.parts.complete()
        except TensorSwapError as error:
            for each in incomplete:
                each.outcome.set_exception(error)
        else:
            for each, result in zip(incomplete, results, strict=True):
                each.outcome.set_result(result)

    def end_step(self) -> None:
        """Only the thread of the backward pass may use the site's process group, so a site waits here."""
        if not self._site.is_alone:
            self.finish()

    def forget_feedback(self) -> None:
        self._feedback.forget()
