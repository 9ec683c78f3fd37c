"""What a real terminal, and a pipe, are sent."""

import os
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from fcntl import ioctl

import pytest
from peers import ROOT, serving
from test_pretrained import save_llama
from test_snapshot import LONG, hub, make_model

SNAPSHOT = "import sys, tensorswap; tensorswap.snapshot(sys.argv[1], max_download='64Mbit')"
WORK = """
import sys, time
from tensorswap._progress import progress
with progress(sys.argv[1], total=100) as bar:
    bar.update(50)
    time.sleep(float(sys.argv[2]))
"""
# No rank leaves before all have finished, since another may draw once the first has gone.
RANK = """
import os, sys, time
from tensorswap._progress import progress
with progress(sys.argv[1], total=100) as bar:
    time.sleep(2)
    bar.update(100)
    os.mkdir(os.path.join(sys.argv[2], sys.argv[1]))
    while len(os.listdir(sys.argv[2])) < 4:
        time.sleep(0.05)
"""
PART_WAY = r": +[1-9]\d?%\|"


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    for name in ("TENSORSWAP_HOME", "HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in ("TQDM_DISABLE", "HF_HUB_DISABLE_PROGRESS_BARS", "HF_HUB_OFFLINE", "HF_TOKEN", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python" / "src"))


def start(*commands, is_terminal=True, **variables):
    """Starts each Python on one terminal or pipe, and gives a function that waits for all that they write there."""
    ours, theirs = pty.openpty() if is_terminal else os.pipe()
    if is_terminal:
        ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    arguments = [[sys.executable, "-c", *map(str, command)] for command in commands]
    processes = [subprocess.Popen(each, stderr=theirs, env=os.environ | variables) for each in arguments]
    os.close(theirs)

    def written():
        data = b""
        # A terminal whose other end has closed gives an error in place of the end.
        with suppress(OSError), open(ours, "rb", buffering=0) as source:
            while more := source.read(4096):
                data += more
        assert [process.wait() for process in processes] == [0] * len(processes), data
        return data.decode()

    return written


def test_only_long_work_in_a_terminal_has_a_bar():
    long = (WORK, "Working", 1.8)
    shown, *silent = [
        start(long),
        start((WORK, "Working", 0.1)),
        start(long, is_terminal=False),
        start(long, TQDM_DISABLE="1"),
        start(long, HF_HUB_DISABLE_PROGRESS_BARS="1"),
    ]
    assert "Working:  50%|" in shown()
    assert [written() for written in silent] == [""] * len(silent)


@LONG
def test_ranks_on_one_terminal_have_one_bar(tmp_path):
    written = start(*[(RANK, f"Rank {rank}", tmp_path) for rank in range(4)])()
    assert len(set(re.findall(r"Rank \d", written))) == 1


@LONG
def test_a_snapshot_and_a_download_from_the_hub_show_their_bytes(tmp_path, monkeypatch):
    # A bar moves by whole blocks, so the model has many more than are fetched at once.
    model = make_model(tmp_path / "model", size=48 << 20)
    with serving("share", model) as share, hub(model, monkeypatch):
        of_peer = start((SNAPSHOT, share["ticket"]))
        of_hub = start(("import tensorswap.torch as ts; ts.open('hf://org/model', max_download='64Mbit').close()",))
        assert re.search(f"Fetching the model{PART_WAY}.*/48.0M", of_peer())
        assert re.search(f"Opening the model{PART_WAY}.*/48.0M", of_hub())


@LONG
def test_loading_shows_one_bar_of_bytes(tmp_path):
    save_llama(tmp_path / "model")
    code = """
import sys, transformers.models.llama.modeling_llama, tensorswap.torch as ts
list(ts.iter_weights(sys.argv[1], max_download="1Mbit"))
print("then", file=sys.stderr)
ts.from_pretrained(sys.argv[1], max_download="1Mbit")
"""
    with serving("share", tmp_path / "model") as share:
        parts = start((code, share["ticket"]))().split("then")
    assert all(re.search(f"Loading weights{PART_WAY}.*B/s", part) and "it/s" not in part for part in parts)
