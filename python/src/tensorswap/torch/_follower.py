"""Following a channel. docs/guides/channels.md describes it."""

import os
import time
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._arguments import path_argument
from .._bridge import Bridge
from .._connect import connect
from .._errors import TensorSwapError, disk_error
from .._progress import progress
from .._takeover import note_holder, take_over
from .._tickets import ticket_argument
from ._channel_files import map_tensors
from ._follower_watch import timeout_ms
from ._publish_arguments import metadata_from
from ._update import apply_version
from ._update_names import Version
from ._update_patch import Patcher


def _pulse(bridge: Bridge, handle: int, last: Future[Any] | None = None) -> None:
    """Says that this process is not frozen. Each call takes a few seconds, and the reader thread starts the next."""
    if last is None or last.exception() is None:
        bridge.submit("channel.pulse", handle=handle).add_done_callback(partial(_pulse, bridge, handle))


class _Reporter:
    """Tells the peer what one follower has applied, without waiting. The follower and its updates share it."""

    def __init__(self, bridge: Bridge | None = None, handle: int = 0) -> None:
        self._bridge = bridge
        self._handle = handle

    def applied(self, version: int) -> None:
        # After a fork this process is not the follower.
        with suppress(TensorSwapError):
            if self._bridge is not None:
                self._bridge.submit("channel.applied", handle=self._handle, version=version)

    def changes(self, version: int) -> Any:
        """Asks for the elements that the version has changed, and waits. None if they are not known."""
        return self._bridge and self._bridge.call("channel.changes", handle=self._handle, version=version)

    def __reduce__(self) -> tuple[Any, ...]:
        """An update may be sent to another process to be loaded there. That copy reports nothing."""
        return _Reporter, ()


@dataclass(frozen=True)
class Update:
    """A version of a channel that is whole and verified on this machine."""

    version: int
    """The version's number."""
    root: str
    """The CID that names the version's contents."""
    metadata: dict[str, Any]
    """The strings and numbers that the publisher gave it."""
    path: Path
    """The folder with the version's files. It stays until the follower has returned a later version."""
    nbytes: int
    """The size of those files."""
    wire_bytes: int
    """The block bytes that came from peers for this version."""
    # The tensors that a loader would take from `path`, or the reason why that is unclear.
    _listed: list[dict[str, Any]] | TensorSwapError = field(repr=False, compare=False)
    _reporter: _Reporter = field(default=_Reporter(), repr=False, compare=False)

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
        With `strict=False`, either side may have names that the other lacks. Success calls `mark_applied`.

        Example:
            with ts.follow(ticket) as follower:
                next(follower).apply_to(model)
        """
        version = self._open()
        assert not isinstance(self._listed, TensorSwapError)
        patcher = Patcher(self.root, self._listed, version.tensors, lambda: self._reporter.changes(self.version))
        apply_version(version, model, strict, patcher)
        self.mark_applied()

    def mark_applied(self) -> None:
        """Tells the publisher that this version is now in use. Call it if you load `tensors()` or `path` yourself.

        It does nothing once the follower is closed, or on a copy of the update in another process.

        Example:
            with ts.follow(ticket) as follower:
                update = next(follower)
                model.load_state_dict(dict(update.tensors()))
                update.mark_applied()
        """
        self._reporter.applied(self.version)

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
    anyone waits. Without a `dir`, it also stops once nothing refers to it or to any of its updates.
    """

    def __init__(self, args: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        self._is_closed = False
        # Only the very same call takes over, since any other could prune versions that the first follower needs.
        place = ("follower", args["dir"], repr(args["ticket"]), args["number"])
        if args["dir"] is not None:
            take_over(place, f"a later follower of this process has taken over {args['dir']}")
        self._bridge = connect(**options)
        try:
            self._handle: int = self._bridge.call("channel.follow", **args)["handle"]
        except BaseException:
            self._bridge.close()
            raise
        self._reporter = _Reporter(self._bridge, self._handle)
        note_holder(place, self._bridge, self._handle)
        # A follower that has been forgotten would go on fetching, and the trainer would wait for it to apply. One with
        # a folder may have been started only to keep that folder current.
        if args["dir"] is None:
            weakref.finalize(self._reporter, self._bridge.abandon).atexit = False
        _pulse(self._bridge, self._handle)

    def poll(self) -> Update | None:
        """Returns the newest whole version without waiting, or None if there is none that has not been returned yet.

        Example:
            follower = ts.follow(ticket)
            if (update := follower.poll()) is not None:  # between two batches
                update.apply_to(model)
        """
        return self._poll(None)

    def next(self, *, at_least: int | None = None, timeout: float | None = None) -> Update:
        """Waits for a version that has not been returned yet, and returns the newest whole one.

        With `at_least`, it waits for that version or a later one. If the last that was returned is high enough and
        there is no newer one, that is returned again. After `timeout` seconds it raises `TIMEOUT`, and no version is
        lost. It raises `CLOSED` if another thread closes the follower.

        Example:
            with ts.follow(ticket) as follower:
                follower.next(at_least=1, timeout=60).apply_to(model)
        """
        left_ms, started = timeout_ms(timeout), time.monotonic()
        limit_ms = left_ms
        while True:
            with progress("Fetching a version", may_idle=True):
                waited = self._bridge.call("channel.wait", handle=self._handle, atLeast=at_least, timeoutMs=left_ms)
            if (update := self._poll(at_least)) is not None:
                return update
            if waited["isOver"]:
                why = "the follower has been closed" if self._is_closed else "the peer that was following has stopped"
                raise TensorSwapError("CLOSED", why)
            # Another thread has taken the version.
            left_ms = limit_ms and max(0, limit_ms - (time.monotonic() - started) * 1000)

    def __iter__(self) -> "Follower":
        return self

    def __next__(self) -> Update:
        try:
            return self.next()
        except TensorSwapError:
            if self._is_closed:
                raise StopIteration from None
            raise

    def _poll(self, at_least: int | None) -> Update | None:
        if (it := self._bridge.call("channel.poll", handle=self._handle, atLeast=at_least)) is None:
            return None
        try:
            listed = self._bridge.call("weights.local", path=it["path"])["tensors"]
        except TensorSwapError as error:
            # The version's files are of use all the same.
            listed = error
        about = it["version"], it["root"], metadata_from(it["metadata"]), Path(it["path"]), it["bytes"], it["wireBytes"]
        return Update(*about, listed, self._reporter)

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
        "dir": None if dir is None else path_argument("dir", dir),
        "keep": keep,
        "overwrite": overwrite,
        "number": number,
    }
    return Follower(args, options)
