"""The text, the model and the optimizer that examples/diloco.py trains. Nothing here uses TensorSwap."""

import json
import zlib
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 64
HEADS = 4
WARMUP_STEPS = 50
# One piece of the text in this many is kept for validation.
HELD_OUT_ONE_IN = 20
VALIDATION_ROWS = 1024


def read_text(path: Path) -> bytes:
    """A file's text as UTF-8, with Unix line ends and no byte order mark."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not Unicode text, at byte {error.start:,}; save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes, so it is not plain text")
    return text.replace("\r\n", "\n").replace("\r", "\n").encode()


class Text:
    """Each byte is a token, so sites need no common vocabulary and may each have a text of their own."""

    def __init__(self, paths: list[Path]) -> None:
        data = bytearray().join(read_text(path) for path in paths)
        rows = min(16, len(data) // (HELD_OUT_ONE_IN * (CONTEXT + 1)))
        if rows == 0:
            raise ValueError(f"the text has {len(data):,} bytes, and needs {HELD_OUT_ONE_IN * (CONTEXT + 1):,} or more")
        tokens = torch.frombuffer(data, dtype=torch.uint8)
        stretch = HELD_OUT_ONE_IN * rows * (CONTEXT + 1)
        whole = len(tokens) - len(tokens) % stretch
        pieces = tokens[:whole].view(-1, HELD_OUT_ONE_IN, rows * (CONTEXT + 1))
        self.training = torch.cat([pieces[:, 1:].flatten(), tokens[whole:]]).unfold(0, CONTEXT + 1, 1)
        held_out = pieces[:, 0].reshape(-1, CONTEXT + 1)
        self.validation = held_out[:: max(1, len(held_out) // VALIDATION_ROWS)][:VALIDATION_ROWS].long()

    def batch(self, rows: int, step: int, site: int, rank: int) -> Tensor:
        """It depends on nothing but its arguments, so there is no position to save or to hand to a joiner."""
        generator = torch.Generator().manual_seed(zlib.crc32(f"{step} {site} {rank}".encode()))
        return self.training[torch.randint(len(self.training), (rows,), generator=generator)].long()


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.mix = nn.Linear(width, width, bias=False)
        up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.feed = nn.Sequential(nn.LayerNorm(width), up, nn.ReLU(), down)

    def forward(self, hidden: Tensor, bias: Tensor) -> Tensor:
        query, key, value = self.attend(hidden).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, attn_mask=bias)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed(hidden)


class LanguageModel(nn.Module):
    """A causal transformer. Attention fades with distance, as in ALiBi, so it needs no embedding of positions."""

    def __init__(self, width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256, bias=False))
        distance = torch.arange(CONTEXT)[:, None] - torch.arange(CONTEXT)
        bias = -distance * 0.4 ** torch.arange(HEADS)[None, :, None, None]
        self.register_buffer("bias", bias.masked_fill(distance < 0, -torch.inf), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        """The mean loss of predicting each byte of the rows from those before it, in nats."""
        hidden = self.embed(rows[:, :-1])
        for block in self.blocks:
            hidden = block(hidden, self.bias)
        return functional.cross_entropy(self.head(hidden).flatten(0, 1), rows[:, 1:].flatten())


def optimizer_for(
    model: nn.Module, lr: float, steps: int
) -> tuple[torch.optim.AdamW, torch.optim.lr_scheduler.LambdaLR]:
    """The learning rate warms up, holds, and falls to zero over the second half of the run."""
    optimizer = torch.optim.AdamW(model.parameters(), lr, betas=(0.9, 0.99), weight_decay=0.1, fused=True)

    def factor(step: int) -> float:
        return min((step + 1) / WARMUP_STEPS, 1, 2 * (steps - step) / steps)

    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


@torch.no_grad()
def validation_loss(model: nn.Module, rows: Tensor) -> float:
    return sum(model(some).item() * len(some) for some in rows.split(64)) / len(rows)
