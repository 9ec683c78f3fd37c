"""A thin client of the `tensorswap` command. The calls for PyTorch are in `tensorswap.torch`."""

from ._errors import TensorSwapError, TensorSwapWarning

__all__ = ["TensorSwapError", "TensorSwapWarning"]
