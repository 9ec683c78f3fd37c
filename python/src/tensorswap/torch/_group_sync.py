"""One `sync_state`: describing this worker's state, giving it, or taking another's, as the group asks."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._bridge import Bridge
from .._errors import TensorSwapError
from ._group_holders import Path, parameters_of, parts_of
from ._group_loading import layout_of, load
from ._group_sharding import check_meshes, local_of, reshard
from ._group_site import Site
from ._group_staging import Staging, lay_out
from ._group_state import Holder, check_holders, fingerprint_of, leaves_of, pack, spelled, unpack

SyncStep = dict[str, Any]
"""The bridge's answer to each call of a sync: what it `needs` next, or else the outcome."""


@dataclass
class RoundCount:
    """How many committed rounds are behind a worker's state, counting those of groups that were lost."""

    rounds: int = 0


# A worker that joins again has a new child, so its count is kept here, with the model that the rounds went into.
_round_counts = WeakIdKeyDictionary()


def _anchor_of(values: Iterable[Any]) -> object | None:
    """The first model, optimizer or tensor of a state. A dict cannot be a weak key."""
    for value in values:
        anchor = _anchor_of(value.values()) if isinstance(value, Mapping) else value
        if (isinstance(anchor, torch.Tensor) or hasattr(anchor, "state_dict")) and type(anchor).__weakrefoffset__:
            return anchor
    return None


def count_rounds(holders: Sequence[Holder], round_count: RoundCount) -> None:
    if (anchor := _anchor_of(holders)) is not None:
        _round_counts[anchor] = round_count


def _rounds_behind(holders: Sequence[Holder]) -> int:
    anchor = _anchor_of(holders)
    return 0 if anchor is None else int(_round_counts.get(anchor, RoundCount()).rounds)


def _steps_of(leaves: Mapping[Path, Any]) -> list[float]:
    """How often an optimizer has stepped, and the highest other counter of steps. Not every optimizer keeps a count."""
    of_optimizer, other = 0.0, 0.0
    for path, leaf in leaves.items():
        leaf = local_of(leaf) if isinstance(leaf, torch.Tensor) else leaf
        is_number = isinstance(leaf, int | float) or (isinstance(leaf, torch.Tensor) and leaf.numel() == 1)
        count = float(leaf) if is_number and path[-1] in ("step", "last_epoch") else 0.0
        count = count if math.isfinite(count) else 0.0
        if len(path) > 3 and path[-3] == "state" and isinstance(path[-2], int):
            of_optimizer = max(of_optimizer, count, 0.0 if leaf is None else 1.0)
        else:
            other = max(other, count)
    return [of_optimizer, other]


def _hash(items: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(items, sort_keys=True).encode()).hexdigest()


def _weights_of(holders: Sequence[Holder], has_trained: bool) -> dict[str, Any]:
    """Facts that keep a diverged worker from giving its state. Parameters are compared only after some training."""
    parameters = parameters_of(holders)
    facts: dict[str, Any] = {"isFinite": all(bool(local_of(each).isfinite().all()) for each in parameters)}
    if has_trained and parameters:
        facts["weights"] = hashlib.sha256("".join(sorted(map(fingerprint_of, parameters))).encode()).hexdigest()
    return facts


def message_of(error: Exception) -> str:
    return error.message if isinstance(error, TensorSwapError) else repr(error)


@dataclass(frozen=True)
class Synced:
    """What a sync did. It is the same on all ranks of a site."""

    has_taken: bool
    has_compared: bool
    has_admitted: bool


class StateSync:
    """All `holders` are given to a worker that needs a state, but the members compare only those in `compared`.

    `rank` is the one that this worker had in an earlier run, if it is to have it again.
    """

    def __init__(
        self, bridge: Bridge, site: Site, holders: Sequence[Holder], compared: Sequence[Holder], rank: int | None
    ) -> None:
        self.outcome: SyncStep = {}
        self._bridge = bridge
        self._site = site
        self._holders = holders
        self._compared = compared
        self._rank = rank

    def prepare(self, is_first: bool) -> None:
        check_holders(self._holders)
        for _, part in parts_of(self._holders):
            if isinstance(part, torch.nn.Module):
                reshard(part)
        if is_first:
            # A joiner hears of holders that no state could fit before it has waited to be let in.
            layout_of(self._holders, self._site)
        self._site.agree({"the call": "sync_state"})

    def run(self, worker: int, must_compare: bool) -> Synced:
        """With `must_compare`, which all members give alike, they compare even states that they believe equal."""
        turn: SyncStep = self._bridge.call("group.sync", worker=worker, compare=must_compare or None)
        sync, has_compared = turn.get("handle"), turn.get("needs") == "summary"
        try:
            while sync is not None and "needs" in turn:
                turn = self._give_summary(sync) if turn["needs"] == "summary" else self._give_state(sync)
            self.outcome = turn
            if sync is not None and "lengths" in turn:
                self._take_state(sync, turn["lengths"])
        finally:
            if sync is not None:
                self._bridge.release(sync)
        return Synced("lengths" in turn, has_compared, bool(turn.get("hasAdmitted")))

    def _give_summary(self, sync: int) -> SyncStep:
        try:
            leaves = leaves_of(self._compared)
            named = {spelled(path): leaf for path, leaf in leaves.items()}
            if not self._site.is_given:
                check_meshes(self._site, named)
            layout = layout_of(self._holders, self._site)
            digest = _hash({name: fingerprint_of(leaf) for name, leaf in named.items()} | {"layout": _hash(layout)})
            rounds = _rounds_behind(self._holders)
            summary = {"digest": digest, "layout": _hash(layout), "rounds": rounds, "steps": _steps_of(leaves)}
            summary |= {"rank": self._rank, **_weights_of(self._compared, rounds > 0)}
        except Exception as error:
            summary = {"failure": message_of(error)}
        return dict(self._bridge.call("group.summary", sync=sync, **summary))

    def _give_state(self, sync: int) -> SyncStep:
        staging = None
        try:
            try:
                tensors = pack(self._holders, layout_of(self._holders, self._site), self._site.id)
                spans, size = lay_out(tensor.nbytes for tensor in tensors)
                staging = Staging(self._bridge, size)
                staging.put(tensors, spans)
                answer = {"staging": staging.handle, "spans": spans}
            except Exception as error:
                answer = {"failure": message_of(error)}
            return dict(self._bridge.call("group.state", sync=sync, **answer))
        finally:
            if staging is not None:
                staging.close()

    def _take_state(self, sync: int, lengths: list[int]) -> None:
        if not lengths:
            raise TensorSwapError("UNSUPPORTED_FORMAT", "the state that came is not from Python's sync_state")
        spans, size = lay_out(lengths)
        with closing(Staging(self._bridge, size)) as staging:
            self._bridge.call("group.take", sync=sync, staging=staging.handle, spans=spans)
            self._bridge.release(sync)
            came = unpack([staging.bytes_at(span) for span in spans])
        load(self._holders, came, self._site)
