"""`from_pretrained` with a new head, a local folder and `device="auto"`, each against transformers' own result."""

import os

import pytest
import torch
import transformers
from peers import serving
from test_pretrained import output_of, save_llama

import tensorswap
import tensorswap.torch as ts

LONG = pytest.mark.skipif(not os.environ.get("LONG_TESTS"), reason="it runs in test:long")
CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    reference = save_llama(folder)
    with serving("share", folder) as share:
        yield folder, share["ticket"], reference


def seeded(load):
    """The state dict of what `load` gives, and the next random number, which shows how many it has drawn."""
    torch.manual_seed(7)
    model = load()
    return {"next": torch.rand(1), **model.state_dict()}


def error_of(*args, **options):
    with pytest.raises(ts.TensorSwapError) as raised:
        ts.from_pretrained(*args, **options)
    return str(raised.value)


@pytest.mark.parametrize("lazy", [pytest.param(False, marks=LONG), True])
def test_a_new_head_is_that_of_transformers_under_the_same_seed(saved, lazy):
    folder, ticket, _ = saved
    options = {"allow_missing": True, "lazy": lazy, "model_kwargs": {"num_labels": 3}}
    with pytest.warns(tensorswap.TensorSwapWarning, match=r"newly initialised.*: score\.weight$"):
        ours = seeded(lambda: ts.from_pretrained(ticket, CLASSIFIER, **options))
    torch.testing.assert_close(ours, seeded(lambda: CLASSIFIER.from_pretrained(folder, num_labels=3)), rtol=0, atol=0)


@LONG
@pytest.mark.filterwarnings("ignore:.*newly initialised")
@pytest.mark.parametrize("lazy", [False, True])
def test_a_head_of_another_size_is_replaced_only_if_that_is_asked_for(tmp_path, lazy):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    CLASSIFIER.from_config(transformers.BertConfig(vocab_size=64, num_labels=2, **sizes)).save_pretrained(tmp_path)
    assert "ignore_mismatched_sizes" in error_of(tmp_path, allow_missing=True, model_kwargs={"num_labels": 5})
    more = {"num_labels": 5, "ignore_mismatched_sizes": True}
    ours = seeded(lambda: ts.from_pretrained(tmp_path, lazy=lazy, model_kwargs=more))
    torch.testing.assert_close(ours, seeded(lambda: CLASSIFIER.from_pretrained(tmp_path, **more)), rtol=0, atol=0)
    more["output_loading_info"] = True
    assert ts.from_pretrained(tmp_path, model_kwargs=more)[1] == CLASSIFIER.from_pretrained(tmp_path, **more)[1]


@LONG
def test_a_missing_head_needs_the_option_and_another_models_checkpoint_is_refused_even_with_it(saved):
    assert "allow_missing=True" in error_of(saved[1], CLASSIFIER)
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16)
    assert "none of its weights" in error_of(saved[1], "GPT2Model", allow_missing=True, model_kwargs={"config": config})


def test_a_local_folder_on_the_automatic_device(saved, capfd):
    folder = os.path.relpath(saved[0])
    model = ts.from_pretrained(folder, device="auto")
    assert capfd.readouterr().err == ""
    ordinary = transformers.LlamaForCausalLM.from_pretrained(folder, device_map="auto")
    assert (model.name_or_path, model.device) == (ordinary.name_or_path, ordinary.device)
    assert torch.equal(output_of(model.cpu()), output_of(saved[2]))
    assert "write hf://org/name" in error_of("org/name")


@LONG
def test_the_automatic_device_is_lazy_does_without_accelerate_and_refuses_the_disk(saved, monkeypatch):
    _, ticket, reference = saved
    assert torch.equal(output_of(ts.from_pretrained(ticket, device="auto", lazy=True).cpu()), output_of(reference))
    assert "offload to disk" in error_of(ticket, device="auto", model_kwargs={"max_memory": {"cpu": "200KB"}})
    for module in (transformers.utils, transformers.integrations.accelerate):
        monkeypatch.setattr(module, "is_accelerate_available", lambda *_: False)
    assert torch.equal(output_of(ts.from_pretrained(ticket, device="auto").cpu()), output_of(reference))


@LONG
def test_a_trainers_folder_is_read_without_its_large_other_files(tmp_path):
    reference = save_llama(tmp_path).state_dict()
    with open(tmp_path / "optimizer.pt", "wb") as file:
        file.truncate(1 << 40)
    streamed = dict(ts.iter_weights(tmp_path, layers=1))
    assert streamed and all(torch.equal(tensor, reference[name]) for name, tensor in streamed.items())
    with ts.open(tmp_path) as weights:
        assert weights.tensors.keys() == reference.keys() and "optimizer.pt" not in weights.files
    next(tmp_path.glob("model-00002*")).unlink()
    assert "model-00002" in error_of(tmp_path, allow_missing=True)
