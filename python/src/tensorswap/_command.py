"""Finds the `tensorswap` command."""

import os
import re
import shutil

from ._errors import TensorSwapError

INSTALL_ADVICE = (
    "run `pip install ./python` or `npm ci && npm link` in a clone of TensorSwap, "
    "or set TENSORSWAP_BIN to the command's path"
)
_QUOTES = "\"'`\u201c\u201d\u201e\u2018\u2019\u00ab\u00bb"


def variable(name: str) -> str:
    """Empty if it is not set. As in the command, the quotes and the CR that an env file leaves are taken off."""
    value = os.environ.get(name, "").lstrip("\ufeff").strip()
    return re.sub(f"^[{_QUOTES}](.*)[{_QUOTES}]$", r"\1", value, flags=re.DOTALL).strip()


def find_command() -> tuple[list[str], dict[str, str]]:
    """The first words of its command line, and its environment.

    The wheel's own command comes before one on the PATH, which may be from another release.
    """
    name = variable("TENSORSWAP_BIN")
    if not name:
        try:
            from _tensorswap_command import command  # type: ignore[import-not-found]
        except ModuleNotFoundError:
            name = "tensorswap"
        else:
            return command()  # type: ignore[no-any-return]
    path = shutil.which(name)
    if path is None:
        raise TensorSwapError("NOT_FOUND", f"there is no command {name}; {INSTALL_ADVICE}")
    return [path], dict(os.environ)
