"""One rank of a job that publishes. Arguments: the rank, the number of ranks, a folder, and the names of the cases.

Every rank runs every case, and rank 0 follows the channel as well. A case's name is printed once it has passed.
"""

import os
import signal
import sys
import weakref
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peers import children
from saved_folders import assert_same_folder
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tensorswap.torch as ts
from tensorswap.torch._sources import TensorStream

RANK, SIZE, FOLDER = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
LAST = SIZE - 1
SMALL = {"a": torch.ones(2)}


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def assert_same_everywhere(value):
    values = [None] * SIZE
    dist.all_gather_object(values, value)
    assert values == [value] * SIZE


def publish(source, **options):
    """Gives rank 0 the update."""
    published = publisher.publish(source, **options)
    assert_same_everywhere(published)
    return follower.next(at_least=published.version) if RANK == 0 else None


def assert_published(source, expected, **options):
    if update := publish(source, **options):
        torch.testing.assert_close(dict(update.tensors()), dict(expected), rtol=0, atol=0)


def small_model():
    """Its last layer has fewer rows than there are ranks."""
    torch.manual_seed(0)
    linear = torch.nn.Linear
    return torch.nn.Sequential(linear(5, 14), linear(14, 7), torch.nn.BatchNorm1d(7), linear(7, 1))


def placements():
    expected, state = {"plain": seeded(3)}, {"plain": seeded(3)}
    backwards = DeviceMesh("cpu", list(range(SIZE))[::-1])
    for shape in [(7, 5), (1, 4), (0, 3), (2, 1, 5), (1,)]:
        for placement in [Replicate(), *map(Shard, range(len(shape)))]:
            for order, each in (("forwards", mesh), ("backwards", backwards)):
                name = f"{shape} {placement} {order}"
                expected[name] = seeded(*shape)
                state[name] = distribute_tensor(expected[name], each, [placement], src_data_rank=None)
    for dim, length in ((0, 4 * SIZE), (1, 7)):
        name, strided = f"strided {dim}", [_StridedShard(dim, split_factor=2)]
        expected[name] = seeded(length, length)
        state[name] = distribute_tensor(expected[name], mesh, strided, src_data_rank=None)
    for dtype in (torch.bool, torch.int64, torch.float8_e4m3fn):
        expected[str(dtype)] = seeded(2 * SIZE, 3).to(dtype)
        state[str(dtype)] = DTensor.from_local(expected[str(dtype)].chunk(SIZE)[RANK], mesh, [Shard(0)])
    expected["scalar"], state["scalar"] = torch.tensor(2.0), DTensor.from_local(torch.tensor(2.0), mesh)
    for reduction in ("sum", "avg", "max", "min", "product"):
        state[reduction] = DTensor.from_local(torch.arange(6.0).view(2, 3) * (RANK - 0.5), mesh, [Partial(reduction)])
        expected[reduction] = state[reduction].full_tensor()
    assert_published(state, expected)
    with torch.inference_mode():
        halved = {name: each.half() if each.dtype == torch.float32 else each for name, each in expected.items()}
        assert_published(state, halved, dtype=torch.float16)


def fsdp():
    for options in ({}, {"offload_policy": CPUOffloadPolicy(pin_memory=False)}, {"reshard_after_forward": False}):
        model = small_model().eval()
        for part in (model[0], model[3], model):
            fully_shard(part, mesh=mesh, **options)
        if "offload_policy" not in options:
            # This leaves some parameters gathered.
            model(seeded(2, 5))
        assert_published(model, small_model().state_dict())
    assert_published(model.state_dict(), small_model().state_dict())
    model.register_buffer("later", torch.arange(3))
    wrapped = torch.compile(model, backend="eager") if os.environ.get("LONG_TESTS") else model
    assert_published(wrapped, small_model().state_dict() | {"later": torch.arange(3)})


def two_dimensions():
    grid = init_device_mesh("cpu", (2, SIZE // 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel(), "3": ColwiseParallel()}
    parallel = parallelize_module(small_model(), grid["tensor"], plan)
    assert_published(parallel, small_model().state_dict())
    fully_shard(parallel, mesh=grid["data"])
    assert "Strided" in type(parallel[0].weight.placements[0]).__name__
    assert_published(parallel, small_model().state_dict())
    assert_published(fully_shard(small_model(), mesh=grid), small_model().state_dict())
    state = {
        str(each): distribute_tensor(seeded(7, 5), grid, each, src_data_rank=None)
        for each in ([Shard(0), Shard(1)], [Shard(1), Shard(1)], [Shard(1), Replicate()])
    }
    expected = dict.fromkeys(state, seeded(7, 5))
    state["partial"] = DTensor.from_local(torch.full((2, 3), float(RANK)), grid, [Partial(), Shard(1)])
    assert_published(state, expected | {"partial": state["partial"].full_tensor()})


def transformers_models():
    import peft
    from architectures import ARCHITECTURES

    by_name = {each.class_name: each for each in ARCHITECTURES}
    lora = {"r": 2, "target_modules": ["q_proj"], "use_dora": True, "init_lora_weights": False}

    def make(name, has_adapter):
        model = by_name[name].make(1)
        return peft.get_peft_model(model, peft.LoraConfig(**lora, modules_to_save=["norm"])) if has_adapter else model

    tied, experts = "Qwen2ForCausalLM", "MixtralForCausalLM"
    for at, case in enumerate(
        [(tied, True), (tied, False), (experts, False), ("LlavaForConditionalGeneration", False)]
    ):
        model = make(*case)
        for part in [*model.modules()][::-1]:
            if part is model or type(part).__name__.endswith(("DecoderLayer", "VisionModel")):
                fully_shard(part, mesh=mesh)
        if update := publish(model):
            (make(*case).merge_and_unload() if case[1] else make(*case)).save_pretrained(FOLDER / f"saved-{at}")
            assert_same_folder(update.path, FOLDER / f"saved-{at}")


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made in the block have held at one time."""

    def __init__(self, earlier):
        super().__init__()
        self.peak = 0
        self._sizes = {each.untyped_storage().data_ptr(): 0 for each in earlier}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if type(each) is torch.Tensor):
            if storage.data_ptr() not in self._sizes:
                self._sizes[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, storage.data_ptr())
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def memory():
    model = fully_shard(torch.nn.Sequential(*(torch.nn.Linear(128, 120, bias=False) for _ in range(12))), mesh=mesh)
    whole_bytes = 128 * 120 * torch.bfloat16.itemsize
    with PeakMemory(each.to_local() for each in model.parameters()) as used:
        publisher.publish(model, dtype=torch.bfloat16)
    # Rank 0 holds one whole tensor, and each rank its own shard of it, all already cast. Gloo's thread may be slow to
    # let go of the tensors of the collective before.
    least = whole_bytes // SIZE + (whole_bytes if RANK == 0 else 0)
    assert least <= used.peak <= 2 * least + 8192, (least, used.peak)


@contextmanager
def fails_everywhere(cause, error=ts.TensorSwapError):
    with pytest.raises(error, match=cause):
        yield
    assert_published(SMALL, SMALL)


def only_on(rank, context):
    return context if rank == RANK else nullcontext()


def errors():
    state = {name: distribute_tensor(seeded(6, 5), mesh, [Shard(0)]) for name in "abc"}
    for rank in (0, LAST):
        with fails_everywhere("metadata"):
            publisher.publish(state, metadata={"step": object() if rank == RANK else 1})
    with fails_everywhere("number"):
        publisher.publish(state, number=-1)
    with fails_everywhere(f"d is absent on rank 0, and .* on rank {LAST}"):
        publisher.publish(state | (dict(d=state["a"]) if RANK == LAST else {}))
    with fails_everywhere(r"a is torch.float32 \[1\] on rank 0, and torch.float32 \[2\] on rank 1"):
        publisher.publish({"a": torch.ones(RANK + 1)})
    with fails_everywhere("another order"):
        publisher.publish(dict(sorted(state.items(), reverse=RANK == LAST)))
    with fails_everywhere("the call is publish on rank 0, and wait_applied on rank 1"):
        publisher.wait_applied(1) if RANK else publisher.publish(state)
    with fails_everywhere("the local shard of b is"):
        local = torch.ones(5 if RANK == LAST else 2)
        odd = DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size([2 * SIZE]), stride=(1,))
        publisher.publish(state | {"b": odd})
    with fails_everywhere("missing"):
        publisher.publish(FOLDER / "missing")
    with fails_everywhere("DISK_FULL"), only_on(0, disk_that_fills()):
        publisher.publish(state)
    own_error = KeyboardInterrupt if RANK == LAST else ts.TensorSwapError
    cause = None if RANK == LAST else f"on rank {LAST}: KeyboardInterrupt"
    with fails_everywhere(cause, own_error), only_on(LAST, ctrl_c_before("broadcast_object_list")):
        publisher.wait_applied(1, followers=2, timeout=None)
    with fails_everywhere(cause, own_error), only_on(LAST, ctrl_c_before("all_to_all_single")):
        publisher.publish(state)
    if RANK == 0:
        with ts.Publisher("alone") as alone, pytest.raises(ts.TensorSwapError, match=r"DTensor.*process_group="):
            alone.publish(state)
    with fails_everywhere("a channel's name"):
        ts.Publisher("no spaces", process_group=dist.group.WORLD)


def ctrl_c_before(collective):
    """The worst moment, since the other ranks are already on their way into the collective."""
    real = getattr(dist, collective)

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        return real(*args)

    return mock.patch.object(dist, collective, interrupted)


@contextmanager
def disk_that_fills():
    """The header and the first tensor fit."""
    real, room = os.pwrite, iter(range(2))

    def pwrite(*args):
        if next(room, None) is None:
            raise OSError(28, os.strerror(28))
        return real(*args)

    with mock.patch("os.pwrite", pwrite):
        yield


def dead_peer():
    ticket = publisher.ticket
    if RANK == 0:
        os.kill(peer_pid, signal.SIGKILL)
    with fails_everywhere("has ended"):
        publisher.publish(SMALL)
    assert publisher.ticket == ticket


def control():
    version = publisher.publish(SMALL).version
    with pytest.raises(ts.TensorSwapError, match="TIMEOUT"):
        publisher.wait_applied(version, timeout=0.1)
    if RANK == 0:
        follower.next(at_least=version).mark_applied()
    publisher.wait_applied(version, followers=1)
    statuses = publisher.followers
    assert [each.applied for each in statuses] == [version]
    assert_same_everywhere(statuses)
    # Each rank reads them alone, while the others are in a collective of their own.
    for reader in range(SIZE):
        assert reader != RANK or publisher.followers == statuses
        dist.barrier()
    closed = ts.Publisher("closed", process_group=dist.group.WORLD)
    if RANK == 0:
        closed.close()
    dist.barrier()
    with pytest.raises(ts.TensorSwapError, match="CLOSED"):
        closed.followers  # noqa: B018
    closed.close()


def stream():
    state = {name: distribute_tensor(seeded(4, 3), mesh, [Shard(0)]) for name in "abc"}

    def source(shape):
        specs = [(f"_orig_mod.{name}", torch.float32, shape) for name in state]
        return TensorStream(specs, ((f"_orig_mod.{name}", each.full_tensor()) for name, each in state.items()))

    with fails_everywhere("announced as"):
        publisher.publish(source((3, 4)))
    assert_published(source((4, 3)), dict.fromkeys(state, seeded(4, 3).half()), dtype=torch.float16)


torch.set_num_threads(1)
dist.init_process_group("gloo", f"file://{FOLDER}/store", timedelta(seconds=120), SIZE, RANK)
mesh = init_device_mesh("cpu", (SIZE,))
with ts.Publisher("ranks", process_group=dist.group.WORLD) as publisher:
    assert_same_everywhere(publisher.ticket)
    peers = children(os.getpid())
    assert len(peers) == (RANK == 0)
    peer_pid = peers[0] if peers else None
    with ts.follow(publisher.ticket, dir=FOLDER / "followed") if RANK == 0 else nullcontext() as follower:
        for case in sys.argv[4:]:
            globals()[case]()
            print(case, flush=True)
        dist.barrier()
dist.destroy_process_group()
