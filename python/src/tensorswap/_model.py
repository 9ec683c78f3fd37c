"""An open model's bytes. Nothing here needs torch."""

from collections import deque
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from ._bridge import Bridge
from ._connect import connect
from ._copying import HOST, Bytes, Copier, Destination, ItemInfo
from ._errors import TensorSwapError
from ._flow import read_flow
from ._held_files import Unusable, read_located
from ._memory import SharedMemory
from ._tickets import ModelName, local_path, model_argument

# The shared memory that a flow passes through, which is also how far it is fetched ahead of its reader.
WINDOW_BYTES = 64 << 20
OPEN_OPTIONS = ("subfolder", "variant", "include", "exclude", "early", "refresh")


@dataclass(frozen=True)
class TensorInfo:
    """What a model's manifest says of a tensor."""

    dtype: str
    """The element type as safetensors names it, such as `BF16`."""
    shape: tuple[int, ...]
    """The shape as safetensors has it."""
    nbytes: int
    """The size of its data."""
    file: str
    """The path of the file that holds it."""
    layer: int | None
    """The number of its layer, from 0. None for embeddings, heads and unknown names."""
    cid: str | None
    """The CID of its data. None if the model's blocks were not cut at tensor boundaries, or it was opened early."""


def take_open_options(options: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns the options that choose files and say how to read them, which leaves the peer options."""
    taken = {name: options.pop(name, None) for name in OPEN_OPTIONS}
    return taken | {name: [taken[name]] for name in ("include", "exclude") if isinstance(taken[name], str)}


def connect_for(model: ModelName, options: dict[str, Any]) -> Bridge:
    """A daemon may not see this process's files, so a local model is read by a child. Any peer option starts one."""
    return connect(**(options if local_path(model) is None else {"mdns": False, **options}))


class Model:
    def __init__(self, bridge: Bridge, model: ModelName, **options: Any) -> None:
        opened = self._open(bridge, model, options)
        self.bridge = bridge
        self._root: str | None = opened.get("root")
        # Whether bytes are handed over before their file's hash has matched. A model that is already held has a root.
        self.is_early = self._root is None
        self._is_finished = False
        # `org/name`, if the model was named by `hf://`.
        self.repo: str | None = opened.get("repo")
        self._handle: int = opened["handle"]
        self._idle_windows: deque[SharedMemory] = deque()

    def _open(self, bridge: Bridge, model: ModelName, options: dict[str, Any]) -> Any:
        return bridge.call("weights.open", model=model_argument(model), **options)

    @property
    def root(self) -> str:
        """Raises `NO_ROOT` until all of an early model is held."""
        if self._root is None and self._is_finished:
            raise TensorSwapError("NO_ROOT", "the model was opened early, and closed before all of it was held")
        if self._root is None:
            self._root = self.bridge.call("weights.root", handle=self._handle)
        return self._root

    def list(self) -> tuple[dict[str, int], dict[str, TensorInfo]]:
        """Each file's size, and the tensors in computation order."""
        listed = self.bridge.call("weights.list", handle=self._handle)
        tensors = {
            t["name"]: TensorInfo(
                t["dtype"], tuple(t["shape"]), t["byteLength"], t["file"], t.get("layer"), t.get("cid")
            )
            for t in listed["tensors"]
        }
        return {file["path"]: file["size"] for file in listed["files"]}, tensors

    def read_one(self, kind: str, to: Destination[Bytes], /, **request: Any) -> tuple[ItemInfo, Bytes]:
        with closing(self.read(kind, to, **request)) as items:
            [item] = items
        return item

    def read_file(self, path: str) -> bytes:
        return bytes(self.read_one("file", HOST, path=path)[1])

    def read(
        self, kind: str, to: Destination[Bytes], /, ahead_bytes: int = WINDOW_BYTES, **request: Any
    ) -> Generator[tuple[ItemInfo, Bytes], None, None]:
        """Each thing in memory of its own, which only this process writes. `kind` is `stream`, `tensor` or `file`."""
        bridge, request = self.bridge, {"handle": self._handle, "kind": kind, **request}
        with closing(Copier(bridge)) as copier:
            if (located := bridge.call("weights.locate", **request)) is not None:
                try:
                    yield from read_located(bridge, located, to, copier, ahead_bytes)
                    return
                except Unusable as stop:
                    # The peer hashes what it reads, and fetches from others what a changed file no longer has.
                    request["skip"] = stop.yielded or None
            window = self._window(ahead_bytes)
            yield from read_flow(bridge, request, window, to, copier)
            # After any other end, a worker may still be writing to it.
            self._idle_windows.append(window)

    def _window(self, size: int) -> SharedMemory:
        # In place of a memfd there is a file, for which there may be little room.
        size = size if self.bridge.shares_memfd else min(size, WINDOW_BYTES)
        with suppress(IndexError):
            if (idle := self._idle_windows.pop()).size == size:
                return idle
        return SharedMemory(self.bridge, size)

    def finish(self) -> None:
        """Call it after the last read. It raises `BAD_CHECKSUM` if bytes that were read early have proved wrong."""
        if not self.is_early or self._is_finished:
            return
        self._is_finished = True
        try:
            self._root = self.bridge.call("weights.close", handle=self._handle).get("root")
        except TensorSwapError as error:
            # A connection that has ended says nothing against the bytes.
            if error.code == "BAD_CHECKSUM":
                raise

    def close(self) -> None:
        self._idle_windows.clear()
        self.bridge.close()
