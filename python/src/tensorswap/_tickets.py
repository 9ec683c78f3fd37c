import base64
import os
import re

from ._errors import TensorSwapError

MAX_TICKET_FILE_BYTES = 64 << 10


def ticket_argument(given: str) -> str | dict[str, str]:
    """What a call takes for a ticket. For `@path` that is the file's bytes, which the bridge decodes and cleans.

    `@path@7` is version 7 of the channel whose ticket is in the file, unless a file has that whole name.
    """
    if not (isinstance(given, str) and given.startswith("@")):
        return given
    path, suffix = given[1:], ""
    if not os.path.exists(path) and (numbered := re.fullmatch(r"(.+)(@[0-9]+)", path)):
        path, suffix = numbered.groups()
    try:
        with open(path, "rb") as file:
            return {"fileBytes": base64.b64encode(file.read(MAX_TICKET_FILE_BYTES)).decode(), "suffix": suffix}
    except OSError as error:
        raise TensorSwapError("NOT_FOUND", f"cannot read a ticket: {error}") from None
