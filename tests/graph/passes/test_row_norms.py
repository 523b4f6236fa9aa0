"""Norms of short rows in the epilogues of Hopper's GEMMs and convolutions."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import tilewright as tw
from tests.graph.helpers import Function, agrees, build, check, randomised, reference
from tests.graph.passes.test_joined_tokens import HAS_HOPPER, JointAttention, assigned, names, stacked, tokens
from tests.kernels.gemm.test_dequant import packed_layer
from tests.kernels.gemm.test_scaled import error, in_fp8
from tilewright.kernels.gemm import template

pytestmark = [
    pytest.mark.usefixtures("exact_inference", "any_height"),
    pytest.mark.parametrize("target", ["sim -arch=sm_90a", *["cuda"] * HAS_HOPPER]),
]


@pytest.fixture
def any_height(monkeypatch):
    monkeypatch.setattr(template, "LEAST_M_FOR_ROW_NORMS", 17)


def compared(module, args, target, device):
    args = [each.half() for each in args]
    wanted = reference(randomised(module).half(), args)
    engine = build(module, args, target, device)
    for got, want in zip(engine(*[each.to(device) for each in args]), wanted, strict=True):
        check(got, want, torch.float16, 2e-2)
    return names(engine)


def test_q_and_k_are_normed_and_rotated_by_their_gemm(target, device):
    module, args = JointAttention(stacked), tokens(1, 19, 45)
    assert "reduction" not in "".join(compared(module, args, target, device))


@pytest.mark.slow
@pytest.mark.parametrize("rotated", [stacked, assigned])
def test_at_any_lengths(target, device, rotated):
    plain = randomised(JointAttention(rotated)).half()
    fast = tw.accelerate(Function(plain.forward), target=target)
    for sizes in ((2, 7, 33), (3, 70, 9)):
        want = reference(plain, args := tokens(*sizes, torch.float16))
        plain.to(device)
        check(fast(*[each.to(device) for each in args]), want, torch.float16, 2e-2)
    assert "reduction" not in "".join(names(tw.engines(fast)[0]))


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(channels, channels, 3, padding=1), nn.LayerNorm(channels)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        x = x + self.conv(x)
        rows = x.permute(0, 2, 3, 1)
        return x, F.silu(self.norm(rows)), rows.mean(-1)


def test_a_convolution_stores_its_result_its_norm_and_a_statistic(target, device):
    image = torch.randn(2, 96, 7, 9).to(memory_format=torch.channels_last)
    assert compared(Residual(96), [image], target, device) in (["gemm"], ["halo_conv"])


def test_rows_that_read_their_neighbours_or_a_later_result_stay_apart(target, device):
    def function(x, w):
        heads, later = (x @ w).unflatten(-1, (2, 32)), (x @ w.T).unflatten(-1, (2, 32))
        return heads.roll(1, 1) * heads.square().mean(-1, keepdim=True), (later @ w[:32, :32]) * later.amax(-1, True)

    assert "reduction" in "".join(
        compared(Function(function), [torch.randn(40, 64), torch.randn(64, 64) / 8], target, device)
    )


def test_rows_that_are_longer_than_the_gemms_or_are_not_float32_stay_apart(target, device):
    def function(x, w):
        large = (x @ w > 0) * (2**40 + 1)
        return F.layer_norm((x @ w.flip(0)).view(-1, 2, 32), (2, 32)), large, large.sum(-1)

    agrees(function, [torch.randn(40, 64).half(), torch.randn(64, 32).half()], target, device)


class Stacked(nn.Module):
    """One weight makes q, k, v and both halves of a SwiGLU, and the rotation is a product of complex numbers."""

    def __init__(self):
        super().__init__()
        self.all, self.q, self.k = nn.Linear(64, 3 * 64 + 2 * 128), nn.RMSNorm(32), nn.LayerNorm(32)

    def forward(self, x, angles):
        q, k, v, gate, up = self.all(x).split([64, 64, 64, 128, 128], -1)
        turns = torch.polar(torch.ones_like(angles).float(), angles.float()).unsqueeze(1)

        def rotated(heads):
            pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)

        q, k = (rotated(norm(each.unflatten(-1, (2, 32)))) for norm, each in ((self.q, q), (self.k, k)))
        return q, k, v + 1, F.silu(gate) * up


def test_each_projection_of_a_stacked_weight_gets_its_epilogue(target, device):
    found = compared(Stacked(), [torch.randn(2, 37, 64), torch.randn(37, 16)], target, device)
    assert found == ["pointwise", "pointwise", "gemm"]  # The cosines and sines come first.


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 256), packed_layer("fp8 1x0 w8a8", 72, 384, torch.bfloat16)

    def parts(self, x, other):
        return torch.cat([other, F.gelu(self.up(x))], 1)

    def forward(self, x, other):
        return self.down(self.parts(x, other))


def test_an_activation_is_rounded_to_fp8_by_its_gemm_even_inside_a_concatenation(target, device):
    module = Joined().to(device, torch.bfloat16)
    x, other = (torch.randn(131, width, device=device, dtype=torch.bfloat16) for width in (64, 128))
    other *= 10
    engine = build(module, [x, other], target, device, [{0: Dim.DYNAMIC}] * 2)
    found, wide = engine(x, other), module.float()
    assert sorted(names(engine)) == ["gemm", "gemm", "reduction"]
    assert any("coarse::sigmoid" in each.kernel.get_kernel_source() for each in engine.report().kernels)
    wanted = F.linear(in_fp8(wide.parts(x.float(), other.float())), wide.down.weight, wide.down.bias)
    assert error(found, wanted) < 2**-8


class Gated(nn.Module):
    def __init__(self, format):
        super().__init__()
        sizes = (384, 128), (384, 128), (72, 384)
        self.gate, self.up, self.down = (packed_layer(f"fp8 {format} w8a8", *each, torch.bfloat16) for each in sizes)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


@pytest.mark.parametrize("format", [pytest.param("1x0", marks=pytest.mark.slow), "128x128"])
def test_a_gated_activation_is_rounded_to_fp8_by_its_gemm(target, device, format):
    module, x = Gated(format).to(device, torch.bfloat16), torch.randn(131, 128, device=device, dtype=torch.bfloat16)
    engine = build(module, [x], target, device)
    found, wide = engine(x), module.float()
    assert names(engine) == ["reduction", "gemm", "gemm"]
    gate, up = (F.linear(in_fp8(x), each.weight, each.bias) for each in (wide.gate, wide.up))
    assert error(found, F.linear(in_fp8(F.silu(gate) * up), wide.down.weight, wide.down.bias)) < 2**-7


@pytest.mark.parametrize("is_k_major", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_gated_gemm_stores_its_gate_beside_the_norm_of_their_product(target, device, is_k_major):
    def function(x, w):
        gate, up = (x @ (w.T if is_k_major else w.view(64, 256))).chunk(2, -1)
        return gate.tanh(), F.rms_norm((gate.sigmoid() * up).unflatten(-1, (2, 64)), (64,))

    assert compared(Function(function), [torch.randn(70, 64), torch.randn(256, 64) / 8], target, device) == ["gemm"]


def test_rows_stay_apart_if_no_tile_is_wide_enough_for_all_their_accumulators(target, device):
    def function(x, w):
        gate, up = (x @ w.T).chunk(2, -1)
        return [F.rms_norm(gate.sigmoid() * up, (192,))]

    args = [torch.randn(70, 64), torch.randn(384, 64) / 8]
    assert compared(Function(function), args, target, device) == ["gemm", "reduction"]
