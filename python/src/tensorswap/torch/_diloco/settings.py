"""The arguments of DiLoCo that all sites must share."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from ..._errors import TensorSwapError
from .._group_rounds import Wire


@dataclass(frozen=True)
class Settings:
    every: int
    outer_lr: float
    outer_momentum: float
    wire: Wire
    fragments: int
    delay: int
    density: float


def _refusal(name: str, wanted: str, given: object) -> TensorSwapError:
    return TensorSwapError("BAD_ARGUMENT", f"{name} must be {wanted}, not {given!r}")


def _whole(name: str, given: object, least: int, every: int | None = None) -> int:
    most = math.inf if every is None else every
    if isinstance(given, numbers.Integral) and not isinstance(given, bool) and least <= int(given) <= most:
        return int(given)
    bounds = f"of at least {least}" if every is None else f"from {least} to every, which is {every}"
    raise _refusal(name, f"a whole number {bounds}", given)


def _real(given: object) -> float:
    """What is not a number becomes NaN, which is in no range."""
    return float(given) if isinstance(given, numbers.Real) and not isinstance(given, bool) else math.nan


def checked(
    every: int,
    outer_lr: float | None,
    outer_momentum: float | None,
    wire: Wire,
    fragments: int,
    delay: int,
    density: float,
) -> Settings:
    every = _whole("every", every, 1)
    if not 0 < _real(density) <= 1:
        raise _refusal("density", "a number above 0 and at most 1", density)
    # The sparse wire delivers much of a change late, and the published momentum would then overshoot.
    usual_lr, usual_momentum = (0.7, 0.9) if density == 1 else (1.0, 0.5)
    outer_lr = usual_lr if outer_lr is None else outer_lr
    outer_momentum = usual_momentum if outer_momentum is None else outer_momentum
    if not 0 < _real(outer_lr) < math.inf:
        raise _refusal("outer_lr", "a number above 0", outer_lr)
    if not 0 <= _real(outer_momentum) < 1:
        raise _refusal("outer_momentum", "a number from 0 to below 1", outer_momentum)
    if wire not in get_args(Wire):
        raise _refusal("wire", "'exact', 'bf16' or 'int8'", wire)
    fragments, delay = _whole("fragments", fragments, 1, every), _whole("delay", delay, 0, every)
    return Settings(every, float(outer_lr), float(outer_momentum), wire, fragments, delay, float(density))


def difference(ours: Mapping[str, Any], theirs: Mapping[str, Any], there: str) -> str | None:
    """The first thing that differs, in words."""
    for name in (*ours, *theirs):
        if ours.get(name) != theirs.get(name):
            return f"{name} is {ours.get(name, 'missing')} here, and {theirs.get(name, 'missing')} {there}"
    return None
