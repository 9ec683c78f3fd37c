"""TensorSwap for vLLM. vLLM finds the plugin by its entry point, so loading needs no import.

Every vLLM process imports this package, so each name loads its module only when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._follow import Updates as Updates
    from ._follow import follow as follow
    from ._trainer import TrainerInitInfo as TrainerInitInfo

_MODULES = {"TrainerInitInfo": "._trainer", "Updates": "._follow", "follow": "._follow"}

if not TYPE_CHECKING:
    __all__ = [*_MODULES]

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)

    def __dir__():
        return __all__
