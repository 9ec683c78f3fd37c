"""Publishing a channel's versions. docs/guides/channels.md describes it."""

import atexit
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .._connect import connect
from .._errors import TensorSwapError
from ._channel_files import write_file


@dataclass(frozen=True)
class Published:
    """A version that has been published."""

    ticket: str = field(repr=False)
    """The channel's ticket, which is the same for all its versions."""
    version: int
    """The version's number."""
    root: str
    """The CID that names the version's contents."""


class Publisher:
    """Publishes a channel's versions, and serves them until it is closed. The end of a `with` block closes it."""

    def __init__(
        self, name: str, *, keep: int | None = None, key_file: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        """Opens the channel `name`, whose ticket exists before its first version.

        The last `keep` versions are served, by default 2. With `key_file`, a key from `tensorswap keygen`, the same
        name gives the same channel on any machine.

        Example:
            with ts.Publisher("policy", keep=3) as publisher:
                print(publisher.ticket)
        """
        self._keep = keep
        self._pid = os.getpid()
        self._bridge = connect(**options)
        try:
            opened = self._bridge.call("channel.open", name=name, keyFile=key_file and os.path.abspath(key_file))
        except BaseException:
            self._bridge.close()
            raise
        self._handle: int = opened["handle"]
        self.ticket: str = opened["ticket"]
        """What followers give to `follow`. Whoever has it can fetch every version."""
        atexit.register(self.close)

    def publish(
        self,
        source: Mapping[str, torch.Tensor] | str | os.PathLike[str],
        metadata: Mapping[str, str] | None = None,
        *,
        number: int | None = None,
    ) -> Published:
        """Makes a state dict, a folder or a file the next version. The source may change once this has returned.

        `metadata` is signed with the version. `number` must be above every earlier one, and by default is the next.

        Example:
            with ts.Publisher("policy") as publisher:
                print(publisher.publish(model.state_dict(), metadata={"step": "7"}).version)
        """
        args = {"handle": self._handle, "metadata": dict(metadata or {}), "keep": self._keep, "number": number}
        if isinstance(source, str | os.PathLike):
            return _published(self._bridge.call("channel.publish", path=os.path.abspath(source), **args))
        if not isinstance(source, Mapping):
            raise TensorSwapError("BAD_ARGUMENT", f"publish takes a state dict or a path, not {type(source).__name__}")
        draft = self._bridge.call("channel.draft", **args)
        try:
            write_file(Path(draft["path"]) / "model.safetensors", source)
            return _published(self._bridge.call("channel.commit", handle=draft["handle"]))
        finally:
            self._bridge.release(draft["handle"])

    def close(self) -> None:
        """Stops serving. It first waits for connected followers that are still fetching the last version.

        Example:
            publisher = ts.Publisher("policy")
            publisher.publish(model.state_dict())
            publisher.close()
        """
        atexit.unregister(self.close)
        if self._pid != os.getpid():
            return
        with self._bridge, suppress(TensorSwapError):
            self._bridge.call("channel.drain", handle=self._handle)
            self._bridge.call("handle.close", handle=self._handle)

    def __enter__(self) -> "Publisher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _published(result: dict[str, Any]) -> Published:
    return Published(result["ticket"], result["version"], result["root"])
