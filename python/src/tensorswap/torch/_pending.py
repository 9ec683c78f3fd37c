"""Tensors whose values are still on their way.

A pending tensor has a shape, a dtype and a device, but no memory, so nothing can read a wrong value from it. Python
calls wait in `__torch_function__`, operators that C++ calls wait in `__torch_dispatch__`, and code that asks for the
raw pointer gets torch's error. The wait is in the tensor and not in a module's hook, because models read weights of
modules that they never call.
"""

import copy
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_PROPERTIES = "shape dtype device layout ndim requires_grad is_meta is_cuda is_cpu is_leaf is_sparse grad grad_fn"
_METHODS = "size dim numel nelement element_size stride is_floating_point is_complex is_contiguous requires_grad_"
# What can be answered without the values.
_WITHOUT_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
}

# This lock is never held during a wait for the network. A fork takes it, so the child finds no tensor half filled.
_filling = threading.RLock()
os.register_at_fork(before=_filling.acquire, after_in_parent=_filling.release, after_in_child=_filling.release)


@dataclass
class Build:
    """One model's construction. While it lasts, aliases and conversions of its pending tensors are pending too."""

    is_over: bool = False


class Values:
    """The values that a tensor will have. `rank` is their place in the order of arrival."""

    def __init__(self, build: Build, rank: int, wait: Callable[[], None], make: Callable[[], torch.Tensor]) -> None:
        self.build = build
        self.rank = rank
        self._wait = wait
        self._made: torch.Tensor | Callable[[], torch.Tensor] = make

    def get(self) -> torch.Tensor:
        self._wait()
        with _filling, torch.inference_mode(False):
            if not isinstance(self._made, torch.Tensor):
                # Dropping the function frees the tensor that this one was converted from.
                self._made = self._made()
            return self._made

    def converted(self, device: torch.device, dtype: torch.dtype) -> "Values":
        return Values(self.build, self.rank, self._wait, lambda: self.get().to(device=device, dtype=dtype))


class Pending(torch.Tensor):
    """Anything that needs its values waits for them, after which it is an ordinary tensor or parameter."""

    # None once the tensor has its memory.
    _awaited: Values | None

    @staticmethod
    def __new__(cls, values: Values, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> "Pending":
        with torch.inference_mode(False):
            made: Pending = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        torch._C._set_throw_on_mutable_data_ptr(made)
        made._awaited = values
        return made

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _WITHOUT_VALUES:
                return func(*args, **kwargs)
            if args and (values := values_of(args[0])) and not values.build.is_over:
                if func is torch.Tensor.detach:
                    return Pending(values, args[0].shape, args[0].dtype, args[0].device)
                if func is torch.Tensor.to and len(args) == 1 and kwargs.keys() <= {"device", "dtype"}:
                    return _converted(args[0], values, **kwargs)
            for leaf in tree_leaves((args, kwargs)):
                settle(leaf)
        # The subclasses of other arguments, such as DTensor's, must still get their turn.
        if any(not issubclass(each, Pending) for each in types) and not _has_pending((args, kwargs)):
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            fill(leaf)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Any:
        settle(self)
        return memo.setdefault(id(self), copy.deepcopy(ordinary(self)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        settle(self)
        return ordinary(self).__reduce_ex__(protocol)


def values_of(value: object) -> Values | None:
    """None for anything but a tensor that has no memory yet."""
    return value.__dict__.get("_awaited") if isinstance(value, Pending) else None


def _has_pending(tree: object) -> bool:
    return any(isinstance(leaf, Pending) for leaf in tree_leaves(tree))


def _converted(source: Pending, values: Values, device: Any = None, dtype: Any = None) -> torch.Tensor:
    # An empty tensor turns "cuda" into the current device.
    device, dtype = source.device if device is None else torch.empty(0, device=device).device, dtype or source.dtype
    if (device, dtype) == (source.device, source.dtype):
        return source
    return Pending(values.converted(device, dtype), source.shape, dtype, device)


def fill(value: object) -> None:
    """Waits for a pending tensor's values, and gives it their memory. Any thread may call it at any time."""
    if (values := values_of(value)) is None:
        return
    assert isinstance(value, torch.Tensor)
    memory = values.get()
    with _filling, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        if values_of(value) is not None:
            value.data = memory
            value.__dict__["_awaited"] = None


def ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """Waits for a pending tensor's values, and returns a tensor or parameter of torch's own class over them."""
    fill(tensor)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        made = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        made.data = tensor
        if isinstance(tensor, torch.nn.Parameter):
            made = torch.nn.Parameter(made, tensor.requires_grad)
        else:
            made.requires_grad_(tensor.requires_grad)
        made.grad = tensor.grad
    copy_attributes(tensor, made)
    return made


def copy_attributes(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copies the attributes that libraries have set, such as transformers' mark of an initialised weight."""
    vars(target).update({key: item for key, item in vars(source).items() if key not in ("_awaited", "_is_param")})


def settle(value: object) -> None:
    """Fills a pending tensor, and changes its class in place, so that later operations cost nothing more.

    While C++ holds the tensor, as a DDP reducer does, the two must remain one tensor. It then keeps its class.
    """
    fill(value)
    with _filling, torch._C.DisableTorchFunction():
        if not isinstance(value, Pending) or weakref.getweakrefs(value) or value._use_count() > 1:  # type: ignore[attr-defined]
            return
        if value._backward_hooks is None and value._post_accumulate_grad_hooks is None:
            torch.utils.swap_tensors(value, ordinary(value))


def _check_before_set_data(target: torch.Tensor, source: torch.Tensor) -> bool:
    fill(source)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch._has_compatible_shallow_copy_type(target, source)


# `other.data = pending` would copy the empty pointer, and asks neither of the class's two handlers. It does call this
# operator first, and only tensors with a `__torch_dispatch__` have this dispatch key.
_overrides = torch.library.Library("aten", "IMPL")
_overrides.impl("_has_compatible_shallow_copy_type", _check_before_set_data, "PythonTLSSnapshot")
