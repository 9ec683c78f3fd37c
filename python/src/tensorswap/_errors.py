class TensorSwapError(Exception):
    """`code` is stable across releases. `retryable` says whether the same call may succeed later."""

    def __init__(self, code: str, message: str, retryable: bool = False) -> None:
        super().__init__(code, message, retryable)
        self.code = code
        self.message = message
        self.retryable = retryable

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"


class TensorSwapWarning(UserWarning):
    """Something that the peer carried on in spite of."""
