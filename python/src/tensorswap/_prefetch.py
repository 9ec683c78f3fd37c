"""Fetches a whole checkpoint on a thread, which starts before torch and transformers have been imported."""

import os
import threading
import warnings
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ._bridge import WAKE_SECONDS
from ._copying import HOST
from ._errors import TensorSwapError, TensorSwapWarning
from ._model import Model, TensorInfo, connect_for, take_open_options
from ._progress import Bar, reporting_to
from ._small_files import SmallFiles, fetch_small_files, is_of_adapter
from ._tickets import ModelName

# Read far ahead, since an import holds the GIL for long stretches. The peer's memory budget still applies.
READ_AHEAD_BYTES = 256 << 20


@dataclass
class Checkpoint:
    """One folder of a model. `prefix` is its path, and is empty or ends in a slash."""

    prefix: str
    # `org/name`, for a model that was asked for by its `hf://` name.
    repo: str | None
    # The paths of all of the model's files.
    paths: frozenset[str]
    small_files: SmallFiles
    # In the order of their arrival. An adapter's are not among them: it is one of the small files.
    tensors: dict[str, TensorInfo]


def _is_own(name: str, file: str) -> bool:
    """Whether a tensor is the model's own: not an adapter's, nor that of a subfolder's part, such as a dense layer."""
    return not is_of_adapter(file) and not ("/" in file and name.startswith(f"{os.path.dirname(file)}/"))


class Prefetch:
    def __init__(self, model: ModelName, options: dict[str, Any], bar: Bar) -> None:
        self._bar = bar
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._checkpoint: Checkpoint | None = None
        self._arrived: set[str] = set()
        self._untaken: dict[str, memoryview] = {}
        # What ended the fetch, if anything has.
        self.error: BaseException | None = None
        # Of an early model, the tensor that is held back until the files' hashes have matched.
        self._last: str | None = None
        self._cancelled = Future[None]()
        self._ended = Future[None]()
        self._thread = threading.Thread(target=self._run, args=(model, options), name="tensorswap fetch", daemon=True)
        self._thread.start()

    def take_checkpoint(self) -> Checkpoint:
        while self._checkpoint is None:
            self._pause(None)
        checkpoint, self._checkpoint = self._checkpoint, None
        return checkpoint

    def wait_for(self, name: str) -> None:
        while name not in self._arrived:
            self._pause(name)

    def take(self, name: str) -> memoryview:
        """A tensor's bytes, once all of them are here. Each is handed over once, and freed with its last user."""
        self.wait_for(name)
        return self._untaken.pop(name)

    def wait_until_checked(self) -> None:
        """Raises `BAD_CHECKSUM` if bytes that were handed over early prove wrong."""
        if self._last is not None:
            self.wait_for(self._last)

    def warn_if_wrong(self) -> None:
        """For a caller that does not wait, and may never use the tensor that is held back."""

        def warn(_: object) -> None:
            if isinstance(self.error, TensorSwapError) and self.error.code == "BAD_CHECKSUM":
                warnings.warn(f"the model has wrong weights: {self.error}", TensorSwapWarning, stacklevel=1)

        self._ended.add_done_callback(warn)

    def cancel(self) -> None:
        self._cancelled.cancel()

    def _pause(self, name: str | None) -> None:
        if self._pid != os.getpid():
            raise TensorSwapError("CLOSED", f"{name} had not arrived when this process was forked")
        with self._changed:
            if name in self._arrived or (name is None and self._checkpoint is not None):
                return
            if self.error is not None:
                raise self.error
            self._changed.wait(WAKE_SECONDS)

    def _run(self, text: ModelName, options: dict[str, Any]) -> None:
        try:
            choice = take_open_options(options)
            with reporting_to(self._bar), connect_for(text, options) as bridge:
                self._cancelled.add_done_callback(lambda _: bridge.close())
                self._fetch(Model(bridge, text, **choice), choice["subfolder"])
        except BaseException as error:
            with self._changed:
                self.error = error
                self._changed.notify_all()
        self._ended.set_result(None)

    def _fetch(self, model: Model, subfolder: str | None) -> None:
        files, listed = model.list()
        prefix = f"{os.path.normpath(subfolder or '.')}/".removeprefix("./")
        wanted = [name for name, info in listed.items() if _is_own(name, info.file.removeprefix(prefix))]
        small_files = fetch_small_files(model, files, prefix)
        tensors = {name: listed[name] for name in wanted}
        if model.is_early and wanted:
            self._last = wanted[-1]
        with self._changed:
            self._checkpoint = Checkpoint(prefix, model.repo, frozenset(files), small_files, tensors)
            self._changed.notify_all()
        del small_files
        if not wanted:
            return
        pick = wanted if len(wanted) < len(listed) else None
        held_back = None
        self._bar.set(0, sum(info.nbytes for info in tensors.values()))
        for about, data in model.read("stream", HOST, READ_AHEAD_BYTES, tensors=pick):
            self._bar.update(len(data))
            if about["name"] == self._last:
                held_back = data
            else:
                self._hand_over(about["name"], data)
        model.finish()
        if self._last is not None and held_back is not None:
            self._hand_over(self._last, held_back)

    def _hand_over(self, name: str, data: memoryview) -> None:
        with self._changed:
            self._untaken[name] = data
            self._arrived.add(name)
            self._changed.notify_all()
