"""The dense GEMM on packed weights."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tilewright as tw
from tests.kernels.gemm.test_dequant import packed_layer
from tests.kernels.gemm.test_skinny import check

HALF, BFLOAT = torch.float16, torch.bfloat16
GPUS = ["sim", *["cuda"] * torch.cuda.is_available()]


class Block(nn.Module):
    """Rotates the halves of each head of q, and gates. No width is a whole number of tiles."""

    def __init__(self, format, k, dtype):
        super().__init__()
        self.q, self.v, self.gate, self.up = (packed_layer(format, n, k, dtype) for n in (192, 72, 136, 136))

    def forward(self, x):
        q = self.q(x).unflatten(1, (3, 64))
        rotated = q * 0.6 + torch.cat([-q[..., 32:], q[..., :32]], dim=-1) * 0.8
        return rotated, self.v(x), F.silu(self.gate(x)) * self.up(x)


@pytest.mark.parametrize(
    ("m", "format", "dtype", "arch"),
    [
        (70, "int4 1x128", BFLOAT, "sm_90a"),
        (17, "mxfp4 1x32", BFLOAT, "sm_90a"),
        (3, "int4 1x24", HALF, "sm_90a"),
        (40, "fp8 16x32", BFLOAT, "sm_90a"),
        (40, "int8 1x0", HALF, "sm_80"),
        pytest.param(300, "int4 1x32", HALF, "sm_90a", marks=pytest.mark.slow),
        pytest.param(40, "int8 1x96", torch.float32, "sm_90a", marks=pytest.mark.slow),
        pytest.param(200, "int4 1x64", BFLOAT, "sm_86", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("target", GPUS)
def test_no_weight_is_unpacked_in_memory(m, format, dtype, arch, target, device):
    target += f" -arch={arch}" * (target == "sim")
    assert check(packed_layer(format, 141, 1216, dtype), [torch.randn(m, 1216)], target, device, dtype) == ["gemm"]


@torch.no_grad()
@pytest.mark.parametrize("format", ["int4 1x64", pytest.param("fp8 128x128", marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", GPUS)
def test_one_plan_fuses_epilogues_for_few_rows_and_many(format, target, device):
    block, x = Block(format, 256, HALF).to(device, HALF), torch.randn(45, 256, device=device, dtype=HALF)
    engine = tw.compile_model(block, (x,), target=target, dynamic_shapes=({0: Dim("m", min=2)},))
    for rows in (x, x[:5]):
        for found, wanted in zip(engine(rows), block(rows), strict=True):
            torch.testing.assert_close(found, wanted, rtol=4e-3, atol=4e-3)
        assert {each.name for each in engine.report().kernels} <= {"gemm", "skinny_gemm"}
