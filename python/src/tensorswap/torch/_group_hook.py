# DDP compares the hook's annotations with the classes themselves, so this file must not postpone them.
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress

import torch
from torch.distributed import GradBucket  # type: ignore[attr-defined]

from .._errors import TensorSwapError
from ._group import Group
from ._group_buckets import Bucket
from ._group_rounds import Op, Result, RoundOptions


class _GroupReducer:
    def __init__(self, group: Group) -> None:
        self._group = group

    def start(self, tensors: Mapping[str, torch.Tensor], op: Op, parameters: Sequence[torch.Tensor]) -> Future[Result]:
        try:
            with self._group._taking_turn():
                return self._group._rounds.start(tensors, RoundOptions(op, 1, "exact", None), parameters)
        except TensorSwapError as error:
            # Raised from the hook, it would leave DDP in the middle of a step for good.
            refused = Future[Result]()
            refused.set_exception(error)
            return refused

    def finish(self) -> None:
        self._group._finish_rounds()


def allreduce_hook(group: Group, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A communication hook for DDP, which averages each bucket over the group while the backward pass goes on.

    Example:
        ddp = torch.nn.parallel.DistributedDataParallel(model)
        ddp.register_comm_hook(ts.join(ticket), ts.allreduce_hook)
    """
    buffer = bucket.buffer()
    if buffer.is_cuda:
        # A bucket may be held back, and read in the hook of a later one, which may run on another stream.
        torch.cuda.current_stream(buffer.device).synchronize()
    own = Bucket(buffer, bucket.parameters())
    settled: torch.futures.Future[None] = torch.futures.Future(devices=[buffer.device] if buffer.is_cuda else None)
    # DDP would take an exception that is set on a future for its value. One raised in `then` reaches backward().
    averaged = settled.then(lambda _: own.mean.result())
    own.mean.add_done_callback(lambda _: settled.set_result(None))
    group._buckets.add(own, bucket.is_last(), _GroupReducer(group))
    # DDP waits in C++, where Ctrl-C is not heard, so wait here just before it does. `ddp.join()` calls the hook
    # outside a backward pass.
    with suppress(RuntimeError):
        if bucket.is_last():
            torch.autograd.Variable._execution_engine.queue_callback(group._finish_rounds)
    return averaged
