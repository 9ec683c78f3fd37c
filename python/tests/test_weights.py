import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peers import COMMAND, children, serving
from safetensors.torch import load_file, save_file

import tensorswap.torch as ts
from tensorswap.torch._dtypes import DTYPES


def bytes_of(tensor):
    return tensor.reshape(-1).view(torch.uint8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    state = {f"layers.{n}.weight": torch.randn(1100, 1024 + n) for n in range(10)}
    for name, dtype in DTYPES.items():
        state[f"kinds.{name}"] = torch.randint(2 if name == "BOOL" else 256, (3, 16), dtype=torch.uint8).view(dtype)
    state |= {"empty": torch.empty(0, 3), "scalar": torch.tensor(2.5)}
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_file(state, path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORSWAP_COMPRESS", "off")
        with serving("share", path.parent) as share:
            yield share["ticket"], load_file(path)


def test_yields_every_dtype_and_the_tensors_outlive_the_loop(model):
    ticket, state = model
    got = dict(ts.iter_weights(ticket))
    assert got.keys() == state.keys() and len(DTYPES) == 20
    for name, tensor in state.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(bytes_of(got[name]), bytes_of(tensor))


def test_picks_layers_and_leaves_no_child_after_a_break(model):
    before = children(os.getpid())
    picked = [(name, t.device.type) for name, t in ts.iter_weights(model[0], layers=range(2, 4), device="meta")]
    assert picked == [("layers.2.weight", "meta"), ("layers.3.weight", "meta")]
    for _ in ts.iter_weights(model[0]):
        break
    assert children(os.getpid()) == before


def test_errors_keep_their_codes_and_the_model_goes_on(model):
    ticket, state = model
    with ts.open(ticket) as weights:
        assert weights.tensors["kinds.F4"].shape == (3, 32)
        with pytest.raises(ts.TensorSwapError, match="no tensor nothing") as caught:
            weights.tensor("nothing")
        assert (caught.value.code, caught.value.retryable) == ("NOT_FOUND", False)
        with pytest.raises(ts.TensorSwapError, match=r"slice\.end"):
            weights.tensor("layers.0.weight", slice=(0, 0, 5000))
        assert torch.equal(weights.tensor("layers.1.weight", slice=(-1, 5, 9)), state["layers.1.weight"][:, 5:9])
    with pytest.raises(ts.TensorSwapError, match="CLOSED"):
        weights.tensor("scalar")


def test_ranks_on_one_daemon_fetch_each_block_once(model, tmp_path):
    ticket, state = model
    names = [name for name in state if name.startswith("layers.")]

    def rank(number):
        start, end = 256 * number, 256 * (number + 1)
        with ts.open(ticket, home=tmp_path) as weights:
            for name in names:
                assert torch.equal(weights.tensor(name, slice=(1, start, end)), state[name][:, start:end])

    with serving("daemon", "--home", tmp_path):
        with ThreadPoolExecutor() as pool:
            list(pool.map(rank, range(3)))
        rank(3)
        status = json.loads(subprocess.check_output([COMMAND, "status", "--json", "--home", tmp_path]))
        assert status["bytes"]["received"] == sum(state[name].nbytes for name in names)
    assert not list(tmp_path.glob("daemons/*/kept/*"))
