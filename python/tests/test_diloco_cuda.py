"""DiLoCo on CUDA, against the CPU's result. Both workers share one device. It needs only torch."""

import math
import unittest

import test_group_cuda as rounds
import torch
from test_group_cuda import BUSY_CYCLES, DEVICE, assert_equal, on_stream, seeded, together

import tensorswap.torch as ts


def train(group, device, dtype, is_side, settings):
    """The gradients are whole numbers and the rate is a power of two, so every device takes the same inner steps."""
    with on_stream(is_side):
        model = torch.nn.ParameterList([seeded(0, 256, 512), seeded(1, 512, 256).t()])
        model.register_buffer("count", torch.zeros(2))
        model.to(device, dtype)
        optimizer = torch.optim.SGD(model.parameters(), 2**-6)
        with ts.DiLoCo(group, model, optimizer, every=2, **settings):
            for step in range(7):
                for parameter in model:
                    gradient = (4 * seeded(10 * step + group.rank, *parameter.shape)).round()
                    gradient[0, 0] = math.nan if (step, group.rank) == (2, 1) else 1
                    parameter.grad = gradient.to(device, dtype)
                if device != "cpu":
                    torch.cuda._sleep(BUSY_CYCLES)
                model.count += 1 + group.rank
                optimizer.step()
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


@unittest.skipUnless(torch.cuda.is_available(), "it needs a CUDA device")
class DiLoCo(unittest.TestCase):
    setUp = rounds.Rounds.setUp

    def test_gives_the_bits_that_the_cpu_gives(self):
        for case in [
            (torch.float32, False, {"wire": "exact"}),
            (torch.bfloat16, True, {"fragments": 2, "delay": 1}),
            (torch.float32, True, {"density": 0.1, "delay": 2}),
        ]:
            with self.subTest(case=case):
                found, expected = (
                    together(train, self.groups, *([each] * 2 for each in (device, *case)))
                    for device in (DEVICE, "cpu")
                )
                assert_equal(found, [expected[0], expected[0]])
