"""Real vLLM engines on the CPU. Each is a process group of its own, which ends with its `with` block."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import tomllib

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[1]
WAIT_SECONDS = 900
SMALL = {"dtype": "float32", "enforce_eager": True, "max_model_len": 128, "kv_cache_memory_bytes": 64 << 20}
# The last is longer than a block of the prefix cache on a GPU, and every id is within the tiny models' vocabulary.
PROMPTS = [[5, 17, 99, 4], [200, 31, 7, 7, 64, 120, 9], list(range(10, 50))]
NEW_TOKENS = 8

# For each prompt, the tokens that were generated and the logprob of each.
Output = list[tuple[list[int], list[float]]]


def settings(folder: Path) -> dict[str, str]:
    """An engine's environment. The entry points are declared in `folder`, so that nothing has to be installed."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    about = folder / "tensorswap-0.dist-info"
    about.mkdir(parents=True, exist_ok=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: tensorswap\nVersion: 0\n")
    with (about / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {target}" for name, target in points.items()), sep="\n", file=file)
    # The command `vllm` looks up its version under that name, and the CPU build has another.
    (alias := folder / "vllm-0.dist-info").mkdir(exist_ok=True)
    (alias / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 0.32.0+cpu\n")
    return {
        "PYTHONPATH": os.pathsep.join(map(str, (folder, PROJECT / "src", HERE, HERE.parent))),
        # It holds what vLLM has learnt of each architecture, which otherwise takes a process of its own to find out.
        "VLLM_CACHE_ROOT": os.path.join(sys.prefix, "cache"),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }


class EngineError(Exception):
    """An engine did not start, or a call in it raised. The message has the traceback, or else the engine's log."""


class Running:
    def __init__(self, command: list[str], env: dict[str, str], **more: object) -> None:
        self._log = tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log")  # noqa: SIM115 (closed by `end`)
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=os.environ | env,
            start_new_session=True,
            **more,
        )

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def end(self) -> None:
        # Asking first lets vLLM remove its shared memory.
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        # With several ranks on a CPU, vLLM leaves these behind however it ends.
        for name in set(re.findall(r"vllm_dist_[0-9a-f]{32}", self.log())):
            for path in Path("/dev/shm").glob(f"{name}-*"):
                path.unlink()
        # pytest shows it if the test has failed.
        print(self.log()[-20_000:])
        self._log.close()


class Offline(Running):
    def __init__(self, env: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-c", f"import engines; engines.answer_calls({theirs.fileno()})"]
            super().__init__(command, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | env, pass_fds=[theirs.fileno()])
        self._calls = Connection(ours.detach())

    def call(self, function: Callable, *args: object):
        """Runs `function(llm, *args)` in the engine's process. To keep something there, set it on `llm`."""
        self._calls.send_bytes(cloudpickle.dumps((function, args)))
        try:
            if not self._calls.poll(WAIT_SECONDS):
                raise EngineError(f"the engine has not answered:\n{self.log()}")
            failure, result = self._calls.recv()
        except (EOFError, ConnectionError):
            raise EngineError(f"the engine has ended:\n{self.log()}") from None
        if failure:
            raise EngineError(failure)
        return result

    def generate(self, prompts: list[list[int]] = PROMPTS) -> Output:
        return self.call(generate, prompts)

    def end(self) -> None:
        self._calls.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        super().end()


def answer_calls(descriptor: int) -> None:
    """The main loop of an offline engine. The first call makes its `LLM`."""
    os.set_inheritable(descriptor, False)
    calls, llm = Connection(descriptor), None
    with suppress(EOFError):
        while True:
            function, args = cloudpickle.loads(calls.recv_bytes())
            try:
                result = function(llm, *args)
                if llm is None:
                    llm, result = result, None
                calls.send((None, result))
            except Exception:
                calls.send((traceback.format_exc(), None))


def _start(_: None, model: str, options: dict):
    from vllm import LLM

    return LLM(model, **options)


def generate(llm, prompts: list[list[int]] = PROMPTS) -> Output:
    """One prompt at a time, because the last bits of a logprob depend on what else is in its batch."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)
    answers = [llm.generate({"prompt_token_ids": each}, greedy, use_tqdm=False)[0].outputs[0] for each in prompts]
    return [
        (list(each.token_ids), [step[token].logprob for token, step in zip(each.token_ids, each.logprobs, strict=True)])
        for each in answers
    ]


@contextmanager
def offline(model: object, env: dict[str, str] | None = None, **options: object) -> Iterator[Offline]:
    """`LLM(model, **options)` in another process."""
    engine = Offline(env or {})
    try:
        try:
            engine.call(_start, str(model), SMALL | options)
        except EngineError as error:
            raise EngineError(f"{error}\n{engine.log()}") from None
        yield engine
    finally:
        engine.end()


class Server(Running):
    def __init__(self, model: str, flags: list[str], env: dict[str, str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        address = ["--host", "127.0.0.1", "--port", str(port)]
        super().__init__([os.path.join(sys.prefix, "bin", "vllm"), "serve", model, *address, *flags], env)

    def request(self, path: str, body: object = None):
        """A GET, or with a body a POST. Gives the JSON of the answer, if it has any."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=WAIT_SECONDS) as answer:
            return json.loads(answer.read() or "null")

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                return self.request("/health")
            time.sleep(0.2)
        raise EngineError(f"the server did not start:\n{self.log()}")

    def generate(self, prompts: list[list[int]] = PROMPTS) -> Output:
        greedy = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": 0}
        bodies = (greedy | {"prompt": each, "return_token_ids": True} for each in prompts)
        answers = [self.request("/v1/completions", body)["choices"][0] for body in bodies]
        return [(each["token_ids"], each["logprobs"]["token_logprobs"]) for each in answers]


@contextmanager
def served(model: object, env: dict[str, str] | None = None, **options: object) -> Iterator[Server]:
    """`vllm serve` on loopback. The options are those of `offline`, and become flags."""
    flags = []
    for name, value in (SMALL | options).items():
        flags.append(("--no-" if value is False else "--") + name.replace("_", "-"))
        if not isinstance(value, bool):
            flags.append(json.dumps(value) if isinstance(value, dict) else str(value))
    server = Server(str(model), flags, env or {})
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.end()


def is_same(one: Output, other: Output) -> bool:
    """The same tokens and logprobs. Tensor parallelism adds in another order, so the last bits may differ."""
    return all(
        tokens == their_tokens and all(abs(a - b) < 1e-3 for a, b in zip(logprobs, theirs, strict=True))
        for (tokens, logprobs), (their_tokens, theirs) in zip(one, other, strict=True)
    )
