"""examples/diloco.py on CUDA with NCCL, against the CPU's loss. Two sites of one rank share one device."""

import json
import os
import re
import subprocess
import sys
import unittest
from contextlib import ExitStack
from pathlib import Path

import torch
from peers import COMMAND

ROOT = Path(__file__).parents[2]
LOOPBACK = {"TENSORSWAP_LISTEN": "127.0.0.1:0", "TENSORSWAP_LANE_PORT": "0"}
LOOPBACK |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@unittest.skipUnless(torch.cuda.is_available(), "needs a CUDA device")
class LanguageModelOnCuda(unittest.TestCase):
    def loss_with(self, *flags):
        env = {**os.environ, **LOOPBACK, "PYTHONPATH": str(ROOT / "python/src")}
        with ExitStack() as stack:

            def start(*command):
                process = subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, text=True, env=env)
                stack.callback(stack.enter_context(process).terminate)
                return process

            ticket = json.loads(start(COMMAND, "group", "--json").stdout.readline())["ticket"]
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 1]
            sites = [start(*torchrun, ROOT / "examples/diloco.py", ticket, "--steps", 120, *flags) for _ in range(2)]
            outputs = [site.communicate(timeout=300)[0] for site in sites]
            self.assertEqual([site.returncode for site in sites], [0, 0])
        self.assertEqual(*(re.search(r"^digest \w+$", output, re.MULTILINE)[0] for output in outputs))
        return float(re.search(r"step 120: validation loss ([\d.]+)", outputs[0])[1])

    def test_ddp_and_fsdp2_reach_the_loss_of_the_cpu(self):
        expected = self.loss_with("--device", "cpu")
        for flags in ([], ["--fsdp"]):
            with self.subTest(flags=flags):
                self.assertAlmostEqual(self.loss_with("--device", "cuda", *flags), expected, delta=0.05)
