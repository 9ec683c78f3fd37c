"""Prints what transformers loads from each of some folders, and what torch makes of every float of 8 and 16 bits."""

import json
import sys

import torch
import transformers

FLOATS = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}


class Pair(transformers.PreTrainedModel):
    config_class = transformers.LlamaConfig

    def __init__(self, config: transformers.LlamaConfig) -> None:
        super().__init__(config)
        self.a = torch.nn.Parameter(torch.zeros(1))
        self.b = torch.nn.Parameter(torch.zeros(1))
        self.post_init()


def loaded(folder: str, variant: str | None = None) -> dict[str, float] | None:
    try:
        model = Pair.from_pretrained(folder, variant=variant)
    except OSError:
        return None
    return {name: tensor.item() for name, tensor in model.state_dict().items()}


def values(dtype: torch.dtype) -> list[str]:
    patterns = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.uint16)
    return [json.dumps(value) for value in patterns.view(dtype).float().tolist()]


transformers.logging.disable_progress_bar()
models = [loaded(**case) for case in json.load(sys.stdin)]
json.dump({"models": models, "floats": {name: values(dtype) for name, dtype in FLOATS.items()}}, sys.stdout)
