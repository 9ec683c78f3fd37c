"""Rounds on CUDA tensors, each against the CPU's result. Both workers share one device. It needs only torch."""

import itertools
import json
import os
import subprocess
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from unittest import mock

import torch
import torch.distributed as dist
from peers import COMMAND

import tensorswap.torch as ts

DEVICE = "cuda"
# About a tenth of a second, for which a stream's later work has to wait.
BUSY_CYCLES = 200_000_000


def together(action, *items):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(action, *items))


def seeded(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def on_stream(is_side):
    return torch.cuda.stream(torch.cuda.Stream()) if is_side else nullcontext()


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


class Whole(torch.nn.Module):
    """Its gradients are small whole numbers, which every device computes without rounding."""

    def __init__(self, is_sparse):
        super().__init__()
        self.table = torch.nn.Embedding.from_pretrained(torch.ones(50, 512), freeze=False, sparse=is_sparse)
        self.layers = torch.nn.ParameterList(torch.ones(512, 512) for _ in range(4))

    def forward(self, rows, values):
        return self.table(rows).sum() + sum((layer * (values + at)).sum() for at, layer in enumerate(self.layers))

    def gradients(self):
        return [parameter.grad.to_dense() for parameter in self.parameters()]


def batch_of(rank, step, device):
    values = (8 * seeded(10 * step + rank, 512, 512)).round()
    return torch.arange(step + rank, step + 9, device=device), values.to(device)


@unittest.skipUnless(torch.cuda.is_available(), "it needs a CUDA device")
class Rounds(unittest.TestCase):
    def setUp(self):
        self.stack = ExitStack()
        self.addCleanup(self.stack.close)
        self.folder = self.stack.enter_context(tempfile.TemporaryDirectory())
        settings = {"TENSORSWAP_BIN": COMMAND, "TENSORSWAP_HOME": self.folder, "GLOO_SOCKET_IFNAME": "lo"}
        self.stack.enter_context(mock.patch.dict(os.environ, settings))
        flags = ["--json", "--listen", "127.0.0.1:0", "--lane-port", "0", "--min-workers", "2"]
        coordinator = self.stack.enter_context(subprocess.Popen([COMMAND, "group", *flags], stdout=subprocess.PIPE))
        self.stack.callback(coordinator.kill)
        ticket = json.loads(coordinator.stdout.readline())["ticket"]
        self.groups = together(lambda _: ts.join(ticket, round_timeout=60, listen="127.0.0.1:0", lane_port=0), range(2))
        for group in self.groups:
            self.stack.callback(group.leave)

    def test_reads_after_the_callers_stream_and_has_written_before_it_returns(self):
        def work(group, rank, device, wire, is_strided, is_async):
            with on_stream(True):
                values = seeded(rank, 1024, 2048).to(device)
                tensor = torch.zeros(4096, 1024, device=device).t()[:, ::2] if is_strided else torch.zeros_like(values)
                torch.cuda._sleep(BUSY_CYCLES)
                tensor.copy_(values)
                started = group.all_reduce(tensor, wire=wire, async_op=is_async)
                if is_async:
                    started.wait()
                return torch.cuda.default_stream().query(), tensor.cpu()

        for case in itertools.product(["exact", "bf16", "int8"], [False, True], [False, True]):
            with self.subTest(case=case):
                expected, found = (
                    together(work, self.groups, range(2), *([each] * 2 for each in (device, *case)))
                    for device in ("cpu", DEVICE)
                )
                assert_equal([tensor for _, tensor in found], [tensor for _, tensor in expected])
                # The worker that returns last finds nothing left on the stream that wrote the results.
                self.assertTrue(any(is_idle for is_idle, _ in found))

    def test_broadcasts_and_gathers_on_the_callers_stream_and_device(self):
        def values_of(rank):
            return seeded(rank, 1024, 2048).to(torch.float8_e4m3fn)

        def work(group):
            with on_stream(True):
                values = values_of(group.rank).to(DEVICE)
                tensor = torch.empty(2048, 1024, dtype=values.dtype, device=DEVICE).t()
                torch.cuda._sleep(BUSY_CYCLES)
                tensor.copy_(values)
                gathered = group.all_gather(tensor)
                group.broadcast(tensor, src=1)
                count = torch.tensor(2**60 + group.rank, device=DEVICE)
                group.all_reduce(count, "max")
                self.assertEqual([each.device for each in gathered], [tensor.device] * 2)
                return [each.view(torch.uint8).cpu() for each in (*gathered, tensor)], count.item()

        expected = [values_of(rank).view(torch.uint8) for rank in (0, 1, 1)], 2**60 + 1
        assert_equal(together(work, self.groups), [expected, expected])

    def test_makes_founders_equal_and_keeps_their_state_on_the_device(self):
        def work(group, model):
            with on_stream(True):
                optimizer = torch.optim.AdamW(model.parameters(), fused=True)
                for is_together in [False] * 3 + [True] * 3:
                    if is_together:
                        group.sync_state(model, optimizer)
                    optimizer.zero_grad()
                    model(torch.randn(8, 64, device=DEVICE)).square().sum().backward()
                    if is_together:
                        group.all_reduce_grads(model)
                    optimizer.step()
                torch.cuda.current_stream().synchronize()
                return [model.state_dict(), optimizer.state_dict()["state"]]

        models = [torch.nn.Linear(64, 64, device=DEVICE) for _ in self.groups]
        torch.cuda.synchronize()
        torch.testing.assert_close(*together(work, self.groups, models), rtol=0, atol=0)

    def test_the_hook_gives_the_mean_that_the_cpu_computes(self):
        # Five steps pass from rounds by parameter to rounds by bucket.
        steps = range(5)

        def work(group, rank, process_group, is_side, is_sparse):
            # Autograd runs all of a device's work on one thread, where one worker's hook would wait for the other's
            # for ever. So the second worker is on the CPU.
            device = DEVICE if rank == 0 else "cpu"
            with on_stream(is_side):
                model = Whole(is_sparse).to(device)
                ddp = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1, process_group=process_group)
                ddp.register_comm_hook(group, ts.allreduce_hook)
                found = []
                for step in steps:
                    model.zero_grad()
                    loss = ddp(*batch_of(rank, step, device))
                    torch.cuda._sleep(BUSY_CYCLES)
                    loss.backward()
                    found.append([gradient.to("cpu", copy=True) for gradient in model.gradients()])
                return found

        def mean_of(step):
            model = Whole(is_sparse=False)
            for rank in range(2):
                (model(*batch_of(rank, step, "cpu")) / 2).backward()
            return model.gradients()

        dist.init_process_group("gloo", f"file://{self.folder}/store", rank=0, world_size=1)
        self.stack.callback(dist.destroy_process_group)
        process_groups = [dist.new_group() for _ in self.groups]
        expected = [mean_of(step) for step in steps]
        for is_side, is_sparse in itertools.product([False, True], repeat=2):
            with self.subTest(is_side=is_side, is_sparse=is_sparse):
                found = together(work, self.groups, range(2), process_groups, [is_side] * 2, [is_sparse] * 2)
                assert_equal(found, [expected, expected])
