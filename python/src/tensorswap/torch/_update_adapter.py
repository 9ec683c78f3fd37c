"""What it takes for a version to act in a PEFT model as it did in the trainer's."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .._errors import TensorSwapError

# In the header of a version whose adapter has been merged into its weights.
MERGED_MARK = "merged_adapter"

# Settings that do not change what an adapter's tensors compute, or whose effect shows in their names and shapes.
_HARMLESS_SETTING = re.compile(
    r"base_model_name_or_path|revision|task_type|inference_mode|auto_mapping|peft_version|fan_in_fan_out|bias|r"
    r"|rank_pattern|(target|exclude)_(modules|parameters)|layers_(pattern|to_transform)|modules_to_save"
    r"|.*dropout|.*_init(_.*)?|init_.*|tokenizer_.*|(eva|corda|loftq|lora_ga|runtime)_config"
    r"|total_step|tinit|tfinal|deltaT|beta[12]|orth_reg_weight"
)
# These ways to start a LoRA take the adapter's first value out of the base model's weights.
_CHANGES_BASE = re.compile(r"pissa|olora|corda|loftq|lora_ga")


def changes_base(settings: Mapping[str, Any]) -> str | None:
    found = _CHANGES_BASE.match(str(settings.get("init_lora_weights")))
    return found[0] if found else None


def _comparable(settings: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if not _HARMLESS_SETTING.fullmatch(key)}
    as_saved: dict[str, Any] = json.loads(json.dumps(kept, default=sorted))
    return {key: value or None for key, value in as_saved.items()} | {"init_lora_weights": changes_base(settings)}


def check_settings(number: int, path: Path, ours: Any) -> None:
    """With another scale, seed or list of tokens, the same tensors make another adapter."""
    if not path.is_file():
        return
    theirs, ours = _comparable(json.loads(path.read_bytes())), _comparable(ours.to_dict())
    for key in sorted(theirs.keys() & ours.keys(), key=lambda key: (key != "peft_type", key)):
        a, b = theirs[key], ours[key]
        # PEFT saves sets, in no order.
        if a != b and not (key.endswith("modules") and sorted(a or ()) == sorted(b or ())):
            raise TensorSwapError(
                "NO_MATCH", f"the adapter of version {number} has {key}={a!r}, and the model's has {b!r}"
            )


def check_not_merged(owner: torch.nn.Module) -> None:
    """A merged adapter is part of the base weights, so writing either would leave the two at odds."""
    if any(getattr(module, "merged", False) is True for module in owner.modules()):
        raise TensorSwapError("BAD_ARGUMENT", "the model's adapter is merged into its weights; unmerge it first")


def check_no_merged_adapter(number: int, folder: Path) -> None:
    """For a model with an adapter, which would act on top of the one that such a version already has in its weights."""
    path = folder / "model.safetensors"
    if not path.is_file():
        return
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    if MERGED_MARK in (header.get("__metadata__") or {}):
        message = f"version {number} has an adapter merged into its weights, and the model's own would count as well"
        advice = "apply it to a model without an adapter, or publish the adapter alone"
        raise TensorSwapError("NO_MATCH", f"{message}; {advice}")


def active_adapters(owner: Any) -> list[str]:
    """PEFT has a property of this name, and transformers a method."""
    return list(owner.active_adapters() if callable(owner.active_adapters) else owner.active_adapters)


def saved_names(owner: Any, adapter: str) -> dict[str, torch.Tensor]:
    """The adapter's live tensors, by the names that PEFT saves them under."""
    from peft import get_peft_model_state_dict

    state = owner.state_dict(keep_vars=True)
    saved: dict[str, torch.Tensor] = get_peft_model_state_dict(owner, state, adapter, save_embedding_layers=False)
    # A prompt is saved as its encoder's output, which is a tensor of the model only if the encoder is a plain table.
    if "prompt_embeddings" in saved and len(encoder := list(owner.prompt_encoder[adapter].parameters())) == 1:
        saved["prompt_embeddings"] = encoder[0]
    return saved
