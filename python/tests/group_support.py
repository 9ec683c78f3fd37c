import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from peers import COMMAND

import tensorswap.torch as ts

ROOT = Path(__file__).parents[2]
LOOPBACK = {"listen": "127.0.0.1:0", "lane_port": 0}


class Processes(ExitStack):
    """Kills what it has started."""

    def start(self, *command, **env):
        paths = os.pathsep.join([str(ROOT / "python/src"), str(ROOT / "examples")])
        env = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", **env}
        process = self.enter_context(subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, text=True, env=env))
        self.callback(process.kill)
        return process

    def python(self, *args, **env):
        return self.start(sys.executable, *args, **env)

    def group(self, *flags):
        """A new group's ticket."""
        process = self.start(COMMAND, "group", "--json", "--listen", "127.0.0.1:0", "--lane-port", 0, *flags)
        return json.loads(process.stdout.readline())["ticket"]

    def join(self, ticket):
        group = ts.join(ticket, round_timeout=60, **LOOPBACK)
        self.callback(group.leave)
        return group

    def founders(self, count):
        ticket = self.group("--min-workers", count)
        return together(self.join, [ticket] * count)


def seeded(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def failure(call, *args, **options):
    with pytest.raises(ts.TensorSwapError) as caught:
        call(*args, **options)
    return caught.value


def together(action, *items):
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(action, *items))


def read_until(process, text):
    for line in process.stdout:
        if text in line:
            return line.strip()
    raise AssertionError(f"the process ended with {process.wait()} and had not printed {text!r}")
