from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._prefetch import Prefetch

if TYPE_CHECKING:
    import torch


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
    fetch = Prefetch(model, options)
    try:
        # These take seconds, during which the weights arrive.
        import transformers

        from ._build import build

        given = getattr(transformers, model_class) if isinstance(model_class, str) else model_class
        return build(fetch, given, lazy, device, dtype, dict(model_kwargs or {}))
    except BaseException:
        fetch.cancel()
        raise
