"""Publishing from CUDA devices, against the CPU's result. It needs only torch."""

import os
import tempfile
import unittest
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from peers import COMMAND

import tensorswap.torch as ts


def make():
    """Its last layer leaves the second rank an empty shard."""
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(1023, rows) for rows in [1023] * 15 + [1]))


def assert_holds_model(update):
    torch.testing.assert_close(dict(update.tensors()), dict(make().bfloat16().state_dict()), rtol=0, atol=0)


def run_rank(rank, folder):
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{folder}/store", timedelta(seconds=120), 2, rank)
    with (
        ts.Publisher("ranks", process_group=dist.group.WORLD) as publisher,
        ts.follow(publisher.ticket) if rank == 0 else nullcontext() as follower,
    ):
        for policy in (OffloadPolicy(), CPUOffloadPolicy()):
            model = fully_shard(make(), offload_policy=policy)
            with unittest.TestCase().assertRaisesRegex(ts.TensorSwapError, "metadata"):
                publisher.publish(model, metadata={"step": object() if rank == 1 else 1})
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            version = publisher.publish(model, dtype=torch.bfloat16).version
            assert torch.cuda.max_memory_allocated() - before < 2 * model[0].weight.numel() * 4
            if rank == 0:
                update = follower.next(at_least=version)
                assert_holds_model(update)
                update.mark_applied()
            publisher.wait_applied(version, timeout=60)
    dist.destroy_process_group()


@unittest.skipUnless(torch.cuda.is_available(), "it needs a CUDA device")
class FromCuda(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = folder.name
        variables = {"TENSORSWAP_BIN": COMMAND, "TENSORSWAP_HOME": self.folder, "TENSORSWAP_LISTEN": "127.0.0.1:0"}
        patch = mock.patch.dict(os.environ, variables | {"NCCL_SOCKET_IFNAME": "lo"})
        patch.start()
        self.addCleanup(patch.stop)

    def test_a_model_is_cast_and_published_from_a_side_stream(self):
        with ts.Publisher("alone") as publisher, ts.follow(publisher.ticket) as follower:
            with torch.cuda.stream(torch.cuda.Stream()):
                publisher.publish(make().cuda(), dtype=torch.bfloat16)
            assert_holds_model(next(follower))

    @unittest.skipUnless(torch.cuda.device_count() >= 2, "NCCL needs a device for each rank")
    def test_fsdp2_publishes_through_a_group_that_has_only_nccl(self):
        torch.multiprocessing.spawn(run_rank, (self.folder,), nprocs=2)
