"""One peer for all the ranks on a host: the daemon, or else a child that the first of them starts."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import socket
import stat
import subprocess
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from .._bridge import PROTOCOL, Bridge
from .._command import INSTALL_ADVICE, find_command
from .._connect import _reach_daemon, home_path, socket_path
from .._errors import TensorSwapError, TensorSwapWarning, disk_error

# A child that is ending drops those who have just connected, and they then start another.
TRIES = 3
_PEER_VARIABLES = re.compile(r"(TENSORSWAP|HF|HUGGING\w*|AWS|XDG)_\w+|HOME|\w+_PROXY", re.IGNORECASE)


class HostPeer:
    """How to reach the peer. It is made once and sent to the ranks, so they meet even if their variables differ."""

    def __init__(self, options: Mapping[str, Any], env: Mapping[str, str]) -> None:
        self.options = {name: value for name, value in options.items() if value is not None}
        self._env = dict(env)
        variables = {name: value for name, value in os.environ.items() if _PEER_VARIABLES.fullmatch(name)}
        alike = json.dumps([PROTOCOL, os.getcwd(), self.options, variables | self._env], sort_keys=True, default=str)
        # Engines with the same settings share a child too.
        self._name = hashlib.sha256(alike.encode()).hexdigest()[:16]

    def connect(self) -> Bridge:
        options = dict(self.options)
        daemon = socket_path(options.pop("socket", None), options.get("home"))
        if options.keys() <= {"home"} and (bridge := _reach_daemon(daemon)) is not None:
            return bridge
        for _ in range(TRIES - 1):
            try:
                return self._reach_child(options)
            except TensorSwapError as error:
                if error.code != "UNREACHABLE":
                    raise
        return self._reach_child(options)

    def _reach_child(self, options: dict[str, Any]) -> Bridge:
        folder = f"/tmp/tensorswap-{os.getuid()}"
        path, connection, log = f"{folder}/ranks-{self._name}.sock", socket.socket(socket.AF_UNIX), None
        try:
            with _locked(folder):
                # Tickets pass over the socket, so no other user may have been able to put it there.
                found = os.lstat(folder)
                if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o022:
                    raise PermissionError(0, "another user owns it or can write to it")
                try:
                    connection.connect(path)
                except (FileNotFoundError, ConnectionRefusedError):
                    log = self._start_child(path, connection, options.get("home"))
        except BaseException as error:
            connection.close()
            raise disk_error(f"make a socket in {folder}", error) if isinstance(error, OSError) else error from None

        def explain_end() -> TensorSwapError:
            said = os.pread(log.fileno(), 2000, 0).decode(errors="replace").strip() if log else ""
            problem = "the tensorswap process that this host's ranks share has ended"
            return TensorSwapError("UNREACHABLE", f"{problem}: {said}" if said else problem, True)

        bridge = Bridge(connection, folder, explain_end, log.close if log else lambda: None)
        bridge.greet(options)
        return bridge

    def _start_child(self, path: str, first: socket.socket, home: str | None) -> Any:
        """Gives the child's log. `first` connects beforehand, so the child has a client to end with."""
        words, env = find_command()
        with suppress(FileNotFoundError):
            os.unlink(path)
        with ExitStack() as stack:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(path)
            listener.listen(socket.SOMAXCONN)
            first.connect(path)
            words, descriptors = [*words, "bridge", str(listener.fileno()), "--shared", path], [listener.fileno()]
            try:
                kept, lock = _make_kept_folder(home_path(home))
                stack.callback(os.close, lock)
                words, descriptors = [*words, "--kept", kept], [*descriptors, lock]
            except OSError as error:
                problem = disk_error(f"write to {home_path(home)}", error).message
                warnings.warn(f"{problem}, so ranks may fetch a block more than once", TensorSwapWarning, stacklevel=1)
            log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the connection)
            try:
                # In a session of its own, it outlives the rank that started it for as long as another needs it.
                child = subprocess.Popen(
                    words,
                    pass_fds=descriptors,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=log,
                    env=env | self._env,
                    start_new_session=True,
                )
            except OSError as error:
                log.close()
                raise TensorSwapError("NOT_FOUND", f"cannot run {words[0]}: {error}; {INSTALL_ADVICE}") from None
        threading.Thread(target=child.wait, name="tensorswap reaper", daemon=True).start()
        return log


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    os.makedirs(folder, 0o700, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
        # A process that was forked meanwhile has a copy of the descriptor, which would keep the lock.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def _take(folder: str) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _make_kept_folder(home: str) -> tuple[str, int]:
    """A folder for a child's blocks, and the lock that the child holds on it. Those of killed children are removed."""
    os.makedirs(home, 0o700, exist_ok=True)
    # On a shared file system, a folder's lock may count on its own host only.
    parent = os.path.join(home, "kept", socket.gethostname())
    with _locked(parent):
        for name in os.listdir(parent):
            with suppress(OSError):
                os.close(_take(os.path.join(parent, name)))
                shutil.rmtree(os.path.join(parent, name))
        folder = tempfile.mkdtemp(prefix="", dir=parent)
        return folder, _take(folder)
