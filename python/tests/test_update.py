"""`apply_to`, against `load_state_dict`, a fresh load or the trainer's own outputs."""

import copy
import json
import signal

import peft
import pytest
import torch
import torch.distributed as dist
from architectures import ARCHITECTURES, IDS
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.overrides import TorchFunctionMode

import tensorswap.torch as ts

BY_NAME = {each.class_name: each for each in ARCHITECTURES}
LLAMA, MIXTRAL, TIED = (BY_NAME[f"{name}ForCausalLM"] for name in ("Llama", "Mixtral", "Qwen2"))
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def version(tmp_path_factory):
    """Publishes, and gives the update that a follower gets."""
    folder = tmp_path_factory.mktemp("versions")
    with ts.Publisher("updates") as publisher, ts.follow(publisher.ticket, dir=folder) as follower:
        yield lambda source: publisher.publish(source) and next(follower)


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def assert_refused(update, model, cause, **options):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ts.TensorSwapError, match=cause):
        update.apply_to(model, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def each_layer(wrap):
    def wrapped(model):
        for at, layer in enumerate(model.model.layers):
            model.model.layers[at] = wrap(layer)
        return model

    return wrapped


def compiled(model):
    return torch.compile(model, backend="eager")


WRAPPERS = {
    "plain": lambda model: model,
    "compiled": compiled,
    "compiled layers": each_layer(compiled),
    "checkpointed layers": each_layer(checkpoint_wrapper),
    "DDP": torch.nn.parallel.DistributedDataParallel,
    "DDP layers": each_layer(torch.nn.parallel.DistributedDataParallel),
    "compiled DDP": lambda model: compiled(torch.nn.parallel.DistributedDataParallel(model)),
}


@pytest.mark.parametrize("source", [*WRAPPERS, "saved"])
def test_either_side_may_be_wrapped(source, version, process_group, tmp_path):
    trainer = MIXTRAL.make(1)
    expected = [each.clone() for each in trainer.parameters()]
    trainer.save_pretrained(tmp_path / "saved")
    update = version(tmp_path / "saved" if source == "saved" else WRAPPERS[source](trainer).state_dict())
    for wrap in WRAPPERS.values():
        for strict in (True, False):
            live = wrap(MIXTRAL.make(2))
            update.apply_to(live, strict=strict)
            torch.testing.assert_close(list(live.parameters()), expected, rtol=0, atol=0)


def adapted(seed, base=1, **settings):
    model = LLAMA.make(base)
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **settings)
    model = peft.get_peft_model(model, config, adapter_name="default" if seed == 3 else "serving").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter) if parameter.requires_grad else 0)
    return model


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_an_adapter_reaches_the_active_adapter(settings, version, tmp_path):
    trainer = adapted(3, **settings)
    trainer.save_pretrained(tmp_path / "new")
    adapted(4, **settings).save_pretrained(tmp_path / "old")
    for source in (tmp_path / "new", peft.get_peft_model_state_dict(trainer)):
        update, loaded = version(source), LLAMA.make(1)
        loaded.load_adapter(tmp_path / "old" / "serving")
        for live, wrap in [
            (adapted(4, **settings), compiled),
            (adapted(5, **settings), lambda m: m),
            (loaded, compiled),
        ]:
            assert not torch.equal(logits(live), logits(trainer))
            update.apply_to(wrap(live))
            assert torch.equal(logits(live), logits(trainer))


def test_an_adapter_that_would_not_act_as_the_trainers_is_refused(version, tmp_path):
    adapted(3).save_pretrained(tmp_path)
    update = version(tmp_path)
    assert_refused(update, adapted(4, lora_alpha=64), "lora_alpha=8, and the model's has 64")
    assert_refused(update, adapted(4, modules_to_save=["lm_head"]), "lacks .*lm_head.modules_to_save")
    merged = adapted(4)
    merged.merge_adapter()
    for each in (update, version(adapted(3).state_dict())):
        assert_refused(each, merged, "unmerge it first")
    assert_refused(update, adapted(4, use_rslora=True), "use_rslora")
    residual = peft.get_peft_model(LLAMA.make(1), peft.LoraConfig(r=2, init_lora_weights="pissa"))
    assert_refused(update, residual, "init_lora_weights=None, and the model's has 'pissa'")
    assert_refused(version(LLAMA.make(2).state_dict()), residual, "changed by pissa", strict=False)
    update = version(tmp_path)
    for each in (update, version(adapted(3).state_dict())):
        assert_refused(each, LLAMA.make(2), "has an adapter, and the model has no place", strict=False)


def test_prompts_and_named_adapters_reach_their_place(version, tmp_path):
    def make(seed, config):
        base = LLAMA.make(1)
        torch.manual_seed(seed)
        return peft.get_peft_model(base, copy.deepcopy(config), adapter_name="policy").eval()

    prompt = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
    lora = peft.LoraConfig(r=2, init_lora_weights=False)
    for at, config in enumerate([peft.PromptTuningConfig(**prompt), peft.PrefixTuningConfig(**prompt), lora]):
        trainer, live = make(3, config), make(4, config)
        trainer.save_pretrained(tmp_path / str(at))
        assert not torch.equal(logits(live), logits(trainer))
        version(tmp_path / str(at)).apply_to(live)
        assert torch.equal(logits(live), logits(trainer))

    encoded = peft.PromptEncoderConfig(encoder_hidden_size=8, **prompt)
    make(3, encoded).save_pretrained(tmp_path / "encoded")
    assert_refused(version(tmp_path / "encoded"), make(4, encoded), "publish the model's state_dict")


def quantized(dtype):
    model = net(2)
    model[0].weight = torch.nn.Parameter(torch.ones(4, 4).to(dtype), requires_grad=False)
    model[0].register_buffer("weight_scale", torch.tensor(0.5))
    return model


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_and_float_weights_are_not_cast_into_each_other(dtype, version):
    for trainer, live in [(net(1), quantized(dtype)), (quantized(dtype), net(1))]:
        assert_refused(version(trainer.state_dict()), live, "quantized in the same way", strict=False)


def test_a_model_that_does_not_load_all_that_it_saves_is_refused(version):
    def make(seed):
        model = net(seed)
        model[1].register_state_dict_post_hook(lambda _, state, at, __: state.update({f"{at}weight.scale": X}))
        return model

    assert_refused(version(make(1).state_dict()), make(2), r"saves 1\.weight\.scale but does not load", strict=False)


def test_a_base_model_and_its_adapter_are_updated_together_or_apart(version, tmp_path):
    trainer, live = adapted(3), adapted(4, base=2)
    LLAMA.make(1).save_pretrained(tmp_path)
    base = version(tmp_path)
    assert_refused(base, live, "lacks .*lora_A")
    base.apply_to(live, strict=False)
    assert torch.equal(logits(live), logits(adapted(4)))

    trainer.save_pretrained(tmp_path)
    live = adapted(4, base=2)
    version(tmp_path).apply_to(live)
    assert torch.equal(logits(live), logits(trainer))


def test_the_index_says_which_files_count(version, tmp_path):
    trainer, live = LLAMA.make(1), LLAMA.make(2)
    trainer.save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())) > 1
    save_file(LLAMA.make(3).state_dict(), tmp_path / "ema.safetensors")
    LLAMA.make(4).save_pretrained(tmp_path / "checkpoint-10")
    version(tmp_path).apply_to(live)
    assert torch.equal(logits(live), logits(trainer))


def test_weights_that_differ_do_not_go_into_one_tied_tensor(version):
    trainer, live = TIED.make(1), TIED.make(2)
    state = trainer.state_dict()
    assert_refused(version(state | {"lm_head.weight": state["lm_head.weight"] + 1}), live, "ties .* they differ")
    del state["model.embed_tokens.weight"]
    version(state).apply_to(live)
    assert torch.equal(logits(live), logits(trainer))


def test_experts_that_do_not_fit_change_nothing(version, tmp_path):
    model = MIXTRAL.make(1)
    model.save_pretrained(tmp_path)
    state = dict(version(tmp_path).tensors())
    lost = "model.layers.1.block_sparse_moe.experts.3.w1.weight"
    assert_refused(
        version({k: v for k, v in state.items() if k != lost}), MIXTRAL.make(2), "SHAPE_MISMATCH", strict=False
    )


class Transposed(torch.nn.Linear):
    """Its checkpoint has the weight turned, under another name."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_state_dict_post_hook(Transposed.save)
        self.register_load_state_dict_pre_hook(Transposed.load)

    def save(self, state, prefix, _):
        state[f"{prefix}kernel"] = state.pop(f"{prefix}weight").T.contiguous()

    def load(self, state, prefix, *_):
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").T


class Gain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.rand(()).item()

    def get_extra_state(self):
        return torch.tensor(self.gain)

    def set_extra_state(self, state):
        self.gain = state.item()
        if self.gain < 0:
            raise ValueError("a gain is never negative")

    def forward(self, x):
        return x * self.gain


def custom(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), Transposed(), torch.nn.BatchNorm1d(4), Gain()).eval()


def test_hooks_and_extra_state_run_as_in_load_state_dict(version):
    live, state = custom(2), custom(1).state_dict()
    before = live(X)
    assert_refused(version(state | {"3._extra_state": torch.tensor(-1.0)}), live, "never negative")
    assert_refused(version(state | {"1.kernel": torch.ones(4, 5)}), live, "SHAPE_MISMATCH")
    assert_refused(version(state | {"2.more": torch.ones(1)}), live, r"adds 2\.more")
    assert_refused(version({k: v for k, v in state.items() if k != "2.bias"}), live, r"lacks 2\.bias")
    assert torch.equal(live(X), before)
    version(state).apply_to(live)
    assert torch.equal(live(X), custom(1)(X))


def net(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))


def test_inference_tensors_and_autocast_get_the_new_weights(version):
    update, live = version(net(1).state_dict()), net(2)
    with torch.inference_mode():
        live[1] = torch.nn.Linear(4, 4)
    with torch.no_grad(), torch.autocast("cpu"):
        live(X)
        update.apply_to(live)
        assert torch.equal(live(X), net(1)(X))


def test_ctrl_c_does_not_leave_half_an_update(version):
    class Interrupting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.copy_ and args[0] is live[1].weight and not signals:
                signals.append(signal.SIGINT)
                signal.raise_signal(signal.SIGINT)
            return func(*args, **(kwargs or {}))

    update, live, signals = version(net(1).state_dict()), net(2), []
    with pytest.raises(KeyboardInterrupt), Interrupting():
        update.apply_to(live)
    assert torch.equal(live(X), net(1)(X))


def test_what_cannot_be_written_is_refused_before_anything_is(version, process_group):
    state = net(1).state_dict()
    nibbles = torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert_refused(version(state | {"2.bias": nibbles}), net(2), "cannot convert")
    update, expanded, sharded = version(state), net(2), net(2)
    expanded[2].bias = torch.nn.Parameter(torch.ones(1).expand(4))
    assert_refused(update, expanded, "expanded")
    fully_shard(sharded[2], mesh=dist.device_mesh.init_device_mesh("cpu", (1,)))
    with pytest.raises(ts.TensorSwapError, match=r"2\.weight is a DTensor"):
        update.apply_to(sharded)
    assert torch.equal(sharded(X), net(2)(X))
