"""Following a channel. docs/guides/channels.md describes it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .._connect import connect
from .._errors import TensorSwapError, disk_error
from .._tickets import ticket_argument
from ._channel_files import map_tensors
from ._update import apply_version
from ._update_names import Version


@dataclass(frozen=True)
class Update:
    """A version of a channel that is whole and verified on this machine."""

    version: int
    """The version's number."""
    root: str
    """The CID that names the version's contents."""
    metadata: dict[str, str]
    """The labels that the publisher gave it."""
    path: Path
    """The folder with the version's files. It stays until the follower has returned a later version."""
    nbytes: int
    """The size of those files."""
    wire_bytes: int
    """The block bytes that came from peers for this version."""
    # The tensors that a loader would take from `path`, or the reason why that is unclear.
    _listed: list[dict[str, Any]] | TensorSwapError = field(repr=False, compare=False)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each name and tensor. The tensors map the files, so they cost no copy, and writing changes no file.

        Example:
            with ts.follow(ticket) as follower:
                for name, tensor in next(follower).tensors():
                    print(name, tensor.shape)
        """
        return iter(self._open().tensors.items())

    def apply_to(self, model: torch.nn.Module, *, strict: bool = True) -> None:
        """Loads the version into the model's own tensors, as `load_state_dict` does. A failure changes nothing.

        Either side may be compiled, or wrapped by DDP or PEFT, and the version may be as `save_pretrained` wrote it.
        With `strict=False`, either side may have names that the other lacks.

        Example:
            with ts.follow(ticket) as follower:
                next(follower).apply_to(model)
        """
        apply_version(self._open(), model, strict)

    def _open(self) -> Version:
        pruned = TensorSwapError("NOT_FOUND", f"version {self.version} has been pruned; use the newest update")
        if not self.path.is_dir():
            raise pruned
        if isinstance(self._listed, TensorSwapError):
            raise self._listed
        try:
            tensors = map_tensors(self.path, self._listed)
        except FileNotFoundError:
            raise pruned from None
        except OSError as error:
            raise disk_error(f"read version {self.version}", error) from None
        adapter_names = frozenset(about["name"] for about in self._listed if about.get("isAdapter"))
        return Version(self.version, self.path, tensors, adapter_names)


class Follower:
    """A channel that is being followed, from `follow`. The end of a `with` block closes it.

    Iterating waits for the newest whole version each time. Versions are fetched in the background, whether or not
    anyone waits.
    """

    def __init__(self, args: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        self._is_closed = False
        self._bridge = connect(**options)
        try:
            self._handle: int = self._bridge.call("channel.follow", **args)["handle"]
        except BaseException:
            self._bridge.close()
            raise

    def poll(self) -> Update | None:
        """Returns the newest whole version without waiting, or None if there is none that has not been returned yet.

        Example:
            follower = ts.follow(ticket)
            if (update := follower.poll()) is not None:  # between two batches
                update.apply_to(model)
        """
        if (it := self._bridge.call("channel.poll", handle=self._handle)) is None:
            return None
        try:
            listed = self._bridge.call("weights.local", path=it["path"])["tensors"]
        except TensorSwapError as error:
            # The version's files are of use all the same.
            listed = error
        return Update(it["version"], it["root"], it["metadata"], Path(it["path"]), it["bytes"], it["wireBytes"], listed)

    def __iter__(self) -> "Follower":
        return self

    def __next__(self) -> Update:
        try:
            while True:
                is_over = self._bridge.call("channel.wait", handle=self._handle)["isOver"]
                if (update := self.poll()) is not None:
                    return update
                if is_over:
                    raise TensorSwapError("CLOSED", "the peer that was following has stopped")
        except TensorSwapError:
            if self._is_closed:
                raise StopIteration from None
            raise

    def close(self) -> None:
        """Stops following, and ends a loop that waits in another thread. The versions stay on disk.

        Example:
            follower = ts.follow(ticket)
            print(next(follower).path)
            follower.close()
        """
        self._is_closed = True
        with self._bridge, suppress(TensorSwapError):
            self._bridge.call("handle.close", handle=self._handle)

    def __enter__(self) -> "Follower":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def follow(
    ticket: str,
    *,
    dir: str | os.PathLike[str] | None = None,
    keep: int | None = None,
    overwrite: bool = False,
    number: int | None = None,
    **options: Any,
) -> Follower:
    """Starts to fetch a channel's versions in the background.

    The last `keep` whole versions, by default 2, are kept in `dir`, or else under the home. With `overwrite`, files in
    `dir` that TensorSwap did not write are replaced where they are in the way. With `number`, it gives that version
    and no other, also if `dir` has newer ones.

    Example:
        for update in ts.follow(ticket):
            print(f"version {update.version} is in {update.path}")
    """
    args = {
        "ticket": ticket_argument(ticket),
        "dir": dir and os.path.abspath(dir),
        "keep": keep,
        "overwrite": overwrite,
        "number": number,
    }
    return Follower(args, options)
