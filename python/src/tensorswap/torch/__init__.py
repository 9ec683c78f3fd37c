"""TensorSwap for PyTorch.

Each name loads its module when it is first used, so that a fetch can start before torch has been imported.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .._errors import TensorSwapError as TensorSwapError

if TYPE_CHECKING:
    from .._model import TensorInfo as TensorInfo
    from ._diloco.api import DiLoCo as DiLoCo
    from ._follower import Follower as Follower
    from ._follower import Update as Update
    from ._follower import follow as follow
    from ._follower_watch import FollowerStatus as FollowerStatus
    from ._group import Group as Group
    from ._group import Work as Work
    from ._group_hook import allreduce_hook as allreduce_hook
    from ._group_hook import make_allreduce_hook as make_allreduce_hook
    from ._group_join import join as join
    from ._group_metrics import RoundMetrics as RoundMetrics
    from ._group_metrics import Slowest as Slowest
    from ._group_rounds import Result as Result
    from ._pretrained import from_pretrained as from_pretrained
    from ._publisher import Published as Published
    from ._publisher import Publisher as Publisher
    from ._weights import Weights as Weights
    from ._weights import iter_weights as iter_weights
    from ._weights import open as open

_MODULES: dict[str, str] = {
    "Group": "._group",
    "Result": "._group_rounds",
    "RoundMetrics": "._group_metrics",
    "Slowest": "._group_metrics",
    "Work": "._group",
    "allreduce_hook": "._group_hook",
    "join": "._group_join",
    "make_allreduce_hook": "._group_hook",
    "DiLoCo": "._diloco.api",
    "Follower": "._follower",
    "FollowerStatus": "._follower_watch",
    "Published": "._publisher",
    "Publisher": "._publisher",
    "Update": "._follower",
    "follow": "._follower",
    "TensorInfo": ".._model",
    "Weights": "._weights",
    "from_pretrained": "._pretrained",
    "iter_weights": "._weights",
    "open": "._weights",
}

if not TYPE_CHECKING:
    __all__ = ["TensorSwapError", *_MODULES]

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)

    def __dir__():
        return __all__
