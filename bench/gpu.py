"""Weights and gradients on a CUDA device, each beside what torch does, and safetensors if it is installed.

docs/reference/benchmarks.md has the method.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import tensorswap.torch as ts
import torch
import torch.distributed as dist
from tensorswap.torch._channel_files import write_file

try:
    from safetensors.torch import load_file
except ImportError:
    load_file = None

COMMAND = str(Path(__file__).resolve().parents[1] / "bin" / "tensorswap.js")
ROUNDS = int(os.environ.get("BENCH_ROUNDS", "3"))
# A layer of bf16 has 32 MiB, and the model 2 GiB.
WIDTH, LAYERS = 4096, 64
STEPS = 12


def take_turns(title: str, contestants: dict[str, Callable[[], object]]) -> None:
    """The first round warms up, and is not counted."""
    contestants = {name: each for name, each in contestants.items() if load_file or "safetensors" not in name}
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(ROUNDS + 1):
        for name, contestant in contestants.items():
            started = time.perf_counter()
            contestant()
            torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - started)
    print(f"\n{title}")
    for name, (_, *counted) in seconds.items():
        print(f"  {name:52} {statistics.median(counted):6.2f} s  ({' '.join(f'{each:.2f}' for each in counted)})")


@contextmanager
def serving(*args: str) -> Iterator[str]:
    """Runs a command, and gives its ticket. A daemon has none."""
    with subprocess.Popen([COMMAND, "--json", *args], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout is not None
            yield next(e.get("ticket") for e in map(json.loads, process.stdout) if "ticket" in e or e["event"] == "ready")
        finally:
            process.terminate()


def network(layers: int, dtype: torch.dtype) -> torch.nn.Module:
    linears = (torch.nn.Linear(WIDTH, WIDTH, bias=False, device="cuda", dtype=dtype) for _ in range(layers))
    return torch.nn.ModuleDict({"layers": torch.nn.Sequential(*linears)})


def weights(folder: Path, model: torch.nn.Module) -> None:
    def load(ticket: str) -> dict[str, torch.Tensor]:
        return dict(ts.iter_weights(ticket, device="cuda"))

    with serving("share", str(folder)) as ticket:
        torch.testing.assert_close(load(ticket), dict(model.state_dict()), rtol=0, atol=0)
        take_turns(
            "2 GiB onto the device, from a peer on loopback",
            {
                "iter_weights": lambda: load(ticket),
                "the same to the host, and .cuda() on each": lambda: [t.cuda() for _, t in ts.iter_weights(ticket)],
            },
        )
    with serving("daemon"):
        ticket = json.loads(subprocess.check_output([COMMAND, "--json", "add", folder]).splitlines()[-1])["ticket"]
        torch.testing.assert_close(load(ticket), dict(model.state_dict()), rtol=0, atol=0)
        take_turns(
            "2 GiB onto the device, from the page cache",
            {
                "iter_weights from this host's daemon": lambda: load(ticket),
                "torch.load": lambda: torch.load(folder.with_suffix(".pt"), map_location="cuda", mmap=True),
                "safetensors": lambda: load_file(folder / "model.safetensors", device="cuda"),
            },
        )


def updates(folder: Path, model: torch.nn.Module) -> None:
    with ts.Publisher("bench") as publisher, ts.follow(publisher.ticket) as follower:
        publisher.publish(folder)
        update = next(follower)
        saved, file = torch.load(folder.with_suffix(".pt"), mmap=True), folder / "model.safetensors"
        model.get_parameter("layers.0.weight").data.zero_()
        update.apply_to(model)
        assert all(torch.equal(tensor.cpu(), saved[name]) for name, tensor in model.state_dict().items())
        take_turns(
            "2 GiB into a live model on the device",
            {
                "apply_to": lambda: update.apply_to(model),
                "load_state_dict of mapped tensors": lambda: model.load_state_dict(saved),
                "safetensors and load_state_dict": lambda: model.load_state_dict(load_file(file)),
            },
        )


def rank_main(rank: int, store: str, ticket: str) -> None:
    """Two ranks share the device, which NCCL does not allow."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    with ts.join(ticket) as group:
        hooked, plain = (torch.nn.parallel.DistributedDataParallel(network(2, torch.float32)["layers"]) for _ in "12")
        hooked.register_comm_hook(group, ts.allreduce_hook)
        batch = torch.randn(64, WIDTH, device="cuda")

        def steps(ddp: torch.nn.Module) -> None:
            for _ in range(STEPS):
                ddp.zero_grad()
                ddp(batch).sum().backward()

        sys.stdout = sys.stdout if rank == 0 else open(os.devnull, "w")  # noqa: SIM115 (it lasts as long as the rank)
        contestants = {"allreduce_hook": lambda: steps(hooked), "Gloo": lambda: steps(plain)}
        take_turns(f"{STEPS} DDP steps of 2 ranks on loopback, with 128 MiB of gradients", contestants)
    dist.destroy_process_group()


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, torch {torch.__version__}")
    # /tmp may be a tmpfs, whose files a client does not read by itself.
    with tempfile.TemporaryDirectory(prefix="tensorswap-bench-", dir="/var/tmp") as scratch:
        peer = {"BIN": COMMAND, "HOME": f"{scratch}/home", "LISTEN": "127.0.0.1:0", "LANE_PORT": "0", "COMPRESS": "off"}
        os.environ.update({f"TENSORSWAP_{name}": value for name, value in peer.items()}, GLOO_SOCKET_IFNAME="lo")
        os.environ.pop("TENSORSWAP_SOCKET", None)
        torch.manual_seed(0)
        folder, model = Path(scratch, "model"), network(LAYERS, torch.bfloat16)
        folder.mkdir()
        write_file(folder / "model.safetensors", model.state_dict())
        torch.save({name: tensor.cpu() for name, tensor in model.state_dict().items()}, folder.with_suffix(".pt"))
        weights(folder, model)
        updates(folder, model)
        with serving("group") as ticket:
            torch.multiprocessing.spawn(rank_main, (f"{scratch}/store", ticket), nprocs=2)


if __name__ == "__main__":
    main()
