"""Tensors whose values are still on their way.

The wait is in the tensor and not in a module's hook, because models read weights of modules that they never call.
"""

import copy
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_PROPERTIES = "shape dtype device layout ndim requires_grad is_meta is_cuda is_cpu is_leaf is_sparse grad grad_fn"
_METHODS = "size dim numel nelement element_size stride is_floating_point is_complex is_contiguous requires_grad_"
# What can be answered without the values.
_BLIND = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
}
_settling = threading.RLock()


class Pending(torch.Tensor):
    """Anything that needs its values waits for them, after which it is an ordinary tensor or parameter."""

    _wait: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _BLIND:
                return func(*args, **kwargs)
            if args and isinstance(args[0], Pending) and (wait := args[0].__dict__.get("_wait")):
                if func is torch.Tensor.detach or (func is torch.Tensor.__getitem__ and args[1] is ...):
                    return pending(args[0].detach(), wait)
                if func is torch.Tensor.to and len(args) == 1 and kwargs.keys() <= {"device", "dtype"}:
                    return _converted(args[0], wait, **kwargs)
            for leaf in tree_leaves((args, kwargs)):
                settle(leaf)
            return func(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(settle(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return settle(self).__reduce_ex__(protocol)


def pending(tensor: torch.Tensor, wait: Callable[[], None]) -> Pending:
    """`tensor` has the right values once `wait` has returned."""
    made = torch.Tensor._make_subclass(Pending, tensor)
    made._wait = wait
    return made


def settle(value: Any) -> Any:
    if isinstance(value, Pending) and (wait := value.__dict__.get("_wait")):
        wait()
        with _settling:
            if type(value) is Pending:
                value.__class__ = torch.nn.Parameter if "_is_param" in value.__dict__ else torch.Tensor  # type: ignore[assignment]
                value.__dict__.pop("_is_param", None)
                del value.__dict__["_wait"]
    return value


def _converted(source: Pending, wait: Callable[[], None], device: Any = None, dtype: Any = None) -> torch.Tensor:
    if dtype in (None, source.dtype) and (device is None or torch.device(device) == source.device):
        return source
    target = torch.empty_like(source.detach(), device=device, dtype=dtype)
    uncopied = [source.detach()]

    def wait_and_copy() -> None:
        wait()
        with _settling:
            if uncopied:
                target.copy_(uncopied[0])
                uncopied.clear()

    return pending(target, wait_and_copy)


def move(model: torch.nn.Module, device: torch.device) -> None:
    """As `model.to(device)`, which would wait for every weight."""
    moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for module in model.modules():
        tables: list[dict[str, Any]] = [module._parameters, module._buffers]
        for table in tables:
            for name, old in table.items():
                if old is not None and id(old) not in moved:
                    new = old.detach().to(device=device)
                    is_parameter = isinstance(old, torch.nn.Parameter)
                    moved[id(old)] = old, torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
                table[name] = None if old is None else moved[id(old)][1]
