"""The seeded fault run of DiLoCo, which docs/contributing/faults.md describes."""

import itertools
import os
import random
from collections import Counter, defaultdict

import pytest
from diloco_fault_run import MARKS, FaultRun, InnerStep, OuterStep, entry_of
from diloco_kills import PARTS, PLACES, plan_of
from site_support import Sites

KINDS = ["fsdp", "ddp"]
SEEDS = 50
CI_RUNS = [("fsdp", 3), ("ddp", 4)]
RUNS = [(kind, seed) for seed in range(SEEDS) for kind in KINDS] if os.environ.get("LONG_TESTS") else CI_RUNS


def reports_of(rank, kind):
    return {each.number: each for each in rank.reports if isinstance(each, kind)}


def assert_one_value(what, rows):
    """Each row is a key, who reported it, and a value."""
    seen = defaultdict(dict)
    for key, who, value in rows:
        seen[key][who] = value
    for key, values in seen.items():
        assert len(set(values.values())) == 1, f"{what} differ at {key}: {values}"


def check_outer_steps(run):
    """A site that was killed counts too, for as long as it lived."""
    steps = [
        (shard, rank.name, step)
        for site in run.started
        for shard, rank in enumerate(site.ranks)
        for step in reports_of(rank, OuterStep).values()
    ]
    assert_one_value("the outer weights", [((step.number, shard), who, step.weights) for shard, who, step in steps])
    assert_one_value("the contributors", [(step.number, who, step.contributors) for _, who, step in steps])
    assert all(step.is_finite for *_, step in steps)
    last = max(step.number for *_, step in steps)
    for rank in (rank for site in run.live for rank in site.ranks):
        numbers = [each.number for each in rank.reports if isinstance(each, OuterStep)]
        assert numbers == list(range(numbers[0], last + 1)), f"{rank.name} has missed or repeated an outer step"


def check_inner_steps(run, kind):
    everyone = []
    for site in run.started:
        steps = [(rank.name, step) for rank in site.ranks for step in reports_of(rank, InnerStep).values()]
        if kind == "ddp":
            assert_one_value("the replicas", [(step.number, who, step.weights) for who, step in steps if step.weights])
        if site not in run.live:
            # A step whose round fails still returns, and the next forward pass raises the error.
            last = max((step.number for _, step in steps), default=0)
            steps = [(who, step) for who, step in steps if step.number < last]
        assert_one_value("rank and size", [(step.number, who, (step.rank, step.size)) for who, step in steps])
        everyone += steps
    # A joiner takes up the others' schedule at the same step.
    assert_one_value("the counts of outer steps", [(step.number, who, step.outer_steps) for who, step in everyone])


def check_end(run, kind):
    ends = [(shard, rank) for site in run.live for shard, rank in enumerate(site.ranks)]
    assert_one_value("the models", [(kind == "fsdp" and shard, rank.name, rank.value[0]) for shard, rank in ends])
    assert all(rank.value[1] for _, rank in ends), "the model is not finite"


def check_contributions(run, plan):
    witness = run.live[0].ranks[0]
    steps = list(reports_of(witness, OuterStep).values())
    before_closing = [each for each in witness.reports[: witness.reports.index("closing")] if each in steps]
    whole = [site for site in run.started if "closing" in site.ranks[0].reports]
    assert len(whole) == before_closing[-1].changes == 3, "a site no longer gives its changes"
    assert set(before_closing[-1].contributors) == {entry_of(site)[1] for site in whole}
    # Only the rejoined site's loss moves its mark, and no site's moves the last one.
    assert steps[-1].marks[MARKS - 1] == 0
    # The sparse wire may hold one element back until the closing rounds, which a site that is killed there never sends.
    if plan.wire != "sparse" or run.started[-1] in run.live:
        assert steps[-1].marks[len(run.started) - 1] > 0
    if any("poisoned" in rank.reports for site in whole for rank in site.ranks):
        assert any(step.changes < len(step.contributors) for step in steps), "no site was left out"


@pytest.fixture(scope="module")
def places():
    return {}


@pytest.mark.parametrize(("kind", "seed"), RUNS)
def test_sites_agree_through_a_kill_and_a_rejoin(kind, seed, places):
    chance = random.Random(f"{kind} {seed}")
    plan = plan_of(kind, chance, seed)
    print(plan)
    with Sites() as sites:
        run = FaultRun(sites, plan, chance)
        run.run()
        print("the kills fell", run.places)
        check_outer_steps(run)
        check_inner_steps(run, kind)
        check_end(run, kind)
        check_contributions(run, plan)
    places[kind, seed] = [(place, plan.part) for place in run.places]


def test_kills_fell_in_every_place(places, capsys):
    if len(places) < len(KINDS) * SEEDS:
        pytest.skip("it counts the kills of all the seeds")
    counts = Counter((kind, *kill) for (kind, _), kills in places.items() for kill in kills)
    columns = list(itertools.product(KINDS, PARTS))
    with capsys.disabled():
        print("\n" + " " * 34 + "".join(f"{kind} {part}".rjust(11) for kind, part in columns))
        for place in PLACES:
            print(place.ljust(34) + "".join(str(counts[kind, place, part]).rjust(11) for kind, part in columns))
    missed = [(kind, at) for kind in KINDS for at in PLACES if not any(counts[kind, at, part] for part in PARTS)]
    assert not missed
