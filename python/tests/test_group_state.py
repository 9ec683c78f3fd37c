"""sync_state among real workers. test_group_loading.py has the kinds of state that do and do not fit."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from group_support import Processes, failure, seeded, together

pytestmark = pytest.mark.filterwarnings("ignore:running more slowly")


@pytest.fixture
def processes():
    with Processes() as processes:
        yield processes


def trainee(seed, steps=0, dtype=torch.float32):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(100, 200), torch.nn.BatchNorm1d(200)).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 * seed)
    for _ in range(steps):
        model(seeded(seed, 8, 100)).square().sum().backward()
        optimizer.step()
    return model, optimizer


def assert_alike(*trainees):
    first, *others = [[model.state_dict(), optimizer.state_dict()["state"]] for model, optimizer in trainees]
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def sync(groups, trainees):
    return together(lambda group, holders: group.sync_state(*holders), groups, trainees)


def step(group, holders, seed):
    model, optimizer = holders
    optimizer.zero_grad()
    model(seeded(seed, 8, 100)).square().sum().backward()
    group.all_reduce_grads(model)
    optimizer.step()


def test_founders_take_the_state_that_has_come_furthest_and_later_keep_their_buffers(processes):
    groups, trainees = processes.founders(2), [trainee(1, steps=1), trainee(2, steps=2)]
    assert sync(groups, trainees) == [True, False]
    assert_alike(*trainees, trainee(2, steps=2))
    together(step, groups, trainees, [3, 4])
    assert sync(groups, trainees) == sync(groups, trainees) == [False, False]
    (ours, _), (theirs, _) = trainees
    assert torch.equal(ours[0].weight, theirs[0].weight)
    assert not torch.equal(ours[1].running_mean, theirs[1].running_mean)

    # In a group that is founded anew, rounds count for more than the steps of an optimizer.
    behind = trainee(5, steps=9)
    for group in groups:
        group.leave()
    assert sync(processes.founders(2), [trainees[0], behind]) == [False, True]
    assert_alike(trainees[0], behind)


def test_a_misfit_among_the_founders_fails_alone(processes):
    ticket = processes.group("--min-workers", 1)
    groups = [processes.join(ticket) for _ in range(3)]
    trainees = [trainee(1), trainee(1), trainee(1, dtype=torch.bfloat16)]
    with ThreadPoolExecutor(1) as thread:
        misfit = thread.submit(failure, groups[2].sync_state, *trainees[2])
        assert sync(groups[:2], trainees[:2]) == [False, False]
        together(step, groups[:2], trainees[:2], [1, 2])
    assert misfit.result().code == "SHAPE_MISMATCH"
    assert_alike(trainees[2], trainee(1, dtype=torch.bfloat16))


class Witness:
    """A holder that knows whether its state was asked for."""

    was_asked = False

    def state_dict(self):
        self.was_asked = True

    def load_state_dict(self, _):
        pass


def admit(donor, given, joiner, taking):
    """The futures of the donor's last sync and of the joiner's."""
    witness = Witness()
    with ThreadPoolExecutor(2) as threads:
        taken = threads.submit(joiner.sync_state, Witness(), *taking)
        while not witness.was_asked:
            gave = threads.submit(donor.sync_state, witness, *given)
            if gave.exception() or taken.done():
                break
    return gave, taken


def test_a_joiner_gets_the_whole_state_or_does_not_stay(processes):
    ticket = processes.group("--min-workers", 1)
    donor = processes.join(ticket)
    model, optimizer = trainee(1, steps=1)
    assert "cannot send state[0]['call']" in failure(donor.sync_state, {"call": print}).message
    donor.sync_state({})
    plain = {"step": 2**60 + 1, "best": float("inf"), "lr": 1.0, 3: (None, [True]), "seen": Counter("aab")}
    tensors = {"ema": seeded(3, 4, 5).t(), "mask": torch.tensor([True, False]), "none": torch.zeros(0, 2)}
    misfit, unlucky, joiner = together(processes.join, [ticket] * 3)

    error = admit(donor, [{"w": torch.ones(2)}], misfit, [{"w": torch.ones(3)}])[1].exception()
    assert (error.code, "['w']" in error.message) == ("SHAPE_MISMATCH", True)
    assert failure(misfit.all_reduce, torch.ones(1)).code == "CLOSED"

    for call in admit(donor, [{"call": print}], unlucky, [{}]):
        assert "cannot send state[1]['call']" in call.exception().message

    fresh = trainee(2)
    ema, progress = torch.zeros(5, 4), {"step": 0, "stale": 1}
    own = {"ema": ema}
    syncs = admit(donor, [model, optimizer, plain, tensors], joiner, [*fresh, progress, own])
    assert [call.result() for call in syncs] == [False, True]
    assert repr(progress) == repr(plain)
    assert own["ema"] is ema
    assert fresh[1].state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    torch.testing.assert_close(own, tensors, rtol=0, atol=0)
    assert_alike(fresh, (model, optimizer))

    # Its state fits, but it trains other parameters.
    fresh[0][0].bias.requires_grad_(False)
    with ThreadPoolExecutor(1) as thread:
        odd = thread.submit(failure, joiner.all_reduce_grads, fresh[0])
        assert len(donor.all_reduce_grads(model).contributors) == 1
    assert odd.result().code == "SHAPE_MISMATCH"
    assert failure(joiner.sync_state, *fresh).code == "CLOSED"
