"""Updates of an offline engine with one rank and a dense model, whose core has a process of its own."""

import os
import re
import signal
import subprocess
import sys
from contextlib import chdir
from itertools import count

import pytest
import torch
from engines import PROJECT, offline
from tiny_models import dense, save
from updating import (
    ASKED,
    BACK_END,
    CACHED,
    ENGINE,
    apply,
    failure_of,
    follow,
    free_address,
    generates,
    init,
    push,
    receive,
    unfollow,
    weights_of,
)

import tensorswap.torch as ts

_names = count()


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = save(dense(0), tmp_path_factory.mktemp("dense"))
    with offline(folder, {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}, **ENGINE, **BACK_END) as running:
        running.fresh = running.generate(ASKED)
        yield running


@pytest.fixture
def publisher():
    with ts.Publisher(f"one-rank-{next(_names)}", keep=3) as opened:
        yield opened


def cached_tokens(llm):
    return llm.generate({"prompt_token_ids": CACHED}, use_tqdm=False)[0].num_cached_tokens


def test_each_pushed_version_generates_as_a_fresh_load(engine, publisher):
    assert generates(engine, dense(0))
    engine.call(init, publisher.ticket)
    for seed in (1, 2):
        assert engine.call(cached_tokens) > 0
        number = publisher.publish(dense(seed)).version
        engine.call(receive, number)
        assert generates(engine, dense(seed - 1))
        engine.call(lambda llm: llm.finish_weight_update())
        assert generates(engine, dense(seed))
        assert engine.call(lambda llm: llm.get_weight_version()) == str(number)
        publisher.wait_applied(number, followers=1, timeout=60)
    engine.call(push, publisher.publish(dense(0)).version)
    assert engine.generate(ASKED) == engine.fresh


def test_a_push_loads_the_version_that_it_names_and_not_the_newest(engine, publisher):
    for seed in (1, 2, 3):
        publisher.publish(dense(seed))
    engine.call(init, publisher.ticket)
    for number in (2, 3, 1):
        engine.call(push, number)
        assert generates(engine, dense(number))


def test_a_version_that_does_not_fit_changes_nothing(engine, publisher):
    engine.call(init, publisher.ticket)
    engine.call(push, publisher.publish(dense(1)).version)
    good, layer = weights_of(dense(2)), "model.layers.1"
    up, key = f"{layer}.mlp.up_proj.weight", f"{layer}.self_attn.k_proj.weight"
    misfits = [
        ({key: None}, f"lacks part of {layer}.self_attn.qkv_proj.weight"),
        ({"model.norm.weight": None}, "lacks model.norm.weight"),
        ({f"{layer}.mlp.down_proj.weight": None}, f"lacks {layer}.mlp.down_proj.weight"),
        ({"value_head.weight": torch.ones(4)}, "value_head"),
        ({f"{layer}.self_attn.o_proj.bias": torch.ones(128)}, "o_proj.bias"),
        ({up: good[up][:100]}, f"{up} [100, 128]"),
        ({up: torch.cat([good[up], good[up]])}, f"{up} of version"),
        ({"lm_head.weight": torch.ones(256, 128)}, "ties"),
    ]
    for changes, cause in misfits:
        weights = {name: tensor for name, tensor in (good | changes).items() if tensor is not None}
        assert cause in failure_of(engine, push, publisher.publish(weights).version)
        assert "start_weight_update" in failure_of(engine, lambda llm: llm.finish_weight_update())
        assert generates(engine, dense(1))
    assert [follower.applied for follower in publisher.followers] == [1]
    engine.call(push, publisher.publish(dense(2).state_dict()).version)
    assert generates(engine, dense(2))


def test_bad_calls_name_their_cause(engine, publisher):
    assert "BAD_TICKET" in failure_of(engine, init, "no ticket")
    assert "init_weight_transfer_engine first" in failure_of(engine, push, 1)
    assert "colour" in failure_of(engine, init, publisher.ticket, {"colour": "red"})
    engine.call(init, publisher.ticket)
    assert '{"version": n}' in failure_of(engine, push, "1")
    engine.call(follow, publisher.ticket)
    assert "takes no pushed update" in failure_of(engine, push, 1)
    engine.call(unfollow)
    assert "CLOSED" in failure_of(engine, apply)
    engine.call(push, publisher.publish(dense(1)).version)
    assert generates(engine, dense(1))


def test_a_pull_catches_up_and_passes_over_a_misfit(engine, publisher):
    for seed in (1, 2):
        publisher.publish(dense(seed))
    engine.call(follow, publisher.ticket)
    assert engine.call(apply) == 2
    assert generates(engine, dense(2))
    assert engine.call(apply, False) is None

    for seed in (3, 4):
        publisher.publish(dense(seed))
    publisher._wait_held(4, timeout=60)
    assert generates(engine, dense(2))
    assert engine.call(apply) == 4
    assert generates(engine, dense(4))

    publisher.publish(dense(5, num_hidden_layers=1))
    assert "NO_MATCH" in failure_of(engine, apply)
    assert engine.call(apply, False) is None
    assert generates(engine, dense(4))
    publisher.publish(dense(0))
    assert engine.call(apply) == 6
    assert engine.generate(ASKED) == engine.fresh
    publisher.wait_applied(6, followers=1, timeout=60)
    engine.call(unfollow)


def test_a_pull_goes_on_with_a_trainer_that_has_restarted(engine):
    address = free_address()
    for seed in (1, 2):
        with ts.Publisher("restarted", listen=address) as publisher:
            if seed == 1:
                engine.call(follow, publisher.ticket)
            publisher.publish(dense(seed))
            assert engine.call(apply) == seed
            publisher.wait_applied(seed, timeout=60)
        assert generates(engine, dense(seed))
    engine.call(unfollow)


def test_a_wait_for_a_version_can_time_out(engine, publisher):
    engine.call(follow, publisher.ticket)
    try:
        failure = failure_of(engine, lambda llm: llm.updates.apply(wait=True, timeout=0.2))
        assert "no new version has arrived in 0.2 s" in failure and "TIMEOUT" in failure
        publisher.publish(dense(5))
        assert engine.call(lambda llm: llm.updates.apply(wait=True, timeout=60)) == 1
    finally:
        engine.call(unfollow)


def follow_from_home(llm, home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        follow(llm, "@~/ticket", {"dir": "~/versions"})


def test_follow_expands_a_tilde(engine, publisher, tmp_path):
    (tmp_path / "ticket").write_text(publisher.ticket)
    publisher.publish(dense(5))
    engine.call(follow_from_home, tmp_path)
    try:
        assert engine.call(apply) == 1
        assert any((tmp_path / "versions").iterdir())
    finally:
        engine.call(unfollow)


def test_a_publisher_that_dies_midway_fails_the_push(engine, tmp_path):
    script = """if True:
        import sys, tensorswap.torch as ts
        publisher = ts.Publisher("dying", max_upload="100kB")
        publisher.publish(sys.argv[1])
        print(publisher.ticket, flush=True)
        input()"""
    command = [sys.executable, "-c", script, save(dense(3), tmp_path / "next")]
    before = engine.generate(ASKED)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as trainer:
        try:
            engine.call(init, trainer.stdout.readline().strip(), {"timeout": "3s"})
        finally:
            trainer.send_signal(signal.SIGKILL)
    assert "nothing of version 1 has come for 3 s" in failure_of(engine, push, 1)
    assert engine.generate(ASKED) == before
    with ts.Publisher("dying") as publisher:
        engine.call(init, publisher.ticket)
        engine.call(push, 1)
    assert generates(engine, dense(3))


@pytest.mark.skipif(os.geteuid() != 0, reason="a small disk has to be mounted")
def test_a_full_disk_fails_the_push_until_there_is_room(engine, publisher, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512k", "small", tmp_path], check=True)
    try:
        before = engine.generate(ASKED)
        engine.call(init, publisher.ticket, {"dir": str(tmp_path / "versions")})
        assert "DISK_FULL" in failure_of(engine, push, publisher.publish(dense(4)).version)
        assert engine.generate(ASKED) == before
        subprocess.run(["mount", "-o", "remount,size=16m", tmp_path], check=True)
        engine.call(push, 1)
        assert generates(engine, dense(4))
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def send_through_a_stream(llm, seed):
    from vllm.distributed.weight_transfer import WeightTransferTrainerFactory, base

    import tensorswap.vllm

    class OwnSource(base.ModuleSource):
        pass

    info = tensorswap.vllm.TrainerInitInfo(channel="stream", rank=0)
    sender = WeightTransferTrainerFactory.trainer_init(info, client=llm, source=OwnSource(dense(seed)))
    sender.send_weights()
    sender.shutdown()


def test_a_sender_takes_a_source_of_the_users_own(engine):
    engine.call(send_through_a_stream, 6)
    assert generates(engine, dense(6))


def run_in(llm, folder, code):
    names = {"llm": llm, "batches": [["t5 t6"], ["t7"]]}
    with chdir(folder):
        exec(code, names)
    return names.get("version")


def test_the_guides_blocks_pull_and_push(engine, publisher, tmp_path):
    page = (PROJECT.parent / "docs/guides/feed-rollout-servers.md").read_text()
    pulling, pushing = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if " llm." in f" {code}")
    (tmp_path / "policy.ticket").write_text(publisher.ticket)
    for seed in (7, 8):
        publisher.publish(dense(seed))
    assert engine.call(run_in, tmp_path, pulling) == 2
    assert generates(engine, dense(8))
    engine.call(run_in, tmp_path, pushing.replace("@", f"@{tmp_path}/"))
    assert generates(engine, dense(7))
