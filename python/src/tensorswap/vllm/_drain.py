"""Brings an engine to where no request has begun and no cache holds anything of the old weights.

vLLM's own pause does not: it also holds back a request that was preempted halfway, which would end on other weights.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.v1.core.sched.interface import PauseState

from .._errors import TensorSwapError
from ._core_tasks import Task

# A KV connector may hold the blocks of a finished request until another engine has read them.
_RESET_SECONDS = 30
_RESET_RETRY_SECONDS = 0.25


def _has_begun(request: Any) -> bool:
    return bool(request.num_computed_tokens or request.num_output_tokens or request.num_preemptions)


@contextmanager
def new_requests_held(scheduler: Any) -> Iterator[None]:
    """They are hidden only while a step is scheduled, so they can still be counted and aborted."""
    schedule = scheduler.schedule

    def schedule_begun(*args: Any, **kwargs: Any) -> Any:
        held = [request for request in scheduler.waiting if not _has_begun(request)]
        scheduler.waiting.remove_requests(held)
        try:
            return schedule(*args, **kwargs)
        finally:
            for request in held:
                scheduler.waiting.add_request(request)

    scheduler.schedule = schedule_begun
    try:
        yield
    finally:
        scheduler.schedule = schedule


def check_can_drain(core: Any, has_loop: bool) -> bool:
    """Returns whether a request is under way, and raises if it would not end by itself."""
    scheduler = core.scheduler
    if "weights" in core.model_executor.sleeping_tags:
        raise TensorSwapError("BAD_ARGUMENT", "the engine's weights are asleep; wake them before an update", True)
    is_running = bool(scheduler.running or scheduler.kv_holding_waiting)
    if not is_running and not any(_has_begun(request) for request in scheduler.waiting):
        return False
    if not has_loop:
        advice = "step the engine until they have ended, or abort them"
    elif scheduler.pause_state == PauseState.PAUSED_ALL or (scheduler.pause_state and not is_running):
        advice = 'resume the engine, or pause it with the mode "abort"'
    elif scheduler.num_waiting_for_streaming_input and not scheduler.running:
        advice = "end the sessions that wait for more input"
    else:
        return True
    raise TensorSwapError("BAD_ARGUMENT", f"unfinished requests would mix two versions; {advice}", True)


def drain(core: Any, has_loop: bool) -> Task[None]:
    """Run it with new requests held. Emptying the caches first means that a failure here has changed no weight."""
    while check_can_drain(core, has_loop):
        yield
    deadline = time.monotonic() + (_RESET_SECONDS if has_loop else 0)
    while not core.reset_prefix_cache(reset_connector=True):
        if time.monotonic() > deadline:
            raise TensorSwapError("TIMEOUT", "the prefix cache could not be reset, so the update was not made", True)
        retry_at = time.monotonic() + _RESET_RETRY_SECONDS
        while time.monotonic() < retry_at:
            yield
    # The cache of preprocessed images and sound stays, because no weight bears on it.
    if core.vllm_config.model_config.is_multimodal_model:
        core.reset_encoder_cache()
