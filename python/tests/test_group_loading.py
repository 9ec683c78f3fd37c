"""A state is loaded bit for bit, or not at all."""

import pytest
import torch
from group_support import failure, seeded

from tensorswap.torch._group_loading import layout_of, load
from tensorswap.torch._group_site import Site
from tensorswap.torch._group_state import fingerprint_of, leaves_of, pack, unpack


def transfer(given, taking):
    layout = layout_of(given, Site())
    pieces = [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in pack(given, layout)]
    load(taking, unpack(pieces), Site())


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
        (tie, "['2.weight']"),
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


@pytest.mark.parametrize("giver_format", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("taker_format", [torch.channels_last, torch.contiguous_format])
def test_a_fused_optimizer_steps_alike_in_any_memory_format(giver_format, taker_format):
    def holders(memory_format):
        model = torch.nn.Conv2d(4, 8, 2, bias=False).to(memory_format=memory_format)
        return [model, torch.optim.AdamW(model.parameters(), 0.1, fused=True), {}]

    def step(model, optimizer, _, seed):
        model.weight.grad = torch.empty_like(model.weight).copy_(seeded(seed, 8, 4, 2, 2))
        optimizer.step()

    given, taking = holders(giver_format), holders(taker_format)
    given[2]["ema"] = given[0].weight.detach().clone()
    step(*given, 1)
    transfer(given, taking)
    assert taking[2]["ema"].stride() == given[2]["ema"].stride()
    step(*given, 2)
    step(*taking, 2)
    assert bits_of(taking) == bits_of(given)


@pytest.mark.parametrize("has_model", [True, False])
def test_an_optimizer_with_its_parameters_in_another_order_does_not_fit(has_model):
    def holders(order):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, bias=False))
        if has_model:
            return [model, torch.optim.AdamW(list(model.parameters())[::order])]
        return [torch.optim.AdamW(list(model.named_parameters())[::order])]

    transfer(holders(1), holders(1))
    error = failure(transfer, holders(1), holders(-1))
    assert (error.code, "0.weight" in error.message, "1.weight" in error.message) == ("SHAPE_MISMATCH", True, True)


def test_wrappers_do_not_matter():
    def wrapped(holders):
        holders[0][2] = torch.nn.DataParallel(holders[0][2])
        return [torch.compile(torch.nn.DataParallel(holders[0]), backend="eager"), *holders[1:]]

    for given, taking in [(trained(2), wrapped(trained(1))), (wrapped(trained(2)), trained(1))]:
        transfer(given, taking)
        assert bits_of(taking) == bits_of(trained(2))


def test_a_part_that_is_called_module_keeps_its_own_weights():
    given, taking = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    given.module, taking.module = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    transfer([given], [taking])
    torch.testing.assert_close(taking.state_dict(), given.state_dict(), rtol=0, atol=0)
