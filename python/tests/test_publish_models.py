"""`publish(model)`, against `save_pretrained` and PEFT's own merge. LONG_TESTS=1 takes every architecture."""

import copy
import os
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from architectures import ARCHITECTURES, IDS
from saved_folders import assert_same_folder
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

import tensorswap.torch as ts

BY_NAME = {each.class_name: each for each in ARCHITECTURES}
LLAMA, MIXTRAL, TIED = (BY_NAME[f"{name}ForCausalLM"] for name in ("Llama", "Mixtral", "Qwen2"))
LLAVA, T5 = BY_NAME["LlavaForConditionalGeneration"], BY_NAME["T5ForConditionalGeneration"]
IS_LONG = bool(os.environ.get("LONG_TESTS"))


@pytest.fixture(scope="module")
def version(tmp_path_factory):
    """Publishes, and gives the update that a follower gets."""
    folder = tmp_path_factory.mktemp("versions")
    with ts.Publisher("models") as publisher, ts.follow(publisher.ticket, dir=folder) as follower:

        def publish(source, **options):
            publisher.publish(source, **options)
            return next(follower)

        publish.ticket = publisher.ticket
        yield publish


def publish_unchanged(version, model, **options):
    before = copy.deepcopy(model.state_dict()), model.config.to_dict(), repr(model)
    update = version(model, **options)
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert (model.config.to_dict(), repr(model)) == before[1:]
    return update


@pytest.mark.parametrize(
    "architecture", ARCHITECTURES if IS_LONG else [TIED, MIXTRAL], ids=lambda each: each.class_name
)
def test_a_version_is_what_save_pretrained_writes(architecture, version, tmp_path):
    trainer, served = architecture.make(1), architecture.make(2)
    update = publish_unchanged(version, trainer)
    trainer.save_pretrained(tmp_path / "built")
    assert_same_folder(update.path, tmp_path / "built")
    update.apply_to(served)
    assert torch.equal(architecture.output_of(served), architecture.output_of(trainer))

    # A loaded model remembers the conversions that its checkpoint needed.
    loaded = architecture.model_class.from_pretrained(tmp_path / "built")
    update = publish_unchanged(version, loaded)
    loaded.save_pretrained(tmp_path / "loaded")
    assert_same_folder(update.path, tmp_path / "loaded")


def test_wrappers_leave_no_trace(version, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    LLAVA.make(1).save_pretrained(tmp_path / "saved")
    model = LLAVA.make(1)
    layers = model.model.language_model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(checkpoint_wrapper(layers[1]), backend="eager")
    model.model.vision_tower = torch.compile(model.model.vision_tower, backend="eager")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = torch.compile(DistributedDataParallel(checkpoint_wrapper(model)), backend="eager")
        assert_same_folder(version(wrapped).path, tmp_path / "saved")
        own = torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2), "norm": torch.nn.BatchNorm1d(2)})
        tensors = dict(version(DistributedDataParallel(torch.compile(own, backend="eager"))).tensors())
        torch.testing.assert_close(tensors, dict(own.state_dict()), rtol=0, atol=0)
    finally:
        dist.destroy_process_group()


CASTS = [(BY_NAME["DeepseekV3ForCausalLM"], torch.bfloat16)]
if IS_LONG:
    CASTS += [(T5, torch.float16), (LLAVA, torch.bfloat16)]


@pytest.mark.parametrize(("architecture", "dtype"), CASTS, ids=lambda each: getattr(each, "class_name", None))
def test_dtype_casts_as_a_load_in_that_dtype_does(architecture, dtype, version, tmp_path):
    architecture.make(1).save_pretrained(tmp_path / "master")
    cast = architecture.model_class.from_pretrained(tmp_path / "master", dtype=dtype)
    cast.save_pretrained(tmp_path / "cast")
    update = publish_unchanged(version, architecture.model_class.from_pretrained(tmp_path / "master"), dtype=dtype)
    assert_same_folder(update.path, tmp_path / "cast")


def test_dtype_leaves_integers_and_quantized_values(version):
    state = {"a": torch.ones(3), "b": torch.arange(3), "c": torch.ones(2).to(torch.float8_e4m3fn)}
    dtypes = {name: each.dtype for name, each in dict(version(state, dtype=torch.bfloat16).tensors()).items()}
    assert dtypes == {"a": torch.bfloat16, "b": torch.int64, "c": torch.float8_e4m3fn}


def test_a_version_with_a_tokenizer_needs_no_other_folder(version):
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(["[UNK]", "cat", "dog"])})
    trainer = MIXTRAL.make(1)
    for word in ("emu", "yak"):
        tokenizer.add_tokens(word)
        saved = transformers.AutoTokenizer.from_pretrained(version(trainer, tokenizer=tokenizer).path)
        assert saved(f"cat {word}")["input_ids"] == tokenizer(f"cat {word}")["input_ids"]
    assert torch.equal(MIXTRAL.output_of(ts.from_pretrained(version.ticket)), MIXTRAL.output_of(trainer))


def test_bad_arguments_name_their_cause(version, tmp_path):
    with torch.device("meta"):
        empty = torch.nn.Linear(2, 2)
    state = {"a": torch.ones(1)}
    for source, options, cause in [
        (7, {}, "a model, a state dict or a path, not int"),
        (empty, {}, "weight is .*meta"),
        (state, {"dtype": torch.int8}, "dtype must be one of"),
        (state, {"tokenizer": "gpt2"}, "tokenizer must be"),
        (state, {"exclude": "a"}, "exclude is for the files of a folder"),
        (tmp_path, {"dtype": torch.bfloat16}, "dtype is for a model or a state dict"),
    ]:
        with pytest.raises(ts.TensorSwapError, match=cause):
            version(source, **options)


def adapted(architecture, config):
    model = peft.get_peft_model(architecture.make(1), copy.deepcopy(config)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def lora(*modules, **settings):
    return peft.LoraConfig(r=2, target_modules=list(modules), **settings)


ADAPTERS = {
    "lora": (TIED, lora("q_proj", "v_proj", bias="all")),
    "dora, embeddings and a head": (LLAMA, lora("q_proj", "embed_tokens", use_dora=True, modules_to_save=["lm_head"])),
    "a head that was tied": (TIED, lora("q_proj", modules_to_save=["lm_head"])),
    "fused experts": (MIXTRAL, lora("q_proj", target_parameters=["experts.gate_up_proj", "experts.down_proj"])),
}
if IS_LONG:
    ADAPTERS |= {
        "a head that stays tied": (TIED, lora("q_proj", modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
        "tokens": (LLAMA, lora("q_proj", trainable_token_indices=[5, 7])),
        "tied tokens": (TIED, lora("q_proj", trainable_token_indices=[5, 7])),
        "biases": (TIED, lora("q_proj", lora_bias=True)),
        "pissa": (LLAMA, lora("q_proj", init_lora_weights="pissa")),
        "transposed": (BY_NAME["GPT2LMHeadModel"], lora("c_attn", fan_in_fan_out=True)),
        "renamed": (LLAVA, lora("q_proj", "patch_embedding")),
        "ia3": (LLAMA, peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])),
        "loha": (LLAMA, peft.LoHaConfig(r=2, target_modules=["q_proj"])),
        "vera": (LLAMA, peft.VeraConfig(r=2, target_modules=["q_proj"])),
        "norms": (LLAMA, peft.LNTuningConfig(target_modules=["input_layernorm"])),
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_merged_as_peft_merges_it(name, version, tmp_path):
    architecture, config = ADAPTERS[name]
    trainer = adapted(architecture, config)
    with torch.autocast("cpu", torch.bfloat16):
        update = publish_unchanged(version, trainer)
    loaded = architecture.model_class.from_pretrained(update.path)
    torch.testing.assert_close(architecture.output_of(loaded), architecture.output_of(trainer))
    merged = trainer.merge_and_unload()
    if name == "tied tokens":
        # PEFT's merge makes two equal copies here, and the version keeps the tie.
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        return
    merged.save_pretrained(tmp_path)
    assert_same_folder(update.path, tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("stays_tied", [False, True])
def test_an_adapter_on_tied_weights_gives_the_trainers_logits(stays_tied, version):
    """PEFT's own merge would put the adapter of the embeddings into the head too."""
    trainer = adapted(TIED, lora("embed_tokens", ensure_weight_tying=stays_tied))
    loaded = TIED.model_class.from_pretrained(publish_unchanged(version, trainer).path)
    assert loaded.config.tie_word_embeddings == stays_tied
    torch.testing.assert_close(TIED.output_of(loaded), TIED.output_of(trainer))


def test_an_adapter_on_a_model_of_plain_torch_is_merged(version):
    torch.manual_seed(0)
    base = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0).bfloat16()
    trainer = peft.get_peft_model(base, lora("self_attn", "linear1", init_lora_weights=False))
    trainer(torch.ones(3, 8).bfloat16())
    tensors = dict(version(trainer).tensors())
    torch.testing.assert_close(tensors, dict(trainer.merge_and_unload().state_dict()), rtol=0, atol=0)


def test_an_adapter_counts_once(version):
    trainer = adapted(LLAMA, lora("q_proj"))
    expected, served = LLAMA.output_of(trainer), LLAMA.make(2)
    injected = LLAMA.make(1)
    injected.add_adapter(lora("q_proj", init_lora_weights=False))
    update = version(trainer)
    for live in (trainer, injected):
        with pytest.raises(ts.TensorSwapError, match="has an adapter merged into its weights"):
            update.apply_to(live, strict=False)
    assert torch.equal(LLAMA.output_of(trainer), expected)

    def assert_served(model, logits):
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            version(model).apply_to(served)
        torch.testing.assert_close(LLAMA.output_of(served), logits)

    assert_served(injected.eval(), LLAMA.output_of(injected))
    with trainer.disable_adapter():
        assert_served(trainer, LLAMA.output_of(LLAMA.make(1)))
    trainer.merge_adapter()
    assert_served(trainer, expected)


def test_what_cannot_be_merged_says_how_to_publish_the_adapter(version):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    activated = lora("q_proj", task_type="CAUSAL_LM", alora_invocation_tokens=IDS[0, :2].tolist())
    for config in (prompt, activated):
        with pytest.raises(ts.TensorSwapError, match=r"cannot be merged.*adapter alone, call model.save_pretrained"):
            version(adapted(LLAMA, config))
