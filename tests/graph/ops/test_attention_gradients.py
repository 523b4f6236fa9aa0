"""Attention's forward and backward kernels against autograd in float64."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tests.graph.helpers import Function, build, check
from tilewright.graph.ops.attention_operators import attention, attention_backward, scaled_dot_product_attention
from tilewright.kernels.flash_attention import backward_heuristics

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def both_passes(mask_of=lambda: None, is_causal=False, dropout=0.0, of_mask=False):
    def run(d_out, q, k, v, *others):
        seed, others = (others[0], others[1:]) if dropout else (None, others)
        given = q, k, v, mask_of(*others), seed, dropout, is_causal, None
        out, log_sum_exp = attention(*given)
        return out, *attention_backward(d_out, out, log_sum_exp, *given, of_mask)

    return run


def operands(dtype=torch.float16, batch=1, heads=2, key_heads=2, queries=70, keys=70, width=32, value_width=None):
    value_width = value_width or width
    shapes = (
        (heads, queries, value_width),
        (heads, queries, width),
        (key_heads, keys, width),
        (key_heads, keys, value_width),
    )
    return [torch.randn(batch, length, count, n).to(dtype).transpose(1, 2) for count, length, n in shapes]


def by_autograd(d_out, q, k, v, mask=None, is_causal=False, function=F.scaled_dot_product_attention):
    leaves = [x.double().requires_grad_() for x in (q, k, v, mask) if x is not None and x.is_floating_point()]
    out = function(*leaves, *[mask] * (len(leaves) == 3), is_causal=is_causal, enable_gqa=True)
    return out.detach(), *torch.autograd.grad(out, leaves, d_out.double())


def run_compiled(function, args, target, device):
    return build(Function(function), args, target, device)(*(x.to(device) for x in args))


def check_all(found, wanted, dtype=torch.float16):
    for got, want in zip(found, wanted, strict=False):
        check(got, want, dtype)


@pytest.mark.parametrize(
    ("sizes", "is_causal"),
    [
        ({"heads": 4, "queries": 150, "keys": 150, "width": 40}, True),
        pytest.param({"queries": 33, "keys": 140, "width": 24, "value_width": 72}, True, marks=pytest.mark.slow),
        pytest.param({"dtype": torch.float32, "batch": 2, "key_heads": 1, "keys": 37}, False, marks=pytest.mark.slow),
        pytest.param(
            {"dtype": torch.bfloat16, "queries": 1, "key_heads": 1, "width": 7}, False, marks=pytest.mark.slow
        ),
        pytest.param({"heads": 1, "key_heads": 1, "keys": 2, "width": 64}, False, marks=pytest.mark.slow),
        pytest.param({"heads": 1, "key_heads": 1, "width": 256}, True, marks=pytest.mark.slow),
        pytest.param({"heads": 1, "key_heads": 1, "width": 512, "value_width": 300}, False, marks=pytest.mark.slow),
    ],
    ids=["grouped", "unseen keys", "float32", "one query", "two keys", "wide", "widest"],
)
def test_gradients_are_autograds(target, device, sizes, is_causal):
    args = operands(**sizes)
    found = run_compiled(both_passes(is_causal=is_causal), args, target, device)
    check_all(found, by_autograd(*args, is_causal=is_causal), args[0].dtype)


@pytest.mark.parametrize(
    ("width", "repeatable"),
    [(128, False), pytest.param(64, False, marks=pytest.mark.slow), pytest.param(128, True, marks=pytest.mark.slow)],
)
def test_long_sequences_add_up_dq_unless_gradients_must_repeat(monkeypatch, request, width, repeatable):
    monkeypatch.setitem(backward_heuristics.MOST_KEYS_WITHOUT_ATOMICS, width, 100)
    target, device = ("cuda", "cuda") if HAS_HOPPER else ("sim -arch=sm_90a", "cpu")
    args = operands(key_heads=1, queries=150, keys=150, width=width)
    args[1][..., 0], args[2][..., 0] = -64, 32  # The weights of keys past the end would overflow.
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(repeatable)
    engine = build(Function(both_passes(is_causal=True)), args, target, device)
    assert any("tma_add" in each.kernel.get_kernel_source() for each in engine.report().kernels) != repeatable
    found, wanted = engine(*(x.to(device) for x in args)), by_autograd(*args, is_causal=True)
    check_all([x[..., 1:] for x in found], [x[..., 1:] for x in wanted])


def padding(lengths):
    return (torch.arange(200, device=lengths.device) < lengths[:, None])[:, None, None]


def window(lengths):
    distance = torch.arange(150, device=lengths.device)[:, None] - torch.arange(200, device=lengths.device)
    return (distance > -20) & (distance < 40)


def documents(lengths):
    place = torch.arange(200, device=lengths.device)
    return (place[:150, None] // (lengths[:, None, None, None] + 1) == place // 50) & padding(lengths + 100)


@pytest.mark.parametrize("mask_of", [pytest.param(x, marks=pytest.mark.slow) for x in (padding, window)] + [documents])
def test_masked_keys_and_queries_that_see_nothing_get_no_gradient(target, device, mask_of):
    args, lengths = operands(batch=2, heads=1, key_heads=1, queries=150, keys=200, width=16), torch.tensor([0, 77])
    found = run_compiled(both_passes(mask_of), [*args, lengths], target, device)
    check_all(found, by_autograd(*args, mask_of(lengths)))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 2, 70, 72), (2, 1, 1, 75), (70, 1)])
def test_a_bias_gets_the_gradient_of_the_scores(target, device, shape):
    args, bias = operands(batch=2, keys=max(shape[-1], 9)), torch.randn(shape).half()
    bias[..., 5:8] = -math.inf
    *found, d_scores = run_compiled(both_passes(lambda x: x, of_mask=True), [*args, bias], target, device)
    check_all([*found, d_scores], by_autograd(*args, bias.expand(d_scores.shape).clone()))


def test_both_passes_drop_the_weights_that_the_definition_does(target, device):
    args, run = [*operands(batch=2, key_heads=1, width=16), torch.tensor([2**61 + 12345])], both_passes(dropout=0.3)
    check_all(run_compiled(run, args, target, device), run(*(x.float() if x.dim() > 1 else x for x in args)))


def test_dropout_is_differentiated_with_its_own_mask():
    d_out, q, k, v = operands(torch.float32, keys=32)
    identity, seed = torch.eye(32).expand(v.shape), torch.tensor([7])
    kept = attention(q, k, identity, None, seed, 0.25, False, None)[0] != 0
    assert 0.72 < kept.float().mean() < 0.78

    def dropped(q, k, v, *_, **__):
        return (q @ k.mT / 32**0.5).softmax(-1) * kept / 0.75 @ v

    found = both_passes(dropout=0.25)(d_out, q, k, v, seed)
    check_all(found, by_autograd(d_out, q, k, v, function=dropped), torch.float32)


@pytest.mark.parametrize(
    ("query", "key", "mask", "is_ours"),
    [
        ((2, 4, 9, 8), (2, 2, 11, 8), (4, 1, 11), True),
        ((3, 9, 8), (3, 11, 8), (3, 9, 11), True),
        ((2, 3, 2, 9, 8), (2, 3, 2, 11, 8), (9, 11), True),
        ((2, 3, 4, 9, 8), (3, 2, 11, 8), (2, 1, 1, 9, 11), True),
        ((1, 1, 9, 520), (1, 1, 11, 520), (9, 11), False),
    ],
)
def test_the_stand_in_is_differentiated_as_pytorchs_function(query, key, mask, is_ours):
    given = [torch.randn(shape, requires_grad=True) for shape in (query, key, key, mask)]
    with torch.profiler.profile() as profile:
        out = scaled_dot_product_attention(*given, enable_gqa=True)
    assert any(each.name == "tilewright::attention" for each in profile.events()) == is_ours
    d_out = torch.randn_like(out)
    check_all([out, *torch.autograd.grad(out, given, d_out)], by_autograd(d_out, *given), torch.float32)


@pytest.mark.slow
def test_one_plan_serves_all_lengths(target, device):
    free = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    run = both_passes(is_causal=True)
    engine = build(Function(run), operands(batch=2, heads=4), target, device, {"args": (free,) * 4})
    for batch, length in ((3, 5), (2, 131)):
        args = operands(batch=batch, heads=4, queries=length, keys=length)
        check_all(engine(*(x.to(device) for x in args)), by_autograd(*args, is_causal=True))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*runs in PyTorch")
@pytest.mark.parametrize("where", ["nowhere", "inside", "outside", "outside, reentrant"])
def test_a_training_step_drops_alike_in_both_passes_under_a_checkpoint(where):
    """The loss is linear in V, so it equals V times its gradient only if the masks agree."""

    def layer(q, k, v):
        return F.dropout(F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True), 0.2)

    torch.compiler.reset()
    inner = (lambda *x: checkpoint(layer, *x, use_reentrant=False)) if where == "inside" else layer
    module, device = tw.accelerate(Function(inner)), "cuda" if torch.cuda.is_available() else "cpu"
    slope, q, k, v = (x.to(device).requires_grad_() for x in operands(torch.float32, queries=20, keys=20, width=8))
    is_outside = where.startswith("outside")
    out = checkpoint(module, q, k, v, use_reentrant="reentrant" in where) if is_outside else module(q, k, v)
    (loss := (out * slope).sum()).backward()
    assert 0.15 < (out == 0).float().mean() < 0.35
    torch.testing.assert_close((v * v.grad).sum(), loss, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*runs in PyTorch")
def test_pytorchs_own_transformer_layer_trains_on_our_kernels():
    torch.compiler.reset()
    plain = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)
    fast, x, hidden = (
        tw.accelerate(copy.deepcopy(plain)),
        torch.randn(2, 9, 16),
        torch.arange(9) > torch.tensor([[8], [3]]),
    )
    for each in (fast, plain):
        each(x, src_key_padding_mask=hidden)[..., 0].square().sum().backward()
    assert "attention_query_gradient" in {call.name for each in tw.engines(fast) for call in each.report().kernels}
    torch.testing.assert_close(*([each.grad for each in module.parameters()] for module in (fast, plain)))


@pytest.mark.slow
@pytest.mark.parametrize("axis", [2, 1], ids=["neighbours", "tiled"])
def test_repeated_keys_are_summed_in_the_kernel_only_if_copies_are_neighbours(axis):
    def model(q, k, v, *_, **__):
        k, v = (x.unsqueeze(axis).expand(1, 2, 2, 9, 8).reshape(1, 4, 9, 8) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    torch.compiler.reset()
    module, (d_out, *given) = tw.accelerate(Function(model)), operands(torch.float32, 1, 4, 2, 9, 9, 8)
    out = module(*(x.requires_grad_() for x in given))
    found = out, *torch.autograd.grad(out, given, d_out)
    check_all(found, by_autograd(d_out, *(x.detach() for x in given), function=model), torch.float32)
    names = [call.name for each in tw.engines(module) for call in each.report().kernels]
    assert axis == 1 or all(name.startswith("attention") for name in names), names
