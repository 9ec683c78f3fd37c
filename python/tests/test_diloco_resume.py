"""A run that is saved, killed on all sites and resumed ends with the bits of one that never stopped."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from diloco_job import RANKS, WIRES, Network, batch_for, digest_of, rank_in_site, wrapped
from site_support import Sites, hear, join, report, results_of, wait_until
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tensorswap.torch as ts

SITES, STEPS = 3, 29
# By then each fragment has momentum and error feedback.
SAVED_AT = 16
# In both, a round is in flight at the save. In the second, two more have started and wait for their turn.
SCHEDULES = {"torch.save": {"every": 6, "fragments": 2, "delay": 2}, "dcp": {"every": 6, "fragments": 3, "delay": 5}}

CASES = list(itertools.product(RANKS, ["exact", "int8", "sparse"], ["torch.save", "dcp"]))
if not os.environ.get("LONG_TESTS"):
    CASES = [("lone", "exact", "dcp"), ("ddp", "sparse", "torch.save"), ("fsdp", "int8", "dcp")]


class Trainer:
    def __init__(self, group, kind, wire, through, seed):
        self.group, self.through = group, through
        self.model = wrapped(Network(seed), kind)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, STEPS)
        options = SCHEDULES[through] | WIRES[wire]
        self.diloco = ts.DiLoCo(group, self.model, self.optimizer, state=(self.scheduler,), **options)

    def train_until(self, end):
        while (step := self.scheduler.last_epoch) < end:
            self.optimizer.zero_grad()
            self.model(batch_for(step, self.group.rank, rank_in_site())).backward()
            self.optimizer.step()
            self.scheduler.step()

    def finish(self):
        with self.diloco:
            self.train_until(STEPS)
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        return self.group.rank, digest_of(self.model.parameters()), digest_of(moments), self.diloco.outer_steps

    def save(self, folder):
        if self.through == "dcp":
            dcp.save(self._for_dcp(), checkpoint_id=folder, no_dist=not dist.is_initialized())
        else:
            folder.mkdir(exist_ok=True)
            torch.save([holder.state_dict() for holder in self._holders()], folder / f"{rank_in_site()}.pt")

    def load(self, folder):
        if self.through == "dcp":
            state = self._for_dcp()
            dcp.load(state, checkpoint_id=folder, no_dist=not dist.is_initialized())
            set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["inner"])
        else:
            for holder, state in zip(self._holders(), torch.load(folder / f"{rank_in_site()}.pt"), strict=True):
                holder.load_state_dict(state)

    def _holders(self):
        return self.model, self.optimizer, self.scheduler, self.diloco

    def _for_dcp(self):
        model, inner = get_state_dict(self.model, self.optimizer)
        return {"model": model, "inner": inner, "scheduler": self.scheduler, "diloco": self.diloco}


def run_twice(ticket, kind, wire, through, folder):
    """Once to the end, and once more until it has saved. There it waits to be killed."""
    with join(ticket) as group:
        report(Trainer(group, kind, wire, through, seed=0).finish())
        trainer = Trainer(group, kind, wire, through, seed=0)
        with trainer.diloco:
            trainer.train_until(SAVED_AT)
            assert trainer.diloco._run._flight is not None
            trainer.save(folder / str(group.rank))
            report("saved")
            hear()


def resume(ticket, kind, wire, through, folder):
    with join(ticket) as group:
        report(group.rank)
        report("joined")
        hear()
        trainer = Trainer(group, kind, wire, through, seed=1)
        trainer.load(folder)
        return trainer.finish()


@pytest.mark.parametrize(("kind", "wire", "through"), CASES)
def test_resumed_run_ends_with_the_bits_of_one_that_never_stopped(kind, wire, through, tmp_path):
    with Sites() as sites:
        ticket = sites.group("--min-workers", SITES)
        first = [sites.site(RANKS[kind]).run(run_twice, ticket, kind, wire, through, tmp_path) for _ in range(SITES)]
        wait_until(lambda: all("saved" in rank.reports for site in first for rank in site.ranks), first)
    unbroken = sorted([rank.reports[0] for rank in site.ranks] for site in first)

    with Sites() as sites:
        ticket = sites.group("--min-workers", 1)
        second = []
        # They join one by one, so that none is given the rank that it saved.
        for place in range(SITES):
            saved = tmp_path / str((place + 1) % SITES)
            second.append(sites.site(RANKS[kind]).run(resume, ticket, kind, wire, through, saved))
            second[-1].wait_for("joined")
        assert [site.ranks[0].reports[0] for site in second] == [0, 1, 2]
        for site in second:
            site.tell("go")
        assert results_of(*second) == [*unbroken[1:], unbroken[0]]
    assert len({tuple(weights for _, weights, *_ in site) for site in unbroken}) == 1
