"""One connection to the process that runs the peer. docs/formats/bridge.md describes what passes over it."""

import atexit
import itertools
import json
import os
import re
import socket
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from ._errors import TensorSwapError, TensorSwapWarning
from ._progress import Bar, current_bar

PROTOCOL = 5
# The bridge says that it is alive every 5 s.
SILENCE_SECONDS = 60
# A signal that lands on another thread does not wake the main one, so no wait is longer than this.
WAKE_SECONDS = 0.1

T = TypeVar("T")

_open: set["Bridge"] = set()


class Bridge:
    """Calls may come from any thread. Futures are completed by a reader thread, so their callbacks must not wait."""

    def __init__(
        self,
        connection: socket.socket,
        shared_folder: str,
        explain_end: Callable[[], TensorSwapError],
        reap: Callable[[], None] | None = None,
    ) -> None:
        self.has_child = reap is not None
        self.shared_folder = shared_folder
        self.shares_memfd = sys.platform == "linux"
        self._socket = connection
        self._explain_end = explain_end
        self._reap = reap or (lambda: None)
        self._pid = os.getpid()
        self._ids = itertools.count(1)
        # Reentrant, because a finalizer may close something in the middle of a call.
        self._sending = threading.RLock()
        self._pending: dict[int | None, Future[Any]] = {}
        self._bars: dict[int, Bar] = {}
        self._warnings: deque[str] = deque()
        self._ended: TensorSwapError | None = None
        self._why_retired: str | None = None
        connection.settimeout(SILENCE_SECONDS)
        _open.add(self)

    def greet(self, options: dict[str, Any]) -> None:
        ready = self._pending[None] = Future[Any]()
        try:
            threading.Thread(target=self._read, name="tensorswap reader", daemon=True).start()
            self._send(_line({"command": "bridge", "protocol": PROTOCOL, "options": options}))
            self.wait(ready)
        except BaseException:
            self.close()
            raise

    def submit(self, call: str, /, **args: Any) -> Future[Any]:
        """Starts a call, leaving out arguments that are None. Cancelling the future cancels the call."""
        self.check_process()
        number = next(self._ids)
        line = _line({"id": number, "call": call, "args": {k: v for k, v in args.items() if v is not None}})
        future = self._pending[number] = Future[Any]()
        future.add_done_callback(lambda done: self._send(_line({"cancel": number})) if done.cancelled() else None)
        if (bar := current_bar()) is not None:
            self._bars[number] = bar
            future.add_done_callback(lambda _: self._bars.pop(number))
        self._send(line)
        if self._ended is not None:
            self._fail_pending()
        return future

    def wait(self, future: Future[T]) -> T:
        """The future's result. Ctrl-C cancels it. The peer's warnings are raised here, in the caller's thread."""
        self.check_process()
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        try:
            while not done.wait(WAKE_SECONDS):
                self.warn()
            self.warn()
        except BaseException:
            future.cancel()
            raise
        if self._why_retired is not None:
            raise TensorSwapError("CLOSED", self._why_retired)
        return future.result()

    def peer_pid(self) -> int | None:
        """The other end's process id in this process's namespace, if it has one there."""
        if sys.platform == "linux":
            with suppress(OSError):
                credentials = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                return int.from_bytes(credentials[:4], sys.byteorder) or None
        return None

    def call(self, call: str, /, **args: Any) -> Any:
        return self.wait(self.submit(call, **args))

    def release(self, handle: int) -> None:
        """Closes something that a call opened, without waiting."""
        if self._pid == os.getpid():
            self.submit("handle.close", handle=handle)

    def warn(self) -> None:
        with suppress(IndexError):
            while True:
                warnings.warn(self._warnings.popleft(), TensorSwapWarning, stacklevel=2)

    def check_process(self) -> None:
        if self._pid != os.getpid():
            raise TensorSwapError("CLOSED", "this was opened before a fork; open it again in this process")

    def close(self) -> None:
        """Ends the connection, and with it all that it had open."""
        if self._pid == os.getpid():
            self.abandon()
            self._reap()

    def abandon(self) -> None:
        """As `close`, but it leaves the wait for a child to the reader, since a finalizer may run in any thread."""
        if self._pid == os.getpid():
            self._end(TensorSwapError("CLOSED", "this has been closed"))

    def retire(self, handle: int, why: str) -> None:
        """Closes a handle and the connection behind their owner's back. Its calls raise `CLOSED` with that reason."""
        self._why_retired = why
        # A daemon does not say when it has cleared up after a connection, but it does answer this call.
        with self, suppress(TensorSwapError):
            self.call("handle.close", handle=handle)

    def __enter__(self) -> "Bridge":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, line: bytes) -> None:
        if self._pid != os.getpid():
            return
        # The reader finds a broken connection too, and knows why it broke.
        with self._sending, suppress(ConnectionError):
            try:
                if self._ended is None:
                    self._socket.sendall(line)
            except TimeoutError:
                self._end(_silent())

    def _read(self) -> None:
        rest = bytearray()
        try:
            with suppress(ConnectionError):
                while data := self._socket.recv(1 << 20):
                    rest += data
                    if b"\n" in data:
                        *lines, rest = rest.split(b"\n")
                        for line in lines:
                            self._take(json.loads(line))
            self._end(self._ended or self._explain_end())
        except TimeoutError:
            self._end(_silent())
        except Exception as error:
            self._end(TensorSwapError("PROTOCOL_ERROR", f"cannot read what tensorswap sent: {error!r}"))
        finally:
            with self._sending:
                self._socket.close()
            self._reap()
            _open.discard(self)

    def _take(self, message: dict[str, Any]) -> None:
        kind = message["type"]
        if kind == "warning":
            self._warnings.append(message["message"])
        if kind == "progress" and (bar := self._bars.get(message["id"])) is not None:
            bar.set(message["progress"].get("doneBytes", 0), message["progress"].get("totalBytes"))
        if kind not in ("ready", "result", "error") or (future := self._pending.pop(message.get("id"), None)) is None:
            return
        result = message.get("result")
        try:
            if kind == "error":
                retryable = message.get("retryable", False)
                future.set_exception(TensorSwapError(message["code"], message["message"], retryable))
            else:
                future.set_result(result)
        except InvalidStateError:
            if isinstance(result, dict) and "handle" in result:
                self.release(result["handle"])

    def _end(self, reason: TensorSwapError) -> None:
        self._ended = self._ended or reason
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._fail_pending()

    def _fail_pending(self) -> None:
        assert self._ended is not None
        with suppress(KeyError):
            while True:
                with suppress(InvalidStateError):
                    self._pending.popitem()[1].set_exception(TensorSwapError(*self._ended.args))


def _silent() -> TensorSwapError:
    return TensorSwapError("TIMEOUT", f"tensorswap has said nothing for {SILENCE_SECONDS} s", True)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    if hasattr(value, "__index__"):
        return value.__index__()
    raise TypeError(f"it takes no {type(value).__name__}")


def _json(value: Any) -> str:
    return json.dumps(value, default=_plain, allow_nan=False)


def _line(message: dict[str, Any]) -> bytes:
    try:
        return _json(message).encode() + b"\n"
    except (TypeError, ValueError) as error:
        name, problem = "an argument", str(error)
    for key, value in (message.get("args") or message.get("options") or {}).items():
        try:
            _json(value)
        except (TypeError, ValueError) as error:
            name, problem = re.sub("[A-Z]", r"_\g<0>", key).lower(), str(error)
            break
    raise TensorSwapError("BAD_ARGUMENT", f"{name} cannot be passed to tensorswap: {problem}")


def _forget_after_fork() -> None:
    """A copy of the socket would keep the connection open after the parent's death."""
    for bridge in _open:
        bridge._socket.close()
    _open.clear()


@atexit.register
def _close_all() -> None:
    for bridge in list(_open):
        bridge.close()


os.register_at_fork(after_in_child=_forget_after_fork)
