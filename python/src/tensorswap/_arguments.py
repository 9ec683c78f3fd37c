"""Checks of the arguments that several calls share."""

import os
from collections.abc import Mapping
from typing import Any

from ._errors import TensorSwapError

# The keywords of huggingface_hub and transformers that people bring along.
_SPELLED_OTHERWISE = {
    "revision": "hf://org/name@revision",
    "token": "the variable HF_TOKEN",
    "cache_dir": "the variable HF_HUB_CACHE",
    "force_download": "refresh",
    "allow_patterns": "include",
    "ignore_patterns": "exclude",
}


def refuse_other_spellings(call: str, options: Mapping[str, Any], **more: str) -> None:
    for name, instead in (_SPELLED_OTHERWISE | more).items():
        if name in options:
            raise TensorSwapError("BAD_ARGUMENT", f"{call} has no option {name}; use {instead}")


def path_argument(name: str, given: object) -> str:
    """The absolute path. No shell has expanded a `~` in it, and the peer may have another working folder."""
    if isinstance(given, bytes) and b"-----BEGIN" in given:
        raise TensorSwapError("BAD_ARGUMENT", f"{name} takes the path of a file, and not the PEM text itself")
    if not (isinstance(given, str | os.PathLike) and os.fspath(given)):
        raise TensorSwapError("BAD_ARGUMENT", f"{name} must be a path, not {given!r}")
    return os.path.abspath(os.path.expanduser(os.fsdecode(given)))
