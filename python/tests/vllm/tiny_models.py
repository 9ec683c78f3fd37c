"""Seeded models that an engine loads in no time. Their heads and experts divide among two ranks."""

from pathlib import Path

import torch
import transformers
from engines import NEW_TOKENS, PROMPTS, Output
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 256
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    # Large enough that every layer bears on the logprobs.
    "initializer_range": 0.1,
}


def _seeded(config: transformers.PretrainedConfig, seed: int) -> transformers.PreTrainedModel:
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        # Norms start as ones here and in vLLM, so one that was never loaded would go unnoticed.
        for weight in model.parameters():
            if weight.dim() == 1:
                weight.uniform_(0.5, 1.5)
    return model


def dense(seed: int = 0, **changes: object) -> transformers.PreTrainedModel:
    """A Llama with tied embeddings."""
    return _seeded(transformers.LlamaConfig(**SHAPE | {"tie_word_embeddings": True} | changes), seed)


def mixture(seed: int = 0, **changes: object) -> transformers.PreTrainedModel:
    """A Qwen3 with four experts in each layer."""
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "tie_word_embeddings": False}
    return _seeded(transformers.Qwen3MoeConfig(**SHAPE | experts | changes), seed)


def save(model: transformers.PreTrainedModel, folder: Path, **options: object) -> Path:
    """Saves the model with a tokenizer whose words are `t0` to `t255`."""
    model.save_pretrained(folder, **options)
    words = Tokenizer(models.WordLevel({f"t{n}": n for n in range(VOCABULARY)}, unk_token="t0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"unk_token": "t0", "bos_token": "t1", "eos_token": "t2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return folder


@torch.no_grad()
def expected(model: transformers.PreTrainedModel, prompts: list[list[int]] = PROMPTS) -> Output:
    """What transformers generates, in the form of an engine's `generate`. It costs no engine's start."""
    output = []
    for prompt in prompts:
        tokens, logprobs = [], []
        for _ in range(NEW_TOKENS):
            best = model(torch.tensor([prompt + tokens])).logits[0, -1].float().log_softmax(-1).max(-1)
            tokens.append(int(best.indices))
            logprobs.append(float(best.values))
        output.append((tokens, logprobs))
    return output
