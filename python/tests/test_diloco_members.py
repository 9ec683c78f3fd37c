"""DiLoCo while sites join, go, and lose their group."""

import json
import math

import pytest
import torch
from diloco_support import (
    LONG,
    Job,
    assert_finite,
    assert_same,
    enter,
    found,
    group,
    on_each,
    train,
    warnings_logged,
)
from group_support import failure
from peers import COMMAND
from site_support import Sites, hear, report, results_of
from torch.utils.checkpoint import checkpoint

import tensorswap.torch as ts


@pytest.fixture
def sites():
    with Sites() as sites:
        yield sites


class Checkpointed(torch.nn.Module):
    """The loop calls it, and DiLoCo is given the model inside, whose forward pass has gradients only in backward."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, inputs):
        return checkpoint(self.inner, inputs.requires_grad_(), use_reentrant=True)


def until_two_have_trained(number, is_checkpointed=False, **settings):
    """Trains until there have been two sites for a while. Returns each step's learning rate, and the last weights."""
    job, rates = Job(number, seed=number, **settings), {}
    job.model = Checkpointed(job.model) if is_checkpointed else job.model
    job.scheduler.gamma = 0.9999
    with warnings_logged() as warnings, job.diloco:
        report("training")
        assert bool(job.optimizer.state) == bool(number)
        while job.progress["step"] < job.progress.get("last", math.inf):
            rates[job.progress["step"]] = job.optimizer.param_groups[0]["lr"]
            job.step()
            if group().size == 2:
                job.progress.setdefault("last", job.progress["step"] + 9)
    return rates, job.weights(), job.diloco.outer_steps, warnings


def join_in(sites, ranks=None, **options):
    ticket = sites.group("--min-workers", 1)
    first, second = sites.site(ranks), sites.site(ranks)
    first.run(enter, ticket).results()
    first.run(until_two_have_trained, 0, **options).wait_for("training")
    second.run(enter, ticket).results()
    second.run(until_two_have_trained, 1, **options)
    return [each for values in results_of(first, second) for each in values]


@pytest.mark.parametrize(
    "options",
    [
        {"fragments": 2, "delay": 3},
        {"is_checkpointed": True},
        pytest.param({}, marks=LONG),
        pytest.param({"every": 1, "delay": 1, "density": 0.1}, marks=LONG),
        pytest.param({"ranks": 2, "kind": "fsdp", "fragments": 2, "delay": 2}, marks=LONG),
        pytest.param({"ranks": 2, "kind": "ddp", "delay": 1}, marks=LONG),
    ],
)
def test_a_joiner_begins_at_the_top_of_the_others_step(sites, options):
    rates, weights, outer_steps, warnings = zip(*join_in(sites, **options), strict=True)
    assert min(rates[-1]) > 0 and len(rates[-1]) == 10
    assert rates[-1] == {step: rate for step, rate in rates[0].items() if step >= min(rates[-1])}
    assert len(set(outer_steps)) == 1 and not any(warnings)
    assert_same(*weights)


def waiting_for_the_other(number, last_step, dies_at=None, is_poisoned=False, **settings):
    job = Job(number, seed=number, **settings)
    with warnings_logged() as warnings, job.diloco:
        first_step, first_weights = job.progress["step"], job.weights()
        job.until(dies_at or 0)
        if dies_at:
            report("ready to die")
            hear()
        if is_poisoned:
            job.until(8)
            job.module[5].bias.data.fill_(math.nan)
        job.until(last_step)
    return job.weights(), first_step, first_weights, warnings


@pytest.mark.parametrize(
    ("ranks", "flags", "settings"),
    [
        (None, (), {"is_poisoned": True}),
        pytest.param(2, ("--on-failure", "throw"), {"kind": "fsdp", "fragments": 2, "delay": 1}, marks=LONG),
    ],
)
def test_one_of_two_sites_waits_for_the_other_to_come_back(sites, ranks, flags, settings):
    first, second, third = (sites.site(ranks) for _ in range(3))
    ticket = found(sites, [first, second], *flags)
    first.run(waiting_for_the_other, 0, 14, **settings)
    settings = {**settings, "is_poisoned": False}
    second.run(waiting_for_the_other, 1, 14, 5, **settings).wait_for("ready to die")
    second.kill()
    third.run(enter, ticket).results()
    third.run(waiting_for_the_other, 1, 14, **settings)
    results = [each for values in results_of(first, third) for each in values]
    weights, first_steps, first_weights, warnings = zip(*results, strict=True)
    assert 5 <= first_steps[-1] <= 8
    assert ("WORKER_LOST" if flags else "waits for another site") in warnings[0][0]
    assert_finite(first_weights[-1])
    assert_same(*weights)
    assert_finite(weights[0])


def going_early(number, how):
    settings = {"wire": "exact", "outer_lr": 1, "outer_momentum": 0}
    job = Job(number, **settings)
    if number == 1:
        with pytest.raises(ZeroDivisionError) if how == "raise" else warnings_logged(), job.diloco:
            job.until(5)
            group().leave() if how == "leave" else 1 / 0
        assert job.diloco.state_dict() and failure(group().barrier).code == "CLOSED"
        return None
    with job.diloco:
        job.until(4)
        hear()
        reference = Job(number, **settings)
        reference.load(job.saved())
        job.until(10)
    reference.until(10)
    torch.testing.assert_close(job.parameters()["5.weight"], reference.parameters()["5.weight"])


@pytest.mark.parametrize("how", ["raise", pytest.param("leave", marks=LONG)])
def test_a_site_goes_without_waiting_and_the_failed_round_loses_nothing(sites, how):
    first, second = sites.site(), sites.site()
    ticket = sites.group("--min-workers", 1, "--on-failure", "throw")
    results_of(*(site.run(enter, ticket) for site in (first, second)))
    first.run(going_early, 0, how)
    second.run(going_early, 1, how).results()
    first.tell("go on")
    first.results()


def finishing_alone(number):
    job = Job(number)
    with warnings_logged() as warnings, job.diloco:
        job.until(6)
        if number:
            group().leave()
        before = job.weights()
    assert_same(before, job.weights())
    return warnings


@LONG
def test_a_site_does_not_wait_for_ever_for_a_quorum_once_it_has_finished(sites):
    members = [sites.site(), sites.site()]
    found(sites, members, wait=5)
    assert "ends with its own weights" in on_each(members, finishing_alone)[0][-1]


def with_every(number, values):
    try:
        return train(number, every=values[number])
    except ts.TensorSwapError as error:
        return error.message


def test_founders_whose_settings_differ_are_all_refused(sites):
    members = [sites.site(), sites.site()]
    found(sites, members)
    first, second = on_each(members, with_every, [4, 5])
    assert "every is 4 here, and 5" in first and "every is 5 here, and 4" in second


def until_told():
    job = Job(0)
    with job.diloco:
        job.until(4)
        report("training")
        while hear(0) is None:
            job.step()
    report("finished")
    hear()
    group().leave()


def refused(**settings):
    diloco = Job(1, **settings).diloco
    report("entering")
    return failure(diloco.__enter__)


@LONG
def test_joiners_that_misfit_or_come_too_late_fail_alone(sites):
    ticket = sites.group("--min-workers", 1)
    first, second = sites.site(), sites.site()
    first.run(enter, ticket).results()
    first.run(until_told).wait_for("training")
    second.run(enter, ticket).results()
    assert "delay is 1 here, and 0 in the group" in second.run(refused, delay=1).results()[0].message
    second.run(enter, ticket).results()
    first.tell("finish")
    first.wait_for("finished")
    second.run(refused).wait_for("entering")
    first.tell("leave")
    assert results_of(first, second)[1][0].code == "WORKER_LOST"


def losing_the_group(number, kind):
    job = Job(number, kind, wire="exact", delay=1)
    with pytest.raises(ts.TensorSwapError) as caught, job.diloco:
        job.until(6)
        report("at 6")
        hear()
        job.until(14)
    assert caught.value.code in ("COORDINATOR_LOST", "DROPPED", "ROUND_OUTCOME_UNKNOWN") and job.progress["step"] == 9
    enter(hear())
    state = (job.scheduler, job.progress)
    diloco = ts.DiLoCo(group(), job.model, job.optimizer, every=4, wire="exact", delay=1, state=state)
    diloco.load_state_dict(job.diloco.state_dict())
    with diloco:
        job.until(14)
    return job.weights()


def undisturbed(number, kind):
    job = Job(number, kind, wire="exact", delay=1)
    with job.diloco:
        job.until(14)
    return job.weights()


@pytest.mark.parametrize(("ranks", "kind"), [(None, "plain"), pytest.param(2, "fsdp", marks=LONG)])
def test_a_run_goes_on_in_a_new_group_with_nothing_lost(sites, ranks, kind):
    coordinator = sites.start(COMMAND, "group", "--json", "--listen", "127.0.0.1:0", "--lane-port", 0)
    ticket = json.loads(coordinator.stdout.readline())["ticket"]
    members = [sites.site(ranks), sites.site(ranks)]
    results_of(*(site.run(enter, ticket) for site in members))
    expected = on_each(members, undisturbed, kind)
    for number, site in enumerate(members):
        site.run(losing_the_group, number, kind)
    for site in members:
        site.wait_for("at 6")
    coordinator.kill()
    coordinator.wait()
    ticket = sites.group()
    for site in members:
        site.tell("go on")
        site.tell(ticket)
    assert_same(*expected, *(each for values in results_of(*members) for each in values))
