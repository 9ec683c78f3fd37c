"""DiLoCo's sparse wire: the largest changes of each chunk, packed as docs/internals/sparse-wire.md describes.

A payload's size depends only on the number of values and on the density, so all sites gather tensors of one shape.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._errors import TensorSwapError

CHUNK_VALUES = 4096
# Each block is packed on its own, which keeps the working memory small.
BLOCK_VALUES = 256 * CHUNK_VALUES
LEVEL_BITS = 4
MAX_LEVEL = 7
# Within these, no product or sum overflows or is subnormal, which some processes flush to zero and others do not.
MIN_SCALE = 2.0**-64
MAX_SCALE = 2.0**110

_BIT_OF_BYTE = torch.arange(8, dtype=torch.uint8, device="cpu")


class _Block(NamedTuple):
    start: int
    length: int
    entries: int
    low_bits: int
    """How many bits of each index are written as they are. The rest of it is coded in unary."""

    def of(self, values: Tensor) -> Tensor:
        return values.narrow(0, self.start, self.length)

    @property
    def section_bytes(self) -> list[int]:
        """The sizes of the scales, of the bit planes that hold the levels and the low bits, and of the unary part."""
        return [
            4 * math.ceil(self.length / CHUNK_VALUES),
            (LEVEL_BITS + self.low_bits) * math.ceil(self.entries / 8),
            math.ceil((self.entries + (self.length >> self.low_bits)) / 8),
        ]


class SparseWire:
    """It keeps no state: what a site has not sent stays in its own weights, and so is part of its next change."""

    def __init__(self, density: float) -> None:
        self._density = density

    def payload_bytes(self, sizes: Mapping[str, int]) -> int:
        return sum(sum(block.section_bytes) for block in _blocks(sum(sizes.values()), self._density))

    def encode(self, changes: Mapping[str, Tensor]) -> Tensor:
        """The payload for flat, finite float32 tensors on the CPU, which are taken as one long row."""
        values = torch.cat([torch.empty(0, dtype=torch.float32, device="cpu"), *changes.values()])
        parts = [_encode_block(block.of(values), block, self._density) for block in _blocks(len(values), self._density)]
        return torch.cat([values.new_empty(0, dtype=torch.uint8), *parts])

    def decode(self, payloads: Sequence[Tensor], sizes: Mapping[str, int]) -> dict[str, Tensor]:
        """The sum of the payloads, added in their order. A value that a site did not send counts as zero."""
        total = torch.zeros(sum(sizes.values()), dtype=torch.float32, device="cpu")
        blocks = list(_blocks(len(total), self._density))
        block_bytes = [sum(block.section_bytes) for block in blocks]
        for sender, payload in enumerate(payloads):
            if payload.dtype != torch.uint8 or payload.shape != (sum(block_bytes),):
                raise _malformed(sender, f"it should be {sum(block_bytes):,} bytes")
            for block, data in zip(blocks, payload.split_with_sizes(block_bytes), strict=True):
                block.of(total).index_add_(0, *_decode_block(data, block, sender))
        return dict(zip(sizes, total.split_with_sizes(list(sizes.values())), strict=True))


def _kept(length: int, density: float) -> int:
    return math.ceil(length * density)


def _blocks(length: int, density: float) -> Iterator[_Block]:
    for start in range(0, length, BLOCK_VALUES):
        size = min(BLOCK_VALUES, length - start)
        entries = size // CHUNK_VALUES * _kept(CHUNK_VALUES, density) + _kept(size % CHUNK_VALUES, density)
        yield _Block(start, size, entries, (size // entries).bit_length() - 1)


def _largest(rows: Tensor, count: int) -> Tensor:
    """The columns of each row's `count` largest values, in no order."""
    folds = 1 << ((rows.shape[1] // count).bit_length() // 2)
    if folds < 4 or rows.shape[1] % folds:
        return rows.topk(count, sorted=False).indices
    # topk is slow and amax is not. The largest values all lie in the `count` groups that have the largest maxima.
    groups: Tensor = rows.unflatten(1, (folds, -1))
    best = groups.amax(1).topk(count, sorted=False).indices
    columns = (best[:, None] + groups.shape[2] * torch.arange(folds, device="cpu")[:, None]).flatten(1)
    return columns.gather(1, rows.gather(1, columns).topk(count, sorted=False).indices)


def _encode_block(values: Tensor, block: _Block, density: float) -> Tensor:
    sizes, is_sent = values.abs(), torch.zeros_like(values, dtype=torch.bool)
    whole = block.length - block.length % CHUNK_VALUES
    peaks = []
    for start, stop in ((0, whole), (whole, block.length)):
        if stop > start:
            rows = sizes[start:stop].view(-1, min(CHUNK_VALUES, stop - start))
            is_sent[start:stop].view_as(rows).scatter_(1, _largest(rows, _kept(rows.shape[1], density)), True)
            peaks.append(rows.amax(1))
    indices = is_sent.nonzero().flatten()
    scales = (torch.cat(peaks) / MAX_LEVEL).clamp_(MIN_SCALE, MAX_SCALE)
    levels = (values[indices] / scales[indices // CHUNK_VALUES]).round_().clamp_(-MAX_LEVEL, MAX_LEVEL).long()

    codes = ((indices & ((1 << block.low_bits) - 1)) << LEVEL_BITS | (levels + MAX_LEVEL)).int()
    planes = [_pack((codes >> bit & 1).byte()) for bit in range(LEVEL_BITS + block.low_bits)]
    unary = values.new_zeros(8 * block.section_bytes[2], dtype=torch.uint8)
    unary[(indices >> block.low_bits) + torch.arange(block.entries, device="cpu")] = 1
    return torch.cat([scales.view(torch.uint8), *planes, _pack(unary)])


def _pack(bits: Tensor) -> Tensor:
    """With n bytes, bit i goes to byte i % n, as its bit i // n, so that every step works on long rows."""
    return (pad(bits, (0, -len(bits) % 8)).view(8, -1) << _BIT_OF_BYTE[:, None]).sum(0, dtype=torch.uint8)


def _unpack(packed: Tensor) -> Tensor:
    return (packed >> _BIT_OF_BYTE[:, None] & 1).flatten()


def _decode_block(data: Tensor, block: _Block, sender: int) -> tuple[Tensor, Tensor]:
    scale_bytes, planes, unary = data.split_with_sizes(block.section_bytes)
    # The copy is aligned, which a block that follows another may not be.
    scales = scale_bytes.clone().view(torch.float32)
    if not ((scales >= MIN_SCALE) & (scales <= MAX_SCALE)).all():
        raise _malformed(sender, "a scale is out of range")
    ones = _unpack(unary).nonzero().flatten()
    if len(ones) != block.entries:
        raise _malformed(sender, f"a block has {len(ones):,} indices, and should have {block.entries:,}")
    codes = data.new_zeros(block.entries, dtype=torch.int32)
    for bit, plane in enumerate(planes.view(LEVEL_BITS + block.low_bits, -1)):
        codes |= _unpack(plane)[: block.entries].int() << bit
    indices = (ones - torch.arange(block.entries, device="cpu")) << block.low_bits | codes >> LEVEL_BITS
    if indices[-1] >= block.length or (indices[1:] <= indices[:-1]).any():
        raise _malformed(sender, "its indices are out of order or out of range")
    levels = (codes & ((1 << LEVEL_BITS) - 1)) - MAX_LEVEL
    if levels.max() > MAX_LEVEL:
        raise _malformed(sender, "a value is out of range")
    # The product is rounded before it is added, so a processor that can fuse the two gives the same bits.
    return indices, levels.float() * scales[indices // CHUNK_VALUES]


def _malformed(sender: int, reason: str) -> TensorSwapError:
    advice = "check that all sites run the same version of TensorSwap"
    return TensorSwapError("PROTOCOL_ERROR", f"contributor {sender}'s sparse change is malformed: {reason}; {advice}")
