"""GEMMs with packed weights, in every format."""

import pytest
import torch
from torch import nn

import tilewright as tw
from tests.kernels.gemm.test_skinny import check
from tilewright.graph.ops.quantized import PackedWeight
from tilewright.integrations.quantization.layers import PackedLayer
from tilewright.language.core.formats import WeightFormat

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_weight(format, shape, dtype=torch.float16):
    """A packed weight whose scales have that dtype if they may, and its values by the table."""
    format, (*leading, n, k) = WeightFormat.parse(format), shape
    blocks = (*leading, -(-n // format.rows), -(-k // (format.group or k)))
    codes, zeros = torch.randint(2**format.bits, shape), None
    if format.kind == "fp8":
        codes, scales = (torch.randn(shape) * 50).to(torch.float8_e4m3fn), (torch.rand(blocks) + 0.5) / 2000
    elif format.kind == "mxfp4":
        scales = torch.randint(118, 122, blocks, dtype=torch.uint8)
    else:
        scales, zeros = (
            ((torch.rand(blocks) + 0.5) / 2 ** (format.bits + 3)).to(dtype),
            torch.randint(2**format.bits, blocks),
        )

    def spread(each):
        return each.double()[..., torch.arange(n) // format.rows, :][..., torch.arange(k) // (format.group or k)]

    if format.kind == "mxfp4":
        values = E2M1[codes] * 2 ** (spread(scales) - 127)
    else:
        values = (codes.double() - (0 if zeros is None else spread(zeros))) * spread(scales)
    return PackedWeight.of(format, codes, scales, zeros), values


def packed_layer(format, n, k, dtype=torch.float16):
    return PackedLayer.convert(nn.Linear(k, n), {"weight": random_weight(format, (n, k), dtype)[0]}, dtype)


@pytest.mark.parametrize("format", ["int4 1x32", "int4 1x24", "int8 1x0", "fp8 1x0", "fp8 16x32", "mxfp4 1x32"])
def test_a_packed_weight_unpacks_to_its_values(format):
    weight, values = random_weight(format, (2, 37, 104))
    assert torch.equal(weight.unpack(torch.float32), values.float())
    assert all(each.stride(1) * each.itemsize % 16 == 0 for each in (weight.codes, weight.scales))


@pytest.mark.parametrize(
    ("m", "format", "dtype"),
    [
        (1, "int4 1x32", torch.float16),
        (1, "int8 1x64", torch.bfloat16),
        (1, "fp8 16x128", torch.bfloat16),
        (1, "mxfp4 1x32", torch.bfloat16),
        pytest.param(1, "fp8 1x0", torch.float16, marks=pytest.mark.slow),
        pytest.param(1, "int4 1x96", torch.bfloat16, marks=pytest.mark.slow),
        pytest.param(1, "int4 1x256", torch.float32, marks=pytest.mark.slow),
        (13, "int4 1x64", torch.bfloat16),
        (2, "int4 1x0", torch.float16),
        (7, "int8 1x32", torch.float16),
        (3, "fp8 1x0", torch.bfloat16),
        (5, "mxfp4 1x32", torch.bfloat16),
        pytest.param(5, "mxfp4 1x32", torch.float16, marks=pytest.mark.slow),
        pytest.param(9, "fp8 128x128", torch.float16, marks=pytest.mark.slow),
        pytest.param(3, "int4 1x96", torch.float32, marks=pytest.mark.slow),
    ],
)
def test_packed_weights_are_unpacked_inside_the_gemm(m, format, dtype, target, device):
    layer = packed_layer(format, 141, 1216, dtype)
    assert check(layer, [torch.randn(m, 1216) * 100], target, device, dtype) == ["skinny_gemm"]


@torch.no_grad()
@pytest.mark.parametrize(("dtype", "sizes"), [(torch.float16, (1e-3, 1e3)), (torch.bfloat16, (1e-33, 1e33))])
def test_each_row_meets_packed_weights_at_its_own_scale(dtype, sizes, target, device):
    layer = packed_layer("int4 1x128", 40, 2304, dtype).to(device)
    layer.bias, x = None, torch.randn(7, 2304) * torch.tensor([*sizes, 1, 1e-2, 0, 1, 1])[:, None]
    x[3, -1], x[5, 3], x[6, 9] = 100, torch.inf, torch.nan
    x = x.to(device, dtype)
    found = tw.compile_model(layer, [x], target=target)(x).double()
    wanted = x[:5].double() @ layer.float().weight.double().T
    assert ((found[:5] - wanted).abs().amax(1) <= torch.finfo(dtype).eps * wanted.abs().amax(1)).all()
    assert not found[5:].isfinite().any()


@torch.no_grad()
def test_one_row_meets_packed_weights_at_any_scale(target, device):
    layer = packed_layer("int4 1x128", 24, 8192 + 384, torch.bfloat16).to(device)
    layer.bias, x = None, torch.randn(1, layer.in_features).to(device, torch.bfloat16)
    engine, weight = tw.compile_model(layer, [x], target=target), layer.packed("weight").unpack(torch.float64)
    for row in (
        x * 1e-30,
        x * 1e30,
        x * 0,
        x * torch.logspace(-9, 9, x.shape[1]).to(x),
        x.index_fill(1, x.argmax(), 1e4),
    ):
        wanted = row.double() @ weight.T
        assert (engine(row) - wanted).abs().max() <= torch.finfo(x.dtype).eps * wanted.abs().max()
    for special in (torch.inf, torch.nan):
        assert not engine(x.index_fill(1, x.argmax(), special)).isfinite().any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_largest_tiles_fit_the_chip_with_the_least_shared_memory(dtype):
    layer = packed_layer("int8 1x128", 64, 1024, dtype)
    assert check(layer, [torch.randn(16, 1024)], "sim -arch=sm_86", "cpu", dtype)[-1] == "skinny_gemm"


@pytest.mark.parametrize(("m", "format"), [(17, "mxfp4 1x32"), (17, "fp8 16x32"), (1, "int4 1x24")])
def test_a_large_m_or_an_odd_group_is_compiled_too(m, format):
    check(packed_layer(format, 40, 104), [torch.randn(m, 104)], "cpu", "cpu", torch.float32)
