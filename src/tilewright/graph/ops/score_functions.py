"""Turns one expression for attention's scores into what the kernel takes: a scale, loop bounds, and two functions.

A term that does not depend on the score is stored if it varies along only the queries or only the keys. One that varies
along both is computed in the kernel if that is cheap, and else tabulated by distance if it depends on nothing more.
Only what is left is stored whole.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.expression import Expression, given, given_size, given_table
from tilewright.graph.ir.indexing import Index, axes
from tilewright.graph.ir.nodes import Value, source_of, stored_type
from tilewright.ir.dtypes import FLOAT32, INT32, INT64
from tilewright.ir.expr import (
    TRUE,
    ZERO,
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    Extent,
    Invariant,
    Load,
    Select,
    Var,
    all_of,
    cast,
    is_const,
    select,
)
from tilewright.ir.simplify import bounds, linear, negated, simplify
from tilewright.ir.size import Size, is_narrow, maximum, minimum
from tilewright.ir.visit import rewriter, subexpressions, substitute
from tilewright.kernels.flash_attention.score_function import COLUMN, ROW, ScoreFunction
from tilewright.kernels.flash_attention.scores import Scoring

SCORE = Var("score", FLOAT32)
DEEPEST_SEARCH = 12
LARGEST_EXPANSION = 256
MOST_OPERATIONS = 16  # Of a term that is computed for each score.
_EXACT = ("neg", "abs", "not", "invert", "isnan", "isinf", "isfinite")
# Fast math keeps these within a rounding of a 16-bit score. It does not keep `pow`, or `log` near 1.
_WELL_APPROXIMATED = (*_EXACT, "tanh", "sigmoid", "exp", "exp2", "sqrt", "rsqrt", "erf")


def without_scale(body: Expr, scoring: Scoring) -> tuple[Expr, Scoring]:
    """Moves constant factors of `SCORE` into the scale, which the kernel applies for free."""
    match [each for each in subexpressions(body) if SCORE in each.operands]:
        case [Binary("*", _, Const(factor)) | Binary("*", Const(factor), _) as scaled] if math.isfinite(factor):
            scale = scoring.scale * factor
        case [Binary("/", _, Const(divisor)) as scaled] if abs(divisor) > 0:
            scale = scoring.scale / divisor
        case _:
            return body, scoring
    return without_scale(substitute(body, {scaled: SCORE}), replace(scoring, scale=scale))


def without_mask(g: Builder, body: Expr, depth: int = 0) -> tuple[Expr, list[Expr]]:
    """The score where it is not set to minus infinity, and the conditions for that."""

    def under(shown: Expr, score: Expr) -> tuple[Expr, list[Expr]]:
        score, more = without_mask(g, score, depth + 1)
        return score, [*more, *_conjuncts(g, shown)]

    opened = g.opened(body)
    match opened if depth < DEEPEST_SEARCH else None:
        case Select(shown, score, fill) if is_const(fill, -math.inf) and SCORE not in shown.variables:
            return under(shown, score)
        case Select(hidden, fill, score) if is_const(fill, -math.inf) and SCORE not in hidden.variables:
            return under(negated(g.opened(hidden)), score)
        case Binary("+", a, b):
            (a, first), (b, second) = without_mask(g, a, depth + 1), without_mask(g, b, depth + 1)
            found, conditions = a if is_const(b, 0) else b if is_const(a, 0) else a + b, first + second
        case Binary("*" | "/", score, Const(factor) as other) if 0 < factor < math.inf:
            score, conditions = without_mask(g, score, depth + 1)
            found = opened.with_operands((score, other))
        case Cast(score, dtype) if dtype.is_float and score.dtype.is_float:
            score, conditions = without_mask(g, score, depth + 1)
            found = cast(score, dtype)
        case Load() if opened is not body:
            found, conditions = without_mask(g, opened, depth + 1)
        case _:
            return body, []
    return found if conditions else body, conditions


def _conjuncts(g: Builder, condition: Expr, depth: int = 0) -> Iterator[Expr]:
    match g.opened(condition):
        case Binary("and", a, b) if depth < DEEPEST_SEARCH:
            yield from (*_conjuncts(g, a, depth + 1), *_conjuncts(g, b, depth + 1))
        case _ if condition is not TRUE:
            yield condition


def without_band(conditions: Sequence[Expr], index: Index, scoring: Scoring) -> tuple[list[Expr], Scoring]:
    """Moves the conditions on the distance from query to key into the scoring, where they become loop bounds."""
    query, key, rest = index[ROW], index[COLUMN], []
    for condition in conditions:
        is_less = isinstance(condition, Binary) and condition.op == "<" and condition.a.dtype.is_integer
        form = linear(condition.operands[0]) - linear(condition.operands[1]) if is_less else None
        if form is not None and form.terms == {key: 1, query: -1}:
            latest = -form.constant - 1
            scoring = replace(scoring, latest=latest if scoring.latest is None else minimum(latest, scoring.latest))
        elif form is not None and form.terms == {key: -1, query: 1}:
            first = form.constant + 1
            scoring = replace(scoring, earliest=first if scoring.earliest is None else maximum(first, scoring.earliest))
        else:
            rest.append(condition)
    return rest, scoring


def with_functions(
    g: Builder, sizes: tuple[Size, ...], body: Expr, conditions: Sequence[Expr], scoring: Scoring
) -> tuple[Scoring, list[Value]]:
    """The scoring with its score function and mask function, and the tensors that those take."""
    score, mask = _FunctionBuilder(g, sizes), _FunctionBuilder(g, sizes)
    if body is not SCORE:
        body = score.of_score(body)
        is_tolerant = all(each.name in _WELL_APPROXIMATED for each in subexpressions(body) if isinstance(each, Call))
        scoring = replace(scoring, score=score.finish(body), fast_math=is_tolerant)
    if conditions:
        dense = [each for each in conditions if mask.is_dense(each)]
        others = all_of(each for each in conditions if each not in dense)
        scoring = replace(scoring, mask=mask.finish(all_of(map(mask.term, (others, *dense)))))
    return scoring, [*score.operands, *score.tables, *mask.operands, *mask.tables]


def _is_exact(expr: Expr) -> bool:
    """Whether fast math leaves the operation alone. An approximate one could move a score to another bucket."""
    return expr.name in _EXACT if isinstance(expr, Call) else not (isinstance(expr, Binary) and expr.op == "/")


def _cheaper(expr: Expr) -> Expr:
    """Conversions share the SFU with the softmax's exp2, and those from int64 are the slowest.

    So constants are converted beforehand, and the int64 arithmetic of `arange` is done in int32 where that fits.
    """
    match expr:
        case Cast(Select(condition, Const() as a, Const() as b), dtype):
            return select(condition, simplify(cast(a, dtype)), simplify(cast(b, dtype)))
        case Cast() | Binary("<" | "<=" | "==" | "!=") if all(map(_fits_int32, expr.operands)):
            return expr.with_operands(tuple(map(_in_int32, expr.operands)))
    return expr


def _fits_int32(expr: Expr) -> bool:
    if expr.dtype != INT64 or expr.buffers:
        return False
    return all(each.dtype.is_integer and all(map(is_narrow, bounds(each))) for each in subexpressions(expr))


def _in_int32(expr: Expr) -> Expr:
    if expr.dtype != INT64:
        return expr
    if isinstance(expr, Invariant):
        return cast(expr.value, INT32)
    operands = tuple(map(_in_int32, expr.operands))
    return cast(operands[0], INT32) if isinstance(expr, Cast) else expr.with_operands(operands)


class _FunctionBuilder:
    """Rewrites expressions over `axes(sizes)` in terms of a point, and collects the tensors that they need."""

    def __init__(self, g: Builder, sizes: tuple[Size, ...]) -> None:
        self.g, self.sizes, self.index = g, sizes, axes(sizes)
        self.operands: dict[Value, int] = {}
        self.tables: dict[Value, int] = {}

    def finish(self, body: Expr) -> ScoreFunction:
        counted = tuple(axis for axis, i in enumerate(self.index) if i in body.variables)
        names = {self.index[axis]: given("counters", axis, self.index[axis].dtype) for axis in counted}
        sizes: dict[Size, int] = {}
        extents = {each: given_size(each, sizes) for each in subexpressions(body) if isinstance(each, Extent)}
        function = Expression(substitute(body, {**names, **extents, SCORE: given("values", 0, FLOAT32)}))
        return ScoreFunction(function, len(self.operands), len(self.tables), counted, sizes=tuple(sizes))

    def is_dense(self, expr: Expr) -> bool:
        return self.index[ROW] in expr.variables and self.index[COLUMN] in expr.variables

    def of_score(self, body: Expr) -> Expr:
        done: dict[Expr, Expr] = {SCORE: SCORE}

        def visit(expr: Expr) -> Expr:
            if expr not in done:
                is_term = SCORE not in expr.variables
                done[expr] = self.term(expr) if is_term else expr.with_operands(tuple(map(visit, expr.operands)))
            return done[expr]

        return visit(body)

    def term(self, expr: Expr, depth: int = 0) -> Expr:
        if not self.is_dense(expr):
            return self._stored(expr)
        whole = self._expanded(expr)
        operations = [each for each in subexpressions(whole) if self.is_dense(each)]
        if len(operations) <= MOST_OPERATIONS and all(_is_exact(x) and not isinstance(x, Load) for x in operations):
            return self._computed(rewriter(_cheaper)(whole))
        if (tabulated := self._by_distance(whole, _dtype_in_memory(expr))) is not None:
            return tabulated
        match self.g.opened(expr):
            case Binary("+", a, b) if depth < 2 and expr.dtype.is_float:
                return self.term(a, depth + 1) + self.term(b, depth + 1)
        return self._stored(expr)

    def _expanded(self, expr: Expr) -> Expr:
        """With the dense maps that it reads written out, as far as that stays small."""
        open_once = rewriter(lambda each: self.g.opened(each) if self.is_dense(each) else each)
        while (larger := simplify(open_once(expr))) is not expr:
            if not indexing.is_compact(larger) or sum(1 for _ in subexpressions(larger)) > LARGEST_EXPANSION:
                break
            expr = larger
        return expr

    def _computed(self, expr: Expr) -> Expr:
        """Arithmetic on a query's data is done in the kernel too, since it is the same for a whole row."""
        reads_keys = bool(expr.buffers) and self.index[COLUMN] in expr.variables
        if self.is_dense(expr) or (_is_exact(expr) and not isinstance(expr, Load) and not reads_keys):
            return expr.with_operands(tuple(map(self._computed, expr.operands))) if expr.operands else expr
        return self._stored(expr)

    def _distinct(self, expr: Expr) -> list[Size]:
        return [size if i in expr.variables else 1 for i, size in zip(self.index, self.sizes, strict=True)]

    def _stored(self, expr: Expr) -> Expr:
        return expr if isinstance(expr, Invariant) else self._operand(expr)

    def _operand(self, expr: Expr) -> Expr:
        value = self.g.map(self._distinct(expr), _dtype_in_memory(expr), lambda _: expr)
        number = self.operands.setdefault(value, len(self.operands))
        return cast(given("operands", number, stored_type(value.stored)), expr.dtype)

    def _by_distance(self, expr: Expr, dtype: torch.dtype) -> Expr | None:
        """A lookup in a table with one entry for each diagonal, if `expr` is constant along them."""
        (batch, head, query, key), (queries, keys) = self.index, self.sizes[ROW:]
        sizes = (*self._distinct(expr)[:ROW], 1, queries + keys - 1)
        # Each entry is some score's. What the simplifier knows of `query` holds for that score too.
        entry = simplify(substitute(expr, {key: axes(sizes)[COLUMN] + query - (queries - 1)}))
        if query in entry.variables:
            return None
        number = self.tables.setdefault(self.g.map(sizes, dtype, lambda _: entry), len(self.tables))
        outer = (i if size != 1 else ZERO for i, size in zip((batch, head), sizes, strict=False))
        diagonal = key - query + (queries - 1)
        return cast(Load(given_table(number, stored_type(dtype), len(sizes)), (*outer, ZERO, diagonal)), expr.dtype)


def _dtype_in_memory(expr: Expr) -> torch.dtype:
    return source_of(expr).stored if isinstance(expr, Load) else expr.dtype.as_torch()
