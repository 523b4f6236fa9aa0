"""Convolutions and their gradients, on each of the paths that lowering can take."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from tests.graph.helpers import Function, agrees, build, check, reference
from tilewright.kernels.conv import template
from tilewright.kernels.conv.halo_heuristics import halo_candidates
from tilewright.kernels.core.device import Machine

GPU = ["cuda"] * torch.cuda.is_available()


def laid_out(x, is_planar):
    return x if is_planar else x.movedim(1, -1).contiguous().movedim(-1, 1)


def case(layer, shape, is_planar, dtype=torch.float16):
    layer = copy.deepcopy(layer).to(dtype).requires_grad_(False)
    layer.weight.data = laid_out(layer.weight.data, is_planar)
    return layer, laid_out(torch.randn(shape[0], layer.in_channels, *shape[1:]).to(dtype), is_planar)


DIRECT = {
    "depthwise": (nn.Conv2d(24, 24, 3, padding=1, groups=24), (2, 7, 9)),
    "strided 5x5": (nn.Conv2d(6, 6, 5, 2, 2, groups=6), (1, 11, 10)),
    "one pixel": (nn.Conv2d(8, 8, 7, padding=3, groups=8), (3, 1, 1)),
    "far taps": (nn.Conv1d(8, 8, 3, padding=20, dilation=20, groups=8), (2, 45)),
    "a multiplier, three axes": (nn.Conv3d(4, 8, (3, 2, 3), (2, 1, 1), 1, groups=4), (2, 4, 3, 5)),
    "groups of 4": (nn.Conv2d(12, 12, 3, padding=1, groups=3), (2, 5, 6)),
    "transposed": (nn.ConvTranspose2d(4, 6, (3, 4), 2, 1, (1, 0), groups=2), (2, 5, 3)),
}
GEMMS = {
    "ragged channels": (nn.Conv2d(40, 24, 3, 2, 1), (2, 7, 9)),
    "three axes": (nn.Conv3d(16, 24, (3, 1, 2), (1, 2, 1), (1, 0, 1)), (2, 3, 5, 4)),
    "one axis": (nn.Conv1d(16, 8, 3, padding="same", dilation=3), (2, 37)),
    "stem": (nn.Conv2d(3, 16, 7, 2, 3), (2, 12, 9)),
    "patches": (nn.Conv2d(3, 16, 10, 10), (2, 20, 33)),
    "pointwise": (nn.Conv2d(24, 40, 1), (2, 12, 12)),
    "subsampled": (nn.Conv2d(16, 8, 1, (2, 3)), (2, 7, 9)),
    "merged groups": (nn.Conv2d(48, 48, 3, padding=1, groups=6), (1, 5, 6)),
    "ragged groups": (nn.Conv1d(96, 32, 5, padding=2, groups=2), (1, 30)),
    "phases": (nn.ConvTranspose2d(16, 24, 4, 2, 1), (2, 5, 6)),
    "unequal phases": (nn.ConvTranspose2d(16, 8, (3, 1), 2, (1, 0), (0, 1)), (2, 4, 5)),
    "dilated phases": (nn.ConvTranspose1d(32, 32, 4, 6, 11, 2, groups=2, dilation=4), (2, 9)),
    "runs": (nn.ConvTranspose1d(16, 8, 8, 4, 2), (2, 9)),
    "one tap": (nn.ConvTranspose2d(16, 8, 1, 2, (1, 0), 1), (2, 4, 5)),
    "tiling": (nn.ConvTranspose2d(16, 8, 2, 2), (2, 5, 6)),
}


def some(names, *quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


def in_both_formats(names, *quick):
    """Those that are not `quick` in the planar format are slow tests there."""
    planar = (pytest.param(x, True, marks=[pytest.mark.slow] * (x not in quick), id=f"{x}, planar") for x in names)
    return pytest.mark.parametrize(("name", "is_planar"), [*(pytest.param(x, False, id=x) for x in names), *planar])


@in_both_formats(DIRECT, "strided 5x5", "far taps", "groups of 4", "transposed")
@pytest.mark.parametrize("target", ["sim", *GPU])
def test_narrow_groups_are_one_direct_kernel_with_its_epilogue(target, device, name, is_planar):
    layer, x = case(*DIRECT[name], is_planar)
    engine = agrees(nn.Sequential(layer, nn.SiLU()), [x], target, device)
    assert [call.name for call in engine.report().kernels if call.name != "pointwise"] == ["direct_conv"]


@in_both_formats(GEMMS, "three axes", "pointwise", "phases", "tiling")
@pytest.mark.parametrize("target", ["sim", *GPU])
def test_wider_groups_are_one_gemm(target, device, name, is_planar):
    layer, x = case(*GEMMS[name], is_planar)
    names = [call.name for call in agrees(layer, [x], target, device).report().kernels]
    assert names == ["stem_conv"] if name == "stem" else names.count("gemm") == 1


@pytest.mark.parametrize(("value", "is_folded"), [(0, True), (1, False)])
def test_zeros_around_the_image_are_the_windows_own(default_target, value, is_folded):
    (target, device), (layer, x) = default_target, case(*DIRECT["strided 5x5"], is_planar=False)
    module = nn.Sequential(nn.ConstantPad2d((0, 1, 2, 0), value), layer)
    fast = tw.accelerate(copy.deepcopy(module).to(device), target="sim" if target == "cpu" else target)
    with torch.no_grad():
        check(fast(x.to(device)), reference(module, [x]), x.dtype)
    assert len(tw.engines(fast)[0].report().kernels) == 2 - is_folded


@pytest.mark.parametrize(
    ("channels", "is_planar", "is_exact"), [(16, True, True), (16, False, False), (96, True, False)]
)
def test_only_a_light_planar_convolution_ignores_the_switch_for_tf32(channels, is_planar, is_exact, monkeypatch):
    monkeypatch.setattr(Machine, "allows_tf32", lambda self, convolution=False: convolution)
    layer, x = case(nn.Conv1d(channels, channels, 3), (2, 20), is_planar, torch.float32)
    wanted = reference(layer, [x])
    assert ((build(layer, [x], "sim", "cpu")(x) - wanted).norm() < 1e-5 * wanted.norm()) == is_exact


HALOS = {
    "two steps a row": (nn.Conv2d(80, 24, 3, 1, 1), (2, 9, 11), False),
    "rows shorter than the halo": (nn.Conv2d(16, 16, (3, 5), (2, 1), (0, 8), (1, 4)), (3, 11, 5), True),
    "groups, three axes": (nn.Conv3d(64, 32, (2, 1, 3), 1, (1, 0, 1), groups=2), (1, 3, 4, 7), False),
    "transposed": (nn.ConvTranspose2d(16, 32, 3, 1, (0, 1)), (2, 5, 7), False),
}


@pytest.mark.parametrize("name", HALOS)
@pytest.mark.parametrize("target", ["sim", *GPU])
def test_a_row_of_taps_shares_its_pixels(target, device, name, monkeypatch):
    monkeypatch.setattr(template, "halo_or_dense", lambda x, taps, *rest: list(halo_candidates(x, taps, rest[-1])))
    layer, x = case(*HALOS[name])
    assert agrees(nn.Sequential(layer, nn.ReLU()), [x], target, device).report().kernels[-1].name == "halo_conv"


@pytest.mark.parametrize("name", some(["groups of 4", "stem"], "groups of 4"))
def test_float64_keeps_its_digits(target, device, name):
    layer, x = case(*(DIRECT | GEMMS)[name], False, torch.float64)
    function = Function(lambda x, weight: gradients(layer)(layer(x), x, weight)[:2])
    function.layer, args = layer, [x, layer.weight.data]
    wanted = function(*args)
    found = build(function, args, target, device)(*(each.to(device) for each in args))
    torch.testing.assert_close([each.cpu() for each in found], wanted, rtol=1e-12, atol=1e-12)


def gradients(layer):
    def function(gradient, x, weight):
        settings = layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding, layer.groups
        return torch.ops.aten.convolution_backward(gradient, x, weight, [layer.out_channels], *settings, [True] * 3)

    return function


@pytest.mark.parametrize(
    "name",
    some(
        sorted({*GEMMS, *DIRECT} - {"one axis"}),
        "ragged channels",
        "stem",
        "merged groups",
        "unequal phases",
        "strided 5x5",
    ),
)
@pytest.mark.parametrize("target", ["sim", *GPU])
def test_gradients(target, device, name):
    layer, x = case(*(DIRECT | GEMMS)[name], is_planar=False)
    agrees(gradients(layer), [torch.randn_like(layer(x)), x, layer.weight.data], target, device)


def random_case(seed):
    r = random.Random(seed)
    rank, groups, is_transposed = r.choice([1, 2, 2, 3]), r.choice([1, 1, 2, 6]), r.random() < 0.4
    inputs, outputs = (groups * r.choice([1, 1, 2, 3, 4, 8, 16, 24]) for _ in range(2))
    size, stride, dilation = ([r.choice(each) for _ in range(rank)] for each in ([1, 2, 3, 4], [1, 1, 2, 3], [1, 1, 2]))
    settings = {"padding": [r.randrange(3) for _ in size], "dilation": dilation, "groups": groups}
    if is_transposed:
        settings["output_padding"] = [r.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    shape = r.choice([1, 2]), *(r.randint(7, 9) for _ in size)
    dtype = r.choice([torch.float16, torch.float32])
    return case(kind(inputs, outputs, size, stride, **settings), shape, r.random() < 0.5, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions_and_their_gradients_at_several_sizes(target, device, seed):
    layer, x = random_case(seed)
    function = Function(lambda x, weight, gradient: gradients(layer)(gradient, x, weight))
    fast, back = (tw.accelerate(copy.deepcopy(each).to(device), target=target) for each in (layer, function))
    for image in (x, torch.cat([x, x.flip(-1)[..., :3]], -1)):
        with torch.no_grad():
            want = reference(layer, [image])
            args = [image, layer.weight.data, torch.randn_like(want, dtype=x.dtype)]
            found = fast(image.to(device)), *back(*(each.to(device) for each in args))
        for got, wanted in zip(found, (want, *reference(function, args)), strict=True):
            check(got, wanted, x.dtype)
    assert [fallback for each in (fast, back) for x in tw.engines(each) for fallback in x.report().fallbacks] == []


MERGED = {
    "plain": (nn.Conv2d(48, 24, (2, 3), (2, 1), 1, groups=3), (2, 9, 12), torch.float16),
    "phases": (nn.ConvTranspose1d(32, 64, 4, 6, 11, 2, groups=4, dilation=4), (2, 9), torch.bfloat16),
    "float32": (nn.Conv1d(48, 48, 3, groups=3), (1, 70), torch.float32),
    "halo": (nn.Conv2d(64, 64, 3, padding=1, groups=8), (2, 40, 40), torch.float16),
}


@pytest.mark.parametrize("name", ["plain", *(pytest.param(each, marks=pytest.mark.slow) for each in list(MERGED)[1:])])
def test_an_infinity_stays_in_its_own_group(target, device, name, exact_inference):
    layer, x = case(*MERGED[name][:2], is_planar=False, dtype=MERGED[name][2])
    x[0, 1, 4], x[-1, -2, 7] = torch.inf, torch.nan
    want = reference(layer, [x])
    got = build(layer, [x], target, device)(x.to(device)).cpu()
    assert torch.equal(got.isfinite(), want.isfinite())
    check(got.nan_to_num(0, 0, 0), want.nan_to_num(0, 0, 0), x.dtype)


@pytest.mark.parametrize("is_symbolic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_infinity_at_a_rows_end_spoils_only_its_own_taps_of_a_depthwise_gradient(target, device, is_symbolic):
    layer, x = nn.Conv2d(4, 4, 3, groups=4), torch.randn(2, 4, 6, 7)
    x[0, 1, 3, -1], x[1, 2, 0, -2] = torch.inf, -torch.inf
    function, args = Function(lambda *args: gradients(layer)(*args)[1]), [torch.rand(2, 4, 4, 5), x, layer.weight.data]
    fast = (
        tw.accelerate(copy.deepcopy(function), target=target) if is_symbolic else build(function, args, target, device)
    )
    with torch.no_grad():
        torch.testing.assert_close(fast(*(each.to(device) for each in args)).cpu(), reference(function, args).float())


@pytest.mark.parametrize("channels", [1, 16])
def test_a_result_of_one_element(target, device, channels):
    def model(x, w):
        flat = x[:, :, 0], w[:, :, 0]
        return F.conv3d(x, w, dilation=2), F.conv2d(*flat, dilation=2), F.conv1d(*(y[:, :, 0] for y in flat), stride=3)

    agrees(model, (torch.randn(1, channels, 5, 5, 5), torch.randn(1, channels, 3, 3, 3)), target, device)
