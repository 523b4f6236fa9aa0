"""`interpolate` in training gives eager's results and gradients, and scatters nothing."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tilewright as tw
from tests.graph.helpers import Function
from tilewright.graph.ops.resizing import LINEAR_MODES
from tilewright.graph.ops.resizing_backward import interpolate

pytestmark = pytest.mark.filterwarnings("error:.*runs in PyTorch")


def drawn(seed, device):
    """An image, and the arguments that resize it."""
    draw = random.Random(seed)
    rank = draw.choice([1, 2, 2, 2, 3])
    size = [draw.randint(1, 40 // rank) for _ in range(rank)]
    options = {"mode": draw.choice(["nearest", "nearest-exact", *[LINEAR_MODES[rank - 1]] * 2])}
    options |= {"align_corners": draw.random() < 0.4} if "linear" in options["mode"] else {}
    if draw.random() < 0.5:
        options["size"] = [draw.choice([2 * each, draw.randint(1, 90 // rank)]) for each in size]
    else:
        options["scale_factor"] = [max(draw.choice([0.6, 1.0, 1.7, 2.0, 3.0, 4.0]), 1.5 / each) for each in size]
        options["recompute_scale_factor"] = draw.random() < 0.2
    x = torch.randn(2, *size, 5, device=device).movedim(-1, 1)
    return (x if draw.random() < 0.5 else x.contiguous()).requires_grad_(), options


def agree(function, plain, images):
    found = []
    for each in (function, plain):
        results = each(*images)
        slopes = [torch.arange(x.numel(), device=x.device).view(x.shape).sin() for x in results]
        found.append((results, torch.autograd.grad(results, images, slopes)))
    assert_close(*found, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("first", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in range(3, 30, 3))])
def test_random_sizes_factors_and_modes(first, target, device):
    torch.compiler.reset()
    images, options = zip(*(drawn(seed, device) for seed in range(first, first + 3)), strict=True)

    def plain(*images, resize=F.interpolate):
        return [resize(x, **each) for x, each in zip(images, options, strict=True)]

    agree(fast := tw.accelerate(Function(plain), target=target), plain, images)
    agree(lambda *images: plain(*images, resize=interpolate), plain, images)  # As a half that falls back runs it.
    assert {call.name for call in tw.engines(fast)[1].report().kernels} <= {"pointwise", "reduction", "transpose"}


@pytest.mark.slow
def test_sizes_that_vary(target, device):
    def plain(x, like):
        return F.interpolate(x, scale_factor=2.0), F.interpolate(like, x.shape[2:], mode="bilinear")

    fast = tw.accelerate(Function(plain), target=target)
    for shapes in (((9, 7), (4, 5)), ((12, 11), (5, 3)), ((6, 20), (13, 6)), ((10, 6), (5, 3))):
        agree(fast, plain, [torch.randn(2, 3, *each, device=device, requires_grad=True) for each in shapes])
