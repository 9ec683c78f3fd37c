"""Builds the command and the addon in a copy of the sources, and lays out what they need at run time."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from .problems import BuildError
from .sources import copy_command_sources
from .toolchain import Toolchain

ADDON = "build/Release/tensorswap.node"
NODE = "bin/node"
# The command finds these by their places in the npm package, so they keep them.
RUN_TIME_FILES = ("package.json", "bin/*.js", "bin/package.json", "dist/*/*.cjs", ADDON)


def build_command(checkout: Path, toolchain: Toolchain, built: Path) -> None:
    copy_command_sources(checkout, built)
    # npm and its scripts take the first node on the PATH. This folder puts no other program before the user's.
    (first := built / "first-on-path").mkdir()
    (first / "node").symlink_to(toolchain.builder.path)
    env = {
        "npm_config_python": sys.executable,
        **os.environ,
        "PATH": f"{first}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "CXX": toolchain.compiler,
        "npm_config_arch": toolchain.carried.arch,
        "npm_config_update_notifier": "false",
    }
    steps = {
        "install the npm packages": "ci --include=dev --ignore-scripts --prefer-offline --no-audit --no-fund",
        "compile the addon": "run install -- --required",
        "bundle the command": "run build",
    }
    for job, words in steps.items():
        print(f"tensorswap: npm {words}", flush=True)
        command = [toolchain.npm, f"--prefix={built}", *words.split()]
        if subprocess.run(command, cwd=built, env=env, stdin=subprocess.DEVNULL).returncode != 0:
            raise BuildError(f"npm could not {job}; its own messages are above")


def lay_out(built: Path, node: Path, package: Path) -> None:
    for pattern in RUN_TIME_FILES:
        for file in built.glob(pattern):
            to = package / file.relative_to(built)
            to.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, to)
    shutil.copyfile(node, package / NODE)
    (package / NODE).chmod(0o755)
    shutil.copyfile(Path(__file__).with_name("launcher.py"), package / "__init__.py")
