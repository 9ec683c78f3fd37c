import base64
import os
import re
from contextlib import suppress
from typing import cast

from ._errors import TensorSwapError

MAX_TICKET_FILE_BYTES = 64 << 10
_NOT_A_PATH = re.compile(r"@|\w+://|/ipfs/|tswap\d\w{40}|(baf[a-z2-7]{56}|Qm\w{44})\s*$", re.IGNORECASE)
_REPO = re.compile(r"[\w.-]+/[\w.-]+(@\S+)?")

ModelName = str | os.PathLike[str]


def _refuse_ticket_file(given: ModelName) -> None:
    """Without its `@`, a ticket's file would be taken for the ticket itself, or for a model of one file."""
    text, start = os.fsdecode(given), b""
    if os.path.isfile(path := os.path.expanduser(text)):
        with suppress(OSError), open(path, "rb") as file:
            start = file.read(256)
    # Windows writes text with a byte order mark, and may write it in UTF-16.
    if re.match(rb"\W*tswap\d\w{40}", start.replace(b"\0", b""), re.IGNORECASE):
        raise TensorSwapError("BAD_TICKET", f'{text} is a file that holds a ticket; write "@{text}"')


def ticket_argument(given: str) -> str | dict[str, str]:
    """What a call takes for a ticket. For `@path` that is the file's bytes, which the bridge decodes and cleans.

    `@path@7` is version 7 of the channel whose ticket is in the file, unless a file has that whole name.
    """
    if not (isinstance(given, str) and given.startswith("@")):
        if isinstance(given, str | os.PathLike):
            _refuse_ticket_file(given)
        return given
    path, suffix = os.path.expanduser(given[1:]), ""
    if not os.path.exists(path) and (numbered := re.fullmatch(r"(.+)(@[0-9]+)", path)):
        path, suffix = numbered.groups()
    try:
        with open(path, "rb") as file:
            return {"fileBytes": base64.b64encode(file.read(MAX_TICKET_FILE_BYTES)).decode(), "suffix": suffix}
    except OSError as error:
        raise TensorSwapError("NOT_FOUND", f"cannot read a ticket: {error}") from None


def local_path(model: ModelName) -> str | None:
    """The absolute path of a model that is named by one. A text that has the form of a ticket or a root is no path."""
    if not isinstance(model, os.PathLike) and (not isinstance(model, str) or _NOT_A_PATH.match(model)):
        return None
    text = os.fsdecode(model)
    path = os.path.abspath(os.path.expanduser(text))
    if text and os.path.exists(path):
        _refuse_ticket_file(text)
        return path
    if isinstance(model, os.PathLike) or text.startswith(("/", ".", "~")):
        raise TensorSwapError("NOT_FOUND", f"there is no folder {path}")
    if _REPO.fullmatch(text):
        raise TensorSwapError("NOT_FOUND", f"there is no folder {text}; for the model on the Hub, write hf://{text}")
    return None


def model_argument(model: ModelName) -> str | dict[str, str]:
    """What a call takes for a model, which is a path or what `ticket_argument` takes."""
    path = local_path(model)
    return ticket_argument(cast(str, model)) if path is None else {"path": path}
