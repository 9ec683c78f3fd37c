"""Takes the calls that update an engine, in its core. A trainer pushes versions, or the engine pulls them."""

import itertools
import time
from typing import Any

from .._errors import TensorSwapError
from ._background import Background
from ._core_tasks import CoreTasks, Task
from ._engine_channel import EngineChannel
from ._host_follower import Fetched
from ._plugin import logger

# After a failure that nobody waits for. Each try at a switch holds new requests back, so the tries thin out.
_FIRST_RETRY_SECONDS = 1.0
_LAST_RETRY_SECONDS = 60.0


def channel_of(info: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(info, dict) or not isinstance(info.get("channel"), str):
        given = f"; the keys given are {list(info)}" if isinstance(info, dict) and "channel" not in info else ""
        raise TensorSwapError("BAD_ARGUMENT", f'name the channel to follow, as in {{"channel": ticket}}{given}')
    if "number" in info:
        raise TensorSwapError("BAD_ARGUMENT", 'an engine takes no "number"; push {"version": n} to go to one version')
    return info["channel"], {name: value for name, value in info.items() if name != "channel"}


def _version_of(info: Any) -> int:
    # vLLM also takes a list, with an entry for each rank.
    if isinstance(info, list) and info and all(each == info[0] for each in info):
        info = info[0]
    if (
        not isinstance(info, dict)
        or list(info) != ["version"]
        or type(info["version"]) is not int
        or info["version"] < 1
    ):
        raise TensorSwapError("BAD_ARGUMENT", 'an update is {"version": n}, with the same number for every rank')
    return info["version"]


class Updater:
    def __init__(self, core: Any) -> None:
        self._core = core
        self._background = Background()
        self.tasks = CoreTasks(core, self._idle_task)
        self._channel: EngineChannel | None = None
        # For pushes: the init info, whether an update has been started, and whether its version is staged.
        self._init_info: Any = None
        self._is_started = False
        self._is_received = False
        # For pulls: which call of `follow` is in force, and whether versions are applied as they come.
        self._handles = itertools.count(1)
        self._handle: int | None = None
        self._is_automatic = False
        self._refused: Fetched | None = None
        self._unreported: TensorSwapError | None = None
        self._retry_at, self._retry_seconds = 0.0, _FIRST_RETRY_SECONDS

    def init_weight_transfer_engine(self, init_info: Any) -> Task[None]:
        """A trainer that has restarted calls it again, with a ticket that has its new address."""
        self._check_not_pulling()
        channel = channel_of(init_info)
        self._init_info, self._is_started = None, False
        if self._channel is None or channel != (self._channel.ticket, self._channel.options):
            yield from self._open(init_info)
        self._init_info = init_info

    def start_weight_update(self) -> Task[None]:
        """Nothing changes before the finish, so an update that a dead trainer left open is simply dropped."""
        self._check_not_pulling()
        if self._init_info is None:
            raise TensorSwapError("BAD_ARGUMENT", "the engine has no channel; call init_weight_transfer_engine first")
        if self._channel is None:
            yield from self._open(self._init_info)
        self._is_started, self._is_received = True, False

    def update_weights(self, update_info: Any) -> Task[None]:
        channel = self._started("update_weights")
        self._is_started = False
        version = yield from channel.fetch(_version_of(update_info))
        assert version is not None
        yield from channel.stage(version)
        self._is_started = self._is_received = True

    def finish_weight_update(self) -> Task[None]:
        channel = self._started("finish_weight_update")
        if self._is_received:
            yield from channel.commit()
        self._is_started = False

    def shutdown_weight_transfer_engine(self) -> Task[None]:
        self._init_info = None
        if self._handle is None:
            yield from self._close()

    def follow(self, info: Any) -> Task[int]:
        yield from self._open(info)
        self._handle, self._is_automatic = next(self._handles), False
        return self._handle

    def follow_from_start(self, info: Any) -> None:
        """Applies each version as it comes. A bad setting ends the engine, which otherwise would never be updated."""
        self.tasks.wait(self.follow(info))
        self._is_automatic = True
        logger.info("Following a channel. Until a version arrives, the engine serves the weights that it has loaded")

    def apply(self, handle: int) -> Task[int | None]:
        if handle != self._handle or self._channel is None:
            raise TensorSwapError("CLOSED", "this follow has been closed, or another has taken its place")
        yield from self._stage_newest(self._channel)
        error, self._unreported = self._unreported, None
        if error is not None:
            raise error
        return None if self._channel.staged is None else (yield from self._channel.commit())

    def unfollow(self, handle: int) -> Task[None]:
        if handle == self._handle:
            yield from self._close()

    def leave(self) -> None:
        """The engine is shutting down. Its workers release their own parts."""
        channel, self._channel, self._handle = self._channel, None, None
        if channel is not None:
            channel.stop_fetching()

    def _check_not_pulling(self) -> None:
        if self._handle is not None:
            raise TensorSwapError("BAD_ARGUMENT", "the engine pulls from a channel, so it takes no pushed update")

    def _started(self, call: str) -> EngineChannel:
        if not self._is_started or self._channel is None:
            raise TensorSwapError("BAD_ARGUMENT", f"no update is under way; call start_weight_update before {call}")
        return self._channel

    def _open(self, info: Any) -> Task[None]:
        channel = EngineChannel(self._core, self.tasks.has_loop, self._background, *channel_of(info))
        yield from self._close()
        # It is kept at once, so that the next call closes it if Ctrl-C ends this one.
        self._channel = channel
        try:
            yield from channel.open()
        except Exception:
            yield from self._close()
            raise

    def _close(self) -> Task[None]:
        channel, self._channel = self._channel, None
        self._handle = self._refused = self._unreported = None
        self._is_started = False
        if channel is not None:
            yield from channel.close()

    def _stage_newest(self, channel: EngineChannel) -> Task[None]:
        """A version that does not fit is reported once, and then passed over."""
        version = yield from channel.fetch(None)
        if version is None or version in (channel.applied, channel.staged, self._refused):
            return
        self._unreported = None
        try:
            yield from channel.stage(version)
        except TensorSwapError as error:
            if error.code not in ("NO_MATCH", "SHAPE_MISMATCH") and not isinstance(version.listed, TensorSwapError):
                raise
            logger.warning("The engine stays at its version: %s", error)
            self._refused, self._unreported = version, error
        self._retry_seconds = _FIRST_RETRY_SECONDS

    def _idle_task(self) -> Task[None] | None:
        if self._channel is None or self._handle is None or self._core.model_executor.is_sleeping:
            return None
        return self._keep_up(self._channel) if time.monotonic() >= self._retry_at else None

    def _keep_up(self, channel: EngineChannel) -> Task[None]:
        try:
            yield from self._stage_newest(channel)
            if self._is_automatic and channel.staged is not None:
                yield from channel.commit()
        except Exception as error:
            logger.warning("The engine stays at its version, and will try again: %s", error)
            self._unreported = error if isinstance(error, TensorSwapError) else None
            self._retry_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)
