"""What becomes one kernel, and that it is still right."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from tests.graph.helpers import Function, agrees, randomised
from tests.graph.random_graphs import check_graph
from tilewright.kernels.gemm import dense
from tilewright.kernels.gemm.schedule import GemmSchedule

HOPPER = "cuda" if torch.cuda.is_available() else "sim"
HOPPER_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def halves(*shapes, scale=1.0):
    return tuple((torch.randn(shape) * scale).half() for shape in shapes)


def transposed_chain(x, w, gain):
    heads = (x @ w).view(len(x), 3, 16).transpose(0, 1).float()
    return (heads * gain.view(3, 1, 16).expand(3, len(x), 16).float()).to(x.dtype).contiguous()


@pytest.mark.parametrize("split", range(1, 17))
def test_the_transposed_chain_is_one_kernel_under_every_split(monkeypatch, split):
    monkeypatch.setattr(dense, "gemm_schedules", lambda *_: [GemmSchedule(64, 16, 32, split=split)])
    args = halves((70, 1064), (1064, 48), (48,), scale=0.2)
    engine = agrees(transposed_chain, args, HOPPER, HOPPER_DEVICE, kernels=["gemm"])
    if split > 1 and engine.report().target.endswith("90a"):
        assert f"clusters of {split} blocks" in str(engine.report().kernels[0].kernel.report())


def test_a_split_convolution_runs_its_epilogue_once(monkeypatch):
    chosen = dense.gemm_schedules
    monkeypatch.setattr(dense, "gemm_schedules", lambda *args: [replace(chosen(*args)[0], split=3)])
    x, w, skip = (
        each.contiguous(memory_format=torch.channels_last)
        for each in halves((2, 64, 6, 5), (32, 64, 3, 3), (2, 32, 6, 5))
    )
    args = x, w / 16, skip
    agrees(lambda x, w, skip: F.silu(F.conv2d(x, w, padding=1) + 1) + skip, args, HOPPER, HOPPER_DEVICE, ["gemm"])


@pytest.mark.parametrize("rows", [3, 150], ids=["few-rows", "many-rows"])
def test_gated_pairs_are_one_kernel(target, device, rows):
    def geglu(x, w, bias):
        value, gate = F.linear(x, w, bias).chunk(2, -1)
        return value * F.gelu(gate)

    agrees(geglu, halves((2, rows, 40), (144, 40), (144,), scale=0.4), target, device, ["gemm"])


def test_converts_and_scales_go_into_the_gemm(target, device):
    def model(x, w, scale):
        return (x * 0.5) @ (w.to(x.dtype) * scale)

    args = torch.randn(9, 80).half(), torch.randint(-128, 128, (80, 24), dtype=torch.int8), torch.rand(24).half() / 99
    agrees(model, args, target, device, ["gemm"])


@pytest.mark.parametrize(("size", "scale"), [(100, 1e-4), (1e-4, 4096)])
def test_a_float16_product_may_be_out_of_range_until_it_is_scaled(size, scale):
    def model(x, w):
        return (x @ (w * scale)).flip(0), torch.addmm(w[0], x, w, beta=0, alpha=scale).flip(1)

    agrees(model, halves((9, 80), (80, 24), scale=size))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_fused_tensor_stays_within_its_own_extrema(target, device, dtype):
    def model(x):
        y = x * 0.3
        return y - y.amin(-1, True), y.max(-1, True).values - y, y / y.abs().amax(-1, True)

    x = torch.randn(16, 40_000 if device == "cuda" else 64, device=device).to(dtype)
    above, below, share = tw.compile_model(Function(model), (x,), target=target)(x)
    assert not above.amin(-1).any() and not below.amin(-1).any() and share.abs().amax(-1).eq(1).all()


def test_a_divisor_that_has_no_finite_reciprocal_may_follow_the_gemm():
    x = torch.randn(9, 80) * 2e-39
    agrees(lambda x, s, w: (x / s) @ w, [x, torch.full((9, 1), 2e-39), torch.randn(80, 24)], kernels=["gemm"])


def test_scales_keep_the_products_of_tiny_and_of_huge_rows_in_range():
    x = torch.randn(20, 32) * torch.tensor([1e-25, 1e25]).repeat(10)[:, None]
    agrees(lambda x, s: (x / s) @ (x / s).T, [x, x.abs().amax(1, keepdim=True)])


class Layer(nn.Module):
    """A Llama layer as transformers writes it, with grouped heads copied out and a dense mask."""

    def __init__(self, width=64):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(width, width), nn.Linear(width, width // 2), nn.Linear(width, width // 2)
        self.out, self.gain = nn.Linear(width, width), nn.Parameter(torch.rand(width))
        self.gate, self.up, self.down = nn.Linear(width, 96), nn.Linear(width, 96), nn.Linear(96, width)

    def forward(self, x, keep):
        wide = x.float()
        y = self.gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        q, k, v = (each(y).unflatten(-1, (-1, 16)).transpose(1, 2) for each in (self.q, self.k, self.v))
        place = torch.arange(x.shape[1], device=x.device)
        mask = (place <= place[:, None]) & keep[:, None, None]
        attended = F.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def test_a_transformer_layer_needs_no_pointwise_kernel(target, device):
    keep = torch.arange(150) >= torch.tensor([[0], [70]])
    engine = agrees(Layer().half(), (torch.randn(2, 150, 64).half(), keep), target, device)
    names = [call.name for call in engine.report().kernels if call.name != "reduction"]
    assert names == ["gemm", "attention", "gemm", "gemm", "gemm"]


def test_a_residual_block_is_its_convolutions(target, device):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(nn.Conv2d(32, 16, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
            self.second = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32))

        def forward(self, x):
            y = self.second(self.first(x))
            y += x
            return y.relu_()

    module = Block().to(memory_format=torch.channels_last)
    for norm in (module.first[1], module.second[1]):
        norm.running_mean.normal_()
        norm.running_var.uniform_(0.5, 2)
    x = torch.randn(2, 32, 9, 11).half().contiguous(memory_format=torch.channels_last)
    assert agrees(module.half(), (x,), target, device, ["gemm"] * 2).report().derived == ()


@pytest.mark.parametrize("fill", [-math.inf, -1e4])
def test_written_out_attention_keeps_its_answer_for_a_hidden_row(fill):
    def model(q, k, v, bias, hidden):
        return F.dropout((q @ k.mT / 4 + bias).masked_fill(hidden, fill).softmax(-1), training=False) @ v

    hidden = torch.rand(20, 30) < 0.3
    hidden[4] = True
    args = *(torch.randn(2, 3, length, 8) for length in (20, 30, 30)), torch.randn(3, 1, 30), hidden
    assert agrees(model, args).report().kernels[-1].name == "attention"


def test_a_window_in_a_mask_needs_no_mask(target, device):
    def model(stacked):
        distance = torch.arange(200, device=stacked.device)[:, None] - torch.arange(200, device=stacked.device)
        return F.scaled_dot_product_attention(*stacked.permute(2, 0, 3, 1, 4), (distance >= -3) & (distance < 50))

    agrees(model, halves((1, 200, 3, 2, 32)), target, device, ["attention"])


@pytest.mark.parametrize(("heads", "keys", "mask_heads"), [(3, 150, 1), (2, 50, 6), (1, 300, 6)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_lone_queries_that_share_their_keys(target, device, heads, keys, mask_heads, transposed):
    def model(q, k, v, shown):
        found = F.scaled_dot_product_attention(q, k, v, shown, enable_gqa=True)
        return found.view(23, 2, 3, 16).transpose(1, 2).contiguous() if transposed else found

    args = halves((23, 6, 1, 24), *((23, heads, keys, width) for width in (24, 16)))
    engine = agrees(model, (*args, torch.rand(23, mask_heads, 1, keys) < 0.7), target, device)
    assert {"attention", "decoding_attention"} & {call.name for call in engine.report().kernels}


def test_empty_tensors_among_those_that_share_a_launch(target, device):
    def model(*tensors):
        return [x * 2 for x in tensors], [F.rms_norm(x, (8,)) for x in tensors[:3]]

    agrees(model, tuple(torch.randn(rows, 8) for rows in (0, 3, 0, 1, 2, 5, 4)), target, device)


def test_the_copy_of_an_empty_result_reads_nothing():
    class Determinants(nn.Module):
        def forward(self, *matrices):
            return [tuple(torch.linalg.slogdet(each)) for each in matrices]

    matrices = tuple(map(torch.randn, [(1, 1, 2, 2), (3, 5, 5), (0, 5, 5), (2, 2)]))
    with pytest.warns(UserWarning, match="runs in PyTorch"):
        engine = tw.compile_model(Determinants(), matrices, target="cpu")
    torch.testing.assert_close(engine(*matrices), Determinants()(*matrices))


def test_dead_repeated_and_constant_work_is_not_launched():
    def model(x, w):
        x.exp().sum()
        table = torch.arange(8.0).cumsum(0).softmax(0)
        return (x @ w).tanh() + (x @ w).tanh() * table

    agrees(model, (torch.randn(5, 6), torch.randn(6, 8)), kernels=["gemm"])


def test_the_report_names_the_operators_of_each_launch():
    module = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16), nn.Tanh())
    launches = agrees(module, (torch.randn(4, 16),)).report().kernels
    assert [call.operators for call in launches] == [("layer_norm",), ("linear", "gelu"), ("linear", "tanh")]


def test_more_layers_build_no_more_kernels_and_need_no_more_memory():
    def report(layers):
        blocks = [nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16)) for _ in range(layers)]
        return agrees(randomised(nn.Sequential(*blocks)), (torch.randn(4, 16),)).report()

    few, many = report(3), report(30)
    assert len(many.kernels) == 10 * len(few.kernels) == 60
    assert {call.kernel for call in many.kernels} == {call.kernel for call in few.kernels}
    assert many.arena_bytes == few.arena_bytes


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(target, device, seed):
    check_graph(seed + 6 * sum(map(ord, target)), target, device)


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_an_empty_tensor_may_reach_an_operator_that_runs_in_pytorch():
    x = torch.randn(3, 0)
    assert tw.compile_model(Function(lambda x: (x + 1).softmax(-1)), (x,), target="cpu")(x).shape == (3, 0)


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_the_unused_results_of_an_operator_that_runs_in_pytorch_may_have_any_shape():
    module = nn.EmbeddingBag(5, 4, mode="sum", include_last_offset=True)
    args = torch.tensor([1, 2, 3, 0]), torch.tensor([0, 2, 4])
    torch.testing.assert_close(tw.compile_model(module, args, target="cpu")(*args), module(*args))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_weights_are_made_channels_last_in_one_launch(target, device, dtype):
    layers = nn.Conv2d(16, 48, 3), nn.Conv2d(48, 96, 3, padding=1), nn.Conv2d(96, 14, 3, groups=2)
    engine = agrees(nn.Sequential(*layers).to(dtype), (torch.randn(1, 16, 7, 7).to(dtype),), target, device)
    assert [each.name for each in engine.report().kernels].count("channels_last") == 1
    assert engine.report().derived == ("0.weight", "1.weight", "2.weight")
