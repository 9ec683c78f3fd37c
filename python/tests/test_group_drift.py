"""Workers whose parameters drift apart get an error, and the next sync_state makes them equal."""

import math

import pytest
import torch
from group_support import Processes, failure, seeded, together

from tensorswap.torch._group_drift import Fingerprints

pytestmark = pytest.mark.filterwarnings("ignore:running more slowly")


@pytest.fixture(scope="module")
def groups():
    with Processes() as processes:
        yield processes.founders(3)


def sync(groups, models):
    return together(lambda group, model: group.sync_state(model), groups, models)


def average(groups, models):
    return together(lambda group, model: group.all_reduce_grads(model), groups, models)


def errors_of(groups, models):
    errors = together(lambda group, model: failure(group.all_reduce_grads, model), groups, models)
    assert [error.code for error in errors] == ["SHAPE_MISMATCH"] * len(groups)
    return [error.message for error in errors]


@pytest.fixture
def models(groups):
    """Equal, and one step into training."""
    torch.manual_seed(1)
    layers = [[torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)] for _ in groups]
    models = [torch.nn.Sequential(*each) for each in layers]
    # Steps that differ make the next sync compare, as a group's first does.
    together(lambda group, step: failure(group.all_reduce, torch.ones(1), step=step), groups, range(3))
    sync(groups, models)
    average(groups, models)
    return models


@pytest.mark.parametrize(
    "shifts", [(1e-6, 0, 0), (0, 1e-6, 0), (0, 0, 1e-6), (0, math.nan, math.nan), (math.inf, math.inf, 0)]
)
def test_drift_fails_a_round_and_the_sound_weights_win(groups, models, shifts):
    sound = models[0][2].bias.clone()
    for model, shift in zip(models, shifts, strict=True):
        model[2].bias.data[1] += shift
    assert sync(groups, models) == [False] * 3
    assert all("have drifted apart" in message for message in errors_of(groups, models))
    assert sync(groups, models) == [shift != 0 for shift in shifts]
    assert all(torch.equal(model[2].bias, sound) for model in models)
    average(groups, models)


def test_what_may_rightly_differ_is_no_drift(groups, models):
    def run(group, model, seed):
        # Buffers, and a head that each worker trains alone.
        model(seeded(seed, 8, 4))
        model[2].weight.data += seed
        group.sync_state(model)
        group.all_reduce_grads(model[:2])
        # Local steps between averagings of the parameters themselves.
        model[0].weight.data += seed
        group.sync_state(model)
        group.all_reduce(dict(model.named_parameters()), "mean")
        # Weights that are perturbed within a step.
        group.sync_state(model)
        model[0].weight.data += seed
        return len(group.all_reduce_grads(model).contributors)

    assert together(run, groups, models, [1, 2, 3]) == [3] * 3


def test_wrappers_do_not_matter_and_a_frozen_parameter_is_named(groups, models):
    wrapped = [models[0], torch.nn.DataParallel(models[1]), models[2]]
    models[2][0] = torch.nn.DataParallel(models[2][0])
    sync(groups, wrapped)
    average(groups, wrapped)
    models[1][2].bias.requires_grad_(False)
    assert all('"2.bias"' in message and "requires_grad" in message for message in errors_of(groups, wrapped))
    models[1][2].bias.requires_grad_(True)
    assert sync(groups, wrapped) == [False] * 3
    average(groups, wrapped)


def fingerprint(parameter, rounds):
    fingerprints = Fingerprints()
    fingerprints.sample([{"parameter": parameter}], rounds, is_fresh=True)
    return fingerprints.of([parameter])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_sample_reaches_every_element_whatever_the_memory_format(dtype):
    values = seeded(1, 40, 30, 3, 3).to(dtype)
    plain, last = (torch.nn.Parameter(each) for each in (values, values.to(memory_format=torch.channels_last)))
    # A step of three rounds.
    turns = range(0, 21, 3)
    before = [fingerprint(plain, rounds) for rounds in turns]
    assert [fingerprint(last, rounds) for rounds in turns] == before
    for at in [*range(7), values.numel() - 1]:
        changed = torch.nn.Parameter(values.clone())
        changed.data.view(-1)[at] += 1
        assert sum(fingerprint(changed, rounds) != old for rounds, old in zip(turns, before, strict=True)) == 1
