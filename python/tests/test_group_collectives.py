import json
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from group_support import Processes, failure, seeded, together
from site_support import Sites, join, results_of

pytestmark = pytest.mark.filterwarnings("ignore:running more slowly")

RANKS = range(3)


@pytest.fixture(scope="module")
def processes():
    with Processes() as processes:
        yield processes


@pytest.fixture(scope="module")
def founding(processes):
    """Three founders in rank order, of which the second has no addon, with their places before and after a gather."""
    ticket = processes.group("--min-workers", 1)
    groups = [processes.join(ticket)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORSWAP_NATIVE", "0")
        groups.append(processes.join(ticket))
    groups.append(processes.join(ticket))
    before = places_of(groups)
    return groups, before, together(lambda group: group.all_gather(torch.full((5000,), group.rank)), groups)


@pytest.fixture
def trio(founding):
    return founding[0]


def places_of(groups):
    return [(group.rank, group.size) for group in groups]


def bytes_of(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def test_a_gather_has_room_for_founders_that_came_later(founding):
    groups, before, gathered = founding
    assert (before, places_of(groups)) == ([(0, 1), (1, 2), (2, 3)], [(0, 3), (1, 3), (2, 3)])
    for each in gathered:
        assert [tensor.tolist() for tensor in each] == [[rank] * 5000 for rank in RANKS]


def test_gives_what_gloo_gives(trio, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()

    def compare(group):
        gloo = dist.ProcessGroupGloo(store, group.rank, group.size, timedelta(seconds=60))
        # Whole numbers, so that the order of a sum does not matter.
        values = (20 * seeded(group.rank, 40_001)).round()
        own = {str(dtype): values.to(dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int32)}
        own |= {"long": values.long() * 2**54 + group.rank, "double": values.double() * (1 + 2**-40)}
        for op in ("sum", "max", "min"):
            ours, theirs = ({name: tensor.clone() for name, tensor in own.items()} for _ in range(2))
            group.all_reduce(ours, op)
            for tensor in theirs.values():
                gloo.allreduce(tensor, getattr(dist.ReduceOp, op.upper())).wait()
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        theirs = [torch.empty_like(values) for _ in RANKS]
        gloo.allgather(theirs, values).wait()
        torch.testing.assert_close(group.all_gather(values), theirs, rtol=0, atol=0)
        ours = values.clone()
        group.broadcast(ours, src=2)
        gloo.broadcast(values, 2).wait()
        assert ours.equal(values)
        return gloo

    together(compare, trio)


def test_moves_any_dtype_byte_for_byte(trio):
    def tensors(rank):
        noise = torch.randint(256, (64, 4096), dtype=torch.uint8, generator=torch.Generator().manual_seed(rank))
        dtypes = [torch.uint8, torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.complex128]
        return {
            **{str(dtype): noise.clone().view(dtype)[:, ::2].t() for dtype in dtypes},
            "bool": noise[0] > 127,
            "parameter": torch.nn.Parameter(seeded(rank)),
            "empty": torch.empty(0, 3),
        }

    def described(named):
        return [(name, tensor.dtype, tensor.shape, bytes_of(tensor)) for name, tensor in named.items()]

    own = [tensors(rank) for rank in RANKS]
    expected = [described(each) for each in own]
    for gathered in together(lambda group, each: group.all_gather(each, step=torch.tensor(3)), trio, own):
        assert [described(each) for each in gathered] == expected
    together(lambda group, each: group.broadcast(each, src=1), trio, own)
    assert [described(each) for each in own] == [expected[1]] * 3


def test_takes_nothing_at_all(trio):
    def run(group):
        empty = torch.empty(0, dtype=torch.int64)
        results = [group.broadcast({}), group.broadcast(empty), group.all_reduce({}), group.all_reduce(empty, "max")]
        assert [result.round - results[0].round for result in results] == [0, 1, 2, 3]
        return group.all_gather({}), [tensor.shape for tensor in group.all_gather(empty)]

    assert together(run, trio) == [([{}] * 3, [(0,)] * 3)] * 3


@pytest.mark.parametrize("wire", ["bf16", "int8"])
def test_counts_travel_exactly_beside_a_narrow_wire(trio, wire):
    def run(group):
        own = {"a": torch.tensor(2**60 + 1), "b": torch.ones(300), "c": torch.tensor(1 + 2**-50, dtype=torch.float64)}
        group.all_reduce(own, weight=min(1, group.rank), wire=wire)
        return own["a"].item(), own["b"][-1].item(), own["c"].item()

    assert together(run, trio) == [(2**61 + 2, pytest.approx(2), 2 + 2**-49)] * 3


@pytest.mark.parametrize(
    ("odd", "usual", "says"),
    [
        (lambda g, t: g.all_reduce(t), lambda g, t: g.all_reduce(t), "overflows I64"),
        (lambda g, t: g.all_reduce(t, "mean"), lambda g, t: g.all_reduce(t, "max"), "cannot hold a mean"),
        (lambda g, t: g.broadcast(t, src=1), lambda g, t: g.broadcast(t), "src is"),
        (lambda g, t: g.broadcast(t, src=3), lambda g, t: g.broadcast(t), "src must be a rank from 0 to 2, not 3"),
        (lambda g, t: g.broadcast(t[:1].expand(2)), lambda g, t: g.broadcast(t), "is expanded"),
        (lambda g, t: g.all_gather(t[:1]), lambda g, t: g.all_gather(t), "I64 [1]"),
        (lambda g, t: g.all_gather([t]), lambda g, t: g.all_gather(t), "all_gather takes a tensor or a dict"),
        (lambda g, _: g.barrier(), lambda g, t: g.broadcast(t), "barrier on"),
        (lambda g, _: g.barrier(step=1), lambda g, _: g.barrier(step=2), "step is"),
    ],
)
def test_a_failed_call_fails_for_all_and_changes_nothing(trio, odd, usual, says):
    def run(group):
        tensor = torch.tensor([2**62, group.rank])
        error = failure(odd if group.rank == 2 else usual, group, tensor)
        assert says in error.message
        assert tensor.tolist() == [2**62, group.rank]
        return group.barrier().round

    assert len(set(together(run, trio))) == 1


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda group, view: group.broadcast(view) and view, [6]),
        (lambda group, view: group.all_reduce(view) and view, [18]),
        (lambda group, view: torch.cat(group.all_gather(view)), [6, 6, 6]),
    ],
)
def test_a_call_sees_the_result_of_an_earlier_async_call(trio, call, expected):
    def run(group):
        tensor = torch.full((2,), group.rank + 1)
        time.sleep(0.1 * (group.rank == 2))
        group.all_reduce(tensor, async_op=True)
        return call(group, tensor[1:]).tolist()

    assert together(run, trio) == [expected] * 3


def test_ranks_change_only_where_the_program_waits(trio):
    first, *rest = trio
    first.leave()
    for error in together(lambda group: failure(group.broadcast, torch.ones(2)), rest):
        assert (error.code, "of rank 0, has left" in error.message) == ("WORKER_LOST", True)
    works = [group.all_reduce(torch.ones(2), async_op=True) for group in rest]
    for group in rest:
        group._rounds.last.result()
    assert places_of(rest) == [(1, 3), (2, 3)]
    for work in works:
        work.wait()
    assert places_of(rest) == [(0, 2), (1, 2)]


def test_a_node_worker_and_a_python_worker_share_a_group(processes):
    ticket = processes.group("--min-workers", 2)
    node = processes.start("node", Path(__file__).with_name("collectives_worker.mjs"), ticket)
    group = processes.join(ticket)
    group.barrier(step=1)
    rank = group.rank
    sent = torch.tensor([9, 8], dtype=torch.uint8)
    group.broadcast(sent, src=rank, step=2)
    gathered = group.all_gather(torch.tensor([-1, rank], dtype=torch.int32))
    sums = {"count": torch.tensor([1]), "fine": torch.ones(1, dtype=torch.float64), "w": torch.ones(1)}
    group.all_reduce(sums, wire="bf16")
    most = torch.tensor([0.0, 4])
    group.all_reduce(most, "max")
    tensors = [sent, *gathered, *sums.values(), most]
    assert (gathered[1 - rank].tolist(), most.tolist()) == ([7, 1 - rank], [0, 5])
    assert [tensor.item() for tensor in sums.values()] == [2**60 + 1, 1 + 2**-40, 2]
    expected = {"rank": 1 - rank, "size": 2, "hex": [bytes_of(tensor).hex() for tensor in tensors]}
    assert json.loads(node.stdout.readline()) == expected


def exchange_as_a_site(ticket):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    shard = dist.get_rank()
    with join(ticket) as group:
        group.barrier()
        # The second rank's shard is empty.
        local = torch.full((1 - shard, 3), 10 + group.rank)
        whole = DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Shard(0)], shape=(1, 3), stride=(3, 1))
        own = torch.tensor([group.rank, shard])
        gathered = group.all_gather(own)
        group.broadcast({"whole": whole, "own": own}, src=1)
        # Only one shard overflows.
        error = failure(group.all_reduce, torch.tensor(2**62 * shard))
        found = [each.tolist() for each in (*gathered, own, whole.full_tensor())]
        return group.rank, group.size, found, "overflows I64" in error.message


def test_each_rank_of_a_site_exchanges_its_own_shard():
    with Sites() as sites:
        ticket = sites.group("--min-workers", 2)
        results = sorted(results_of(*(sites.site(ranks=2).run(exchange_as_a_site, ticket) for _ in range(2))))
    assert results == [
        [(rank, 2, [[0, shard], [1, shard], [1, shard], [[11] * 3]], True) for shard in range(2)] for rank in range(2)
    ]
