import os
import signal
import threading
from pathlib import Path

import pytest
import torch
from group_support import LOOPBACK, Processes, failure, read_until, seeded, together

import tensorswap.torch as ts

pytestmark = pytest.mark.filterwarnings("ignore:running more slowly")


@pytest.fixture(scope="module")
def processes():
    with Processes() as processes:
        yield processes


@pytest.fixture(scope="module")
def pair(processes):
    """The second has no addon."""
    ticket = processes.group("--min-workers", 1)
    first = processes.join(ticket)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORSWAP_NATIVE", "0")
        return first, processes.join(ticket)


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
        (torch.ones(2, dtype=torch.int16), {}, "is torch.int16"),
        (torch.ones(1).expand(3), {}, "is expanded"),
        (torch.ones(2).to_sparse(), {}, "is sparse"),
        ([torch.ones(2)], {}, "not list"),
        ({"w": 1.0}, {}, "not float"),
        (torch.ones(2), {"op": "product"}, "op must be one of sum, mean"),
        (torch.ones(2), {"weight": -1}, "weight must be"),
        (torch.ones(2), {"weight": float("nan")}, "weight must be finite"),
        (torch.ones(2), {"weight": torch.ones(2)}, "cannot be converted to Scalar"),
        (torch.ones(2), {"wire": object()}, "cannot be passed"),
        (torch.ones(2), {"step": "first"}, "step must be"),
    ],
)
def test_a_refused_call_takes_its_turn(pair, tensors, options, says):
    after = [torch.ones(2), torch.full((2,), 10.0)]
    errors = [failure(pair[0].all_reduce, tensors, **options)]
    work = pair[0].all_reduce(after[0], async_op=True)
    errors.append(failure(pair[1].all_reduce, torch.ones(2)))
    assert [(error.code, says in error.message) for error in errors] == [("BAD_ARGUMENT", True)] * 2
    assert pair[1].all_reduce(after[1]) == work.wait()
    assert all(tensor.eq(11).all() for tensor in after)


def test_workers_whose_steps_differ_all_get_an_error(pair):
    errors = together(lambda group, step: failure(group.all_reduce, torch.ones(1), step=step), pair, [4, 5])
    assert all(error.code == "SHAPE_MISMATCH" and "step is" in error.message for error in errors)
    together(lambda group: group.all_reduce_grads(torch.nn.Linear(1, 1), step=6), pair)


def test_int8_keeps_one_tensors_error_from_another(pair):
    def run(group, seed):
        lone, models = torch.empty(4096), [torch.nn.ParameterList([torch.zeros(4096)]) for _ in range(2)]
        for scale, model in zip((1, 1e-4), models, strict=True):
            group.all_reduce(lone.copy_(scale * seeded(seed, 4096)), wire="int8")
            model[0].grad = 2 * scale * seeded(seed, 4096)
            group.all_reduce_grads(model, wire="int8")
        return lone, model[0].grad

    for small in together(run, pair, [1, 2])[0]:
        torch.testing.assert_close(small, 1e-4 * (seeded(1, 4096) + seeded(2, 4096)), rtol=0, atol=1e-5)


def test_int8_feeds_a_models_error_back(pair):
    def run(group):
        model, total = torch.nn.ParameterList([torch.zeros(2)]), 0
        for _ in range(20):
            # The second is less than half a step of int8 beside the first.
            model[0].grad = torch.tensor([1, 0.003])
            group.all_reduce_grads(model, wire="int8")
            total += model[0].grad[1].item()
        return total

    assert together(run, pair) == pytest.approx([0.06, 0.06], abs=0.01)


def test_averages_sparse_gradients(pair):
    models = [torch.nn.Embedding(5, 2, sparse=True) for _ in pair]
    for model, rows in zip(models, ([0, 3], [3, 3]), strict=True):
        model(torch.tensor(rows)).sum().backward()
    together(lambda group, model: group.all_reduce_grads(model), pair, models)
    for model in models:
        assert model.weight.grad.is_sparse
        assert model.weight.grad.to_dense()[:, 0].tolist() == [0.5, 0, 0, 1.5, 0]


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


def test_ctrl_c_ends_a_wait_and_leaves_the_group(processes):
    ticket = processes.group("--min-workers", 1)
    waiter, other = processes.join(ticket), processes.join(ticket)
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
