"""int8's error feedback: where the caller holds it, as DiLoCo does, and after an overflow."""

import pytest
import torch
import torch.distributed as dist
from group_support import Processes, failure, seeded, together
from site_support import Sites, join, results_of

from tensorswap.torch._group_rounds import RoundOptions

pytestmark = pytest.mark.filterwarnings("ignore:running more slowly")

SIZES = {"weight": 70_001, "bias": 3, "empty": 0}


@pytest.fixture(scope="module")
def pair():
    """The second has no addon."""
    with Processes() as processes:
        ticket = processes.group("--min-workers", 1)
        first = processes.join(ticket)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TENSORSWAP_NATIVE", "0")
            second = processes.join(ticket)
        yield first, second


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


def gradient_after_an_overflow(group, overflows):
    model = torch.nn.ParameterList([torch.zeros(512), torch.zeros(2)])
    model[0].grad, model[1].grad = 1e30 * seeded(1, 512), torch.tensor([torch.inf if overflows else 0.0, 0])
    group.all_reduce_grads(model, wire="int8")
    model[1].grad.zero_()
    assert failure(group.all_reduce_grads, model, weight=0, wire="int8").code == "BAD_ARGUMENT"
    total = 0
    for _ in range(20):
        # The second of each pair is less than half a step of int8, so only feedback brings it across.
        model[0].grad = torch.tensor([1, 0.003]).repeat(256)
        group.all_reduce_grads(model, wire="int8")
        total += model[0].grad
    torch.testing.assert_close(total, torch.tensor([20, 0.06]).repeat(256), rtol=0.01, atol=0.02)


def test_an_overflow_drops_the_errors_of_all_of_a_models_gradients(pair):
    together(gradient_after_an_overflow, pair, [True, False])


def overflow_as_a_site(ticket):
    with join(ticket) as group:
        # Only the first rank takes the element that overflows to the round.
        gradient_after_an_overflow(group, dist.get_rank() == 0)


def test_an_overflow_on_one_rank_drops_the_errors_of_the_whole_site():
    with Sites() as sites:
        ticket = sites.group("--min-workers", 2)
        results_of(*(sites.site(ranks=2).run(overflow_as_a_site, ticket) for _ in range(2)))
