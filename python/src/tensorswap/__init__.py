"""A thin client of the `tensorswap` command. The calls for PyTorch are in `tensorswap.torch`."""

from ._errors import TensorSwapError, TensorSwapWarning
from ._snapshot import snapshot

__all__ = ["TensorSwapError", "TensorSwapWarning", "snapshot"]
