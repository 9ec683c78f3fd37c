"""DiLoCo on two lone workers that stay: its arithmetic, the tensors that it takes, and what it refuses."""

import itertools
import math
import textwrap

import pytest
import torch
from diloco_support import (
    Job,
    assert_finite,
    assert_same,
    found,
    group,
    network,
    on_each,
    train,
    warnings_logged,
)
from group_support import failure, seeded
from site_support import Sites
from torch import nn

import tensorswap.torch as ts
from tensorswap.torch._diloco.outer import merged_buffer, nesterov
from tensorswap.torch._diloco.schedule import split
from tensorswap.torch._diloco.settings import checked


@pytest.fixture(scope="module")
def pair():
    with Sites() as sites:
        members = [sites.site() for _ in range(2)]
        found(sites, members)
        yield members


def test_fragments_keep_the_order_and_have_the_smallest_largest_part():
    for seed, count in itertools.product(range(20), (1, 2, 3, 4)):
        sizes = {str(at): int(size) for at, size in enumerate(seeded(seed, 7).mul(2).exp().mul(10))}
        runs = split(sizes, count)
        values = list(sizes.values())
        cuts = ((0, *inner, 7) for inner in itertools.combinations(range(1, 7), count - 1))
        best = min(max(sum(values[start:end]) for start, end in itertools.pairwise(each)) for each in cuts)
        assert [name for run in runs for name in run] == list(sizes)
        assert len(runs) == count and all(runs)
        assert max(sum(map(sizes.get, run)) for run in runs) == best
    assert split({"only": 4}, 3) == [["only"], [], []]


def test_the_outer_step_rounds_after_every_operation():
    weights, momentum, total = (seeded(seed, 200_000) for seed in range(3))

    def rounded(values):
        return values.float().double()

    third, rate, decay = rounded(torch.tensor([1 / 3, 0.7, 0.9], dtype=torch.float64))
    mean = rounded(total.double() * third)
    velocity = rounded(rounded(momentum.double() * decay) + mean)
    expected = weights.double() - rounded(rounded(mean + rounded(velocity * decay)) * rate)
    nesterov(weights, momentum, total, 3, checked(1, None, None, "exact", 1, 0, 1))
    assert torch.equal(weights, expected.float())


def test_a_delayed_merge_keeps_counts_and_leaves_a_variance_positive():
    outer, snapshot, own = torch.tensor([[5, 50, math.inf], [10, 50, math.inf], [1, 55, math.inf]])
    assert merged_buffer(outer, snapshot, own).tolist() == [1, 55, math.inf]


def beside_plain_torch(number, fragments, delay, optimizer, steps=14):
    """This worker's parameters after each step, and those of a plain implementation that runs both workers."""
    jobs = [Job(each, optimizer=OPTIMIZERS[optimizer]) for each in range(2)]
    outer = jobs[0].parameters()
    names = split({name: tensor.nbytes for name, tensor in outer.items()}, fragments)
    sgd = torch.optim.SGD(outer.values(), 0.7, momentum=0.9, nesterov=True)
    starts = {math.ceil((at + 1) * 4 / fragments): names[at % fragments] for at in range(steps)}
    snapshots, expected = {}, []
    for step in range(1, steps + 1):
        for job in jobs:
            job.step()
        snapshots[step] = [job.parameters() for job in jobs]
        sgd.zero_grad()
        for name in starts.get(step - delay, ()):
            outer[name].grad = outer[name] - sum(each[name] for each in snapshots[step - delay]) / 2
        sgd.step()
        for name in starts.get(step - delay, ()):
            for job, then in zip(jobs, snapshots[step - delay], strict=True):
                job.model.get_parameter(name).data += outer[name] - then[name]
        snapshots[step] = [job.parameters() for job in jobs] if delay else None
        expected.append(jobs[number].parameters())

    job = Job(number, optimizer=OPTIMIZERS[optimizer], wire="exact", fragments=fragments, delay=delay)
    with job.diloco:
        for each in expected:
            job.step()
            torch.testing.assert_close(job.parameters(), each, rtol=1e-4, atol=1e-5)
        assert job.diloco.outer_steps == sum(start + delay <= steps for start in starts)
        assert len(job.diloco.last_round.contributors) == 2
    return job.weights()


class Subclass(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Wrapper(torch.optim.Optimizer):
    """Like accelerate's, it never runs `Optimizer.__init__`."""

    def __init__(self, inner):
        self.inner = inner

    param_groups = property(lambda self: self.inner.param_groups)

    def step(self):
        self.inner.step()

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def subclass_of_a_hooked_class(parameters):
    torch.optim.SGD([nn.Parameter(torch.zeros(1))])
    return Subclass(parameters, 0.05)


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.5),
    "fused": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.5, fused=True),
    "subclass": subclass_of_a_hooked_class,
    "wrapper": lambda parameters: Wrapper(torch.optim.SGD(parameters, 0.05)),
}


@pytest.mark.parametrize(
    ("fragments", "delay", "optimizer"),
    [(1, 0, "subclass"), (3, 0, "wrapper"), (2, 1, "fused"), (2, 2, "sgd"), (4, 3, "sgd"), (1, 4, "sgd")],
)
def test_every_step_matches_plain_torch(pair, fragments, delay, optimizer):
    assert_same(*on_each(pair, beside_plain_torch, fragments, delay, optimizer))


@pytest.mark.parametrize(
    "options",
    [
        {"steps": [11, 0]},
        {"steps": [3, 9], "fragments": 3, "delay": 2, "dtype": torch.bfloat16},
        {"steps": [8, 7], "wire": "bf16", "delay": 4, "dtype": torch.float64},
        {"steps": [10, 5], "density": 0.1, "fragments": 2, "delay": 1},
    ],
)
def test_workers_that_take_unequal_steps_end_alike(pair, options):
    first, second = on_each(pair, train, **options)
    assert_same(first, second)
    assert_finite(first)
    assert first["1.num_batches_tracked"] > 0


def before_and_after_leaving(number, steps, **settings):
    job = Job(number, wire="exact", **settings)
    with job.diloco:
        job.until(steps)
        before = job.weights()
    return before, job.weights()


@pytest.mark.parametrize(("steps", "settings"), [(6, {}), (8, {}), (3, {"fragments": 2}), (8, {"density": 0.05})])
def test_leaving_gives_the_mean_of_the_workers(pair, steps, settings):
    (first, after), (second, _) = on_each(pair, before_and_after_leaving, steps, **settings)
    torch.testing.assert_close(
        after, {name: ((first[name] + second[name]) / 2).to(after[name].dtype) for name in after}
    )


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.twin, self.frozen, self.unused = (nn.Linear(6, 6) for _ in range(4))
        self.twin.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.large = nn.Parameter(torch.randn(100_000), requires_grad=False)
        self.strided = nn.Parameter(torch.randn(6, 3).T)
        self.complex = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.register_buffer("mask", torch.tensor([-math.inf, math.inf, math.nan, -0.0, 0.1]))
        self.register_buffer("seed", torch.tensor(2**63 - 1))
        self.register_buffer("peak", torch.tensor([-math.inf, -math.inf]))
        self.register_buffer("has_run", torch.tensor(False))
        self.register_buffer("cache", torch.zeros(0), persistent=False)

    def forward(self, inputs):
        self.peak = torch.stack([self.peak[0], self.peak[1].maximum(inputs.max())])
        self.has_run.fill_(True)
        self.cache = torch.zeros(len(self.cache) + 1)
        hidden = self.frozen(self.twin(self.first(inputs).tanh())) @ self.strided.T
        return (hidden * self.complex).real.sum(1, keepdim=True)


def with_odd_tensors(number, wire):
    job = Job(number, model=Odd(), wire=wire, fragments=2, delay=1)
    with warnings_logged() as warnings, job.diloco:
        job.until(7)
        assert job.diloco.last_round.metrics.bytes_sent < 10_000
    assert job.model.twin.weight is job.model.first.weight and not warnings
    return job.weights()


@pytest.mark.parametrize("wire", ["int8", "bf16"])
def test_tied_frozen_and_unused_parameters_and_odd_buffers(pair, wire):
    first, second = on_each(pair, with_odd_tensors, wire)
    start = Odd().state_dict()
    assert_same(first, second)
    constant = ["frozen.weight", "unused.weight", "large", "mask", "seed"]
    assert_same(*({name: each[name] for name in constant} for each in (first, start)))
    assert not any(torch.equal(first[name], start[name]) for name in ("first.weight", "strided", "complex", "has_run"))
    assert first["peak"][0] == -math.inf and 0 < first["peak"][1] < 5


def unfreezing(number, at):
    model = network()
    model[0].requires_grad_(False)
    job = Job(number, model=model, optimizer=lambda all: torch.optim.Adam(p for p in all if p.requires_grad), delay=1)
    with job.diloco:
        job.until(at[number])
        model[0].requires_grad_(True)
        job.optimizer.add_param_group({"params": model[0].parameters()})
        job.scheduler.base_lrs.append(1e-3)
        model[5].requires_grad_(False)
        job.until(10 if at[0] > 8 else 17)
        still = model[5].weight.clone()
        job.until(10 if at[0] > 8 else 25)
        assert torch.equal(model[5].weight, still)
    return job.weights()


@pytest.mark.parametrize("at", [(2, 6), (9, 10)])
def test_parameters_may_be_unfrozen_and_frozen_in_the_block(pair, at):
    first, second = on_each(pair, unfreezing, at)
    assert_same(first, second)
    assert not torch.equal(first["0.weight"], network()[0].weight)


def poisoned(number, where, **settings):
    """Worker 1 is spoiled once. Returns the weights after the next outer step and at the end, and the warnings."""
    job = Job(number, **settings)
    with warnings_logged() as warnings, job.diloco:
        job.until(5)
        if number == 1:
            moment = job.optimizer.state[job.model[0].weight]["exp_avg"]
            {"weight": job.model[5].weight, "buffer": job.model[1].running_var, "moment": moment}[where].data.fill_(
                math.nan
            )
        job.until(8)
        merged = job.weights()
        job.until(17)
        assert_finite(job.weights())
    return merged, job.weights(), warnings


@pytest.mark.parametrize(
    ("where", "settings"),
    [
        ("weight", {}),
        ("buffer", {"wire": "exact"}),
        ("moment", {"fragments": 2, "delay": 3}),
        ("weight", {"density": 0.1, "delay": 1}),
    ],
)
def test_a_worker_that_is_not_finite_is_left_out_once_and_recovers(pair, where, settings):
    (merged, last, heard), (their_merged, their_last, said) = on_each(pair, poisoned, where, **settings)
    if "delay" not in settings:
        assert_same(merged, their_merged)
    assert_finite(merged)
    assert_same(last, their_last)
    assert sum("this site's change is not finite" in each for each in said) == 1
    assert len(heard) == 1 and "leaves out 1 of the sites" in heard[0]


def always_poisoned(number):
    job = Job(number, every=1)
    with warnings_logged() as warnings, job.diloco:
        job.until(2)
        outer = job.weights()
        for _ in range(5):
            job.model[0].bias.data.fill_(math.inf)
            job.step()
            assert_same(job.weights(), outer)
        error = failure(job.step)
        assert error.code == "LIMIT_EXCEEDED" and "5 rounds in a row" in error.message
        job.until(9)
    assert sum("all go back" in each for each in warnings) == 5
    return job.weights()


def test_if_no_worker_is_finite_all_go_back_and_at_last_fail(pair):
    assert_same(*on_each(pair, always_poisoned))


def running_the_examples(number):
    job = Job(number)
    names = {"ts": ts, "group": group(), "model": job.model, "optimizer": job.optimizer, "inputs": seeded(number, 8, 6)}
    for each in (ts.DiLoCo, ts.DiLoCo.state_dict, ts.DiLoCo.load_state_dict):
        exec(textwrap.dedent(each.__doc__.partition("Example:\n")[2]), names)
    return job.weights()


def test_the_examples_run(pair):
    assert_same(*on_each(pair, running_the_examples))


def making_mistakes(number):
    job = Job(number)
    wrong = {"every": 0, "outer_lr": math.nan, "outer_momentum": 1, "wire": "int4", "fragments": 51, "density": 0}
    for name, value in [*wrong.items(), ("delay", 51), ("delay", 1.0), ("state", [3])]:
        error = failure(ts.DiLoCo, group(), job.model, job.optimizer, **{name: value})
        assert error.code == "BAD_ARGUMENT" and error.message.startswith(name)
    assert failure(ts.DiLoCo, group(), job.model, job.scheduler.state_dict()).message.startswith("optimizer")
    assert failure(ts.DiLoCo, group(), job.optimizer, job.model).message.startswith("model")
    with job.diloco:
        assert "already" in failure(job.diloco.__enter__).message
        job.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        assert "parameter 0 of group 1" in failure(job.step).message


def test_mistakes_are_refused_by_name(pair):
    on_each(pair, making_mistakes)
