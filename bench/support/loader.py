"""A program that uses the Python package: loader.py <scenario> [argument...]. It prints one line of JSON."""

import json
import os
import subprocess
import sys
import time

PROMPT_TOKENS = 64


def first_token(model, prompts):
    """With no prompts, the prompt is one token."""
    import torch

    shape = (int(prompts), PROMPT_TOKENS) if int(prompts) else (1, 1)
    ids = torch.randint(50_000, shape, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        return model(ids, logits_to_keep=1, use_cache=False).logits[:, -1].argmax(-1).tolist()


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def stream(ticket):
    """Seconds with the child's start and without it. Node's figure leaves out the start of its peer too."""
    from tensorswap.torch import _weights

    connect, times = _weights.connect, [time.perf_counter()]

    def timed_connect(**options):
        bridge = connect(**options)
        times.append(time.perf_counter())
        return bridge

    _weights.connect = timed_connect
    count = 0
    for _, tensor in _weights.iter_weights(ticket, listen=[]):
        count += tensor.nbytes
        ended = time.perf_counter()
    return {"whole": ended - times[1], "start": times[1] - times[0], "bytes": count}


def resident(loader, source, *download):
    """Seconds to run `download`, if given, to load every tensor and to read each once. safetensors only maps them."""
    import torch

    if loader == "tensorswap":
        from tensorswap.torch import iter_weights as tensors_of
    elif loader == "safetensors":
        from safetensors.torch import load_file as tensors_of
    else:
        from runai_model_streamer import SafetensorsStreamer

        def tensors_of(path):
            with SafetensorsStreamer() as streamer:
                streamer.stream_file(path, owned=True)
                yield from streamer.get_tensors()

    started = time.perf_counter()
    if download:
        subprocess.run(download, check=True)
    tensors = dict(tensors_of(source))
    sums = {name: str(int(tensor.view(-1).view(torch.int64).sum())) for name, tensor in tensors.items()}
    return {"taken": time.perf_counter() - started, "sums": sums, "bytes": sum(t.nbytes for t in tensors.values())}


def from_s3(loader, name):
    """Seconds to the first tensor, and until every tensor has been read once. None is kept."""
    import torch

    if loader == "runai":
        from runai_model_streamer import SafetensorsStreamer, list_safetensors

        def tensors():
            with SafetensorsStreamer() as streamer:
                streamer.stream_files(list_safetensors(name))
                yield from streamer.get_tensors()
    else:
        from tensorswap.torch import iter_weights

        def tensors():
            return iter_weights(name, early=loader == "early")

    started, first, sums = time.perf_counter(), None, {}
    for key, tensor in tensors():
        first = first or time.perf_counter() - started
        sums[key] = str(int(tensor.view(-1).view(torch.int64).sum()))
    return {"taken": time.perf_counter() - started, "first": first, "sums": sums}


def calibrate(folder, seconds):
    """How many prompts take this long."""
    model, prompts = load(folder), 4
    first_token(model, 1)
    for _ in range(2):
        started = time.perf_counter()
        first_token(model, prompts)
        prompts = max(1, round(prompts * float(seconds) / (time.perf_counter() - started)))
    return {"prompts": prompts}


def lazy(ticket, prompts):
    import tensorswap.torch as ts

    return {"tokens": first_token(ts.from_pretrained(ticket, lazy=True, listen=[]), prompts)}


def download(folder, commands, prompts):
    for command in json.loads(commands):
        subprocess.run(command, check=True)
    return {"tokens": first_token(load(folder), prompts)}


scenario = {each.__name__: each for each in (stream, resident, from_s3, calibrate, lazy, download)}[sys.argv[1]]
print(json.dumps({"event": "done", **scenario(*sys.argv[2:])}), flush=True)
# Tearing torch down takes a second, which no figure includes.
os._exit(0)
