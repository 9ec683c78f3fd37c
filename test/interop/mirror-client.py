"""Uses HF_ENDPOINT as any program would, each step with an empty cache, and prints what came of it."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from transformers import AutoModel, AutoTokenizer

repo, caches, direct = sys.argv[1], Path(sys.argv[2]), sys.argv[3]


def embed(name: str) -> torch.Tensor:
    cache = caches / "transformers"
    tokens = AutoTokenizer.from_pretrained(name, cache_dir=cache)("Weights from a peer", return_tensors="pt")
    return AutoModel.from_pretrained(name, cache_dir=cache)(**tokens).last_hidden_state


def failure(call: Callable[[], object]) -> str:
    try:
        call()
    except OSError as error:
        return type(error).__name__
    return "none"


probes = caches / "probes"
held = ["*.json", "*.txt", "model.safetensors"]
result = {
    "isSame": torch.equal(embed(repo), embed(direct)),
    "snapshot": snapshot_download(repo, allow_patterns=held, cache_dir=caches / "snapshot"),
    "whole": failure(lambda: snapshot_download(repo, allow_patterns="*.md", cache_dir=probes)),
    "described": [each.path for each in HfApi().get_paths_info(repo, ["1_Pooling", "config.json", "no"], expand=True)],
    "lacking": failure(lambda: hf_hub_download(repo, "no.json", cache_dir=probes)),
    "leftOut": failure(lambda: hf_hub_download(repo, "README.md", cache_dir=probes)),
    "remembered": [path.name for path in probes.glob("*/.no_exist/*/*")],
    "unknown": failure(lambda: snapshot_download("acme/unheld", cache_dir=probes)),
    "unknownModel": failure(lambda: AutoModel.from_pretrained("acme/unloaded", cache_dir=probes)),
}
print(json.dumps(result))
