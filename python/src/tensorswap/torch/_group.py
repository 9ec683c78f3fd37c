"""Training in a group. docs/guides/python-training.md describes the calls."""

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Literal, overload

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._bridge import Bridge
from .._errors import TensorSwapError
from ._group_buckets import Buckets
from ._group_gradients import Gradients, Scope
from ._group_membership import Membership
from ._group_operands import Tensors, by_name, storages_of
from ._group_ranks import Ranks
from ._group_reducer import Reducer
from ._group_roster import Roster
from ._group_rounds import Op, Result, RoundOptions, Rounds, Wire
from ._group_shards import check_reducible, shards_of
from ._group_site import Site
from ._group_state import Holder
from ._group_sync import StateSync, Synced, count_rounds


class Work:
    """A round that is under way. Its tensors get their results when it commits, so do not use them until then."""

    def __init__(self, group: "Group", outcome: Future[Result]) -> None:
        self._group = group
        self._outcome = outcome

    def is_completed(self) -> bool:
        """Returns whether the round has committed or failed, without waiting.

        Example:
            work = group.all_reduce(torch.ones(4), async_op=True)
            print(work.is_completed())
        """
        return self._outcome.done()

    def wait(self) -> Result:
        """Waits until the results are in place, or raises the round's error.

        Example:
            counts = torch.ones(4)
            work = group.all_reduce(counts, async_op=True)
            print(work.wait().round, counts)
        """
        return self._group._wait(self._outcome)


class Group(Membership):
    """One worker's membership of a group, from `join`. The end of a `with` block leaves the group.

    Every worker must make the same calls in the same order. A call with a bad argument fails that round for all.
    """

    def __init__(self, bridge: Bridge, joined: Mapping[str, Any], site: Site, ranks: Ranks | None) -> None:
        rounds = Rounds(bridge, joined["handle"], Roster(**joined["roster"]))
        super().__init__(bridge, joined["handle"], rounds, site, ranks)
        self._buckets = Buckets(Reducer(self))
        self._scopes = WeakIdKeyDictionary()
        self._scope_numbers = itertools.count()
        self._has_synced = False
        self._async_writes: list[tuple[Future[Result], set[int]]] = []

    @property
    def rank(self) -> int:
        """This worker's place among the members of the last round or sync that it has waited for, from 0.

        Before the first, it counts those that had joined when `join` returned, and a joiner comes last.
        """
        return self._rounds.roster.rank

    @property
    def size(self) -> int:
        """How many members `rank` counts. A site is one."""
        return len(self._rounds.roster.ids)

    @property
    def last_round(self) -> Result | None:
        """The last round that committed, with its metrics. `all_gather` and the DDP hook give theirs only here."""
        return self._rounds.last_result

    @overload
    def all_reduce(
        self,
        tensors: Tensors,
        op: Op = ...,
        weight: float = ...,
        wire: Wire = ...,
        async_op: Literal[False] = ...,
        *,
        step: int | None = ...,
    ) -> Result: ...
    @overload
    def all_reduce(
        self,
        tensors: Tensors,
        op: Op = ...,
        weight: float = ...,
        wire: Wire = ...,
        *,
        async_op: Literal[True],
        step: int | None = ...,
    ) -> Work: ...
    def all_reduce(
        self,
        tensors: Tensors,
        op: Op = "sum",
        weight: float = 1,
        wire: Wire = "exact",
        async_op: bool = False,
        *,
        step: int | None = None,
    ) -> Result | Work:
        """Combines a tensor or a dict of tensors over all workers, in place, with "sum", "mean", "max" or "min".

        This worker's inputs are multiplied by `weight`, and `mean` divides by the sum of all weights. `wire="bf16"`
        halves the bytes of float32, and `"int8"` quarters them. If workers give different values of `step`, all get an
        error. With `async_op`, the call returns a `Work` at once. A round that fails leaves the tensors as they were.
        float64, int32 and int64 travel exactly on any wire. Integers have no mean, and a sum that overflows fails.

        Example:
            loss = torch.tensor([0.25])
            result = group.all_reduce(loss, op="mean")
            print(f"{loss.item()} over {len(result.contributors)} workers")
        """
        with self._taking_turn():
            named = by_name("all_reduce", tensors)
            check_reducible(self._site, named, op, weight, wire)
            scope: str | Literal[False] = "" if isinstance(tensors, Mapping) else False
            shards, shardings = shards_of(self._site, named)
            if not async_op:
                self._await_writes_to(shards)
            outcome = self._rounds.start(shards, RoundOptions(op, weight, wire, step, scope, shardings=shardings))
        if async_op:
            unfinished = [each for each in self._async_writes if not each[0].done()]
            self._async_writes = [*unfinished, (outcome, storages_of(shards))]
        work = Work(self, outcome)
        return work if async_op else work.wait()

    def broadcast(self, tensors: Tensors, src: int = 0, *, step: int | None = None) -> Result:
        """Gives every worker the values of the one whose rank is `src`, in place. Tensors may be of any dtype.

        If that worker has left since `rank` was last set, the round fails for all.

        Example:
            seed = torch.randint(2**62, ())
            group.broadcast(seed, src=0)
        """
        with self._taking_turn():
            shards, shardings = shards_of(self._site, by_name("broadcast", tensors))
            self._await_writes_to(shards)
            outcome = self._rounds.broadcast(shards, src, step, shardings)
        return self._wait(outcome)

    @overload
    def all_gather(self, tensors: torch.Tensor, *, step: int | None = ...) -> list[torch.Tensor]: ...
    @overload
    def all_gather(
        self, tensors: Mapping[str, torch.Tensor], *, step: int | None = ...
    ) -> list[dict[str, torch.Tensor]]: ...
    def all_gather(
        self, tensors: Tensors, *, step: int | None = None
    ) -> list[torch.Tensor] | list[dict[str, torch.Tensor]]:
        """Returns each worker's tensor, or dict of them, in rank order and on the device of this worker's.

        They may be of any dtype, and must have the same shape on all workers.

        Example:
            losses = group.all_gather(torch.tensor(0.25))
            print(torch.stack(losses).max())
        """
        with self._taking_turn():
            named = by_name("all_gather", tensors)
            self._await_writes_to(named)
            outcome = self._rounds.gather(named, step)
        gathered = self._wait(outcome).tensors
        return [each["tensor"] for each in gathered] if isinstance(tensors, torch.Tensor) else gathered

    def barrier(self, *, step: int | None = None) -> Result:
        """Returns once every worker has called it. It is a round with no tensors.

        Example:
            group.barrier()
            print(f"worker {group.rank} of {group.size}")
        """
        with self._taking_turn():
            outcome = self._rounds.barrier(step)
        return self._wait(outcome)

    def all_reduce_grads(
        self, model: torch.nn.Module, weight: float = 1, wire: Wire = "exact", *, step: int | None = None
    ) -> Result:
        """Replaces the model's gradients with their weighted mean over all workers, in one round.

        A missing gradient counts as zero, and stays None if it is missing for all. A site's weight is the sum of its
        ranks' weights. The other arguments are as for `all_reduce`.

        Example:
            model(inputs).sum().backward()
            group.all_reduce_grads(model, weight=len(inputs))
            optimizer.step()
        """
        with self._site.together():
            with self._taking_turn():
                scope = self._scope_of(model)
                gradients = Gradients(self._site, model, weight, self._rounds.fingerprints, scope)
                shardings, generation = gradients.shardings, gradients.generation
                terms = RoundOptions(
                    "mean", gradients.weight, wire, step, scope.name, shardings=shardings, generation=generation
                )
                outcome = self._rounds.start(gradients.tensors, terms, list(gradients.parameters.values()))
            result = self._wait(outcome)
            with self._leaving_if_interrupted():
                gradients.finish(wire)
        return result

    def sync_state(self, *holders: Holder) -> bool:
        """Makes the founders' states equal, and lets waiting workers in. Every worker calls it before each step.

        A holder is a dict, or has `state_dict` and `load_state_dict`, as models, optimizers and schedulers do. It
        returns whether this worker's holders now have another worker's state.

        Example:
            progress = {"step": 0}
            if group.sync_state(model, optimizer, progress):
                print(f"took the group's state at step {progress['step']}")
        """
        return self._sync(holders).has_taken

    def leave(self) -> None:
        """Leaves the group, once the calls that are under way have finished. The others count it as no failure.

        Example:
            group.all_reduce(torch.ones(4), async_op=True)
            group.leave()  # that round still counts this worker
        """
        self._leave()

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.leave()
        self._close()

    def _scope_of(self, model: torch.nn.Module) -> Scope:
        if not isinstance(model, torch.nn.Module):
            raise TensorSwapError("BAD_ARGUMENT", f"all_reduce_grads takes a module, not {type(model).__name__}")
        scope: Scope = self._scopes.setdefault(model, Scope(f"model {next(self._scope_numbers)}"))
        return scope

    def _await_writes_to(self, named: Mapping[str, torch.Tensor]) -> None:
        """Otherwise each worker's timing would decide whether a call reads an async round's inputs or its results."""
        for outcome, storages in self._async_writes:
            if not outcome.done() and not storages.isdisjoint(storages_of(named)):
                # A round's error is for whoever waits for that round.
                with suppress(TensorSwapError):
                    self._bridge.wait(outcome)

    def _sync(
        self,
        holders: Sequence[Holder],
        compared: Sequence[Holder] | None = None,
        rank: int | None = None,
        must_compare: bool = False,
    ) -> Synced:
        """With `compared`, the other holders may rightly differ between members, so no parameter is sampled."""
        sync = StateSync(self._bridge, self._site, holders, holders if compared is None else compared, rank)
        try:
            with self._site.together():
                with self._taking_turn(is_sync=True):
                    sync.prepare(is_first=not self._has_synced or must_compare)
                with self._leaving_if_interrupted():
                    self._finish_rounds()
                    synced = sync.run(self._worker, must_compare)
                    self._rounds.roster.follow(sync.outcome["contributors"], sync.outcome["round"], is_sync=True)
                    rounds, is_fresh = sync.outcome["totalRounds"], synced.has_compared or synced.has_admitted
                    self._rounds.fingerprints.sample(holders if compared is None else (), rounds, is_fresh)
        except TensorSwapError:
            if "lengths" in sync.outcome:
                # The others count it as a member by now, and it must not train from the wrong state.
                self._leave()
            raise
        self._has_synced = True
        self._rounds.round_count.rounds = rounds
        count_rounds(holders, self._rounds.round_count)
        if synced.has_admitted:
            self._buckets.forget_agreements()
        return synced
