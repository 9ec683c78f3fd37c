from collections.abc import Sequence

import torch

from .._errors import TensorSwapError

_TORCH_NAMES = {
    "BOOL": "bool",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}

# The dtypes that the installed torch has, by their safetensors names.
DTYPES: dict[str, torch.dtype] = {
    ours: getattr(torch, its) for ours, its in _TORCH_NAMES.items() if hasattr(torch, its)
}


def torch_layout(name: str, dtype: str, shape: Sequence[int]) -> tuple[torch.dtype, torch.Size]:
    """The dtype and shape that a tensor of a safetensors file has in torch."""
    if dtype not in DTYPES:
        raise TensorSwapError("UNSUPPORTED_FORMAT", f"{name} is {dtype}, which torch {torch.__version__} does not have")
    if dtype == "F4":
        # safetensors counts 4-bit values, and torch counts pairs of them.
        if not shape or shape[-1] % 2:
            raise TensorSwapError("UNSUPPORTED_FORMAT", f"{name} is F4 {list(shape)}; torch needs an even last size")
        shape = [*shape[:-1], shape[-1] // 2]
    return DTYPES[dtype], torch.Size(shape)


def tensor_over(data: memoryview, name: str, dtype: str, shape: Sequence[int]) -> torch.Tensor:
    """A tensor that uses `data` as its memory."""
    torch_dtype, size = torch_layout(name, dtype, shape)
    if len(data) == 0:
        return torch.empty(size, dtype=torch_dtype, device="cpu")
    return torch.frombuffer(data, dtype=torch_dtype).view(size).detach()
