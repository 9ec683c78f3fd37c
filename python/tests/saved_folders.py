"""Compares a version with a folder that `save_pretrained` wrote."""

import json

import torch
from safetensors.torch import load_file


def assert_same_folder(found, expected):
    names = sorted(path.name for path in expected.iterdir())
    assert sorted(path.name for path in found.iterdir() if not path.name.startswith(".")) == names
    for name in names:
        if name.endswith(".json"):
            assert json.loads((found / name).read_text()) == json.loads((expected / name).read_text()), name
        else:
            torch.testing.assert_close(load_file(found / name), load_file(expected / name), rtol=0, atol=0)
