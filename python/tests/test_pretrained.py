import copy
import json
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from peers import serving
from safetensors.torch import load_file, save_file

import tensorswap.torch as ts

FILES = ["config.json", "generation_config.json", "model.safetensors"]
IDS = torch.arange(5, 29).view(2, 12)


def output_of(model):
    extra = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=IDS, **extra)[0]


@contextmanager
def shared(folder, *flags):
    with serving("share", folder, *flags) as share:
        yield share["ticket"]


def save_llama(folder, dtype=torch.bfloat16, shard="200KB", vocab_size=512):
    torch.manual_seed(1)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocab_size, **sizes)).to(dtype)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(folder, max_shard_size=shard)
    return transformers.LlamaForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("repo", "name"),
    [
        ("openai-community/gpt2", "GPT2LMHeadModel"),
        ("sentence-transformers/all-MiniLM-L6-v2", "BertModel"),
        ("google-t5/t5-small", "T5ForConditionalGeneration"),
    ],
)
def test_gives_exactly_the_outputs_of_an_ordinary_load(repo, name):
    folder = snapshot_download(repo, allow_patterns=FILES)
    ordinary = getattr(transformers, name).from_pretrained(folder)
    expected = output_of(ordinary)
    with shared(folder, *(f"--include={file}" for file in FILES if file != "generation_config.json")) as ticket:
        for lazy in (False, True):
            model = ts.from_pretrained(ticket, lazy=lazy)
            assert type(model) is type(ordinary)
            assert torch.equal(output_of(model), expected)
            assert len(list(model.parameters())) == len(list(ordinary.parameters()))


def test_loads_sharded_bf16_as_any_class_and_dtype(tmp_path):
    ordinary = save_llama(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    with shared(tmp_path) as ticket:
        for lazy in (False, True):
            model = ts.from_pretrained(ticket, lazy=lazy)
            assert model.dtype == torch.bfloat16 and model.generation_config.max_new_tokens == 7
            assert torch.equal(output_of(copy.deepcopy(model)), output_of(ordinary))
            assert {type(parameter) for parameter in model.parameters()} == {torch.nn.Parameter}
        base = ts.from_pretrained(ticket, transformers.AutoModel, lazy=True, dtype=torch.float32)
        expected = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.float32)
        assert torch.equal(output_of(base), output_of(expected))
        assert ts.from_pretrained(ticket, model_kwargs={"torch_dtype": torch.float16}).dtype == torch.float16
        moved = ts.from_pretrained(ticket, lazy=True, device="meta")
        assert {tensor.device.type for tensor in [*moved.parameters(), *moved.buffers()]} == {"meta"}


def test_lazy_returns_before_the_weights_and_fails_where_one_never_comes(tmp_path):
    save_llama(tmp_path, torch.float32, "1GB", vocab_size=200_000)
    with serving("share", tmp_path, "--max-upload", "1M") as share:
        model = ts.from_pretrained(share["ticket"], lazy=True, timeout=2)
        share["process"].send_signal(signal.SIGKILL)
        with pytest.raises(ts.TensorSwapError) as caught:
            output_of(model)
    assert caught.value.retryable


def test_a_lazy_model_trains_and_saves(tmp_path):
    ordinary = save_llama(tmp_path / "in")
    with shared(tmp_path / "in") as ticket:
        ts.from_pretrained(ticket, lazy=True).save_pretrained(tmp_path / "out")
        saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out")
        assert torch.equal(output_of(saved), output_of(ordinary))
        lazy = ts.from_pretrained(ticket, "AutoModelForCausalLM", lazy=True)
        for model in (lazy, ordinary):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
            model(IDS, labels=IDS).loss.backward()
            optimizer.step()
        assert torch.equal(output_of(lazy), output_of(ordinary))
        assert not torch.equal(output_of(lazy), output_of(saved))


def test_lazy_waits_for_experts_that_are_fused_as_they_load(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 8}
    transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=64, **sizes)).save_pretrained(tmp_path)
    expected = output_of(transformers.MixtralForCausalLM.from_pretrained(tmp_path))
    with shared(tmp_path, "--max-upload", "3M") as ticket:
        assert torch.equal(output_of(ts.from_pretrained(ticket, lazy=True)), expected)


def test_reads_legacy_names(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ordinary = transformers.BertModel(transformers.BertConfig(vocab_size=64, **sizes)).eval()
    torch.nn.init.normal_(ordinary.embeddings.LayerNorm.weight)
    ordinary.save_pretrained(tmp_path)
    old = {
        f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in ordinary.state_dict().items()
    }
    save_file(old, tmp_path / "model.safetensors")
    with shared(tmp_path) as ticket:
        assert torch.equal(output_of(ts.from_pretrained(ticket, lazy=True)), output_of(ordinary))


def test_refuses_missing_and_misshapen_weights(tmp_path):
    for name in ("missing", "misshapen"):
        save_llama(tmp_path / name, shard="1GB")
    state = load_file(tmp_path / "misshapen/model.safetensors")
    del state["model.norm.weight"]
    save_file(state, tmp_path / "missing/model.safetensors")
    config = tmp_path / "misshapen/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": 500}))
    with shared(tmp_path) as ticket:
        for lazy in (False, True):
            with pytest.raises(ts.TensorSwapError, match=r"needs model\.norm\.weight.*NOT_FOUND"):
                ts.from_pretrained(ticket, subfolder="missing", lazy=lazy)
        with pytest.raises(ts.TensorSwapError, match=r"lm_head\.weight is \[512, 64\].*SHAPE_MISMATCH"):
            ts.from_pretrained(ticket, subfolder="misshapen")


def test_a_tower_takes_its_own_part_of_the_config(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=sizes | {"hidden_act": "relu", "vocab_size": 64}, vision_config=sizes)
    transformers.CLIPModel(config).save_pretrained(tmp_path)
    with shared(tmp_path) as ticket:
        model = ts.from_pretrained(ticket, "CLIPTextModel")
    assert torch.equal(output_of(model), output_of(transformers.CLIPTextModel.from_pretrained(tmp_path)))


def test_applies_an_adapter_that_lies_beside_the_model(tmp_path):
    base = save_llama(tmp_path, shard="1GB")
    without = output_of(base)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(base, lora).save_pretrained(tmp_path)
    expected = output_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert not torch.equal(expected, without)
    with shared(tmp_path) as ticket:
        for lazy in (False, True):
            assert torch.equal(output_of(ts.from_pretrained(ticket, lazy=lazy)), expected)
        assert torch.equal(output_of(ts.from_pretrained(ticket, exclude="adapter_*")), without)
        with pytest.raises(ts.TensorSwapError, match="only an adapter"):
            ts.from_pretrained(ticket, exclude="model.*")
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ts.TensorSwapError, match="install peft"):
            patch.setattr(transformers.utils, "is_peft_available", lambda: False)
            ts.from_pretrained(ticket)


def test_takes_the_weights_that_transformers_takes(tmp_path):
    ordinary = save_llama(tmp_path / "named", shard="1GB")
    other = {name: tensor + 1 for name, tensor in ordinary.state_dict().items()}
    for name in ("absent", "variant"):
        shutil.copytree(tmp_path / "named", tmp_path / name)
    for name in ("named", "absent"):
        config = tmp_path / name / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"transformers_weights": "tuned.safetensors"}))
    for name, file in [("named", "tuned.safetensors"), ("variant", "model.fp16.safetensors")]:
        (tmp_path / name / "model.safetensors").rename(tmp_path / name / file)
        save_file(other, tmp_path / name / "model.safetensors")
    with shared(tmp_path) as ticket:
        for options in ({"subfolder": "named"}, {"subfolder": "variant", "variant": "fp16"}):
            assert torch.equal(output_of(ts.from_pretrained(ticket, **options)), output_of(ordinary))
        with pytest.raises(ts.TensorSwapError, match=r"tuned\.safetensors"):
            ts.from_pretrained(ticket, subfolder="absent")


def test_is_named_after_its_repo_or_a_folder_of_its_small_files(tmp_path):
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    folder = snapshot_download(repo, allow_patterns=[*FILES, "tokenizer*"])
    assert ts.from_pretrained(f"hf://{repo}", include=FILES[::2], lazy=True).name_or_path == repo
    with shared(folder) as ticket:
        model = ts.from_pretrained(ticket, home=tmp_path)
    kept = Path(model.name_or_path)
    assert kept.parent == tmp_path / "small-files" and model.config.name_or_path == str(kept)
    assert not list(kept.glob("*.safetensors"))
    tokens = [transformers.AutoTokenizer.from_pretrained(each)("A cat sleeps.") for each in (kept, folder)]
    assert tokens[0] == tokens[1]


def test_never_runs_the_repositorys_code(tmp_path):
    save_llama(tmp_path, shard="1GB")
    config = tmp_path / "config.json"
    custom = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | custom))
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    with shared(tmp_path) as ticket:
        with pytest.raises(ts.TensorSwapError, match="no model type 'own'"):
            ts.from_pretrained(ticket, "AutoModel")
        with pytest.raises(ts.TensorSwapError, match="never run"):
            ts.from_pretrained(ticket, "AutoModel", model_kwargs={"trust_remote_code": True})


def test_a_quantized_model_is_whole_when_a_lazy_load_returns(tmp_path):
    save_llama(tmp_path, shard="1GB")
    state = load_file(tmp_path / "model.safetensors")
    for name in [name for name in state if "_proj" in name]:
        state[f"{name}_scale_inv"] = torch.full([size // 16 for size in state[name].shape], 0.02)
        state[name] = (state[name] * 50).to(torch.float8_e4m3fn)
    save_file(state, tmp_path / "model.safetensors")
    config, method = tmp_path / "config.json", {"quant_method": "fp8", "weight_block_size": [16, 16]}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": method}))
    with shared(tmp_path) as ticket:
        model = ts.from_pretrained(ticket, lazy=True)
    assert {type(parameter) for parameter in model.parameters()} == {torch.nn.Parameter}
    assert torch.equal(output_of(model), output_of(transformers.LlamaForCausalLM.from_pretrained(tmp_path)))
