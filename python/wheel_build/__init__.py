"""The build back end. It is setuptools, but a wheel for Linux also gets the command, the addon and a Node."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from setuptools import build_meta
from setuptools.build_meta import (
    build_editable,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
)

from .problems import BuildError, warn
from .sources import PROJECT, SDIST_FOLDER, copy_command_sources, find_checkout

# There is no prepare_metadata_for_build_wheel, since a wheel's list of licences is known only once it is built.
__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
]

# auditwheel promises no Python interface, so it is held to one series.
COMMAND_REQUIRES = ["auditwheel~=6.8.2", "packaging>=21", "patchelf>=0.17", "wheel>=0.45"]

Settings = dict[str, str] | None


def _why_client_only(settings: Settings) -> str | None:
    asked = (settings or {}).get("client-only", "false")
    if asked not in ("true", "false"):
        raise BuildError(f"client-only must be true or false, not {asked!r}")
    if asked == "true":
        return "client-only is set"
    if sys.platform != "linux":
        return "only a wheel for Linux carries the command"
    return None if find_checkout() else "this folder is not in a clone of TensorSwap"


@contextlib.contextmanager
def _in_copy_of_project() -> Iterator[Path]:
    """setuptools builds in the working directory, where it leaves files that a later build would pack."""
    with tempfile.TemporaryDirectory(prefix="tensorswap-wheel-") as work:
        copy = Path(work, "python")
        shutil.copytree(PROJECT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(PROJECT / name, copy)
        if checkout := find_checkout():
            shutil.copy(checkout / "LICENSE", copy)
        before = os.getcwd()
        os.chdir(copy)
        try:
            yield copy
        finally:
            os.chdir(before)


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [] if _why_client_only(config_settings) else COMMAND_REQUIRES


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    out, checkout = Path(wheel_directory).resolve(), find_checkout()
    reason = _why_client_only(config_settings)
    with _in_copy_of_project() as copy:
        if reason or checkout is None:
            warn(f"this wheel has only the Python client, which needs `tensorswap` on the PATH: {reason}")
            return str(build_meta.build_wheel(str(out)))

        # These need COMMAND_REQUIRES.
        from .assemble import add_command
        from .toolchain import find_toolchain

        toolchain = find_toolchain((config_settings or {}).get("node"), checkout)
        client = copy.parent / build_meta.build_wheel(str(copy.parent))
        return add_command(client, checkout, toolchain, copy.parent, out)


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    """It holds the command's sources too, because `python -m build` and `uv build` make the wheel from it."""
    out = Path(sdist_directory).resolve()
    with _in_copy_of_project() as copy:
        shutil.copytree(Path(__file__).parent, copy / __name__, ignore=shutil.ignore_patterns("__pycache__"))
        if checkout := find_checkout():
            copy_command_sources(checkout, copy / SDIST_FOLDER)
        (copy / "MANIFEST.in").write_text(f"graft {__name__}\ngraft {SDIST_FOLDER}\n")
        return str(build_meta.build_sdist(str(out)))
