"""Applies a version to a live model: with the result of `load_state_dict`, or with an error and no change.

For most modules, loading is a copy into each tensor, and whatever could make it fail is checked first. A module with
hooks or extra state may do anything. Such modules are loaded first, by `load_state_dict` itself, after their state has
been saved so that a failure can be undone.
"""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from .._errors import TensorSwapError, some_of
from ._pending import Pending
from ._update_names import Match, Tensors, Version, match_names
from ._update_patch import Patcher

_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict", "set_extra_state")
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, Pending)


def _own_tensors(module: Module) -> list[torch.Tensor]:
    return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]


def _loads_by_copying(module: Module) -> bool:
    return (
        not any(getattr(module, hooks) for hooks in _HOOKS)
        and all(getattr(type(module), name) is getattr(Module, name) and name not in vars(module) for name in _METHODS)
        and all(type(tensor) in _PLAIN_TENSORS and tensor.layout == torch.strided for tensor in _own_tensors(module))
    )


def _custom_modules(module: Module, prefix: str = "") -> dict[str, Module]:
    """The outermost modules that load in a way of their own, by the prefix of their tensors' names."""
    if not _loads_by_copying(module):
        return {prefix: module}
    found: dict[str, Module] = {}
    for name, child in module._modules.items():
        found |= {} if child is None else _custom_modules(child, f"{prefix}{name}.")
    return found


class _SavedState:
    """All that loading may change in some modules. The values are kept in the host's memory."""

    def __init__(self, outermost: Iterable[Module]) -> None:
        modules = list({id(inner): inner for module in outermost for inner in module.modules()}.values())
        self._attributes = [(module, dict(vars(module))) for module in modules]
        self._tables = [(table, dict(table)) for each in modules for table in (each._parameters, each._buffers)]
        tensors = {id(tensor): tensor for module in modules for tensor in _own_tensors(module)}.values()
        shaped = [tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
        self._values = [(tensor, tensor.detach(), tensor.detach().to("cpu", copy=True)) for tensor in shaped]
        with_extra = [module for module in modules if type(module).get_extra_state is not Module.get_extra_state]
        self._extra = [(module, copy.deepcopy(module.get_extra_state())) for module in with_extra]

    def restore(self) -> None:
        for module, extra in self._extra:
            module.set_extra_state(extra)
        for module, attributes in self._attributes:
            vars(module).clear()
            vars(module).update(attributes)
        for table, entries in self._tables:
            table.clear()
            table.update(entries)  # type: ignore[arg-type]
        for tensor, memory, values in self._values:
            memory.copy_(values)
            if type(tensor) in _PLAIN_TENSORS:
                tensor.data = memory


def _memory_of(name: str, tensor: object) -> Hashable:
    """A key that is equal for tensors that are tied."""
    if not isinstance(tensor, torch.Tensor) or type(tensor) not in _PLAIN_TENSORS or tensor.layout != torch.strided:
        return id(tensor) if isinstance(tensor, torch.Tensor) else name
    return (tensor.device, tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride())


def _have_same_bits(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> bool:
    return a.shape == b.shape and torch.equal(*(each.to(dtype).reshape(-1).view(torch.uint8) for each in (a, b)))


def _check_ties(number: int, match: Match, ours: Mapping[str, Any]) -> set[str]:
    """Returns the model's names that get their values, since a version may hold tied weights under one name."""
    memories = {name: _memory_of(name, tensor) for name, tensor in ours.items()}
    first_names: dict[Hashable, str] = {}
    for name, tensor in match.tensors.items():
        first = first_names.setdefault(memories[name], name)
        if first != name and not _have_same_bits(match.tensors[first], tensor, ours[name].dtype):
            message = f"the model ties {first} to {name}, and they differ in version {number}"
            raise TensorSwapError("NO_MATCH", f"{message}; build the model without the tie")
    return {name for name in ours if memories[name] in first_names}


def _check_copy(number: int, name: str, theirs: torch.Tensor, ours: torch.Tensor) -> None:
    if ours.shape != theirs.shape:
        shapes = f"{list(theirs.shape)}, and {list(ours.shape)} in the model"
        raise TensorSwapError("SHAPE_MISMATCH", f"{name} of version {number} is {shapes}")
    if any(size > 1 and stride == 0 for size, stride in zip(ours.shape, ours.stride(), strict=True)):
        raise TensorSwapError("BAD_ARGUMENT", f"the model's {name} is an expanded view, which cannot be written")
    try:
        torch.empty(1, dtype=ours.dtype, device="cpu").copy_(torch.empty(1, dtype=theirs.dtype, device="cpu"))
    except RuntimeError:
        dtypes = f"{theirs.dtype}, which torch cannot convert to the model's {ours.dtype}"
        raise TensorSwapError("UNSUPPORTED_FORMAT", f"{name} of version {number} is {dtypes}") from None


def _check_quantization(number: int, match: Match, ours: Mapping[str, Any], satisfied: set[str]) -> None:
    """A cast to or from a one-byte dtype gives nonsense where those bytes are meant to be read with a scale."""
    one_sided = {name.rpartition(".")[0] for name in (*match.unknown, *(ours.keys() - satisfied))}
    for name, theirs in match.tensors.items():
        own = getattr(ours[name], "dtype", theirs.dtype)
        narrow, wide = sorted((own, theirs.dtype), key=lambda dtype: dtype.itemsize)
        has_scale = own in (torch.int8, torch.uint8) or name.rpartition(".")[0] in one_sided
        if narrow.itemsize == 1 and wide.itemsize > 1 and wide.is_floating_point and has_scale:
            message = f"{name} of version {number} is {theirs.dtype}, and {own} in the model"
            raise TensorSwapError("NO_MATCH", f"{message}; both sides must be quantized in the same way")


def _check_names(number: int, missing: list[str], unknown: list[str], is_refused: bool) -> None:
    if is_refused:
        problems = [f"{what} {some_of(names)}" for what, names in [("lacks", missing), ("adds", unknown)] if names]
        message = f"version {number} does not fit the model: it {' and '.join(problems) or 'is empty'}"
        raise TensorSwapError("NO_MATCH", message)


def _copy_all(copies: list[Callable[[], None]]) -> None:
    """The copies cannot be undone, so an error from a signal's handler, as on Ctrl-C, is held until the last ends."""
    interruption: BaseException | None = None
    failed_at = -1
    while copies:
        try:
            while copies:
                copies[-1]()
                copies.pop()
        except BaseException as error:
            if failed_at == len(copies) and not isinstance(error, KeyboardInterrupt):
                raise
            interruption, failed_at = interruption or error, len(copies)
    if interruption is not None:
        raise interruption


def _load_custom(number: int, model: Module, tensors: Tensors) -> tuple[list[str], list[str]]:
    """Returns the names that were missing, and those that no module took."""
    try:
        result = model.load_state_dict(tensors, strict=False)
    except Exception as error:
        code = "SHAPE_MISMATCH" if "size mismatch" in str(error) else "NO_MATCH"
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise TensorSwapError(code, f"the model failed to load version {number}, and is as it was: {cause}") from error
    # A class with a `load_state_dict` of its own may return nothing.
    return (result.missing_keys, result.unexpected_keys) if result else ([], [])


def _apply(version: Version, model: Module, strict: bool, patcher: Patcher) -> None:
    number, ours = version.number, model.state_dict(keep_vars=True)
    for name, tensor in ours.items():
        if hasattr(tensor, "device_mesh"):
            raise TensorSwapError("BAD_ARGUMENT", f"the model's {name} is a DTensor; apply_to takes only whole tensors")
    match, custom = match_names(version, model, ours), _custom_modules(model)
    for name in match.tensors:
        if getattr(ours[name], "is_meta", False):
            raise TensorSwapError("BAD_ARGUMENT", f"the model's {name} is on the meta device, and holds nothing")
    satisfied = _check_ties(number, match, ours) | match.optional
    _check_quantization(number, match, ours, satisfied)

    prefixes = tuple(custom)
    for_custom = {name: each for name, each in (match.unknown | match.tensors).items() if name.startswith(prefixes)}
    copies = {name: tensor for name, tensor in match.tensors.items() if name not in for_custom}
    for name, tensor in copies.items():
        _check_copy(number, name, tensor, ours[name])
    missing = [name for name in ours if name not in satisfied and not name.startswith(prefixes)]
    unknown = [name for name in match.unknown if name not in for_custom]
    if not for_custom or (strict and (missing or unknown)):
        missing, unknown = [name for name in ours if name not in satisfied], list(match.unknown)
        _check_names(number, missing, unknown, (strict and bool(missing or unknown)) or not copies)

    if for_custom:
        saved = _SavedState(custom.values())
        try:
            missing, unknown = _load_custom(number, model, for_custom)
            if unread := [name for name in unknown if name in ours]:
                message = f"the model saves {some_of(unread)} but does not load it, so it cannot be updated in place"
                raise TensorSwapError("UNSUPPORTED_FORMAT", message)
            missing = [name for name in missing if name not in satisfied]
            has_loaded = bool(copies) or len(unknown) < len(for_custom)
            _check_names(number, missing, unknown, (strict and bool(missing or unknown)) or not has_loaded)
        except BaseException:
            saved.restore()
            raise
    once_each = {_memory_of(name, ours[name]): name for name in copies}
    _copy_all([partial(patcher.write, model, name, ours[name], copies[name]) for name in reversed(once_each.values())])


def apply_version(version: Version, model: Module, strict: bool, patcher: Patcher) -> None:
    if not isinstance(model, Module):
        raise TensorSwapError("BAD_ARGUMENT", f"apply_to takes a torch.nn.Module, not {type(model).__name__}")
    tensors = [tensor for module in model.modules() for tensor in _own_tensors(module)]
    # A tensor that was made under inference mode can be written only under it.
    is_inference = any(not torch.nn.parameter.is_lazy(tensor) and tensor.is_inference() for tensor in tensors)
    try:
        with torch.inference_mode() if is_inference else nullcontext(), torch.no_grad():
            _apply(version, model, strict, patcher)
    finally:
        # Autocast keeps its casts of the old weights until its block ends.
        torch.clear_autocast_cache()
        # A copy into a strided tensor ends in a kernel, which another stream would not wait for.
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
