"""Finds two points of the user's loop: the end of an optimizer step, and the top of the next iteration."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..._errors import TensorSwapError

# The hook itself refers to nothing, so a hooked model can still be copied and pickled.
_on_forward = WeakKeyDictionary[torch.nn.Module, Callable[[], None]]()

# torch puts this code around every class's `step`, and it calls the hooks.
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


def nested_in(optimizer: object, seen: tuple[object, ...] = ()) -> Iterator[Optimizer]:
    """The optimizer and those that it wraps, outermost first, but for any that never ran `Optimizer.__init__`."""
    if isinstance(optimizer, Optimizer) and "_optimizer_step_post_hooks" in vars(optimizer):
        yield optimizer
    for value in getattr(optimizer, "__dict__", {}).values():
        for inner in value if isinstance(value, list | tuple) else [value]:
            if isinstance(inner, Optimizer) and not any(inner is each for each in (*seen, optimizer)):
                yield from nested_in(inner, (*seen, optimizer))


def hookable(optimizer: object) -> list[Optimizer]:
    """The optimizer itself if its `step` runs hooks, and else the outermost of those that it wraps."""
    found: list[Optimizer] = []
    for each in nested_in(optimizer):
        if not any(each is inner for outer in found for inner in nested_in(outer)):
            found.append(each)
    if not found:
        wanted = "a torch optimizer, one that wraps such an optimizer, or a list of them"
        raise TensorSwapError("BAD_ARGUMENT", f"optimizer must be {wanted}, not {type(optimizer).__name__}")
    return found


def _is_in_outer_step(optimizer: Optimizer) -> bool:
    """A subclass that calls `super().step()` runs the hooks twice. A count of depth would not survive an exception."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is _STEP_WRAPPER)
    return sum(frame.f_locals.get("self") is optimizer for frame in frames) > 1


def _before_forward(module: torch.nn.Module, _: object) -> None:
    # Compiled code does not run it, and so has no break in its graph.
    if torch.compiler.is_compiling():
        return
    # One rank may evaluate on its own, and activation checkpointing runs the model again during the backward pass.
    is_training = module.training and torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1
    if is_training and (call := _on_forward.get(module)):
        call()


def _layers_of(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The model and those inside its wrappers, since the loop may call any of them."""
    yield model
    inner = model._modules.get("module" if isinstance(model, DistributedDataParallel) else "_orig_mod")
    if inner is not None:
        yield from _layers_of(inner)


def is_hooked(model: torch.nn.Module) -> bool:
    return any(module in _on_forward for module in _layers_of(model))


def _scalers_in(holders: Iterable[object]) -> Iterator[GradScaler]:
    for holder in holders:
        if isinstance(holder, GradScaler):
            yield holder
        elif isinstance(holder, Mapping):
            yield from _scalers_in(holder.values())


def _on_skipped_step(scaler: GradScaler, last: Optimizer, call: Callable[[], None]) -> ExitStack:
    """A scaler skips a step by not calling the optimizer, and has no hook of its own."""
    step, earlier = scaler.step, vars(scaler).get("step")
    taken: list[None] = []

    def watched(optimizer: Optimizer, *args: Any, **options: Any) -> Any:
        taken.clear()
        outcome = step(optimizer, *args, **options)
        if not taken and any(each is last for each in nested_in(optimizer)):
            call()
        return outcome

    undo = ExitStack()
    undo.enter_context(last.register_step_pre_hook(lambda *_: taken.append(None)))
    undo.callback(lambda: vars(scaler).update(step=earlier) if earlier else vars(scaler).pop("step"))
    vars(scaler)["step"] = watched
    return undo


def install(
    model: torch.nn.Module,
    optimizers: Sequence[Optimizer],
    state: Sequence[object],
    *,
    at_top: Callable[[], None],
    before_step: Callable[[], None],
    after_step: Callable[[], None],
) -> ExitStack:
    """Steps are those of the last optimizer. `at_top` is also called before one, in case no forward pass was seen.

    A step that a scaler in `state` skips counts too, so that all sites reach a round at the same batch.
    """

    def skipped() -> None:
        at_top()
        after_step()

    def as_hook(*calls: Callable[[], None]) -> Any:
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def hook(optimizer: Optimizer, *_: object) -> None:
            if not _is_in_outer_step(optimizer):
                for call in calls:
                    call()

        return hook

    hooks = ExitStack()
    for module in _layers_of(model):
        if isinstance(module, torch.jit.ScriptModule):
            continue
        _on_forward[module] = torch.compiler.disable(at_top)
        hooks.callback(_on_forward.pop, module)
        # It comes before FSDP2's hook, which gathers the parameters.
        hooks.enter_context(module.register_forward_pre_hook(_before_forward, prepend=True))
    for optimizer in optimizers[:-1]:
        hooks.enter_context(optimizer.register_step_pre_hook(as_hook(before_step)))
    hooks.enter_context(optimizers[-1].register_step_pre_hook(as_hook(at_top, before_step)))
    hooks.enter_context(optimizers[-1].register_step_post_hook(as_hook(after_step)))
    for scaler in _scalers_in(state):
        hooks.enter_context(_on_skipped_step(scaler, optimizers[-1], torch.compiler.disable(skipped)))
    return hooks
