"""One rank of test_group_training.py, under torchrun."""

import itertools
import os
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from ddp import train
from torch.nn.parallel import DistributedDataParallel

import tensorswap.torch as ts
from tensorswap.torch import _group_ranks

LOOPBACK = {"listen": "127.0.0.1:0", "lane_port": 0, "timeout": 60}


def hooked(group):
    ddp = DistributedDataParallel(torch.nn.Linear(3, 1))
    ddp.register_comm_hook(group, ts.allreduce_hook)
    return lambda: ddp(torch.ones(1, 3)).sum().backward()


# This one has no process group to lean on.
group = ts.join(**LOOPBACK)
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()

ours, theirs = (torch.nn.utils.parameters_to_vector(train(each).parameters()).detach() for each in (group, None))
torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
assert group.all_reduce(torch.zeros(1)).round > 45, "the hook did not carry several buckets a step"
first = ours.clone()
dist.broadcast(first, 0)
assert torch.equal(ours, first)

backward = hooked(group)
if rank == 0:
    with pytest.raises(ts.TensorSwapError, match="SHAPE_MISMATCH"):
        group.all_reduce(torch.zeros(5))
else:
    with pytest.raises(RuntimeError, match="SHAPE_MISMATCH"):
        backward()

backward = hooked(group)
if rank == 1:
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        backward()
dist.barrier()
if rank != 1:
    with pytest.raises(RuntimeError, match="WORKER_LOST"):
        backward()
dist.barrier()
group.leave()

# As after a restart: the store has an earlier run's keys, and each node has its own count of restarts.
os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
ts.join(**LOOPBACK).leave()
_group_ranks._joins = itertools.count(1)

# Rank 0 ends with its last round under way, and nobody calls leave.
group = ts.join(**LOOPBACK)
dist.destroy_process_group()
last = torch.ones(1 << 20)
work = group.all_reduce(last, async_op=True)
if rank > 0:
    work.wait()
    assert last.eq(size).all()
sys.stdout.write(f"rank {rank} is done\n")
