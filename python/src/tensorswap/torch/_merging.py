"""A PEFT model's weights with the adapter merged in. PEFT itself merges, on a copy of one layer at a time."""

import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn import Module

from .._errors import TensorSwapError
from ._channel_files import TensorSpec
from ._steps import Cast, Input, Step, Tensors, checked_spec, plain_step


def cannot_merge(why: str) -> TensorSwapError:
    advice = "to publish the adapter alone, call model.save_pretrained(folder) and publish that folder"
    return TensorSwapError("UNSUPPORTED_FORMAT", f"the adapter cannot be merged into the model: {why}; {advice}")


def is_adapter_layer(module: Module) -> bool:
    # No module can be one of PEFT's unless that has been imported, which takes seconds.
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and isinstance(module, tuners.BaseTunerLayer)


def adapter_child(module: Any) -> str | None:
    """If PEFT has put this module around another, the path of the one that does the work."""
    peft = sys.modules.get("peft")
    if peft is None:
        return None
    if isinstance(module, peft.PeftModel | peft.PeftMixedModel):
        for config in (module.peft_config[name] for name in module.active_adapters):
            kind = getattr(config.peft_type, "value", config.peft_type)
            if kind == "XLORA" or not isinstance(module.base_model, peft.tuners.tuners_utils.BaseTuner):
                raise cannot_merge(f"{kind} is no change of the weights")
            if getattr(config, "layer_replication", None):
                raise cannot_merge("it replicates layers")
        return "base_model"
    if isinstance(module, peft.tuners.tuners_utils.BaseTuner):
        return "model"
    if not isinstance(module, peft.utils.other.AuxiliaryTrainingWrapper):
        return None
    if "token_adapter" in module._modules:
        return "token_adapter"
    active = (
        [] if module.disable_adapters else [each for each in module.active_adapters if each in module.modules_to_save]
    )
    return f"modules_to_save.{active[0]}" if active else "original_module"


def _base_tensors(module: Any, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    """What the state dict would have if no adapter had been added."""
    module = module.get_base_layer() if is_adapter_layer(module) else module
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor
    for name, child in module._modules.items():
        if child is not None:
            yield from _base_tensors(child, f"{prefix}{name}.")


def _copy_with(module: Module, tensors: Mapping[int, torch.Tensor]) -> Any:
    """A copy with other tensors, by the ids of its own. A deep copy would follow FSDP2's hooks to the whole model."""
    twin = object.__new__(type(module))
    for key, value in vars(module).items():
        vars(twin)[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
    for name, tensor in module._parameters.items():
        twin._parameters[name] = None if tensor is None else torch.nn.Parameter(tensors[id(tensor)], False)
    for name, buffer in module._buffers.items():
        twin._buffers[name] = None if buffer is None else tensors[id(buffer)]
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _copy_with(child, tensors)
    return twin


def _merge(layer: Any) -> Any:
    while is_adapter_layer(layer):
        if hasattr(layer, "unload_and_optionally_merge_module"):
            layer = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        else:
            layer.merge()
            layer = layer.base_layer
    return layer


def merging_steps(prefix: str, layer: Any, cast: Cast) -> list[Step]:
    base = dict(_base_tensors(layer, prefix))
    if layer.disable_adapters and layer.merged:
        raise cannot_merge("it is merged and disabled at once")
    if layer.disable_adapters or set(layer.active_adapters) <= set(layer.merged_adapters):
        return [plain_step(name, tensor, cast) for name, tensor in base.items()]
    for name, tensor in base.items():
        if not tensor.is_floating_point() or tensor.element_size() == 1 or hasattr(tensor, "quant_state"):
            raise cannot_merge(f"{name} is quantized")
    own = dict((*layer.named_parameters(prefix.removesuffix(".")), *layer.named_buffers(prefix.removesuffix("."))))
    inputs = [Input(name, tensor, checked_spec(name, tensor).dtype) for name, tensor in own.items()]
    outputs = {name: TensorSpec(cast(name, tensor.dtype), tuple(tensor.shape)) for name, tensor in base.items()}

    def make(whole: Sequence[torch.Tensor]) -> Tensors:
        # A gathered tensor may have come to another device than a plain one is on.
        device = whole[0].device
        copies = {id(each.tensor): tensor.to(device, copy=True) for each, tensor in zip(inputs, whole, strict=True)}
        try:
            with torch.autocast(device.type, enabled=False) if device.type in ("cpu", "cuda") else nullcontext():
                merged = _merge(_copy_with(layer, copies))
        except (NotImplementedError, ValueError, RuntimeError) as error:
            if isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            raise cannot_merge(f"PEFT fails at {prefix.removesuffix('.')} with {error!r}") from error
        return {name: tensor.detach().to(outputs[name].dtype) for name, tensor in _base_tensors(merged, prefix)}

    return [Step(inputs, outputs, make)]
