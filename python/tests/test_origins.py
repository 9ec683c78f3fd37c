import subprocess
from contextlib import contextmanager, nullcontext
from urllib.request import urlopen

import pytest
import torch
from peers import ROOT, serving
from test_pretrained import output_of, save_llama

import tensorswap.torch as ts

NAME = "hf://org/model"
# It prints its address, and says at /sent how much it has sent. Given a flag, it sends the weights' last byte wrong.
HUB = """
import { statSync } from 'node:fs'
import { filesIn, startStandInHub } from './test/support/stand-in-hub.js'
const [, folder, isWrong] = process.argv
const size = statSync(`${folder}/model.safetensors`).size
const hub = await startStandInHub(filesIn(folder), {
  intercept: ({ url }, response) => url === '/sent' && response.end(String(hub.counts.payloadBytes)),
  onChunk: (bytes, { offset }) => void (isWrong && offset + bytes.length === size && (bytes[bytes.length - 1] ^= 1)),
})
console.log(hub.url)
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    reference = save_llama(folder, shard="1GB", vocab_size=16384)
    (folder / "tokenizer.json").write_bytes(b" " * (4 << 20))
    return folder, reference


@pytest.fixture
def hub(saved, tmp_path, monkeypatch):
    @contextmanager
    def start(*flags):
        command = ["node", "--input-type=module", "-e", HUB, saved[0], *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
            try:
                url = process.stdout.readline().strip()
                monkeypatch.setenv("HF_ENDPOINT", url)
                yield lambda: int(urlopen(f"{url}/sent").read())
            finally:
                process.kill()

    for name in ("HF_HOME", "HF_HUB_CACHE", "TENSORSWAP_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in ("HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    return start


@pytest.mark.parametrize("has_daemon", [False, True])
def test_an_early_model_reads_what_is_asked_for_and_has_a_root_once_it_is_held(saved, hub, has_daemon):
    name = "model.layers.1.mlp.up_proj.weight"
    with hub() as sent, serving("daemon") if has_daemon else nullcontext():
        with ts.open(NAME, early=True, refresh=True) as weights:
            assert torch.equal(weights.tensor(name), saved[1].state_dict()[name])
            assert weights.tensors[name].cid is None and sent() < 1 << 20
            with pytest.raises(ts.TensorSwapError) as raised:
                _ = weights.root
            assert raised.value.code == "NO_ROOT"
            for path in weights.files:
                assert weights.file(path) == (saved[0] / path).read_bytes()
        with serving("share", saved[0]) as share:
            assert weights.root == share["root"]


def test_from_pretrained_leaves_the_tokenizer_at_the_hub(saved, hub):
    with hub() as sent:
        assert torch.equal(output_of(ts.from_pretrained(NAME, early=True)), output_of(saved[1]))
        assert sent() < (saved[0] / "model.safetensors").stat().st_size + (1 << 20)


def read_each(model):
    with ts.open(model, early=True) as weights:
        for name in weights.tensors:
            weights.tensor(name)


@pytest.mark.parametrize(
    "read",
    [read_each, lambda model: list(ts.iter_weights(model, early=True)), lambda m: ts.from_pretrained(m, early=True)],
    ids=["open", "iter_weights", "from_pretrained"],
)
def test_wrong_bytes_that_were_read_early_end_in_an_error(hub, read):
    with hub("wrong"), pytest.raises(ts.TensorSwapError) as raised:
        read(NAME)
    assert raised.value.code == "BAD_CHECKSUM"


@pytest.mark.filterwarnings("ignore:the model has wrong weights")
def test_a_lazy_model_of_wrong_bytes_fails_at_its_first_use(hub):
    with hub("wrong"), pytest.raises(ts.TensorSwapError) as raised:
        output_of(ts.from_pretrained(NAME, early=True, lazy=True))
    assert raised.value.code == "BAD_CHECKSUM"
