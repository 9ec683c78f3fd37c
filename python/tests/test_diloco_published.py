"""DiLoCo beside the published algorithm, which is written here in plain torch and shares no code with the package."""

import pytest
import torch
import torch.distributed as dist
from diloco_job import RANKS, Network, batch_for, rank_in_site, whole_weights, wrapped
from site_support import Sites, join, results_of

import tensorswap.torch as ts

SITES, EVERY, OUTER_STEPS = 3, 3, 4
INNER = {"lr": 0.01, "weight_decay": 0.1}
# Float32 sums in another order move a weight by about 1e-7, and AdamW and the outer momentum enlarge that.
TOLERANCE = {"rtol": 0, "atol": 1e-5}


def average(tensors, group=None):
    total = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(total, group=group)
    for tensor, part in zip(tensors, total.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view_as(tensor) / dist.get_world_size(group))


def published(ranks_in_site, **changes):
    """Algorithm 1 of Douillard et al., 2023. One Gloo job holds all the sites. Gives each outer step's weights."""
    site, rank = divmod(dist.get_rank(), ranks_in_site)
    own_site, _ = dist.new_subgroups(ranks_in_site)
    local, shared = Network(seed=0), Network(seed=0)
    inner = torch.optim.AdamW(local.parameters(), **INNER)
    outer = torch.optim.SGD(shared.parameters(), **{"lr": 0.7, "momentum": 0.9, "nesterov": True} | changes)
    history = []
    for outer_step in range(OUTER_STEPS):
        for step in range(outer_step * EVERY, (outer_step + 1) * EVERY):
            inner.zero_grad()
            local(batch_for(step, site, rank)).backward()
            average([parameter.grad for parameter in local.parameters()], own_site)
            inner.step()
        for before, after in zip(shared.parameters(), local.parameters(), strict=True):
            before.grad = (before - after).detach()
        average([parameter.grad for parameter in shared.parameters()])
        outer.step()
        local.load_state_dict(shared.state_dict())
        history.append(whole_weights(shared))
    return history


def ours(ticket, kind, site):
    """The weights after each outer step and after the block, for the exact wire and then for int8."""
    histories = []
    with join(ticket) as group:
        for wire in ("exact", "int8"):
            network = Network(seed=0)
            model = wrapped(network, kind)
            optimizer = torch.optim.AdamW(model.parameters(), **INNER)
            history = []
            with ts.DiLoCo(group, model, optimizer, every=EVERY, wire=wire):
                for step in range(OUTER_STEPS * EVERY):
                    optimizer.zero_grad()
                    model(batch_for(step, site, rank_in_site())).backward()
                    optimizer.step()
                    if (step + 1) % EVERY == 0:
                        history.append(whole_weights(network))
            histories.append([*history, whole_weights(network)])
    return histories


@pytest.mark.parametrize("kind", RANKS)
def test_weights_equal_those_of_the_published_algorithm(kind):
    ranks = RANKS[kind] or 1
    with Sites() as sites:
        ticket = sites.group("--min-workers", SITES)
        running = [sites.site(RANKS[kind]).run(ours, ticket, kind, site) for site in range(SITES)]
        histories = [history for site in results_of(*running) for history in site]
        job = sites.site(SITES * ranks)
        expected, *near_misses = (
            job.run(published, ranks, **changes).results()[0]
            for changes in ({}, {"nesterov": False}, {"lr": 0.701}, {"momentum": 0.901})
        )

    for exact, _ in histories:
        torch.testing.assert_close(exact, [*expected, expected[-1]], **TOLERANCE)

    # The tolerance is tight enough to tell a slightly different algorithm, or a wire that rounds.
    exact, int8 = histories[0]
    for actual, other in [(int8, expected), *((exact, miss) for miss in near_misses)]:
        with pytest.raises(AssertionError, match="not close"):
            torch.testing.assert_close(actual[:-1], other, **TOLERANCE)
