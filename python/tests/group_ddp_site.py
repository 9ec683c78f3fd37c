"""One site of test_group_training.py: a DDP of its own, whose gradients come in an order of its own."""

import sys

import pytest
import torch
import torch.distributed as dist
from group_support import LOOPBACK, seeded
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tensorswap.torch as ts

ticket, store, kind = sys.argv[1:]
dist.init_process_group("gloo", f"file://{store}", rank=0, world_size=1)


class Branches(nn.Module):
    """Its layers have one shape, so nothing but their names tells their gradients apart."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8, sparse=True)
        self.layers = nn.ModuleList(nn.Conv2d(8, 8, 2) for _ in range(3))

    def forward(self, rows, order):
        image = self.table(rows).t().reshape(1, 8, 2, 2)
        return sum((at + 1) * self.layers[at](image).tanh().sum() for at in order)


def batch_of(site, step):
    return (seeded(10 * step + site, 4).abs() * 7).long().clamp(max=19), (2, 0, 1) if site == 2 else (0, 1, 2)


def gradients_of(model):
    return [parameter.grad.to_dense() for parameter in model.parameters()]


site = ["first", "joiner", "odd"].index(kind)
model, plain, progress = Branches(), Branches(), {"step": 0, "together": 0}
if kind == "odd":
    model.to(memory_format=torch.channels_last)
ddp = DistributedDataParallel(model, bucket_cap_mb=0.001 if kind != "odd" else 0.002)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with ts.join(ticket, 120, **LOOPBACK) as group:
    ddp.register_comm_hook(group, ts.allreduce_hook)
    sharded = fully_shard(nn.Linear(2, 2), mesh=dist.device_mesh.init_device_mesh("cpu", (1,)))
    for call in (group.sync_state, group.all_reduce_grads) if kind == "first" else ():
        with pytest.raises(ts.TensorSwapError, match="is a DTensor"):
            call(sharded)
    last_round = 0
    while progress["together"] < 8:
        group.sync_state(model, optimizer, progress)
        present = torch.eye(3)[site]
        result = group.all_reduce(present)
        sites = present.nonzero()[:, 0].tolist()
        plain.load_state_dict(model.state_dict())
        for each in (model, plain):
            each.zero_grad()
        ddp(*batch_of(site, progress["step"])).backward()
        for other in sites:
            (plain(*batch_of(other, progress["step"])) / len(sites)).backward()
        assert model.table.weight.grad.is_sparse
        torch.testing.assert_close(gradients_of(model), gradients_of(plain))
        optimizer.step()
        progress["step"] += 1
        progress["together"] += len(sites) > 1
        last_round, rounds = result.round, result.round - last_round
        if progress["step"] == 8:
            print("settled", flush=True)

    # One site's weights go astray, in a bucket that by now may go alone.
    model.layers[1].bias.data[0] += site
    group.sync_state(model, optimizer, progress)
    with pytest.raises(RuntimeError, match="have drifted apart"):
        ddp(*batch_of(site, 0)).backward()
    group.sync_state(model, optimizer, progress)
    ddp(*batch_of(site, 0)).backward()
print(f"rounds {rounds}")
dist.destroy_process_group()
