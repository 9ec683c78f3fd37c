"""A model's configs, tokenizer and adapter, as a real folder that transformers reads for itself."""

import atexit
import hashlib
import mimetypes
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ._errors import TensorSwapError, disk_error
from ._model import Model

MAX_SMALL_FILE_BYTES = 64 << 20
FILES_AT_ONCE = 4
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# These are read even where `include` does not name them, since no model loads right without its own.
_SETTINGS = ("config.json", "generation_config.json")
_WEIGHTS = re.compile(r"\.(safetensors|bin|pth?|ckpt|h5|keras|msgpack|ot|onnx\w*|gguf|tflite|mlmodel|nemo|np[yz])$")
_MEDIA = ("image/", "video/", "audio/", "application/pdf")

SmallFiles = Mapping[str, bytes]


def _is_small(name: str, size: int) -> bool:
    if name in ADAPTER_WEIGHTS:
        return True
    is_beside_weights = "/" not in name.removeprefix("additional_chat_templates/")
    is_media = (mimetypes.guess_type(name)[0] or "").startswith(_MEDIA)
    return is_beside_weights and size <= MAX_SMALL_FILE_BYTES and not is_media and not _WEIGHTS.search(name)


def _is_for_loading(name: str) -> bool:
    return name.endswith(("config.json", "index.json")) or name in ADAPTER_WEIGHTS


def fetch_small_files(model: Model, sizes: Mapping[str, int], folder: str) -> SmallFiles:
    """The files of `folder`, which is empty or ends in a slash, by their names within it."""
    within = {path.removeprefix(folder): size for path, size in sizes.items() if path.startswith(folder)}
    small = [name for name, size in within.items() if _is_small(name, size)]
    if model.is_early and model.repo is not None:
        # The model is named after its repo, so nobody looks for the tokenizer among these files.
        small = [name for name in small if _is_for_loading(name)]
    names = sorted({*_SETTINGS, *small})

    def read(name: str) -> bytes | None:
        try:
            # The peer looks in the subfolder first. As in transformers, only the config may also come from the top.
            return model.read_file(name if name == "config.json" else folder + name)
        except TensorSwapError as error:
            if error.code == "NOT_FOUND" and name not in within:
                return None
            raise

    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        return {name: data for name, data in zip(names, pool.map(read, names), strict=True) if data is not None}


def is_of_adapter(name: str) -> bool:
    return name == ADAPTER_CONFIG or name in ADAPTER_WEIGHTS


def write_files(folder: Path, files: SmallFiles) -> None:
    try:
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    except OSError as error:
        raise disk_error(f"write the model's small files to {folder}", error) from None


def keep_small_files(files: SmallFiles, home: str) -> Path:
    """A folder with these files that outlasts the process. Models that have the same small files share one."""
    digest = hashlib.sha256()
    for name, data in sorted(files.items()):
        digest.update(f"{name}\0{len(data)}\0".encode() + data)
    kept = Path(home, "small-files", digest.hexdigest()[:32])
    try:
        if not kept.is_dir():
            os.makedirs(home, 0o700, exist_ok=True)
            kept.parent.mkdir(0o700, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=kept.parent, prefix=".") as draft:
                write_files(Path(draft, "files"), files)
                Path(draft, "files").rename(kept)
        return kept
    except (OSError, TensorSwapError):
        # Another process has made the same folder meanwhile, or else the home is full or read-only.
        return kept if kept.is_dir() else _until_exit(files)


def _until_exit(files: SmallFiles) -> Path:
    folder, pid = Path(tempfile.mkdtemp(prefix="tensorswap-")), os.getpid()
    atexit.register(lambda: os.getpid() == pid and shutil.rmtree(folder, ignore_errors=True))
    write_files(folder, files)
    return folder
