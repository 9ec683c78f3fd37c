"""A layer's weights in the host's memory, and the copies between those and the live layer. It needs no vLLM."""

from dataclasses import dataclass, field
from typing import Any

import torch

# A layer has a quantization method or a scheme, which has a kernel, which may hold packed weights.
_KERNEL_DEPTH = 3


@dataclass(frozen=True)
class LayerWeights:
    layer: torch.nn.Module
    """The live layer that they are for."""
    tensors: dict[str, torch.Tensor]
    attributes: list[tuple[object, dict[str, Any]]] = field(default_factory=list)
    """What to set on the layer or its parts, such as a CPU kernel that holds a packed copy of the weight."""
    needs_processing: bool = False
    """Whether the tensors have still to be quantized or repacked, which only the layer's device can do."""

    def copy_to_layer(self) -> None:
        """Live tensors keep their addresses, which CUDA graphs have recorded. The caller waits for the device."""
        for owner, values in self.attributes:
            vars(owner).update(values)
        for name, tensor in self.tensors.items():
            getattr(self.layer, name).data.copy_(tensor, non_blocking=True)

    def replaced(self) -> "LayerWeights":
        """What these weights would overwrite, in a form that undoes them."""
        layer, names = self.layer, list(self.tensors)
        attributes = [(owner, {name: getattr(owner, name) for name in values}) for owner, values in self.attributes]
        if self.needs_processing:
            names = [name for name, tensor in (layer._parameters | layer._buffers).items() if tensor is not None]
            attributes = [(owner, dict(vars(owner))) for owner in _with_parts(layer, _KERNEL_DEPTH)]
        return LayerWeights(layer, {name: getattr(layer, name).data.to("cpu", copy=True) for name in names}, attributes)


def _with_parts(owner: object, depth: int) -> list[object]:
    parts = [
        each
        for each in (vars(owner).values() if depth else ())
        if type(each).__module__.startswith("vllm.model_executor.")
        and hasattr(each, "__dict__")
        and not isinstance(each, torch.Tensor)
    ]
    return [owner, *(inner for each in parts for inner in _with_parts(each, depth - 1))]


def host_tensor(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """An empty tensor for `device` to read. A GPU reads pinned memory several times as fast as any other."""
    is_pinned = device.type == "cuda" and like.numel() > 0
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu", pin_memory=is_pinned)


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
