"""A weight that has not arrived, as each of torch's ways of reading a tensor meets it."""

import copy
import ctypes
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from architectures import ARCHITECTURES, IDS
from peers import script, serving

import tensorswap.torch as ts
from tensorswap.torch._pending import Build, Pending, Values, fill

VALUES = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
LLAMA = ARCHITECTURES[0]


def pending_parameter(wait=lambda: None, values=VALUES):
    build = Build()
    tensor = Pending(Values(build, 0, wait, values.clone), values.shape, values.dtype, values.device)
    parameter = torch.nn.Parameter(tensor)
    build.is_over = True
    return parameter


def never():
    raise ts.TensorSwapError("UNREACHABLE", "the source has gone", True)


def saved(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


def from_cpp(function):
    """As C++ calls an operator, past `__torch_function__`."""

    def call(tensor):
        with torch._C.DisableTorchFunction():
            return function(tensor)

    return call


def under(mode):
    def call(tensor):
        with mode():
            return tensor * 1

    return call


def from_pointer(tensor):
    return torch.tensor((ctypes.c_float * 16).from_address(tensor.data_ptr())[:]).view(4, 4)


def as_data(tensor):
    other = torch.empty(0)
    other.data = tensor
    return other


READS = {
    "another's data": as_data,
    "operator": lambda t: torch.ones(4, 4) * t,
    "list argument": lambda t: torch.cat([t]),
    "data": lambda t: t.data,
    "detach": lambda t: t.detach(),
    "numpy": lambda t: torch.from_numpy(t.detach().numpy()),
    "tolist": lambda t: torch.tensor(t.tolist()),
    "pointer": from_pointer,
    "storage": lambda t: torch.empty(0).set_(t.untyped_storage()).view(4, 4),
    "as_tensor": lambda t: torch.as_tensor(t, dtype=torch.float64).float(),
    "new parameter": lambda t: torch.nn.Parameter(t.detach()),
    "subclass": lambda t: torch.Tensor._make_subclass(torch.Tensor, t),
    "deepcopy": copy.deepcopy,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "save": saved,
    "script": lambda t: torch.jit.CompilationUnit("def f(x):\n  return x * 1\n").f(t),
    "vmap": lambda t: torch.vmap(lambda row: row * t)(torch.ones(1, 4))[0],
    "inference mode": under(torch.inference_mode),
    "autocast": under(lambda: torch.autocast("cpu")),
    "C++ operator": from_cpp(lambda t: t * 1),
    "C++ alias": from_cpp(lambda t: t.detach()),
    "C++ copy": from_cpp(lambda t: torch.empty(4, 4).copy_(t)),
}


@pytest.mark.parametrize("name", READS)
def test_a_read_gets_the_values_or_the_error_of_the_fetch(name):
    parameter = pending_parameter()
    assert torch.equal(READS[name](parameter), VALUES)
    parameter.sum().backward()
    assert torch.equal(parameter.grad, torch.ones(4, 4))
    # TorchScript puts its own text in place of the error's.
    with pytest.raises((ts.TensorSwapError, RuntimeError), match=r"the source has gone|TorchScript interpreter"):
        READS[name](pending_parameter(never))


@pytest.mark.parametrize("read", [from_cpp(from_pointer), torch.utils.dlpack.to_dlpack])
def test_a_read_that_cannot_wait_raises_until_the_weight_is_here(read):
    parameter = pending_parameter()
    with pytest.raises(RuntimeError, match="data pointer"):
        read(parameter)
    fill(parameter)
    assert torch.equal(from_cpp(from_pointer)(parameter), VALUES)


def test_threads_that_wait_for_one_weight_all_get_it():
    arrived = threading.Event()
    parameter = pending_parameter(arrived.wait)
    with ThreadPoolExecutor(8) as pool:
        reads = [pool.submit(READS[name], parameter) for name in ("operator", "C++ operator") * 4]
        assert not any(read.done() for read in reads)
        arrived.set()
        assert all(torch.equal(read.result(), VALUES) for read in reads)


def linear(weight):
    module = torch.nn.Linear(4, 4, bias=False)
    module.weight = weight
    return module


def test_a_weight_that_ddp_holds_before_it_arrives_is_still_the_one_that_trains(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        modules = [linear(pending_parameter()), linear(torch.nn.Parameter(VALUES.clone()))]
        for module in modules:
            ddp = torch.nn.parallel.DistributedDataParallel(module, init_sync=False)
            # A gradient that went past the reducer would not be tripled.
            ddp.register_comm_hook(None, lambda _, bucket: done(bucket.buffer() * 3))
            optimizer = torch.optim.AdamW(ddp.parameters(), lr=0.1)
            for _ in range(2):
                optimizer.zero_grad()
                ddp(VALUES).square().sum().backward()
                optimizer.step()
        lazy, eager = (module.double().weight for module in modules)
        assert torch.equal(lazy, eager) and torch.equal(lazy.grad, eager.grad)
        assert torch.equal(copy.deepcopy(modules[0]).weight, eager)
    finally:
        dist.destroy_process_group()


def done(tensor):
    future = torch.futures.Future()
    future.set_result(tensor)
    return future


def test_a_model_can_be_compiled_before_its_weights_arrive(tmp_path):
    expected = LLAMA.make(1)
    expected.save_pretrained(tmp_path)
    with serving("share", tmp_path, "--max-upload", "100K") as share:
        compiled = torch.compile(ts.from_pretrained(share["ticket"], lazy=True), backend="eager")
        for _ in range(2):
            assert torch.equal(compiled(IDS).logits, expected(IDS).logits)


RANK = """
import sys, torch, torch.distributed as dist, tensorswap.torch as ts
ticket, folder, rank = sys.argv[1:]
model = ts.from_pretrained(ticket, lazy=True)
dist.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=2)
print(sum(type(each) is not torch.nn.Parameter for each in model.parameters()))
torch.nn.parallel.DistributedDataParallel(model)
torch.save(model.state_dict(), f"{folder}/{rank}.pt")
dist.barrier()
"""


def test_ddp_ranks_start_from_the_real_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    expected = LLAMA.make(1)
    expected.save_pretrained(tmp_path / "model")
    with (
        serving("share", tmp_path / "model") as share,
        script(RANK, share["ticket"], tmp_path, 0) as first,
        script(RANK, share["ticket"], tmp_path, 1) as second,
    ):
        assert (first.wait(), second.wait()) == (0, 0)
        assert int(first.stdout.read()) == len(list(expected.parameters()))
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected.state_dict(), rtol=0, atol=0)


def test_a_model_that_is_loaded_or_first_run_in_inference_mode_gives_the_same_outputs(tmp_path):
    expected = LLAMA.make(1)
    expected.save_pretrained(tmp_path)
    with serving("share", tmp_path) as share:
        outside = ts.from_pretrained(share["ticket"], lazy=True, dtype=torch.float64)
        with torch.inference_mode():
            inside = ts.from_pretrained(share["ticket"], lazy=True, dtype=torch.float64)
            assert torch.equal(inside(IDS).logits, expected.double()(IDS).logits)
            assert torch.equal(outside(IDS).logits, inside(IDS).logits)
    outside(IDS, labels=IDS).loss.backward()
    assert all(each.grad is not None for each in outside.parameters())
