"""TensorSwap, with its defaults."""

from contextlib import contextmanager

import tensorswap.torch as ts


@contextmanager
def join(job, tensor):
    with ts.join(job.ticket, job.timeoutSeconds, listen=[f"{job.address}:0"], lane_port=0) as group:
        yield lambda wire: lambda: len(group.all_reduce(tensor, "mean", wire=wire).contributors)
