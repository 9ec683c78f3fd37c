"""A channel that an engine follows, and the three steps that take a version into it: fetch, stage and commit."""

import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NoReturn

from .._errors import TensorSwapError
from ._background import Background
from ._core_tasks import Task, result_of
from ._drain import check_can_drain, drain, new_requests_held
from ._host_follower import Fetched, HostFollower, host_id
from ._load_trace import check_reads
from ._plugin import logger
from ._ranks import Ranks


def _check_parallelism(config: Any) -> None:
    if config.data_parallel_size > 1:
        kind = "data parallelism over a mixture of experts"
    elif config.distributed_executor_backend == "external_launcher" and config.world_size > 1:
        kind = "several ranks under the external launcher"
    elif config.enable_eplb:
        kind = "expert load balancing"
    else:
        return
    raise TensorSwapError("UNSUPPORTED_FORMAT", f"an engine with {kind} cannot be updated through TensorSwap")


class EngineChannel:
    """The core follows for its own host, and the first rank of each other host for that one."""

    def __init__(self, core: Any, has_loop: bool, background: Background, ticket: str, options: dict[str, Any]) -> None:
        self._core = core
        self._has_loop = has_loop
        self._background = background
        self._ranks = Ranks(core)
        self._follower = HostFollower(ticket, options)
        self._leaders: dict[str, int] = {}
        self.ticket = ticket
        self.options = options
        self.staged: Fetched | None = None
        self.applied: Fetched | None = None

    def open(self) -> Task[None]:
        _check_parallelism(self._core.vllm_config.parallel_config)
        hosts = self._ranks.call("describe")
        self._leaders = {host: hosts.index(host) for host in hosts if host != host_id()}
        yield from result_of(self._background.submit(self._follower.open))
        if self._leaders:
            # The other hosts may not have the ticket's file.
            ticket = self.ticket
            if ticket.startswith("@"):
                ticket = Path(ticket[1:]).expanduser().read_text().strip()
            yield from self._ranks.run("follow", ticket, self.options, ranks=self._leaders.values())

    def stop_fetching(self) -> Future[None]:
        return self._background.submit(self._follower.close)

    def close(self) -> Task[None]:
        closed = self.stop_fetching()
        yield from self._ranks.run("release")
        yield from result_of(closed)

    def fetch(self, number: int | None) -> Task[Fetched | None]:
        """Waits for version `number`. With None, it gives the newest that is whole now."""
        return result_of(self._background.submit(lambda: self._follower.fetch(number)))

    def stage(self, version: Fetched) -> Task[None]:
        """`version` is what `fetch` last gave."""
        if version == self.staged:
            return
        self.staged = None
        others = yield from self._ranks.run("fetch", version.number, ranks=self._leaders.values())
        if any(other != version for other in others):
            raise TensorSwapError("NO_MATCH", f"two publishers have made a version {version.number} of this channel")
        by_host = {host_id(): version} | dict(zip(self._leaders, others, strict=True))
        reads = yield from self._ranks.run("stage", by_host)
        assert isinstance(version.listed, list)
        is_quantized = self._core.vllm_config.model_config.quantization is not None
        check_reads(version.number, [about["name"] for about in version.listed], reads, is_quantized)
        self.staged = version

    def commit(self) -> Task[int]:
        """Switches to the staged version, between the requests that have begun and those that have not."""
        version = self.staged
        assert version is not None
        check_can_drain(self._core, self._has_loop)
        with new_requests_held(self._core.scheduler):
            yield from drain(self._core, self._has_loop)
        started = time.perf_counter()
        try:
            self._ranks.call("install")
        except BaseException as error:
            self._undo()
            if not isinstance(error, TensorSwapError):
                raise
            message = f"version {version.number} did not load, and the engine has the weights that it had"
            raise TensorSwapError(error.code, f"{message}: {error.message}", True) from None
        self.staged, self.applied = None, version
        self._core.set_weight_version(str(version.number))
        self._ranks.call("settle", version.number)
        self._background.submit(lambda: self._follower.mark_applied(version.number))
        logger.info("Switched to version %d in %.3f s", version.number, time.perf_counter() - started)
        return version.number

    def _undo(self) -> None:
        try:
            self._ranks.call("undo")
        except BaseException as error:
            message = f"an update failed and could not be undone, so the engine must be started again: {error}"

            def refuse(*_: object) -> NoReturn:
                raise TensorSwapError("INTERNAL", message)

            self._core.scheduler.schedule = refuse
            refuse()
