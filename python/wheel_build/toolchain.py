"""Finds the programs that build the command, and the Node that the wheel is to carry."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from auditwheel.lddtree import ldd
from elftools.common.exceptions import ELFError

from .problems import BuildError

DESCRIBE_NODE = """JSON.stringify({
  path: process.execPath, version: process.versions.node, arch: process.arch,
  defines: process.config.target_defaults?.defines ?? [],
})"""


@dataclass(frozen=True)
class Node:
    path: Path
    version: str
    arch: str
    """Node's own name for its processor."""
    emulator: tuple[str, ...]
    """What runs it here, if it is for another processor."""
    root: Path
    """The root of the system whose libraries it uses."""
    outside_files: tuple[str, ...]
    """Scripts without which it does not start. Debian's reads parts of itself from fixed paths."""


@dataclass(frozen=True)
class Toolchain:
    builder: Node
    """It runs npm. It is also the one carried, except in a build for another processor."""
    carried: Node
    npm: str
    compiler: str


def run_node(*command: str | Path) -> str:
    """As the launcher does, this leaves out NODE_OPTIONS."""
    env = {name: value for name, value in os.environ.items() if name != "NODE_OPTIONS"}
    try:
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{command[0]} ended with status {error.returncode}: {error.stderr.strip()}") from None
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from None


def machine_of(program: str | Path) -> str | None:
    """The processor that a program is for, as a wheel's tag names it. None for a script, such as a shim."""
    try:
        return str(ldd(Path(program).resolve()).platform.baseline_architecture.value)
    except ELFError:
        return None


def _describe(path: str, emulator: tuple[str, ...] = (), root: Path = Path("/")) -> Node:
    try:
        said = json.loads(run_node(*emulator, path, "-p", DESCRIBE_NODE))
    except ValueError:
        raise BuildError(f"{path} is not Node") from None
    outside = tuple(each.partition("=")[2] for each in said["defines"] if each.startswith("NODE_SHARED_BUILTIN_"))
    return Node(
        Path(path if emulator else said["path"]).resolve(), said["version"], said["arch"], emulator, root, outside
    )


def _root_for(node: Path, machine: str) -> Path:
    """Unless qemu has been told, it is the unpacked system that the Node is in, or else the cross compiler's."""
    prefix = node.resolve().parent.parent
    usual = prefix.parent if prefix.name == "usr" else f"/usr/{machine}-linux-gnu"
    return Path(os.environ.get("QEMU_LD_PREFIX") or usual)


def find_toolchain(given: str | None, checkout: Path) -> Toolchain:
    """`given` is the path of the Node to carry. Everything that is missing is named at once, before any slow step."""
    oldest = json.loads((checkout / "package.json").read_text("utf-8"))["engines"]["node"].removeprefix(">=")
    if given is not None and not (os.path.isabs(given) and os.path.isfile(given)):
        raise BuildError(f"the setting node must be the absolute path of a Node program, not {given!r}")
    machine = machine_of(given) if given else None
    is_cross = machine not in (None, machine_of(sys.executable))
    builder = shutil.which("node") if is_cross or given is None else given
    npm = (builder and shutil.which("npm", path=os.path.dirname(builder))) or shutil.which("npm")
    compiler = os.environ.get("CXX", "").strip() or (f"{machine}-linux-gnu-g++" if is_cross else "g++")
    needs = {
        f"Node {oldest} or later": builder,
        "npm": npm,
        f"a C++17 compiler ({compiler})": shutil.which(shlex.split(compiler)[0]),
        "make": shutil.which("make"),
        **({f"qemu-{machine}": shutil.which(f"qemu-{machine}")} if is_cross else {}),
    }
    missing = [name for name, found in needs.items() if not found]
    if missing or builder is None or npm is None:
        raise BuildError(
            f"building the wheel needs these, which are not on the PATH: {', '.join(missing)}. "
            "Install them, or install a wheel that was built on another machine, which needs none of them"
        )

    carried = here = _describe(builder)
    if given and machine and is_cross:
        root = _root_for(Path(given), machine)
        carried = _describe(given, (f"qemu-{machine}", "-L", str(root)), root)
    for node in (here, carried):
        if [int(part) for part in node.version.split("-")[0].split(".")] < [int(part) for part in oldest.split(".")]:
            raise BuildError(f"building the wheel needs Node {oldest} or later, and {node.path} is {node.version}")
    return Toolchain(here, carried, npm, compiler)
