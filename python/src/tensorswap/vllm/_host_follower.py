"""The one follower that fetches versions for all of an engine's ranks on a host."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from .._errors import TensorSwapError
from ..torch._follower import Follower, Update, follow

_LOOK_SECONDS = 0.25


@dataclass(frozen=True)
class Fetched:
    """A verified version, as any process on the follower's host can read it. It stays until the next `fetch`."""

    number: int
    root: str
    path: str = field(compare=False)
    listed: list[dict[str, Any]] | TensorSwapError = field(compare=False)


def host_id() -> str:
    """Equal for processes that see the same files. Containers can share a host's name and not its folders."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/mnt')}"
    return socket.gethostname()


class HostFollower:
    """Its calls block, so they are made in a background thread, one at a time."""

    def __init__(self, ticket: str, options: dict[str, Any]) -> None:
        self._ticket = ticket
        self._options = options
        self._follower: Follower | None = None
        self._pinned: int | None = None
        self._update: Update | None = None
        self._applied: int | None = None

    def open(self, pinned: int | None = None) -> Follower:
        if self._follower is None or pinned != self._pinned:
            self.close()
            self._follower, self._pinned = follow(self._ticket, number=pinned, **self._options), pinned
        return self._follower

    def fetch(self, number: int | None) -> Fetched | None:
        """Waits for version `number`. With None, it gives the newest that is whole now."""
        try:
            if number is None:
                self._take(self.open().poll())
            elif self._update is None or self._update.version != number:
                newest = self._wait(self.open(), number)
                if newest.version > number:
                    self._wait(self.open(pinned=number), number)
        except TensorSwapError as error:
            # A follower that has failed, as on a full disk, is over. The next call starts another.
            if error.code != "TIMEOUT":
                self.close()
            raise
        update = self._update
        return None if update is None else Fetched(update.version, update.root, str(update.path), update._listed)

    def mark_applied(self, number: int) -> None:
        self._applied = number
        self._take(self._update)

    def close(self) -> None:
        follower, self._follower, self._update = self._follower, None, None
        if follower is not None:
            follower.close()

    def _take(self, update: Update | None) -> None:
        if update is not None:
            self._update = update
            # A follower that was started again does not know what the engine has.
            if update.version == self._applied:
                update.mark_applied()

    def _wait(self, follower: Follower, number: int) -> Update:
        """A large version may take any time, so only a lack of progress ends the wait."""
        last, since = None, time.monotonic()
        while True:
            try:
                update = follower.next(at_least=number, timeout=_LOOK_SECONDS)
            except TensorSwapError as error:
                if error.code != "TIMEOUT":
                    raise
            else:
                self._take(update)
                return update
            progress = follower._bridge.call("channel.progress", handle=follower._handle)
            if progress != last:
                last, since = progress, time.monotonic()
            elif time.monotonic() - since > (seconds := progress["timeoutMs"] / 1000):
                message = f"nothing of version {number} has come for {seconds:g} s"
                raise TensorSwapError("TIMEOUT", f"{message}; check that it is published and its publisher runs", True)
