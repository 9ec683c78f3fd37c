"""Trains a small transformer language model on several sites, each of which is a DDP or FSDP2 job.

    tensorswap group --min-workers 2 --ticket-file run.ticket &
    torchrun --standalone --nproc-per-node 2 examples/diloco.py @run.ticket --checkpoints site-a &
    torchrun --standalone --nproc-per-node 2 examples/diloco.py @run.ticket --checkpoints site-b

The text is TensorSwap's documentation, unless you give --text. Kill a site and start it again, or start a third: it
takes the state of the others. Stop them all and start them again, and they resume from their checkpoints. Every site
ends by printing the same digest of its weights. docs/guides/train-across-sites.md explains the options.
"""

import argparse
import hashlib
import os
import sys
from pathlib import Path

import tensorswap.torch as ts
import torch
import torch.distributed as dist
from language_model import HEADS, LanguageModel, Text, optimizer_for, validation_loss
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

DOCS = sorted((Path(__file__).resolve().parents[1] / "docs").rglob("*.md"))
SETTINGS = ("every", "fragments", "delay", "density", "outer_lr", "outer_momentum")


def train(args: argparse.Namespace, text: Text, device: torch.device) -> None:
    torch.manual_seed(0)
    model = LanguageModel(args.width, args.layers).to(device)
    wrapped = shard(model, device) if args.fsdp else nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    optimizer, schedule = optimizer_for(model, args.lr, args.steps)
    progress = {"step": 0}
    settings = {name: getattr(args, name) for name in SETTINGS}

    def report() -> None:
        loss = validation_loss(model, text.validation.to(device))
        if args.fsdp:
            model.reshard()  # FSDP2 keeps the root's parameters whole until a backward pass, and none follows here
        say(f"step {progress['step']}: validation loss {loss:.4f}, site {group.rank} of {group.size}")
        if diloco.last_round is not None:
            say(f"  last round: {diloco.last_round.metrics}")

    with ts.join(args.ticket, site=dist.group.WORLD, wait=args.wait) as group:
        diloco = ts.DiLoCo(group, model, optimizer, state=(schedule, progress), **settings)
        checkpoints = Checkpoints(args, progress, model=model, optimizer=optimizer, schedule=schedule, diloco=diloco)
        checkpoints.resume()
        with diloco:  # a site that comes late is given the others' weights, optimizer, schedule and progress here
            say(f"starting at step {progress['step']}")
            while progress["step"] < args.steps:
                # A site's rank changes when another site goes, so it is read anew for each batch.
                batch = text.batch(args.batch, progress["step"], group.rank, dist.get_rank())
                optimizer.zero_grad()
                wrapped(batch.to(device)).backward()
                optimizer.step()
                schedule.step()
                progress["step"] += 1
                if progress["step"] % args.report_every == 0 and progress["step"] < args.steps:
                    checkpoints.save()
                    report()
        report()

    weights = {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in model.state_dict().items()}
    weights = {name: tensor.cpu() for name, tensor in weights.items()}
    if args.output is not None and dist.get_rank() == 0:
        save_whole(weights, args.output)
    say(f"digest {hashlib.sha256(b''.join(tensor.numpy().tobytes() for tensor in weights.values())).hexdigest()}")


def shard(model: LanguageModel, device: torch.device) -> nn.Module:
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


class Checkpoints:
    """A file for each rank. The old ones stay until every rank has its new one, so a kill leaves a whole set."""

    def __init__(self, args: argparse.Namespace, progress: dict[str, int], **holders) -> None:
        self.folder, self.progress, self.holders = args.checkpoints, progress, holders
        self.layout = f"{dist.get_world_size()} {'FSDP2' if args.fsdp else 'DDP'} ranks"
        self.layout += f" with --width {args.width} --layers {args.layers}"

    def files(self) -> dict[int, Path]:
        return {int(path.name.split("-")[1]): path for path in self.folder.glob(f"step-*-rank-{dist.get_rank()}.pt")}

    def save(self) -> None:
        if self.folder is None:
            return
        step, states = self.progress["step"], {name: holder.state_dict() for name, holder in self.holders.items()}
        save_whole({"layout": self.layout, **states}, self.folder / f"step-{step}-rank-{dist.get_rank()}.pt")
        dist.barrier()
        for other, path in self.files().items():
            if other != step:
                path.unlink()

    def resume(self) -> None:
        if self.folder is None:
            return
        files, steps_of_ranks = self.files(), [set() for _ in range(dist.get_world_size())]
        dist.all_gather_object(steps_of_ranks, set(files))
        common = set.intersection(*steps_of_ranks)
        if not files:
            return
        # A file is read even if some rank has none, so that those of a smaller job are refused and not replaced.
        saved = torch.load(files[max(common or files)], map_location="cpu")
        if saved["layout"] != self.layout:
            sys.exit(f"{self.folder} was saved by {saved['layout']}, and this job has {self.layout}")
        if common:
            for name, holder in self.holders.items():
                holder.load_state_dict(saved[name])
            self.progress["step"] = max(common)


def save_whole(state: object, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"it must be 1 or more, and is {text}")
    return int(text)


def parse() -> tuple[argparse.Namespace, Text]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("ticket", help="the group's ticket, or @ and the name of its file")
    add("--text", type=Path, nargs="+", default=DOCS, metavar="FILE", help="plain text, in UTF-8 or UTF-16")
    add("--fsdp", action="store_true", help="shard the model with FSDP2, in place of DDP")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--checkpoints", type=Path, metavar="FOLDER", help="where this site saves and resumes; each needs its own")
    add("--output", type=Path, metavar="FILE", help="where to save the final weights")
    add("--steps", type=count, default=2000)
    add("--report-every", type=count, default=200, metavar="STEPS", help="how often to validate and to save")
    add("--batch", type=count, default=8, help="rows of text in each rank's step")
    add("--width", type=count, default=64)
    add("--layers", type=count, default=2)
    add("--lr", type=float, default=0.006)
    add("--wait", default="10m", help="how long to wait for enough sites")
    add = parser.add_argument_group("as in ts.DiLoCo").add_argument
    add("--every", type=int, default=50)
    add("--fragments", type=int, default=1)
    add("--delay", type=int, default=0)
    add("--density", type=float, default=1.0)
    # The defaults of 0.7 and 0.9 overshoot on a run as short as this one.
    add("--outer-lr", type=float, default=1.0)
    add("--outer-momentum", type=float, default=0.5)
    args = parser.parse_args()
    if args.width % HEADS:
        parser.error(f"--width must be a multiple of {HEADS}")
    try:
        return args, Text(args.text)
    except (OSError, ValueError) as error:
        parser.error(str(error))


def main() -> None:
    args, text = parse()
    if "LOCAL_RANK" not in os.environ:
        sys.exit("start each site with torchrun, as --help shows")
    device = torch.device("cpu")
    if args.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")  # this site's ranks only
    train(args, text, device)
    dist.barrier()  # a process can abort if it exits while Gloo's threads still hold the last collective's tensors
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
