"""The channel as the one rank that owns it has it open."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .._arguments import path_argument
from .._bridge import Bridge
from .._connect import connect, home_path
from .._errors import TensorSwapError
from .._takeover import note_holder, take_over


class OwnChannel:
    """If the peer dies, the call that finds it dead fails, and the next call starts another."""

    def __init__(self, name: str, key_file: str | os.PathLike[str] | None, options: dict[str, Any]) -> None:
        if not isinstance(name, str):
            raise TensorSwapError("BAD_ARGUMENT", f"a channel's name must be a string, not {type(name).__name__}")
        self._name, self._options = name, options
        self._key_file = path_argument("key_file", key_file) if key_file else None
        self._place = ("publisher", home_path(options.get("home")), name, self._key_file)
        self._pid = os.getpid()
        self._is_closed = self._is_lost = False
        self._opening = threading.Lock()
        take_over(self._place, f"a later Publisher of this process has taken over '{name}'")
        self._open()

    def _open(self) -> None:
        bridge = connect(f"{self._name} {self._key_file or ''}", **self._options)
        try:
            opened = bridge.call("channel.open", name=self._name, keyFile=self._key_file)
        except BaseException:
            bridge.close()
            raise
        self._bridge, self._handle, self._is_lost = bridge, opened["handle"], False
        self.ticket: str = opened["ticket"]
        # A daemon lets any number of clients publish one channel.
        if bridge.has_child:
            note_holder(self._place, bridge, self._handle)

    @contextmanager
    def reached(self) -> Iterator[tuple[Bridge, int]]:
        """Gives the bridge, and the channel's handle on it."""
        with self._opening:
            if self._is_lost and not self._is_closed:
                self._bridge.close()
                self._open()
            bridge, handle = self._bridge, self._handle
        try:
            yield bridge, handle
        except TensorSwapError:
            self._is_lost = (ended := self._bridge._ended) is not None and ended.code != "CLOSED"
            raise

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        self._is_closed = True
        with self._bridge, suppress(TensorSwapError):
            self._bridge.call("channel.drain", handle=self._handle)
            self._bridge.call("handle.close", handle=self._handle)
