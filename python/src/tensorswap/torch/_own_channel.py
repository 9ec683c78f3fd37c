"""The channel as the one rank that owns it has it open."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .._bridge import Bridge
from .._connect import connect
from .._errors import TensorSwapError


class OwnChannel:
    """If the peer dies, the call that finds it dead fails, and the next call starts another."""

    def __init__(self, name: str, key_file: str | os.PathLike[str] | None, options: dict[str, Any]) -> None:
        self._name, self._key_file, self._options = name, key_file and os.path.abspath(key_file), options
        self._pid = os.getpid()
        self._is_closed = self._is_lost = False
        self._opening = threading.Lock()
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
            self._is_lost = self._bridge._ended is not None
            raise

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        self._is_closed = True
        with self._bridge, suppress(TensorSwapError):
            self._bridge.call("channel.drain", handle=self._handle)
            self._bridge.call("handle.close", handle=self._handle)
