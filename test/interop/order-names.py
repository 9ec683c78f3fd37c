"""Prints the tensor names of Hub models, reading only their headers."""

import json
import sys

from huggingface_hub import get_safetensors_metadata

repos = json.load(sys.stdin)
names = {repo: list(get_safetensors_metadata(repo).weight_map) for repo in repos}
json.dump(names, sys.stdout)
