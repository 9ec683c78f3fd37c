"""The training job that the tests of DiLoCo's guarantees run: its model, its data and its kinds of site."""

import hashlib

import torch
import torch.distributed as dist
from group_support import seeded
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

RANKS = {"lone": None, "ddp": 2, "fsdp": 2}
WIRES = {"exact": {"wire": "exact"}, "bf16": {"wire": "bf16"}, "int8": {"wire": "int8"}, "sparse": {"density": 0.1}}
_FEATURES = 7


class Network(nn.Module):
    """No size divides by two, and the last layer leaves the second rank of an FSDP2 site an empty shard."""

    def __init__(self, seed, width=23):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList([nn.Linear(_FEATURES, width), nn.Linear(width, width), nn.Linear(width, 1)])

    def forward(self, inputs):
        hidden = self.layers[1](self.layers[0](inputs).tanh()).tanh()
        return (self.layers[2](hidden)[:, 0] - inputs.sum(1).sin()).square().mean()


def wrapped(model, kind):
    if kind == "fsdp":
        for module in (model.layers[1], model):
            fully_shard(module)
    return DistributedDataParallel(model) if kind == "ddp" else model


def rank_in_site():
    return dist.get_rank() if dist.is_initialized() else 0


def batch_for(step, site, rank):
    return seeded(100 * step + 10 * site + rank, 16, _FEATURES)


def local_of(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def whole_weights(model):
    """All ranks of a site call it together."""
    state = model.state_dict()
    return {name: (each.full_tensor() if isinstance(each, DTensor) else each).clone() for name, each in state.items()}


def digest_of(tensors):
    """A hash of the bits that this rank holds."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(local_of(tensor).contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]
