"""Puts staged weights into the live model. It is all that an engine pauses for."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import materialize_layer, restore_layer_on_meta
from vllm.utils.torch_utils import set_default_torch_dtype

from ._host_model import own_tensors
from ._layer_weights import LayerWeights, wait_for


@torch.no_grad()
def install(layers: Sequence[LayerWeights], model: Any, dtype: torch.dtype, device: torch.device) -> None:
    wait_for(device)
    # Some kernels take their output's dtype from the default, which vLLM sets for its first load.
    with set_default_torch_dtype(dtype):
        for weights in layers:
            if weights.needs_processing:
                _process_into(weights.layer, weights.tensors, device)
            else:
                weights.copy_to_layer()
        # Some kinds of attention derive tensors from other layers' weights.
        for layer in model.modules():
            if is_deferred_attention_layer(layer):
                layer.process_weights_after_loading(dtype)
    wait_for(device)


def _process_into(layer: Any, tensors: dict[str, torch.Tensor], device: torch.device) -> None:
    """Has the layer quantize or repack new tensors, as after its first load."""
    live = own_tensors(layer)
    tables = {name: vars(layer)[name] for name in ("_parameters", "_buffers", "_non_persistent_buffers_set")}
    vars(layer).update({name: table.copy() for name, table in tables.items()})
    try:
        _rebuild(layer, live, device)
        for name, tensor in tensors.items():
            getattr(layer, name).data.copy_(tensor, non_blocking=True)
        vars(layer).pop("_already_called_process_weights_after_loading", None)
        layer.quant_method.process_weights_after_loading(layer)
        # A CPU kernel may point into the new tensors, so they stay. A CUDA graph reads the old ones' addresses.
        if device.type == "cpu":
            tables = {}
        else:
            for name, tensor in own_tensors(layer).items():
                if name in live:
                    live[name].data.copy_(tensor)
    finally:
        vars(layer).update(tables)


def _rebuild(layer: Any, live: dict[str, torch.Tensor], device: torch.device) -> None:
    """Gives the layer new tensors of the shapes that it was built with."""
    if is_deferred_attention_layer(layer):
        # Its scales start with a value that stands for "not in the checkpoint".
        with device:
            layer.quant_method.create_weights(layer)
        return
    restore_layer_on_meta(layer, get_layerwise_info(layer))
    materialize_layer(layer, get_layerwise_info(layer))
    for name, tensor in own_tensors(layer).items():
        # What no checkpoint has must keep its value. Weights are matrices, and are about to be overwritten.
        if name in live and live[name].shape == tensor.shape and (tensor.dim() < 2 or name in layer._buffers):
            tensor.data.copy_(live[name])
