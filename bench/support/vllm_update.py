"""Times an engine for the benchmark `vllm-update`: vllm_update.py <folder> <layers> <rounds>. It prints JSON."""

import json
import os
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[2] / each) for each in ("python/src", "python/tests/vllm")]
import engines
import tensorswap.torch as ts
import tiny_models
import torch
import updating

SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}


def timed(llm, action, *args):
    started = time.perf_counter()
    action(llm, *args)
    return time.perf_counter() - started


def reload(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    llm.reset_prefix_cache()


def change(model):
    """Moves one element in a hundred to a neighbouring value."""
    for weight in model.parameters():
        bits = weight.data.view(torch.int16).view(-1)
        bits[torch.randint(len(bits), (len(bits) // 100,))] ^= 1


def measure(folder, layers, rounds):
    sizes = SHAPE | {"head_dim": 64, "num_hidden_layers": layers, "vocab_size": 16000, "tie_word_embeddings": False}
    model = tiny_models.dense(**sizes, initializer_range=0.02).to(torch.bfloat16)
    saved = tiny_models.save(model, folder / "model")
    env = engines.settings(folder / "plugin") | {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    pauses, preparations, reloads = [], [], []
    with (
        engines.offline(saved, env, dtype="bfloat16", **updating.BACK_END) as engine,
        ts.Publisher("bench") as publisher,
    ):
        engine.call(updating.init, publisher.ticket)
        for _ in range(1 + rounds):
            change(model)
            model.save_pretrained(saved)
            number = publisher.publish(model).version
            preparations.append(engine.call(timed, updating.receive, number))
            os.sync()
            pauses.append(engine.call(timed, lambda llm: llm.finish_weight_update()))
            ours = engine.generate(engines.PROMPTS[:1])
            reloads.append(engine.call(timed, reload, str(saved)))
            assert engine.generate(engines.PROMPTS[:1]) == ours, "the two ways gave different weights"
    return {
        "bytes": (saved / "model.safetensors").stat().st_size,
        "first": pauses[0],
        "pauses": pauses[1:],
        "preparations": preparations[1:],
        "reloads": reloads[1:],
    }


with redirect_stdout(sys.stderr):
    figures = measure(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
print(json.dumps(figures))
