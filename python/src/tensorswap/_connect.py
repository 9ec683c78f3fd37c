"""Finds the daemon, or starts a `tensorswap` child."""

import hashlib
import os
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from typing import Any

from ._arguments import path_argument
from ._bridge import Bridge
from ._command import INSTALL_ADVICE, find_command, variable
from ._errors import TensorSwapError

STOP_SECONDS = 5
_PATH_OPTIONS = ("home", "secret_file", "etcd_ca", "etcd_cert", "etcd_key")


def connect(publishes: str | None = None, /, **options: Any) -> Bridge:
    """A new connection, for the caller to close. `options` are the peer options, which only the command knows.

    A child that `publishes` the same channel as an earlier one takes that one's id and port.
    """
    options = {name: value for name, value in options.items() if value is not None}
    options |= {name: path_argument(name, options[name]) for name in _PATH_OPTIONS if options.get(name)}
    path = socket_path(options.pop("socket", None), options.get("home"))
    daemon = _reach_daemon(path) if options.keys() <= {"home"} else None
    return daemon or _start_child(options | ({"publishes": publishes} if publishes else {}))


def home_path(given: str | None) -> str:
    if given:
        return path_argument("home", given)
    state = os.environ.get("XDG_STATE_HOME", "")
    state = state if os.path.isabs(state) else os.path.expanduser("~/.local/state")
    return os.path.abspath(variable("TENSORSWAP_HOME") or os.path.join(state, "tensorswap"))


def socket_path(given: str | None, home: str | None) -> str:
    if given := given or variable("TENSORSWAP_SOCKET"):
        return path_argument("socket", given)
    return f"/tmp/tensorswap-{os.getuid()}/{hashlib.sha256(os.fsencode(home_path(home))).hexdigest()[:16]}.sock"


def _reach_daemon(path: str) -> Bridge | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        # Tickets pass over the socket, so it must not be one that another user has put there.
        if os.lstat(path).st_uid != os.getuid():
            raise PermissionError("it belongs to another user; run as that user, or name a socket")
        connection.connect(path)
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return None
        code = "PERMISSION_DENIED" if isinstance(error, PermissionError) else "BAD_PATH"
        raise TensorSwapError(code, f"cannot reach the daemon at {path}: {error}") from None
    ended = TensorSwapError("UNREACHABLE", f"the daemon at {path} has ended", True)
    bridge = Bridge(connection, os.path.dirname(path), lambda: ended)
    bridge.greet({})
    return bridge


def _start_child(options: dict[str, Any]) -> Bridge:
    words, env = find_command()
    command = " ".join(words)
    ours, theirs = socket.socketpair()
    log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
    folder = tempfile.gettempdir()
    try:
        with theirs:
            # In a session of its own, the terminal's Ctrl-C does not reach it. It ends when the socket does.
            child = subprocess.Popen(
                [*words, "bridge", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                env={**env, "TMPDIR": folder},
                start_new_session=True,
            )
    except OSError as error:
        ours.close()
        log.close()
        raise TensorSwapError("NOT_FOUND", f"cannot run {command}: {error}; {INSTALL_ADVICE}") from None
    has_started = False

    def wait() -> int:
        try:
            return child.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            return child.wait()

    def explain_end() -> TensorSwapError:
        status, said = wait(), ""
        with suppress(ValueError):
            log.seek(0)
            said = log.read()[-2000:].decode(errors="replace").strip()
        how = f"status {status}" + (f": {said}" if said else "")
        if has_started:
            return TensorSwapError("UNREACHABLE", f"{command} has ended ({how})", True)
        return TensorSwapError("UNSUPPORTED_FORMAT", f"{command} did not start ({how}); {INSTALL_ADVICE}")

    def reap() -> None:
        wait()
        log.close()

    bridge = Bridge(ours, folder, explain_end, reap)
    bridge.greet(options)
    has_started = True
    return bridge
