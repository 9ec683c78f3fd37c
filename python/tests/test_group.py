import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from group_support import LOOPBACK, Processes, read_until, together

import tensorswap.torch as ts

pytestmark = pytest.mark.filterwarnings("ignore:running more slowly")


@pytest.fixture(scope="module")
def processes():
    with Processes() as processes:
        yield processes


def join(processes, ticket):
    group = ts.join(ticket, round_timeout=60, **LOOPBACK)
    processes.callback(group.leave)
    return group


@pytest.fixture(scope="module")
def pair(processes):
    """The second has no addon."""
    ticket = processes.group("--min-workers", 1)
    first = join(processes, ticket)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORSWAP_NATIVE", "0")
        return first, join(processes, ticket)


def seeded(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def failure(call, *args, **options):
    with pytest.raises(ts.TensorSwapError) as caught:
        call(*args, **options)
    return caught.value


def test_reduces_every_dtype_and_size_in_place(pair):
    def tensors(seed):
        return {
            "f32": seeded(seed, 300_001),
            "f16": seeded(seed, 3, 3).half(),
            "bf16": seeded(seed, 9001).bfloat16(),
            "scalar": seeded(seed),
            "empty": seeded(seed, 0, 4),
            "parameter": torch.nn.Parameter(seeded(seed, 7)),
        }

    ours, a, b = [tensors(1), tensors(2)], tensors(1), tensors(2)
    results = together(lambda group, each: group.all_reduce(each), pair, ours)
    assert results[0] == results[1]
    assert len(set(results[0].contributors)) == 2
    for each in ours:
        torch.testing.assert_close(each, {name: a[name] + b[name] for name in a}, rtol=0, atol=0)


def test_writes_back_into_a_strided_view_alone(pair):
    matrices, expected = [seeded(1, 5000, 3), seeded(2, 5000, 3)], seeded(1, 5000, 3)
    expected[:, 1] = (matrices[0][:, 1] + 3 * matrices[1][:, 1]) / 4
    together(lambda group, m, w: group.all_reduce(m[:, 1], "mean", w), pair, matrices, [1, torch.tensor(3)])
    torch.testing.assert_close(matrices[0], expected)


def test_keeps_async_calls_in_order_and_reuses_their_memory(pair):
    def run():
        tensors = [[torch.full((size,), float(size)) for size in (200_000, 1, 5000)] for _ in pair]
        works = [[g.all_reduce(t, async_op=True) for t in own] for g, own in zip(pair, tensors, strict=True)]
        rounds = [[work.wait().round for work in own] for own in works]
        assert rounds[0] == rounds[1] == sorted(set(rounds[0]))
        assert all(tensor.eq(2 * len(tensor)).all() for own in tensors for tensor in own)
        return {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "tensorswap-" in line}

    # At most a staging for each of the six calls, however many times they are made.
    first, *later = [run() for _ in range(10)]
    assert first and len(set().union(*later) - first) <= 6


def test_a_mismatch_fails_for_all_and_changes_nothing(pair):
    tensors = [torch.ones(409_600), torch.ones(409_598)]
    for error in together(lambda group, tensor: failure(group.all_reduce, {"w": tensor}), pair, tensors):
        assert error.code == "SHAPE_MISMATCH"
        assert all(part in error.message.replace(",", "") for part in ("409600", "409598"))
    assert all(tensor.eq(1).all() for tensor in tensors)
    together(lambda group: group.all_reduce(torch.ones(1)), pair)


@pytest.mark.parametrize(
    ("tensors", "options", "says"),
    [
        (torch.ones(2, dtype=torch.int64), {}, "is torch.int64"),
        (torch.ones(1).expand(3), {}, "is expanded"),
        (torch.ones(2).to_sparse(), {}, "is sparse"),
        ([torch.ones(2)], {}, "not list"),
        ({"w": 1.0}, {}, "not float"),
        (torch.ones(2), {"op": "max"}, "op must be one of sum, mean"),
        (torch.ones(2), {"weight": -1}, "weight must be"),
    ],
)
def test_refuses_bad_arguments(pair, tensors, options, says):
    error = failure(pair[0].all_reduce, tensors, **options)
    assert (error.code, says in error.message) == ("BAD_ARGUMENT", True)


def test_needs_a_ticket_outside_torchrun(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    assert "needs a ticket" in failure(ts.join).message


@pytest.mark.parametrize("wire", ["exact", "bf16", "int8"])
def test_averages_gradients_that_some_workers_lack(pair, wire):
    models = [torch.nn.ParameterList([torch.zeros(4) for _ in range(3)]) for _ in pair]
    (4 * models[0][0] + 8 * models[0][1]).sum().backward()
    (8 * models[1][0]).sum().backward()
    together(lambda group, model, weight: group.all_reduce_grads(model, weight, wire), pair, models, [1, 3])
    for model in models:
        torch.testing.assert_close(model[0].grad, torch.full((4,), 7.0), rtol=0.02, atol=0)
        torch.testing.assert_close(model[1].grad, torch.full((4,), 2.0), rtol=0.02, atol=0)
        assert model[2].grad is None


def trainee(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(100, 200), torch.nn.BatchNorm1d(200))
    return model, torch.optim.AdamW(model.parameters(), lr=0.1 * seed)


class Witness:
    """A holder that knows whether its state was asked for."""

    was_asked = False

    def state_dict(self):
        self.was_asked = True

    def load_state_dict(self, _):
        pass


def admit(donor, given, joiner, taking):
    """The futures of the donor's last sync and of the joiner's."""
    witness = Witness()
    with ThreadPoolExecutor(2) as threads:
        taken = threads.submit(joiner.sync_state, Witness(), *taking)
        while not witness.was_asked:
            gave = threads.submit(donor.sync_state, witness, *given)
            if gave.exception() or taken.done():
                break
    return gave, taken


def test_a_joiner_gets_the_whole_state_or_does_not_stay(processes):
    ticket = processes.group("--min-workers", 1)
    donor = join(processes, ticket)
    model, optimizer = trainee(1)
    model(seeded(1, 8, 100)).square().sum().backward()
    optimizer.step()
    donor.all_reduce(torch.zeros(1))
    plain = {"step": 2**60 + 1, "best": float("inf"), "lr": 1.0, 3: (None, [True]), "seen": Counter("aab")}
    tensors = {"ema": seeded(3, 4, 5).t(), "mask": torch.tensor([True, False]), "none": torch.zeros(0, 2)}
    misfit, unlucky, joiner = (join(processes, ticket) for _ in range(3))

    error = admit(donor, [{"w": torch.ones(2)}], misfit, [{"w": torch.ones(3)}])[1].exception()
    assert (error.code, "['w']" in error.message) == ("SHAPE_MISMATCH", True)
    assert failure(misfit.all_reduce, torch.ones(1)).code == "CLOSED"

    for sync in admit(donor, [{"call": print}], unlucky, [{}]):
        assert "cannot send state[1]['call']" in sync.exception().message

    fresh, fresh_optimizer = trainee(2)
    ema, progress = torch.zeros(5, 4), {"step": 0, "stale": 1}
    own = {"ema": ema}
    syncs = admit(donor, [model, optimizer, plain, tensors], joiner, [fresh, fresh_optimizer, progress, own])
    assert [sync.result() for sync in syncs] == [False, True]
    assert repr(progress) == repr(plain)
    assert own["ema"] is ema
    assert fresh_optimizer.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    torch.testing.assert_close(
        [own, fresh.state_dict(), fresh_optimizer.state_dict()["state"]],
        [tensors, model.state_dict(), optimizer.state_dict()["state"]],
        rtol=0,
        atol=0,
    )


def test_ctrl_c_ends_a_wait_and_leaves_the_group(processes):
    ticket = processes.group("--min-workers", 1)
    waiter, other = join(processes, ticket), join(processes, ticket)
    tensor = torch.ones(3)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        waiter.all_reduce(tensor)
    assert len(other.all_reduce(torch.ones(3)).contributors) == 1
    assert tensor.eq(1).all()
    assert failure(waiter.all_reduce, tensor).code == "CLOSED"


def test_a_worker_that_is_killed_between_rounds_is_lost_with_no_timeout(processes):
    ticket = processes.group("--on-failure", "throw")
    script = f"import tensorswap.torch as ts, signal; g = ts.join({ticket!r}, 3600, **{LOOPBACK})"
    victim = processes.python("-c", f"{script}; g.sync_state({{}}); print('in', flush=True); signal.pause()")
    with ts.join(ticket, timeout=3600, round_timeout=30, wait="60s", **LOOPBACK) as group:
        group.sync_state({})
        read_until(victim, "in")
        victim.kill()
        assert failure(group.all_reduce, torch.ones(1)).code == "WORKER_LOST"
