"""What a seed of the DiLoCo fault run chooses, how a kill is aimed, and where it really fell."""

import json
import math
import random
from dataclasses import dataclass
from pathlib import Path

from diloco_job import WIRES

TRIPWIRE_COMMAND = Path(__file__).parent / "tripwire/command.js"
# Their counts have no common factor, so every 24 seeds in a row try each pair.
MOMENTS = ["pause", "timer", "round", "votes", "giving", "taking", "closing", "commit"]
PARTS = ["site", "rank", "node"]
PLACES = [
    "between rounds",
    "in mid-round",
    "between the shards' votes",
    "after the votes",
    "giving a state",
    "taking a state",
    "in the last rounds",
    "on the leader",
]
_LINGER_MS = 100


@dataclass(frozen=True)
class Plan:
    kind: str
    moment: str
    part: str
    victim: int
    """A rank in the group. Rank 0 is the leader and the donor."""
    wire: str
    options: dict
    """The arguments of `DiLoCo`."""
    width: int
    nan: tuple[int, int, int] | None
    """The founder, the rank in it, and the step at which a gradient there is NaN."""
    min_workers: int
    """With 3, the survivors cannot merge a round until the victim is back."""


def plan_of(kind, chance: random.Random, seed):
    moment, part = MOMENTS[seed % len(MOMENTS)], PARTS[seed % len(PARTS)]
    wire, fragments = chance.choice(list(WIRES)), chance.randint(1, 3)
    every = chance.randint(max(2, fragments), 4)
    delay = chance.choice([0, 1, chance.randint(2, every)])
    options = {"every": every, "fragments": fragments, "delay": delay, **WIRES[wire]}
    if wire == "sparse":
        options["density"] = chance.choice([0.02, 0.1, 0.5])
    nan = (chance.randrange(2), chance.randrange(2), chance.randrange(2 * every)) if chance.random() < 0.3 else None
    # The wide model's rounds have several chunks.
    victim, width = chance.randrange(3), chance.choice([23, 23, 401])
    min_workers = 2 if moment in ("giving", "taking", "closing") else chance.choice([2, 2, 3])
    return Plan(kind, moment, part, victim, wire, options, width, nan, min_workers)


class Tripwires:
    """The logs and traps of one site's Node children. tripwire/thread.js is the other end."""

    def __init__(self, folder, site):
        self.paths = [folder / f"{rank.name}.tripwire" for rank in site.ranks]
        self._site = site
        self._killed_at = None

    def pids_of(self, part, chance):
        rank, node = chance.choice(self._site.ranks).pids()
        whole = [pid for each in self._site.ranks for pid in each.pids()]
        return {"site": whole, "rank": [rank], "node": [node]}[part]

    def set_trap(self, moment, pids, chance):
        """The site must be paused."""
        shard = chance.randrange(2)
        last = max((step for log in self._logs() for _, _, step in log), default=0)
        # A paused site may have made calls that its children have yet to begin, and the shards must agree on the step.
        step = last + chance.randint(3, 4)
        if moment == "votes":
            self._write(1 - shard, fromStep=step, withholds=chance.choice([["vote"], ["chunk", "vote"]]))
            trap = {"events": ["vote"], "fromStep": step, "lingerMs": _LINGER_MS}
        elif moment == "round":
            trap = {"events": ["frame", "commit"], "fromStep": step, "skip": chance.randrange(4)}
        elif moment == "commit":
            trap = {"events": ["commit"], "fromStep": step}
        elif moment == "closing":
            trap = {"events": ["frame", "commit"], "fromStep": last + 1, "skip": chance.randrange(4)}
        else:
            # While it lingers, the other shard's state arrives whole.
            trap = {"events": [moment], "fromStep": 0, "skip": chance.randrange(3)}
            trap |= {"lingerMs": chance.choice([0, _LINGER_MS]), "withholdsOnceSprung": ["state"]}
        self._write(shard, pids=pids, **trap)

    def note_kill(self, nanoseconds):
        self._killed_at = nanoseconds

    def killed_at(self):
        sprung = (time for log in self._logs() for time, event, _ in log if event == "kill")
        return self._killed_at or next(sprung, None)

    def place_of_kill(self):
        """What the site's seats were doing, by their own logs."""
        end = self.killed_at() or math.inf
        shards = [[(event, step) for time, event, step in log if time < end] for log in self._logs()]
        # A step is over once both shards have heard of its commit.
        decided = min(max((step for event, step in log if event == "commit"), default=-1) for log in shards)
        step = min((step for log in shards for _, step in log if step > decided), default=None)
        seen = [{event for event, at in log if at == step} for log in shards]
        for event in ("giving", "taking"):
            if any(logged == event and at > decided for log in shards for logged, at in log):
                return f"{event} a state"
        if not any("begin" in events for events in seen):
            return "between rounds"
        votes = sum("vote" in events and "withhold" not in events for events in seen)
        return ["in mid-round", "between the shards' votes", "after the votes"][votes]

    def _write(self, shard, **trap):
        unfinished = self.paths[shard].with_suffix(".part")
        unfinished.write_text(json.dumps({"events": [], "withholds": [], **trap}))
        unfinished.rename(f"{self.paths[shard]}.json")

    def _logs(self):
        files = [Path(f"{path}.log") for path in self.paths]
        texts = [file.read_text() if file.exists() else "" for file in files]
        # The last piece is empty, or else a line that is being written.
        lines = [map(str.split, text.split("\n")[:-1]) for text in texts]
        return [[(int(time), event, int(step)) for time, event, step in each] for each in lines]
