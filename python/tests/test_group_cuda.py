"""Rounds on CUDA tensors, from streams other than the default. Both workers share one device."""

import pytest
import torch
import torch.distributed as dist
from group_support import LOOPBACK, Processes, together

import tensorswap.torch as ts

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA device"),
    pytest.mark.filterwarnings("ignore:running more slowly"),
]

# About a tenth of a second, for which a stream's later work has to wait.
BUSY_CYCLES = 200_000_000


@pytest.fixture(scope="module")
def pair():
    with Processes() as processes:
        yield processes.founders(2)


@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_reads_after_the_callers_stream_and_has_written_before_it_returns(pair, is_strided, is_async):
    def work(group, value):
        with torch.cuda.stream(torch.cuda.Stream()):
            whole = torch.zeros(4096, 2048, device="cuda")
            tensor = whole.t()[:, ::2] if is_strided else whole
            torch.cuda._sleep(BUSY_CYCLES)
            tensor.fill_(value)
            if is_async:
                group.all_reduce(tensor, async_op=True).wait()
            else:
                group.all_reduce(tensor)
            return torch.cuda.default_stream().query(), tensor.eq(3).all().item()

    for _ in range(5):
        outcomes = together(work, pair, [1, 2])
        assert all(is_right for _, is_right in outcomes)
        # The worker that returns last finds nothing left on the stream that wrote the results.
        assert any(is_idle for is_idle, _ in outcomes)


def test_makes_founders_equal_and_keeps_their_state_on_the_device():
    def work(group, model):
        with torch.cuda.stream(torch.cuda.Stream()):
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(8, 64, device="cuda")).square().sum().backward()
                optimizer.step()
            for _ in range(3):
                group.sync_state(model, optimizer)
                optimizer.zero_grad()
                model(torch.randn(8, 64, device="cuda")).square().sum().backward()
                group.all_reduce_grads(model)
                optimizer.step()
            torch.cuda.current_stream().synchronize()
            return [model.state_dict(), optimizer.state_dict()["state"]]

    with Processes() as processes:
        groups = processes.founders(2)
        models = [torch.nn.Linear(64, 64, device="cuda") for _ in groups]
        torch.cuda.synchronize()
        torch.testing.assert_close(*together(work, groups, models), rtol=0, atol=0)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_hook_gives_the_gradients_to_a_backward_pass_on_a_side_stream(tmp_path, monkeypatch, is_sparse):
    def make():
        torch.manual_seed(0)
        layers = [torch.nn.Linear(512, 512) for _ in range(4)]
        return torch.nn.Sequential(torch.nn.Embedding(50, 512, sparse=is_sparse), *layers).cuda()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    with Processes() as processes, torch.cuda.stream(torch.cuda.Stream()):
        processes.callback(dist.destroy_process_group)
        group = processes.enter_context(ts.join(processes.group("--min-workers", 1), **LOOPBACK))
        hooked, plain = make(), make()
        ddp = torch.nn.parallel.DistributedDataParallel(hooked, bucket_cap_mb=1)
        ddp.register_comm_hook(group, ts.allreduce_hook)
        for step in range(4):
            for model in (ddp, plain):
                model.zero_grad()
                torch.cuda._sleep(BUSY_CYCLES)
                model(torch.arange(step, step + 9, device="cuda")).square().sum().backward()
            torch.testing.assert_close(*([p.grad.to_dense() for p in each.parameters()] for each in (hooked, plain)))
