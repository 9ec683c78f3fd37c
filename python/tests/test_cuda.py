"""Weights on a CUDA device, each against the CPU's result."""

import pytest
import torch
import torch.distributed as dist
from peers import serving
from safetensors.torch import save_file

import tensorswap.torch as ts
from tensorswap._copying import BATCH_BYTES
from tensorswap.torch._dtypes import DTYPES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA device")

# About a tenth of a second, for which a stream's later work has to wait.
BUSY_CYCLES = 200_000_000


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def noise(size, seed):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    sizes = [0, 1, BATCH_BYTES - 1, BATCH_BYTES, BATCH_BYTES + 1, 10 * BATCH_BYTES + 3, *[BATCH_BYTES] * 24]
    tensors = {f"layers.{at}.w": noise(size, at) for at, size in enumerate(sizes)}
    tensors |= {name: noise(64, 0).view(4, 16).view(DTYPES[name]) for name in ("BF16", "F16", "F64", "F8_E4M3", "I32")}
    tensors |= {"scalar": torch.tensor(1.5), "none": torch.ones(0, 3)}
    folder = tmp_path_factory.mktemp("awkward")
    save_file(tensors, folder / "model.safetensors")
    with serving("share", folder) as share:
        yield share["ticket"], tensors


def test_streams_and_slices_reach_the_device_bit_for_bit(awkward):
    ticket, tensors = awkward
    streamed = dict(ts.iter_weights(ticket, device="cuda"))
    assert all(each.is_cuda for each in streamed.values())
    assert {name: bits(each) for name, each in streamed.items()} == {name: bits(each) for name, each in tensors.items()}
    with ts.open(ticket, device=0) as weights:
        part = weights.tensor("BF16", slice=(1, 2, 5))
        assert part.is_cuda and bits(part) == bits(tensors["BF16"][:, 2:5])
        assert not weights.tensor("BF16", device="cpu").is_cuda


@pytest.mark.parametrize("is_side_stream", [False, True])
def test_a_dropped_tensor_is_not_overwritten_while_a_kernel_has_yet_to_read_it(awkward, is_side_stream):
    ticket, tensors = awkward
    copies = {}
    with torch.cuda.stream(torch.cuda.Stream() if is_side_stream else None):
        for name, tensor in ts.iter_weights(ticket, device="cuda", tensors="layers.*"):
            torch.cuda._sleep(BUSY_CYCLES // 4)
            copies[name] = tensor.clone()
        assert len(copies) == 30 and all(bits(copy) == bits(tensors[name]) for name, copy in copies.items())


@pytest.mark.parametrize("name", ["Llama", "Qwen2", "Mixtral", "Mamba2"])
def test_from_pretrained_gives_the_model_that_a_load_and_a_move_give(name, tmp_path):
    from architectures import ARCHITECTURES, IDS

    [architecture] = [each for each in ARCHITECTURES if each.class_name == f"{name}ForCausalLM"]
    architecture.make(1).save_pretrained(tmp_path)
    with serving("share", tmp_path) as share:
        for dtype in (torch.float32, torch.bfloat16):
            ordinary = architecture.model_class.from_pretrained(tmp_path, dtype=dtype).cuda()
            for lazy in (False, True):
                model = ts.from_pretrained(share["ticket"], device="cuda", dtype=dtype, lazy=lazy)
                assert lazy or {type(each) for each in model.parameters()} == {torch.nn.Parameter}
                assert {each.device for each in [*model.parameters(), *model.buffers()]} == {ordinary.device}
                assert len(list(model.parameters())) == len(list(ordinary.parameters()))
                with torch.cuda.stream(torch.cuda.Stream()):
                    assert torch.equal(model(IDS.cuda()).logits, ordinary(IDS.cuda()).logits)
                torch.testing.assert_close(model.state_dict(), ordinary.state_dict(), rtol=0, atol=0)


def test_a_lazy_model_trains_under_ddp_on_nccl(tmp_path, monkeypatch):
    from architectures import ARCHITECTURES, IDS

    ordinary = ARCHITECTURES[0].make(1)
    ordinary.save_pretrained(tmp_path / "model")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with serving("share", tmp_path / "model", "--max-upload", "100K") as share:
            lazy = ts.from_pretrained(share["ticket"], device="cuda", lazy=True)
            for model in (torch.nn.parallel.DistributedDataParallel(lazy), ordinary.cuda()):
                model(IDS.cuda(), labels=IDS.cuda()).loss.backward()
                torch.optim.SGD(model.parameters(), lr=0.5).step()
        torch.testing.assert_close(lazy.state_dict(), ordinary.state_dict())
    finally:
        dist.destroy_process_group()


def net(seed):
    torch.manual_seed(seed)
    layers = [torch.nn.Conv2d(256, 256, 3), torch.nn.BatchNorm2d(256), torch.nn.Conv2d(256, 512, 5)]
    return torch.nn.Sequential(*layers).to(memory_format=torch.channels_last)


def test_publishes_from_the_device_and_applies_onto_it_for_every_stream(tmp_path):
    with ts.Publisher("cuda") as publisher, ts.follow(publisher.ticket, dir=tmp_path) as follower:
        with torch.cuda.stream(torch.cuda.Stream()):
            trainer = net(1).cuda()
            torch.cuda._sleep(BUSY_CYCLES)
            trainer[0].weight.data.mul_(2)
            publisher.publish(trainer.state_dict())
        update, expected = next(follower), net(1)
        expected[0].weight.data.mul_(2)
        live, busy = net(2).to("cuda", torch.bfloat16), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(busy):
            torch.cuda._sleep(BUSY_CYCLES)
            update.apply_to(live)
        assert busy.query()
        torch.testing.assert_close(live.cpu().state_dict(), expected.bfloat16().state_dict(), rtol=0, atol=0)

        publisher.publish(net(3).state_dict() | {"1.more": torch.ones(1)})
        with pytest.raises(ts.TensorSwapError, match=r"adds 1\.more"):
            next(follower).apply_to(live.cuda())
        torch.testing.assert_close(live.cpu().state_dict(), expected.state_dict(), rtol=0, atol=0)
