"""Kinds of fault that users of graph compilers report. Each name starts with its kind."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tilewright as tw
from tests.graph.helpers import Function, build, check, compare, randomised, reference


@pytest.mark.parametrize("channels, groups, height, width", [(80, 2, 6, 10), (30, 6, 7, 3), (8, 8, 1, 37)])
def test_size_group_norm_on_any_image(target, device, channels, groups, height, width):
    module = randomised(nn.Sequential(nn.GroupNorm(groups, channels), nn.SiLU())).half()
    compare(module, (torch.randn(2, channels, height, width).half(),), target, device)


@pytest.mark.parametrize("inputs, outputs", [(9, 16), (3, 5), (1, 1)])
def test_size_convolution_with_odd_channel_counts(target, device, inputs, outputs):
    module = randomised(nn.Conv2d(inputs, outputs, 3, padding=1)).half()
    compare(module, (torch.randn(2, inputs, 11, 14).half(),), target, device)


@pytest.mark.parametrize("key_dim, value_dim", [(40, 40), (24, 136), (160, 20), (5, 3)])
def test_size_attention_with_any_head_widths(target, device, key_dim, value_dim):
    q, k, v = torch.randn(1, 2, 19, key_dim), torch.randn(1, 2, 77, key_dim), torch.randn(1, 2, 77, value_dim)
    compare(Function(F.scaled_dot_product_attention), (q.half(), k.half(), v.half()), target, device)


@pytest.mark.parametrize("depth", [24, 2050])
def test_fusion_reshape_transpose_and_broadcast_after_a_product(target, device, depth):
    """The deep product invites split-K, which must coexist with the fused tail."""

    def model(x, w, gain):
        heads = (x @ w).view(2, 5, 3, 8).permute(0, 2, 3, 1)
        return (heads.float() * gain.view(1, 3, 8, 1).float()).to(x.dtype)

    args = torch.randn(10, depth), torch.randn(depth, 24) / depth**0.5, torch.randn(24)
    compare(Function(model), tuple(a.half() for a in args), target, device)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, w, b, skip: skip + (x @ w + b) * 0.125,
        lambda x, w, b, skip: skip + (x @ w + b).relu() * -2.0,
        lambda x, w, b, skip: torch.addmm(b, x, w, beta=-0.5, alpha=3.0) - skip,
    ],
    ids=["scale-after-bias", "negative-scale-after-relu", "alpha-and-beta"],
)
def test_fusion_keeps_the_order_of_scale_bias_and_activation(target, device, model):
    args = torch.randn(13, 20), torch.randn(20, 18), torch.randn(18), torch.randn(13, 18)
    compare(Function(model), args, target, device)


@pytest.mark.parametrize(
    "model",
    [
        lambda q, k, v: (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * 0.25).softmax(-1) @ v.transpose(1, 2),
        lambda q, k, v: (q @ k * 0.25).softmax(-1) @ v,
        lambda q, k, v: (q @ k.transpose(-2, -1) * 0.25).softmax(-2) @ v,
    ],
    ids=["key-permuted-once", "key-not-transposed", "softmax-over-queries"],
)
def test_fusion_of_graphs_that_resemble_attention(target, device, model):
    """Three axes have one size, so a wrong match still has the right shape."""
    compare(Function(model), tuple(torch.randn(2, 8, 8, 8) for _ in range(3)), target, device)


def test_numerics_deep_product_keeps_partial_sums_in_float32(target, device):
    """Partial sums pass float16's range and then cancel; in float32 every step is exact."""
    x = torch.randint(3, 6, (3, 4096)).repeat(1, 2)
    half = torch.randint(4, 8, (4096, 8))
    w = torch.cat([half, -half])
    w[:16] += torch.randint(-3, 4, (16, 8))
    compare(Function(torch.matmul), (x.half(), w.half()), target, device, tolerance=0.0)


def test_numerics_attention_rows_with_masked_blocks(target, device):
    """As in PyTorch, a query that may see nothing gives zeros. Others see only the last few keys."""
    q, k, v = torch.randn(1, 2, 9, 16), torch.randn(1, 2, 150, 16), torch.randn(1, 2, 150, 16)
    visible = torch.rand(1, 1, 9, 150) > 0.3
    visible[..., 2, :] = False
    visible[..., 5:, :140] = False
    compare(Function(F.scaled_dot_product_attention), (q, k, v, visible), target, device)


def test_dynamic_batch_and_length_inside_and_outside_their_ranges(target, device):
    module = randomised(nn.Sequential(nn.Linear(12, 20), nn.GELU(), nn.LayerNorm(20), nn.Softmax(dim=1)))
    shapes = ({0: Dim("batch", min=1, max=6), 1: Dim("length", min=2, max=70)},)
    engine = build(module, (torch.randn(4, 16, 12),), target, device, dynamic_shapes=shapes)
    for batch, length in [(4, 16), (1, 2), (6, 70), (3, 33)]:
        x = torch.randn(batch, length, 12)
        check(engine(x.to(device)), reference(module, (x,)))
    for shape in [(4, 71, 12), (4, 16, 13)]:
        with pytest.raises(tw.TilewrightError, match=r"(?i)length|range|shape|size|dim"):
            engine(torch.randn(shape, device=device))


@pytest.mark.parametrize(("depth", "kernel"), [(3, "pointwise"), (9, "gemm")])
def test_limits_batch_larger_than_a_grid_axis(target, device, depth, kernel):
    """Two of CUDA's three grid axes stop at 65535."""
    if kernel == "gemm" and target.startswith("sim"):
        pytest.skip("a block for each matrix takes the simulator minutes; tests/compiler covers such a grid")
    engine = compare(Function(torch.bmm), (torch.randn(65600, 2, depth), torch.randn(65600, depth, 2)), target, device)
    assert engine.report().kernels[-1].name == kernel


def test_state_compiling_and_tuning_leave_the_callers_tensors_alone(target, device):
    """Trial runs must not apply an in-place update; each real call applies it once."""

    def model(x, w, total):
        total.add_(x @ w)
        return total * 2

    x, w, start = torch.randn(6, 40), torch.randn(40, 10), torch.randn(6, 10)
    args = x.to(device), w.to(device), start.clone().to(device)
    engine = build(Function(model), args, target, device)
    check(args[2], start, tolerance=0.0)
    for calls in (1, 2):
        want = start.double() + calls * (x.double() @ w.double())
        check(engine(*args), 2 * want)
        check(args[2], want)


def test_boundary_strides_differ_from_the_example(target, device):
    module = randomised(nn.Conv2d(4, 6, (1, 3)))
    engine = build(module, (torch.randn(2, 4, 7, 7),), target, device)
    x, wide = torch.randn(2, 4, 7, 7, device=device), torch.randn(2, 4, 7, 15, device=device)
    shifted = wide.flatten()[1 : 1 + x.numel()].view_as(x)
    for view in (x.contiguous(memory_format=torch.channels_last), x.mT, wide[..., 1::2], x[:1].expand_as(x), shifted):
        check(engine(view), reference(module, (view,)))


def test_aliasing_results_survive_later_calls(target, device):
    """A result belongs to the caller: it may be kept, or passed back in."""
    module = randomised(nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 16)))
    values = [torch.randn(5, 16, device=device)]
    wanted = [values[0].cpu().double()]
    engine = build(module, (values[0],), target, device)
    for _ in range(4):
        values.append(engine(values[-1]))
        wanted.append(reference(module, (wanted[-1],)))
    for got, want in zip(values, wanted, strict=True):
        check(got, want)


@pytest.mark.parametrize(
    "options",
    [
        {"groups": 12, "padding": 1},
        {"groups": 3, "stride": (2, 1), "dilation": (1, 2), "padding": (0, 2)},
        {"padding": 1, "padding_mode": "reflect", "bias": False},
    ],
    ids=["depthwise", "grouped-strided-dilated", "reflected"],
)
def test_option_every_convolution_argument_counts(target, device, options):
    module = randomised(nn.Conv2d(12, 24, 3, **options))
    compare(module, (torch.randn(2, 12, 9, 10),), target, device)
