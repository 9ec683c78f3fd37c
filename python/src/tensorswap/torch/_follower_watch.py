"""A publisher's view of its followers. docs/guides/channels.md describes it."""

import numbers
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal

from .._bridge import Bridge
from .._errors import TensorSwapError

DEFAULT_WAIT_SECONDS = 600
# The longest that a timer of Node can run, which is 24 days.
_MAX_TIMEOUT_MS = 2**31 - 1


@dataclass(frozen=True)
class FollowerStatus:
    """A follower that is connected to a publisher, directly or through other followers."""

    id: str
    """Its peer's id, a slash, and a mark that is new each time that the follower starts."""
    address: str | None
    """Its peer's `host:port`, or None if it works through the same daemon as the publisher."""
    holds: tuple[int, ...]
    """The versions that it has whole and verified, oldest first."""
    applied: int | None
    """The version that it has applied last, or None before the first."""


def timeout_ms(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not float(timeout) >= 0:
        raise TensorSwapError("BAD_ARGUMENT", f"timeout must be None or at least 0 seconds, not {timeout!r}")
    milliseconds = float(timeout) * 1000
    return None if milliseconds > _MAX_TIMEOUT_MS else milliseconds


class FollowerWatch:
    """Its calls may come from any thread, and hold up no other call of the publisher."""

    def __init__(self, bridge: Bridge, handle: int) -> None:
        self._bridge = bridge
        self._handle = handle

    def statuses(self) -> list[FollowerStatus]:
        listed = self._bridge.call("channel.followers", handle=self._handle)["followers"]
        return [FollowerStatus(it["id"], it.get("address"), tuple(it["holds"]), it.get("applied")) for it in listed]

    def start_wait(
        self, until: Literal["applied", "held"], version: int, followers: int | None, timeout: float | None
    ) -> Future[Any]:
        args = {"until": until, "version": version, "followers": followers, "timeoutMs": timeout_ms(timeout)}
        return self._bridge.submit("channel.waitForFollowers", handle=self._handle, **args)
