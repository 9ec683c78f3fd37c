"""Fetches a whole checkpoint on a thread, which starts before torch and transformers have been imported."""

import json
import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ._bridge import WAKE_SECONDS
from ._connect import connect
from ._errors import TensorSwapError
from ._model import Model, TensorInfo, allocate, take_open_options

# An import holds the GIL for long stretches, and the bridge should go on fetching. The peer's budget still binds.
READ_AHEAD = {"highBlocks": 1024, "lowBlocks": 1023, "highBytes": 1 << 30}


@dataclass
class Checkpoint:
    config: dict[str, Any]
    generation_config: dict[str, Any] | None
    # The memory of each tensor, which is filled later.
    tensors: dict[str, tuple[TensorInfo, memoryview]]


class Prefetch:
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._checkpoint: Checkpoint | None = None
        self._arrived: set[str] = set()
        self._error: BaseException | None = None
        self._cancelled = Future[None]()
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

    def cancel(self) -> None:
        self._cancelled.cancel()

    def _pause(self, name: str | None) -> None:
        if self._pid != os.getpid():
            raise TensorSwapError("CLOSED", f"{name} had not arrived when this process was forked")
        with self._changed:
            if name in self._arrived or (name is None and self._checkpoint is not None):
                return
            if self._error is not None:
                raise self._error
            self._changed.wait(WAKE_SECONDS)

    def _run(self, text: str, options: dict[str, Any]) -> None:
        try:
            choice = take_open_options(options)
            with connect(**options) as bridge:
                self._cancelled.add_done_callback(lambda _: bridge.close())
                self._fetch(Model(bridge, text, **choice), choice["subfolder"])
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _fetch(self, model: Model, subfolder: str | None) -> None:
        files, listed = model.list()
        folder = f"{os.path.normpath(subfolder)}/" if subfolder else ""
        tensors = {name: info for name, info in listed.items() if "/" not in info.file.removeprefix(folder)}
        # Some repositories have the same weights again under other names, as in consolidated.safetensors.
        tensors = {name: info for name, info in tensors.items() if info.file.startswith(f"{folder}model")} or tensors
        if not tensors:
            raise TensorSwapError("NOT_FOUND", f"the model has no safetensors file in {folder or 'its top folder'}")
        generation = f"{folder}generation_config.json"
        places = {name: allocate(info.nbytes) for name, info in tensors.items()}
        checkpoint = Checkpoint(
            _read_json(model, "config.json"),
            _read_json(model, generation) if generation in files else None,
            {name: (info, places[name]) for name, info in tensors.items()},
        )
        with self._changed:
            self._checkpoint = checkpoint
            self._changed.notify_all()
        del checkpoint
        pick = list(tensors) if len(tensors) < len(listed) else None
        stream = model.read("weights.stream", lambda t: places.pop(t["name"]), tensors=pick, backpressure=READ_AHEAD)
        for about, _ in stream:
            with self._changed:
                self._arrived.add(about["name"])
                self._changed.notify_all()


def _read_json(model: Model, path: str) -> dict[str, Any]:
    try:
        value = json.loads(bytes(model.read_one("weights.file", path=path)[1]))
    except ValueError as error:
        raise TensorSwapError("UNSUPPORTED_FORMAT", f"the model's {path} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise TensorSwapError("UNSUPPORTED_FORMAT", f"the model's {path} is not a JSON object")
    return value
