"""Loops that do something behind DiLoCo's back, and would otherwise end with a wrong model and no error."""

import pytest
import torch
from diloco_support import Job, assert_same, enter, network, warnings_logged
from group_support import failure
from site_support import Sites, results_of


@pytest.fixture(scope="module")
def alone():
    """Runs a function on both ranks of a site, which joins anew since an error puts it out of its group."""
    with Sites() as sites:
        site = sites.site(2)

        def run(function, *args):
            results_of(site.run(enter, sites.group("--min-workers", 1)))
            results_of(site.run(function, *args))

        yield run


def stepping_another_optimizer(kind):
    job = Job(0, kind)
    job.optimizer = torch.optim.AdamW(job.model.parameters(), 0.02)
    job.scheduler = torch.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.97)
    trained = {}

    def train():
        with job.diloco:
            job.until(20)
            trained.update(job.weights())

    with warnings_logged() as warnings:
        error = failure(train)
    assert error.code == "BAD_ARGUMENT" and "has not stepped" in error.message
    assert warnings == [error.message]
    assert_same(job.weights(), trained)


def test_a_block_whose_optimizer_never_steps_fails_and_keeps_the_trained_weights(alone):
    alone(stepping_another_optimizer, "fsdp")


def loading_inside_the_block():
    job = Job(0, "ddp")
    with job.diloco:
        job.module.load_state_dict(network(seed=1).state_dict())
        error = failure(job.step)
        assert error.code == "BAD_ARGUMENT" and "load checkpoints before the block" in error.message
        job.until(1)


def test_weights_that_are_loaded_inside_the_block_are_refused(alone):
    alone(loading_inside_the_block)


def changing_a_little_and_accumulating():
    job = Job(0, "ddp")
    with warnings_logged() as warnings, job.diloco:
        job.module[0].bias.data.zero_()
        for _ in range(20):
            job.loss().backward()
        job.until(4)
    assert job.diloco.outer_steps and not warnings


def test_a_layer_may_set_itself_up_and_the_first_step_may_take_many_passes(alone):
    alone(changing_a_little_and_accumulating)
