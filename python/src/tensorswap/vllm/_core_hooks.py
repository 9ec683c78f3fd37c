"""Gives an engine's core the calls that update it. vLLM has no hook there, so some of its methods are wrapped.

Every other call, and every engine that does not use TensorSwap, goes through unchanged.
"""

from collections.abc import Callable, Generator
from functools import wraps
from typing import Any

from .._errors import TensorSwapError
from ._plugin import NAME

PULL_METHOD = "tensorswap_pull"
_PUSH_METHODS = (
    "init_weight_transfer_engine",
    "start_weight_update",
    "update_weights",
    "finish_weight_update",
    "shutdown_weight_transfer_engine",
)
_PULL_CALLS = ("follow", "apply", "unfollow")


def add_core_hooks() -> None:
    from vllm.v1.engine import core

    core.EngineCore.__init__ = _needing_loop(core.EngineCore.__init__, core.EngineCoreProc)
    core.EngineCore.collective_rpc = _taking_updates(core.EngineCore.collective_rpc)
    core.EngineCore.shutdown = _leaving(core.EngineCore.shutdown)
    for each in (core.EngineCoreProc, core.DPEngineCoreProc):
        each.run_busy_loop = _following(each.run_busy_loop)


def _updater_of(core: Any) -> Any:
    if not hasattr(core, "tensorswap_updater"):
        from ._updater import Updater

        core.tensorswap_updater = Updater(core)
    return core.tensorswap_updater


def _taking_updates(collective_rpc: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(collective_rpc)
    def call(core: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None) -> Any:
        if method == PULL_METHOD and args and args[0] in _PULL_CALLS:
            updater = _updater_of(core)
            return updater.tasks.run(_as_answer(getattr(updater, args[0])(*args[1:])))
        if method in _PUSH_METHODS and getattr(core.vllm_config.weight_transfer_config, "backend", None) == NAME:
            updater = _updater_of(core)
            return updater.tasks.run(getattr(updater, method)(*args, **(kwargs or {})))
        return collective_rpc(core, method, timeout, args, kwargs)

    return call


def _as_answer(task: Generator[None, None, Any]) -> Generator[None, None, list[dict[str, Any]]]:
    """vLLM would pass on only the text of an error, and not its code."""
    try:
        return [{"result": (yield from task)}]
    except TensorSwapError as error:
        return [{"error": list(error.args)}]


def _leaving(shutdown: Callable[[Any], None]) -> Callable[[Any], None]:
    """A core may end before its process does, and a trainer would go on waiting for its follower."""

    @wraps(shutdown)
    def leave(core: Any) -> None:
        if hasattr(core, "tensorswap_updater"):
            core.tensorswap_updater.leave()
        shutdown(core)

    return leave


def _pulls(vllm_config: Any) -> bool:
    return isinstance(vllm_config.additional_config, dict) and NAME in vllm_config.additional_config


def _needing_loop(init: Callable[..., None], with_loop: type) -> Callable[..., None]:
    """Only a core's own loop follows the channel in its config. Any other core would keep its weights, and not say."""

    @wraps(init)
    def start(core: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(core, with_loop) and _pulls(vllm_config):
            message = "an engine whose core runs in the caller's process cannot follow the channel in additional_config"
            raise TensorSwapError("BAD_ARGUMENT", f"{message}; use tensorswap.vllm.follow(llm, ticket)")
        init(core, vllm_config, *args, **kwargs)

    return start


def _following(run_busy_loop: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(run_busy_loop)
    def run(core: Any) -> Any:
        if _pulls(core.vllm_config):
            _updater_of(core).follow_from_start(core.vllm_config.additional_config[NAME])
        return run_busy_loop(core)

    return run
