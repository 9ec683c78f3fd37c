"""DiLoCo on two lone workers, with scalers, master weights, closures, several optimizers and compiled models."""

import copy
import math
import pickle

import pytest
import torch
from diloco_support import (
    LONG,
    Job,
    assert_finite,
    assert_same,
    found,
    group,
    network,
    on_each,
)
from group_support import seeded
from site_support import Sites
from torch import nn

import tensorswap.torch as ts


@pytest.fixture(scope="module")
def pair():
    with Sites() as sites:
        members = [sites.site() for _ in range(2)]
        found(sites, members)
        yield members


def with_scaler_and_accumulation(number, is_in_state, skipped):
    scaler = torch.amp.GradScaler("cpu")
    job = Job(number, state={"scaler": scaler} if is_in_state else ())
    with job.diloco:
        for step in range(8):
            job.optimizer.zero_grad()
            for factor in (1, math.inf if number == 1 and step in skipped else 1):
                scaler.scale(job.loss() * factor).backward()
            scaler.step(job.optimizer)
            scaler.update()
        steps = job.diloco.outer_steps
    pickle.dumps(scaler)
    return steps, job.weights()


@pytest.mark.parametrize(
    ("is_in_state", "skipped", "expected"), [(False, [2], (2, 1)), (True, [3], (2, 2)), (True, range(8), (2, 2))]
)
def test_a_skipped_step_counts_if_its_scaler_is_in_the_state(pair, is_in_state, skipped, expected):
    steps, weights = zip(*on_each(pair, with_scaler_and_accumulation, is_in_state, skipped), strict=True)
    assert steps == expected
    assert_same(*weights)
    assert_finite(weights[0])


class WithMasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state.setdefault("unused", torch.zeros(parameter.shape))
            master = state.setdefault("master", parameter.to(torch.float32, copy=True))
            parameter.copy_(master.sub_(parameter.grad.float(), alpha=self.param_groups[0]["lr"]))


def assert_idle_step_changes_nothing(job):
    before = job.weights()
    job.optimizer.zero_grad(set_to_none=False)
    job.optimizer.step()
    assert_same(before, job.weights())


def after_an_idle_step(number, dtype):
    job = Job(number, dtype=dtype, optimizer=WithMasterWeights, fragments=2)
    with job.diloco:
        job.until(4)
        assert_idle_step_changes_nothing(job)
        job.until(7)
    assert_idle_step_changes_nothing(job)
    assert not any(state["unused"].any() for state in job.optimizer.state.values())
    return job.weights()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_master_weights_in_an_optimizers_state_do_not_undo_an_outer_step(pair, dtype):
    assert_same(*on_each(pair, after_an_idle_step, dtype))


def with_a_closure(number):
    job = Job(number, optimizer=lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=3), every=2)

    def closure():
        job.optimizer.zero_grad()
        loss = job.loss()
        loss.backward()
        return loss

    with job.diloco:
        for _ in range(4):
            job.optimizer.step(closure)
        assert job.diloco.outer_steps == 2
    return job.weights()


def with_two_optimizers(number):
    model, scale = network(number), nn.Parameter(torch.tensor(1.0 + number))
    matrices, others = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    optimizers = [torch.optim.Muon(matrices), torch.optim.AdamW([*others, scale])]
    with ts.DiLoCo(group(), model, optimizers, every=2) as diloco:
        schedulers = [torch.optim.lr_scheduler.StepLR(each, 1) for each in optimizers]
        for step in range(5):
            (scale * model(seeded(step + 9 * number, 8, 6))).square().mean().backward()
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
        assert diloco.outer_steps == 2
        pickle.loads(pickle.dumps(copy.deepcopy(model)))(torch.ones(2, 6))
    return {**model.state_dict(), "scale": scale.detach()}


def compiled(number):
    job = Job(number)
    job.model = torch.compile(job.module, backend="eager", fullgraph=True)
    with ts.DiLoCo(group(), job.model if number else job.module, job.optimizer, every=2) as diloco:
        job.until(5)
        assert diloco.outer_steps == 2
    return job.weights()


@pytest.mark.parametrize("loop", [with_a_closure, with_two_optimizers, pytest.param(compiled, marks=LONG)])
def test_other_loops(pair, loop):
    assert_same(*on_each(pair, loop))
