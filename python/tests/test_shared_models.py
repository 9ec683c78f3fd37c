"""How the ranks of an engine share a download. It needs no vLLM, unlike the tests in vllm/."""

import base64
import json
import os
import pickle
import random
import signal
import struct
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import pytest
from peers import children, command, eventually, script, serving

from tensorswap import TensorSwapError
from tensorswap._copying import HOST
from tensorswap.vllm._sources import Plan

SIZE = 4 << 20
RANK = """
import base64, pickle, sys, time
plan = pickle.loads(base64.b64decode(sys.argv[1]))
model = plan.open(plan.find("engine"), "engine")
print("open")
time.sleep(60)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A ticket, the bytes of its one tensor, and a function that says how much its sender has sent."""
    folder, home = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("sender")
    data = random.Random(0).randbytes(SIZE)
    header = json.dumps({"weight": {"dtype": "U8", "shape": [SIZE], "data_offsets": [0, SIZE]}}).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)
    with serving("daemon", "--home", home):
        ticket = command("add", folder, "--home", home)["ticket"]
        yield ticket, data, lambda: command("status", "--home", home)["bytes"]["sent"]


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSWAP_HOME", str(tmp_path))
    return lambda: list(tmp_path.glob("kept/*/*"))


def open_with(plan):
    return closing(plan.open(plan.find("engine"), "engine"))


def read(model):
    [(_, data)] = model.read("stream", HOST)
    return bytes(data)


def shared_child(parent, folder):
    """The child of `parent` that keeps its blocks in that folder."""

    def is_it(pid):
        with suppress(OSError):
            return bytes(folder) in Path(f"/proc/{pid}/cmdline").read_bytes()

    [child] = filter(is_it, children(parent))
    return child


def is_running(pid):
    return os.path.exists(f"/proc/{pid}/fd/0")


@pytest.mark.parametrize("has_daemon", [False, True])
def test_what_was_fetched_ahead_serves_every_rank(source, kept, has_daemon):
    ticket, data, sent = source
    plan, before = Plan({"model": ticket}, "engine", {}), sent()
    assert ticket not in repr(plan) + repr(plan.find("engine"))
    with serving("daemon") if has_daemon else nullcontext(), open_with(plan) as ahead:
        ahead.finish_fetching()
        assert sent() - before >= SIZE
        ahead.close_after_others()
        with open_with(plan) as first, open_with(plan) as second:
            assert read(first) == read(second) == data
            assert len(kept()) == (0 if has_daemon else 1)
        eventually(lambda: not kept())
    assert sent() - before < 1.1 * SIZE


def test_the_child_outlives_the_rank_that_started_it_and_ends_with_the_last(source, kept):
    plan = Plan({"model": source[0]}, "engine", {})
    with script(RANK, base64.b64encode(pickle.dumps(plan)).decode()) as starter:
        assert starter.stdout.readline() == "open\n"
        child = shared_child(starter.pid, *kept())
        with open_with(plan) as model:
            starter.kill()
            starter.wait()
            assert read(model) == source[1]
    eventually(lambda: not is_running(child))
    assert kept() == []


def test_a_killed_child_fails_its_ranks_and_the_next_removes_its_blocks(source, kept):
    plan = Plan({"model": source[0]}, "engine", {})
    with open_with(plan) as model:
        [left] = kept()
        os.kill(child := shared_child(os.getpid(), left), signal.SIGKILL)
        with pytest.raises(TensorSwapError, match="that this host's ranks share has ended"):
            read(model)
    eventually(lambda: not os.path.exists(f"/proc/{child}"))
    with open_with(plan) as model:
        assert read(model) == source[1] and not left.exists()


def test_a_wrong_peer_option_is_named(source, kept):
    with pytest.raises(TensorSwapError, match="there is no option 'speed'"):
        open_with(Plan({"model": source[0], "speed": 11}, "engine", {}))
    eventually(lambda: not kept())
