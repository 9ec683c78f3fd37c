"""What `save_pretrained` would write for a transformers model, made a few tensors at a time."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.dynamic_module_utils import custom_object_save

from .._errors import TensorSwapError
from ._channel_files import TensorSpec
from ._model_state import ModelState
from ._shards import is_dtensor
from ._steps import Step, Tensors, cast_to, joined, memory_of

Specs = dict[str, TensorSpec]


@dataclass
class _Conversion:
    """Some of the model's tensors, and those that a checkpoint has in their place."""

    names: list[str]
    outputs: Specs
    only_splits: bool


@dataclass
class _Layout:
    specs: Specs
    transforms: list[Any]
    renamed: dict[str, str]
    conversions: list[_Conversion]


# Finding the names of a large mixture of experts takes long, and they are the same at every step of a training.
_layouts: "WeakKeyDictionary[Any, _Layout]" = WeakKeyDictionary()


class _WithoutCopies(TorchFunctionMode):
    """transformers copies each half of a fused tensor before it splits the experts, whose views are enough here."""

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **kwargs or {})


def _unsharded(module: Any) -> Any:
    """A shallow copy. FSDP2 gives a module a class of its own, which transformers would take for custom code."""
    bases = type(module).__bases__
    twin: Any = object.__new__(bases[-1] if bases[0].__name__ == "FSDPModule" else type(module))
    vars(twin).update(vars(module))
    return twin


def _meta(spec: TensorSpec) -> torch.Tensor:
    return torch.empty(tuple(spec.shape), dtype=spec.dtype, device="meta")


def _stand_in(state: ModelState, specs: Specs) -> Any:
    """The model as transformers' conversions need to see it, which is without any wrappers."""
    parts = [(path, _unsharded(each)) for path, each in state.modules.items() if isinstance(each, PreTrainedModel)]
    model = _unsharded(state.modules[""])
    vars(model).update(named_modules=lambda: parts, modules=state.modules.values)
    vars(model).update(get_parameter=lambda name: _meta(specs[name]))
    return model


def _find_layout(model: Any, specs: Specs) -> _Layout:
    transforms = getattr(model, "_weight_conversions", None)
    if transforms is None:
        # As in `save_pretrained`, only a model that was loaded from a checkpoint with a prefix gets that prefix back.
        found = get_model_conversion_mapping(model, add_legacy=False)
        transforms = [each for each in found if type(each).__name__ != "PrefixChange"]
    vars(model)["_weight_conversions"] = transforms
    converters = [each.reverse_transform() for each in transforms[::-1] if isinstance(each, loading.WeightConverter)]
    groups: dict[tuple[str, Any], list[str]] = defaultdict(list)
    # A mere renaming passes any value through, so each tensor's own name stands in for it.
    plain: dict[str, str] = {}
    for name in specs:
        matches = ((*each.rename_source_key(name), each) for each in converters)
        if match := next(((target, each) for target, pattern, each in matches if pattern is not None), None):
            groups[match].append(name)
        else:
            plain[name] = name
    renamed = {old: new for new, old in loading.revert_weight_conversion(model, plain).items()}
    conversions = []
    for (_, converter), names in groups.items():
        made = loading.revert_weight_conversion(model, {name: _meta(specs[name]) for name in names})
        outputs = {name: TensorSpec(tensor.dtype, tuple(tensor.shape)) for name, tensor in made.items()}
        only_splits = all(type(each).__name__ in ("Chunk", "SplitModulelist") for each in converter.operations)
        conversions.append(_Conversion(names, outputs, only_splits))
    return _Layout(specs, transforms, renamed, conversions)


def _converted(step: Step, layout: _Layout, conversions: Sequence[_Conversion], model: Any) -> Step:
    renamed = {name: layout.renamed[name] for name in step.outputs if name in layout.renamed}

    def make(whole: Sequence[torch.Tensor]) -> Tensors:
        ours = step.make(whole)
        made = {new: ours[old] for old, new in renamed.items()}
        for each in conversions:
            with _WithoutCopies() if each.only_splits else nullcontext():
                made |= loading.revert_weight_conversion(model, {name: ours.pop(name) for name in each.names})
        return made

    outputs = {new: step.outputs[old] for old, new in renamed.items()}
    return Step(step.inputs, outputs | {k: v for each in conversions for k, v in each.outputs.items()}, make)


def _in_checkpoint_form(state: ModelState, steps: list[Step], dropped: set[str]) -> list[Step]:
    specs = {name: spec for step in steps for name, spec in step.outputs.items() if name not in dropped}
    model, layout = _stand_in(state, specs), _layouts.get(state.modules[""])
    if layout is None or layout.specs != specs:
        layout = _layouts[state.modules[""]] = _find_layout(model, specs)
    vars(model)["_weight_conversions"] = layout.transforms
    makers = {name: step for step in steps for name in step.outputs}
    for each in layout.conversions:
        step = joined(list({id(makers[name]): makers[name] for name in each.names}.values()))
        makers |= dict.fromkeys(step.outputs, step)
    conversions: dict[int, list[_Conversion]] = defaultdict(list)
    for each in layout.conversions:
        conversions[id(makers[each.names[0]])].append(each)
    needed = {id(makers[name]): makers[name] for name in specs}
    return [_converted(step, layout, conversions[key], model) for key, step in needed.items()]


def _sources(steps: list[Step]) -> dict[str, Hashable]:
    """For each name, a key that is equal for the tensors that are computed from the same memory."""
    return {
        name: (memory_of(each.tensor for each in step.inputs), name.rpartition(".")[2] if len(step.outputs) > 1 else "")
        for step in steps
        for name in step.outputs
    }


def _tied_duplicates(state: ModelState, sources: Mapping[str, Hashable]) -> set[str]:
    """Of the names that share a tensor, a checkpoint lacks those that the model declares to be tied to another."""
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for name in sorted(sources):
        groups[sources[name]].append(name)
    patterns = [
        f"{path}.{key}".removeprefix(".")
        for path, module in state.modules.items()
        if isinstance(module, PreTrainedModel)
        for key in getattr(module, "_tied_weights_keys", None) or ()
    ]
    dropped: set[str] = set()
    for names in (names for names in groups.values() if len(names) > 1):
        dropped.update([name for name in names if any(re.search(each, name) for each in patterns)][: len(names) - 1])
    return dropped


def _check_quantizer(model: Any, dtype: torch.dtype | None) -> None:
    if (quantizer := getattr(model, "hf_quantizer", None)) is None:
        return
    if dtype is not None:
        raise TensorSwapError("BAD_ARGUMENT", "the model is quantized, so it cannot be published in another dtype")
    if not quantizer.is_serializable() or any(quantizer.get_state_dict_and_metadata(model)):
        problem = f"{type(quantizer).__name__} does not save the model's tensors as they are"
        raise TensorSwapError("UNSUPPORTED_FORMAT", f"{problem}; call save_pretrained, and publish that folder")


def _adjust(config: Any, dtype: torch.dtype | None, is_untied: bool) -> None:
    """A model of several parts has a config for each, and an engine may read any of them."""
    if dtype is not None and getattr(config, "dtype", None) is not None:
        config.dtype = dtype
    if is_untied and getattr(config, "tie_word_embeddings", False):
        config.tie_word_embeddings = False
    for key in getattr(config, "sub_configs", ()):
        _adjust(getattr(config, key, None), dtype, is_untied)


def _save_settings(live: Any, dtype: torch.dtype | None, is_untied: bool, folder: Path) -> None:
    model, config = _unsharded(live), copy.deepcopy(live.config)
    config.dtype, config.architectures = live.dtype, [type(model).__name__]
    _adjust(config, dtype, is_untied)
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def saved_model(
    wrapped: torch.nn.Module, state: ModelState, dtype: torch.dtype | None
) -> tuple[list[Step], Callable[[Path], None]]:
    """The steps that make the checkpoint's tensors, and a function that saves its other files in a folder."""
    model = state.modules[""]
    kept = "|".join(glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype))
    cast = cast_to(dtype, re.compile(kept).search) if kept else cast_to(dtype)
    steps = state.steps(wrapped, cast, frozenset(model._keys_to_ignore_on_save or ()))
    _check_quantizer(model, dtype)
    is_split = (getattr(model, "_tp_size", None) or 1) > 1
    if is_split and not any(is_dtensor(each.tensor) for step in steps for each in step.inputs):
        problem = "this release of transformers keeps tensor-parallel shards as plain tensors"
        raise TensorSwapError("UNSUPPORTED_FORMAT", f"{problem}; call save_pretrained, and publish that folder")
    sources = _sources(steps)
    ties = getattr(model, "all_tied_weights_keys", {}).items()
    # An adapter on one end of a tie makes the two ends differ, and a loader that tied them again would lose it.
    is_untied = state.has_adapter and any(sources[a] != sources[b] for a, b in ties if a in sources and b in sources)
    steps = _in_checkpoint_form(state, steps, set() if is_untied else _tied_duplicates(state, sources))
    return steps, lambda folder: _save_settings(model, dtype, is_untied, folder)
