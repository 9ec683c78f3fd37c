"""Weights on a CUDA device, each against the CPU's result. It uses unittest, because test:gpu needs only torch."""

import os
import tempfile
import unittest
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from peers import COMMAND, daemon_with, serving

import tensorswap.torch as ts
from tensorswap._copying import BATCH_BYTES
from tensorswap.torch._channel_files import PIECE_BYTES, write_file
from tensorswap.torch._dtypes import DTYPES

# About a tenth of a second, for which a stream's later work has to wait.
BUSY_CYCLES = 200_000_000
# With a peer option, a call starts a child, which fetches from the daemon as from any peer.
SOURCES = {"the daemon's files": {}, "a peer": {"listen": "127.0.0.1:0"}}


def noise(size, seed):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def is_same(a, b):
    bits = (each.cpu().contiguous().reshape(-1).view(torch.uint8) for each in (a, b))
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*bits)


@unittest.skipUnless(torch.cuda.is_available(), "it needs a CUDA device")
class OnCuda(unittest.TestCase):
    """Every peer stays on loopback, and away from the user's own home and daemon."""

    def setUp(self):
        self.stack = ExitStack()
        self.addCleanup(self.stack.close)
        # /tmp may be a tmpfs, whose files a client does not read by itself.
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        self.model = self.folder / "model"
        self.model.mkdir()
        peer = {"BIN": COMMAND, "HOME": str(self.folder / "home"), "LISTEN": "127.0.0.1:0", "LANE_PORT": "0"}
        variables = {f"TENSORSWAP_{name}": value for name, value in peer.items()}
        self.stack.enter_context(mock.patch.dict(os.environ, variables, NCCL_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1"))
        os.environ.pop("TENSORSWAP_SOCKET", None)

    def assert_same(self, got, expected):
        self.assertEqual(got.keys(), expected.keys())
        self.assertEqual([name for name in expected if not is_same(got[name], expected[name])], [])


class TestStreams(OnCuda):
    def setUp(self):
        super().setUp()
        sizes = [0, 1, BATCH_BYTES - 1, BATCH_BYTES, BATCH_BYTES + 1, 20 * BATCH_BYTES + 3, *[BATCH_BYTES] * 24]
        self.layers = {f"layers.{at}.w": noise(size, at) for at, size in enumerate(sizes)}
        kinds = {name: noise(64, 0).view(4, 16).view(DTYPES[name]) for name in ("BF16", "F16", "F64", "F8_E4M3", "I32")}
        self.tensors = self.layers | kinds | {"scalar": torch.tensor(1.5), "none": torch.ones(0, 3)}
        write_file(self.model / "model.safetensors", self.tensors)
        self.ticket = self.stack.enter_context(daemon_with(self.model))

    def test_streams_and_slices_reach_the_device_bit_for_bit(self):
        for source, options in SOURCES.items():
            with self.subTest(source):
                streamed = dict(ts.iter_weights(self.ticket, device="cuda", **options))
                self.assertTrue(all(each.is_cuda for each in streamed.values()))
                self.assert_same(streamed, self.tensors)
                with ts.open(self.ticket, device=0, **options) as weights:
                    part = weights.tensor("BF16", slice=(1, 2, 5))
                    self.assertTrue(part.is_cuda and is_same(part, self.tensors["BF16"][:, 2:5]))
                    self.assertFalse(weights.tensor("BF16", device="cpu").is_cuda)

    def test_a_dropped_tensor_is_not_overwritten_while_a_kernel_has_yet_to_read_it(self):
        for (source, options), stream in product(SOURCES.items(), (None, torch.cuda.Stream())):
            with self.subTest(source, stream=stream), torch.cuda.stream(stream):
                copies = {}
                for name, tensor in ts.iter_weights(self.ticket, device="cuda", tensors="layers.*", **options):
                    torch.cuda._sleep(BUSY_CYCLES // 4)
                    copies[name] = tensor.clone()
                self.assert_same(copies, self.layers)


@unittest.skipUnless(find_spec("transformers"), "it needs transformers")
class TestPretrained(OnCuda):
    def test_gives_the_model_that_a_load_and_a_move_give(self):
        from architectures import ARCHITECTURES, IDS

        for name in ("Llama", "Qwen2", "Mixtral", "Mamba2"):
            [architecture] = [each for each in ARCHITECTURES if each.class_name == f"{name}ForCausalLM"]
            architecture.make(1).save_pretrained(self.model / name)
            with serving("share", self.model / name) as share:
                for dtype, lazy in product((torch.float32, torch.bfloat16), (False, True)):
                    with self.subTest(name, dtype=dtype, lazy=lazy):
                        ordinary = architecture.model_class.from_pretrained(self.model / name, dtype=dtype).cuda()
                        model = ts.from_pretrained(share["ticket"], device="cuda", dtype=dtype, lazy=lazy)
                        self.assertTrue(lazy or {type(each) for each in model.parameters()} == {torch.nn.Parameter})
                        devices = {each.device for each in [*model.parameters(), *model.buffers()]}
                        self.assertEqual(devices, {ordinary.device})
                        self.assertEqual(len(list(model.parameters())), len(list(ordinary.parameters())))
                        with torch.cuda.stream(torch.cuda.Stream()):
                            self.assertTrue(torch.equal(model(IDS.cuda()).logits, ordinary(IDS.cuda()).logits))
                        self.assert_same(model.state_dict(), ordinary.state_dict())

    def test_the_automatic_device_places_a_model_as_transformers_does(self):
        from architectures import ARCHITECTURES, IDS

        if find_spec("accelerate") is None:
            self.skipTest("it needs accelerate")
        made = ARCHITECTURES[0].make(1)
        made.save_pretrained(self.model)
        half = {0: made.get_memory_footprint() * 3 // 4, "cpu": "1GB"}
        for lazy, more in product((False, True), ({}, {"max_memory": half})):
            with self.subTest(lazy=lazy, **more):
                ordinary = type(made).from_pretrained(self.model, device_map="auto", **more)
                model = ts.from_pretrained(self.model, device="auto", lazy=lazy, model_kwargs=more)
                devices = [[each.device for each in one.parameters()] for one in (model, ordinary)]
                self.assertEqual(*devices)
                self.assertTrue(torch.equal(model(IDS.cuda()).logits, ordinary(IDS.cuda()).logits))

    def test_a_lazy_model_trains_under_ddp_on_nccl(self):
        from architectures import ARCHITECTURES, IDS

        ordinary = ARCHITECTURES[0].make(1)
        ordinary.save_pretrained(self.model)
        dist.init_process_group("nccl", f"file://{self.folder}/store", rank=0, world_size=1)
        self.addCleanup(dist.destroy_process_group)
        with serving("share", self.model, "--max-upload", "100K") as share:
            lazy = ts.from_pretrained(share["ticket"], device="cuda", lazy=True)
            for model in (torch.nn.parallel.DistributedDataParallel(lazy), ordinary.cuda()):
                model(IDS.cuda(), labels=IDS.cuda()).loss.backward()
                torch.optim.SGD(model.parameters(), lr=0.5).step()
        torch.testing.assert_close(lazy.state_dict(), ordinary.state_dict())


def net(seed):
    torch.manual_seed(seed)
    layers = [torch.nn.Conv2d(256, 256, 3), torch.nn.BatchNorm2d(256), torch.nn.Conv2d(256, 512, 5)]
    return torch.nn.Sequential(*layers).to(memory_format=torch.channels_last)


class TestUpdates(OnCuda):
    def test_a_large_tensor_leaves_the_device_in_pieces(self):
        expected = {"whole": noise(3 * PIECE_BYTES + 1, 0), "turned": noise(8 * PIECE_BYTES, 1).view(4096, -1).T}
        state = {name: tensor.cuda() for name, tensor in expected.items()}
        with ts.Publisher("cuda") as publisher, ts.follow(publisher.ticket, dir=self.model) as follower:
            torch.cuda.reset_peak_memory_stats()
            publisher.publish(state)
            self.assertLessEqual(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(), 2 * PIECE_BYTES)
            self.assert_same(dict(next(follower).tensors()), expected)

    def test_publishes_from_the_device_and_applies_onto_it_for_every_stream(self):
        with ts.Publisher("cuda") as publisher, ts.follow(publisher.ticket, dir=self.model) as follower:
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
            self.assertTrue(busy.query())
            self.assert_same(live.state_dict(), expected.bfloat16().state_dict())

            publisher.publish(net(3).state_dict() | {"1.more": torch.ones(1)})
            with self.assertRaisesRegex(ts.TensorSwapError, r"adds 1\.more"):
                next(follower).apply_to(live)
            self.assert_same(live.state_dict(), expected.state_dict())
