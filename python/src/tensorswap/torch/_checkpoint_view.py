"""A folder from which transformers loads a checkpoint as it would any other, while the weights come from the peer.

The folder has the model's small files, and an empty file for each file of weights. transformers opens those with
`safe_open`, which is replaced meanwhile by one that answers for them. Any other reader finds an empty file and fails.
"""

import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import modeling_utils

from .._model import TensorInfo
from .._prefetch import Checkpoint
from .._small_files import is_of_adapter, write_files

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

ReadTensor = Callable[[str], torch.Tensor]


@dataclass
class _Slice:
    """Stands for safetensors' object of that name."""

    name: str
    info: TensorInfo
    read: ReadTensor

    def get_dtype(self) -> str:
        return self.info.dtype

    def get_shape(self) -> list[int]:
        return list(self.info.shape)

    def __getitem__(self, index: Any) -> torch.Tensor:
        tensor = self.read(self.name)
        return tensor if index is ... else tensor[index]


@dataclass(eq=False)
class _File:
    """Stands for what `safe_open` returns."""

    tensors: dict[str, TensorInfo]
    read: ReadTensor

    def keys(self) -> list[str]:
        return sorted(self.tensors)

    def get_slice(self, name: str) -> _Slice:
        return _Slice(name, self.tensors[name], self.read)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.read(name)

    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *_: object) -> None:
        pass


_lock = threading.Lock()
_files: dict[str, _File] = {}
_safe_open = modeling_utils.safe_open


def _open(path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
    """Files that are not ours, such as those of other threads' loads, are opened as usual."""
    return _files.get(os.path.normpath(path)) or _safe_open(path, *args, **kwargs)


@contextmanager
def _answering_for(files: Mapping[str, _File]) -> Iterator[None]:
    global _safe_open
    with _lock:
        if not _files:
            _safe_open, modeling_utils.safe_open = modeling_utils.safe_open, _open
        _files.update(files)
    try:
        yield
    finally:
        with _lock:
            for path in files:
                del _files[path]
            if not _files:
                modeling_utils.safe_open = _safe_open


def _index_of(files: Mapping[str, _File], own_index: bytes | None) -> bytes:
    """It names the files that the peer chose, whatever their variant. The model's own index may give a dtype."""
    weight_map = {name: path for path, file in files.items() for name in file.tensors}
    metadata = json.loads(own_index or "{}").get("metadata")
    return json.dumps({"metadata": metadata or {}, "weight_map": weight_map}).encode()


@contextmanager
def checkpoint_view(checkpoint: Checkpoint, read: ReadTensor) -> Iterator[Path]:
    """An adapter is left out, since transformers would then report on its weights in place of the model's."""
    files: dict[str, _File] = {}
    for name, info in checkpoint.tensors.items():
        files.setdefault(info.file.removeprefix(checkpoint.prefix), _File({}, read)).tensors[name] = info
    contents = {name: data for name, data in checkpoint.small_files.items() if not is_of_adapter(name)}
    contents |= dict.fromkeys(files, b"") | {INDEX: _index_of(files, contents.get(INDEX))}
    if len(files) > 1 and SINGLE in files:
        # transformers would take that file alone, where the peer has been told to take others with it.
        files = {SINGLE: _File(checkpoint.tensors, read)}
    with tempfile.TemporaryDirectory(prefix="tensorswap-") as folder:
        write_files(Path(folder), contents)
        with _answering_for({os.path.join(folder, name): file for name, file in files.items()}):
            yield Path(folder)
