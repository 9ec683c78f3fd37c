"""One worker of bench/wan.js. It times averages by one library, and checks each result. Usage: worker.py JOB

A library is a module beside this file with a context manager `join(job, tensor)`. That yields a function which
prepares a round on a wire, "exact" or "int8". What it returns is timed: a function that averages the tensor in place,
and returns how many workers were counted.
"""

import importlib
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch

# The error's root mean square, where the inputs' is 1. An average that lacks one worker is off by 0.25.
MOST_ERROR = {"exact": 1e-6, "int8": 0.05}


def say(event: str, **fields: object) -> None:
    print(json.dumps({"event": event, **fields}), flush=True)


def line_up(job: SimpleNamespace, name: str, ranks: range) -> None:
    """Waits for the others by way of files, so that all start together and no library's traffic is involved."""
    Path(job.folder, f"{name}-{job.rank}").touch()
    for rank in ranks:
        while not Path(job.folder, f"{name}-{rank}").exists():
            time.sleep(0.005)


def main(job: SimpleNamespace) -> None:
    torch.set_num_threads(1)  # as torchrun does
    inputs = [torch.randn(job.elements, generator=torch.Generator().manual_seed(rank)) for rank in range(job.workers)]
    tensor = torch.empty(job.elements)
    # Only the last rank is ever lost.
    ranks = range(job.workers)
    with importlib.import_module(f"with_{job.library}").join(job, tensor) as prepare:
        for number, wire in enumerate(job.wires):
            # No two rounds in a row have the same result, so a stale one cannot pass.
            sign = (-1) ** number
            torch.mul(inputs[job.rank], sign, out=tensor)
            average = prepare(wire)
            line_up(job, f"start-{number}", ranks)
            started_at = time.monotonic()
            say("started", number=number)
            ranks = range(average())
            ended_at = time.monotonic()
            line_up(job, f"end-{number}", ranks)
            expected = sum(inputs[rank] for rank in ranks).mul_(sign / len(ranks))
            error = expected.sub_(tensor).square_().mean().sqrt().item()
            outcome = {"counted": len(ranks), "error": repr(error), "isRight": error <= MOST_ERROR[wire]}
            say("round", number=number, startedAt=started_at, endedAt=ended_at, **outcome)
            time.sleep(max(0, ended_at + job.pauseSeconds - time.monotonic()))
        line_up(job, "done", ranks)


main(SimpleNamespace(**json.loads(sys.argv[1])))
