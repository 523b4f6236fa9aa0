"""TF32 GEMMs on Hopper, with operands that are not K-major."""

import pytest
import torch
from torch.export import Dim

from tests.graph.helpers import Function, build, check, reference
from tests.graph.passes.test_joined_tokens import HAS_HOPPER, names
from tilewright.kernels.core.device import Machine
from tilewright.kernels.gemm import major_axis

pytestmark = pytest.mark.parametrize("target", ["sim -arch=sm_90a", *["cuda"] * HAS_HOPPER])
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_gemms_in_tf32(monkeypatch):
    monkeypatch.setattr(Machine, "allows_tf32", lambda *_, **__: True)
    monkeypatch.setattr(major_axis, "MOST_M_IN_PLACE", 40)
    monkeypatch.setattr(major_axis, "MOST_M_SWAPPED", 60)


def compared(engine, module, args, device):
    with torch.no_grad():
        for got, want in zip(engine(*[each.to(device) for each in args]), reference(module, args), strict=True):
            check(got, want, tolerance=2e-3)


def weight_gradient(image, gradient):
    return [torch.nn.grad.conv2d_weight(image, (24, 32, 3, 3), gradient, padding=1)]


def gated(x, w):
    first, gate, up = (x @ w).split([32, 64, 64], -1)
    return first.relu(), gate.sigmoid() * up


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: [a.T @ b], [(100, 44), (100, 72)]),
        (lambda a, b, c: [(y := a @ b + c[0, 0]), y.relu() * c], [(3, 17, 36), (36, 72), (3, 17, 72)]),
        pytest.param(lambda a, b: [a.T @ b], [(100, 72), (100, 44)], marks=SLOW),
        pytest.param(lambda a, b: [(a @ b).tril()], [(2, 50, 36), (2, 36, 50)], marks=SLOW),
        pytest.param(lambda a, b: [(a @ b).view(-1, 40).flip(0).cos()], [(20, 36), (36, 50)], marks=SLOW),
        pytest.param(lambda a, b: [a @ b], [(1, 36), (36, 52)], marks=SLOW),
        pytest.param(lambda a, b: [(y := a @ b), y.sum(0)], [(130, 36), (36, 52)], marks=SLOW),
        pytest.param(lambda a, b: [a @ b], [(2, 3, 70, 36), (2, 1, 36, 52)], marks=SLOW),
        pytest.param(gated, [(70, 36), (36, 160)], marks=SLOW),
        pytest.param(weight_gradient, [(2, 32, 9, 7), (2, 24, 9, 7)], marks=SLOW),
    ],
)
def test_they_run_on_wgmma(function, shapes, target, device):
    module, args = Function(function), [torch.randn(shape) / 2 for shape in shapes]
    if function is weight_gradient:
        args = [each.contiguous(memory_format=torch.channels_last) for each in args]
    compared(engine := build(module, args, target, device), module, args, device)
    sources = [each.kernel.get_kernel_source() for each in engine.report().kernels if each.name == "gemm"]
    assert sources and all("wgmma_commit" in each for each in sources)


def test_only_a_call_with_enough_rows_copies_b(target, device):
    module, b = Function(lambda a, b: [a @ b]), torch.randn(36, 52)
    engine = build(module, [torch.randn(9, 36), b], target, device, [({0: Dim("m", min=2, max=99)}, None)])
    for rows, launches in ((2, 1), (60, 1), (61, 2)):
        compared(engine, module, [torch.randn(rows, 36), b], device)
        assert len(names(engine)) == launches
