"""Where the command's sources are."""

import shutil
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
SDIST_FOLDER = "command"
# Only sources, so that neither an old dist/ nor a key or a model in the clone gets into a build.
FILES = (".npmrc", "LICENSE", "binding.gyp", "package-lock.json", "package.json", "tsconfig.json")
FOLDERS = ("bin", "native", "scripts", "src")


def find_checkout() -> Path | None:
    """The clone around this project, or the copy of its sources in an sdist."""
    for folder in (PROJECT / SDIST_FOLDER, PROJECT.parent):
        if (folder / "bin/tensorswap.js").is_file() and (folder / "binding.gyp").is_file():
            return folder
    return None


def copy_command_sources(checkout: Path, to: Path) -> None:
    for name in FOLDERS:
        # The build generates each wire.ts.
        shutil.copytree(checkout / name, to / name, ignore=shutil.ignore_patterns("wire.ts", "__pycache__"))
    for name in FILES:
        shutil.copy(checkout / name, to)
