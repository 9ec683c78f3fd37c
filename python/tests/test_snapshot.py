import json
import os
import struct
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from random import Random
from urllib.request import urlopen

import pytest
from peers import ROOT, command, eventually, script, serving

import tensorswap
from tensorswap import TensorSwapError, snapshot
from tensorswap._connect import connect
from tensorswap._model import Model
from tensorswap._snapshot import model_of_folder

LONG = pytest.mark.skipif(not os.environ.get("LONG_TESTS"), reason="it runs in test:long")
SMALL = {"config.json", "tokenizer.json", "vocab.bin"}
WEIGHT_BYTES = 3 << 20
HUB = """
import { filesIn, startStandInHub } from './test/support/stand-in-hub.js'
const hub = await startStandInHub(filesIn(process.argv[1]), {
  intercept: ({ url }, response) => url === '/sent' && response.end(String(hub.counts.payloadBytes)),
})
console.log(hub.url)
"""
# Each line that it is sent is the path of a folder to upload.
S3 = """
import { createInterface } from 'node:readline'
import { startS3 } from './test/support/s3.js'
const s3 = await startS3()
console.log(JSON.stringify(s3.env))
for await (const folder of createInterface(process.stdin)) {
  await s3.s5cmd('cp', `${folder}/`, 's3://models/one/')
  console.log('sent')
}
await s3.stop()
"""


def make_model(folder, seed=0, size=WEIGHT_BYTES):
    folder.mkdir(exist_ok=True)
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    data = Random(seed).randbytes(size)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)
    (folder / "optimizer.pt").write_bytes(data[:1000])
    for name in SMALL:
        (folder / name).write_text(json.dumps({"name": name}))
    return folder


def contents(folder, only=None):
    files = [path for path in Path(folder).iterdir() if path.is_file() and (only is None or path.name in only)]
    return {path.name: path.read_bytes() for path in files}


def weights_of(folder):
    """The weights as an engine gets them from a folder that has none."""
    with connect() as bridge:
        return Model(bridge, model_of_folder(folder)).read_file("model.safetensors")


def code_of(call, match=None):
    with pytest.raises(TensorSwapError, match=match) as raised:
        call()
    return raised.value.code


@pytest.fixture
def model(tmp_path, monkeypatch):
    for name in ("HF_HOME", "HF_HUB_CACHE", "TENSORSWAP_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in ("HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    return make_model(tmp_path / "model")


@contextmanager
def hub(folder, monkeypatch):
    arguments = ["node", "--input-type=module", "-e", HUB, folder]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            url = process.stdout.readline().strip()
            monkeypatch.setenv("HF_ENDPOINT", url)
            yield lambda: int(urlopen(f"{url}/sent").read())
        finally:
            process.kill()


def test_a_ticket_gives_a_copy_that_outlasts_its_source(model, tmp_path):
    code = "import sys, tensorswap; print(tensorswap.snapshot(sys.argv[1]), 'torch' in sys.modules)"
    with serving("share", model) as share:
        (tmp_path / "ticket").write_text(share["ticket"] + "\n")
        small = snapshot(share["ticket"], weights=False)
        assert contents(small) == contents(model, SMALL)
        assert weights_of(small) == (model / "model.safetensors").read_bytes()
        with script(code, f"@{tmp_path}/ticket") as process:
            whole, has_torch = process.stdout.read().split()
    assert (contents(whole), has_torch, model_of_folder(whole)) == (contents(model), "False", None)
    assert snapshot(share["root"], timeout=1) == snapshot(small, timeout=1) == whole
    assert Path(small, ".tensorswap", "snapshot.json").stat().st_mode & 0o77 == 0
    with serving("share", small) as again:
        assert again["bytes"] == sum(map(len, contents(model, SMALL).values()))


def test_the_hub_sends_no_weights_for_the_small_files_and_then_each_byte_once(model, tmp_path, monkeypatch):
    with hub(model, monkeypatch) as sent:
        small = snapshot("hf://org/model", weights=False)
        assert contents(small) == contents(model, SMALL)
        assert sent() == sum(map(len, contents(small).values()))
        whole = Path(snapshot("hf://org/model"))
        assert whole.parent == tmp_path / "HF_HUB_CACHE" / "models--org--model" / "snapshots"
        assert model_of_folder(small) == f"hf://org/model@{whole.name}"
        assert contents(whole) == contents(model) and len(os.listdir(whole)) == len(contents(model))
        before = sent()
        assert contents(snapshot("hf://org/model", dir=tmp_path / "out")) == contents(model)
        assert sent() == before < WEIGHT_BYTES * 1.1


def test_a_local_folder_is_itself_and_a_bad_name_says_what_to_write(model, tmp_path):
    assert snapshot(model) == snapshot(os.path.relpath(model)) == str(model)
    assert code_of(lambda: snapshot("org/name"), "write hf://org/name") == "NOT_FOUND"
    assert code_of(lambda: snapshot(tmp_path / "none"), "there is no folder") == "NOT_FOUND"
    assert code_of(lambda: snapshot(model, dir="")) == "BAD_ARGUMENT"


@LONG
def test_models_with_equal_small_files_are_told_apart(model, tmp_path):
    other = make_model(tmp_path / "other", seed=1)
    with serving("share", model) as first, serving("share", other) as second:
        for names in ([model, other], [first["ticket"], second["ticket"]]):
            folders = [snapshot(name, weights=False) for name in names]
            assert contents(folders[0]) == contents(folders[1]) == contents(model, SMALL)
            assert [*map(weights_of, folders)] == [(each / "model.safetensors").read_bytes() for each in (model, other)]
        out = snapshot(first["ticket"], weights=False, dir=tmp_path / "out")
        command("get", second["ticket"], "-o", out)
        assert model_of_folder(out) is None


@LONG
def test_a_channels_snapshot_keeps_its_version_and_outlasts_pruning(model):
    before = contents(model)
    with serving("daemon"):
        ticket = command("publish", "policy", model, "--keep", 2)["ticket"]
        small, whole = snapshot(ticket, weights=False), snapshot(f"{ticket}@1")
        command("publish", "policy", make_model(model, 1), "--keep", 2)
        assert weights_of(small) == before["model.safetensors"]
        assert contents(snapshot(ticket)) == contents(model)
        command("publish", "policy", make_model(model, 2), "--keep", 1)
        assert contents(whole) == before


@LONG
@pytest.mark.parametrize("has_daemon", [False, True])
def test_eight_ranks_share_one_download(model, tmp_path, has_daemon):
    source = ("--home", tmp_path / "source")
    with serving("daemon", *source), warnings.catch_warnings(), ThreadPoolExecutor(8) as pool:
        warnings.simplefilter("error", tensorswap.TensorSwapWarning)
        ticket = command("add", model, *source)["ticket"]
        with serving("daemon", "--home", os.environ["TENSORSWAP_HOME"] if has_daemon else tmp_path / "unused"):
            [folder] = set(pool.map(snapshot, [ticket] * 8))
        assert contents(folder) == contents(model)
        assert command("status", *source)["bytes"]["sent"] < WEIGHT_BYTES * 1.1


@LONG
def test_a_killed_call_resumes(model, tmp_path):
    source = ("--home", tmp_path / "source")
    with serving("daemon", *source):
        ticket = command("add", model, *source)["ticket"]
        parts = tmp_path / "out" / ".tensorswap" / "parts"
        first_block = (model / "model.safetensors").read_bytes()[1000:1100]
        code = "import sys, tensorswap; tensorswap.snapshot(sys.argv[1], dir=sys.argv[2], max_download='4Mbit')"
        with script(code, ticket, tmp_path / "out"):
            eventually(lambda: any(sum(map(bool, part.read_bytes()[::4096])) > 200 for part in parts.glob("*")))
        before = command("status", *source)["bytes"]["sent"]
        assert first_block in contents(snapshot(ticket, dir=tmp_path / "out"))["model.safetensors"]
        assert contents(tmp_path / "out") == contents(model)
        assert command("status", *source)["bytes"]["sent"] - before < WEIGHT_BYTES * 0.75


@LONG
def test_the_users_files_are_never_lost(model, tmp_path):
    with serving("share", model) as share:
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "config.json").write_text("mine")
        assert code_of(lambda: snapshot(share["ticket"], dir=tmp_path / "out")) == "WOULD_OVERWRITE"
        assert contents(tmp_path / "out") == {"config.json": b"mine"}
        folder = Path(snapshot(share["ticket"], exclude="*.pt"))
        (folder / "config.json").write_text("edited")
        with pytest.warns(tensorswap.TensorSwapWarning, match="config.json"):
            assert snapshot(share["ticket"], exclude="*.pt") == str(folder)
        assert contents(folder) == contents(model, {*SMALL, "model.safetensors"})
        assert [path.read_text() for path in folder.glob(".tensorswap/moved-aside/*/*")] == ["edited"]


@LONG
def test_a_daemons_copy_is_used_and_other_snapshots_are_listed_capped_and_removable(model, tmp_path):
    with serving("share", model, "--home", tmp_path / "source") as share:
        with serving("daemon", "--max-disk", "6MiB"):
            added = command("add", share["ticket"])
            assert snapshot(share["ticket"]) == added["path"]
            assert code_of(lambda: snapshot(share["ticket"], exclude="*.pt")) == "OVER_DISK_CAP"
            small = snapshot(share["ticket"], weights=False)
            assert [(copy["kind"], copy["path"]) for copy in command("status")["copies"]] == [("snapshot", small)]
            assert command("rm", small)["left"] == [] and not os.path.exists(small)
        whole = snapshot(share["ticket"])
        assert command("rm", share["root"])["freedBytes"] > WEIGHT_BYTES and not os.path.exists(whole)


@LONG
def test_a_pull_whose_path_was_handed_out_is_not_evicted(model, monkeypatch):
    flags = ("--hub", "127.0.0.1:0", "--hub-pull", "--own-hub-cache", "--max-disk", "6MiB")
    with hub(model, monkeypatch) as sent, serving("daemon", *flags) as daemon:
        for name in contents(model):
            urlopen(f"http://{daemon['hub']}/org/model/resolve/main/{name}").read()
        eventually(lambda: command("status")["disk"]["evictableBytes"] > WEIGHT_BYTES)
        before, folder = sent(), snapshot("hf://org/model")
        assert sent() == before and contents(folder) == contents(model)
        assert command("status")["disk"]["evictableBytes"] == 0
        assert command("rm", folder)["freedBytes"] > WEIGHT_BYTES
        assert command("status")["copies"] == [] and not os.path.exists(folder)


@LONG
def test_s3_small_files_leave_the_whole_copy_alone_and_name_one_listing(model, tmp_path, monkeypatch):
    arguments = ["node", "--input-type=module", "-e", S3]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as s3:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in json.loads(s3.stdout.readline()).items():
            monkeypatch.setenv(name, value)

        def upload():
            print(model, file=s3.stdin, flush=True)
            assert s3.stdout.readline() == "sent\n"

        upload()
        with serving("daemon"):
            small = snapshot("s3://models/one", weights=False)
            assert contents(small) == contents(model, SMALL) and command("status")["bytes"]["origin"] < 1000
        whole, out = snapshot("s3://models/one"), snapshot("s3://models/one", dir=tmp_path / "out")
        assert snapshot("s3://models/one", weights=False) == small
        assert snapshot("s3://models/one", weights=False, dir=out) == out
        assert contents(whole) == contents(out) == contents(model)
        assert weights_of(small) == (model / "model.safetensors").read_bytes()
        make_model(model, seed=1)
        upload()
        assert code_of(lambda: weights_of(small), "has changed since") == "NOT_FOUND"
        assert weights_of(snapshot("s3://models/one", weights=False)) == (model / "model.safetensors").read_bytes()
