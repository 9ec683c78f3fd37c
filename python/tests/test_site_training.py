"""Two sites that average every step, against one Gloo job of all their ranks."""

import math
import os
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from group_support import failure, seeded
from site_models import assert_equal, batch_of, make, mesh_of, shards, whole
from site_support import Sites, join, report, results_of
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import tensorswap.torch as ts

LONG = pytest.mark.skipif(not os.environ.get("LONG_TESTS"), reason="it runs in test:long")
STEPS = 6

# In a rank of a site, which keeps its group for all tests. The Gloo job has none.
group = None
site = 0


def enter(ticket, number):
    global group, site
    group, site = join(ticket), number


@contextmanager
def jobs_of(ranks):
    with Sites() as sites:
        ticket = sites.group("--min-workers", 2)
        pair = [sites.site(ranks).run(enter, ticket, number) for number in range(2)]
        results_of(*pair)
        yield *pair, sites.site(2 * ranks, "gloo")


@pytest.fixture(scope="module")
def jobs():
    with jobs_of(2) as started:
        yield started


def on_sites(jobs, function, *args):
    return results_of(*(job.run(function, *args) for job in jobs[:2]))


def on_gloo(jobs, function, *args):
    return jobs[2].run(function, *args).results()[0]


def own_index():
    return site * dist.get_world_size() + dist.get_rank()


def sync_afresh(*holders):
    # Steps that differ make the next sync compare, as a group's first does.
    failure(group.all_reduce, torch.ones(1), step=site)
    return group.sync_state(*holders)


def train(kind, wire="exact", is_hooked=False, ranks_a_batch=1):
    """The first site starts from the Gloo job's weights, and is a step ahead, so that the second takes its state."""
    model = make(kind, seed=site)
    optimizer, progress = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), {"step": 1 - site}
    if group is not None:
        assert sync_afresh(model, optimizer, progress) == (site == 1)
    if is_hooked:
        model.register_comm_hook(group, ts.allreduce_hook if wire == "exact" else ts.make_allreduce_hook(wire))
    for step in range(STEPS):
        if group is not None:
            assert not group.sync_state(model, optimizer, progress)
        optimizer.zero_grad()
        model(batch_of(step, own_index() // ranks_a_batch)).backward()
        if group is not None and not is_hooked:
            group.all_reduce_grads(model, wire=wire)
        optimizer.step()
    return whole(model.parameters())


def check_training(jobs, kind, reference, wire="exact", is_hooked=False):
    ranks_a_batch = 2 if "tp" in kind else 1
    found = [each for ranks in on_sites(jobs, train, kind, wire, is_hooked, ranks_a_batch) for each in ranks]
    assert_equal(found[1:], found[:-1])
    expected = on_gloo(jobs, train, reference, "exact", False, ranks_a_batch)
    tolerance = 1e-6 if wire == "exact" and kind != "mixed" else 2e-3
    torch.testing.assert_close(found[0], expected, rtol=0, atol=tolerance)
    assert wire == "exact" or not torch.allclose(found[0][0], expected[0], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "reference", "wire"),
    [
        ("fsdp", "fsdp", "exact"),
        ("tp", "ddp", "exact"),
        ("plain", "ddp", "int8"),
        *(
            pytest.param(*case, marks=LONG)
            for case in [("mixed", "mixed", "exact"), ("hsdp", "fsdp", "exact"), ("ddp", "ddp", "exact")]
        ),
        *(pytest.param(*case, marks=LONG) for case in [("fsdp", "fsdp", "int8"), ("tp", "ddp", "int8")]),
    ],
)
def test_all_reduce_grads_trains_as_one_job(jobs, kind, reference, wire):
    check_training(jobs, kind, reference, wire)


@pytest.mark.parametrize("wire", ["exact", pytest.param("bf16", marks=LONG), "int8"])
def test_the_hook_trains_as_one_job(jobs, wire):
    check_training(jobs, "ddp", "ddp", wire, is_hooked=True)


@LONG
def test_sites_with_meshes_of_two_dimensions_train_as_one_job():
    with jobs_of(4) as larger:
        check_training(larger, "hsdp", "fsdp", "int8")
        check_training(larger, "fsdp over tp", "ddp")


def sparse_gradient():
    torch.manual_seed(0)
    ddp = DistributedDataParallel(torch.nn.Embedding(12, 3, sparse=True))
    if group is not None:
        ddp.register_comm_hook(group, ts.make_allreduce_hook("int8"))
    (ddp(torch.tensor([0, 2 * own_index() + 1])) * seeded(own_index(), 2, 3)).sum().backward()
    return ddp.module.weight.grad.coalesce()


def test_the_hook_averages_sparse_gradients_over_all_ranks(jobs):
    expected = on_gloo(jobs, sparse_gradient)
    torch.testing.assert_close(on_sites(jobs, sparse_gradient), [[expected] * 2] * 2)


class Given(torch.nn.Module):
    """Its gradients are its inputs. They come in such an order that DDP lays its buckets out anew."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(600) for _ in range(4))

    def forward(self, gradients):
        return sum((self.weights[at] * gradients[at]).sum() for at in (2, 0, 3, 1))


def given_gradients(index):
    return seeded(index, 4, 600) * torch.tensor([[1], [1e3], [1e-3], [1]])


MEAN = sum(map(given_gradients, range(4))) / 4


def hooked_means(spoiled_step, steps):
    ddp = DistributedDataParallel(Given(), bucket_cap_mb=0.004)
    ddp.register_comm_hook(group, ts.make_allreduce_hook(wire="int8"))
    means = []
    for step in range(steps):
        gradients = given_gradients(own_index())
        if step == spoiled_step and own_index() == 3:
            gradients *= 1e6
            gradients[0, 599] = math.inf
        ddp.zero_grad()
        ddp(gradients).backward()
        means.append(torch.stack([each.grad for each in ddp.parameters()]))
    return torch.stack(means)


def error_of(mean):
    """The largest, as a share of each parameter's largest gradient."""
    return ((mean - MEAN).abs().amax(1) / MEAN.abs().amax(1)).max()


def test_error_feedback_follows_the_parameters_into_new_buckets(jobs):
    [[means, _], _] = on_sites(jobs, hooked_means, None, 16)
    # Feedback keeps the error of the sum at that of one step. Each loss of it would add as much again.
    assert max(error_of(means[:count].mean(0)) * count for count in range(1, 17)) < 1.5 * error_of(means[0])


@pytest.mark.parametrize("step", [1, 6])
def test_an_overflow_reaches_all_ranks_and_leaves_no_trace(jobs, step):
    for ranks in on_sites(jobs, hooked_means, step, step + 2):
        for means in ranks:
            assert means[step].isinf().sum() == 1
            assert error_of(means[step + 1]) < 0.02


def fail_in_the_hook():
    ddp = make("ddp")
    ddp.register_comm_hook(group, ts.make_allreduce_hook("bf16" if site else "exact"))
    with pytest.raises(RuntimeError, match="wire is"):
        ddp(batch_of(0, own_index())).backward()
    return group.all_reduce(torch.ones(1)).contributors


def test_a_failed_round_reaches_backward_on_every_rank(jobs):
    assert {len(each) for ranks in on_sites(jobs, fail_in_the_hook) for each in ranks} == {2}
    assert "not 'int4'" in failure(ts.make_allreduce_hook, "int4").message


def errors_of_sums(ticket):
    """A worker that is a DDP of one rank. It ends 8 steps after a third has come."""
    ddp, errors, total, steps_of_three = DistributedDataParallel(Given(), bucket_cap_mb=0.004), [], 0, 0
    with join(ticket) as own:
        ddp.register_comm_hook(own, ts.make_allreduce_hook(wire="int8"))
        while steps_of_three < 8:
            own.sync_state(ddp)
            # The joiner's gradients are the others' mean, so the right result never changes.
            ddp.zero_grad()
            ddp(sum(map(given_gradients, [(0, 1), (2, 3), range(4)][own.rank])) / (2 + 2 * (own.rank == 2))).backward()
            total += own.size * (torch.stack([each.grad for each in ddp.parameters()]).double() - MEAN)
            errors.append(error_of(MEAN + total).item())
            steps_of_three += own.size == 3
            report(len(errors))
    return errors


@LONG
def test_error_feedback_stays_with_the_parameters_when_a_worker_joins():
    with Sites() as sites:
        ticket = sites.group("--min-workers", 2)
        founders = [sites.site(1).run(errors_of_sums, ticket) for _ in range(2)]
        founders[0].wait_for(8)
        [errors], *_ = results_of(*founders, sites.site(1).run(errors_of_sums, ticket))
    # Each of the three holds back at most half a step of int8, which is 1/252 of its own or of the sum's largest value.
    assert max(errors) < 7 / 252


def average_with_gaps(kind):
    """Rank `index` has the weight `index + 1`, and gradients of `index + 1`."""
    model = make(kind)
    for name, parameter in model.named_parameters():
        is_missing = {"up.bias": True, "up.weight": site == 1, "first.weight": own_index() > 0}.get(name)
        parameter.grad = None if is_missing else torch.full_like(parameter, own_index() + 1)
    group.all_reduce_grads(model, weight=torch.tensor(own_index() + 1))
    assert model.up.bias.grad is None
    grads = whole(each.weight.grad for each in (model.down, model.up, model.first))
    return [[grad[0, 0].item(), grad[-1, 0].item()] for grad in grads]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("plain", [[3.0, 3.0], [0.5, 0.5], [0.1, 0.1]]),
        # Every shard is weighted as its site is, with 3 and 7.
        ("fsdp", [[2.4, 3.4], [0.3, 0.6], [0.3, 0.0]]),
    ],
)
def test_weights_and_missing_gradients_count_alike_on_all_ranks(jobs, kind, expected):
    torch.testing.assert_close(on_sites(jobs, average_with_gaps, kind), [[expected] * 2] * 2)


def evaluate_then_sync():
    model = make("fsdp", seed=site)
    with torch.no_grad():
        model(batch_of(0, 0))
        assert not isinstance(model.last.weight, DTensor)
        sync_afresh(model)
        loss = model(batch_of(0, 0))
    group.all_reduce_grads(model)
    return loss, shards(model)


def test_a_model_that_a_forward_pass_left_unsharded_takes_the_state(jobs):
    assert_equal(*on_sites(jobs, evaluate_then_sync))


def drift(kind):
    model = make(kind)
    sync_afresh(model)
    group.all_reduce_grads(model)
    if own_index() == 3:
        bias = model.up.bias.detach()
        (bias.to_local() if kind == "fsdp" else bias)[0] += 1e-6
    group.sync_state(model)
    message = failure(group.all_reduce_grads, model).message
    if kind == "fsdp":
        group.sync_state(model)
        group.all_reduce_grads(model)
    return message, shards(model)


def test_drift_in_one_shard_fails_all_ranks_and_is_mended(jobs):
    for (message, ours), (other, theirs) in zip(*on_sites(jobs, drift, "fsdp"), strict=True):
        assert "have drifted apart" in message and "have drifted apart" in other
        assert_equal(ours, theirs)


def test_replicas_that_differ_inside_a_site_are_reported(jobs):
    for ranks in on_sites(jobs, drift, "plain"):
        assert all("differ between ranks 0 and 1 of the site" in message for message, _ in ranks)


def make_mistakes():
    model, is_at_fault = make("fsdp"), own_index() == 1
    sync_afresh(model)
    errors = [failure(group.all_reduce_grads, model, weight=math.nan if is_at_fault else 1)]
    group.sync_state(model)
    errors.append(failure(group.all_reduce_grads, model, wire="int4" if is_at_fault else "exact"))
    errors.append(failure(group.all_reduce_grads, make("columns" if site else "fsdp")))
    group.all_reduce_grads(model)
    return [error.message for error in errors]


def test_one_ranks_mistake_fails_that_round_on_all(jobs):
    for ranks in on_sites(jobs, make_mistakes):
        for weight, wire, sharding in ranks:
            assert "weight must be" in weight and "int4" in wire
            assert all(word in sharding for word in ("down.weight", "Shard(0)", "Shard(1)"))


def reduce_dtensors():
    mesh = mesh_of(shard=2)
    tensors = {
        "rows": distribute_tensor(seeded(site, 3, 2), mesh, [Shard(0)]),
        "one": distribute_tensor(seeded(site, 1), mesh, [Shard(0)]),
        "copies": distribute_tensor(seeded(site, 3), mesh, [Replicate()]),
        "terms": DTensor.from_local(seeded(own_index(), 3), mesh, [Partial()]),
    }
    before = whole(tensors.values())
    assert "redistribute it first" in failure(group.all_reduce, tensors, op="max").message
    assert "a call of its own" in failure(group.all_reduce, tensors, wire="int8").message
    assert "the weight of a DTensor" in failure(group.all_reduce, tensors, weight=dist.get_rank()).message
    assert "to_local()" in failure(group.all_gather, tensors["rows"]).message
    sent = {name: tensor.clone() for name, tensor in tensors.items()}
    group.all_reduce(tensors)
    group.all_reduce(tensors["one"], op="mean")
    group.broadcast(sent, src=1)
    return before, whole(tensors.values()), whole(sent.values()), group.rank


def test_all_reduce_and_broadcast_treat_dtensors_as_whole_tensors(jobs):
    results = on_sites(jobs, reduce_dtensors)
    before = {rank: tensors for (tensors, _, _, rank), _ in results}
    for _, reduced, sent, _ in (each for ranks in results for each in ranks):
        torch.testing.assert_close(reduced, [*map(torch.add, before[0], before[1])])
        assert_equal(sent, before[1])


def sync_by_outer_state():
    model = make("fsdp", seed=site)
    outer, before = {"step": 1 - site, "weights": torch.full((2,), float(dist.get_rank()))}, shards(model)
    assert not group._sync([model, outer], [{}], 1 - site, must_compare=True).has_taken
    assert_equal(shards(model), before)
    assert group.rank == 1 - site
    assert group._sync([model, outer], [outer], site, must_compare=True).has_taken == (site == 1)
    assert group.rank == site
    return shards(model)


def test_a_sync_may_compare_some_holders_and_give_all(jobs):
    assert_equal(*on_sites(jobs, sync_by_outer_state))
