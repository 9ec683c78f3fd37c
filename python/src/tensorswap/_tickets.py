import base64

from ._errors import TensorSwapError

MAX_TICKET_FILE_BYTES = 64 << 10


def ticket_argument(given: str) -> str | dict[str, str]:
    """What a call takes for a ticket. For `@path` that is the file's bytes, which the bridge decodes and cleans."""
    if not (isinstance(given, str) and given.startswith("@")):
        return given
    try:
        with open(given[1:], "rb") as file:
            return {"fileBytes": base64.b64encode(file.read(MAX_TICKET_FILE_BYTES)).decode()}
    except OSError as error:
        raise TensorSwapError("NOT_FOUND", f"cannot read a ticket: {error}") from None
