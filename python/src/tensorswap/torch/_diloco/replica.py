"""One site's model beside the outer weights: what it gives to a round, and what it takes from one."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .._group_sharding import local_of
from .._group_site import Site
from .hooks import nested_in
from .outer import Outer, buffer_term, has_new_infinity, is_same, merged_buffer, subtract
from .schedule import NOTHING, REST, STEPS, Round, Schedule, split
from .settings import Settings
from .views import View, Views, are_finite
from .wires import Sums

log = logging.getLogger("tensorswap.diloco")


class Tally(NamedTuple):
    """The first of a round's exact values. Each site gives 0 or 1, so the sums count sites."""

    contributing: int
    training: int
    unfinished: int
    """Sites that need another round after this one."""
    spoiled: int


def _first_outer(views: Views, count: int) -> Outer:
    """What travels in every round is balanced on its own, and so is what may begin to travel later."""
    kinds: list[dict[str, int]] = [{}, {}, {}]
    for name, view in views.items():
        kinds[0 if view.is_trained else 1 if view.is_buffer else 2][name] = view.nbytes
    splits = [split(sizes, count) for sizes in kinds]
    return Outer([[name for runs in splits for name in runs[fragment]] for fragment in range(count)])


class Replica:
    """Every rank of the site makes the same calls, since most are collectives."""

    def __init__(self, site: Site, views: Views, optimizers: Sequence[object], settings: Settings) -> None:
        self.views = views
        self.outer = _first_outer(views, settings.fragments)
        self.schedule = Schedule([NOTHING] * settings.fragments)
        self._site = site
        self._optimizers = [inner for each in optimizers for inner in nested_in(each)]
        self._settings = settings

    def begin(self) -> None:
        """Before a block's first step, the model's weights are the outer ones."""
        self.outer.travelling = [name for name, view in self.views.items() if view.is_trained or view.is_buffer]
        self._take([*self.outer.travelling, *self.outer.weights])

    def note_unfrozen(self) -> None:
        """Keeps a parameter's frozen values, which all sites share, before a step can change them."""
        if len(self.outer.weights) < len(self.views):
            self._take(
                [name for name, view in self.views.items() if name not in self.outer.weights and view.is_trained]
            )

    def _take(self, names: Sequence[str]) -> None:
        for name in dict.fromkeys(names):
            self.outer.take(self.views[name], self.views.read([name])[name])

    def start_round(self, is_training: bool) -> None:
        outer, schedule = self.outer, self.schedule
        fragment = schedule.started % self._settings.fragments
        parts = self.views.read(name for name in outer.fragments[fragment] if name in outer.weights)
        views = [self.views[name] for name in parts]
        wanted = [view.name for view in views if view.is_trained or not is_same(outer.rounded(view), parts[view.name])]
        told = self._site.gather((self._are_finite(parts), wanted))
        wanted = sorted({name for _, names in told for name in names})
        travelling = set(outer.travelling)
        snapshot = {name: part for name, part in parts.items() if name in travelling}
        merge_step = schedule.next_start(self._settings) + self._settings.delay
        round = Round(fragment, merge_step, schedule.unshared[fragment], is_training, wanted, snapshot)
        # The others first have to hear of a tensor that has begun to change, so it waits for the next round.
        schedule.unshared[fragment] = NOTHING if travelling.issuperset(wanted) else round.unshared
        schedule.rounds.append(round)
        schedule.started += 1
        if not all(is_finite for is_finite, _ in told):
            log.warning(
                "this site's change is not finite at step %d, so it is left out of the outer step; "
                "it goes back to the outer weights, with its optimizer's state cleared",
                schedule.step,
            )
            round.is_spoiled = True
            self.recover()

    def _are_finite(self, parts: dict[str, torch.Tensor]) -> bool:
        views = [self.views[name] for name in parts]
        buffers = [view.name for view in views if view.is_buffer]
        if any(has_new_infinity(self.outer.weights[name], parts[name]) for name in buffers):
            return False
        return are_finite(view.local() for view in views if not view.is_buffer)

    def is_sound(self) -> bool:
        """Whether the whole model and the optimizers are finite on every rank."""
        is_sound = all(self._are_finite(self.views.read([name])) for name in self.outer.weights)
        return all(self._site.gather(is_sound and are_finite(self._moments())))

    def _moments(self) -> Iterator[torch.Tensor]:
        for state in (state for optimizer in self._optimizers for state in optimizer.state.values()):
            for value in state.values() if isinstance(state, dict) else ():
                is_dense = isinstance(value, torch.Tensor) and not value.is_sparse
                if is_dense and value.is_floating_point() and value.element_size() > 1:
                    yield local_of(value)

    def recover(self) -> None:
        """Drops all that this site has learned since each fragment's last outer step."""
        self.views.write(self.outer.weights)
        self.schedule.unshared = [NOTHING] * self._settings.fragments
        for round in self.schedule.rounds:
            round.unshared = NOTHING
            for name, part in round.snapshot.items():
                part.copy_(self.outer.weights[name])
        # Moments that are still finite may be huge, so none are kept. An optimizer makes them anew in its next step.
        for optimizer in self._optimizers:
            optimizer.state.clear()
            if isinstance(optimizer, torch.optim.Adagrad):
                # Before torch 2.13, it makes its state only in its constructor.
                start = optimizer.defaults["initial_accumulator_value"]
                groups = [{"params": group["params"]} for group in optimizer.param_groups]
                optimizer.state.update(torch.optim.Adagrad(groups, initial_accumulator_value=start).state)

    def terms(self, is_finishing: bool, is_sparse: bool) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The exact values and the parameters' changes for the oldest round. All are zero if it has nothing to give."""
        round, *later = self.schedule.rounds
        gives = round.unshared == STEPS or (round.unshared == REST and not is_sparse)
        has_more = any([*self.schedule.unshared, *(each.unshared for each in later), is_sparse and round.unshared])
        tally = Tally(gives, round.is_training or not is_finishing, has_more or not is_finishing, round.is_spoiled)
        wanted = set(round.wanted if gives else ())
        marks = [*tally, *(name in wanted for name in self.outer.fragments[round.fragment])]
        exact = [torch.tensor(marks, dtype=torch.float64, device="cpu")]
        changes = {}
        for name, part in round.snapshot.items():
            view = self.views[name]
            if view.is_buffer:
                term = buffer_term(self.outer.weights[name], part)
                exact.append(term if gives else torch.zeros_like(term))
            else:
                change = self.views.host_tensor(name, len(part), torch.float32)
                changes[name] = subtract(self.outer.rounded(view), part, change) if gives else change.zero_()
        return torch.cat(exact), changes

    def merge(self, sums: Sums, is_finite: bool) -> Tally:
        """Takes the outer step of the oldest round. `is_finite` tells of its sums, on all ranks."""
        outer, schedule, round = self.outer, self.schedule, self.schedule.rounds.pop(0)
        names = outer.fragments[round.fragment]
        buffers = {name: len(part) for name, part in round.snapshot.items() if self.views[name].is_buffer}
        counts, marks, *buffer_sums = sums.exact.split([len(Tally._fields), len(names), *buffers.values()])
        tally = Tally(*map(int, counts.tolist()))
        outer.rounds += 1
        schedule.is_closing = not tally.training
        if not is_finite:
            # Finite changes have overflowed in the sum, and nothing tells whose were too large.
            tally = tally._replace(contributing=0, spoiled=tally.spoiled + tally.contributing)
            self.recover()
        if not tally.contributing:
            outer.spoiled_rounds += bool(tally.spoiled)
        if sums.own is not None and round.unshared:
            schedule.unshared[round.fragment] = max(schedule.unshared[round.fragment], REST)
        if tally.contributing:
            wanted = [name for name, mark in zip(names, marks.tolist(), strict=True) if mark]
            totals = {**sums.changes, **dict(zip(buffers, buffer_sums, strict=True))}
            self._step(round, sums, {self.views[name]: totals[name] for name in wanted if name in totals}, tally)
            self._take([name for name in wanted if name not in outer.weights])
            outer.travelling = sorted({*outer.travelling}.difference(names).union(wanted))
        return tally

    def _step(self, round: Round, sums: Sums, totals: dict[View, torch.Tensor], tally: Tally) -> None:
        """What the site has beyond its `bases` stays in its weights: later steps' work, and the sparse wire's rest."""
        bases = round.snapshot
        if sums.own is not None:
            # A site that has recovered since it sent its change no longer has that change in its weights.
            sent = {name: own if round.unshared else own.zero_() for name, own in sums.own.items()}
            bases = {name: subtract(self.outer.rounded(self.views[name]), own, own) for name, own in sent.items()}
        self.outer.step(totals, tally.contributing, self._settings if tally.training else None)

        has_stepped = self.schedule.unshared[round.fragment] == STEPS
        is_added = has_stepped or sums.own is not None
        values = {name: self.outer.weights[name] for name in round.snapshot}
        for name, then in round.snapshot.items():
            view = self.views[name]
            if view.is_buffer and has_stepped:
                values[name] = merged_buffer(values[name], then, self.views.read([name])[name])
            elif not view.is_buffer and is_added:
                values[name] = subtract(self.outer.rounded(view), bases[name], sums.changes[name])
        self.views.write(values, lambda view: is_added and not view.is_buffer)

    def keep_own_weights(self) -> None:
        """For a site that finishes alone, the mean of all sites' weights is its own."""
        if self.is_sound():
            self._take(list(self.outer.weights))
        else:
            self.recover()

    def end(self) -> None:
        self.views.write(self.outer.weights)
        self.schedule = Schedule([NOTHING] * self._settings.fragments)
