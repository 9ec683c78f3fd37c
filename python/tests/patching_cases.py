"""The cases for patching live tensors, for the CPU's test and the GPU's."""

from contextlib import contextmanager
from unittest import mock

import torch

import tensorswap.torch as ts
from tensorswap.torch._update_patch import Patcher


class Net(torch.nn.Module):
    """Each tensor has a dtype of its own."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        shapes = {"wide": (torch.float32, 300_001), "narrow": (torch.bfloat16, 1_300_003), "bytes": (torch.int8, 2**20)}
        for name, (dtype, count) in {**shapes, "frozen": (torch.float16, 2**19)}.items():
            self.register_buffer(name, (torch.randn(count, generator=generator) * 20).to(dtype))

    def step(self, number):
        for tensor in (self.wide, self.narrow, self.bytes):
            tensor[number::100] += 3
            tensor[-1] += 1


@contextmanager
def _patched_dtypes():
    dtypes, patch = set(), Patcher._patch

    def watched(self, ours, *rest):
        if is_patched := patch(self, ours, *rest):
            dtypes.add(ours.dtype)
        return is_patched

    with mock.patch.object(Patcher, "_patch", watched):
        yield dtypes


def check_patching(device, folder):
    """Each update must give the trainer's bits, and patch just the tensors that are sure to hold the last version."""
    trained, live = Net(), Net().to(device)
    everything = {"wide", "narrow", "bytes", "frozen"}
    with ts.Publisher("patched") as publisher, ts.follow(publisher.ticket, dir=folder) as follower:

        def publish(number):
            trained.step(number)
            publisher.publish(trained.state_dict())
            return next(follower)

        def patched_by(update):
            with _patched_dtypes() as dtypes:
                update.apply_to(live)
            for name, ours in live.state_dict().items():
                expected = trained.get_buffer(name).to(ours.dtype)
                assert torch.equal(ours.cpu().view(torch.uint8), expected.view(torch.uint8)), name
            return {name for name, ours in live.state_dict().items() if ours.dtype in dtypes}

        assert patched_by(publish(1)) == set()
        assert patched_by(update := publish(2)) == everything
        assert patched_by(update) == set()

        live.narrow.data[[7, 11]] *= -1
        live.frozen.data[[0, 1]] = live.frozen[[1, 0]]
        assert patched_by(publish(3)) == {"wide", "bytes"}

        publish(4)
        assert patched_by(publish(5)) == set()

        live.narrow = live.narrow.double()
        trained.wide.neg_()
        assert patched_by(publish(6)) == {"bytes", "frozen"}
