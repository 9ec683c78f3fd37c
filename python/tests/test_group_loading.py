"""A state is loaded bit for bit, or not at all."""

import pytest
import torch
from group_support import failure, seeded

from tensorswap.torch._group_loading import layout_of, load
from tensorswap.torch._group_state import fingerprint_of, leaves_of, pack, unpack


def transfer(given, taking):
    pieces = [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in pack(given, layout_of(given))]
    load(taking, *unpack(pieces))


def bits_of(holders):
    return {path: fingerprint_of(leaf) for path, leaf in leaves_of(holders).items()}


class Mixed(torch.optim.Optimizer):
    """Its state is of every kind that an optimizer's own loading changes."""

    def __init__(self, parameters):
        super().__init__(parameters, {"state_dtype": torch.float32})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            codes = torch.arange(250, 256, dtype=torch.uint8)
            self.state[parameter].update(master=parameter.float() + 1e-4, past=[codes, seeded(1, 2)], mode="warm")


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state.pop("inner"))


def trained(seed, make=Mixed, dtype=torch.bfloat16, is_sparse=False):
    torch.manual_seed(seed)
    layers = [torch.nn.Embedding(6, 4, sparse=is_sparse), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 6, bias=False)]
    model = torch.nn.Sequential(*layers).to(dtype)
    optimizer = make(model.parameters())
    for _ in range(seed):
        model(torch.tensor([1, 3, 3, seed])).square().sum().backward()
        optimizer.step()
    return [model, optimizer, {"step": seed, "ema": seeded(seed, 3), f"only {seed}": [1]}]


@pytest.mark.parametrize("own_steps", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"make": torch.optim.AdamW},
        {"make": torch.optim.NAdam},
        {"make": lambda each: torch.optim.SGD(each, 0.1, momentum=0.9), "is_sparse": True, "dtype": torch.float32},
    ],
)
def test_the_state_is_the_givers(options, own_steps):
    given, taking = trained(2, **options), trained(own_steps, **options)
    transfer(given, taking)
    assert bits_of(taking) == bits_of(given)


def test_an_optimizer_behind_a_wrapper_keeps_its_dtypes_too():
    given, taking = trained(2), trained(0)
    transfer([Wrapper(given[1])], [Wrapper(taking[1])])
    assert bits_of(taking[1:2]) == bits_of(given[1:2])


def test_a_lazy_module_takes_its_shapes_from_the_state():
    given, taking = torch.nn.Linear(3, 2), torch.nn.LazyLinear(2)
    transfer([given], [taking])
    assert torch.equal(taking.weight, given.weight)


class Rounding:
    def __init__(self, value):
        self.value = torch.tensor([value])

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"].round_()


class Failing(Rounding):
    def load_state_dict(self, state):
        self.value = state["value"]
        if self.value.item() == 0.5:
            raise OSError("out of luck")


def tie(holders):
    holders[0][2].weight = holders[0][0].weight


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda own: own[0].float(), "and here torch.float32"),
        (lambda own: own[0][1].register_buffer("running_var", torch.ones(4)), "['1.running_var'] is torch.bfloat16"),
        (lambda own: own[0].register_buffer("extra", torch.ones(1)), "Missing key"),
        (tie, "['0.weight']"),
        (lambda own: own.__setitem__(1, torch.optim.Adam(own[0].parameters())), "is Mixed.step, and here Adam.step"),
        (lambda own: own.__setitem__(1, Mixed(reversed(list(own[0].parameters())[:-1]))), "['param_groups']"),
        (lambda own: own[2].update(ema=torch.ones(4)), "['ema']"),
        (lambda own: own.pop(), "the count of holders is 4, and here 3"),
        (lambda own: own.__setitem__(3, Rounding(7.0)), "state[3]['value']"),
        (lambda own: own.__setitem__(3, Failing(7.0)), "out of luck"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, says):
    given, taking = [*trained(2), {"value": torch.tensor([0.5])}], [*trained(1), {}]
    change(taking)
    before, ema = bits_of(taking), taking[2]["ema"]
    error = failure(transfer, given, taking)
    assert error.code == "SHAPE_MISMATCH"
    assert says in error.message
    assert bits_of(taking) == before
    assert taking[2]["ema"] is ema
