"""Skinny GEMM and GEMV, with their prologues and epilogues, and with packed weights."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import tilewright as tw
from tests.graph.helpers import agrees
from tilewright.graph.ops.quantized import unpack
from tilewright.integrations.transformers.weights import PackedLinear, pack


class Projections(nn.Module):
    """A norm, stacked projections with grouped heads, a rotary embedding and two cache writes."""

    def __init__(self, rows):
        super().__init__()
        self.norm, self.qkv = nn.RMSNorm(264, 1e-5), nn.Linear(264, 5 * 32)
        nn.init.normal_(self.norm.weight)
        self.register_buffer("keys", torch.randn(rows, 1, 7, 32))
        self.register_buffer("values", torch.randn(rows, 1, 7, 32))

    def forward(self, x, cos, sin, position):
        def rotated(heads):
            low, high = heads.chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

        q, k, v = self.qkv(self.norm(x)).view(len(x), 5, 1, 32).split([3, 1, 1], dim=1)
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
        assert error <= max(2 * torch.finfo(dtype).eps, 2e-6) * wanted.abs().max()
    assert not engine.report().fallbacks
    return [call.name for call in engine.report().kernels]


@pytest.mark.parametrize("rows", [1, 3])
def test_rotary_embedding_and_cache_writes_are_epilogues(rows, target, device):
    inputs = torch.randn(rows, 264), torch.randn(16), torch.randn(16), torch.tensor([4])
    names = check(Projections(rows), inputs, target, device, torch.float16)
    assert names == ["assertions"] * (target != "cpu") + ["reduction"] * (rows > 1) + ["skinny_gemm"]


def test_a_gated_block_of_gemvs_is_two_launches(target, device):
    assert check(Gated(264, 1100), [torch.randn(1, 264) + 3], target, device, torch.bfloat16) == ["skinny_gemm"] * 2


def test_a_map_between_two_gemvs_is_an_epilogue_if_it_can_be_and_else_a_prologue():
    layers = nn.Sequential(nn.Tanh(), nn.Linear(256, 256), nn.SiLU(), nn.Linear(256, 64))
    launches = agrees(layers, (torch.randn(1, 256),), kernels=["skinny_gemm"] * 2).report().kernels
    assert [call.operators for call in launches] == [("tanh", "linear", "silu"), ("linear",)]


@pytest.mark.parametrize(("rows", "bits", "group"), [(1, 4, 32), (1, 8, 64), (13, 4, 64), (2, 4, 32), (7, 8, 32)])
def test_packed_weights_are_unpacked_inside_the_gemm(rows, bits, group, target, device):
    layer = PackedLinear(torch.randn(77, 1216).half() / 30, nn.Parameter(torch.randn(77)), bits, group)
    names = check(layer, [torch.randn(rows, 1216) * 100], target, device, torch.float16)
    assert names == ["arrange_rows"] * (rows > 1 and target != "cpu") + ["skinny_gemm"]


@torch.no_grad()
@pytest.mark.parametrize(
    ("dtype", "bits", "columns", "sizes"),
    [
        (torch.float16, 4, 8500, (1e-4, 1e4)),
        (torch.bfloat16, 4, 40, (1e-33, 1e33)),
        (torch.bfloat16, 8, 40, (1e-9, 1e9)),
    ],
)
def test_each_row_meets_packed_weights_at_its_own_scale(dtype, bits, columns, sizes, target, device):
    depth = 128 if columns > 100 else 2304
    layer = PackedLinear(torch.randn(columns, depth).to(dtype) / 50, None, bits, 128).to(device)
    x = torch.randn(7, depth) * torch.tensor([*sizes, 1, 1e-2, 0, 1, 1])[:, None]
    x[3, -1], x[5, 3], x[6, 9] = 100, torch.inf, torch.nan
    x = x.to(device, dtype)
    found = tw.compile_model(layer, [x], target=target)(x).double()
    wanted = x[:5].double() @ layer.float().weight.double().T
    assert ((found[:5] - wanted).abs().amax(1) <= torch.finfo(dtype).eps * wanted.abs().amax(1)).all()
    assert not found[5:].isfinite().any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_largest_tiles_fit_the_chip_with_the_least_shared_memory(dtype):
    layer = PackedLinear(torch.randn(64, 1024) / 30, None, 8, 128)
    assert check(layer, [torch.randn(16, 1024)], "sim -arch=sm_86", "cpu", dtype)[-1] == "skinny_gemm"


def test_a_large_m_unpacks_the_weight_first():
    layer = PackedLinear(torch.randn(40, 96), None, 4, 32)
    assert check(layer, [torch.randn(17, 96)], "cpu", "cpu", torch.float32) == ["pointwise", "gemm"]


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


@pytest.mark.parametrize("bits", [4, 8])
def test_packing_is_no_worse_than_rounding_to_the_nearest_step(bits):
    weight = torch.randn(5, 192)
    weight[1], weight[2, :64] = 0, 3.0
    groups = weight.view(5, 3, 64)
    step = (groups.amax(2) - groups.amin(2)) / (2**bits - 1)
    error = (unpack(*pack(weight, bits, 64), bits, 64) - weight).view(5, 3, 64)
    assert (error.square().mean(2).sqrt() <= 0.35 * step).all()


def small_gpt2():
    config = transformers.GPT2Config(vocab_size=97, n_embd=32, n_head=4, n_layer=1, n_positions=128, eos_token_id=None)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.filterwarnings("error:.*runs in PyTorch")
def test_a_quantised_model_generates_what_its_weights_give_in_pytorch():
    exact, tokens = small_gpt2(), torch.randint(97, (1, 6))
    model = tw.accelerate(copy.deepcopy(exact), target="cpu", weights="int8")
    assert not any(each.dim() == 2 for each in model.transformer.h.parameters())
    reply = model.generate(tokens, max_new_tokens=3, return_dict_in_generate=True, output_logits=True, pad_token_id=0)
    del model.forward
    with torch.no_grad():
        same, close = (each(reply.sequences[:, :-1]).logits[0, 5:] for each in (model, exact))
    torch.testing.assert_close(torch.cat(reply.logits), same)
    assert 0 < (same - close).norm() < 0.01 * close.norm()


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_a_model_that_reads_its_layers_weights_can_be_quantised():
    config = transformers.T5Config(vocab_size=97, d_model=32, d_ff=32, num_layers=1, decoder_start_token_id=0)
    exact, tokens = transformers.T5ForConditionalGeneration(config).eval(), torch.tensor([[4, 5]])
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    found, close = (
        model.generate(tokens, **options).logits[0]
        for model in (tw.accelerate(copy.deepcopy(exact), weights="int8"), exact)
    )
    assert 0 < (found - close).norm() < 0.05 * close.norm()


def test_a_bad_request_to_quantise_changes_nothing():
    model = small_gpt2()
    with pytest.raises(tw.TilewrightError, match='"int8", "int4" or None'):
        tw.accelerate(model, weights="int3")
    with pytest.raises(tw.TilewrightError, match="language models"):
        tw.accelerate(nn.Linear(32, 32), weights="int4")
    model.transformer.h[0].mlp.c_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(tw.TilewrightError, match="not finite"):
        tw.accelerate(model, weights="int4")
    assert "forward" not in vars(model) and not any(isinstance(each, PackedLinear) for each in model.modules())
    with pytest.raises(tw.TilewrightError, match="int4 already"):
        tw.accelerate(tw.accelerate(small_gpt2(), weights="int4"), weights="int8")
