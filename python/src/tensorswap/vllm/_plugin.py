"""The entry point that vLLM runs in each of its processes, whether or not the engine uses TensorSwap."""

import logging
from collections.abc import Callable

from ._hooks import add_early_start, add_load_format, hide_logged_tickets

NAME = "tensorswap"

# vLLM prints only what is logged under its own name.
logger = logging.getLogger("vllm.tensorswap")


def _add_weight_transfer() -> None:
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    from ._core_hooks import add_core_hooks

    add_core_hooks()
    WeightTransferEngineFactory.register_engine(NAME, "tensorswap.vllm._transfer_engine", "TransferEngine")


# Each part imports as little as it can, and leaves the rest until an engine asks for it by name.
_PARTS: dict[str, Callable[[], None]] = {
    "load format": add_load_format,
    "early start": add_early_start,
    "hiding of tickets": hide_logged_tickets,
    "weight transfer": _add_weight_transfer,
}
_tried: set[str] = set()


def register() -> None:
    """Never raises, because an error here would stop every engine, and another release of vLLM may lack a hook."""
    for part, add in _PARTS.items():
        if part in _tried:
            continue
        _tried.add(part)
        try:
            add()
        except Exception as error:
            logger.warning("TensorSwap's %s does not work with this release of vLLM: %r", part, error)
