"""An engine that pulls a channel's versions. docs/guides/feed-rollout-servers.md describes it."""

import inspect
import os
import time
from contextlib import suppress
from typing import Any

from .._arguments import path_argument
from .._errors import TensorSwapError
from ..torch._follower_watch import timeout_ms
from ._core_hooks import PULL_METHOD

_LOOK_SECONDS = 0.02


class Updates:
    """The versions that come for an engine, from `follow`. The end of a `with` block closes it."""

    def __init__(self, llm: Any, info: dict[str, Any]) -> None:
        self._llm = llm
        self._handle: int = self._call("follow", info)

    def apply(self, wait: bool = False, *, timeout: float | None = None) -> int | None:
        """Switches the engine to the newest version that has arrived, and returns its number. Call it between batches.

        If no new one has arrived it returns None, or with `wait` waits for one, and raises `TIMEOUT` if none has
        come after `timeout` seconds. After an error the engine has the weights that it had. A version that does not
        fit raises once, and is then passed over.

        Example:
            with tensorswap.vllm.follow(llm, ticket) as updates:
                print(f"now at version {updates.apply(wait=True, timeout=600)}")
        """
        limit_ms, started = timeout_ms(timeout), time.monotonic()
        # Waiting here, and not in the engine, means that Ctrl-C leaves no switch to happen later.
        while (number := self._call("apply", self._handle)) is None and wait:
            if limit_ms is not None and (time.monotonic() - started) * 1000 >= limit_ms:
                message = f"no new version has arrived in {limit_ms / 1000:g} s"
                raise TensorSwapError("TIMEOUT", f"{message}; check that one is published and its publisher runs", True)
            time.sleep(_LOOK_SECONDS)
        return None if number is None else int(number)

    def close(self) -> None:
        """Stops following, and frees the host's copies of the weights. The engine keeps its version.

        Example:
            updates = tensorswap.vllm.follow(llm, ticket)
            updates.close()
        """
        from vllm.v1.engine.exceptions import EngineDeadError

        with suppress(EngineDeadError):
            self._call("unfollow", self._handle)

    def __enter__(self) -> "Updates":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, *args: Any) -> Any:
        [answer] = self._llm.collective_rpc(PULL_METHOD, args=args)
        if "error" in answer:
            raise TensorSwapError(*answer["error"])
        return answer["result"]


def follow(llm: Any, ticket: str, **options: Any) -> Updates:
    """Has a vLLM `LLM` fetch and prepare a channel's versions in the background, while it generates.

    `options` are `dir`, `keep`, `overwrite` and the peer options, as for `tensorswap.torch.follow`.

    Example:
        with tensorswap.vllm.follow(llm, ticket) as updates:
            updates.apply(wait=True)
            llm.generate("Gravity is")
    """
    from vllm.v1.engine.core import EngineCore

    if not hasattr(llm, "collective_rpc") or inspect.iscoroutinefunction(llm.collective_rpc):
        advice = 'give an asynchronous engine additional_config={"tensorswap": {"channel": ticket}}'
        raise TensorSwapError("BAD_ARGUMENT", f"follow takes a vllm.LLM, not {type(llm).__name__}; {advice}")
    if not hasattr(EngineCore.collective_rpc, "__wrapped__"):
        advice = "install the package with pip, and if VLLM_PLUGINS is set, add tensorswap to it"
        raise TensorSwapError("NOT_FOUND", f"vLLM has not loaded TensorSwap's plugin; {advice}")
    # The engine's core may have another working folder.
    paths = [name for name, each in options.items() if isinstance(each, os.PathLike) or (name == "dir" and each)]
    plain = options | {name: path_argument(name, options[name]) for name in paths}
    if isinstance(ticket, str) and ticket.startswith("@"):
        ticket = "@" + path_argument("a ticket's file", ticket[1:])
    return Updates(llm, plain | {"channel": ticket})
