"""A trainer or an engine for bench/update.js: updater.py <trainer|engine> <pipe> <model>.

It reads calls from a named pipe, and answers each with a line of JSON. The model is a folder, or a number of layers.
"""

import hashlib
import json
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import tensorswap.torch as ts
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

CHANGED_SHARE = 0.01
LEARNING_RATE = 1e-6
BATCH_SHAPE = (4, 128)


def load(source):
    """With 9 layers, the Llama has 1 GiB of bf16. Its weights are whatever the memory held."""
    if not source.isdigit():
        return AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 34_304, "num_key_value_heads": 4}
    with torch.device("meta"):
        config = LlamaConfig(num_hidden_layers=int(source), **sizes)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to_empty(device="cpu")


def bits(tensor):
    return tensor.detach().view(-1).view(torch.int16)


def scatter(weights):
    """Moves each f32 to a random value that rounds to the same bf16, as a long run leaves it.

    A checkpoint's values lie as far as can be from the next bf16, so its first steps would change unusually few.
    """
    words = weights.view(torch.int32)
    words += torch.randint_like(words, -0x7FFF, 0x8000) * (weights != 0)


def timed(action):
    """Every process on a machine has the same monotonic clock."""
    started = time.monotonic()
    result = action()
    ended = time.monotonic()
    return result, {"started": started, "ended": ended, "taken": ended - started}


class Side:
    def __init__(self, source):
        self.source, self.model = source, load(source)

    def digest(self):
        digest = hashlib.sha256()
        for name, tensor in self.model.named_parameters():
            digest.update(name.encode())
            digest.update(bits(tensor).numpy())
        return {"digest": digest.hexdigest(), "bytes": sum(each.nbytes for each in self.model.parameters())}


class Trainer(Side):
    def open(self):
        torch.manual_seed(0)
        if self.source.isdigit():
            for tensor in self.model.parameters():
                tensor.detach().normal_(std=0.02)
        else:
            self.master = AutoModelForCausalLM.from_pretrained(self.source, dtype=torch.float32).train()
            for tensor in self.master.parameters():
                scatter(tensor.detach())
            self.optimizer = torch.optim.AdamW(self.master.parameters(), lr=LEARNING_RATE)
            # The text is Python's language reference, which comes with every Python.
            ids = AutoTokenizer.from_pretrained(self.source)("\n".join(topics.values()), return_tensors="pt").input_ids
            self.batches = iter(ids[0].split(BATCH_SHAPE[0] * BATCH_SHAPE[1]))
        self.publisher = ts.Publisher("policy")
        return {"ticket": self.publisher.ticket}

    def nudge(self):
        """Changes each element with the same chance, so the gaps between changes are geometric."""
        for tensor in self.model.parameters():
            gaps = torch.empty(int(1.5 * CHANGED_SHARE * tensor.numel()) + 64, dtype=torch.int64)
            places = gaps.geometric_(CHANGED_SHARE).cumsum(0) - 1
            bits(tensor)[places[places < tensor.numel()]] += 1
        return {}

    def train(self):
        """One step on the f32 weights, which are then rounded into the model that is published."""
        batch = next(self.batches).view(BATCH_SHAPE)
        self.master(batch, labels=batch).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        changed = 0
        for master, tensor in zip(self.master.parameters(), self.model.parameters(), strict=True):
            rounded = master.detach().to(torch.bfloat16)
            changed += int((bits(rounded) != bits(tensor)).sum())
            tensor.detach().copy_(rounded)
        return {"changed": changed / self.model.num_parameters()}

    def publish(self):
        published, times = timed(lambda: self.publisher.publish(self.model))
        return {"version": published.version, **times}

    def save(self, folder):
        return timed(lambda: self.model.save_pretrained(folder))[1]


class Engine(Side):
    def open(self, ticket):
        self.follower = ts.follow(ticket)
        return {}

    def update(self):
        update = next(self.follower)
        _, times = timed(lambda: update.apply_to(self.model))
        return {"version": update.version, "path": str(update.path), "wireBytes": update.wire_bytes, **times}

    def reload(self, folder):
        """transformers may only map the file, so each tensor is also read once, as the first token would read it."""

        def reload():
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
            return model, [bits(tensor).view(torch.int64).sum() for tensor in model.parameters()]

        return timed(reload)[1]

    def load_state_dict(self, folder):
        """It loads a second model, because writing to the live one could change what the next update costs."""
        if not hasattr(self, "other"):
            self.other = load(self.source)
            for tensor in self.other.parameters():
                tensor.detach().zero_()
        return timed(lambda: self.other.load_state_dict(load_file(Path(folder, "model.safetensors"))))[1]


role, pipe, source = sys.argv[1:]
side = {"trainer": Trainer, "engine": Engine}[role](source)
with open(pipe) as calls:
    for number, line in enumerate(calls, 1):
        call, *args = json.loads(line)
        print(json.dumps({"event": "answer", "number": number, **getattr(side, call)(*args)}), flush=True)
