from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._errors import TensorSwapError
from .._prefetch import Prefetch

if TYPE_CHECKING:
    import torch


SPELLED_OTHERWISE = {
    "torch_dtype": "dtype",
    "device_map": "device",
    "revision": "hf://org/name@revision",
    "token": "the variable HF_TOKEN",
}


def from_pretrained(
    model: str,
    model_class: type | str | None = None,
    *,
    lazy: bool = False,
    device: "torch.device | str | int" = "cpu",
    dtype: "torch.dtype | str" = "auto",
    model_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """A transformers model, with no copy on disk. A weight that the checkpoint lacks is an error.

    `model_class` is a model class or an auto class, or the name of one; by default it is the one that the config names.
    With `lazy`, this returns while weights are arriving, and each is waited for where it is first used.
    `model_kwargs` go to transformers, and `options` are those of `open`.
    """
    for name, instead in SPELLED_OTHERWISE.items():
        if name in options:
            raise TensorSwapError("BAD_ARGUMENT", f"from_pretrained has no option {name}; use {instead}")
    fetch = Prefetch(model, options)
    try:
        # These take seconds, during which the weights arrive.
        import transformers

        from ._build import build

        if isinstance(model_class, str) and not hasattr(transformers, model_class):
            raise TensorSwapError("BAD_ARGUMENT", f"transformers has no class {model_class}")
        given = getattr(transformers, model_class) if isinstance(model_class, str) else model_class
        return build(fetch, given, lazy, device, dtype, dict(model_kwargs or {}))
    except BaseException:
        fetch.cancel()
        raise
