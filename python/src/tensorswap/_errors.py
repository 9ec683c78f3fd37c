import errno
import re
from collections.abc import Sequence

# The twin of src/printable.ts, for the messages that are made on this side.
_MARKS = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
_SECRETS = re.compile(
    r"""ts(?:wap|key)\d\w{12,}(?:[^\s'"]*\w)?(?:\s+[a-z2-7]{16,})*|biq[a-p]\w{52,}|hf_[a-z0-9]{30,}""",
    re.ASCII | re.IGNORECASE,
)


class TensorSwapError(Exception):
    """The error that every call raises.

    Example:
        try:
            weights = ts.open(ticket)
        except ts.TensorSwapError as error:
            print(error.code, error.retryable)
    """

    def __init__(self, code: str, message: str, retryable: bool = False) -> None:
        message = _MARKS.sub(lambda mark: f"\\u{ord(mark[0]):04x}", _SECRETS.sub("<secret>", message))
        super().__init__(code, message, retryable)
        self.code: str = code
        """What went wrong. It is stable across releases, unlike the message."""
        self.message: str = message
        """The same in words, with any ticket or token hidden."""
        self.retryable: bool = retryable
        """Whether the same call may succeed later with nothing changed on this side."""

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"


class TensorSwapWarning(UserWarning):
    """The category of warnings about trouble that the peer carries on through, such as a changed file."""


def disk_error(doing: str, error: OSError) -> TensorSwapError:
    code = "DISK_FULL" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "IO_ERROR"
    return TensorSwapError(code, f"cannot {doing}: {error.strerror}")


def some_of(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
