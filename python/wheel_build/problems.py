"""What a build tells its user."""

import sys


class BuildError(SystemExit):
    """Ends the build with a message and no traceback, so that the message is what pip shows."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"\ntensorswap: {problem}.\n"
            "To install only the Python client, which uses a `tensorswap` on the PATH or at TENSORSWAP_BIN, "
            "give pip --config-settings=client-only=true."
        )


def warn(message: str) -> None:
    print(f"tensorswap: warning: {message}", file=sys.stderr, flush=True)
