"""Finds which of a live model's tensors each tensor of a version is for.

The two sides may be wrapped differently, by `torch.compile`, DDP or PEFT, and a file that transformers or PEFT saved
has other names than the model that it came from.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .._errors import TensorSwapError, some_of
from .._small_files import ADAPTER_CONFIG
from ._update_adapter import (
    active_adapters,
    changes_base,
    check_no_merged_adapter,
    check_not_merged,
    check_settings,
    saved_names,
)

Tensors = dict[str, torch.Tensor]

_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PEFT_WRAPPER = re.compile(r"^base_model\.model\.|(?<![^.])(base_layer|original_module)\.")
_LORA_WEIGHT = re.compile(r"(^|\.)lora_\w+(\.|$)")


@dataclass
class Version:
    """`adapter_names` are those of `tensors` that came from a PEFT adapter's file."""

    number: int
    folder: Path
    tensors: Tensors
    adapter_names: frozenset[str]
    # The subfolder that has the adapter, if it is not at the top.
    adapter_folder: str = ""


@dataclass
class Match:
    # By the model's names.
    tensors: Tensors = field(default_factory=dict)
    # The version's tensors that the model has no place for.
    unknown: Tensors = field(default_factory=dict)
    # The model's names that a whole version need not have.
    optional: set[str] = field(default_factory=set)


def unwrapped(name: str) -> str:
    """The name that a tensor has in the model without its wrappers."""
    return _PEFT_WRAPPER.sub("", re.sub(r"^(module\.)+", "", _WRAPPER.sub("", name)))


def _without_inner_ddp(name: str) -> str:
    """Stripping `module.` is the last resort, since a model may give that name to a part of its own."""
    return unwrapped(re.sub(r"(?<![^.])module\.", "", name))


def _unique(names: Iterable[str], spell: Callable[[str], str]) -> dict[str, str]:
    """Each name by its new spelling, but for those that would share one."""
    spellings = [(spell(name), name) for name in names]
    counts = Counter(spelling for spelling, _ in spellings)
    return {spelling: name for spelling, name in spellings if counts[spelling] == 1}


def _by_name(tensors: Tensors, places: Mapping[str, str]) -> Match:
    """`places` gives the model's name for each name that a version may use."""
    match, free = Match(unknown=dict(tensors)), dict(places)
    for spell in (str, unwrapped, _without_inner_ddp):
        if not match.unknown:
            break
        ours = _unique(free, spell)
        for spelling, name in _unique(match.unknown, spell).items():
            if spelling in ours:
                match.tensors[free.pop(ours[spelling])] = match.unknown.pop(name)
    return match


def _inside_wrappers(model: torch.nn.Module, is_wanted: Callable[[torch.nn.Module], bool]) -> Any:
    """The outermost module that is wanted, of the model and of those that it merely wraps."""
    inner: torch.nn.Module | None = model
    while inner is not None and not is_wanted(inner):
        names = ("_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "base_model", "model")
        is_peft = type(inner).__module__.startswith("peft.")
        inner = next(
            (inner._modules[name] for name in names[: None if is_peft else -2] if name in inner._modules), None
        )
    return inner


def _with_one_adapter(version: Version, active: list[str]) -> Version:
    """PEFT saves the adapter `default` at the top of a folder, and each other one in a subfolder of its name."""
    folders = {name.rpartition("/")[0] for name in version.adapter_names}
    if not any(folders):
        return version
    chosen = next((each for each in (*active, "") if each in folders), None) if len(folders) > 1 else min(folders)
    if chosen is None:
        message = f"version {version.number} has the adapters {some_of(sorted(folders))}"
        raise TensorSwapError("AMBIGUOUS_NAME", f"{message}, and the model's is {some_of(active)}")
    own = {name.rpartition("/")[2]: name for name in version.adapter_names if name.rpartition("/")[0] == chosen}
    tensors = {name: tensor for name, tensor in version.tensors.items() if name not in version.adapter_names}
    tensors |= {short: version.tensors[name] for short, name in own.items()}
    return replace(version, tensors=tensors, adapter_names=frozenset(own), adapter_folder=chosen)


def _match_adapter(version: Version, owner: Any, ours: Mapping[str, Any]) -> tuple[Match, set[str]]:
    """Places the tensors that are named as PEFT saves an adapter, and returns the names of the active adapter too."""
    if owner is None or (not version.adapter_names and version.tensors.keys() <= ours.keys()):
        return Match(unknown=version.tensors), set()
    active, names_by_id = active_adapters(owner), {id(tensor): name for name, tensor in ours.items()}
    saved = {name: tensor for adapter in active for name, tensor in saved_names(owner, adapter).items()}
    # Saving drops the adapter's name from a tensor's, which tells an adapter from a model's whole state.
    saved_only = set(map(unwrapped, saved)) - set(map(unwrapped, ours))
    names = version.adapter_names or (version.tensors if saved_only & set(map(unwrapped, version.tensors)) else ())
    if not names:
        return Match(unknown=version.tensors), set()
    if len(active) != 1:
        raise TensorSwapError("AMBIGUOUS_NAME", f"the model has {len(active)} active adapters; make one the active one")
    check_settings(
        version.number, version.folder / version.adapter_folder / ADAPTER_CONFIG, owner.peft_config[active[0]]
    )
    if derived := sorted(name for name, tensor in saved.items() if id(tensor) not in names_by_id):
        message = f"PEFT computes this adapter's {some_of(derived)} as it saves, which cannot be undone in place"
        raise TensorSwapError("UNSUPPORTED_FORMAT", f"{message}; publish the model's state_dict() instead")
    places = {name: names_by_id[id(tensor)] for name, tensor in saved.items()}
    match = _by_name({name: version.tensors[name] for name in names}, places)
    match.unknown |= {name: tensor for name, tensor in version.tensors.items() if name not in names}
    return match, set(places.values())


def _match_model(tensors: Tensors, version: Version, model: torch.nn.Module, ours: Mapping[str, Any]) -> Match:
    match = _by_name(tensors, {name: name for name in ours})
    is_saved_model = (version.folder / "config.json").is_file()
    # No model can be one of transformers' unless that has been imported, which takes seconds.
    modeling = sys.modules.get("transformers.modeling_utils")
    pretrained = modeling and _inside_wrappers(model, lambda module: isinstance(module, modeling.PreTrainedModel))
    if pretrained is None or not tensors or not (is_saved_model or match.unknown):
        return match
    from ._update_conversion import convert

    has_inner_ddp = any(isinstance(each, DistributedDataParallel) for each in pretrained.modules())
    places = _unique(ours, _without_inner_ddp if has_inner_ddp else unwrapped)
    # A load reads nothing from subfolders, such as a trainer's older checkpoints.
    own = {name: tensor for name, tensor in tensors.items() if not (is_saved_model and "/" in name)}
    spelled = _unique(own, unwrapped)
    if len(spelled) < len(own):
        return match
    theirs = {spelling: own[name] for spelling, name in spelled.items()}
    loaded, unknown, optional = convert(version.number, theirs, pretrained, {k: ours[v] for k, v in places.items()})
    return Match(
        {places[name]: tensor for name, tensor in loaded.items()},
        {name: theirs.get(name, torch.empty(0)) for name in unknown},
        {places[name] for name in optional},
    )


def match_names(version: Version, model: torch.nn.Module, ours: Mapping[str, Any]) -> Match:
    """`ours` is the model's state dict."""
    owner = _inside_wrappers(model, lambda module: bool(getattr(module, "peft_config", None)))
    if "peft" in sys.modules and any(hasattr(type(each), "adapter_layer_names") for each in model.modules()):
        check_no_merged_adapter(version.number, version.folder)
    if owner is not None:
        check_not_merged(owner)
        version = _with_one_adapter(version, active_adapters(owner))
    adapter, adapter_places = _match_adapter(version, owner, ours)
    rest = {name: tensor for name, tensor in ours.items() if name not in adapter.tensors}
    match = _match_model(adapter.unknown, version, model, rest)
    match.tensors |= adapter.tensors
    if adapter.tensors and not (version.adapter_names and len(version.adapter_names) < len(version.tensors)):
        # An adapter alone is a whole version.
        match.optional |= ours.keys() - adapter_places
    own = set(map(unwrapped, version.adapter_names))
    if lost := sorted(name for name in match.unknown if unwrapped(name) in own or _LORA_WEIGHT.search(name)):
        message = f"version {version.number} has an adapter, and the model has no place for its {some_of(lost)}"
        raise TensorSwapError("NO_MATCH", f"{message}; give the model the same adapter first")
    if owner is not None and not any(map(_LORA_WEIGHT.search, match.tensors)):
        for method in filter(None, (changes_base(vars(config)) for config in owner.peft_config.values())):
            message = f"version {version.number} has no adapter, and the model's base weights were changed by {method}"
            raise TensorSwapError("NO_MATCH", f"{message}; publish the trainer's whole state_dict()")
    return match
