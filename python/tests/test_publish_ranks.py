"""A publisher on the ranks of a real Gloo job. The cases are in publisher_rank.py. LONG_TESTS=1 adds larger jobs."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from peers import ROOT

COMMON = ["placements", "fsdp", "memory", "errors", "control", "stream", "dead_peer"]
JOBS = {2: COMMON}
if os.environ.get("LONG_TESTS"):
    JOBS = {2: [*COMMON, "transformers_models"], 3: COMMON, 4: ["two_dimensions"]}


@pytest.mark.parametrize("size", JOBS)
def test_every_rank_publishes(size, tmp_path):
    program = [sys.executable, Path(__file__).with_name("publisher_rank.py")]
    env = os.environ | {"PYTHONPATH": str(ROOT / "python" / "src"), "GLOO_SOCKET_IFNAME": "lo"}
    env["TENSORSWAP_HOME"] = str(tmp_path / "home")
    with ExitStack() as stack:
        ranks = []
        for rank in range(size):
            command = [*program, str(rank), str(size), tmp_path, *JOBS[size]]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)))
            stack.callback(ranks[-1].kill)
        for rank in ranks:
            assert rank.communicate(timeout=600)[0].split() == JOBS[size]
            assert rank.returncode == 0
