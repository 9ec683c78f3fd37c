"""Updates tiny models of several kinds without an engine, and compares every layer with that of a fresh load.

An engine for each would be too slow. The names that differ for each kind go to results.json in the given folder.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

import torch
import transformers
import vllm.v1.worker.cpu.shm  # noqa: F401 (it adapts torch to the CPU, as in a worker)
from safetensors.torch import load_file, save_file
from tiny_models import SHAPE, _seeded
from vllm import EngineArgs, ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.registry import _VLLM_MODELS

from tensorswap.vllm._install import install
from tensorswap.vllm._load_trace import check_reads
from tensorswap.vllm._staging import stage

CPU = torch.device("cpu")
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_group": 1, "topk_group": 1}
KINDS = {
    # vLLM sets up its groups once, and makes the one for experts only if the first model has some.
    "renamed experts": transformers.MixtralConfig(**SHAPE, num_local_experts=4),
    "biases": transformers.Qwen2Config(**SHAPE),
    "transposed": transformers.GPT2Config(vocab_size=250, n_embd=128, n_layer=2, n_head=4),
    "fused": transformers.Phi3Config(**SHAPE, pad_token_id=0),
    "latent attention": transformers.DeepseekV3Config(
        **SHAPE | LATENT | EXPERTS | {"num_key_value_heads": 4, "head_dim": 64},
        first_k_dense_replace=1,
        topk_method="noaux_tc",
    ),
    "state space": transformers.Mamba2Config(
        vocab_size=256, hidden_size=128, num_hidden_layers=2, num_heads=8, head_dim=32, n_groups=1, state_size=16
    ),
    "int8": transformers.LlamaConfig(**SHAPE),
}
INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
SCHEME = {"weights": INT8 | {"strategy": "channel"}, "input_activations": INT8 | {"strategy": "token", "dynamic": True}}


def quantize(folder: Path) -> None:
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scale = weights[f"{name}_scale"] = weights[name].abs().amax(1, keepdim=True) / 127
        weights[name] = (weights[name].float() / scale).round().clamp(-127, 127).to(torch.int8)
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"all": {"targets": ["Linear"], **SCHEME}},
    }
    (folder / "config.json").write_text(json.dumps(config))


def load(kind: str, seed: int, root: Path):
    folder, made = root / f"{kind} {seed}", _seeded(KINDS[kind], seed).to(torch.bfloat16)
    made.save_pretrained(folder)
    if kind == "int8":
        quantize(folder)
    # For an architecture that it knows only by name, vLLM starts a process to inspect it.
    module, name = _VLLM_MODELS[type(made).__name__]
    module = module if module.startswith("vllm.") else f"vllm.model_executor.models.{module}"
    ModelRegistry.register_model(type(made).__name__, getattr(import_module(module), name))
    config = EngineArgs(
        str(folder), skip_tokenizer_init=True, max_model_len=128, enforce_eager=True
    ).create_engine_config()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{root}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        return get_model(vllm_config=config), config, load_file(folder / "model.safetensors")


@torch.no_grad()
def state_of(model) -> dict[str, torch.Tensor]:
    """Every tensor, and what each linear layer computes, since a CPU kernel hides its weight."""
    state = {}
    for prefix, layer in model.named_modules():
        for name, value in (vars(layer) | layer._parameters | layer._buffers).items():
            if isinstance(value, torch.Tensor) and value.numel() > 0:
                state[f"{prefix}.{name}"] = value.data.clone()
        width = getattr(layer, "input_size_per_partition", getattr(layer, "embedding_dim", None))
        if width and getattr(layer, "quant_method", None) and "conv" not in prefix:
            probe = torch.linspace(-1, 1, 2 * width).view(2, width).bfloat16()
            state[f"{prefix}()"] = layer.quant_method.apply(layer, probe, None)
    return state


def differences(one: dict, other: dict) -> list[str]:
    return sorted(
        name for name in one | other if name not in one or name not in other or not one[name].equal(other[name])
    )


def check(kind: str, root: Path) -> dict[str, list[str]]:
    (model, config, _), (fresh, _, weights) = load(kind, 0, root), load(kind, 1, root)
    old, new = state_of(model), state_of(fresh)
    staged = stage(1, weights, model, CPU, None)
    check_reads(1, list(weights), [staged.fit.reads], kind == "int8")
    found = {"staging changed": differences(state_of(model), old)}
    undo = [each.replaced() for each in staged.layers]
    for step, layers, wanted in [("updated", staged.layers, new), ("undone", undo, old), ("again", staged.layers, new)]:
        with set_current_vllm_config(config):
            install(layers, model, torch.bfloat16, CPU)
        found[step] = differences(state_of(model), wanted)
    assert differences(old, new)
    return {step: names for step, names in found.items() if names}


if __name__ == "__main__":
    root, results = Path(sys.argv[1]), {}
    for kind in sys.argv[2:] or KINDS:
        try:
            results[kind] = check(kind, root)
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            results[kind] = repr(error)
    (root / "results.json").write_text(json.dumps(results))
