"""Finds attention that is written out as a GEMM, elementwise work, a softmax and a GEMM."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, is_view
from tilewright.graph.ir.indexing import Index, axes
from tilewright.graph.ir.nodes import ExternCall, Graph, Map, Node, Reduce, TemplateCall, Value, source_of, stored_type
from tilewright.graph.ops.attention import attend, fits_the_kernel
from tilewright.graph.ops.score_functions import SCORE
from tilewright.graph.passes.inline import arithmetic
from tilewright.graph.passes.rewriting import element_of, is_plain_gemm, rewrite_gemms, value_of, window_of
from tilewright.ir.expr import (
    ZERO,
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Select,
    as_expr,
    call,
    const,
    is_const,
    maximum,
    select,
)
from tilewright.ir.simplify import negated, simplify
from tilewright.ir.size import Size, product
from tilewright.ir.visit import subexpressions
from tilewright.kernels.core.device import Machine
from tilewright.kernels.flash_attention.scores import Scoring
from tilewright.kernels.flash_attention.template import Attention

DEEPEST_SEARCH = 12  # Maps between the first GEMM and the softmax.
LARGEST_FUNCTION = 64
_LOWEST = [torch.finfo(each).min for each in (torch.bfloat16, torch.float32, torch.float64)]


def fuse_attention(graph: Graph, machine: Machine) -> Graph:
    """`softmax(f(q @ k)) @ v` becomes one `Attention` call, for any elementwise `f`. It may read other tensors.

    A softmax over one more column, an attention sink, becomes a factor for each query, from its log-sum-exp.
    """

    @cache
    def readers() -> dict[Value, list[Node | ExternCall]]:
        found: dict[Value, list[Node | ExternCall]] = {}
        for node in graph.nodes:
            for value in node.inputs:
                found.setdefault(value, []).append(node)
        return found

    return rewrite_gemms(graph, machine, partial(_fused, lambda value: readers().get(value, [])))


def drop_unused_log_sum_exps(graph: Graph) -> Graph:
    """Needs dead work gone. Afterwards attention stores a log-sum-exp only if something reads it."""
    calls = [x for x in graph.nodes if isinstance(x, TemplateCall) and isinstance(x.template, Attention)]
    if not any(call.further_outputs for call in calls):
        return graph
    read = {value for node in graph.nodes for value in node.inputs}
    lean: dict[Node | ExternCall, Node] = {
        call: replace(call, template=replace(call.template, log_sum_exp=False), further_outputs=())  # type: ignore[type-var]
        for call in calls
        if read.isdisjoint(call.further_outputs)
    }
    return replace(graph, nodes=[lean.get(node, node) for node in graph.nodes])


def _fused(readers: Callable[[Value], list[Node | ExternCall]], g: Builder, node: TemplateCall) -> Value | None:
    weights, values = node.operands
    if window_of(node) or (softmax := _softmax_behind(g, element_of(g, weights), weights.sizes)) is None:
        return None
    if (found := _as_function_of_a_gemm(g, _without_shift(g, softmax).score, softmax.sizes)) is None:
        return None
    (body, gemm), (*batch, queries, _) = found, softmax.sizes
    if any(product(x.sizes[:-2]) != 1 and x.sizes[-2] != queries for x in (gemm.output, node.output)):
        return None  # Its matrices are not those of the softmax.

    def by_batch(x: Value) -> Value:
        return g.reshape(x, (*batch, *x.sizes[-2:]) if product(x.sizes[:-2]) != 1 else x.sizes[-2:])

    (query, first), (key, second) = (_without_constant_factor(g, each) for each in gemm.operands)
    operands = [g.reshape(query, (*batch, queries, key.sizes[-1])), by_batch(key)]
    operands.append(by_batch(g.transposed(value_of(g, values))))
    # Operands that were only widened multiply exactly as they are. That rounds the weights, which is harmless only if
    # the model does so too, or rounds the result.
    narrow, *others = {_dtype_before_widening(g, each) for each in operands}
    if not others and (narrow == node.output.stored or _is_rounded(node.output, narrow, readers(node.output))):
        operands = [g.map(x.sizes, narrow, partial(g.read, x)) for x in operands]
    if not fits_the_kernel(*operands):
        return None
    query, key, value = operands
    sizes, sink = softmax.sizes, softmax.sink
    body = body if sink is None else _with_infinite_masks(g, body)
    scoring = Scoring(first * second, empty_is_nan=not softmax.is_safe and sink is None)
    result, *log_sum_exp = attend(
        g,
        query,
        key,
        value,
        scoring,
        lambda i: indexing.at(body, sizes, i[-len(sizes) :]),
        log_sum_exp=sink is not None,
    )

    def element(index: Index) -> Expr:
        if sink is None:
            return g.read(result, index)
        keys = maximum(g.read(log_sum_exp[0], index), torch.finfo(torch.float32).min)  # The sink may be -inf too.
        return g.read(result, index) * call("sigmoid", keys - indexing.at(sink, sizes, (*index[:-1], ZERO)))

    return g.map(result.sizes, node.output.stored, element)


# ---- The operands ----


def _without_constant_factor(g: Builder, operand: Value) -> tuple[Value, float]:
    match g.opened(element_of(g, operand)):
        case Binary("*", Load() as plain, Const(factor)) | Binary("*", Const(factor), Load() as plain):
            scale = factor
        case Binary("/", Load() as plain, Const(divisor)) if divisor:
            scale = 1 / divisor
        case _:
            return value_of(g, operand), 1.0
    return g.map(operand.sizes, operand.stored, lambda _: plain), scale


def _dtype_before_widening(g: Builder, x: Value) -> torch.dtype:
    element = g.read(x, axes(x.sizes))
    is_widened = isinstance(element, Load) and source_of(element).stored.itemsize < x.stored.itemsize
    return source_of(element).stored if isinstance(element, Load) and is_widened else x.stored


def _is_rounded(value: Value, dtype: torch.dtype, readers: list[Node | ExternCall]) -> bool:
    """Whether nothing is done with `value` but to convert it to `dtype`. Views were composed into their readers."""

    def only_rounds(body: Expr) -> bool:
        uses = [x for x in subexpressions(body) if any(isinstance(y, Load) and y.buffer is value for y in x.operands)]
        return bool(uses) and all(isinstance(each, Cast) and each.dtype == stored_type(dtype) for each in uses)

    return all(
        isinstance(each, Map)
        and (only_rounds(each.body) or (is_view(each.body) and indexing.is_compact(each.body) and not each.constraint))
        for each in readers
    )


# ---- The softmax ----


@dataclass(frozen=True)
class _Softmax:
    """Of `score` along the last of `axes(sizes)`. If it `is_safe`, a row of minus infinity gives zeros, not NaN.

    A `sink` is one more score in each row, whose weight is dropped.
    """

    score: Expr
    sizes: tuple[Size, ...]
    is_safe: bool = False
    sink: Expr | None = None


def _is_aligned(load: Load, sizes: tuple[Size, ...], index: Index | None = None) -> bool:
    """Whether `load` reads its tensor as one of `sizes`, with the same rows, at `index` or else at `axes(sizes)`."""
    own, index = source_of(load).sizes, index or axes(sizes)
    if own[-1:] != sizes[-1:] or product(own) != product(sizes) or not is_view(load):
        return False
    return indexing.is_same_element(load.indices, indexing.unflatten(indexing.offset(index, sizes), own), own)


def _without_conversions(expr: Expr) -> Expr:
    while isinstance(expr, Cast) and expr.dtype.is_float:
        expr = expr.value
    return expr


def _softmax_behind(g: Builder, element: Expr, sizes: tuple[Size, ...], depth: int = 0) -> _Softmax | None:
    """The softmax that `element`, which is over `axes(sizes)`, is an element of, perhaps after conversions."""
    if depth > DEEPEST_SEARCH or len(sizes) < 2:
        return None
    match _without_conversions(element):
        case Load() as load if isinstance(node := g.definitions.get(source_of(load)), Map):
            wider = (*sizes[:-1], sizes[-1] + 1)
            if _is_aligned(load, sizes):
                return _softmax_behind(g, node.body, node.output.sizes, depth + 1)
            if _is_aligned(load, wider, axes(sizes)):
                return _with_sink(g, _softmax_behind(g, node.body, node.output.sizes, depth + 1))
        case Binary("*", Call("exp", (Binary("-", score, row_max),)) as weight, Binary("/", Const(1), row_sum)):
            (top, of_top), (total, of_total) = (_row_reduction(g, each, sizes) for each in (row_max, row_sum))
            is_two_pass = (top, total) == (("max", 0), ("sum", 0)) and of_total is call("fast_exp", *weight.args)
            is_online = (top, total, of_total) == (("online_softmax", 0), ("online_softmax", 1), score)
            return _Softmax(score, sizes) if of_top is score and (is_two_pass or is_online) else None
        case Select(condition, a, b) if is_const(a, 0) or is_const(b, 0):
            weights, is_seen = (b, negated(g.opened(condition))) if is_const(a, 0) else (a, condition)
            found = _softmax_behind(g, weights, sizes, depth + 1)
            if (
                found is not None
                and (found.sizes, found.sink) == (sizes, None)
                and _says_a_key_is_seen(g, is_seen, found)
            ):
                return replace(found, is_safe=True)
    return None


def _without_shift(g: Builder, softmax: _Softmax) -> _Softmax:
    """Subtracting the row max first, as many models do, changes nothing."""
    match g.opened(softmax.score):
        case Binary("-", score, shift) if not softmax.is_safe and softmax.sink is None:
            kind, term = _row_reduction(g, shift, softmax.sizes)
            if kind in (("amax", 0), ("argmax", 0)) and term is not None and _without_conversions(term) is score:
                return replace(softmax, score=score)
    return softmax


def _with_sink(g: Builder, wide: _Softmax | None) -> _Softmax | None:
    """All but the last column of a softmax, whose scores are a concatenation."""
    if wide is None or wide.is_safe or wide.sink is not None:
        return None
    sizes, joined = (*wide.sizes[:-1], wide.sizes[-1] - 1), g.opened(_without_shift(g, wide).score)
    score, sink = (
        indexing.at(joined, wide.sizes, (*axes(sizes)[:-1], k)) for k in (axes(sizes)[-1], as_expr(sizes[-1]))
    )
    return _Softmax(score, sizes, sink=sink)


def _row_reduction(g: Builder, expr: Expr, sizes: tuple[Size, ...]) -> tuple[tuple[str, int] | None, Expr | None]:
    """If `expr` is a reduction along the last of `axes(sizes)`: its combiner and field, and its term."""
    node, column = g.definitions.get(source_of(expr)) if isinstance(expr, Load) else None, axes(sizes)[-1]
    if not isinstance(node, Reduce) or node.extents != sizes[-1:] or column in expr.variables:
        return None, None
    return (node.combiner, node.field), indexing.at(node.body, node.domain, (*expr.operands, column))


def _says_a_key_is_seen(g: Builder, condition: Expr, softmax: _Softmax) -> bool:
    """Whether it is the test of `_safe_softmax`: in our lowering, or as `any(score != -inf)` in PyTorch's."""
    match g.opened(condition):
        case Binary("or", Binary("<", Const(low), row_max), Call("isnan", (score,))) if low == -math.inf:
            kind, term = _row_reduction(g, row_max, softmax.sizes)
            return kind in (("max", 0), ("online_softmax", 0)) and term is score is softmax.score
        case Binary("!=", found, Const(0)):
            kind, term = _row_reduction(g, found, softmax.sizes)
            match kind == ("max", 0) and isinstance(term, Cast) and g.opened(negated(g.opened(term.value))):
                case Binary("==", score, Const(low)) if low == -math.inf:
                    return _without_conversions(score) is softmax.score
    return False


# ---- The scores ----


def _with_infinite_masks(g: Builder, score: Expr) -> Expr:
    """Models hide a key by adding their dtype's lowest number. That gives it no weight, as minus infinity would, unless
    a row has no other score. Beside a sink it always has, so the kernel may skip such keys."""

    def as_mask(term: Expr, depth: int = 0) -> Expr | None:
        match _without_conversions(term):
            case Select(shown, a, b) if is_const(a, 0) and _is_lowest(g, b):
                return select(shown, const(0, term.dtype), const(-math.inf, term.dtype))
            case Load() as load if depth < DEEPEST_SEARCH and g.opened(load) is not load:
                return as_mask(g.opened(load), depth + 1)
        return None

    match score:
        case Cast(inner, _):
            return score.with_operands((_with_infinite_masks(g, inner),))
        case Binary("+", a, b) if SCORE not in b.variables and (mask := as_mask(b)) is not None:
            return a + mask
    return score


def _is_lowest(g: Builder, expr: Expr) -> bool:
    found = simplify(g.opened(expr))
    return isinstance(found, Const) and found.value in _LOWEST


def _as_function_of_a_gemm(g: Builder, score: Expr, sizes: tuple[Size, ...]) -> tuple[Expr, TemplateCall] | None:
    """`score` in terms of `SCORE`, which stands for the same element of the first GEMM that it is made from."""
    gemms: list[TemplateCall] = []

    @cache
    def traced(expr: Expr, depth: int) -> Expr:
        if not isinstance(expr, Load):
            return expr.with_operands(tuple(traced(each, depth) for each in expr.operands)) if expr.buffers else expr
        node = g.definitions.get(source_of(expr))
        if isinstance(node, Map) and depth < DEEPEST_SEARCH and _is_aligned(expr, sizes):
            opened = traced(g.opened(expr), depth + 1)
            return opened if SCORE in opened.variables else expr
        if isinstance(node, TemplateCall) and is_plain_gemm(node) and not window_of(node) and _is_aligned(expr, sizes):
            gemms.append(node)
            return SCORE if node is gemms[0] else expr
        return expr

    body = traced(score, 0)
    is_small = indexing.is_compact(body) and sum(1 for _ in arithmetic(body)) <= LARGEST_FUNCTION
    return (body, gemms[0]) if gemms and is_small else None
