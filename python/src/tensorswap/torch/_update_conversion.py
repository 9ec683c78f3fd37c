"""Turns a checkpoint's tensors into those of a live transformers model, which has other names and fuses some.

transformers' own loader does that. It loads into a stand-in without memory, so that the live model is not touched.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from .._errors import TensorSwapError
from ._update_names import Tensors, unwrapped


class _Uncast:
    """Stands for a tensor in a file. The loader would cast a copy of it, and the copy into the model casts anyway."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, _: object) -> "_Uncast":
        return self

    def to(self, *_: object, **__: object) -> torch.Tensor:
        return self._tensor


class _StandIn(torch.nn.Module):
    def __init__(self, pretrained: Any, ours: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.config = pretrained.config
        self.tp_plan = self._tp_plan = None
        self.base_model_prefix = pretrained.base_model_prefix
        for name, tensor in ours.items():
            *path, last = name.split(".")
            module: Any = self
            for part in path:
                module = module._modules.setdefault(part, torch.nn.Module())
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            module._parameters[last] = torch.nn.Parameter(empty, requires_grad=False)


@contextmanager
def _without_progress_bar() -> Iterator[None]:
    was_shown = transformers.logging.is_progress_bar_enabled()
    if was_shown:
        transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_shown:
            transformers.logging.enable_progress_bar()


def convert(
    number: int, theirs: Tensors, pretrained: Any, ours: Mapping[str, Any]
) -> tuple[Tensors, set[str], set[str]]:
    """The tensors by the model's names, the names that it has no place for, and those of its own that may be absent."""
    # Extra state has no shape, and is never renamed.
    extra = {name for name in ours if name.endswith("_extra_state") or not isinstance(ours[name], torch.Tensor)}
    # Nor is what a quantized weight keeps under its own name, as in `weight.absmax`.
    extra |= {name for name in ours if any(name[:at] in ours for at, mark in enumerate(name) if mark == ".")}
    stand_in = _StandIn(pretrained, {name: tensor for name, tensor in ours.items() if name not in extra})
    conversions = get_model_conversion_mapping(pretrained)
    for conversion in conversions:
        if getattr(conversion, "scope_prefix", None):
            conversion.scope_prefix = unwrapped(f"{conversion.scope_prefix}.").removesuffix(".")
    checkpoint = {name: _Uncast(tensor) for name, tensor in theirs.items() if name not in extra}
    with _without_progress_bar():
        config = LoadStateDictConfig(dtype=pretrained.dtype, weight_mapping=conversions)
        report, _ = transformers.PreTrainedModel._load_pretrained_model(stand_in, checkpoint, None, config)
    for name, has, needs in sorted(report.mismatched_keys):
        raise TensorSwapError(
            "SHAPE_MISMATCH", f"{name} of version {number} is {list(has)}, and {list(needs)} in the model"
        )
    for name, problem in sorted(report.conversion_errors.items()):
        cause = " ".join(problem.splitlines()[-2:])
        raise TensorSwapError("SHAPE_MISMATCH", f"version {number} does not make up the model's {name}: {cause}")
    loaded = {name: tensor for name, tensor in stand_in.state_dict().items() if not tensor.is_meta}
    absent = set(report.missing_keys)
    # Each architecture lists the names that a checkpoint may lack, and the obsolete ones that it may still have.
    pretrained._adjust_missing_and_unexpected_keys(report)
    loaded |= {name: theirs[name] for name in extra & theirs.keys()}
    return loaded, set(report.unexpected_keys), absent - set(report.missing_keys)
