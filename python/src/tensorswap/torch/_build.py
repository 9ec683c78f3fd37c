"""Hands a checkpoint to transformers' own loader, which knows about ties, prefixes, old names and buffers."""

from functools import partial
from typing import Any

import torch
import transformers

from .._errors import TensorSwapError
from .._prefetch import Checkpoint, Prefetch
from ._dtypes import tensor_over
from ._pending import move, pending


def _config_of(checkpoint: Checkpoint, model_class: Any, overrides: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, and those of `overrides` that it has no use for."""
    kind = checkpoint.config.get("model_type")
    config_class = getattr(model_class, "config_class", None)
    if config_class is None and kind not in transformers.CONFIG_MAPPING:
        message = f"transformers {transformers.__version__} has no model type {kind!r}; upgrade it, or pass model_class"
        raise TensorSwapError("UNSUPPORTED_FORMAT", message)
    config_class = config_class or transformers.CONFIG_MAPPING[str(kind)]
    config, unused = config_class.from_dict(checkpoint.config, return_unused_kwargs=True, **overrides)
    return config, unused


def _class_of(config: Any, given: Any) -> tuple[Any, Any]:
    """The model's class, and the part of the config that it takes."""
    if given is None and config.architectures:
        given = getattr(transformers, config.architectures[0], None)
        if given is None:
            message = f"transformers has no class {config.architectures[0]}; upgrade it, or pass model_class"
            raise TensorSwapError("UNSUPPORTED_FORMAT", message)
    given = given or transformers.AutoModel
    if not hasattr(given, "_model_mapping"):
        return given, config
    if type(config) not in given._model_mapping:
        raise TensorSwapError("BAD_ARGUMENT", f"{given.__name__} has no class for a {config.model_type} model")
    found = given._model_mapping[type(config)]
    if isinstance(found, list | tuple):
        found = next((each for each in found if each.__name__ in (config.architectures or ())), found[0])
    return found, config.get_text_config() if found.config_class is config.sub_configs.get("text_config") else config


def _check(name: str, report: dict[str, Any]) -> None:
    if missing := sorted(report["missing_keys"]):
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise TensorSwapError("NOT_FOUND", f"{name} needs {', '.join(missing[:5])}{more}, which the checkpoint lacks")
    for key, has, needs in sorted(report["mismatched_keys"]):
        raise TensorSwapError("SHAPE_MISMATCH", f"{key} is {list(has)}, and {name} needs {list(needs)}")


def build(fetch: Prefetch, given: Any, lazy: bool, device: Any, dtype: Any, overrides: dict[str, Any]) -> Any:
    device = torch.device(device)
    checkpoint = fetch.take_checkpoint()
    config, unused = _config_of(checkpoint, given, overrides)
    model_class, config = _class_of(config, given)
    state: dict[str, torch.Tensor] = {}
    for name, (info, data) in checkpoint.tensors.items():
        tensor = tensor_over(data, name, info.dtype, info.shape)
        state[name] = pending(tensor, partial(fetch.wait_for, name)) if lazy else tensor
        if not lazy:
            fetch.wait_for(name)
    if checkpoint.generation_config is not None:
        unused.setdefault("generation_config", transformers.GenerationConfig.from_dict(checkpoint.generation_config))
    # Mismatches are let through only so that they are reported below, by name.
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=dtype,
        output_loading_info=True,
        **{**unused, "ignore_mismatched_sizes": True},
    )
    _check(model_class.__name__, report)
    if device.type != "cpu":
        move(model, device) if lazy else model.to(device)
    return model
