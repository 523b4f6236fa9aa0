"""Reductions that begin in a GEMM's epilogue: GroupNorm's statistics along M, and those of long rows along N or M."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tilewright as tw
from tests.graph.helpers import Function, agrees
from tests.graph.passes.test_image_rewrites import GPU, error, image, names, norm
from tilewright.graph.passes import upsampled_conv
from tilewright.ir.size import ceil_div
from tilewright.kernels.gemm import dense
from tilewright.kernels.gemm.schedule import GemmSchedule
from tilewright.kernels.reduction import standardise
from tilewright.kernels.reduction.moments import Merge, Pixels

pytestmark = pytest.mark.usefixtures("exact_inference")


class Block(nn.Module):
    """A GroupNorm of whatever `between` makes of the input and two convolutions."""

    def __init__(self, between, groups, channels, widths=(72, 48)):
        super().__init__()
        self.between, self.norm = between, norm(groups, channels)
        self.first, self.second = nn.Conv2d(64, widths[0], 3, padding=1), nn.Conv2d(64, widths[1], 1)

    def forward(self, x):
        return self.norm(self.between(x, self.first, self.second))


def has_partial_statistics(module, x, target, tolerance=1e-2):
    """Checks the result, and says whether the statistics were found without reading the image."""
    module = module.to(x.device, x.dtype, memory_format=torch.channels_last)
    fast = tw.accelerate(copy.deepcopy(module), target=target)
    assert error(module, [x], fast(x)) < tolerance
    [engine] = tw.engines(fast)
    [plan] = (entry.plan for entry in engine._entries)
    assert not any("not split" in str(plan.kernels[step.spec].report()) for step in plan.launches if target != "cpu")
    [merge] = (each for step in plan.launches for each in step.spec.options if isinstance(each, Merge))
    return "partial_statistics" not in names(engine) and not isinstance(merge.sources[0], Pixels)


def uneven(*shape, device, dtype=torch.float16):
    """Images whose statistics differ, and drift down each, so that a pixel that is missed or misplaced shows."""
    scales = torch.arange(1, shape[0] + 1).view(-1, 1, 1, 1) * torch.linspace(0.2, 3, shape[2]).view(-1, 1)
    return (image(*shape, device="cpu", dtype=torch.float32) * scales + scales).to(device, dtype)


@pytest.mark.parametrize(
    "schedule",
    [
        GemmSchedule(64, 32, 64),
        GemmSchedule(128, 96, 64, 256),
        GemmSchedule(192, 64, 64, 384),
        GemmSchedule(128, 160, 64, 256, one_wave=True),
        GemmSchedule(64, 96, 64, split=2, one_wave=True),
        GemmSchedule(16, 64, 64, transposed=True),
    ],
    ids=["narrow", "wide", "tall", "whole", "split", "transposed"],
)
@pytest.mark.parametrize("target", ["sim", *GPU])
def test_tiles_that_reach_into_several_images_and_past_the_last(target, device, schedule, monkeypatch):
    monkeypatch.setattr(dense, "gemm_schedules", lambda *_: [schedule])
    module = Block(lambda x, first, _: first(x), groups=4, channels=72)
    assert has_partial_statistics(module, uneven(3, 64, 7, 11, device=device), target)


def test_a_group_that_lies_in_both_parts_of_a_concatenation(target, device):
    module = Block(lambda x, first, second: torch.cat([first(x).relu(), second(x) + x[:, :48]], 1), 4, 120)
    assert has_partial_statistics(module, uneven(2, 64, 9, 10, device=device), target)


@pytest.mark.parametrize("target", ["sim", *GPU])
def test_the_four_results_of_a_doubled_image_are_one_image(target, device, monkeypatch):
    monkeypatch.setattr(upsampled_conv, "FEWEST_PIXELS", 1)
    module = Block(lambda x, first, _: first(F.interpolate(x, scale_factor=2.0)), 8, 72)
    assert has_partial_statistics(module, uneven(2, 64, 9, 5, device=device), target)


@pytest.mark.parametrize("target", ["sim", *GPU])
@pytest.mark.parametrize(("most_laps", "launches"), [(2, ["standardise"]), (1, ["moments", "pointwise"])])
def test_one_wave_of_blocks_merges_the_statistics_and_applies_them(target, device, most_laps, launches, monkeypatch):
    monkeypatch.setattr(standardise, "MOST_LAPS", most_laps)
    monkeypatch.setattr(standardise.Tile, "laps", lambda tile, _, shape: ceil_div(shape[1], 2 * tile.pixels))
    in_pixels = Function(lambda x: x.contiguous(memory_format=torch.channels_last))  # CUDA's GroupNorm gives planes.
    module = nn.Sequential(nn.Conv2d(64, 160, 1), norm(16, 160), nn.SiLU(), in_pixels)
    module, x = module.to(device, torch.float16), uneven(3, 64, 13, 11, device=device)
    fast = tw.accelerate(copy.deepcopy(module), target=target)
    assert error(module, [x], fast(x)) < 1e-2 and names(tw.engines(fast)[0]) == ["gemm", *launches]


def test_a_large_mean_costs_no_digits(default_target):
    target, device = default_target
    module = Block(lambda x, first, _: first(x) + 300, 2, 72)
    assert has_partial_statistics(
        module, image(2, 64, 40, 41, device=device, dtype=torch.float32), target, tolerance=1e-3
    )


@pytest.mark.parametrize(
    ("between", "channels", "with_statistics"),
    [
        (lambda x, first, _: first(x).mT, 72, True),
        (
            lambda x, first, _: (
                first(x).permute(0, 2, 3, 1).reshape(2 * len(x), -1, x.shape[3], 72).permute(0, 3, 1, 2)
            ),
            72,
            True,
        ),
        (
            lambda x, first, _: first(x).permute(0, 2, 3, 1).reshape(len(x), -1, x.shape[3], 144).permute(0, 3, 1, 2),
            144,
            False,
        ),
        (lambda x, first, _: first(x).permute(2, 1, 0, 3), 72, False),
        (lambda x, first, _: first(x).permute(0, 2, 1, 3), 12, False),
        (lambda x, first, _: first(x)[:, 8:56], 48, False),
        (lambda x, first, _: first(x)[:1], 72, False),
        (lambda x, first, _: first(x)[1:], 72, False),
        (lambda x, first, _: F.channel_shuffle(first(x), 3), 72, False),
        (lambda x, first, _: torch.cat([first(x), first(x * 2)], 0), 72, False),
        (lambda x, first, _: torch.cat([first(x), first(x * 2)], 2), 72, False),
        (lambda x, first, _: torch.cat([first(x), x], 1), 136, False),
    ],
)
@pytest.mark.slow
def test_only_an_image_that_is_a_gemms_m_by_n_takes_its_statistics(default_target, between, channels, with_statistics):
    target, device = default_target
    found = has_partial_statistics(
        Block(between, 4, channels), uneven(2, 64, 12, 8, device=device, dtype=torch.float32), target, 1e-4
    )
    assert found == with_statistics


class Head(nn.Module):
    """`function` of logits that are exact in every dtype, and have many ties."""

    def __init__(self, function, k, n, dtype=torch.float16):
        super().__init__()
        self.function, self.linear = function, nn.Linear(k, n, dtype=dtype)
        with torch.no_grad():
            self.linear.weight.copy_(torch.randint(-1, 2, (n, k)) / 8)
            self.linear.bias.copy_(torch.randint(-80, -60, (n,)) / 8)  # Below the 0 of a ragged tile's padding.

    def forward(self, x, *others):
        return self.function(self.linear(x), *others)


def activations(m, k, dtype=torch.float16):
    return torch.randint(-1, 2, (m, k)).to(dtype)


@pytest.mark.parametrize(("m", "k", "gemm"), [(1, 256, "skinny_gemm"), (5, 256, "skinny_gemm"), (70, 32, "gemm")])
def test_a_vocabulary_argmax_adds_one_launch_to_its_gemm(target, device, m, k, gemm):
    head = Head(lambda logits: logits.max(-1), k, 16403)
    agrees(head, (activations(m, k),), target, device, kernels=[gemm, "split_reduction"])


def cross_entropy_terms(logits, temperature):
    scaled = logits.float() / temperature
    return scaled.log_softmax(-1), scaled.var(-1), scaled.amin(-1)


@pytest.mark.parametrize("schedule", [GemmSchedule(64, 96, 64, split=2), GemmSchedule(16, 64, 64, transposed=True)])
def test_any_schedule_reduces_along_n(schedule, monkeypatch):
    monkeypatch.setattr(dense, "gemm_schedules", lambda *_: [schedule])
    head, temperature = Head(cross_entropy_terms, 128, 16390), torch.rand(19, 1) + 0.5
    engine = agrees(head, (activations(19, 128), temperature), "sim")
    assert names(engine).count("split_reduction") == len(names(engine)) - 1


def test_many_small_tiles_are_merged_in_steps(monkeypatch):
    monkeypatch.setattr(dense, "gemm_schedules", lambda *_: [GemmSchedule(16, 8, 8)])
    head = Head(lambda logits: (logits.argmin(-1), logits.softmax(-1)), 8, 40003, torch.float32)
    agrees(head, (activations(3, 8, torch.float32),), kernels=["gemm", "split_reduction"])


def test_columns_are_reduced_along_a_long_m(target, device):
    head = Head(lambda y: (*y.max(0), y.float().sum(0)), 16, 24)
    agrees(head, (activations(16400, 16),), target, device, kernels=["gemm", "split_reduction"])


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y[:, 1:].argmax(-1),
        lambda y: y.flip(0).argmax(-1),
        lambda y: y.view(2, 2, -1).transpose(0, 1).argmax(-1),
        lambda y: y.view(4, 2, -1).mT.flatten(1).argmax(-1),
        lambda y: y.view(2, -1).argmax(-1),
        lambda y: (y - y.amax(0)).argmax(-1),
        lambda y: (y * y[:1]).argmax(-1),
    ],
)
def test_rows_that_are_not_quite_the_gemms_are_right(function):
    agrees(Head(function, 8, 16390, torch.float32), (activations(4, 8, torch.float32),))


def test_batched_logits_whose_m_varies(default_target):
    target, device = default_target
    b = torch.randint(-3, 4, (2, 8, 16390), device=device).float()
    module = Function(lambda a: (a @ b).max(-1)).eval()
    fast = tw.accelerate(copy.deepcopy(module), target=target)
    for m in (3, 70):
        a = torch.randint(-3, 4, (2, m, 8), device=device).float()
        torch.testing.assert_close(tuple(fast(a)), tuple(module(a)), rtol=0, atol=0)
    assert names(*tw.engines(fast)) == ["gemm", "split_reduction"]


def test_the_rows_of_a_square_tensor_are_not_taken_for_its_columns():
    def norm(x):
        return x * x.square().mean(-1, keepdim=True).rsqrt()

    engine = tw.compile_model(Function(norm), (torch.randn(2048, 2048),), target="sim")
    assert [each.name for each in engine.report().kernels] == ["reduction"]
