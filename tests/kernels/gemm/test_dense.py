"""Dense GEMMs of awkward sizes and dtypes, as the graph compiler makes them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.graph.helpers import Function, compare


def names(engine):
    return [kernel.name for kernel in engine.report().kernels]


def test_float64_keeps_all_its_digits(target, device):
    def attend(x, y):
        return (x @ y.mT / 3).softmax(-1) @ y

    x, y = torch.randn(2, 37, 22, dtype=torch.float64), torch.randn(2, 18, 22, dtype=torch.float64)
    assert names(compare(Function(attend), (x, y), target, device, 1e-13)).count("gemm") == 2


def test_a_float64_row_takes_no_float32_kernel():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads, self.scale = nn.ModuleList(nn.Linear(256, 64) for _ in range(8)), nn.Parameter(torch.randn(1))

        def forward(self, x):
            return sum(head(x) for head in self.heads) + self.heads[0](x * self.scale)

    compare(Heads().double(), (torch.randn(1, 256, dtype=torch.float64),), "cpu", "cpu", 1e-13)


@pytest.mark.parametrize("flipped", [False, True])
def test_misaligned_operands_are_padded_for_a_gpu_and_odd_rows_are_stored(target, device, flipped):
    a, b = (torch.randn((141, each) if flipped else (each, 141)).half() for each in (67, 45))
    engine = compare(Function(lambda a, b: F.relu(a.T @ b if flipped else a @ b.T)), (a, b), target, device)
    assert (len(names(engine)) == 1) == (target == "cpu")


def test_a_gemm_pads_its_result_for_the_next(target, device):
    layers = nn.Sequential(nn.Linear(32, 139), nn.ReLU(), nn.Linear(139, 24)).half()
    found = names(compare(layers, (torch.randn(8, 32).half(),), target, device))
    assert sorted(found) == ["gemm", "gemm", *["pointwise"] * (target != "cpu")]  # That pads the second weight.
