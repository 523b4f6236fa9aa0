"""Attention that is written out, with whatever is done to its scores, is one kernel and stores no scores."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import T5Config
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.t5.modeling_t5 import T5Attention

from tests.graph.helpers import Function, agrees, build, check, reference
from tilewright.graph.codegen.recorder import Recorder
from tilewright.graph.ir.indexing import span

QUERIES, KEYS = 150, 170


@pytest.fixture
def stores_scores(monkeypatch):
    """Says whether any tensor of the plans so far, constants too, has an element for each query and key."""
    largest, allocate = [0], Recorder.allocate

    def noting(self, name, shape, strides, dtype):
        largest.append(span(shape, strides))
        return allocate(self, name, shape, strides, dtype)

    monkeypatch.setattr(Recorder, "allocate", noting)
    return lambda: max(largest) >= QUERIES * KEYS


def operands(dtype=torch.float16, kv_heads=4, queries=QUERIES):
    shapes = (2, 4, queries, 16), (2, kv_heads, KEYS, 16), (2, kv_heads, KEYS, 16)
    return tuple(torch.randn(shape).to(dtype) for shape in shapes)


def distance(scores):
    queries, keys = (torch.arange(n, device=scores.device) for n in scores.shape[-2:])
    return keys - queries[:, None]


def names(engine):
    return [call.name for call in engine.report().kernels]


def test_soft_capped_attention_stores_no_scores(target, device, stores_scores):
    def model(q, k, v, keep):
        shown = (distance(q @ k[:, :1].mT) <= KEYS - QUERIES) & keep[:, None, None]
        mask = torch.where(shown, torch.zeros((), dtype=q.dtype, device=q.device), torch.finfo(torch.float16).min)
        layer = SimpleNamespace(num_key_value_groups=2, training=False)
        return modeling_gemma2.eager_attention_forward(layer, q, k, v, mask, scaling=0.7, softcap=3.0)[0]

    keep = torch.arange(KEYS) < torch.tensor([[KEYS], [90]])
    agrees(model, (*operands(kv_heads=2), keep), target, device, ["attention"])
    assert not stores_scores()


def test_alibi_is_computed_from_the_indices(target, device, stores_scores):
    def model(q, k, v, slopes):
        apart = distance(q @ k.mT)
        bias = (slopes[:, None, None] * -apart.abs()).masked_fill(apart > 5, -math.inf)
        return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))

    agrees(model, (*operands(), torch.rand(4) / 8), target, device, ["attention"])
    assert not stores_scores()


class Bucketed(nn.Module):
    def __init__(self, is_decoder):
        super().__init__()
        self.layer = T5Attention(T5Config(d_model=8, d_kv=2, num_heads=4, is_decoder=is_decoder), True, 0)

    def forward(self, q, k, v, padding):
        bias = self.layer.compute_bias(q.shape[2], k.shape[2]) + padding
        return (q @ k.mT + bias).float().softmax(-1).to(q.dtype) @ v


@pytest.mark.parametrize("is_decoder", [False, True])
def test_relative_position_biases_are_stored_by_distance(target, device, is_decoder, stores_scores):
    q, k, v = operands()
    padding = torch.where(torch.arange(KEYS) < torch.tensor([KEYS, 90]).view(2, 1, 1, 1), 0, -6e4).half()
    found = names(agrees(Bucketed(is_decoder).half(), (q / 4, k, v, padding), target, device))
    assert found[-1] == "attention" and "gemm" not in found and not stores_scores()


def test_a_mask_of_documents_is_computed_from_their_numbers(target, device, stores_scores):
    def model(q, k, v, documents):
        return F.scaled_dot_product_attention(q, k, v, documents[:, None, :QUERIES, None] == documents[:, None, None])

    documents = (torch.rand(2, KEYS) < 0.02).cumsum(1)
    agrees(model, (*operands(), documents), target, device, ["reduction", "reduction", "attention"])
    assert not stores_scores()


@pytest.mark.parametrize("queries", [1, QUERIES])
def test_attention_sinks_are_a_function_of_the_log_sum_exp(target, device, queries, stores_scores):
    def model(q, k, v, sinks):
        found, log_sum_exp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
        return found * (log_sum_exp - sinks[:, None]).sigmoid()[..., None].to(q.dtype)

    def written_out(q, k, v, sinks):
        k, v = (each.repeat_interleave(2, 1) for each in (k, v))
        scores = torch.cat([q @ k.mT / 4, sinks.view(4, 1, 1).expand(2, 4, queries, 1)], -1)
        return scores.softmax(-1)[..., :-1] @ v

    args = *operands(kv_heads=2, queries=queries), torch.randn(4) + 5
    found = build(Function(model), args, target, device)(*(each.to(device) for each in args))
    check(found, reference(Function(written_out), args), torch.float16)
    assert not stores_scores()


@pytest.mark.parametrize("queries", [1, QUERIES])
def test_written_out_attention_sinks_store_no_scores(queries, stores_scores):
    def model(q, k, v, sinks, keep):
        layer = SimpleNamespace(num_key_value_groups=2, training=False, sinks=sinks)
        mask = torch.where(keep[:, None, None], 0, -math.inf).to(q.dtype)
        return modeling_gpt_oss.eager_attention_forward(layer, q, k, v, mask, scaling=0.25)[0]

    keep = torch.arange(KEYS) < torch.tensor([[100], [0]])
    found = names(agrees(model, (*operands(kv_heads=2, queries=queries), torch.randn(4).half() + 4, keep)))
    assert found[-2:] == ["attention", "pointwise"] and "gemm" not in found and not stores_scores()


def test_beside_a_sink_the_keys_that_the_lowest_number_hides_are_skipped():
    def model(q, k, v, sinks, keep):
        layer = SimpleNamespace(num_key_value_groups=2, training=False, sinks=sinks)
        mask = torch.where(keep[:, None, None], q.new_zeros(()), torch.finfo(q.dtype).min)
        return modeling_gpt_oss.eager_attention_forward(layer, q, k, v, mask, scaling=0.25)[0]

    (q, k, v), keep = operands(torch.float32, kv_heads=2, queries=1), torch.arange(KEYS) < torch.tensor([[50], [0]])
    engine = agrees(model, (q, k, v, sinks := torch.randn(4), keep))
    want, v[:, :, 128:] = model(q, k, v, sinks, keep), torch.nan
    check(engine(q, k, v, sinks, keep), want)


SCORES = {
    "less the row max": lambda s, t: s - s.amax(-1, keepdim=True),
    "read twice": lambda s, t: s * (s * t[0, 0]).sigmoid(),
    "power": lambda s, t: (s / 8) ** 5,
    "scale by row and column": lambda s, t: s * t[:, :1] * t[0],
    "scale after the bias": lambda s, t: (s - t) * 0.3,
    "negative scale of a mask": lambda s, t: s.masked_fill(t > 1, math.inf) * -0.2,
    "two fills": lambda s, t: s.masked_fill(t > 0, -2.0).masked_fill(distance(s).abs() > 40, -math.inf),
    "mask from the scores": lambda s, t: s.masked_fill(s < t - 3, -math.inf),
    "mask inside a function": lambda s, t: s.masked_fill(t > 0, -math.inf).tanh(),
    "blocks": lambda s, t: s.masked_fill(distance(s) % 7 > 2, -math.inf),
    "flipped bias": lambda s, t: s + t.flip(1),
    "inexact buckets": lambda s, t: s + ((distance(s) + torch.arange(KEYS, device=s.device) + 512) / 3).floor() % 2,
}


@pytest.mark.parametrize("name", SCORES)
def test_any_elementwise_function_of_the_scores_is_fused(name):
    def model(q, k, v, table):
        return SCORES[name](q @ k.mT, table).softmax(-1) @ v

    found = names(agrees(model, (*operands(torch.float32), torch.randn(QUERIES, KEYS))))
    assert found[-1] == "attention" and "gemm" not in found


@pytest.mark.parametrize(
    "scores",
    [
        lambda s: s + s.mT,
        lambda s: s.mT,
        lambda s: s - s.amax(-2, keepdim=True),
        lambda s: s.flip(0),
        lambda s: torch.cat([s[..., 1:], s[..., :1]], -1),
    ],
    ids=["plus its transpose", "transposed", "less a column max", "another batch", "rolled"],
)
def test_scores_that_are_not_elementwise_stay_right(scores):
    agrees(lambda q, k, v: scores(q @ k.mT).softmax(-1) @ v, tuple(torch.randn(2, 12, 12) for _ in range(3)))


@pytest.mark.parametrize(("key_batch", "value_batch"), [((), (2, 3)), ((2, 3), ()), ((), ()), ((2, 1), (3,))], ids=str)
def test_keys_and_values_may_be_broadcast(key_batch, value_batch):
    args = torch.randn(2, 3, 9, 8), torch.randn(*key_batch, 11, 8), torch.randn(*value_batch, 11, 5)
    agrees(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, args, kernels=["attention"])


def test_a_safe_softmax_gives_zeros_for_a_hidden_row():
    def model(q, k, v, hidden):
        return torch.ops.aten._safe_softmax((q @ k.mT).masked_fill(hidden, -math.inf), -1) @ v

    hidden = torch.rand(QUERIES, KEYS) < 0.5
    hidden[3] = True
    assert "gemm" not in names(agrees(model, (*operands(torch.float32), hidden)))


def test_widened_operands_keep_float32_weights_if_the_result_is_not_rounded():
    agrees(lambda q, k, v: (q.float() @ k.float().mT).softmax(-1) @ v.float(), operands())


def test_new_lengths_reuse_the_kernel_of_a_relative_position_bias():
    module, kernels = Bucketed(False), set()
    lengths = [{2: torch.export.Dim.DYNAMIC}] * 3 + [{3: torch.export.Dim.DYNAMIC}]
    engine = build(module, (*operands(torch.float32), torch.zeros(2, 1, 1, KEYS)), "cpu", "cpu", lengths)
    for queries in (QUERIES, 131):
        args = *operands(torch.float32, queries=queries), torch.randn(2, 1, 1, KEYS)
        check(engine(*args), reference(module, args))
        kernels.add(engine.report().kernels[-1].kernel)
    assert len(kernels) == 1


@pytest.mark.parametrize("kept", [slice(None, -1), slice(1, None)], ids=["last", "first"])
def test_a_softmax_with_a_column_dropped_stays_right(kept):
    args = torch.randn(2, 9, 8), torch.randn(2, 12, 8), torch.randn(2, 11, 5)
    agrees(lambda q, k, v: (q @ k.mT).softmax(-1)[..., kept] @ v, args)


@pytest.mark.slow
@pytest.mark.parametrize("is_causal", [False, True])
def test_float32_splits_the_keys_of_many_queries(is_causal):
    args = [torch.randn(1, 2, 300, 136) for _ in range(3)]

    def model(q, k, v):
        mask = None if is_causal else torch.arange(300)[None] % 7 > 0
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal)

    assert agrees(model, args, "sim -arch=sm_90a").report().kernels[-1].name == "merge_attention"


@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "queries", "width"), [(2, 6, 2, 1, 40), (1, 2, 2, 11, 128), (70, 1, 1, 1, 16)]
)
def test_a_decoding_step_is_one_launch_whatever_keys_it_sees(target, device, batch, heads, kv_heads, queries, width):
    def model(q, k, v, keep, slopes):
        bias = (slopes[:, None, None] * torch.arange(k.shape[2], device=q.device)).to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, bias.masked_fill(~keep, -math.inf), enable_gqa=True)

    keys = 600 if batch < 3 else 130
    shapes = (batch, heads, queries, width), (batch, kv_heads, keys, width), (batch, kv_heads, keys, width)
    start, end = torch.randint(0, 70, (batch, 1, 1, 1)), torch.randint(keys // 2 + 8, keys, (batch, 1, queries, 1))
    keep = (start <= torch.arange(keys)) & (torch.arange(keys) < end) & (torch.arange(keys) != 71)
    inputs = *(torch.randn(shape).half() for shape in shapes), keep, torch.rand(heads) / 500
    launched = names(agrees(model, inputs, target, device))
    if target == "sim":
        assert launched[-1] == "decoding_attention"
