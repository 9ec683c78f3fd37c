"""`python -m tensorswap` runs the command that this package would use."""

import os
import sys

from ._command import INSTALL_ADVICE, find_command
from ._errors import TensorSwapError

if __name__ == "__main__":
    try:
        _words, _env = find_command()
        os.execve(_words[0], _words + sys.argv[1:], _env)
    except TensorSwapError as _error:
        sys.exit(f"tensorswap: {_error}")
    except OSError as _error:
        sys.exit(f"tensorswap: cannot run {_words[0]}: {_error.strerror}; {INSTALL_ADVICE}")
