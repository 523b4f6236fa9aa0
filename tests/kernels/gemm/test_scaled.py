"""GEMMs in fp8."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tilewright as tw
from tests.graph.passes.test_joined_tokens import HAS_HOPPER
from tests.kernels.gemm.test_dequant import packed_layer
from tests.kernels.gemm.test_packed import GPUS, Block

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SUM_ERROR = 5e-4  # Hopper sums a block's products with about 14 bits.


def error(found, wanted):
    return (found.double() - wanted.double()).norm() / wanted.double().norm()


def in_fp8(x, columns=128):
    """The values that a row keeps, with a scale for every so many columns."""
    blocks = F.pad(x.float(), (0, -x.shape[1] % columns)).unflatten(1, (-1, columns))
    scales = (blocks.abs().amax(2, keepdim=True) * (1 / 448)).clamp(min=2.0**-126)
    return ((blocks * (1 / scales)).to(E4M3).float() * scales).flatten(1)[:, : x.shape[1]]


@torch.no_grad()
@pytest.mark.parametrize(
    ("format", "arch"),
    [("1x0", "sm_90a"), ("128x128", "sm_90a"), pytest.param("128x128", "sm_89", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("target", GPUS)
def test_each_block_of_a_row_is_rounded_at_its_own_scale(format, arch, target, device):
    layer, x = packed_layer(f"fp8 {format} w8a8", 264, 328, torch.bfloat16), torch.randn(131, 328)
    x[0], x[1, :128], x[2], x[3], x[-1, 5], x[-2, 300] = (
        0,
        x[1, :128] * 1e4,
        x[2] * 1e-30,
        x[3] * 1e30,
        torch.inf,
        torch.nan,
    )
    layer, x, layer.bias = layer.to(device, torch.bfloat16), x.to(device, torch.bfloat16), None
    engine = tw.compile_model(layer, (x,), target=target + f" -arch={arch}" * (target == "sim"))
    found, wanted = engine(x), in_fp8(x).double() @ layer.float().weight.double().T
    assert [each.name for each in engine.report().kernels] == ["reduction", "gemm"]
    assert not found[0].any()
    assert not found[-2:].isfinite().any()
    assert max(map(error, found[1:-2], wanted[1:-2])) < 2**-8


@torch.no_grad()
@pytest.mark.parametrize("format", [pytest.param("1x0", marks=pytest.mark.slow), "128x128"])
@pytest.mark.parametrize("target", GPUS)
def test_siblings_share_their_rounded_rows_and_keep_their_epilogues(format, target, device):
    block = Block(f"fp8 {format} w8a8", 256, torch.float16).to(device, torch.float16)
    x = torch.randn(131, 256, device=device, dtype=torch.float16)
    engine = tw.compile_model(block, (x,), target=target, dynamic_shapes=({0: Dim("m", min=2)},))
    found, names = engine(x), [each.name for each in engine.report().kernels]
    assert names == ["reduction", *["gemm"] * (len(names) - 1)]
    assert max(map(error, found, block.float()(in_fp8(x)))) < 2**-11 + 2 * SUM_ERROR


@torch.no_grad()
@pytest.mark.parametrize("target", ["sim -arch=sm_90a", *["cuda"] * HAS_HOPPER])
def test_a_norm_rounds_each_row_at_one_scale(target, device):
    model = nn.Sequential(nn.RMSNorm(320), packed_layer("fp8 1x0 w8a8", 72, 320, torch.bfloat16))
    x = torch.randn(131, 320)
    x[0], x[1, 7], x[-1, 5] = 0, 1e3, torch.nan
    model, x = model.to(device, torch.bfloat16), x.to(device, torch.bfloat16)
    engine = tw.compile_model(model, (x,), target=target, dynamic_shapes=({0: Dim("m", min=129, max=256)},))
    found, (norm, layer) = engine(x), model.float()
    wanted = F.linear(in_fp8(F.rms_norm(x.float(), (320,), norm.weight), 320), layer.weight, layer.bias)
    assert [each.name for each in engine.report().kernels] == ["reduction", "gemm"]
    assert found[-1].isnan().all()
    assert error(found[:-1], wanted[:-1]) < 2**-8


class ScaledMm(nn.Module):
    def forward(self, a, b, scale_a, scale_b, bias):
        return torch._scaled_mm(a, b.t(), scale_a, scale_b, bias, out_dtype=torch.bfloat16).relu()


@pytest.mark.parametrize(
    ("scales", "a_dtype"), [(((), ()), E5M2), (((40, 1), (1, 144)), E4M3), (((40, 4), (4, 2)), E4M3)]
)
def test_scaled_mm_takes_scales_by_tensor_by_row_and_by_block(scales, a_dtype, target, device):
    a, b = torch.randn(40, 512, device=device).to(a_dtype), torch.randn(144, 512, device=device).to(E4M3)
    scale_a, scale_b = (torch.rand(shape[::-1], device=device).t() + 0.5 for shape in scales)
    bias = torch.randn(144, device=device).bfloat16()
    left, right = scale_a, scale_b
    if scales[0] == (40, 4):
        left, right = (
            scale_a.repeat_interleave(128, 1),
            torch.kron(scale_b.contiguous(), a.new_ones(128, 128, dtype=torch.float32))[:, :144],
        )
    wanted = ((a.double() * left) @ (b.double().T * right) + bias).relu()
    engine = tw.compile_model(ScaledMm(), (a, b, scale_a, scale_b, bias), target=target)
    assert error(engine(a, b, scale_a, scale_b, bias), wanted) < 2**-9 + SUM_ERROR
    assert [each.name for each in engine.report().kernels] == ["gemm"]


@torch.no_grad()
@pytest.mark.parametrize("target", GPUS)
def test_few_tiles_split_k(target, device):
    layer = packed_layer("fp8 128x128 w8a8", 72, 4096, torch.bfloat16).to(device, torch.bfloat16)
    x = torch.randn(20, 4096, device=device, dtype=torch.bfloat16)
    engine = tw.compile_model(layer, (x,), target=target)
    assert "clusters of" in str(engine.report().kernels[-1].kernel.report())
    assert error(engine(x), layer.float()(in_fp8(x))) < 2**-9 + SUM_ERROR
