"""Scaled dot-product attention, in all of ATen's forms."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, broadcast, replaced
from tilewright.graph.ir.indexing import Index, axes
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.attention_operators import SEEDS
from tilewright.graph.ops.latent_attention import absorbed
from tilewright.graph.ops.movement import padded_read
from tilewright.graph.ops.random_numbers import integers
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.score_functions import SCORE, with_functions, without_band, without_mask, without_scale
from tilewright.ir.dtypes import BOOL, FLOAT32
from tilewright.ir.expr import ZERO, Expr, Var, const, equal, select
from tilewright.ir.simplify import counter, simplify
from tilewright.ir.size import Size, constant, is_symbolic, product, proves
from tilewright.ir.size import equal as equal_sizes
from tilewright.ir.visit import substitute
from tilewright.kernels.flash_attention.backward_template import AttentionGradients
from tilewright.kernels.flash_attention.scores import WIDEST_HEAD, Scoring
from tilewright.kernels.flash_attention.template import Attention


def _repeats(g: Builder, x: Value) -> int:
    """How many neighbouring heads of `x` are copies of one, as after `repeat_kv`."""
    index = axes(x.sizes)
    heads, head, element = constant(x.sizes[1]), index[1], g.read(x, index)
    for count in (count for count in range(heads, 1, -1) if heads % count == 0):
        assert isinstance(head, Var)
        copy = counter("copy", count)
        if copy not in indexing.applied(element, {head: counter("head", heads // count) * count + copy}).variables:
            return count
    return 1


def without_repeats(g: Builder, key: Value, value: Value) -> list[Value]:
    group = math.gcd(_repeats(g, key), _repeats(g, value))
    heads = key.sizes[1] // group
    return [g.view(x, replaced(x.sizes, 1, heads), lambda i: replaced(i, 1, i[1] * group)) for x in (key, value)]


def _taken_apart(
    g: Builder, sizes: Sequence[Size], scoring: Scoring, score: Callable[[Index], Expr]
) -> tuple[Expr, list[Expr], Scoring]:
    """What is left of the score and of its mask's conditions, once the scoring has their scale and their band."""
    index = axes(sizes)
    body, conditions = without_mask(g, simplify(score(index)))
    body, scoring = without_scale(body, scoring)
    return body, *without_band(conditions, index, scoring)


def _masked_score(g: Builder, mask: Value | None, index: Index) -> Expr:
    if mask is None:
        return SCORE
    element = g.element(mask, index)
    return select(element, SCORE, const(-math.inf)) if mask.dtype == BOOL else SCORE + element


def fits_the_kernel(query: Value, key: Value, value: Value) -> bool:
    alike = query.stored == key.stored == value.stored and query.dtype == FLOAT32
    return (
        alike and all(x.sizes[-1] <= WIDEST_HEAD for x in (key, value)) and all(x.elements for x in (query, key, value))
    )


def attend(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    scoring: Scoring,
    score: Callable[[Index], Expr],
    *,
    log_sum_exp: bool = False,
    seed: Value | None = None,
) -> list[Value]:
    """The operands are (..., length, width). The last leading axis counts heads, and the keys may have fewer.

    `score` gives what goes into the softmax at an index of (..., heads, queries, keys), in terms of `SCORE`, which is
    the scaled dot product. Minus infinity hides a key. The `log_sum_exp` is a second result, of width 1.
    Dropout needs a `seed`.
    """
    leading = [each.sizes[:-2] for each in (query, key, value)]
    if max(map(len, leading)) == 1 and is_symbolic(*broadcast(*leading)):  # Its one leading axis is the batch.
        query, key, value = (g.reshape(x, (*x.sizes[:-2], 1, *x.sizes[-2:])) for x in (query, key, value))
        found = attend(
            g, query, key, value, scoring, lambda i: score((i[0], *i[2:])), log_sum_exp=log_sum_exp, seed=seed
        )
        return [g.reshape(each, (each.sizes[0], *each.sizes[2:])) for each in found]
    heads = max(constant(sizes[-1]) if sizes else 1 for sizes in leading)
    outer = broadcast(*(sizes[:-1] for sizes in leading))
    rows = (*outer, heads, query.sizes[-2])[-max(map(len, leading)) - 1 :]

    def by_head(x: Value) -> Value:
        x = g.reshape(x, (1,) * (3 - len(x.sizes)) + x.sizes)
        group, last = heads // x.sizes[-3], x.sizes[-2:]
        spread = g.map((*outer, heads, *last), x.stored, lambda i: g.element(x, replaced(i, -3, i[-3] // group)))
        return g.reshape(spread, (product(outer), heads, *last))

    query, key, value = map(by_head, (query, key, value))
    key, value = without_repeats(g, key, value)
    sizes, group = (*query.sizes[:3], key.sizes[2]), heads // key.sizes[1]
    body, conditions, scoring = _taken_apart(
        g, sizes, scoring, lambda i: score((*indexing.unflatten(i[0], outer), *i[1:]))
    )
    if sizes[2] == 1 and scoring.earliest is None and scoring.latest is None and seed is None:
        # The heads that share keys become the rows of one tile, so that the keys are read once. Dropout
        # hashes positions, which must be the same in the backward pass.
        packed = (sizes[0], heads // group, group, sizes[3])
        batch, kv_head, row, column = axes(packed)
        place = batch, simplify(kv_head * group + row), ZERO, column
        body, *conditions = (indexing.at(each, sizes, place) for each in (body, *conditions))
        query, sizes = g.reshape(query, (*packed[:3], query.sizes[3])), packed
    scoring, tensors = with_functions(g, sizes, body, conditions, scoring)
    tensors += [] if seed is None else [seed]
    results = g.call(Attention(scoring, log_sum_exp), query, key, value, *tensors)
    return [g.reshape(each, (*rows, each.sizes[-1])) for each in results]


def _scaled_dot_product(
    g: Builder,
    result: Fake,
    operands: tuple[Value, Value, Value],
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    *,
    log_sum_exp: bool,
    seed: Value | None = None,
) -> list[Value]:
    require(fits_the_kernel(*operands) and operands[0].stored == result.dtype, "of its dtype or its head width")
    scale = constant(operands[0].sizes[-1]) ** -0.5 if scale is None else scale
    if dropout and seed is None:
        seed = integers(g, Fake((1,), torch.int64, (1,), g.machine.device), 0, SEEDS)
    scoring = Scoring(scale, latest=0 if is_causal else None, dropout=dropout)
    if not (dropout or log_sum_exp) and (found := absorbed(g, *operands)):

        def score(index: Index) -> Expr:
            whole = SCORE + g.read(found.further_scores, index) * scale if found.further_scores else SCORE
            return substitute(_masked_score(g, mask, index), {SCORE: whole})

        return [found.expanded(g, *attend(g, found.query, found.latent, found.latent, scoring, score))]
    return attend(g, *operands, scoring, partial(_masked_score, g, mask), log_sum_exp=log_sum_exp, seed=seed)


@lowers("scaled_dot_product_attention")
def scaled_dot_product_attention(
    g: Builder,
    result: Fake,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    operands = query, key, value
    return _scaled_dot_product(g, result, operands, attn_mask, dropout_p, is_causal, scale, log_sum_exp=False)[0]


# ---- Our own differentiable operator ----


@lowers("tilewright.attention")
def differentiable_forward(
    g: Builder,
    results: Sequence[Fake],
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    seed: Value | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> list[Value]:
    operands = query, key, value
    return _scaled_dot_product(g, results[0], operands, mask, dropout, is_causal, scale, log_sum_exp=True, seed=seed)


@lowers("tilewright.attention_backward")
def differentiable_backward(
    g: Builder,
    results: Sequence[Fake],
    d_out: Value,
    out: Value,
    log_sum_exp: Value,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    seed: Value | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    of_mask: bool,
) -> list[Value]:
    require(fits_the_kernel(query, key, value), "of its dtype or its head width")
    (batch, heads, queries, width), (_, key_heads, keys, _) = query.sizes, key.sizes
    scoring = Scoring(
        constant(width) ** -0.5 if scale is None else scale, latest=0 if is_causal else None, dropout=dropout
    )
    sizes, sharers = (batch, constant(heads), queries, keys), constant(heads) // constant(key_heads)
    scoring, tensors = with_functions(g, sizes, *_taken_apart(g, sizes, scoring, partial(_masked_score, g, mask)))
    tensors += [] if seed is None else [seed]
    # Few heads of keys would leave SMs idle. Each query head then gets blocks of its own, and a reduction adds them up.
    summed = sharers if g.machine.is_cpu or proves(batch * key_heads * keys >= 128 * g.machine.sms) else 1
    template = AttentionGradients(scoring, summed, of_mask, torch.are_deterministic_algorithms_enabled())
    found = g.call(template, query, *without_repeats(g, key, value), d_out, out, log_sum_exp, *tensors)

    def total(x: Value, wanted: Fake) -> Value:
        count = sharers // summed
        sums = g.reduce("sum", wanted.shape, (count,), lambda i, k: g.read(x, replaced(i, 1, i[1] * count + k[0])))
        return g.map(wanted.shape, wanted.dtype, partial(g.read, sums))

    return [found[0], total(found[1], results[1]), total(found[2], results[2]), *found[3:]]


# ---- The forward operators that autograd leaves in a graph ----


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def forward(
    g: Builder,
    results: Sequence[Any],
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value | None]:
    """The results after the log-sum-exp only say what dropout did, so they are left zero.

    The log-sum-exp of a query that sees nothing is 0, which keeps a backward kernel's `exp(score - it)` free of NaN.
    """
    require(not dropout_p, "its backward operator must repeat its dropout")
    out, wanted, *others = results
    operands, is_wanted = (query, key, value), wanted.numel() > 0
    found = _scaled_dot_product(g, out, operands, attn_mask, 0.0, is_causal, scale, log_sum_exp=is_wanted)

    def log_sum_exp(index: Index) -> Expr:
        element = padded_read(g, found[1], (*index[: len(query.sizes) - 1], ZERO), 0)  # One operator pads its rows.
        return select(equal(element, const(-math.inf)), 0.0, element)

    unused = (g.map(x.shape, x.dtype, lambda _: ZERO) if isinstance(x, Fake) else None for x in others)
    return [found[0], g.map(wanted.shape, wanted.dtype, log_sum_exp), *unused]


@lowers("_scaled_dot_product_flash_attention.default")
def flash_forward(
    g: Builder,
    results: Sequence[Any],
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> list[Value | None]:
    require(not return_debug_mask, "it returns its weights")
    # Of all the operators, this one alone aligns a causal mask to the last key. SDPA never calls it where that differs.
    require(not is_causal or equal_sizes(query.sizes[-2], key.sizes[-2]), "its causal mask is not square")
    return forward(g, results, query, key, value, dropout_p, is_causal, None, scale)


@lowers("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def biased_forward(
    g: Builder,
    results: Sequence[Any],
    query: Value,
    key: Value,
    value: Value,
    attn_bias: Value | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> list[Value | None]:
    require(not return_debug_mask, "it returns its weights")
    return forward(g, results, query, key, value, dropout_p, is_causal, attn_bias, scale)
