import math
import random

import pytest
import torch
from group_support import failure, seeded

from tensorswap import TensorSwapError
from tensorswap.torch._diloco.sparse import BLOCK_VALUES as BLOCK
from tensorswap.torch._diloco.sparse import CHUNK_VALUES as CHUNK
from tensorswap.torch._diloco.sparse import SparseWire


def encoded(change, density):
    return SparseWire(density).encode({"weight": change})


def summed(payloads, length, density):
    return SparseWire(density).decode(payloads, {"weight": length})["weight"]


def decoded(payload, length, density):
    return summed([payload], length, density)


def plainly(change, density):
    """What should arrive, by a full sort of each chunk."""
    result = torch.zeros_like(change)
    for chunk, into in zip(change.split(CHUNK), result.split(CHUNK), strict=True):
        largest = chunk.abs().argsort(descending=True)[: math.ceil(len(chunk) * density)]
        scale = chunk.abs().max() / 7
        into[largest] = (chunk[largest] / scale).round() * scale
    return result


@pytest.mark.parametrize("density", [1e-9, 0.01, 0.05, 0.5, 0.999])
@pytest.mark.parametrize("length", [1, 7, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK + 64])
def test_the_largest_changes_of_each_chunk_arrive(length, density):
    change = seeded(length, length) * torch.logspace(-6, 2, length)
    payload = encoded(change, density)
    assert len(payload) == SparseWire(density).payload_bytes({"weight": length})
    assert torch.equal(decoded(payload, length, density), plainly(change, density))


def test_tensors_of_several_blocks_take_under_11_bits_for_each_value_sent():
    sizes = {"bias": 5, "empty": 0, "weight": BLOCK, "norm": CHUNK}
    row, wire = seeded(1, sum(sizes.values())), SparseWire(0.05)
    payload = wire.encode(dict(zip(sizes, row.clone().split([*sizes.values()]), strict=True)))
    assert 8 * len(payload) < 11 * 0.05 * len(row)
    sent = wire.decode([payload], sizes)
    assert {name: len(values) for name, values in sent.items()} == sizes
    assert torch.equal(torch.cat([*sent.values()]), plainly(row, 0.05))
    assert wire.decode([wire.encode({})], {}) == {}


@pytest.mark.parametrize("value", [0.0, 1e-42, 1.0, -3.4e38])
@pytest.mark.parametrize("length", [0, CHUNK + 9])
def test_empty_tied_tiny_and_huge_changes_give_a_finite_total(length, value):
    payload = encoded(torch.full((length,), value), 0.05)
    total = summed([payload] * 3, length, 0.05)
    assert total.isfinite().all()
    assert total.count_nonzero() == (206 if length and abs(value) >= 1 else 0)


def test_the_total_has_the_bits_of_scalar_arithmetic_in_rank_order():
    numpy = pytest.importorskip("numpy")
    changes = [seeded(site, CHUNK) * 10**site for site in range(3)]
    expected = numpy.zeros(CHUNK, numpy.float32)
    for change in changes:
        scale = change.abs().max() / 7
        levels = (plainly(change, 0.5) / scale).round().numpy()
        expected += levels * scale.numpy()
    total = summed([encoded(change, 0.5) for change in changes], CHUNK, 0.5)
    assert total.numpy().tobytes() == expected.tobytes()


def test_a_damaged_payload_is_refused_by_its_sender_or_stays_in_range():
    length, chance, reasons = CHUNK + 100, random.Random(0), set()
    payload = encoded(seeded(2, length), 0.05)
    assert "should be" in failure(decoded, payload[:-1], length, 0.05).message
    for at in range(len(payload)):
        damaged = payload.clone()
        damaged[at] = chance.randrange(256) if at > 3 else 255
        try:
            assert decoded(damaged, length, 0.05).isfinite().all()
        except TensorSwapError as error:
            assert error.code == "PROTOCOL_ERROR" and "contributor 0" in error.message
            reasons.add(error.message.split(": ")[1].split()[1])
    assert reasons == {"scale", "block", "indices", "value"}
