"""A model's gradients on their way through one round of `all_reduce_grads`."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._errors import TensorSwapError
from ._group_drift import Fingerprints
from ._group_holders import by_shared_name
from ._group_replicas import SiteSum, Term
from ._group_rounds import Wire
from ._group_sharding import Sharding, check_meshes, local_of, operand_text, reshard, sharding_of
from ._group_site import Site
from ._shards import is_dtensor

# No parameter's name starts with a dot.
_HAS_GRADIENT = ".has_gradient"


@dataclass
class Scope:
    """Where a model's int8 error feedback is kept. Two models may give their parameters the same names."""

    name: str
    overflows: int = 0
    """The int8 rounds whose results on this rank were not finite."""


class _Report(NamedTuple):
    """What a rank tells the others of its site. The lists have an entry for each parameter."""

    weight: float
    is_dense: list[bool]
    is_sparse: list[bool]
    terms: list[int | None]
    fingerprint: str
    overflows: int


def _terms_of(parameter: Any) -> int | None:
    """How many ranks' terms add up to a gradient, or None if only `redistribute` can place it like its parameter."""
    if parameter.grad is None or not is_dtensor(parameter):
        return 1
    count, sizes = 1, parameter.device_mesh.shape
    for size, own, its in zip(sizes, parameter.placements, parameter.grad.placements, strict=True):
        if own.is_replicate() and type(its).__name__ == "Partial" and its.reduce_op in ("sum", "avg"):
            count *= size if its.reduce_op == "sum" else 1
        elif own != its:
            return None
    return count


def _zeros_for(parameter: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))


def _dense_gradient(parameter: Any) -> Any:
    if parameter.grad is None:
        return _zeros_for(parameter)
    if _terms_of(parameter) is None:
        return parameter.grad.redistribute(placements=parameter.placements)
    return parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad


def _checked_weight(weight: Any) -> float:
    number = weight.item() if hasattr(weight, "item") else weight
    if isinstance(number, int | float) and 0 <= number < math.inf:
        return number
    raise TensorSwapError("BAD_ARGUMENT", f"weight must be a finite number that is not negative, not {weight!r}")


class Gradients:
    """`tensors` go into the round with `weight`, and `finish` follows its commit. Both ends are site collectives."""

    def __init__(
        self, site: Site, model: torch.nn.Module, weight: float, fingerprints: Fingerprints, scope: Scope
    ) -> None:
        self._scope = scope
        reshard(model)
        named = by_shared_name(dict(model.named_parameters()))
        check_meshes(site, named)
        self.parameters = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
        self.shardings = {
            name: operand_text(each) for name, each in self.parameters.items() if is_dtensor(each) or not site.is_alone
        }
        shardings = {name: sharding_of(site, name, parameter) for name, parameter in self.parameters.items()}
        reports = self._hear_ranks(site, shardings, weight if site.is_alone else _checked_weight(weight), fingerprints)
        self.weight = weight if site.is_alone else sum(report.weight for report in reports)
        # A GradScaler skips a step in which any shard overflows. What was rounded off that step's other, huge
        # gradients would swamp the next, so every rank then begins a new generation of error feedback.
        self.generation = sum(report.overflows for report in reports)
        self._grads = {name: _dense_gradient(parameter) for name, parameter in self.parameters.items()}
        terms = {}
        for at, (name, grad) in enumerate(self._grads.items()):
            replicas = shardings[name].replicas
            if is_dtensor(grad) or site.is_alone:
                factors = {rank: (reports[rank].terms[at] or 1) / len(replicas) for rank in replicas}
            else:
                factors = {rank: reports[rank].weight / (self.weight or 1) for rank in replicas}
            terms[name] = Term(local_of(grad), factors)
        self._sum = SiteSum(site, terms)
        has_any = torch.tensor([(each.is_dense, each.is_sparse) for each in reports], dtype=torch.bool, device="cpu")
        # Infinity serves as the flag, because no weight and no wire format can round it away.
        self._marks = torch.where(has_any.any(0), math.inf, 0).float()
        self.tensors = {**self._sum.parts, _HAS_GRADIENT: self._marks}

    def finish(self, wire: Wire) -> None:
        if wire == "int8":
            totals = [part.detach().sum(dtype=torch.float32) for part in self._sum.parts.values()]
            self._scope.overflows += not all(total.isfinite() for total in totals)
        self._sum.complete()
        flags = (~self._marks.isfinite()).tolist()
        for (name, parameter), is_dense, is_sparse in zip(self.parameters.items(), *flags, strict=True):
            grad = self._grads[name]
            if is_dtensor(grad) and grad.placements != parameter.placements:
                # Each rank now has the whole of what was a partial sum.
                whole, grad = local_of(grad), _zeros_for(parameter)
                local_of(grad).copy_(whole)
            parameter.grad = grad if is_dense else grad.to_sparse(1) if is_sparse else None

    def _hear_ranks(
        self, site: Site, shardings: dict[str, Sharding], weight: float, fingerprints: Fingerprints
    ) -> list[_Report]:
        layouts = [None if each.grad is None else each.grad.layout for each in self.parameters.values()]
        flags = [[layout == kind for layout in layouts] for kind in (torch.strided, torch.sparse_coo)]
        terms = [_terms_of(parameter) for parameter in self.parameters.values()]
        if site.is_alone:
            return [_Report(weight, flags[0], flags[1], terms, "", self._scope.overflows)]
        facts = {"the call": "all_reduce_grads"}
        for (name, parameter), count in zip(self.parameters.items(), terms, strict=True):
            dtype = parameter.grad.dtype if parameter.grad is not None else getattr(parameter, "grad_dtype", None)
            moves = "" if count else ", to be redistributed"
            kind = f"{dtype or parameter.dtype} {list(parameter.shape)}"
            facts[f"the gradient of {name}"] = f"{kind} ({shardings[name].text}{moves})"
        on_all = [each for name, each in self.parameters.items() if len(shardings[name].replicas) == site.size]
        own = _Report(weight, flags[0], flags[1], terms, fingerprints.of(on_all), self._scope.overflows)
        reports = site.gather(own, facts)
        for rank, report in enumerate(reports):
            if report.fingerprint != reports[0].fingerprint:
                raise TensorSwapError(
                    "SHAPE_MISMATCH",
                    f"the parameters that are not sharded differ between ranks 0 and {rank} of the site {site.id}; "
                    "build the model from one seed on all ranks, or wrap it in DistributedDataParallel",
                )
        return reports
