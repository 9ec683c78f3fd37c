"""Where loading joins vLLM. An engine that does not use TensorSwap passes through each of these unchanged."""

import functools
import logging
from typing import Any

from .._errors import _SECRETS

FORMAT = "tensorswap"


def add_load_format() -> None:
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    class TensorSwapLoader(BaseModelLoader):
        """It stands for the real loader, so that only an engine that uses it pays for its imports, or fails in them."""

        def __new__(cls, load_config: Any) -> Any:
            from ._loader import Loader

            return Loader(load_config)

    register_model_loader(FORMAT)(TensorSwapLoader)


def add_early_start() -> None:
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_engine_config(args: Any, *more: Any, **named: Any) -> Any:
        if isinstance(additional := getattr(args, "additional_config", None), dict) and FORMAT in additional:
            from ._updater import channel_of

            # The core would find a mistake here only after the model has loaded.
            channel_of(additional[FORMAT])
        if str(getattr(args, "load_format", "")).lower() != FORMAT:
            return create(args, *more, **named)
        from ._start import configure

        return configure(args, lambda: create(args, *more, **named))

    EngineArgs.create_engine_config = create_engine_config


def _hide_tickets(record: logging.LogRecord) -> bool:
    # A filter that raised would fail vLLM's own call, so the arguments are looked at before they are formatted.
    shown = repr(record.args)
    if ("model_loader_extra_config" in shown or "additional_config" in shown) and FORMAT in shown.lower():
        record.msg, record.args = _SECRETS.sub("<secret>", record.getMessage()), None
    return True


def hide_logged_tickets() -> None:
    """vLLM logs its arguments before it makes a config of them. It replaces its handlers later, but no logger."""
    logging.getLogger("vllm.entrypoints.serve.utils.api_utils").addFilter(_hide_tickets)
