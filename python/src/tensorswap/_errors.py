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
    """`code` is stable across releases. `retryable` says whether the same call may succeed later."""

    def __init__(self, code: str, message: str, retryable: bool = False) -> None:
        message = _MARKS.sub(lambda mark: f"\\u{ord(mark[0]):04x}", _SECRETS.sub("<secret>", message))
        super().__init__(code, message, retryable)
        self.code = code
        self.message = message
        self.retryable = retryable

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"


class TensorSwapWarning(UserWarning):
    """Something that the peer carried on in spite of."""


def disk_error(doing: str, error: OSError) -> TensorSwapError:
    code = "DISK_FULL" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "IO_ERROR"
    return TensorSwapError(code, f"cannot {doing}: {error.strerror}")


def some_of(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
