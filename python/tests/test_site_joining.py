"""The ranks of a site join together, or fail together."""

import os
import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist
from group_support import LOOPBACK, failure
from site_models import assert_equal, batch_of, make, mesh_of, shards
from site_support import Sites, hear, join, report, results_of
from torch.distributed.fsdp import fully_shard

import tensorswap.torch as ts

LONG = pytest.mark.skipif(not os.environ.get("LONG_TESTS"), reason="it runs in test:long")


@pytest.fixture(scope="module")
def sites():
    with Sites() as started:
        yield started


@pytest.fixture(scope="module")
def pair(sites):
    return sites.site(2), sites.site(2)


@pytest.fixture(scope="module")
def ticket(sites):
    return sites.group("--min-workers", 1)


def join_badly(ticket, by_rank):
    options = {"ticket": ticket} | {name: values[dist.get_rank()] for name, values in by_rank.items()}
    error = failure(join, **options)
    return error.code, error.message


def test_a_rank_that_cannot_join_fails_all_with_its_cause(pair, ticket):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for options, code, words in [
        ({"ticket": [ticket, ticket[:-1]]}, "BAD_ARGUMENT", "the ranks disagree: the ticket is"),
        ({"ticket": [ticket, None]}, "BAD_ARGUMENT", "not given on rank 1"),
        ({"ticket": [ticket, "@/missing/ticket"]}, "NOT_FOUND", "cannot read a ticket"),
        ({"timeout": [-1, 30]}, "BAD_ARGUMENT", "timeout must be"),
        ({"listen": [f"127.0.0.1:{port}"] * 2}, "ADDRESS_UNAVAILABLE", "ports of their own"),
    ]:
        for found, message in pair[0].run(join_badly, ticket, options).results():
            assert (found, words in message) == (code, True), message


def give_bad_sites(ticket):
    given = [[dist.new_group([rank]) for rank in (1, 0)][dist.get_rank()], "world", mesh_of(a=1, b=2)]
    return [failure(join, ticket, site=each).message for each in given]


def test_a_site_must_be_a_process_group_with_this_rank(pair, ticket):
    for other, text, mesh in pair[0].run(give_bad_sites, ticket).results():
        assert "this rank is not in" in other and "not str" in text and "site=dist.group.WORLD" in mesh


def use_foreign_meshes(ticket, path):
    is_first = dist.get_rank() == 0
    own = mesh_of(sites=2, shard=1)["shard"]
    model, small = make("fsdp"), fully_shard(torch.nn.Linear(2, 2), mesh=own)
    with join(ticket if is_first else f"@{path}", site=mesh_of(all=2), home=path.parent) as group:
        errors = [failure(call, small) for call in (group.sync_state, group.all_reduce_grads)]
    if is_first:
        with join(ticket, site=own) as group:
            errors += [failure(group.sync_state, model), failure(group.all_reduce, model.up.bias)]
    return [error.message for error in errors]


def test_a_mesh_that_is_not_the_sites_is_refused(pair, ticket, tmp_path):
    (tmp_path / "ticket").write_text(f"{ticket}\r\n", encoding="utf-16")
    first, second = pair[0].run(use_foreign_meshes, ticket, tmp_path / "ticket").results()
    assert all("the process group of exactly the ranks that share the model" in each for each in first + second)
    assert "on the ranks [0, 1], but this site is the ranks [0]" in first[-1]


def join_without_ticket():
    rank = dist.get_rank()
    with ts.join(site=mesh_of(sites=2, shard=2)["shard"], timeout=60, **LOOPBACK) as group:
        total = torch.tensor([float(rank)])
        return len(group.all_reduce(total).contributors), total.item()


def test_without_a_ticket_the_sites_of_one_job_are_the_group(sites):
    assert sites.site(4).run(join_without_ticket).results() == [(2, 2), (2, 4)] * 2


def step(group, model, optimizer):
    optimizer.zero_grad()
    model(batch_of(0, dist.get_rank())).backward()
    result = group.all_reduce_grads(model)
    optimizer.step()
    return len(result.contributors)


def train_until_joined(ticket, kind, seed, make_optimizer):
    """It ends one step after another site has come in."""
    model = make(kind, seed)
    optimizer = make_optimizer(model.parameters())
    with join(ticket) as group:
        while True:
            group.sync_state(model, optimizer)
            if step(group, model, optimizer) == 2:
                return shards(model, optimizer)
            report("training")
            hear(0.25)


class Forgetful(torch.optim.AdamW):
    """On the last rank alone, it does not keep what it loads."""

    def load_state_dict(self, state):
        if dist.get_rank() == 0:
            super().load_state_dict(state)


def misfit(ticket, kind, make_optimizer):
    model = make(kind, seed=2)
    optimizer = make_optimizer(model.parameters())
    before = shards(model, optimizer)
    with join(ticket) as group:
        error = failure(group.sync_state, model, optimizer)
        assert failure(group.all_reduce_grads, model).code == "CLOSED"
    assert_equal(shards(model, optimizer), before)
    assert error.code == "SHAPE_MISMATCH"
    return error.message


def test_a_misfit_fails_alone_and_a_site_that_fits_gets_the_whole_state(pair, ticket):
    member, joiner = pair
    member.run(train_until_joined, ticket, "fsdp", 0, torch.optim.AdamW).wait_for("training")
    for kind, make_optimizer, words in [
        ("columns", torch.optim.AdamW, ["down.weight", "as Shard(0) on a mesh of [2]", "as Shard(1) on a mesh of [2]"]),
        ("ddp", torch.optim.AdamW, ["first.weight", "as Shard(0) on a mesh of [2]", "not sharded"]),
        ("fsdp", Forgetful, ["and after loading it"]),
    ]:
        for message in joiner.run(misfit, ticket, kind, make_optimizer).results():
            assert all(word in message for word in [f"this site, {socket.gethostname()}", *words]), message
    assert_equal(*results_of(member, joiner.run(train_until_joined, ticket, "fsdp", 1, torch.optim.AdamW)))


@LONG
def test_a_site_of_another_size_is_refused(sites, pair, ticket):
    member, joiner = pair
    member.run(train_until_joined, ticket, "tp", 0, torch.optim.NAdam).wait_for("training")
    [(code, message)] = sites.site(1).run(join_badly, ticket, {}).results()
    assert code == "SHAPE_MISMATCH" and "has 2 ranks" in message
    assert_equal(*results_of(member, joiner.run(train_until_joined, ticket, "tp", 1, torch.optim.NAdam)))


@LONG
def test_a_joiner_rebuilds_its_state_on_a_mesh_and_on_its_slices(ticket):
    with Sites() as sites:
        member = sites.site(4).run(train_until_joined, ticket, "fsdp over tp", 0, torch.optim.AdamW)
        member.wait_for("training")
        joiner = sites.site(4).run(train_until_joined, ticket, "fsdp over tp", 1, torch.optim.AdamW)
        assert_equal(*results_of(member, joiner))


def wait_in_vain(ticket, call):
    """The other site never makes the call."""
    model = make("ddp")
    with join(ticket) as group:
        if call == "hook":
            model.register_comm_hook(group, ts.allreduce_hook)
        try:
            report("waiting")
            model(batch_of(0, 0)).backward()
            getattr(group, call)(model)
        except (KeyboardInterrupt, RuntimeError, ts.TensorSwapError) as error:
            # The process group is still in step.
            dist.barrier()
            return repr(error)


def stand_by(ticket):
    with join(ticket):
        hear()


@LONG
@pytest.mark.parametrize("call", ["all_reduce_grads", "sync_state", "hook"])
@pytest.mark.parametrize("fault", ["ctrl-c", "child killed"])
def test_a_rank_that_is_lost_during_a_call_ends_it_on_the_others(sites, pair, call, fault):
    ticket = sites.group("--min-workers", 2)
    victim, other = pair[0].run(wait_in_vain, ticket, call), pair[1].run(stand_by, ticket)
    victim.wait_for("waiting")
    # Nothing tells when a call has begun to wait.
    time.sleep(1)
    if fault == "ctrl-c":
        os.kill(victim.ranks[1].pid, signal.SIGINT)
    else:
        victim.ranks[1].kill_node()
    first, second = victim.results()
    other.tell("done")
    other.results()
    assert "DROPPED" in first and "rank 1" in first
    assert ("KeyboardInterrupt" if fault == "ctrl-c" else "UNREACHABLE") in second
