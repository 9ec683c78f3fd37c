"""Whole engines: each generates the tokens and logprobs of an ordinary load."""


import re
import shutil
from contextlib import nullcontext

import pytest
import sources
import tiny_models
from engines import is_same, offline, served
from peers import eventually, serving

import tensorswap
import tensorswap.torch as ts

OURS = {"load_format": "tensorswap"}
TWO_RANKS = OURS | {"tensor_parallel_size": 2}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {"dense": tiny_models.dense(), "mixture": tiny_models.mixture(), "newer": tiny_models.dense(seed=1)}
    return {
        name: tiny_models.save(model, tmp_path_factory.mktemp(name), max_shard_size="800KB")
        for name, model in made.items()
    }


@pytest.fixture(scope="module")
def ordinary(folders):
    outputs = {}
    for name in ("dense", "mixture"):
        with offline(folders[name]) as engine:
            outputs[name] = engine.generate()
    return outputs


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    with sources.peer(tmp_path_factory.mktemp("sender")) as started:
        yield started


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSWAP_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def without_weights(folder, to):
    return shutil.copytree(folder, to / "config", ignore=shutil.ignore_patterns("*.safetensors*"))


def copies(sent, folder):
    return round(sent / sources.weight_bytes(folder), 1)


def test_a_snapshot_loads_its_own_version_and_reloads_others(tmp_path):
    """On a CPU, vLLM's reload leaves a tied head stale and spoils experts, so this model has neither."""
    models = [tiny_models.dense(seed, tie_word_embeddings=False) for seed in (0, 1)]
    old_folder, new_folder = (tiny_models.save(model, tmp_path / str(n)) for n, model in enumerate(models))
    old, new = map(tiny_models.expected, models)
    assert not is_same(old, new)
    with ts.Publisher("policy", keep=3) as publisher:
        publisher.publish(old_folder)
        folder = tensorswap.snapshot(publisher.ticket, weights=False)
        publisher.publish(new_folder)

        def reload(path=None):
            engine.call(lambda llm: llm.collective_rpc("reload_weights", kwargs={"weights_path": path}))
            engine.call(lambda llm: llm.reset_prefix_cache())
            return engine.generate()

        with offline(folder, **OURS) as engine:
            assert is_same(engine.generate(), old)
            assert is_same(reload(), old)
            assert is_same(reload(publisher.ticket), new)
            publisher.publish(old_folder)
            assert is_same(reload(), new)
            assert is_same(reload(publisher.ticket), old)
            assert is_same(reload(str(new_folder)), new)


def version_agreed(worker, ticket):
    """Each rank looks up another version, as hosts do if the channel moves between their starts."""
    from tensorswap.vllm._agreement import open_agreed
    from tensorswap.vllm._sources import Plan

    plan = Plan({"model": f"{ticket}@{worker.rank + 1}"}, "engine", {})
    model = open_agreed(lambda: plan.find("engine"), lambda source: plan.open(source, "engine"))
    model.close()
    return model.source.version, model.identity


def test_two_ranks_share_one_download_and_one_version_with_no_daemon(folders, ordinary, peer, home, tmp_path):
    ticket, before = peer.add(folders["dense"]), peer.sent()
    config = {"model": ticket, "timeout": 120}
    with offline(without_weights(folders["dense"], tmp_path), model_loader_extra_config=config, **TWO_RANKS) as engine:
        assert is_same(engine.generate(), ordinary["dense"])
        assert copies(peer.sent() - before, folders["dense"]) == 1
        assert "<secret>" in engine.log() and ticket[:40] not in engine.log()
        eventually(lambda: not list(home.glob("kept/*/*")))

        with ts.Publisher("policy") as publisher:
            first, _ = (publisher.publish(folders[name]) for name in ("dense", "newer"))
            agreed = engine.call(lambda llm, *args: llm.collective_rpc(version_agreed, args=args), publisher.ticket)
        assert agreed == [("@1", first.root)] * 2


def test_models_load_from_s3(folders, ordinary, tmp_path):
    for name in ordinary:
        shutil.copytree(folders[name], tmp_path / "all" / name)
    with sources.s3(tmp_path / "all", "s3://models") as env:
        # The last finds its files in the home.
        for name, ranks in (("dense", 1), ("mixture", 2), ("mixture", 1)):
            config = without_weights(folders[name], tmp_path / f"{name}-{ranks}")
            options = {"model_loader_extra_config": {"model": f"s3://models/{name}"}, "tensor_parallel_size": ranks}
            with offline(config, env, **OURS, **options) as engine:
                assert is_same(engine.generate(), ordinary[name])


def test_a_server_with_two_ranks_takes_one_copy_of_its_revision_from_the_hub(folders, ordinary, tmp_path):
    with (
        sources.hub(folders["dense"], folders["newer"], cache=tmp_path) as hub,
        served("org/model", hub.env, revision=hub.commits[0][:10], **TWO_RANKS) as server,
    ):
        assert is_same(server.generate(), ordinary["dense"])
        assert f"at version @{hub.commits[0]}" in server.log()
        assert copies(hub.sent(), folders["dense"]) == 1


@pytest.mark.parametrize(("ranks", "has_daemon"), [(1, False), (2, True)])
def test_a_server_loads_a_mixture_from_a_ticket(folders, ordinary, peer, tmp_path, ranks, has_daemon):
    ticket, before = peer.add(folders["mixture"]), peer.sent()
    (tmp_path / "ticket").write_text(ticket)
    config = {"model": f"@{tmp_path}/ticket" if has_daemon else ticket}
    options = OURS | {"model_loader_extra_config": config, "tensor_parallel_size": ranks}
    with (
        serving("daemon") if has_daemon else nullcontext(),
        served(without_weights(folders["mixture"], tmp_path), **options) as server,
    ):
        assert is_same(server.generate(), ordinary["mixture"])
        assert copies(peer.sent() - before, folders["mixture"]) == 1
        assert ticket[:40] not in server.log()


def norms_of(worker):
    return {name: weight.tolist() for name, weight in worker.get_model().named_parameters() if "layernorm" in name}


def test_the_stages_of_a_pipeline_take_only_their_layers(folders, peer):
    """It looks at the weights, because vLLM's scheduler fails on a pipeline of CPUs."""
    folder = tensorswap.snapshot(peer.add(folders["dense"]), weights=False)
    with offline(folder, pipeline_parallel_size=2, **OURS) as engine:
        first, second = engine.call(lambda llm: llm.collective_rpc(norms_of))
        assert re.findall(r"Streaming (\d+) of 20 tensors", engine.log()) == ["11", "11"]
    saved = tiny_models.dense().state_dict()
    assert first | second == {name: weight.tolist() for name, weight in saved.items() if "layernorm" in name}


def test_a_server_loads_a_real_model_from_the_hub(tmp_path):
    env = {"HF_HUB_CACHE": str(tmp_path / "cache")}
    with served(SMOL, env, **OURS) as server:
        output = server.generate()
        assert "Streaming 272 of 272 tensors" in server.log()
    # The default loader finds the same files in the cache.
    with offline(SMOL, env) as engine:
        assert is_same(output, engine.generate())
    shutil.rmtree(tmp_path / "cache")
