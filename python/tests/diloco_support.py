"""A small training job for the tests of DiLoCo. Its functions run in the ranks of `site_support`."""

import io
import logging
import os
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from group_support import seeded
from site_support import join, results_of
from torch import nn

import tensorswap.torch as ts

LONG = pytest.mark.skipif(not os.environ.get("LONG_TESTS"), reason="it runs in test:long")

_group = None


def enter(ticket, **options):
    """Joins, and keeps the group for later calls, since joining costs more than a test's training."""
    global _group
    if _group is not None:
        _group.leave()
    _group = join(ticket, **options)


def group():
    return _group


def found(sites, members, *flags, **options):
    """Puts the sites in a new group, and returns its ticket."""
    ticket = sites.group("--min-workers", len(members), *flags)
    results_of(*(site.run(enter, ticket, **options) for site in members))
    return ticket


def on_each(members, function, *args, **options):
    """Calls `function(number of the site, ...)` everywhere, and returns the results of all ranks in one list."""
    running = [site.run(function, number, *args, **options) for number, site in enumerate(members)]
    return [value for values in results_of(*running) for value in values]


def whole(tensor):
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def bits(tensors):
    return {name: (each.dtype, each.reshape(-1).view(torch.uint8).tolist()) for name, each in tensors.items()}


def assert_same(*states):
    first, *others = map(bits, states)
    differing = [name for other in others for name in {*first, *other} if first.get(name) != other.get(name)]
    assert not differing, differing


def assert_finite(state):
    spoiled = [name for name, tensor in state.items() if not tensor.isfinite().all()]
    assert not spoiled, spoiled


@contextmanager
def warnings_logged():
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("tensorswap.diloco").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("tensorswap.diloco").removeHandler(handler)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 17), nn.BatchNorm1d(17), nn.Tanh(), nn.Linear(17, 9), nn.Tanh(), nn.Linear(9, 1))


class Job:
    """`kind` is plain, ddp, fsdp or hsdp. `number` chooses the data, and `seed` the first weights."""

    def __init__(self, number, kind="plain", seed=0, dtype=torch.float32, model=None, optimizer=None, **settings):
        self.number, self.dtype = number, dtype
        self.module = self.model = model or network(seed).to(dtype)
        if kind == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.module)
        elif kind in ("fsdp", "hsdp"):
            from torch.distributed.fsdp import fully_shard

            shape, names = ((2,), None) if kind == "fsdp" else ((2, 1), ("replicate", "shard"))
            mesh = dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)
            for part in (self.module[3], self.module):
                fully_shard(part, mesh=mesh)
        self.optimizer = (optimizer or (lambda parameters: torch.optim.AdamW(parameters, 0.02)))(
            self.model.parameters()
        )
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.97)
        self.progress = {"step": 0}
        state = (self.scheduler, self.progress)
        self.diloco = ts.DiLoCo(group(), self.model, self.optimizer, **{"every": 4, "state": state, **settings})

    def loss(self):
        rank = dist.get_rank() if dist.is_initialized() else 0
        inputs = seeded(1000 * self.progress["step"] + 10 * self.number + rank, 8, 6).to(self.dtype)
        return (self.model(inputs) - inputs[:, :1].sin()).float().square().mean()

    def step(self):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()
        self.scheduler.step()
        self.progress["step"] += 1

    def until(self, step):
        while self.progress["step"] < step:
            self.step()

    def weights(self):
        return {name: whole(tensor) for name, tensor in self.module.state_dict().items()}

    def parameters(self):
        return {name: whole(tensor) for name, tensor in self.module.named_parameters()}

    def saved(self):
        parts = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scheduler", "diloco")}
        file = io.BytesIO()
        torch.save({**parts, "progress": self.progress}, file)
        return file.getvalue()

    def load(self, data):
        saved = torch.load(io.BytesIO(data), weights_only=True)
        self.progress.update(saved.pop("progress"))
        for name, state in saved.items():
            getattr(self, name).load_state_dict(state)


def train(number, steps=10, **options):
    """`steps` may be a list, with a count for each site. The sites begin from different weights."""
    job = Job(number, seed=number, **options)
    with job.diloco:
        job.until(steps[number] if isinstance(steps, list) else steps)
    return job.weights()
