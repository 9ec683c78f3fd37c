"""What `device="auto"` means."""

import warnings
from typing import Any

import torch
import transformers

from .._errors import TensorSwapError, TensorSwapWarning, some_of
from ._destinations import checked_device


def resolve_device(device: Any, options: dict[str, Any]) -> tuple[torch.device, dict[str, Any]]:
    """Where we are to move the model, and transformers' options. With a device map, transformers places the weights."""
    if not (isinstance(device, str) and device == "auto"):
        return checked_device(device), options
    if transformers.utils.is_accelerate_available():
        return torch.device("cpu"), {"device_map": "auto", **options}
    if options.get("max_memory") is not None:
        raise TensorSwapError("BAD_ARGUMENT", "max_memory needs accelerate; install that")
    if torch.cuda.device_count() > 1:
        advice = "the model goes to one GPU; install accelerate to spread it over all"
        warnings.warn(advice, TensorSwapWarning, stacklevel=4)
    return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.device_count() else "cpu"), options


def refuse_disk(device_map: dict[str, Any]) -> None:
    if on_disk := [name or "all of it" for name, device in device_map.items() if device == "disk"]:
        problem = f"the model does not fit in memory, and transformers would offload to disk ({some_of(on_disk)})"
        advice = "that reads the weights from files, so give tensorswap.snapshot(model) to transformers itself"
        raise TensorSwapError("BAD_ARGUMENT", f"{problem}; {advice}")
