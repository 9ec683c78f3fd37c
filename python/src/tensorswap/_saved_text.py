"""What people save or type. It is the twin of src/store/saved-text.ts."""

import codecs
import os
import re

from ._errors import TensorSwapError

_QUOTES = "\"'`\u201c\u201d\u201e\u2018\u2019\u00ab\u00bb"


def ticket_text(given: str) -> str:
    """`@path` stands for what that file holds. The command cleans the ticket itself."""
    if not (isinstance(given, str) and given.startswith("@")):
        return given
    try:
        with open(given[1:], "rb") as file:
            saved = file.read(1 << 16)
    except OSError as error:
        raise TensorSwapError("NOT_FOUND", f"cannot read a ticket: {error}") from None
    is_wide = saved.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return saved.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


def variable(name: str) -> str:
    """Empty if it is not set. An env file leaves its quotes and its CR on a value."""
    value = os.environ.get(name, "").lstrip("\ufeff").strip()
    return re.sub(f"^[{_QUOTES}](.*)[{_QUOTES}]$", r"\1", value, flags=re.DOTALL).strip()
