"""Updates of an offline engine with two ranks and a mixture of experts, whose core is in the caller's process."""

from itertools import count

import pytest
import torch
from engines import offline
from safetensors.torch import load_file
from tiny_models import mixture, save
from updating import (
    ASKED,
    BACK_END,
    ENGINE,
    apply,
    failure_of,
    follow,
    generates,
    init,
    push,
    receive,
    unfollow,
    wait_until,
)

import tensorswap.torch as ts

_names = count()


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = save(mixture(0), tmp_path_factory.mktemp("mixture"))
    with offline(folder, tensor_parallel_size=2, **ENGINE, **BACK_END) as running:
        running.fresh = running.generate(ASKED)
        yield running


@pytest.fixture
def publisher():
    with ts.Publisher(f"two-ranks-{next(_names)}") as opened:
        yield opened


def in_workers(engine, function, *args):
    return engine.call(lambda llm: llm.collective_rpc(function, args=args))


def fail_a_copy_on_rank_1(worker, after):
    from tensorswap.vllm._layer_weights import LayerWeights

    copy, copies = LayerWeights.copy_to_layer, count()

    def failing(weights):
        if next(copies) == after:
            LayerWeights.copy_to_layer = copy
            raise MemoryError("out of memory")
        copy(weights)

    if worker.rank == 1:
        LayerWeights.copy_to_layer = failing


def test_a_load_that_fails_midway_on_one_rank_is_undone_on_both(engine, publisher):
    engine.call(init, publisher.ticket)
    # The first time, the old weights are those that the engine started with.
    for seed in (1, 2):
        before = engine.generate(ASKED)
        number = publisher.publish(mixture(seed)).version
        in_workers(engine, fail_a_copy_on_rank_1, 9)
        assert "rank 1 failed: MemoryError" in failure_of(engine, push, number)
        assert engine.generate(ASKED) == before
        engine.call(push, number)
        assert generates(engine, mixture(seed))


def test_both_ranks_are_one_follower_whether_pushed_or_pulled(engine, publisher):
    engine.call(init, publisher.ticket)
    engine.call(push, publisher.publish(mixture(3)).version)
    assert generates(engine, mixture(3))
    publisher.wait_applied(1, timeout=60)
    assert len(publisher.followers) == 1

    engine.call(follow, publisher.ticket)
    publisher.publish(mixture(0))
    while engine.call(apply) != 2:
        pass
    assert engine.generate(ASKED) == engine.fresh
    publisher.wait_applied(2, timeout=60)
    assert len(publisher.followers) == 1
    engine.call(unfollow)


def test_an_expert_that_is_missing_or_misshapen_is_refused(engine, publisher, tmp_path):
    good = load_file(save(mixture(4), tmp_path) / "model.safetensors")
    expert, query = "model.layers.1.mlp.experts.2.up_proj.weight", "model.layers.0.self_attn.q_proj.weight"
    before = engine.generate(ASKED)
    engine.call(init, publisher.ticket)
    misfits = [
        ({name: tensor for name, tensor in good.items() if name != expert}, "lacks part of model.layers.1.mlp.experts"),
        (good | {expert: good[expert][:64]}, "model.layers.1.mlp.experts"),
        (good | {query: torch.cat([good[query], good[query]])}, "larger than the engine's"),
    ]
    for weights, cause in misfits:
        assert cause in failure_of(engine, push, publisher.publish(weights).version)
        assert engine.generate(ASKED) == before


def push_without_a_reset(llm, number):
    core = llm.llm_engine.engine_core.engine_core
    core.reset_prefix_cache = lambda **_: True
    push(llm, number)
    del core.reset_prefix_cache


def test_these_checks_would_notice_a_stale_prefix_cache(engine, publisher):
    engine.generate(ASKED)
    engine.call(init, publisher.ticket)
    engine.call(push_without_a_reset, publisher.publish(mixture(5)).version)
    assert not generates(engine, mixture(5))
    engine.call(lambda llm: llm.reset_prefix_cache())
    assert generates(engine, mixture(5))


def begin_a_request(llm):
    from vllm import SamplingParams

    llm.llm_engine.add_request("begun", {"prompt_token_ids": [5, 6]}, SamplingParams(max_tokens=9, ignore_eos=True))
    llm.llm_engine.step()


def end_requests(llm):
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()


def test_an_update_is_refused_while_a_request_that_the_caller_steps_is_under_way(engine, publisher):
    engine.call(init, publisher.ticket)
    engine.call(receive, publisher.publish(mixture(6)).version)
    engine.call(begin_a_request)
    assert "would mix two versions" in failure_of(engine, lambda llm: llm.finish_weight_update())
    engine.call(end_requests)
    engine.call(lambda llm: llm.finish_weight_update())
    assert generates(engine, mixture(6))


def move_rank_1_to_another_host(worker):
    from tensorswap.vllm import _transfer_engine

    if worker.rank == 1:
        _transfer_engine.host_id = lambda: "another host"


def test_a_rank_on_another_host_fetches_for_itself(engine, publisher):
    in_workers(engine, move_rank_1_to_another_host)
    engine.call(follow, publisher.ticket)
    for seed in (7, 8):
        number = publisher.publish(mixture(seed)).version
        assert engine.call(apply) == number
        assert generates(engine, mixture(seed))
        publisher.wait_applied(number, followers=2, timeout=60)
    engine.call(unfollow)


def test_an_engine_that_is_shut_down_follows_no_more(engine, publisher):
    engine.call(follow, publisher.ticket)
    wait_until(lambda: publisher.followers)
    engine.call(lambda llm: llm.llm_engine.engine_core.shutdown())
    wait_until(lambda: not publisher.followers)
    engine.call(unfollow)
