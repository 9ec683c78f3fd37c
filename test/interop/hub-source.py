"""Prints what huggingface_hub finds of a repo in its cache."""

import json
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download

repo = sys.argv[1]
cache = scan_cache_dir()
found = {
    "snapshot": snapshot_download(repo),
    "blob": Path(hf_hub_download(repo, "model.safetensors")).resolve().name,
    "refs": [ref for each in cache.repos for ref in each.refs],
    "warnings": [str(warning) for warning in cache.warnings],
}
print(json.dumps({"event": "found", **found}))
