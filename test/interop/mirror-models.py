"""Writes a tiny model for each of the Hub's client libraries, in folders under the one that is given."""

import sys
from pathlib import Path

import gguf
import numpy as np
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from sentence_transformers import SentenceTransformer
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

out = Path(sys.argv[1])
torch.manual_seed(0)

words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "weights", "from", "a", "peer"]
config = BertConfig(vocab_size=8192, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
BertForSequenceClassification(config).save_pretrained(out / "classifier", max_shard_size="1MB")
BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(out / "classifier")
SentenceTransformer(str(out / "classifier")).save(str(out / "embedder"), create_model_card=False)

unet = UNet2DModel(
    sample_size=8,
    block_out_channels=(32, 32),
    down_block_types=("DownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D"),
)
painter = DDPMPipeline(unet, DDPMScheduler())
painter.save_pretrained(out / "painter")
painter.save_pretrained(out / "painter", variant="fp16")


def write_gguf(path: Path, seed: int) -> None:
    width, random = 256, np.random.default_rng(seed)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256])
    for name in ["token_embd", "output"]:
        writer.add_tensor(f"{name}.weight", random.standard_normal((len(tokens), width), np.float32))
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
        writer.add_tensor(f"blk.0.{name}.weight", random.standard_normal((width, width), np.float32) / 16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


(out / "gguf").mkdir()
for seed, kind in enumerate(["Q4_K_M", "Q8_0"]):
    write_gguf(out / "gguf" / f"tiny-{kind}.gguf", seed)
