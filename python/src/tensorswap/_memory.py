"""Memory that this process shares with the bridge."""

import ctypes
import mmap
import os
import weakref
from contextlib import suppress

from ._bridge import Bridge
from ._errors import TensorSwapError

MFD_CLOEXEC = 1


class SharedMemory:
    """`buffer` is the memory, and `handle` names it in calls. It has no name that could outlive the two processes."""

    def __init__(self, bridge: Bridge, size: int) -> None:
        self.size = max(size, 1)
        name = f"tensorswap-{os.urandom(16).hex()}"
        try:
            self.fd, self.handle = _as_memfd(bridge, name, self.size) or _as_file(bridge, name, self.size)
            self._release = weakref.finalize(self, _release, bridge, self.fd, self.handle)
            self.buffer = mmap.mmap(self.fd, self.size)
        except OSError as error:
            raise TensorSwapError("IO_ERROR", f"cannot share {size:,} bytes with tensorswap: {error}") from error

    def close(self) -> None:
        """Views of `buffer` stay valid, and the memory is freed with the last of them."""
        self._release()
        self.__dict__.pop("buffer", None)


def _release(bridge: Bridge, fd: int, handle: int) -> None:
    os.close(fd)
    bridge.release(handle)


def _attach(bridge: Bridge, descriptor: int, size: int, **where: object) -> tuple[int, int]:
    try:
        os.ftruncate(descriptor, size)
        return descriptor, bridge.call("memory.attach", **where)["handle"]
    except BaseException:
        os.close(descriptor)
        raise


def _memfd_create(name: str) -> int:
    """Through libc, because Pythons that were built against an old one, such as conda's, lack `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    fd: int = create(name.encode(), MFD_CLOEXEC) if create else -1
    if fd < 0:
        raise OSError("no memfd can be made")
    return fd


def _as_memfd(bridge: Bridge, name: str, size: int) -> tuple[int, int] | None:
    if bridge.shares_memfd:
        try:
            fd = _memfd_create(name)
            return _attach(bridge, fd, size, name=name, pid=os.getpid(), fd=fd)
        except (OSError, TensorSwapError) as error:
            if isinstance(error, TensorSwapError) and error.code != "NOT_FOUND":
                raise
            bridge.shares_memfd = False
    return None


def _as_file(bridge: Bridge, name: str, size: int) -> tuple[int, int]:
    """For macOS, and for a daemon that cannot see this process. The file is unlinked once both sides have it open."""
    path = os.path.join(bridge.shared_folder, name)
    try:
        return _attach(bridge, os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), size, name=name)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(path)
