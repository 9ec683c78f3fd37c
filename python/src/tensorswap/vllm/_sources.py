"""Which model a path or Hub id of vLLM's stands for. Nothing here needs vLLM or torch."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .._bridge import Bridge
from .._errors import TensorSwapError
from .._model import Model, take_open_options
from .._snapshot import model_of_folder
from .._tickets import local_path, model_argument
from ._host import HostPeer

_HUB_ID = re.compile(r"[\w.-]{1,96}(/[\w.-]{1,96})?")
_HUB_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$")
_MISTRAL_WEIGHTS = "consolidated*"


@dataclass(frozen=True)
class Source:
    """A model that a peer must fetch."""

    name: str = field(repr=False)
    # The options that choose its files.
    choice: Mapping[str, Any]
    # Processes that give a peer the same key read the same open model.
    key: str
    # Once it has been opened, `name` means one version and ends with this, which is empty for a model's ticket.
    version: str | None = None

    def at(self, version: str) -> "Source":
        """Another version of the same channel, repo or prefix."""
        name = self.name.removesuffix(self.version or "") + version
        return replace(self, name=name, key=self.key + version, version=version)


class SharedModel(Model):
    """An open model that the other processes of the engine read too."""

    def __init__(self, peer: HostPeer, source: Source) -> None:
        self.source = source
        bridge = peer.connect()
        try:
            super().__init__(bridge, source.name, **source.choice)
            listed, folder = self.list()[1], source.choice.get("subfolder") or "."
        except BaseException:
            bridge.close()
            raise
        # vLLM reads the files of one folder, and takes adapters separately.
        self.tensors = {
            name: info
            for name, info in listed.items()
            if Path(info.file).parent == Path(folder) and Path(info.file).name != "adapter_model.safetensors"
        }
        # It is the same on every host for the same weights, and holds no secret.
        self.identity = self.source.version if "://" in self.source.name else self.root

    def _open(self, bridge: Bridge, model: Any, options: dict[str, Any]) -> Any:
        opened = bridge.call("shared.open", key=self.source.key, model=model_argument(model), **options)
        self.source = replace(self.source, name=opened["name"], version=opened["version"])
        return opened

    def start_fetching(self) -> None:
        """Has the peer fetch every tensor to the host's disk, ahead of the reads. A read reports its own failure."""
        self.bridge.submit("shared.fetch", handle=self._handle)

    def finish_fetching(self) -> None:
        """Raises `BAD_CHECKSUM` if bytes that came from an origin have proved wrong."""
        self.bridge.call("shared.fetch", handle=self._handle)

    def close_after_others(self) -> None:
        """Keeps the fetch going until other processes have opened the model and closed it again."""
        self.bridge.submit("shared.outlast", handle=self._handle).add_done_callback(lambda _: self.close())


def _has_weights(folder: Path) -> bool:
    for index in folder.glob("*.safetensors.index.json"):
        try:
            if all((folder / shard).exists() for shard in json.loads(index.read_bytes())["weight_map"].values()):
                return True
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            # vLLM's own loader says what is wrong with it.
            return True
    unsharded = (path for kind in ("safetensors", "bin", "pt") for path in folder.glob(f"*.{kind}"))
    return any(not re.search(r"-of-\d+\.safetensors$|^(adapter_model|training_args)\.", p.name) for p in unsharded)


def _name_of_folder(folder: str, subfolder: str | None) -> str:
    if _has_weights(Path(folder, subfolder or "")):
        return folder
    # With HF_HUB_OFFLINE, vLLM puts the cache's folder in place of a Hub id.
    cached = _HUB_SNAPSHOT.search(os.path.realpath(folder))
    return model_of_folder(folder) or (f"hf://{cached[1].replace('--', '/')}@{cached[2]}" if cached else folder)


class Plan:
    """What an engine loads. It travels to every rank in vLLM's config, which is logged, so it prints no ticket."""

    def __init__(self, config: object, path: str, env: Mapping[str, str]) -> None:
        """`config` is the user's `model_loader_extra_config`, and `path` is what vLLM was given as the model."""
        if not isinstance(config, Mapping):
            raise TensorSwapError("BAD_ARGUMENT", "model_loader_extra_config must be a dict")
        options = dict(config)
        self._model = options.pop("model", None)
        if self._model is not None and not (isinstance(self._model, str | os.PathLike) and self._model):
            forms = "a ticket, @file, an hf:// or s3:// name, or a folder"
            raise TensorSwapError("BAD_ARGUMENT", f"the model in model_loader_extra_config must be {forms}")
        self.weights_track: bool | None = options.pop("enable_weights_track", None)
        self._choice = {name: value for name, value in take_open_options(options).items() if value is not None}
        self.peer = HostPeer(options, env)
        self._path = path
        self._id = os.urandom(16).hex()
        # The version that each path and subfolder was first found to mean.
        self.fixed: dict[tuple[str, str | None], Source] = {}
        # Whether the ranks have compared their versions of the engine's model.
        self.is_agreed = False
        # The paths that `reload_weights` has been given.
        self.reloaded: set[str] = set()

    def __repr__(self) -> str:
        return "<TensorSwap's plan>"

    @property
    def has_model(self) -> bool:
        return self._model is not None

    @property
    def paths(self) -> list[str]:
        return [self._path, *(path for path, _ in self.fixed)]

    def is_hub_id(self, path: str) -> bool:
        """Whether the weights are those of the Hub repo from which vLLM reads the config."""
        is_replaced = path == self._path and self.has_model
        return not is_replaced and not os.path.exists(path) and _HUB_ID.fullmatch(path) is not None

    def find(
        self, path: str, revision: str | None = None, subfolder: str | None = None, is_mistral: bool = False
    ) -> Source | str:
        """The source of the weights, or the folder on this host that has them."""
        if (path, subfolder) in self.fixed:
            return self.fixed[path, subfolder]
        is_own = path == self._path
        if is_own and self._model is not None:
            name = self._model
        elif os.path.isdir(path):
            name = _name_of_folder(path, subfolder)
        elif self.is_hub_id(path):
            # vLLM has resolved the revision, and has read the config at that commit.
            name = f"hf://{path}@{getattr(revision, 'resolved', revision) or 'main'}"
        else:
            name = path
        if (folder := local_path(name)) is not None:
            return folder
        name = os.fspath(name)
        choice = _files_of(name, subfolder, is_mistral) | (self._choice if is_own and subfolder is None else {})
        key = hashlib.sha256(json.dumps([self._id, name, choice], sort_keys=True).encode()).hexdigest()
        return Source(name, choice, key)

    def open(self, source: Source, path: str, subfolder: str | None = None) -> SharedModel:
        model = SharedModel(self.peer, source)
        self.fixed[path, subfolder] = model.source
        return model


def _files_of(name: str, subfolder: str | None, is_mistral: bool) -> dict[str, Any]:
    choice: dict[str, Any] = {"early": True, "subfolder": subfolder}
    if is_mistral:
        return choice | {"include": [f"{_MISTRAL_WEIGHTS}.safetensors*"]}
    if "://" not in name or subfolder is not None:
        return choice
    # All that is picked at an origin is downloaded, and many repos have the same weights in a second layout.
    return choice | {"include": ["*.safetensors*", "config.json"], "exclude": ["*/*", _MISTRAL_WEIGHTS]}
