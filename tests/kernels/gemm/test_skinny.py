"""Skinny GEMM and GEMV, with their prologues and epilogues."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from tests.graph.helpers import Function, agrees
from tilewright.backends.cuda.chips import CHIPS
from tilewright.graph.passes import partial_reductions
from tilewright.kernels.gemm import template


class Projections(nn.Module):
    """A norm, stacked projections with grouped heads, a rotary embedding and two cache writes."""

    def __init__(self, rows, width=32):
        super().__init__()
        self.norm, self.qkv = nn.RMSNorm(264, 1e-5), nn.Linear(264, 5 * width)
        nn.init.normal_(self.norm.weight)
        self.register_buffer("keys", torch.randn(rows, 1, 7, width))
        self.register_buffer("values", torch.randn(rows, 1, 7, width))

    def forward(self, x, cos, sin, position):
        def rotated(heads):
            low, high = heads.chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

        q, k, v = self.qkv(self.norm(x)).view(len(x), 5, 1, -1).split([3, 1, 1], dim=1)
        self.keys.index_copy_(2, position, rotated(k))
        self.values.index_copy_(2, position, v)
        return rotated(q)


class Gated(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate, self.up, self.down = nn.Linear(width, hidden), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class Reading(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(256, 72), nn.Linear(256, 72), function

    def forward(self, x):
        return self.function(self.first(x), self.second(x), x)


@torch.no_grad()
def check(module, inputs, target, device, dtype):
    """Compares the result and the buffers with float32, and gives the names of the kernels."""
    module = module.eval().to(device, dtype)
    inputs = [x.to(device, dtype if x.is_floating_point() else None) for x in inputs]
    exact = copy.deepcopy(module).float()
    engine = tw.compile_model(module, inputs, target=target)
    found, expected = engine(*inputs), exact(*(x.float() if x.is_floating_point() else x for x in inputs))
    for ours, wanted in zip((found, *module.buffers()), (expected, *exact.buffers()), strict=True):
        error = (ours.double() - wanted.double()).abs().max()
        assert error <= max(2 * torch.finfo(dtype).eps, 2e-6) * wanted.double().abs().max()
    assert not engine.report().fallbacks
    return [call.name for call in engine.report().kernels]


@pytest.mark.parametrize("rows", [1, 3])
def test_rotary_embedding_and_cache_writes_are_epilogues(rows, target, device):
    inputs = torch.randn(rows, 264), torch.randn(16), torch.randn(16), torch.tensor([4])
    names = check(Projections(rows), inputs, target, device, torch.float16)
    assert names == ["assertions"] * (target != "cpu") + ["reduction"] * (rows > 1) + ["skinny_gemm"]


@pytest.mark.parametrize("rows", [11, 40])
def test_with_wgmma_a_batch_of_decoding_steps_streams_its_weights_too(rows, monkeypatch):
    monkeypatch.setattr(template, "LEAST_STREAMED", 1)
    inputs = torch.randn(rows, 264), torch.randn(32), torch.randn(32), torch.tensor([4])
    assert check(Projections(rows, 64), inputs, "sim -arch=sm_90a", "cpu", torch.float16)[-1] == "skinny_gemm"


def test_an_argmax_runs_on_from_tile_to_tile_whatever_the_number_of_rows(monkeypatch):
    monkeypatch.setattr(partial_reductions, "LONGEST_RESIDENT_ROW", 0)
    monkeypatch.setattr(template, "LEAST_STREAMED", 1)
    monkeypatch.setitem(CHIPS, "sm_90a", replace(CHIPS["sm_90a"], sms=5))
    layer = nn.Linear(256, 2056, bias=False).half().requires_grad_(False)
    layer.weight.copy_(torch.randint(-1, 2, layer.weight.shape))  # The sums are exact, and many tie.
    model = tw.accelerate(
        nn.Sequential(copy.deepcopy(layer), Function(lambda x: x.argmax(1))), target="sim -arch=sm_90a"
    )
    for rows in (19, 50):
        x = torch.randint(-1, 2, (rows, 256)).half()
        assert torch.equal(model(x), layer(x).argmax(1))
        assert [call.name for call in tw.engines(model)[0].report().kernels] == ["skinny_gemm", "split_reduction"]


def test_a_gated_block_of_gemvs_is_two_launches(target, device):
    assert check(Gated(520, 1096), [torch.randn(1, 520) + 3], target, device, torch.bfloat16) == ["skinny_gemm"] * 2


@pytest.mark.parametrize("arch", ["sm_90a", pytest.param("sm_80", marks=pytest.mark.slow)])
def test_a_block_of_a_gemv_takes_several_tiles(arch, monkeypatch):
    """Ten blocks take these in 2 and in 4 laps, the last of which are ragged."""
    monkeypatch.setitem(CHIPS, arch, replace(CHIPS[arch], sms=5))
    inputs, target = (torch.randn(1, 264), torch.randn(24), torch.randn(24), torch.tensor([4])), f"sim -arch={arch}"
    check(Projections(1, 48), inputs, target, "cpu", torch.float16)
    check(Gated(520, 307), [torch.randn(1, 520)], target, "cpu", torch.bfloat16)


@pytest.mark.parametrize("k", [515, 6200])
def test_a_gemv_on_the_tensor_cores_takes_unaligned_and_long_rows(k):
    layers = nn.Sequential(nn.RMSNorm(k, 1e-5), nn.Linear(k, 77))
    nn.init.normal_(layers[0].weight)
    assert check(layers, [torch.randn(1, k)], "sim -arch=sm_90a", "cpu", torch.float16) == ["skinny_gemm"]


@pytest.mark.parametrize("m", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_few_rows_read_large_unaligned_weights_in_place(m, target, device, monkeypatch):
    monkeypatch.setattr(template, "LARGE_WEIGHTS", 2**15)
    monkeypatch.setattr(template, "LEAST_N_IN_PLACE", 64)
    assert check(nn.Linear(518, 70), [torch.randn(m, 518)], target, device, torch.float16).count("pointwise") <= 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)])
def test_a_float32_gemv_widens_its_operands(dtype, target, device):
    layer, x = nn.Linear(520, 24, bias=False).bfloat16(), torch.randn(1, 520).to(dtype)
    want = x.double() @ layer.weight.double().T
    layer.forward = lambda x: x.float() @ layer.weight.float().T
    engine = tw.compile_model(layer.to(device), (x.to(device),), target=target)
    torch.testing.assert_close(engine(x.to(device)).cpu(), want.float(), rtol=1e-6, atol=1e-6)
    assert [call.name for call in engine.report().kernels] == ["skinny_gemm"]


def test_a_map_between_two_gemvs_is_an_epilogue_if_it_can_be_and_else_a_prologue():
    layers = nn.Sequential(nn.Tanh(), nn.Linear(256, 256), nn.SiLU(), nn.Linear(256, 64))
    launches = agrees(layers, (torch.randn(1, 256),), kernels=["skinny_gemm"] * 2).report().kernels
    assert [call.operators for call in launches] == [("tanh", "linear", "silu"), ("linear",)]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, x: a.flip(0) * b,
        lambda a, b, x: a * b.roll(5, 1) + a[:, :1],
        lambda a, b, x: torch.cat([a.softmax(1), (b * x[:, :72]).relu()], dim=1),
        lambda a, b, x: a[:, ::2] + b[:, 1::2],
    ],
    ids=["other row", "other columns", "reduced", "strided"],
)
def test_readers_that_cannot_be_epilogues_come_after(function):
    names = check(Reading(function), [torch.randn(2, 256)], "cpu", "cpu", torch.float16)
    assert names[0] == "skinny_gemm" and len(names) > 1
