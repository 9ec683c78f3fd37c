import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._arguments import refuse_other_spellings
from .._connect import home_path
from .._errors import TensorSwapError
from .._prefetch import Prefetch
from .._progress import progress
from .._tickets import ModelName, local_path

if TYPE_CHECKING:
    import torch


SPELLED_OTHERWISE = {
    "torch_dtype": "dtype",
    "device_map": "device",
    "trust_remote_code": "model_class, since code in the repository is never run",
    **dict.fromkeys(("num_labels", "ignore_mismatched_sizes", "output_loading_info"), "model_kwargs"),
    **dict.fromkeys(("attn_implementation", "quantization_config", "config"), "model_kwargs"),
}
# transformers is given a folder of the chosen files, in which the weights' files are empty.
NOT_FOR_TRANSFORMERS = {
    "subfolder": "give it to from_pretrained itself",
    "variant": "give it to from_pretrained itself",
    "gguf_file": "weights must be safetensors",
    "disable_mmap": "the weights are never mapped from a file",
    "offload_folder": "offloading to disk reads the weights from files, so get them with tensorswap.snapshot",
    "trust_remote_code": "code in the repository is never run, so import the class and pass it as model_class",
}


def from_pretrained(
    model: ModelName,
    model_class: type | str | None = None,
    *,
    lazy: bool = False,
    allow_missing: bool = False,
    device: "torch.device | str | int" = "cpu",
    dtype: "torch.dtype | str" = "auto",
    model_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Returns a transformers model whose weights come straight from peers, with no copy of them on disk.

    `model_class` is a model class or an auto class, or the name of one. By default it is the one that the config names.
    With `lazy`, the call returns while weights are arriving, and each is waited for where it is first used. A weight
    that the checkpoint lacks is an error, unless `allow_missing` has transformers initialise it, as for a new head.
    `device="auto"` places the model as transformers' `device_map="auto"` does. `model_kwargs` go to transformers.
    `model` and `options` are as for `open`.

    An `hf://` or `s3://` model that no peer has is downloaded to disk first. With `early=True` and `lazy`, the call
    returns while that download runs.

    Example:
        model = ts.from_pretrained(ticket, lazy=True)
        print(model(torch.tensor([[1, 2, 3]])).logits.shape)
    """
    refuse_other_spellings("from_pretrained", options, **SPELLED_OTHERWISE)
    # "auto" is transformers' default too, and would win over a `torch_dtype` among the keywords.
    model_kwargs = {**({} if dtype == "auto" else {"dtype": dtype}), **(model_kwargs or {})}
    for name, instead in NOT_FOR_TRANSFORMERS.items():
        if model_kwargs.get(name):
            raise TensorSwapError("BAD_ARGUMENT", f"model_kwargs cannot have {name}; {instead}")
    home = home_path(options.get("home"))
    folder = os.path.expanduser(os.fsdecode(model)) if os.path.isdir(local_path(model) or "") else None
    with progress("Loading weights") as bar:
        fetch = Prefetch(model, options, bar)
        try:
            # These take seconds, during which the weights arrive.
            import transformers

            from ._build import Request, build_model

            if isinstance(model_class, str) and not hasattr(transformers, model_class):
                raise TensorSwapError("BAD_ARGUMENT", f"transformers has no class {model_class}")
            given = getattr(transformers, model_class) if isinstance(model_class, str) else model_class
            return build_model(fetch, Request(given, lazy, allow_missing, device, model_kwargs, home, folder))
        except BaseException:
            fetch.cancel()
            raise
