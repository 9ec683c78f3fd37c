"""Saving and resuming DiLoCo, and sites of several ranks."""

import io
import json
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from diloco_support import LONG, Job, assert_finite, assert_same, found, group, on_each, warnings_logged
from group_support import ROOT, failure
from site_support import Sites
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tensorswap.torch as ts

STEPS = 9


@pytest.fixture(scope="module")
def sites():
    with Sites() as sites:
        yield sites


@pytest.fixture(scope="module")
def trio(sites):
    members = [sites.site() for _ in range(3)]
    found(sites, members)
    return members


@pytest.fixture(scope="module")
def jobs(sites):
    members = [sites.site(ranks=2) for _ in range(2)]
    found(sites, members)
    return members


def saving(_, **settings):
    """The data is dealt by rank. Returns a checkpoint of every step, the last weights, and the rank."""
    job, saved = Job(0, **settings), []
    with job.diloco:
        job.number = group().rank
        for step in range(STEPS):
            job.until(step)
            saved.append(job.saved())
        job.until(STEPS)
    return saved, job.weights(), job.number


def resuming(number, saved, is_inside=False, **settings):
    job = Job(0, seed=number + 1, **settings)
    if not is_inside:
        job.load(saved[number])
    with job.diloco:
        if is_inside:
            job.load(saved[number])
        job.number, first_step = group().rank, job.progress["step"]
        job.until(STEPS)
    return job.weights(), job.number, first_step


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"wire": "int8", "fragments": 2, "delay": 3}, [5, 6]),
        ({"density": 0.1, "delay": 2}, [5]),
        *(
            pytest.param({**wire, **overlap}, range(STEPS), marks=LONG)
            for wire in ({"wire": "exact"}, {"wire": "bf16", "dtype": torch.bfloat16}, {}, {"density": 0.1})
            for overlap in ({}, {"fragments": 2, "delay": 2})
        ),
    ],
)
def test_a_resumed_run_ends_with_the_same_bits_though_the_sites_trade_places(trio, settings, steps):
    saved, weights, ranks = zip(*on_each(trio, saving, **settings), strict=True)
    for step in steps:
        order = [(number + 1 + step % 2) % 3 for number in range(3)]
        resumed = on_each(trio, resuming, [saved[each][step] for each in order], step % 2 == 0, **settings)
        assert [rank for _, rank, _ in resumed] == [ranks[each] for each in order]
        assert_same(weights[0], *(each for each, _, _ in resumed))


def test_saving_changes_nothing(trio):
    settings = {"fragments": 2, "delay": 1}
    assert_same(on_each(trio, saving, **settings)[0][1], on_each(trio, never_saving, **settings)[0])


def never_saving(_, **settings):
    job = Job(0, **settings)
    with job.diloco:
        job.number = group().rank
        job.until(STEPS)
    return job.weights()


@pytest.mark.parametrize("is_inside", [False, True])
def test_sites_with_older_checkpoints_take_the_newest_state(trio, is_inside):
    saved = [each for each, _, _ in on_each(trio, saving, delay=2)]
    resumed = on_each(trio, resuming, [saved[0][3], saved[1][5], saved[2][3]], is_inside, delay=2)
    assert [first_step for _, _, first_step in resumed] == [5, 5, 5]
    assert_same(*(weights for weights, _, _ in resumed))


def as_bytes(state):
    file = io.BytesIO()
    torch.save(state, file)
    return file.getvalue()


def in_two_blocks(number, is_resumed):
    job = Job(number, delay=1)
    with job.diloco:
        job.until(4)
        with torch.inference_mode():
            state = job.diloco.state_dict()
        before = as_bytes(state)
        job.until(10)
    assert as_bytes(state) == before
    assert "delay is 0 here, and 1 in the saved state" in failure(Job(number).diloco.load_state_dict, state).message
    assert "0.weight is" in failure(Job(number, delay=1, dtype=torch.float64).diloco.load_state_dict, state).message
    assert failure(job.diloco.load_state_dict, job.model.state_dict()).code == "BAD_ARGUMENT"
    if is_resumed:
        saved, job = job.saved(), Job(number, seed=5, delay=1)
        job.load(saved)
    group().barrier()
    job.model[5].bias.data.fill_(100)
    with job.diloco:
        job.until(16)
    return job.weights()


def test_a_checkpoint_from_after_the_block_goes_on_as_a_second_block_does(trio):
    weights = [*on_each(trio, in_two_blocks, False), *on_each(trio, in_two_blocks, True)]
    assert_same(*weights)
    assert weights[0]["5.bias"] > 99


def tensor_or_dict(value):
    is_tensor = value.keys() == {"dtype", "values"}
    return torch.tensor(value["values"], dtype=getattr(torch, value["dtype"])) if is_tensor else value


def finishing_the_sample(number):
    sample = json.loads((ROOT / "test/compat/samples/diloco.json").read_text(), object_hook=tensor_or_dict)
    model = torch.nn.Linear(2, 1)
    model.load_state_dict(sample["model"])
    diloco = ts.DiLoCo(group(), model, torch.optim.SGD(model.parameters()), every=2, delay=1)
    diloco.load_state_dict(sample["diloco"])
    with diloco:
        assert diloco.outer_steps == 1
    torch.testing.assert_close(model.state_dict(), sample["finished"], atol=1e-3, rtol=0)


def test_a_stored_state_still_loads(trio):
    on_each(trio, finishing_the_sample)


def evaluating(number, kind, **settings):
    job = Job(number, kind, seed=number, **settings)
    with job.diloco:
        while job.progress["step"] < 7 - 2 * number:
            job.step()
            # FSDP2 needs every rank, and is left unsharded. Under DDP, one rank evaluates while the other waits.
            with torch.no_grad():
                if kind != "ddp" or dist.get_rank() == 0:
                    job.module.eval()(torch.ones(2, 6, dtype=job.dtype))
            job.module.train()
            dist.barrier()
        with torch.no_grad():
            job.module.eval()(torch.ones(2, 6, dtype=job.dtype))
    with torch.no_grad():
        return {"output": job.module(torch.ones(2, 6, dtype=job.dtype)), **job.weights()}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ddp", {"fragments": 2, "delay": 1, "density": 0.2}),
        ("fsdp", {"dtype": torch.bfloat16, "delay": 2}),
        pytest.param("hsdp", {"fragments": 3}, marks=LONG),
    ],
)
def test_all_ranks_of_all_sites_end_alike_after_evaluations(jobs, kind, settings):
    assert_same(*on_each(jobs, evaluating, kind, **settings))


def poisoning_one_rank(number, kind):
    job = Job(number, kind, wire="exact", outer_lr=1, outer_momentum=0, every=2)

    def poison(*_):
        weight = job.module[0].weight.data
        if (number, dist.get_rank(), job.progress["step"]) == (1, 1, 1):
            (weight.to_local() if kind == "fsdp" else weight)[0, 0] = math.nan
        own.update(job.parameters())

    own = {}
    with job.optimizer.register_step_post_hook(poison), warnings_logged() as warnings, job.diloco:
        job.until(2)
        before, merged = dict(own), job.parameters()
        job.until(5)
    return before, merged, job.weights(), warnings


@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp", marks=LONG)])
def test_one_rank_that_is_not_finite_leaves_its_whole_site_out(jobs, kind):
    before, merged, last, warnings = zip(*on_each(jobs, poisoning_one_rank, kind), strict=True)
    assert_same(*merged)
    torch.testing.assert_close(merged[0], before[0])
    assert_same(*last)
    assert_finite(last[0])
    assert ["this site's change" in each[0] for each in warnings] == [False, False, True, True]


def through_dcp(number, kind, folder, is_resumed):
    job = Job(number, kind, seed=is_resumed, fragments=2, delay=1)
    folder = folder / f"{kind}{number}"

    def state():
        model, optimizer = get_state_dict(job.model, job.optimizer)
        others = {"diloco": job.diloco, "scheduler": job.scheduler, "progress": job.progress}
        return {"model": model, "optimizer": optimizer, **others}

    if is_resumed:
        dcp.load(loaded := state(), checkpoint_id=folder)
        set_state_dict(job.model, job.optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        job.progress.update(loaded["progress"])
    with job.diloco:
        job.until(6)
        if not is_resumed:
            dcp.save(state(), checkpoint_id=folder)
        job.until(STEPS)
    states = [None, None]
    dist.all_gather_object(states, job.diloco.state_dict())
    error = failure(job.diloco.load_state_dict, states[1 - dist.get_rank()])
    assert f"the rank is {dist.get_rank()} here" in error.message
    return job.parameters()


@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp", marks=LONG)])
def test_distributed_checkpoints_keep_each_rank_its_own_state(jobs, kind, tmp_path):
    assert_same(*(each for is_resumed in (0, 1) for each in on_each(jobs, through_dcp, kind, tmp_path, is_resumed)))
