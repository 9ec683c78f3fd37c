"""One small model, laid out over a job's ranks in each of the ways that torch has."""

import torch
import torch.distributed as dist
from group_support import seeded
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


class Net(nn.Module):
    """Two ranks get uneven shards of `first`, and the second rank gets nothing of `last`."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(5, 7), nn.LayerNorm(7)
        self.up, self.down, self.last = nn.Linear(7, 40), nn.Linear(40, 7), nn.Linear(7, 1)

    def forward(self, inputs):
        return self.last(self.down(self.up(self.norm(self.first(inputs))).tanh())).float().square().mean()


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _tensor_parallel(model, mesh):
    """The norm works on a part of the sequence on each rank, so its gradients are partial sums."""
    plan = {"norm": SequenceParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model, mesh, plan)
    model.first.register_forward_hook(
        lambda _, __, output: DTensor.from_local(output, mesh, [Replicate()]).redistribute(placements=[Shard(1)])
    )
    return model


def _fully_sharded(model, **options):
    fully_shard(model.up, **options)
    return fully_shard(model, **options)


def make(kind, seed=0):
    torch.manual_seed(seed)
    model, size = Net(), dist.get_world_size()
    if kind in ("ddp", "plain"):
        # Its gradient is then not contiguous, like that of a channels-last convolution.
        model.down.weight.data = model.down.weight.data.t().contiguous().t()
    if kind == "ddp":
        return DistributedDataParallel(model, bucket_cap_mb=0.0005)
    if kind == "tp":
        return _tensor_parallel(model, mesh_of(tp=size))
    if kind == "fsdp over tp":
        mesh = mesh_of(dp=size // 2, tp=2)
        return _fully_sharded(_tensor_parallel(model, mesh["tp"]), mesh=mesh["dp"])
    if kind == "hsdp":
        return _fully_sharded(model, mesh=mesh_of(replicate=2, shard=size // 2))
    options = {
        "fsdp": {},
        "mixed": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
        "columns": {"shard_placement_fn": lambda each: Shard(1) if each.shape == (7, 40) else None},
    }
    return model if kind == "plain" else _fully_sharded(model, mesh=mesh_of(shard=size), **options[kind])


def batch_of(step, index):
    return seeded(100 * step + index, 3, 4, 5)


def whole(tensors):
    return [(each.full_tensor() if isinstance(each, DTensor) else each).detach().clone() for each in tensors]


def shards(model, optimizer=None):
    """This rank's own values of the weights and of the optimizer's state."""
    states = [] if optimizer is None else [optimizer.state.get(each, {}) for each in model.parameters()]
    tensors = [*model.state_dict().values(), *(state[key] for state in states for key in sorted(state))]
    return [(each.to_local() if isinstance(each, DTensor) else each).clone() for each in tensors]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
