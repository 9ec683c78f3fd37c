"""Prepares a rank's part of a version in the host's memory, while the live model goes on generating.

The model's own `load_weights` runs on a twin, so a version that does not fit fails before anything has changed.
"""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from .._errors import TensorSwapError, some_of
from ._host_model import HostModel, own_tensors
from ._layer_weights import LayerWeights
from ._load_trace import LoadTrace, Reads, memory_of

Tensors = Mapping[str, torch.Tensor]
# vLLM's message for an unknown name goes on to list every parameter of the model.
_CAUSE_CHARACTERS = 200


@dataclass(frozen=True)
class Fit:
    """How versions with certain names, dtypes and shapes load. Tracing a load is slow, so it is done once for them."""

    layout: Hashable
    written: dict[Module, set[str]]
    """The names of each live layer's tensors that get a value."""
    reads: Reads


@dataclass(frozen=True)
class Staged:
    layers: list[LayerWeights]
    fit: Fit


@torch.no_grad()
def stage(number: int, tensors: Tensors, model: Module, device: torch.device, known: Fit | None) -> Staged:
    host = HostModel(model, device)
    _check_ties(number, tensors, model)
    layout = tuple((name, tensor.dtype, tensor.shape) for name, tensor in tensors.items())
    if known is not None and known.layout == layout:
        fit = known
        _load(number, tensors, host.root, nullcontext())
    else:
        fit = _traced_load(number, tensors, layout, model, host)
    copied = set[int]()
    layers = [_finish(layer, host.twins[layer], names, device, copied) for layer, names in fit.written.items()]
    return Staged(layers, fit)


def _check_ties(number: int, tensors: Tensors, model: Module) -> None:
    """vLLM skips the second name of a tied weight, whatever it holds."""
    first_names: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name) if name in tensors else name
        if first != name and not torch.equal(tensors[first], tensors[name]):
            message = f"the engine ties {first} to {name}, and they differ in version {number}"
            raise TensorSwapError("NO_MATCH", f"{message}; start it from a model without the tie")


def _load(number: int, tensors: Tensors, twin: Any, trace: AbstractContextManager[Any]) -> set[str]:
    place = ""

    def weights() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal place
        for name, tensor in tensors.items():
            place = f" at {name} {list(tensor.shape)}"
            yield name, tensor
        place = ""

    try:
        with trace:
            return set(twin.load_weights(weights()) or ())
    except TensorSwapError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:_CAUSE_CHARACTERS].rstrip(": ")
        raise TensorSwapError("NO_MATCH", f"version {number} does not fit the engine{place} ({cause})") from error


def _traced_load(number: int, tensors: Tensors, layout: Hashable, model: Module, host: HostModel) -> Fit:
    # Holding each storage keeps a loader's replacement from taking its address.
    before = {layer: {k: v.data for k, v in own_tensors(twin).items()} for layer, twin in host.twins.items()}
    trace = LoadTrace(tensors, [*model.named_parameters(), *model.named_buffers()])
    claimed = _load(number, tensors, host.root, trace)
    written: dict[Module, set[str]] = {}
    missing: dict[int, str] = {}
    for prefix, layer in model.named_modules():
        twin = host.twins[layer]
        for name, tensor in own_tensors(twin).items():
            is_replaced = name not in before[layer] or memory_of(before[layer][name]) != memory_of(tensor)
            count = tensor.numel() if is_replaced else trace.written[memory_of(tensor)]
            full_name = f"{prefix}.{name}".lstrip(".")
            if count > 0:
                written.setdefault(layer, set()).add(name)
            elif name in twin._buffers or full_name in claimed or _has_default(layer, name):
                continue
            if count < getattr(tensor, "weight_loader_numel", tensor.numel()):
                missing.setdefault(id(tensor), f"part of {full_name}" if count else full_name)
    if missing:
        lacked = some_of(list(missing.values()))
        raise TensorSwapError("NO_MATCH", f"version {number} does not fit the engine: it lacks {lacked}")
    return Fit(layout, written, trace.reads)


def _has_default(layer: Module, name: str) -> bool:
    """Whether a parameter is a scale that vLLM computes, or takes from the config, when a checkpoint lacks it."""
    method = getattr(layer, "quant_method", None)
    is_computed = getattr(method, "uses_meta_device", False) and "scale" in name
    return is_computed or isinstance(method, BaseKVCacheMethod) or name == "input_scale_ub"


def _finish(layer: Module, twin: Any, names: set[str], device: torch.device, copied: set[int]) -> LayerWeights:
    if not _process_ahead(twin, device):
        return LayerWeights(layer, {name: getattr(twin, name).data for name in names}, needs_processing=True)
    changed = {name: value for name, value in vars(twin).items() if value is not vars(layer).get(name)}
    # Loading or packing may also have derived tensors that are neither parameters nor buffers.
    derived = [name for name in changed if isinstance(vars(layer).get(name), torch.Tensor)]
    tensors = {}
    for name in [*names, *derived]:
        live, tensor = getattr(layer, name, None), getattr(twin, name)
        if live is None or (live.shape, live.dtype) != (tensor.shape, tensor.dtype):
            message = f"this architecture changes the {name} of its {type(layer).__name__} after loading it"
            raise TensorSwapError("UNSUPPORTED_FORMAT", f"{message}, so it cannot be updated in place")
        if id(live) not in copied:
            copied.add(id(live))
            tensors[name] = tensor.data
    if "conv_weights" in layer._buffers:
        # Mamba's view of its convolution, whose turn comes later. Packing for the CPU takes the weight from under it.
        tensors["conv_weights"] = twin.conv1d.weight.data.view_as(layer.conv_weights)
    kernel = {name: changed[name] for name in changed.keys() & {"cpu_linear"}}
    return LayerWeights(layer, tensors, [(layer, kernel)])


def _process_ahead(twin: Any, device: torch.device) -> bool:
    """Does what vLLM does to a layer after its load, if the host can. Returns whether nothing is left to do."""
    method = getattr(twin, "quant_method", None)
    if not isinstance(method, QuantizeMethodBase):
        return True
    if type(method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
        if device.type == "cpu":
            method.process_weights_after_loading(twin)
        return device.type in ("cpu", "cuda")
    if isinstance(method, UnquantizedFusedMoEMethod) and device.type == "cpu":
        # The method itself packs the experts only the first time that it is called.
        method.moe_kernel.fused_experts.process_weights_after_loading(twin)
        return True
    return False
