# DDP compares the hook's annotations with the classes themselves, so this file must not postpone them.
from concurrent.futures import Future
from contextlib import suppress

import torch
from torch.distributed import GradBucket  # type: ignore[attr-defined]

from .._errors import TensorSwapError
from ._group import Group
from ._group_rounds import Result


def allreduce_hook(group: Group, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """For `ddp.register_comm_hook(group, allreduce_hook)`: averages each bucket while the backward pass goes on."""
    buffer = bucket.buffer()
    settled: torch.futures.Future[None] = torch.futures.Future(devices=[buffer.device] if buffer.is_cuda else None)
    outcome = Future[Result]()
    try:
        outcome = group.all_reduce({f"bucket {bucket.index()}": buffer}, "mean", async_op=True)._outcome
    except TensorSwapError as error:
        # Raised from here, it would leave DDP in the middle of a step for good.
        outcome.set_exception(error)

    def average(_: torch.futures.Future[None]) -> torch.Tensor:
        # DDP would take an exception that is set on a future for its value. One raised in `then` reaches backward().
        outcome.result()
        return buffer

    averaged = settled.then(average)
    outcome.add_done_callback(lambda _: settled.set_result(None))
    # DDP waits in C++, where Ctrl-C is not heard, so wait here just before it does. `ddp.join()` calls the hook
    # outside a backward pass.
    with suppress(RuntimeError):
        if bucket.is_last():
            torch.autograd.Variable._execution_engine.queue_callback(group._finish_rounds)
    return averaged
