"""Running sums of whole tensors."""

import math

import pytest
import torch

from tests.graph.helpers import agrees

pytestmark = pytest.mark.usefixtures("exact_inference")


@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "kernels"),
    [
        ((13, 100), 1, torch.float16, ["scan"]),
        ((2, 9001), 1, torch.int32, ["scan"]),
        ((2, 40001), -1, torch.float32, ["split_reduction", "scan"]),
        ((2, 2100, 10), 1, torch.int64, ["split_reduction", "scan"]),
    ],
)
def test_a_running_sum_takes_its_readers_as_an_epilogue(target, device, shape, dim, dtype, kernels):
    agrees(lambda x: x.cumsum(dim) * 2 + x, (torch.randint(-9, 10, shape).to(dtype),), target, device, kernels)


def test_a_nan_or_an_infinity_spoils_only_what_follows_it():
    x = torch.ones(2, 40000)
    x[0, 30000], x[1, 5000] = math.nan, math.inf
    agrees(lambda x: x.cumsum(1), (x,))


def test_conversions_and_broadcast_or_empty_operands():
    def model(x):
        converted = (x > 0).cumsum(1), (x * 50).cumsum(1, dtype=torch.int8), x.cumsum(1, dtype=torch.int32)
        return *converted, x[:, :1].expand(3, 99).cumsum(1), x[:, :0].cumsum(1), x[0, 0].cumsum(0)

    agrees(model, (torch.randint(-40, 40, (3, 200)) / 4,))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_what_leads_to_a_scan_is_its_prologue(target, device, dim):
    x = torch.randint(-9, 10, (5, 6, 7, 66)).transpose(dim, 3).contiguous().half()
    agrees(lambda x: (x.float() * 3).cumsum(dim), (x,), target, device, ["scan"])
