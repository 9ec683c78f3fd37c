"""A site on CUDA devices beside a site on the CPU, which must end with the same bits. It needs only torch."""

import json
import os
import subprocess
import tempfile
import unittest
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from peers import COMMAND
from test_group_cuda import Whole, assert_equal, batch_of

import tensorswap.torch as ts


def mean_of(step):
    model = Whole(is_sparse=False)
    for index in range(4):
        (model(*batch_of(index, step, "cpu")) / 4).backward()
    return model.gradients()


def check_hook(group, index, device):
    for wire, is_sparse in [("exact", False), ("exact", True), ("int8", False)]:
        model = Whole(is_sparse).to(device)
        ddp = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        ddp.register_comm_hook(group, ts.make_allreduce_hook(wire))
        # Five steps pass from rounds by parameter to rounds by bucket.
        for step in range(5):
            model.zero_grad()
            ddp(*batch_of(index, step, device)).backward()
            tolerance = 0 if wire == "exact" else 0.5
            torch.testing.assert_close(model.gradients(), mean_of(step), rtol=0, atol=tolerance, check_device=False)


def check_fsdp(group, index, device):
    """The site on the CPU has stepped, so the other takes its state and must build an optimizer's DTensors."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Whole(is_sparse=False).to(device), mesh=init_device_mesh(device, (2,)))
    optimizer = torch.optim.SGD(model.parameters(), 1, momentum=0.5)
    if index >= 2:
        model(*batch_of(0, 0, device)).backward()
        optimizer.step()
    assert group.sync_state(model, optimizer) == (index < 2)
    optimizer.zero_grad()
    model(*batch_of(index, 1, device)).backward()
    group.all_reduce_grads(model)
    assert_equal([each.grad.full_tensor() for each in model.parameters()], mean_of(1))
    optimizer.step()
    for parameter in model.parameters():
        assert_equal(*group.all_gather(parameter.detach().to_local()))


def run_rank(index, folder, ticket, backend, device):
    site, rank = divmod(index, 2)
    backend, device = (backend, device) if site == 0 else ("gloo", "cpu")
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, f"file://{folder}/store{site}", timedelta(seconds=120), 2, rank)
    with ts.join(ticket, 120, site=dist.group.WORLD, round_timeout=120, listen="127.0.0.1:0", lane_port=0) as group:
        if backend == "nccl":
            check_fsdp(group, index, device)
        check_hook(group, index, device)
    dist.destroy_process_group()


@unittest.skipUnless(torch.cuda.is_available(), "it needs a CUDA device")
class SiteOnDevices(unittest.TestCase):
    def run_sites(self, backend):
        flags = ["--json", "--listen", "127.0.0.1:0", "--lane-port", "0", "--min-workers", "2"]
        settings = {"TENSORSWAP_BIN": COMMAND, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, settings, TENSORSWAP_HOME=folder),
            subprocess.Popen([COMMAND, "group", *flags], stdout=subprocess.PIPE) as coordinator,
        ):
            try:
                ticket = json.loads(coordinator.stdout.readline())["ticket"]
                torch.multiprocessing.spawn(run_rank, (folder, ticket, backend, "cuda"), nprocs=4)
            finally:
                coordinator.kill()

    def test_the_hook_passes_through_the_host_in_a_site_on_gloo(self):
        self.run_sites("gloo")

    @unittest.skipUnless(torch.cuda.device_count() >= 2, "NCCL needs a device for each rank")
    def test_fsdp2_and_the_hook_work_in_a_site_that_has_only_nccl(self):
        self.run_sites("nccl")
