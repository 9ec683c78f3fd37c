"""What a trainer knows of its followers, and the waits of both."""

import math
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy
import pytest
import torch
from peers import eventually, script, serving

import tensorswap.torch as ts

LONG = pytest.mark.skipif(not os.environ.get("LONG_TESTS"), reason="it runs in test:long")


@pytest.fixture(scope="module", autouse=True)
def daemon(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORSWAP_HOME", str(tmp_path_factory.mktemp("control")))
        with serving("daemon"):
            yield


@contextmanager
def fails(code, match=None):
    with pytest.raises(ts.TensorSwapError, match=match) as raised:
        yield
    assert raised.value.code == code


def step(number):
    return {"weight": torch.full((1, 1), float(number))}


def model(size=1):
    return torch.nn.Linear(size, 1, bias=False)


def applied(publisher):
    return sorted(follower.applied or 0 for follower in publisher.followers)


def test_a_trainer_waits_for_what_is_applied(tmp_path):
    with ThreadPoolExecutor() as pool, ts.Publisher("applied") as publisher:
        first, second = ts.follow(publisher.ticket), ts.follow(publisher.ticket, dir=tmp_path)
        publisher.publish(step(1))
        publisher._wait_held(1, followers=2)
        assert [(each.holds, each.applied) for each in publisher.followers] == [((1,), None)] * 2

        old = next(first)
        old.apply_to(model())
        publisher.wait_applied(1, followers=1)
        with fails("SHAPE_MISMATCH"):
            next(second).apply_to(model(2))
        with fails("TIMEOUT", "1 of 2 followers applied version 1 .* has applied nothing and holds 1"):
            publisher.wait_applied(1, timeout=0.1)

        waiting = pool.submit(publisher.wait_applied, 1, followers=2)
        publisher.publish(step(2))
        update = second.next(at_least=2)
        # A copy, as an engine's worker would get it, loads the version and speaks for no follower.
        pickle.loads(pickle.dumps(update)).apply_to(model())
        assert applied(publisher) == [0, 1]
        update.mark_applied()
        waiting.result()
        eventually(lambda: applied(publisher) == [1, 2])

        second.close()
        update.mark_applied()
        with first, ts.follow(publisher.ticket, dir=tmp_path) as again:
            again.next(at_least=2)
            assert applied(publisher) == [0, 1]


def test_a_wait_refuses_bad_arguments_and_ends_on_ctrl_c_or_close():
    with ThreadPoolExecutor() as pool, ts.Publisher("arguments") as publisher:
        publisher.publish(step(1))
        with fails("NOT_FOUND", "version 2 has not been published; the newest is 1"):
            publisher.wait_applied(2)
        bad = {"version": [0, "1", 1.5, True, None], "followers": [0, "2"], "timeout": [-1, "1", math.nan]}
        for name, values in bad.items():
            for value in values:
                with fails("BAD_ARGUMENT", name):
                    publisher.wait_applied(**{"version": 1, name: value})
        with fails("TIMEOUT", "none is connected"):
            publisher.wait_applied(numpy.int64(1), timeout=0)

        waiting = pool.submit(publisher.wait_applied, 1, timeout=math.inf)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            publisher.wait_applied(1)
        publisher.close()
        assert waiting.exception().code == "CLOSED"


def test_a_follower_waits_for_a_version():
    with ThreadPoolExecutor() as pool, ts.Publisher("next") as publisher, ts.follow(publisher.ticket) as updates:
        publisher.publish(step(1))
        publisher._wait_held(1)
        with fails("TIMEOUT", "version 2 or a later one has not come in time; this follower holds version 1"):
            updates.next(at_least=2, timeout=0.1)
        assert updates.next(timeout=20).version == updates.next(at_least=1, timeout=0).version == 1
        with fails("TIMEOUT", "a new version"):
            updates.next(timeout=0)

        both = [pool.submit(updates.next, at_least=3) for _ in range(2)]
        for number in (2, 3):
            publisher.publish(step(number))
        assert [each.result().version for each in both] == [3, 3]

        with ts.follow(publisher.ticket, number=2) as pinned:
            assert pinned.next(at_least=1).version == 2
            with fails("BAD_ARGUMENT", "pinned to version 2"):
                pinned.next(at_least=3)
            both[0].result().mark_applied()
            publisher.wait_applied(3)

        waiting = pool.submit(updates.next, at_least=4)
        with fails("BAD_ARGUMENT", "at_least"):
            updates.next(at_least="4")
        updates.close()
        assert waiting.exception().code == "CLOSED"


def test_numbers_keep_their_type_and_a_folder_can_be_filtered(tmp_path):
    plain = {"step": 7, "text": "7", "whole": 1.0, "lr": 1e-6, "big": 1e300, "most": 1 - 2**53, "zero": -0.0}
    plain |= {"loss": math.nan, "best": -math.inf}
    scalars = {
        "a": numpy.int64(3),
        "b": numpy.float32(0.5),
        "c": torch.tensor(2),
        "d": torch.ones((), requires_grad=True),
    }
    for name in ("config.json", "optimizer.pt", "model.pt", "notes.md"):
        (tmp_path / name).write_text("{}")
    with ts.Publisher("numbers") as publisher, ts.follow(publisher.ticket) as updates:
        publisher.publish(step(1), metadata=plain | scalars)
        assert repr(next(updates).metadata) == repr(plain | {"a": 3, "b": 0.5, "c": 2, "d": 1.0})
        for bad in (True, numpy.True_, torch.tensor(True), None, [1], 1j, torch.ones(2), 2**53):
            with fails("BAD_ARGUMENT", r"metadata\['key'\]"):
                publisher.publish(step(2), metadata={"key": bad})

        publisher.publish(tmp_path, include=("*.json", "*.pt"), exclude="optimizer.pt")
        assert {path.name for path in next(updates).path.glob("[!.]*")} == {"config.json", "model.pt"}
        with fails("BAD_ARGUMENT", "exclude"):
            publisher.publish(step(2), exclude=["weight"])


@LONG
def test_a_frozen_or_killed_follower_drops_out():
    code = "import sys, tensorswap.torch as ts\nfor update in ts.follow(sys.argv[1]): update.mark_applied()"
    with ts.Publisher("frozen") as publisher, script(code, publisher.ticket) as process:
        publisher.publish(step(1))
        publisher.wait_applied(1)
        before = publisher.followers
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: publisher.followers == [])
        process.send_signal(signal.SIGCONT)
        eventually(lambda: publisher.followers == before)
        process.kill()
        eventually(lambda: publisher.followers == [])
