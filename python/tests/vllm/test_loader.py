"""What the loader makes of many kinds of model. One engine's process builds them all, from vLLM's own config."""

import hashlib
import json
import shutil
import subprocess
import sys

import pytest
import sources
import tiny_models
import torch
from engines import SMALL, EngineError, offline
from safetensors.torch import load_file, save_file

import tensorswap


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny_models.save(tiny_models.dense(), tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    with sources.peer(tmp_path_factory.mktemp("sender")) as started:
        yield started


@pytest.fixture(scope="module")
def engine(dense):
    with offline(dense, load_format="tensorswap") as started:
        yield started


def config_of(path, options):
    from vllm import EngineArgs

    return EngineArgs(model=str(path), **SMALL | {"load_format": "tensorswap"} | options).create_engine_config()


def hashes_of(model):
    def as_bytes(tensor):
        return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()

    return {name: hashlib.sha256(as_bytes(tensor)).hexdigest() for name, tensor in model.state_dict().items()}


def load(_, path, options, env=None, is_draft=False):
    """The hash of each of the model's tensors."""
    import vllm.model_executor.model_loader.base_loader as base
    from vllm.config import replace, set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    with pytest.MonkeyPatch.context() as patch:
        for name, value in (env or {}).items():
            patch.setenv(name, value)
        # On a CPU this step hides the weights in kernels' own memory, where they could not be compared.
        patch.setattr(base, "process_weights_after_loading", lambda *_: None)
        config = config_of(path, options)
        with set_current_vllm_config(config):
            model = get_model(vllm_config=config)
            if is_draft:
                of_draft = replace(config, model_config=config.speculative_config.draft_model_config)
                model = get_model(vllm_config=of_draft, prefix="draft")
    return hashes_of(model)


def assert_loads_as_usual(engine, peer, folder, **options):
    usual = engine.call(load, folder, options | {"load_format": "auto"})
    assert engine.call(load, tensorswap.snapshot(peer.add(folder), weights=False), options) == usual
    return usual


def changed(folder, to, change, **config):
    """A copy whose tensors `change` has edited."""
    copy = shutil.copytree(folder, to / "changed")
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    (copy / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return copy


def test_a_plain_folder_loads(engine, dense, tmp_path):
    usual = engine.call(load, dense, {"load_format": "auto"})
    assert engine.call(load, dense, {}) == usual
    other = tiny_models.save(tiny_models.dense(seed=1), tmp_path)
    assert engine.call(load, other, {"model_loader_extra_config": {"model": str(dense)}}) == usual


def test_a_head_that_the_config_wrongly_calls_tied_is_loaded(engine, peer, dense, tmp_path):
    folder = changed(dense, tmp_path, lambda tensors: tensors.update({"lm_head.weight": torch.ones(256, 128)}))
    usual = assert_loads_as_usual(engine, peer, folder)
    assert usual["lm_head.weight"] != usual["model.embed_tokens.weight"]


def test_a_quantized_model_has_the_layers_that_its_files_have(engine, peer, dense, tmp_path):
    def quantize(tensors):
        torch.manual_seed(0)
        for name in [name for name in tensors if ".mlp." in name]:
            (outputs, inputs), stem = tensors.pop(name).shape, name.removesuffix("weight")
            tensors[f"{stem}qweight"] = torch.randint(1 << 30, (inputs // 8, outputs), dtype=torch.int32)
            tensors[f"{stem}qzeros"] = torch.full((inputs // 128, outputs // 8), 0x77777777, dtype=torch.int32)
            tensors[f"{stem}scales"] = torch.rand(inputs // 128, outputs).half()
            tensors[f"{stem}g_idx"] = torch.arange(inputs, dtype=torch.int32) // 128

    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
    folder = changed(dense, tmp_path, quantize, quantization_config=gptq)
    usual = assert_loads_as_usual(engine, peer, folder, dtype="bfloat16")
    assert {"model.layers.0.mlp.down_proj.qweight", "model.layers.0.self_attn.o_proj.weight"} <= usual.keys()


def test_weights_that_are_not_safetensors_load(engine, peer, dense, tmp_path):
    folder = shutil.copytree(dense, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(dense / "model.safetensors"), folder / "pytorch_model.bin")
    assert_loads_as_usual(engine, peer, folder)


def test_a_draft_has_its_own_weights(engine, peer, dense, tmp_path):
    draft = tiny_models.save(tiny_models.dense(seed=2, num_hidden_layers=1), tmp_path)
    speculation = {"method": "draft_model", "num_speculative_tokens": 2}
    options = {
        "model_loader_extra_config": {"model": peer.add(dense)},
        "speculative_config": speculation | {"model": tensorswap.snapshot(peer.add(draft), weights=False)},
    }
    assert engine.call(load, dense, options, None, True) == engine.call(load, draft, {"load_format": "auto"})


def names_with_secondary(_, path, other):
    from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader

    config, model = config_of(path, {}), torch.nn.Module()
    model.is_unused_checkpoint_weight = lambda name: "layers" in name
    model.secondary_weights = [DefaultModelLoader.Source(other, None, subfolder="tower", prefix="audio.")]
    loader = get_model_loader(config.load_config)
    loader.download_model(config.model_config)
    return [name for name, _ in loader.get_all_weights(config.model_config, model)]


def test_secondary_weights_follow_and_unused_ones_are_left(engine, peer, dense, tmp_path):
    folder = shutil.copytree(dense, tmp_path / "both")
    (folder / "tower").mkdir()
    save_file({"filter": torch.ones(3)}, folder / "tower" / "model.safetensors")
    snapshot = tensorswap.snapshot(peer.add(folder), weights=False)
    names = engine.call(names_with_secondary, snapshot, snapshot)
    assert names == ["model.embed_tokens.weight", "model.norm.weight", "audio.filter"]


def test_a_weight_that_was_not_loaded_fails_the_start(engine, peer, dense, tmp_path):
    ticket = peer.add(changed(dense, tmp_path, lambda tensors: tensors.pop("model.norm.weight")))
    with pytest.raises(EngineError, match=r"not initialized from checkpoint.*model\.norm\.weight"):
        engine.call(load, dense, {"model_loader_extra_config": {"model": ticket}})


def test_a_file_that_fails_its_hash_fails_the_start(engine, dense, tmp_path):
    with (
        sources.hub(dense, cache=tmp_path, is_wrong=True) as hub,
        pytest.raises(EngineError, match=r"model\.safetensors.*BAD_CHECKSUM"),
    ):
        engine.call(load, dense, {"model_loader_extra_config": {"model": "hf://org/model"}}, hub.env)


def test_a_cached_snapshot_without_weights_stands_for_its_commit(engine, dense, tmp_path):
    newer = tiny_models.save(tiny_models.dense(seed=1), tmp_path / "newer")
    with sources.hub(dense, newer, cache=tmp_path / "cache") as hub:
        folder = tmp_path / "other-cache" / "models--org--model" / "snapshots" / hub.commits[0]
        shutil.copytree(dense, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        assert engine.call(load, folder, {}, hub.env) == engine.call(load, dense, {"load_format": "auto"})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "has no weights, and does not say where they are"),
        ({"model": 7}, "must be a ticket, @file"),
        ({"model": "@/no/such/file"}, "cannot read a ticket"),
        ({"model": "org/name"}, "write hf://org/name"),
    ],
)
def test_errors_name_the_cause(engine, dense, tmp_path, config, message):
    folder = shutil.copytree(dense, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(EngineError, match=message):
        engine.call(load, folder, {"model_loader_extra_config": config})


def test_a_snapshot_without_a_tokenizer_says_so(engine, peer, dense, tmp_path):
    bare = shutil.copytree(dense, tmp_path / "bare", ignore=shutil.ignore_patterns("*token*"))
    folder = tensorswap.snapshot(peer.add(bare), weights=False)
    with pytest.raises(EngineError, match="has no tokenizer; name one with --tokenizer"):
        engine.call(load, folder, {})
    for options in ({"tokenizer": str(dense)}, {"skip_tokenizer_init": True}):
        assert engine.call(load, folder, options) == engine.call(load, dense, {"load_format": "auto"})


def test_a_misspelt_channel_is_refused_before_the_model_loads(engine, dense):
    with pytest.raises(EngineError, match=r"name the channel.*'chanel'"):
        engine.call(load, dense, {"load_format": "auto", "additional_config": {"tensorswap": {"chanel": "@ticket"}}})


def start_core_here(_, path, options):
    from vllm.v1.engine.core import EngineCore

    EngineCore(config_of(path, options), None, False)


def test_a_core_that_would_never_pull_is_refused(engine, dense):
    with pytest.raises(EngineError, match=r"use tensorswap\.vllm\.follow"):
        engine.call(start_core_here, dense, {"additional_config": {"tensorswap": {"channel": "@ticket"}}})


def test_the_entry_point_is_light_and_survives_a_vllm_without_its_hooks():
    code = """
import importlib.metadata, sys, types
sys.modules["vllm"] = types.ModuleType("vllm")
[point] = importlib.metadata.entry_points(group="vllm.general_plugins", name="tensorswap")
point.load()(), point.load()()
assert not {"torch", "tensorswap.vllm._loader"} & sys.modules.keys()
"""
    said = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stderr
    assert said.count("load format does not work with this release of vLLM") == 1
