"""Starts vLLM for the benchmark `vllm`: vllm_load.py <scenario> [argument...]. It prints one line of JSON."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "python/tests/vllm"))
import engines

SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}


def make(folder, small_files, plugin, layers):
    """Saves a Llama with the spread of trained weights, and gives the engines' environment."""
    import tiny_models
    import torch

    sizes = SHAPE | {"head_dim": 64, "num_hidden_layers": int(layers), "vocab_size": 32000}
    tiny_models.save(tiny_models.dense(**sizes, initializer_range=0.02).to(torch.bfloat16), Path(folder))
    shutil.copytree(folder, small_files, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    return engines.settings(Path(plugin))


def start(clock, folder, ticket, *download):
    """Seconds for `download`, if given, and then until the model has its last weight.

    The clock `loader` starts when vLLM calls its loader, and the plugin is denied its head start. The clock `engine`
    starts when `LLM` is called.
    """
    from tensorswap.vllm._loader import Loader
    from vllm import LLM, EngineArgs
    from vllm.model_executor.model_loader import DefaultModelLoader
    from vllm.plugins import load_general_plugins

    times = {}

    def stamp(owner, name):
        method = getattr(owner, name)

        def timed(*args, **named):
            times[f"before {name}"] = time.perf_counter()
            result = method(*args, **named)
            times[f"after {name}"] = time.perf_counter()
            return result

        setattr(owner, name, timed)

    stamp(DefaultModelLoader if download else Loader, "load_model")
    stamp(DefaultModelLoader, "load_weights")
    load_general_plugins()
    if clock == "loader":
        EngineArgs.create_engine_config = EngineArgs.create_engine_config.__wrapped__
    ours = {"load_format": "tensorswap", "model_loader_extra_config": {"model": ticket}}

    began = time.perf_counter()
    if download:
        subprocess.run(download, check=True)
    called = time.perf_counter()
    llm = LLM(folder, **engines.SMALL | {"dtype": "bfloat16"} | ({} if download else ours))
    loading = times["after load_weights"] - (times["before load_model"] if clock == "loader" else called)
    return {"taken": called - began + loading, "output": engines.generate(llm, engines.PROMPTS[:1])}


if __name__ == "__main__":
    # vLLM logs to standard output.
    result = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    print(json.dumps({"make": make, "start": start}[sys.argv[1]](*sys.argv[2:])), file=result, flush=True)
