"""An engine's workers, as its core sees them."""

from collections.abc import Iterable
from typing import Any

from ._core_tasks import Task
from ._transfer_engine import Failure, call_in_worker


class Ranks:
    """Calls the methods of their `TransferEngine`. A failure is raised only once every rank has answered."""

    def __init__(self, core: Any) -> None:
        self._executor = core.model_executor
        self._all = range(core.vllm_config.parallel_config.world_size)

    def call(self, method: str, *args: Any) -> list[Any]:
        """The engine does not step meanwhile."""
        return _checked(self._executor.collective_rpc(call_in_worker, args=(method, dict.fromkeys(self._all, args))))

    def run(self, job: str, *args: Any, ranks: Iterable[int] | None = None) -> Task[list[Any]]:
        """Runs a slow method in the background of each rank, and gives the results in the order of `ranks`."""
        waiting = list(self._all if ranks is None else ranks)
        results = dict.fromkeys(waiting)
        if waiting:
            _checked((yield from self._ask(waiting, "begin", job, *args)))
        while waiting:
            answers = yield from self._ask(waiting, "outcome")
            for rank in list(waiting):
                answer = answers[rank]
                has_ended, results[rank] = (True, answer) if isinstance(answer, Failure) else answer
                if has_ended:
                    waiting.remove(rank)
        return _checked(list(results.values()))

    def _ask(self, ranks: list[int], method: str, *args: Any) -> Task[list[Any]]:
        """The answers are read after the next step, because waiting for them would stall the batches in flight."""
        call = (method, dict.fromkeys(ranks, args))
        future = self._executor.collective_rpc(call_in_worker, args=call, non_block=True)
        yield
        return list(future.result())


def _checked(answers: list[Any]) -> list[Any]:
    for answer in answers:
        if isinstance(answer, Failure):
            raise answer.error
    return answers
