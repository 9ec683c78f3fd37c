"""Puts the pending weights of a model that has been built where the caller wants them."""

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress

import torch

from .._errors import TensorSwapError
from ._pending import copy_attributes, fill, ordinary, values_of


def _in_arrival_order(model: torch.nn.Module) -> list[torch.Tensor]:
    """Orders tensors by their arrival, with those that need no wait first."""
    tensors = [*model.parameters(), *model.buffers()]
    return sorted(tensors, key=lambda tensor: values.rank if (values := values_of(tensor)) else -1)


def _replace(model: torch.nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Tied tensors stay tied, and each old tensor is let go as soon as it has been replaced."""
    places: dict[int, list[tuple[torch.nn.Module, str]]] = {}
    for module in model.modules():
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            places.setdefault(id(tensor), []).append((module, name))
    waiting = _in_arrival_order(model)[::-1]
    while waiting:
        old = waiting.pop()
        new = change(old)
        if isinstance(old, torch.nn.Parameter):
            new = torch.nn.Parameter(new, old.requires_grad)
        copy_attributes(old, new)
        for module, name in places.pop(id(old), []):
            setattr(module, name, new)


def move_as_they_arrive(model: torch.nn.Module, device: torch.device) -> None:
    """Waits for every weight, and copies each to the device while the next ones are on their way."""
    _replace(model, lambda tensor: ordinary(tensor).detach().to(device))


def move_without_waiting(model: torch.nn.Module, device: torch.device) -> None:
    """As `model.to(device)`, which would wait for every weight. The model's build must not be over."""
    _replace(model, lambda tensor: tensor.detach().to(device=device))


def fill_in_background(model: torch.nn.Module, cancel_fetch: Callable[[], None]) -> None:
    """Converts and moves each weight as it arrives, so that the first use of it finds that done."""
    waiting = _in_arrival_order(model)[::-1]

    def run() -> None:
        # Whoever uses a weight that could not be filled tries again, and gets the error.
        with suppress(TensorSwapError, RuntimeError, IndexError):
            while True:
                fill(waiting.pop())
        waiting.clear()
        atexit.unregister(stop)

    def stop() -> None:
        # A daemon thread that is inside torch when the interpreter ends aborts the process.
        waiting.clear()
        cancel_fetch()
        thread.join()

    thread = threading.Thread(target=run, name="tensorswap fill", daemon=True)
    atexit.register(stop)
    thread.start()
