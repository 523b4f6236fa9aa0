"""Pointwise kernels whose tensors lie in different orders, or in rows that are not aligned."""

import re

import pytest
import torch
from torch.export import Dim

import tilewright as tw
from tests.graph.helpers import Function, agrees, build

pytestmark = pytest.mark.parametrize("target", ["cuda" if torch.cuda.is_available() else "sim"])


def permuted(*order):
    return lambda x: x.permute(order).contiguous()


TRANSPOSES = {
    "ragged tiles": (permuted(2, 1, 0), (85, 3, 131), torch.float16),
    "to channels-last": (permuted(0, 2, 3, 1), (2, 96, 14, 14), torch.bfloat16),
    "three channels": (permuted(0, 2, 3, 1), (2, 3, 80, 71), torch.float32),
    "three rows": (lambda x: x + x.view(4, 2801, 3).mT, (4, 3, 2801), torch.float16),
    "both sides short": (permuted(2, 1, 0), (5, 2300, 3), torch.float32),
    "pairs": (permuted(1, 0, 2), (150, 120, 2), torch.float16),
    "bytes": (lambda x: (x > 0).mT.contiguous() ^ (x[:, 0] > 0), (200, 170), torch.float32),
    "results in both orders": (lambda x: (y := x.exp(), (y + 1).mT.contiguous()), (2, 130, 136), torch.float32),
}  # fmt: skip


@pytest.mark.parametrize("name", TRANSPOSES)
def test_a_transpose_goes_through_shared_memory(name, target, device):
    function, shape, dtype = TRANSPOSES[name]
    agrees(function, [torch.randn(shape, dtype=dtype)], target, device, kernels=["transpose"])


def test_a_pool_is_stored_in_both_memory_formats_by_one_kernel(target, device):
    def both_ways(x):
        pooled = torch.nn.functional.max_pool2d(x, 3, 2, 1)
        return pooled, pooled.contiguous(memory_format=torch.channels_last)

    agrees(both_ways, [torch.randn(2, 72, 35, 33)], target, device, kernels=["transpose"])


def test_a_transpose_takes_any_sizes(target, device):
    shapes = [{0: Dim("b", min=2, max=9), 2: Dim("h", min=2, max=99), 3: Dim("w", min=2, max=99)}]
    engine = build(Function(permuted(0, 2, 3, 1)), [torch.randn(2, 40, 9, 9).half()], target, device, [shapes])
    assert [call.name for call in engine.report().kernels] == ["transpose"]
    for height, width in ((2, 2), (16, 8), (13, 11)):
        x = torch.randn(3, 40, height, width, device=device).half()
        assert torch.equal(engine(x), x.permute(0, 2, 3, 1))


@pytest.mark.parametrize(("width", "lanes"), [(2681, ["8"]), (45, ["8"]), (2684, ["4"])])
def test_ragged_rows_are_stored_by_aligned_vectors(width, lanes, target, device):
    x = torch.randn(560_000 // width, width).half()
    engine = agrees(lambda x: x.roll((1, 3), (0, 1)) + x, [x], target, device)
    source = engine.report().kernels[0].kernel.get_kernel_source()
    assert list({*re.findall(r"store_vector<(\d+)>", source)}) == lanes


def test_a_concatenation_computes_its_parts_where_they_go(target, device):
    agrees(lambda x: torch.cat([x, x.sin()], -1), [torch.randn(9, 24)], target, device, kernels=["pointwise"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [72, 68, 70])
def test_rows_are_added_a_vector_at_a_time(width, dtype, target, device):
    x, places = torch.randint(-9, 9, (2, 7, width)).to(device, dtype), torch.tensor([3, 0, 3, 6, 1, 3, 0]).to(device)
    engine = tw.compile_model(Function(lambda x, places: x.index_add(1, places, x)), (x, places), target=target)
    assert torch.equal(engine(x, places), x.index_add(1, places, x))
    assert [call.name for call in engine.report().kernels][-1] == "scatter_add"  # It adds in the result's own memory.
    [scatter] = (call.kernel for call in engine.report().kernels if call.name == "scatter_add")
    assert "add_vector" in scatter.get_kernel_source() or not scatter.target.chip.arch.startswith("sm_90a")
