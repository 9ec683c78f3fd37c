"""A version's metadata and filter, in the form that the bridge takes and gives."""

import json
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from .._errors import TensorSwapError

# Beyond this, a follower in Node would get another number than the one that was published.
_MAX_INTEGER = 2**53 - 1


def _spelled(key: str, given: object) -> str | dict[str, str]:
    """A number travels as text, since JSON has no NaN, and Node would make 1 of 1.0."""
    value = given
    # The scalars of NumPy and torch have no dimensions, and `item` gives Python's own number for them.
    if not isinstance(value, str) and getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, str):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        kind = type(value).__name__
        raise TensorSwapError("BAD_ARGUMENT", f"metadata[{key!r}] must be a string or a number, not {kind}")
    if not isinstance(value, numbers.Integral):
        return {"spelledNumber": json.dumps(float(value))}
    if abs(int(value)) > _MAX_INTEGER:
        problem = f"metadata[{key!r}] is an integer of 2**53 or more in size, which not every follower can hold exactly"
        raise TensorSwapError("BAD_ARGUMENT", f"{problem}; give it as a string")
    return {"spelledNumber": str(int(value))}


def metadata_argument(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        given = dict(metadata or {})
    except (TypeError, ValueError):
        raise TensorSwapError("BAD_ARGUMENT", f"metadata must be a dict, not {type(metadata).__name__}") from None
    return {key: _spelled(key, value) for key, value in given.items()}


def metadata_from(spelled: Mapping[str, Any]) -> dict[str, Any]:
    metadata = dict(spelled["texts"])
    for key in spelled["numberKeys"]:
        text = metadata[key]
        metadata[key] = int(text) if text.lstrip("-").isdigit() else float(text)
    return metadata


def filter_arguments(include: str | Iterable[str] | None, exclude: str | Iterable[str] | None) -> dict[str, Any]:
    """One glob may be given without a list. The peer refuses whatever is no list of strings."""

    def listed(globs: object) -> object:
        return [globs] if isinstance(globs, str) else list(globs) if isinstance(globs, Iterable) else globs

    return {"include": listed(include), "exclude": listed(exclude)}
