"""Attention, whether it arrives as one operator or as a product, a softmax and a product."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, replaced
from tilewright.graph.ir.indexing import Index, axes
from tilewright.graph.ir.nodes import ExternCall, TemplateCall, Value, source_of
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import both
from tilewright.ir.dtypes import BOOL, FLOAT32
from tilewright.ir.expr import TRUE, Binary, Cast, Const, Expr, Load, Select, Var, all_of, call
from tilewright.ir.simplify import counter, linear, negated
from tilewright.kernels.flash_attention.forward import WIDEST_HEAD, Attention, Scoring
from tilewright.kernels.gemm.dense import Gemm

DEEPEST_SEARCH = 12


def _conjuncts(g: Builder, condition: Expr) -> Iterator[Expr]:
    match g.opened(condition):
        case Binary("and", a, b):
            yield from (*_conjuncts(g, a), *_conjuncts(g, b))
        case _:
            yield condition


def _with_band(g: Builder, mask: Value, scoring: Scoring) -> tuple[Value | None, Scoring]:
    """Moves the conditions on the distance from query to key, which cost nothing, out of a mask."""
    index, rest = axes(mask.sizes), []
    query, key = index[-2:]
    for condition in _conjuncts(g, g.read(mask, index)):
        form = (
            linear(condition.a) - linear(condition.b) if isinstance(condition, Binary) and condition.op == "<" else None
        )
        if form is not None and form.terms == {key: 1, query: -1}:
            latest = -form.constant - 1
            scoring = replace(scoring, latest=latest if scoring.latest is None else min(latest, scoring.latest))
        elif form is not None and form.terms == {key: -1, query: 1}:
            earliest = form.constant + 1
            scoring = replace(
                scoring, earliest=earliest if scoring.earliest is None else max(earliest, scoring.earliest)
            )
        else:
            rest.append(condition)
    return None if all_of(rest) is TRUE else g.map(mask.sizes, torch.bool, lambda _: all_of(rest)), scoring


def _repeats(g: Builder, x: Value) -> int:
    """How many neighbouring heads of `x` are copies of one."""
    index = axes(x.sizes)
    heads, head, element = x.sizes[1], index[1], g.read(x, index)
    for count in (count for count in range(heads, 1, -1) if heads % count == 0):
        assert isinstance(head, Var)
        copy = counter("copy", count)
        if copy not in indexing.applied(element, {head: counter("head", heads // count) * count + copy}).variables:
            return count
    return 1


def _draw_seed(device: torch.device) -> list[Tensor]:
    return [torch.randint(2**62, (1,), device=device)]


def attend(
    g: Builder, query: Value, key: Value, value: Value, scoring: Scoring, bias: Value | None, mask: Value | None
) -> Value:
    """The operands are (..., length, width). The last leading axis counts heads, and the keys may have fewer."""
    leading = [each.sizes[:-2] for each in (query, key, value)]
    heads = max(sizes[-1] if sizes else 1 for sizes in leading)
    outer = tuple(torch.broadcast_shapes(*(sizes[:-1] for sizes in leading)))
    result = (*outer, heads, query.sizes[-2], value.sizes[-1])[-max(map(len, leading)) - 2 :]
    scores = (query.sizes[-2], key.sizes[-2])

    def by_head(x: Value, last: Sequence[int]) -> Value:
        x = g.reshape(x, (1,) * (3 - len(x.sizes)) + x.sizes)
        group = heads // x.sizes[-3]
        spread = g.map((*outer, heads, *last), x.stored, lambda i: g.element(x, replaced(i, -3, i[-3] // group)))
        return g.reshape(spread, (math.prod(outer), heads, *last))

    query, key, value = (by_head(each, each.sizes[-2:]) for each in (query, key, value))
    bias, mask = (each and by_head(each, scores) for each in (bias, mask))
    if mask is not None and scoring.fill == -math.inf:
        mask, scoring = _with_band(g, mask, scoring)
    group = math.gcd(_repeats(g, key), _repeats(g, value))
    key, value = (
        g.view(x, replaced(x.sizes, 1, heads // group), lambda i: replaced(i, 1, i[1] * group)) for x in (key, value)
    )
    if scores[0] == 1 and scoring.earliest is None and scoring.latest is None:
        # The heads that share keys become the rows of one tile, so that the keys are read once.
        def packed(x: Value) -> Value:
            return g.reshape(x, (x.sizes[0], heads // group, group, x.sizes[3]))

        query, bias, mask = packed(query), bias and packed(bias), mask and packed(mask)
    seed = None
    if scoring.dropout:
        seed = Value.new("seed", (1,), torch.int64)
        draw = partial(_draw_seed, g.machine.device)
        g.graph.nodes.append(ExternCall("dropout seed", draw, (), (seed,), effect="draws"))
    extras = (g.distinct(each) for each in (bias, mask, seed) if each is not None)
    [found] = g.call(Attention(scoring, bias is not None, mask is not None), query, key, value, *extras)
    return g.reshape(found, result)


def _fits_the_kernel(query: Value, key: Value, value: Value) -> bool:
    alike = query.stored == key.stored == value.stored and query.dtype == FLOAT32
    return alike and max(key.sizes[-1], value.sizes[-1]) <= WIDEST_HEAD and all(x.elements for x in (query, key, value))


@lowers("scaled_dot_product_attention")
def scaled_dot_product_attention(
    g: Builder,
    result: Tensor,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    require(_fits_the_kernel(query, key, value) and query.stored == result.dtype, "of its dtype or its head width")
    scoring = Scoring(
        query.sizes[-1] ** -0.5 if scale is None else scale, latest=0 if is_causal else None, dropout=dropout_p
    )
    if attn_mask is not None and attn_mask.dtype != BOOL:
        match g.opened(g.read(attn_mask, axes(attn_mask.sizes))):
            case Select(condition, Const(shown), Const(hidden)) if {shown, hidden} == {0, -math.inf}:
                attn_mask = g.map(attn_mask.sizes, torch.bool, lambda _: negated(condition) if shown else condition)
            case _:
                return attend(g, query, key, value, scoring, attn_mask, None)
    return attend(g, query, key, value, scoring, None, attn_mask)


# ---- Attention that is written out ----


@dataclass(frozen=True)
class _Scores:
    """`product * scale + bias` where `shown`, and elsewhere `fill`."""

    gemm: Load
    scale: float = 1.0
    bias: Expr | None = None
    shown: Expr | None = None
    fill: float = -math.inf

    def times(self, factor: float) -> "_Scores | None":
        if not 0 < factor < math.inf:
            return None
        bias = None if self.bias is None else self.bias * factor
        return replace(self, scale=self.scale * factor, bias=bias, fill=self.fill * factor)

    def plus(self, term: Expr) -> "_Scores | None":
        return replace(self, bias=term if self.bias is None else self.bias + term) if self.fill == -math.inf else None

    def where(self, shown: Expr, fill: float) -> "_Scores | None":
        if not fill < math.inf or (self.shown is not None and fill != self.fill):
            return None
        return replace(self, shown=shown if self.shown is None else both(self.shown, shown), fill=fill)


def _as_scores(g: Builder, expr: Expr, depth: int = 0) -> _Scores | None:
    def inner(part: Expr) -> _Scores | None:
        return _as_scores(g, part, depth + 1) if depth < DEEPEST_SEARCH else None

    match expr:
        case Load() if isinstance(node := g.definitions.get(source_of(expr)), TemplateCall):
            return _Scores(expr) if node.template == Gemm(node.output.stored) else None
        case Load() if g.opened(expr) is not expr:
            return inner(g.opened(expr))
        case Binary("*", a, Const(factor)) | Binary("*", Const(factor), a) if found := inner(a):
            return found.times(factor)
        case Binary("/", a, Const(divisor)) if divisor and (found := inner(a)):
            return found.times(1 / divisor)
        case Binary("+" | "-" as op, a, b) if found := inner(a):
            return found.plus(b if op == "+" else call("neg", b))
        case Binary("+", a, b) if found := inner(b):
            return found.plus(a)
        case Select(shown, a, Const(fill)) if found := inner(a):
            return found.where(shown, fill)
        case Select(hidden, Const(fill), a) if found := inner(a):
            return found.where(negated(hidden), fill)
    return None


def _softmax_behind(g: Builder, weights: Value) -> Expr | None:
    """An element of the scores whose softmax `weights` is, perhaps after conversions."""
    index = axes(weights.sizes)
    element = g.read(weights, index)
    while not (isinstance(element, Load) and element.buffer in g.softmaxes):
        inner = element.value if isinstance(element, Cast) and element.dtype.is_float else g.opened(element)
        if inner is element:
            return None
        element = inner
    return g.read(g.softmaxes[source_of(element)], element.indices) if _is_aligned(element, weights, index) else None


def _is_aligned(load: Load, like: Value, index: Index) -> bool:
    """Whether `load` walks through all of its tensor just as `index` walks through `like`, matrix by matrix."""
    sizes = source_of(load).sizes
    if sizes[-2:] != like.sizes[-2:] or math.prod(sizes) != like.elements:
        return False
    return indexing.is_same_element(load.indices, indexing.unflatten(indexing.offset(index, like.sizes), sizes), sizes)


def written_out_attention(g: Builder, weights: Value, value: Value) -> Value | None:
    """`weights @ value` as attention, if the weights are the softmax of a scaled, biased and masked product."""
    batch = weights.sizes[:-2]
    if min(len(weights.sizes), len(value.sizes)) < 2 or torch.broadcast_shapes(batch, value.sizes[:-2]) != batch:
        return None
    element = _softmax_behind(g, weights)
    scores = None if element is None else _as_scores(g, element)
    if scores is None or not _is_aligned(scores.gemm, weights, axes(weights.sizes)):
        return None
    node = g.definitions[source_of(scores.gemm)]
    assert isinstance(node, TemplateCall)
    query, key = (
        g.reshape(g.map(x.sizes, x.stored, lambda index, x=x: g.opened(g.read(x, index))), (*batch, *x.sizes[-2:]))  # type: ignore[misc]
        for x in node.operands
    )
    if not _fits_the_kernel(query, key, value):
        return None

    def tensor(body: Expr | None, dtype: torch.dtype) -> Value | None:
        narrow = isinstance(body, Load) and source_of(body).stored
        return None if body is None else g.map(weights.sizes, narrow or dtype, lambda _: body)

    scoring = Scoring(scores.scale, fill=scores.fill, empty_is_nan=True)
    return attend(g, query, key, value, scoring, tensor(scores.bias, torch.float32), tensor(scores.shown, torch.bool))
