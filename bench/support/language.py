"""Trains the model of examples/diloco.py as one of two sites, and prints its step rate and its validation losses.

Usage: language.py JOB, which is JSON from bench/diloco.js. With `store` it is a rank of DDP, with `ticket` a DiLoCo
site, and with neither it trains alone. Every way, site 0 and site 1 get the same two batches at each step.
"""

import copy
import json
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import tensorswap.torch as ts
import torch
import torch.distributed as dist
from language_model import LanguageModel, Text, optimizer_for, validation_loss

CURVE_POINTS = 20


def main() -> None:
    job = json.loads(sys.argv[1])
    steps, site = job["steps"], job["site"]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    text = Text([Path(job["text"])])
    model = wrapped = LanguageModel()
    optimizer, schedule = optimizer_for(model, job["lr"], steps)
    # Validating during the run would give a round that is in flight time for free.
    snapshots = {}
    diloco, waits = None, {}
    with ExitStack() as joined:
        with ExitStack() as training:
            if "store" in job:
                dist.init_process_group("gloo", init_method=f"file://{job['store']}", rank=site, world_size=2)
                joined.callback(dist.destroy_process_group)
                wrapped = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
            elif "ticket" in job:
                group = joined.enter_context(
                    ts.join(job["ticket"], listen=f"{job['address']}:0", lane_port=0, wait=120)
                )
                diloco = training.enter_context(ts.DiLoCo(group, model, optimizer, **job["diloco"]))
            started, busy = time.perf_counter(), time.process_time()
            for step in range(steps):
                if step > 0 and step % max(1, steps // CURVE_POINTS) == 0:
                    snapshots[step] = copy.deepcopy(model.state_dict())
                optimizer.zero_grad()
                wrapped(text.batch(job["batch"], step, site, 0)).backward()
                optimizer.step()
                schedule.step()
                if diloco is not None:
                    waits[diloco.outer_steps] = diloco.waited_seconds
        seconds, busy = time.perf_counter() - started, time.process_time() - busy
    snapshots[steps] = copy.deepcopy(model.state_dict())
    curve = []
    for step, weights in snapshots.items():
        model.load_state_dict(weights)
        curve.append([step, validation_loss(model, text.validation)])
    shares = {"busy": busy / seconds, "waiting": sum(waits.values()) / seconds}
    print(json.dumps({"event": "trained", "rate": steps / seconds, **shares, "curve": curve}))


main()
