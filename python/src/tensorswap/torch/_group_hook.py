# DDP compares the hook's annotations with the classes themselves, so this file must not postpone them.
from collections.abc import Callable
from contextlib import suppress
from typing import get_args

import torch
from torch.distributed import GradBucket  # type: ignore[attr-defined]

from .._errors import TensorSwapError
from ._group import Group
from ._group_buckets import Bucket
from ._group_rounds import Wire


def allreduce_hook(group: Group, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A communication hook for DDP, which averages each bucket over the group while the backward pass goes on.

    In a group that was joined with `site`, the mean is over all ranks of all sites.

    Example:
        ddp = torch.nn.parallel.DistributedDataParallel(model)
        ddp.register_comm_hook(ts.join(ticket), ts.allreduce_hook)
    """
    return _average(group, bucket, "exact")


def make_allreduce_hook(wire: Wire = "exact") -> Callable[[Group, GradBucket], torch.futures.Future[torch.Tensor]]:
    """Makes a hook like `allreduce_hook` that sends gradients as `wire` says, which must be the same on all workers.

    With `"int8"`, each parameter's rounding error is added to its next gradient, unless the step has overflowed.

    Example:
        ddp = torch.nn.parallel.DistributedDataParallel(model)
        ddp.register_comm_hook(ts.join(ticket), ts.make_allreduce_hook(wire="int8"))
    """
    if wire not in get_args(Wire):
        raise TensorSwapError("BAD_ARGUMENT", f"wire must be 'exact', 'bf16' or 'int8', not {wire!r}")

    def hook(group: Group, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        return _average(group, bucket, wire)

    return hook


def _average(group: Group, bucket: GradBucket, wire: Wire) -> torch.futures.Future[torch.Tensor]:
    buffer = bucket.buffer()
    if buffer.is_cuda:
        # A bucket may be held back, and read in the hook of a later one, which may run on another stream.
        torch.cuda.current_stream(buffer.device).synchronize()
    own = Bucket(buffer, bucket.parameters(), wire)
    settled: torch.futures.Future[None] = torch.futures.Future(devices=[buffer.device] if buffer.is_cuda else None)
    # DDP would take an exception that is set on a future for its value. One raised in `then` reaches backward().
    averaged = settled.then(lambda _: own.mean.result())
    group._buckets.add(own, bucket.is_last())
    own.mean.add_done_callback(lambda _: settled.set_result(None))
    # DDP waits in C++, where Ctrl-C is not heard, so wait here just before it does. `ddp.join()` calls the hook
    # outside a backward pass.
    with suppress(RuntimeError):
        if bucket.is_last():
            torch.autograd.Variable._execution_engine.queue_callback(group._finish_rounds)
    return averaged
