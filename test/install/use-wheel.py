"""Uses an installed wheel as its user would. Run it with the Python of a fresh environment that has only the wheel.

Its arguments are a folder that has torch, and then the words that run the npm package's command.
"""

import http.server
import importlib.metadata
import importlib.util
import json
import os
import random
import signal
import struct
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import tensorswap

TORCH_FOLDER, *NPM_COMMAND = sys.argv[1:]
SCRIPTS = Path(sys.executable).parent
WHEEL_COMMAND = [str(SCRIPTS / "tensorswap")]
PACKAGE = Path(importlib.util.find_spec("_tensorswap_command").origin).parent
NODE = PACKAGE / "bin/node"
WEIGHT = random.Random(18).randbytes(3 << 20)


def events(*command, status=0, **env):
    words = [*map(str, command), "--json"]
    done = subprocess.run(words, env=os.environ | env, capture_output=True, text=True, check=False)
    assert done.returncode == status, (command, done.returncode, done.stdout, done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


@contextmanager
def serving(*command):
    with subprocess.Popen([*map(str, command), "--json"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield process, next(each for each in map(json.loads, process.stdout) if each["event"] != "progress")
        finally:
            process.terminate()


def children():
    return Path("/proc/thread-self/children").read_text().split()


def make_model(folder):
    header = json.dumps({"weight": {"dtype": "U8", "shape": [len(WEIGHT)], "data_offsets": [0, len(WEIGHT)]}})
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header.encode() + WEIGHT)
    return folder


def check_command():
    checks = {each["name"]: each["detail"] for each in events("tensorswap", "doctor") if each["event"] == "check"}
    assert checks["addon"] == "loaded" and "called by the addon" in checks["TLS"], checks
    assert events("tensorswap", "demo", NODE_OPTIONS="--require ./absent.js --no-such-option")[-1]["event"] == "done"
    assert events(sys.executable, "-m", "tensorswap", "no-such-command", status=2)[-1]["event"] == "error"


def check_bytecode():
    script = """const vm = require('node:vm'), { Script } = vm
      vm.Script = function (...args) {
        const script = new Script(...args)
        console.log(script.cachedDataRejected)
        process.exit()
      }
      require(process.argv[1]).load('main.cjs')"""
    assert subprocess.check_output([NODE, "-e", script, PACKAGE / "bin/bundle.js"], text=True) == "false\n"


def check_licences():
    wheel = importlib.metadata.distribution("tensorswap")
    texts = {name: wheel.read_text(f"licenses/{name}") for name in wheel.metadata.get_all("License-File")}
    assert "Apache License" in texts.pop("LICENSE")
    assert "Node.js" in texts.pop("third-party/node.txt")
    packages = texts.pop("third-party/npm-packages.txt")
    assert all(f"\n{name} " in packages for name in ("libp2p", "@aws-sdk/client-s3", "node-addon-api"))
    assert set(texts) == {f"third-party/{each.name}.txt" for each in PACKAGE.glob("lib/*")} and all(texts.values())


def check_s3():
    """The AWS library is loaded only when it is first needed."""
    signatures = []

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            signatures.append(self.headers["Authorization"])
            self.send_error(403)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        aws = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up", "AWS_REGION": "us-east-1"}
        aws |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}", "AWS_EC2_METADATA_DISABLED": "true"}
        events("tensorswap", "get", "s3://models/one", "-o", "from-s3", status=1, **aws)
        server.shutdown()
    assert signatures[0].startswith("AWS4-HMAC-SHA256 Credential=made-up/")


def check_python(work, model):
    # The environment is not activated, and the PATH has another tensorswap.
    (work / "bin").mkdir()
    (work / "bin/tensorswap").write_text("#!/bin/sh\nexit 9\n")
    (work / "bin/tensorswap").chmod(0o755)
    os.environ["PATH"] = str(work / "bin")
    events(sys.executable, "-m", "tensorswap", "doctor", status=9, TENSORSWAP_BIN="tensorswap")
    with serving(*WHEEL_COMMAND, "share", model) as (_, sharing):
        copy = Path(tensorswap.snapshot(sharing["ticket"], dir=work / "copy"))
    assert (copy / "model.safetensors").read_bytes().endswith(WEIGHT)

    sys.path.append(TORCH_FOLDER)
    import torch
    from tensorswap import torch as ts

    assert Path(ts.__file__).is_relative_to(sys.prefix)

    def read(ticket):
        """Returns the programs that this process has started and that run meanwhile."""
        with ts.open(ticket) as weights:
            assert weights.tensor("weight").numpy().tobytes() == WEIGHT
            return [Path(f"/proc/{pid}/exe").resolve() for pid in children()]

    with serving(*WHEEL_COMMAND, "share", model) as (sharer, sharing):
        assert read(sharing["ticket"]) == [NODE, NODE]
        carried = {each.name for each in PACKAGE.glob("lib/*")}
        mapped = Path(f"/proc/{sharer.pid}/maps").read_text()
        assert all(f"{PACKAGE}/lib/{name}\n" in mapped for name in carried), mapped
        sharer.kill()
        assert sharer.wait() == -signal.SIGKILL

    for daemon, client in ((NPM_COMMAND, WHEEL_COMMAND), (WHEEL_COMMAND, NPM_COMMAND)):
        with serving(*daemon, "daemon"):
            assert len(read(events(*client, "add", model)[-1]["ticket"])) == 1

    # A group runs in a thread with a bundle of its own.
    def total(value):
        with ts.join(group["ticket"]) as member:
            member.all_reduce(tensor := torch.full((4,), value))
        return tensor.tolist()

    with serving(*WHEEL_COMMAND, "group", "--min-workers", 2) as (_, group), ThreadPoolExecutor() as pool:
        assert list(pool.map(total, (1.0, 2.0))) == [[3.0] * 4] * 2


def installed_files():
    return {path for path in PACKAGE.rglob("*") if "__pycache__" not in path.parts}


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    os.environ.clear()
    os.environ.update(PATH=str(SCRIPTS), HOME=scratch, TENSORSWAP_LISTEN="127.0.0.1:0", TENSORSWAP_LANE_PORT="0")
    before = installed_files()
    check_command()
    check_bytecode()
    check_licences()
    check_s3()
    check_python(Path(scratch), make_model(Path(scratch, "model")))
    assert installed_files() == before, "pip would not remove what the command has written"
