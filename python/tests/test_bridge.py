import os
import signal
import subprocess
import zlib
from concurrent.futures import CancelledError
from pathlib import Path

import pytest
from peers import children, eventually, script, serving, unshared

from tensorswap import TensorSwapError, TensorSwapWarning
from tensorswap._connect import connect
from tensorswap._memory import SharedMemory
from tensorswap._model import Model

SIZE = 96 << 20
# These scripts leave out torch, which takes seconds to import.
OPEN = """
import os, sys, time, zlib
from tensorswap._connect import connect
from tensorswap._model import Model
bridge = connect()
model = Model(bridge, sys.argv[1])
"""
CHECKSUM = OPEN + "print(zlib.crc32(model.read_file('big')), bridge.shares_memfd)"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "big").write_bytes(os.urandom(SIZE))
    (folder / "small").write_text("hello")
    return folder


@pytest.fixture(scope="module")
def ticket(folder):
    with serving("share", folder) as share:
        yield share["ticket"]


@pytest.fixture(scope="module")
def slow_ticket(folder):
    with serving("share", folder, "--max-upload", "200k") as share:
        yield share["ticket"]


def descriptors(pid):
    return subprocess.run(["ls", "-l", f"/proc/{pid}/fd"], capture_output=True, text=True).stdout


def test_a_small_dev_shm_is_enough(folder, ticket):
    mount = ("sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh")
    with script(CHECKSUM, ticket, prefix=(*unshared("-m"), *mount)) as process:
        assert process.stdout.read().split() == [str(zlib.crc32((folder / "big").read_bytes())), "True"]


def test_a_daemon_in_another_pid_namespace_shares_a_file(folder, ticket, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSWAP_SOCKET", str(tmp_path / "s"))
    with serving("daemon"), script(CHECKSUM, ticket, prefix=unshared("-pf", "--kill-child")) as process:
        assert process.stdout.read().split() == [str(zlib.crc32((folder / "big").read_bytes())), "False"]
        assert os.listdir(tmp_path) == ["s"]


def test_kill_9_leaves_no_child_even_after_a_fork(ticket, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = """
model.read_file('small')
if os.fork() == 0:
    try:
        model.list()
    except Exception as error:
        print(os.getpid(), error.code)
time.sleep(60)
"""
    with script(OPEN + code, ticket) as process:
        forked, code = process.stdout.readline().split()
        try:
            [child] = set(children(process.pid)) - {int(forked)}
            assert code == "CLOSED" and "memfd:tensorswap" in descriptors(child)
            process.kill()
            eventually(lambda: "->" not in descriptors(child))
        finally:
            os.kill(int(forked), signal.SIGKILL)
    assert not [*tmp_path.glob("tensorswap-*"), *Path("/dev/shm").glob("tensorswap-" + "?" * 32)]


def test_a_daemon_frees_what_a_killed_client_had(ticket, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSWAP_HOME", str(tmp_path))
    code = OPEN + "print(len(model.read_file('small'))); time.sleep(60)"
    with serving("daemon") as daemon, script(code, ticket) as process:
        assert process.stdout.readline() == "5\n"
        assert children(process.pid) == [] and "memfd:tensorswap" in descriptors(daemon["process"].pid)
        process.kill()
        eventually(lambda: "memfd:tensorswap" not in descriptors(daemon["process"].pid))
        before = len(children(os.getpid()))
        with connect(max_download="1M"):
            assert len(children(os.getpid())) == before + 1


def test_ctrl_c_ends_a_wait_and_spares_the_child(slow_ticket):
    code = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    model.read_file('small')
    print('waiting')
    model.read_file('big')
except KeyboardInterrupt:
    print(sorted(model.list()[0]))
"""
    with script(OPEN + code, slow_ticket) as process:
        assert process.stdout.readline() == "waiting\n"
        os.killpg(process.pid, signal.SIGINT)
        assert process.stdout.readline() == "['big', 'small']\n"


def test_calls_overtake_cancel_and_fail_when_the_child_dies(slow_ticket):
    before = set(children(os.getpid()))
    with connect(timeout=60, lanes=True, mdns=False, peers=[]) as bridge:
        model, memory = bridge.call("weights.open", model=slow_ticket)["handle"], SharedMemory(bridge, 4 << 20)

        def start():
            flow = bridge.call("weights.flow", handle=model, memory=memory.handle, kind="file", path="big")["handle"]
            return flow, bridge.submit("weights.next", handle=flow, consumed=0)

        (flow, cancelled), (_, doomed) = start(), start()
        assert cancelled.cancel()
        with pytest.raises(CancelledError):
            bridge.wait(cancelled)
        with pytest.raises(TensorSwapError, match=r"CLOSED|ABORTED"):
            bridge.call("weights.next", handle=flow, consumed=0)
        [child] = set(children(os.getpid())) - before
        os.kill(child, signal.SIGKILL)
        with pytest.raises(TensorSwapError, match=r"has ended.*UNREACHABLE"):
            bridge.wait(doomed)


def test_warnings_and_errors_of_the_peer_arrive(monkeypatch):
    monkeypatch.setenv("TENSORSWAP_NATIVE", "0")
    with pytest.warns(TensorSwapWarning, match="without the addon"), connect() as bridge:
        with pytest.raises(TensorSwapError, match="BAD_TICKET"):
            Model(bridge, "tswapnonsense")
        with pytest.raises(TensorSwapError, match=r"no call later\.call"):
            bridge.call("later.call")


@pytest.mark.parametrize(
    ("options", "problem"),
    [({"timout": 3}, "no option 'timout'"), ({"timeout": "soon"}, "not a time"), ({"zone": object()}, "cannot be")],
)
def test_bad_options_are_errors(options, problem):
    with pytest.raises(TensorSwapError, match=f"{problem}.*BAD_ARGUMENT"):
        connect(**options)


def test_a_missing_or_old_command_says_how_to_mend_it(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tensorswap._bridge.PROTOCOL", 99)
        with pytest.raises(TensorSwapError, match=r"speaks bridge protocol 99.*from one release"):
            connect()
    command = tmp_path / "tensorswap"
    monkeypatch.setenv("TENSORSWAP_BIN", str(command))
    with pytest.raises(TensorSwapError, match=r"no command.*npm link.*TENSORSWAP_BIN"):
        connect()
    command.write_text("#!/bin/sh\necho \"error: unknown command '$1'\" >&2; exit 2")
    command.chmod(0o755)
    with pytest.raises(TensorSwapError, match=r"did not start.*unknown command 'bridge'.*npm link"):
        connect()
