"""int8's error feedback where the caller holds it, as DiLoCo does."""

import pytest
import torch
from group_support import Processes, failure, seeded, together

from tensorswap.torch._group_rounds import RoundOptions

pytestmark = pytest.mark.filterwarnings("ignore:running more slowly")

SIZES = {"weight": 70_001, "bias": 3, "empty": 0}


@pytest.fixture(scope="module")
def pair():
    """The second has no addon."""
    with Processes() as processes, pytest.MonkeyPatch.context() as patch:
        ticket = processes.group("--min-workers", 1)
        first = processes.join(ticket)
        patch.setenv("TENSORSWAP_NATIVE", "0")
        yield first, processes.join(ticket)


def fresh():
    return [torch.zeros(sum(SIZES.values())) for _ in range(2)]


def average(pair, seed, residuals, spoil=None):
    def work(group, rank, residual):
        tensors = {name: seeded(2 * seed + rank, size) for name, size in SIZES.items()}
        if spoil:
            tensors[spoil][0] = torch.inf
        group._rounds.start(tensors, RoundOptions("mean", 1, "int8", None, residual=residual)).result()
        return torch.cat(list(tensors.values()))

    return together(work, pair, range(2), residuals)[0]


def test_gives_the_bits_of_a_residual_that_the_peer_keeps(pair):
    held = fresh()
    for seed in range(3):
        assert average(pair, seed, held).equal(average(pair, seed, [None, None]))


def test_a_restored_residual_gives_the_same_bits_and_a_cleared_one_does_not(pair):
    held = fresh()
    average(pair, 1, held)
    saved = [residual.clone() for residual in held]
    expected = average(pair, 2, held)
    assert not average(pair, 2, fresh()).equal(expected)
    assert average(pair, 2, saved).equal(expected)
    assert all(map(torch.equal, saved, held))


def test_forgets_only_the_tensor_that_overflowed(pair):
    held = fresh()
    average(pair, 1, held, spoil="weight")
    assert all(residual.isfinite().all() and 0 < residual.count_nonzero() <= SIZES["bias"] for residual in held)


def test_a_residual_of_the_wrong_size_fails_the_round_and_changes_none(pair):
    held = [torch.ones(sum(SIZES.values())), torch.ones(5)]
    assert "must be 70004 float32 values" in str(failure(average, pair, 1, held))
    assert all(residual.eq(1).all() for residual in held)
