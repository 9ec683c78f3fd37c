"""Publishing a channel's versions. docs/guides/channels.md describes it."""

import atexit
import math
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

import torch
import torch.distributed as dist

from .._arguments import path_argument
from .._errors import TensorSwapError
from .._progress import progress
from ._channel_files import Draft
from ._follower_watch import DEFAULT_WAIT_SECONDS, FollowerStatus, FollowerWatch
from ._lockstep import Lockstep
from ._own_channel import OwnChannel
from ._publish_arguments import filter_arguments, metadata_argument
from ._shared_followers import SharedFollowers
from ._sources import Contents, TensorStream, TokenizerFiles, contents_of, run_steps, run_stream, saved_files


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
        self,
        name: str,
        *,
        keep: int | None = None,
        key_file: str | os.PathLike[str] | None = None,
        process_group: "dist.ProcessGroup | None" = None,
        **options: Any,
    ) -> None:
        """Opens the channel `name`, whose ticket exists before its first version.

        The last `keep` versions are served, by default 2. With `key_file`, a key from `tensorswap keygen`, the same
        name gives the same channel on any machine.

        With `process_group`, which FSDP2 and other DTensors need, every rank of the group makes the publisher and
        calls its methods. Rank 0 owns the channel, and all ranks get the same results and errors.

        Example:
            with ts.Publisher("policy", keep=3) as publisher:
                print(publisher.ticket)
        """
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            problem = f"process_group must be a process group that this rank is part of, not {process_group!r}"
            raise TensorSwapError("BAD_ARGUMENT", problem)
        self._keep, self._group, self._pid = keep, process_group, os.getpid()
        self._tokenizer_files = TokenizerFiles()
        self._is_closed = False
        self._channel: OwnChannel | None = None
        self._shared: SharedFollowers | None = None

        def open_channel() -> str:
            self._channel = OwnChannel(name, key_file, options)
            if self._shared is not None:
                self._shared.serve(self._statuses)
            return self._channel.ticket

        try:
            with self._call(f"Publisher({name!r})") as lockstep:
                # The peer sees it only with the first version, which may be hours of training away.
                if keep is not None and (isinstance(keep, bool) or not isinstance(keep, Integral) or keep < 1):
                    raise TensorSwapError("BAD_ARGUMENT", f"keep must be an integer of at least 1, not {keep!r}")
                if not lockstep.is_alone:
                    self._shared = SharedFollowers(lockstep.share(os.urandom(16).hex()))
                self.ticket: str = lockstep.finish(open_channel)
                """What followers give to `follow`. Whoever has it can fetch every version."""
        except BaseException:
            self.close()
            raise
        atexit.register(self.close)

    def publish(
        self,
        source: torch.nn.Module | Mapping[str, torch.Tensor] | str | os.PathLike[str],
        metadata: Mapping[str, Any] | None = None,
        *,
        number: int | None = None,
        dtype: torch.dtype | None = None,
        tokenizer: Any = None,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
    ) -> Published:
        """Makes a model, a state dict, a folder or a file the next version. The source may change once this returns.

        A transformers model becomes what `save_pretrained` would write, with any PEFT adapter merged in. For a model
        or a state dict, `dtype` is the dtype of the version's floats, and `tokenizer` is saved in the version. For a
        folder, `include` and `exclude` choose its files.

        `metadata` is signed with the version. `number` must be above every earlier one, and by default is the next.

        Example:
            with ts.Publisher("policy") as publisher:
                print(publisher.publish(model, metadata={"step": 7}, dtype=torch.bfloat16).version)
        """
        with self._call("publish") as lockstep:
            args = {"metadata": metadata_argument(metadata), "keep": self._keep, "number": number}
            if isinstance(source, str | os.PathLike):
                _refuse("a model or a state dict, and a path is published as it is", dtype=dtype, tokenizer=tokenizer)
                args |= filter_arguments(include, exclude)
                lockstep.agree({"the source": "a path"})
                result = lockstep.finish(lambda: self._publish_path(path_argument("source", source), args))
            else:
                _refuse(
                    "the files of a folder; to choose tensors, filter a state dict", include=include, exclude=exclude
                )
                with torch.no_grad():
                    result = self._publish_tensors(lockstep, source, dtype, tokenizer, args)
        # A peer that had to be started again may listen elsewhere.
        self.ticket = result["ticket"]
        return Published(result["ticket"], result["version"], result["root"])

    @property
    def followers(self) -> list[FollowerStatus]:
        """The followers that are connected now. With a `process_group`, any rank may read it on its own.

        Example:
            with ts.Publisher("policy") as publisher:
                print([(follower.id, follower.applied) for follower in publisher.followers])
        """
        self._check_process()
        self._check_open()
        return self._shared.ask() if self._shared is not None and self._channel is None else self._statuses()

    def wait_applied(
        self, version: int, *, followers: int | None = None, timeout: float | None = DEFAULT_WAIT_SECONDS
    ) -> None:
        """Waits until so many connected followers have applied that version or a later one.

        By default that is every follower that is not pinned to an earlier version, and at least one. After `timeout`
        seconds it raises `TIMEOUT`, which says who is at which version.

        Example:
            with ts.Publisher("policy") as publisher, ts.follow(publisher.ticket) as updates:
                version = publisher.publish(model).version
                updates.next(at_least=version).apply_to(model)
                publisher.wait_applied(version, followers=1, timeout=60)
        """
        self._wait("applied", version, followers, timeout)

    def _wait_held(
        self, version: int, *, followers: int | None = None, timeout: float | None = DEFAULT_WAIT_SECONDS
    ) -> None:
        self._wait("held", version, followers, timeout)

    def close(self) -> None:
        """Stops serving. It first waits for connected followers that are still fetching the last version.

        Example:
            publisher = ts.Publisher("policy")
            publisher.publish(model.state_dict())
            publisher.close()
        """
        # This takes no collective, since one rank may get here alone, after an error or as its process ends.
        atexit.unregister(self.close)
        self._is_closed = True
        if self._channel is not None:
            self._channel.close()
        if self._shared is not None:
            self._shared.close()

    def __enter__(self) -> "Publisher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _call(self, name: str) -> Iterator[Lockstep]:
        self._check_process()
        # Gloo's threads cannot write to tensors that were made in inference mode.
        with torch.inference_mode(False), Lockstep(self._group) as lockstep:
            self._check_open()
            lockstep.agree({"the call": name})
            yield lockstep

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise TensorSwapError("CLOSED", "this was opened before a fork; open it again in this process")

    def _check_open(self) -> None:
        if self._is_closed:
            raise TensorSwapError("CLOSED", "this has been closed")

    def _statuses(self) -> list[FollowerStatus]:
        with self._own().reached() as (bridge, handle):
            return FollowerWatch(bridge, handle).statuses()

    def _own(self) -> OwnChannel:
        assert self._channel is not None, "only rank 0 has the channel"
        return self._channel

    def _wait(
        self, until: Literal["applied", "held"], version: int, followers: int | None, timeout: float | None
    ) -> None:
        with self._call(f"wait_{until}") as lockstep:
            if lockstep.rank > 0:
                return lockstep.finish_when(Future())
            with self._own().reached() as (bridge, handle):
                waiting = FollowerWatch(bridge, handle).start_wait(until, version, followers, timeout)
                try:
                    bridge.wait(waiting) if lockstep.is_alone else lockstep.finish_when(waiting)
                finally:
                    waiting.cancel()

    def _publish_path(self, path: str, args: dict[str, Any]) -> Any:
        with self._own().reached() as (bridge, handle), progress("Publishing"):
            return bridge.call("channel.publish", handle=handle, path=path, **args)

    def _publish_tensors(
        self, lockstep: Lockstep, source: object, dtype: torch.dtype | None, tokenizer: Any, args: dict[str, Any]
    ) -> Any:
        # A model's state dict may take collectives of its own, so no rank starts on it unless all do.
        lockstep.agree({"the source": "tensors", "dtype": str(dtype)})
        contents = contents_of(source, dtype)
        if not lockstep.is_alone:
            lockstep.agree(contents.facts())
        with ExitStack() as stack:
            if isinstance(source, TensorStream):
                stream = stack.enter_context(_run_to_its_end(source))
            if lockstep.rank == 0:
                draft = stack.enter_context(self._draft(contents, tokenizer, args))
                total = sum(spec.dtype.itemsize * math.prod(spec.shape) for spec in contents.specs.values())
                bar = stack.enter_context(progress("Publishing", total=total))

            def write(name: str, tensor: torch.Tensor) -> None:
                draft.write(name, tensor)
                bar.update(tensor.nbytes)

            if not isinstance(source, TensorStream):
                run_steps(lockstep, contents.steps, write)
            elif lockstep.rank == 0:
                run_stream(stream, dtype, write)
            else:
                deque(stream, maxlen=0)
            # No version is made unless every rank has done its part.
            lockstep.agree({})
            return lockstep.finish(lambda: draft.commit())

    @contextmanager
    def _draft(self, contents: Contents, tokenizer: Any, args: dict[str, Any]) -> Iterator[Draft]:
        files = saved_files("the model's config", contents.save_settings) if contents.save_settings else {}
        files |= self._tokenizer_files.of(tokenizer)
        weights = {"model.safetensors": contents.specs}
        with (
            self._own().reached() as (bridge, handle),
            Draft(bridge, weights, small_files=files, header_metadata=contents.header, handle=handle, **args) as draft,
        ):
            yield draft


def _refuse(purpose: str, **keywords: object) -> None:
    for keyword, value in keywords.items():
        if value is not None:
            raise TensorSwapError("BAD_ARGUMENT", f"{keyword} is for {purpose}")


@contextmanager
def _run_to_its_end(source: TensorStream) -> Iterator[Iterator[tuple[str, torch.Tensor | None]]]:
    """The other ranks may be waiting in the stream's own collectives, so even a rank that has failed goes on."""
    stream = iter(source.tensors)
    try:
        yield stream
    finally:
        with suppress(Exception):
            deque(stream, maxlen=0)
