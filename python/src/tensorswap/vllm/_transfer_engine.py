"""The workers' half of the weight transfer back end.

A worker can neither hold requests back nor reset the prefix cache. So the engine's core takes vLLM's weight transfer
calls, in `_updater.py`, and leads each worker's `TransferEngine` through the steps of an update.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer import base

from .._errors import TensorSwapError, disk_error
from ..torch._channel_files import map_tensors
from ._background import Background
from ._host_follower import Fetched, HostFollower, host_id
from ._install import install
from ._layer_weights import LayerWeights
from ._load_trace import Reads
from ._plugin import logger
from ._staging import Fit, Staged, stage


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    channel: str


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    version: int


class TransferEngine(base.WeightTransferEngine):
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._background = Background()
        self._job = Future[Any]()
        self._follower: HostFollower | None = None
        self._fit: Fit | None = None
        self._staged: Staged | None = None
        self._live: Staged | None = None
        self._undo: list[LayerWeights] | None = None

    def _refuse(self, *_: object) -> NoReturn:
        message = "a worker cannot be updated on its own, because the prefix cache would keep the old weights' results"
        raise TensorSwapError("BAD_ARGUMENT", f"{message}; make this call on the LLM or the server")

    init_transfer_engine = start_weight_update = receive_weights = finish_weight_update = _refuse

    def shutdown(self) -> None:
        self._background.submit(self.release)

    def describe(self) -> str:
        """Gives this rank's host."""
        if hasattr(self.model, "process_weights_after_loading") or getattr(self.model, "secondary_weights", None):
            message = f"{type(self.model).__name__} builds weights that are not in its checkpoint"
            raise TensorSwapError("UNSUPPORTED_FORMAT", f"{message}, so it cannot be updated in place")
        return host_id()

    def begin(self, job: str, *args: Any) -> None:
        """Runs one of the slow methods in the background."""
        self._job = self._background.submit(lambda: getattr(self, job)(*args))

    def outcome(self) -> tuple[bool, Any]:
        """Whether the job has ended, and its result."""
        return (True, self._job.result()) if self._job.done() else (False, None)

    def follow(self, ticket: str, options: dict[str, Any]) -> None:
        """Slow. It makes this rank the follower for a host that the core is not on."""
        self.unfollow()
        self._follower = HostFollower(ticket, options)
        self._follower.open()

    def unfollow(self) -> None:
        follower, self._follower = self._follower, None
        if follower is not None:
            follower.close()

    def fetch(self, number: int) -> Fetched | None:
        """Slow."""
        assert self._follower is not None
        return self._follower.fetch(number)

    def stage(self, by_host: dict[str, Fetched]) -> Reads:
        """Slow."""
        self._staged, version = None, by_host[host_id()]
        if isinstance(version.listed, TensorSwapError):
            raise version.listed
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device)
        try:
            tensors = map_tensors(Path(version.path), version.listed)
        except OSError as error:
            raise disk_error(f"read version {version.number}", error) from None
        self._staged = stage(version.number, tensors, self.model, self.device, self._fit)
        self._fit = self._staged.fit
        # A GPU's weights may be put to sleep at any time, so those are saved only in the pause.
        if self.device.type == "cpu":
            self._old_weights(self._staged)
        return self._fit.reads

    def install(self) -> None:
        """Until `settle`, `undo` brings the old weights back, whether or not this has succeeded."""
        assert self._staged is not None
        self._undo = self._old_weights(self._staged)
        self._install(self._staged.layers)

    def undo(self) -> None:
        if self._undo is not None:
            self._install(self._undo)
            self._undo = None

    def settle(self, number: int) -> None:
        self._live, self._staged, self._undo = self._staged, None, None
        if (follower := self._follower) is not None:
            self._background.submit(lambda: follower.mark_applied(number))

    def _old_weights(self, staged: Staged) -> list[LayerWeights]:
        """The last version that was staged is still in the host's memory. Before the first, the live one is copied."""
        if self._live is None or self._live.fit is not staged.fit:
            self._live = Staged([weights.replaced() for weights in staged.layers], staged.fit)
        return self._live.layers

    def _install(self, layers: list[LayerWeights]) -> None:
        with set_current_vllm_config(self.vllm_config):
            install(layers, self.model, self.model_config.dtype, self.device)

    def release(self) -> None:
        self._staged = self._live = None
        self.unfollow()


def engine_of(worker: Any) -> TransferEngine:
    """An engine that only pulls has no weight transfer config, so its workers get theirs here."""
    if isinstance(engine := getattr(worker, "weight_transfer_engine", None), TransferEngine):
        return engine
    runner = worker.model_runner
    if not hasattr(runner, "tensorswap_engine"):
        runner.tensorswap_engine = TransferEngine(None, worker.vllm_config, worker.device, worker.get_model())
    own: TransferEngine = runner.tensorswap_engine
    return own


@dataclass(frozen=True)
class Failure:
    """An error as an ordinary answer. After a rank's exception, vLLM leaves the other ranks' answers unread."""

    error: TensorSwapError


def call_in_worker(worker: Any, method: str, args_by_rank: dict[int, tuple[Any, ...]]) -> Any:
    try:
        if worker.rank not in args_by_rank:
            return None
        call: Callable[..., Any] = getattr(engine_of(worker), method)
        return call(*args_by_rank[worker.rank])
    except TensorSwapError as error:
        return Failure(error)
    except Exception as error:
        logger.exception("A step of the weight update failed")
        return Failure(TensorSwapError("INTERNAL", f"rank {worker.rank} failed: {type(error).__name__}: {error}"))
