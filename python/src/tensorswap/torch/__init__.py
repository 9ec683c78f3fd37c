"""TensorSwap for PyTorch.

Each name loads its module when it is first used, so that a fetch can start before torch has been imported.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .._errors import TensorSwapError as TensorSwapError

_MODULES: dict[str, str] = {}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)

    def __dir__():
        return [*globals(), *_MODULES]
