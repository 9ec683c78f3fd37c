"""Real tensorswap processes on loopback."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import SkipTest

ROOT = Path(__file__).resolve().parents[2]
COMMAND = str(ROOT / "bin" / "tensorswap.js")


@contextmanager
def serving(*args: object) -> Iterator[dict]:
    """Runs `share` or `daemon`, and gives its first event, with the `process`."""
    process = subprocess.Popen([COMMAND, "--json", *map(str, args)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    with process:
        try:
            events = (json.loads(line) for line in process.stdout)
            event = next(each for each in events if each["event"] in ("sharing", "ready", "error"))
            assert event["event"] != "error", event
            yield event | {"process": process}
        finally:
            process.terminate()


def command(*args: object) -> dict:
    """Runs a command to its end, and gives its last event."""
    return json.loads(subprocess.check_output([COMMAND, "--json", *map(str, args)]).splitlines()[-1])


@contextmanager
def daemon_with(folder: object) -> Iterator[str]:
    """Runs the daemon of `TENSORSWAP_HOME`, and gives the ticket under which it shares the folder."""
    with serving("daemon"):
        yield command("add", folder)["ticket"]


@contextmanager
def script(code: str, *args: object, prefix: tuple[str, ...] = ()) -> Iterator[subprocess.Popen]:
    """Another Python, in a process group of its own."""
    command = [*prefix, sys.executable, "-uc", code, *map(str, args)]
    env = os.environ | {"PYTHONPATH": str(ROOT / "python" / "src")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


def eventually(look: Callable[[], object]) -> None:
    deadline = time.monotonic() + 20
    while not look():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def children(pid: int) -> list[int]:
    found: list[int] = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        try:
            found += map(int, (task / "children").read_text().split())
        except (FileNotFoundError, ProcessLookupError):
            # The thread has ended, and its children have passed to one that may have been read already.
            return children(pid)
    return found


def unshared(*flags: str) -> tuple[str, ...]:
    """The prefix of a command that runs in new namespaces. It skips the test where they cannot be made."""
    prefix = ("unshare", *(() if os.getuid() == 0 else ("-r",)), *flags)
    if subprocess.run([*prefix, "true"]).returncode != 0:
        raise SkipTest("namespaces cannot be made here")
    return prefix
