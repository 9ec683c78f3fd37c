"""One seed of the DiLoCo fault run: sites train, one is killed, and another takes its place."""

import math
import os
import signal
import time
import traceback
from dataclasses import dataclass

import torch
from diloco_job import RANKS, Network, batch_for, digest_of, local_of, rank_in_site, wrapped
from diloco_kills import TRIPWIRE_COMMAND, Tripwires
from site_support import hear, join, report, wait_until

import tensorswap.torch as ts
from tensorswap.torch._diloco.outer import Outer

# The group's own timeout is longer, so a death that only the timeout reveals counts as a hang.
HANG_SECONDS = 60
_TIMEOUT_SECONDS = 90
MARKS = 5


class MarkedNetwork(Network):
    """Each site's loss moves one element of `marks`, which shows whose values have gone into the outer weights."""

    def __init__(self, mark, width):
        super().__init__(mark, width)
        self.mark = mark
        # All that are used lie in the first shard.
        self.marks = torch.nn.Parameter(torch.zeros(2 * MARKS))

    def forward(self, inputs):
        return super().forward(inputs) - self.marks[self.mark]


@dataclass(frozen=True)
class OuterStep:
    number: int
    weights: str
    is_finite: bool
    contributors: tuple[str, ...]
    changes: int
    """How many of them gave a change."""
    marks: tuple[float, ...]


@dataclass(frozen=True)
class InnerStep:
    number: int
    outer_steps: int
    rank: int
    size: int
    weights: str | None
    """None while any is not finite."""


def _report_outer_steps(diloco):
    """Some are taken where the loop cannot see them, such as at the end of the block."""
    step = Outer.step

    def reporting(outer, totals, count, *args):
        step(outer, totals, count, *args)
        weights = [outer.weights[name] for name in sorted(outer.weights)]
        contributors = tuple(diloco.last_round.contributors)
        marks = tuple(outer.weights["marks"].tolist())
        report(OuterStep(outer.steps, digest_of(weights), _are_finite(weights), contributors, count, marks))

    Outer.step = reporting


def _are_finite(tensors):
    return all(bool(local_of(tensor).isfinite().all()) for tensor in tensors)


def _train(group, plan, mark):
    network = MarkedNetwork(mark, plan.width)
    model = wrapped(network, plan.kind)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    report("joined")
    hear()
    limit, is_last = 0, False
    diloco = ts.DiLoCo(group, model, optimizer, state=(scheduler,), **plan.options)
    _report_outer_steps(diloco)
    with diloco:
        report(("entered", group.rank, group._rounds.roster.own))
        while (step := scheduler.last_epoch) < limit or not is_last:
            if step >= limit:
                report(("paused", limit))
                limit, is_last = hear()
                continue
            optimizer.zero_grad()
            model(batch_for(step, group.rank, rank_in_site())).backward()
            if plan.nan == (mark, rank_in_site(), step):
                local_of(network.layers[1].weight.grad)[0, 0] = math.nan
                report("poisoned")
            optimizer.step()
            scheduler.step()
            weights = digest_of(model.parameters()) if _are_finite(model.parameters()) else None
            report(InnerStep(step, diloco.outer_steps, group.rank, group.size, weights))
        report("closing")
        hear()
    return digest_of(model.parameters()), _are_finite(model.parameters())


def _rank(ticket, plan, mark, tripwires):
    os.environ.update(TENSORSWAP_BIN=str(TRIPWIRE_COMMAND), TRIPWIRE=str(tripwires[rank_in_site()]))
    try:
        with join(ticket, timeout=_TIMEOUT_SECONDS) as group:
            return _train(group, plan, mark)
    except Exception:
        # A script's process would end here, which is how Gloo tells the site's other rank.
        traceback.print_exc()
        os._exit(1)


def entry_of(site):
    """Its rank and its id in the group, once it has entered the block."""
    entries = (each[1:] for each in site.ranks[0].reports if isinstance(each, tuple) and each[0] == "entered")
    return next(entries, None)


class FaultRun:
    """The sites train only as far as they are told, so that the run is as long as its events need, and no longer."""

    def __init__(self, sites, plan, chance):
        self.started, self.live, self.places = [], [], []
        self._sites, self._plan, self._chance = sites, plan, chance
        self._ticket = sites.group("--min-workers", plan.min_workers)
        self._tripwires = {}
        self._limit = 0

    def run(self):
        plan, chance, every = self._plan, self._chance, self._plan.options["every"]
        has_late_site = plan.moment in ("giving", "taking")
        self._enter(self._start(2 if has_late_site else 3))
        self._wait(lambda: all(map(entry_of, self.live)))
        self._advance(chance.randrange(3 * every))
        if has_late_site:
            [late] = self._start(1)
            self._kill(late if plan.moment == "taking" else self._site_of_rank(0), plan.moment)
            self._enter([late])
        else:
            self._kill(self._site_of_rank(plan.victim), "timer" if plan.moment == "closing" else plan.moment)
        [victim] = self._dead
        if plan.min_workers == 3:
            # No trap is further ahead than this.
            self._allow(6 * every)
            self._wait(lambda: all(rank.state == "dead" for rank in victim.ranks))
        else:
            self._advance_until(self._tripwires[victim].killed_at)
            self._advance(chance.randrange(2 * every))
        self.places.append(self._tripwires[victim].place_of_kill())
        if not self._site_of_rank(0):
            self.places.append("on the leader")

        self._enter(self._start(1))
        self._advance_until(lambda: all(map(entry_of, self.live)))
        # That is long enough for a change of the new site to be merged, and one of a site that had a NaN.
        self._close(max(3 * every, 6 * every - self._limit) + chance.randrange(every))

    @property
    def _dead(self):
        return [site for site in self.started if site not in self.live]

    def _start(self, count):
        sites = [self._sites.site(RANKS[self._plan.kind]) for _ in range(count)]
        for site in sites:
            self._tripwires[site] = Tripwires(self._sites.folder, site)
            site.run(_rank, self._ticket, self._plan, len(self.started), self._tripwires[site].paths)
            self.started.append(site)
            self.live.append(site)
        self._wait_for("joined", sites)
        return sites

    def _enter(self, sites):
        for site in sites:
            site.tell("enter")

    def _site_of_rank(self, rank):
        """The live site that entered with that rank."""
        return next((site for site in self.live if (entry_of(site) or [None])[0] == rank), None)

    def _kill(self, site, moment):
        """The kill comes at once, or when the sites next train."""
        tripwires = self._tripwires[site]
        pids = tripwires.pids_of(self._plan.part, self._chance)
        self.live.remove(site)
        if moment not in ("pause", "timer"):
            return tripwires.set_trap(moment, pids, self._chance)
        if moment == "timer":
            self._allow(2 * self._plan.options["every"])
            time.sleep(self._chance.uniform(0, 0.1))
        tripwires.note_kill(time.monotonic_ns())
        for pid in pids:
            os.kill(pid, signal.SIGKILL)

    def _allow(self, steps, is_last=False):
        self._limit += steps
        for site in self.started:
            site.tell((self._limit, is_last))

    def _advance(self, steps):
        self._allow(steps)
        self._wait_for(("paused", self._limit), [site for site in self.live if entry_of(site)])

    def _advance_until(self, look):
        deadline = time.monotonic() + HANG_SECONDS
        while not look() and time.monotonic() < deadline:
            self._advance(self._plan.options["every"])
        self._wait(look, seconds=0)

    def _close(self, steps):
        self._allow(steps, is_last=True)
        self._wait_for("closing", self.live)
        # What is left of a killed site must have ended by itself.
        self._wait(lambda: all(rank.state == "dead" for site in self._dead for rank in site.ranks))
        victim = self._plan.moment == "closing" and self.live[self._plan.victim]
        if victim:
            self._kill(victim, "closing")
        for site in self.started:
            site.tell("close")
        self._wait(lambda: all(rank.state != "running" for site in self.started for rank in site.ranks))
        self._wait(lambda: all(rank.state == "returned" for site in self.live for rank in site.ranks))
        if victim and self._tripwires[victim].killed_at():
            self.places.append("in the last rounds")

    def _wait_for(self, value, sites):
        self._wait(lambda: all(value in rank.reports for site in sites for rank in site.ranks))

    def _wait(self, look, seconds=HANG_SECONDS):
        wait_until(look, self.live, seconds, may_fail=self._dead)
