"""Loading and updating, against transformers' own load. LONG_TESTS=1 takes every architecture."""

import json
import os
import random

import pytest
import torch
from architectures import ARCHITECTURES
from peers import serving
from safetensors.torch import load_file, save_file

import tensorswap.torch as ts

SEED = int(os.environ.get("SEED", "13"))
LAYOUTS = ("single", "sharded", "mixed")


def cases():
    if os.environ.get("LONG_TESTS"):
        return [(architecture, layout) for architecture in ARCHITECTURES for layout in LAYOUTS]
    choose, families = random.Random(SEED), sorted({each.family for each in ARCHITECTURES})
    sample = [choose.choice([each for each in ARCHITECTURES if each.family == family]) for family in families]
    return [(architecture, LAYOUTS[(SEED + at) % len(LAYOUTS)]) for at, architecture in enumerate(sample)]


def save(model, folder, layout):
    nbytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    model.save_pretrained(folder, max_shard_size="1GB" if layout == "single" else nbytes // 8)
    assert (len(list(folder.glob("*.safetensors"))) == 1) == (layout == "single")
    if layout != "mixed":
        return
    choose = random.Random(SEED)
    for path in sorted(folder.glob("*.safetensors")):
        dtypes = (torch.float32, torch.bfloat16, torch.float16)
        mixed = {k: v.to(choose.choice(dtypes)) if v.is_floating_point() else v for k, v in load_file(path).items()}
        save_file(mixed, path, {"format": "pt"})
    # With no dtype in its config, a model takes one from its weights.
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if key != "dtype"}))


def without_name(settings):
    if not isinstance(settings, dict):
        return settings
    return {key: without_name(value) for key, value in settings.items() if key != "_name_or_path"}


def description(model):
    """All that can be said of a model without its weights' values."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {
        "class": type(model),
        "config": without_name(model.config.to_dict()),
        "generation": model.generation_config.to_dict() if model.can_generate() else None,
        "tensors": {name: (each.dtype, each.shape, each.requires_grad) for name, each in tensors},
        "training": [module.training for module in model.modules()],
    }


def assert_same(architecture, model, expected):
    output = architecture.output_of(expected)
    assert output.isfinite().all()
    assert torch.equal(architecture.output_of(model), output)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module")
def channel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    with ts.Publisher("architectures") as publisher, ts.follow(publisher.ticket, dir=folder) as follower:
        yield publisher, follower


def test_there_are_enough_architectures():
    assert len({each.class_name for each in ARCHITECTURES}) >= 40


@pytest.mark.parametrize(("architecture", "layout"), cases(), ids=lambda each: getattr(each, "class_name", each))
def test_loads_and_updates_as_transformers_loads(architecture, layout, tmp_path, channel):
    first, second = tmp_path / "first", tmp_path / "second"
    save(architecture.make(1), first, layout)
    ordinary = architecture.model_class.from_pretrained(first)
    with serving("share", first) as share:
        for lazy in (False, True):
            model = ts.from_pretrained(share["ticket"], lazy=lazy)
            assert description(model) == description(ordinary)
            assert_same(architecture, model, ordinary)

    publisher, follower = channel
    save(architecture.make(2), second, layout)
    publisher.publish(second)
    next(follower).apply_to(model)
    fresh = architecture.model_class.from_pretrained(second, dtype=model.dtype)
    assert not torch.equal(architecture.output_of(fresh), architecture.output_of(ordinary))
    assert_same(architecture, model, fresh)

    publisher.publish(ordinary.state_dict())
    next(follower).apply_to(model)
    assert_same(architecture, model, ordinary)
