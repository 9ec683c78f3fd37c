"""The two ways in which bytes reach a tensor: through a window, and from the files that a daemon holds."""

import gc
import json
import os
import tempfile
import threading
import zlib
from pathlib import Path

import pytest
import torch
from peers import ROOT, daemon_with, eventually, script, serving, unshared

import tensorswap.torch as ts
from tensorswap import _held_files, _model
from tensorswap._connect import connect
from tensorswap._copying import BATCH_BYTES, HOST, MAX_THREADS
from tensorswap._memory import SharedMemory
from tensorswap._model import Model
from tensorswap.torch._channel_files import write_file
from tensorswap.torch._destinations import QUEUED_BUFFERS, ThroughPinnedBuffers

MIB = 1 << 20
LONG = pytest.mark.skipif(not os.environ.get("LONG_TESTS"), reason="it runs in test:long")
# It leaves out torch, which takes seconds to import.
CHECKSUM = """
import sys, zlib
from tensorswap import _model
from tensorswap._connect import connect
from tensorswap._copying import HOST
flows, read_flow = [], _model.read_flow
_model.read_flow = lambda *args: flows.append(args) or read_flow(*args)
crc = 0
for _, data in _model.Model(connect(), sys.argv[1]).read("stream", HOST):
    crc = zlib.crc32(data, crc)
print(crc, len(flows))
"""


def noise(size, seed):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def awkward():
    """With repeated blocks, within a tensor and between two."""
    sizes = [0, 1, 63, MIB - 1, MIB + 1, 0, BATCH_BYTES, BATCH_BYTES + 1, 5 * BATCH_BYTES + 3, 7]
    tensors = [noise(size, seed) for seed, size in enumerate(sizes)]
    tensors += [
        torch.zeros(9 * MIB, dtype=torch.uint8),
        tensors[7],
        tensors[7],
        noise(MIB, 99).view(256, -1),
        noise(0, 0),
    ]
    return {f"layers.{at}.w": tensor for at, tensor in enumerate(tensors)}


def save(folder, state):
    folder.mkdir(exist_ok=True)
    write_file(folder / "model.safetensors", state)
    return folder / "model.safetensors"


def assert_same(got, state):
    assert list(got) == list(state)
    assert [name for name in state if not torch.equal(got[name], state[name])] == []


@pytest.fixture
def disk(monkeypatch):
    """A folder that is not on tmpfs, as /tmp may be, and a home for a daemon."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        monkeypatch.setenv("TENSORSWAP_HOME", f"{folder}/home")
        yield Path(folder, "model")


@pytest.fixture
def flows(monkeypatch):
    """The requests that have gone through a window."""
    requests, read_flow = [], _model.read_flow
    monkeypatch.setattr(_model, "read_flow", lambda *args: requests.append(args[1]) or read_flow(*args))
    return requests


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    state = awkward()
    with serving("share", save(tmp_path_factory.mktemp("awkward"), state).parent) as share:
        yield share["ticket"], state


@pytest.mark.filterwarnings("ignore:running more slowly")
@pytest.mark.parametrize(
    ("native", "options"), [("1", {}), ("0", {}), ("1", {"lanes": False}), ("1", {"max_memory": "4M"})]
)
def test_a_small_window_goes_round_many_times(shared, native, options, monkeypatch):
    monkeypatch.setenv("TENSORSWAP_NATIVE", native)
    ticket, state = shared
    with connect(**options) as bridge:
        model = Model(bridge, ticket)
        for _ in range(2):
            got = [(info["name"], bytes(data)) for info, data in model.read("stream", HOST, 4 * MIB + 5)]
            assert got == [(name, tensor.numpy().tobytes()) for name, tensor in state.items()]


def test_only_repeated_blocks_pass_through_the_peers_main_thread(shared, tmp_path, monkeypatch):
    (tmp_path / "count.cjs").write_text("""
const { Worker } = require('node:worker_threads')
const { emit } = Worker.prototype
Worker.prototype.emit = function (name, message, ...rest) {
  const bytes = message?.delivery?.data?.length
  if (bytes) require('node:fs').appendFileSync(__dirname + '/log', bytes + ' ')
  return emit.call(this, name, message, ...rest)
}""")
    monkeypatch.setenv("NODE_OPTIONS", f"--require {tmp_path}/count.cjs")
    ticket, state = shared
    for name, is_repeated in (("layers.8.w", False), ("layers.10.w", True)):
        assert_same(dict(ts.iter_weights(ticket, tensors=name)), {name: state[name]})
        assert (tmp_path / "log").exists() == is_repeated


def test_streams_that_overlap_or_are_left_do_not_disturb_each_other(shared):
    ticket, state = shared
    with connect() as bridge:
        model = Model(bridge, ticket)
        left, *kept = (model.read("stream", HOST, 8 * MIB) for _ in range(3))
        for at, tensor in enumerate(state.values()):
            if at < 8:
                next(left)
            else:
                left.close()
            assert all(bytes(next(each)[1]) == tensor.numpy().tobytes() for each in kept)


def test_clients_that_are_killed_in_a_stream_leave_no_window_in_the_daemon(shared, disk):
    ticket, state = shared
    code = CHECKSUM.replace("crc = zlib.crc32(data, crc)", "print(flush=True); __import__('time').sleep(60)")
    with serving("daemon", "--max-memory", "8M") as daemon:
        for _ in range(3):
            with script(code, ticket) as process:
                assert process.stdout.readline() == "\n"
        assert_same(dict(ts.iter_weights(ticket)), state)
        eventually(lambda: "memfd:tensorswap" not in Path(f"/proc/{daemon['process'].pid}/maps").read_text())


def test_a_stream_fails_when_its_daemon_is_killed_and_keeps_what_it_gave(shared, disk):
    ticket, state = shared
    got = {}
    with serving("daemon", "--max-download", "2M") as daemon, pytest.raises(ts.TensorSwapError, match="UNREACHABLE"):
        for name, tensor in ts.iter_weights(ticket):
            got[name] = tensor
            if name == "layers.3.w":
                daemon["process"].kill()
    assert 3 < len(got) < len(state)
    assert_same(got, {name: state[name] for name in got})


def test_bad_calls_on_a_flow_are_refused(shared):
    with connect() as bridge:
        stream = {"handle": bridge.call("weights.open", model=shared[0])["handle"], "kind": "stream"}
        tiny, window = SharedMemory(bridge, 100), SharedMemory(bridge, 4 * MIB)
        with pytest.raises(ts.TensorSwapError, match="the size of a window"):
            bridge.call("weights.flow", memory=tiny.handle, **stream)
        flow = bridge.call("weights.flow", memory=window.handle, **stream)["handle"]
        with pytest.raises(ts.TensorSwapError, match="consumed"):
            bridge.call("weights.next", handle=flow, consumed=1)
        with pytest.raises(ts.TensorSwapError, match="the window is full"):
            for _ in range(100):
                assert bridge.call("weights.next", handle=flow, consumed=0)["end"] <= window.size


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("is_held", [False, True])
def test_tensors_are_aligned_private_and_freed_singly(disk, is_held, flows):
    state = awkward()
    save(disk, state)
    with daemon_with(disk) as ticket:
        got = dict(ts.iter_weights(ticket, **({} if is_held else {"listen": "127.0.0.1:0"})))
    assert len(flows) == (not is_held)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in got.values())
    if (child := os.fork()) == 0:
        for tensor in got.values():
            tensor.numpy()[:] = 1
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert_same(got, state)
    got["layers.11.w"].add_(1)
    assert torch.equal(got["layers.12.w"], state["layers.12.w"])
    gc.collect()
    before = resident_bytes()
    del got["layers.8.w"]
    assert before - resident_bytes() > 0.8 * state["layers.8.w"].nbytes


class LateStream:
    """In place of a CUDA stream, one on the CPU that makes each copy as late as CUDA may: when it is waited for."""

    def __init__(self):
        self.pinned, self._queued, self._made, self._lock = 0, [], 0, threading.Lock()

    def allocate(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def pin(self, size):
        self.pinned += 1
        return torch.empty(size, dtype=torch.uint8)

    def copy(self, pairs):
        with self._lock:
            self._queued.extend(pairs)
            count = len(self._queued)
        return lambda: self._make(count)

    def hand_over(self, data):
        self._make(len(self._queued))

    def _make(self, count):
        with self._lock, torch.inference_mode():
            for target, source in self._queued[self._made : count]:
                target.copy_(source)
            self._made = max(self._made, count)


@pytest.mark.parametrize("is_held", [False, True])
def test_a_few_pinned_buffers_are_reused_and_never_before_they_are_empty(disk, is_held, monkeypatch):
    state, stream = awkward() | {"layers.99.w": noise(20 * BATCH_BYTES, 50)}, LateStream()
    save(disk, state)
    monkeypatch.setattr("tensorswap.torch._weights.destination_on", lambda _: ThroughPinnedBuffers(stream))
    with daemon_with(disk) as ticket, torch.inference_mode():
        streamed = ts.iter_weights(ticket, **({} if is_held else {"listen": "127.0.0.1:0"}))
        assert_same({name: tensor.clone() for name, tensor in streamed}, state)
    assert QUEUED_BUFFERS <= stream.pinned <= QUEUED_BUFFERS + MAX_THREADS


def test_slices_and_files_come_from_held_files_unless_they_have_gaps(disk, flows):
    state = awkward()
    save(disk, state)
    (disk / "notes.txt").write_text("hello")
    with daemon_with(disk) as ticket, ts.open(ticket) as weights:
        assert weights.file("notes.txt") == b"hello"
        assert torch.equal(weights.tensor("layers.13.w", slice=(0, 3, 200)), state["layers.13.w"][3:200])
        assert flows == []
        assert torch.equal(weights.tensor("layers.13.w", slice=(1, 3, 200)), state["layers.13.w"][:, 3:200])
        assert len(flows) == 1


@pytest.mark.filterwarnings("ignore:.* since it was hashed")
@pytest.mark.parametrize("change", ["touch", "rewrite", "truncate"])
def test_a_file_that_changes_during_a_read_never_gives_wrong_bytes(disk, change, flows, monkeypatch):
    state = {f"layers.{at}.w": noise(BATCH_BYTES, at) for at in range(4)}
    path = save(disk, state)
    last, read_into = path.stat().st_size - BATCH_BYTES, _held_files.read_into

    def change_then_read(fd, views, offset):
        """The change comes after the first look at the stamp."""
        if offset == last:
            with path.open("r+b") as file:
                if change == "truncate":
                    file.truncate(last + 10)
                else:
                    os.pwrite(file.fileno(), os.pread(fd, 64, last) if change == "touch" else bytes(64), last)
        read_into(fd, views, offset)

    monkeypatch.setattr(_held_files, "read_into", change_then_read)
    monkeypatch.setenv("TENSORSWAP_TIMEOUT", "2")
    got = {}
    with daemon_with(disk) as ticket, connect() as bridge:
        try:
            for info, data in Model(bridge, ticket).read("stream", HOST, BATCH_BYTES):
                got[info["name"]] = torch.frombuffer(data, dtype=torch.uint8)
        except ts.TensorSwapError as error:
            assert change != "touch"
            assert error.code == "SOURCE_CHANGED"
            assert "has changed since it was shared" in str(error)
            del state["layers.3.w"]
        else:
            assert change == "touch"
    path.write_bytes(b"")
    assert_same(got, state)
    assert [request["skip"] for request in flows] == [3]


def test_files_on_tmpfs_are_hashed_since_their_stamps_miss_some_writes(disk, flows):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        state = {"w": noise(2 * MIB, 0)}
        save(Path(folder), state)
        with daemon_with(folder) as ticket:
            assert_same(dict(ts.iter_weights(ticket)), state)
    assert len(flows) == 1


@pytest.mark.parametrize(("flags", "flow_count"), [(["-m"], "0"), (["-mpf", "--kill-child"], "1")])
def test_a_client_that_sees_another_file_at_the_path_gets_the_daemons(disk, flags, flow_count):
    if flow_count == "0" and os.getuid() != 0:
        pytest.skip("a new user namespace may not look into the daemon's root")
    state = {"w": noise(2 * MIB, 0)}
    save(disk, state)
    other = save(disk.with_name("other"), {"w": noise(2 * MIB, 1)}).parent
    prefix = (*unshared(*flags), "sh", "-c", f'mount --bind {other} {disk} && exec "$@"', "sh")
    with daemon_with(disk) as ticket, script(CHECKSUM, ticket, prefix=prefix) as process:
        assert process.stdout.read().split() == [str(zlib.crc32(state["w"].numpy())), flow_count]


@pytest.mark.parametrize("count", [3000, pytest.param(100_000, marks=LONG)])
def test_many_small_tensors(disk, count):
    state = {f"layers.{at}.w": row for at, row in enumerate(noise(count * 100, 0).view(count, 100))}
    save(disk, state)
    with daemon_with(disk) as ticket:
        assert_same(dict(ts.iter_weights(ticket)), state)
        assert_same(dict(ts.iter_weights(ticket, listen="127.0.0.1:0")), state)


@LONG
@pytest.mark.filterwarnings("ignore:running more slowly")
def test_a_tensor_above_4_gib_loads_on_each_node_with_and_without_the_addon(disk, monkeypatch):
    rows, width = 4100, MIB
    marks = {0: noise(width, 0), 4095: noise(width, 1), 4096: noise(width, 2), rows - 1: noise(width, 3)}
    header = json.dumps({"w": {"dtype": "U8", "shape": [rows, width], "data_offsets": [0, rows * width]}}).encode()
    disk.mkdir()
    with (disk / "model.safetensors").open("wb") as file:
        start = file.write(len(header).to_bytes(8, "little") + header)
        file.flush()
        # The file is sparse, and each row has its number so that no two blocks are the same.
        for row in range(rows):
            data = marks[row].numpy().tobytes() if row in marks else (row + 1).to_bytes(8, "little")
            os.pwrite(file.fileno(), data, start + row * width)
        file.truncate(start + rows * width)

    def check(tensor, first=0):
        assert tensor.shape == (rows - first, width)
        for row in range(first, rows):
            expected = marks.get(row)
            if expected is None:
                expected = torch.zeros(width, dtype=torch.uint8)
                expected[:8] = torch.tensor([row + 1]).view(torch.uint8)
            assert torch.equal(tensor[row - first].view(torch.int64), expected.view(torch.int64)), row

    with daemon_with(disk) as ticket:
        check(dict(ts.iter_weights(ticket))["w"])
        for path in (os.environ["PATH"], f"{ROOT}/.tools/node24/bin:{os.environ['PATH']}"):
            monkeypatch.setenv("PATH", path)
            monkeypatch.setenv("TENSORSWAP_NATIVE", "0")
            check(dict(ts.iter_weights(ticket, compress="off"))["w"])
            monkeypatch.delenv("TENSORSWAP_NATIVE")
            with ts.open(ticket, compress="off") as weights:
                check(weights.tensor("w", slice=(0, 1, rows)), first=1)
