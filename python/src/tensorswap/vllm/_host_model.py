"""A twin of a rank's model with empty weights in the host's memory, into which a version can load at no risk."""

import torch
from torch.nn import Module
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS, SKIP_TENSORS
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

from ._layer_weights import host_tensor


def own_tensors(layer: Module) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in (layer._parameters | layer._buffers).items() if tensor is not None}


class HostModel:
    """The twin's weights have the shapes that the model was built with, before any was quantized or packed."""

    def __init__(self, model: Module, device: torch.device) -> None:
        self._device = device
        self._tied: dict[int, torch.Tensor] = {}
        self.twins: dict[Module, Module] = {}
        """The twin of each live layer."""
        self.root = self._twin_of(model)

    def _twin_of(self, layer: Module) -> Module:
        if layer in self.twins:
            return self.twins[layer]
        twin = self.twins[layer] = object.__new__(type(layer))
        parameters, buffers = get_layerwise_info(layer).restore_metadata
        is_recorded = bool(parameters or buffers)
        # vLLM records no bias, and nothing of a layer that was added after the model was built.
        parameters = {
            k: v for k, v in layer._parameters.items() if v is None or k in SKIP_TENSORS or not is_recorded
        } | parameters
        # No checkpoint has these buffers, but a weight's loader may read them.
        shared = layer._non_persistent_buffers_set | SKIP_LOAD_TENSORS
        buffers = {name: tensor for name, tensor in (layer._buffers | buffers).items() if name not in shared}
        vars(twin).update(
            vars(layer),
            _parameters={name: self._empty(layer, name, like) for name, like in parameters.items()},
            _buffers=layer._buffers | {name: self._empty(layer, name, like) for name, like in buffers.items()},
            _non_persistent_buffers_set=set(layer._non_persistent_buffers_set),
            _modules={name: None if each is None else self._twin_of(each) for name, each in layer._modules.items()},
        )
        return twin

    def _empty(self, layer: Module, name: str, like: torch.Tensor | None) -> torch.Tensor | None:
        if like is None:
            return None
        live = own_tensors(layer).get(name)
        if id(live) in self._tied:
            return self._tied[id(live)]
        tensor = host_tensor(like, self._device)
        # No checkpoint fills the padding.
        if getattr(like, "weight_loader_numel", like.numel()) != like.numel():
            tensor.zero_()
        tensor.__class__, tensor.__dict__ = type(like), dict(vars(like))
        restore_layer_refs(tensor, layer)
        # Quantization at load time wraps the loader, so that it processes the live layer after its last weight.
        while getattr(loader := getattr(tensor, "weight_loader", None), "__name__", "") == "online_process_loader":
            tensor.weight_loader = loader.__wrapped__  # type: ignore[attr-defined, union-attr]
        if live is not None:
            self._tied[id(live)] = tensor
        return tensor
