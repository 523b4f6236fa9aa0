"""Index arithmetic: flattening, strides, and cutting axes into digits until an index map is plain strides."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from weakref import WeakValueDictionary

from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import ZERO, Binary, Expr, Extent, Invariant, Var, cast, const, is_const, total
from tilewright.ir.locks import fork_safe
from tilewright.ir.simplify import bounds, counter, evaluate, linear, simplify
from tilewright.ir.size import Size, divides, gcd, hint, is_narrow, product, proves, split
from tilewright.ir.visit import rewriter, subexpressions, substitute

Index = tuple[Expr, ...]
DEEPEST_EXPRESSION, LONGEST_INDEX = 64, 256
_AXES: WeakValueDictionary[tuple[str, Size, Var | None], Var] = WeakValueDictionary()
_AXES_LOCK = fork_safe(threading.Lock())


def _axis(name: str, extent: Size, whole: Var | None = None) -> Var:
    """Always the same variable, so that equal work is one expression, and is simplified once."""
    key = name, extent, whole
    if (found := _AXES.get(key)) is not None:
        return found
    with _AXES_LOCK:
        return _AXES.setdefault(key, counter(name, extent))


def axes(sizes: Sequence[Size], prefix: str = "i") -> Index:
    """The index of a node's own position. Another `prefix` gives other variables."""
    return _axes(tuple(sizes), prefix)


@lru_cache(maxsize=1 << 12)
def _axes(sizes: tuple[Size, ...], prefix: str) -> Index:
    return tuple(ZERO if extent == 1 else _axis(f"{prefix}{axis}", extent) for axis, extent in enumerate(sizes))


def variables(index: Iterable[Expr]) -> list[Var]:
    return [each for each in index if isinstance(each, Var)]


def extent(var: Var) -> Size:
    """The end of an axis's range is its last index, and so is symbolic if the extent is."""
    return var.high + 1  # type: ignore[return-value]


def elements(order: Iterable[Var]) -> Size:
    return product(map(extent, order))


def applied(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    return expr if expr.variables.isdisjoint(values) else simplify(substitute(expr, values))


@lru_cache(maxsize=1 << 14)
def at(body: Expr, sizes: tuple[Size, ...], index: Index) -> Expr:
    """A node's `body` at `index` instead of at its own position."""
    pairs = zip(axes(sizes), index, strict=True)
    return applied(body, {own: given for own, given in pairs if isinstance(own, Var) and own is not given})


def dense_strides(sizes: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """The strides with which the axes follow each other in `order`, outermost first."""
    strides: list[Size] = [0] * len(sizes)
    step: Size = 1
    for axis in reversed(range(len(sizes)) if order is None else order):
        strides[axis], step = step, step * (1 if sizes[axis] == 0 else sizes[axis])
    return tuple(strides)


def span(sizes: Sequence[Size], strides: Sequence[Size]) -> Size:
    """How many elements of memory a view reaches over."""
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def offset(index: Sequence[Expr], sizes: Sequence[Size], strides: Sequence[Size] | None = None) -> Expr:
    return _offset(tuple(index), tuple(sizes), dense_strides(sizes) if strides is None else tuple(strides))


@lru_cache(maxsize=1 << 14)
def _offset(index: Index, sizes: tuple[Size, ...], strides: tuple[Size, ...]) -> Expr:
    wide = not is_narrow(span(sizes, strides), 2**31)
    return simplify(total((cast(i, INT64) if wide else i) * stride for i, stride in zip(index, strides, strict=True)))


def unflatten(position: Expr, sizes: Sequence[Size]) -> Index:
    """The index of the element at a row-major `position`."""
    leading = next((axis for axis, size in enumerate(sizes) if size not in (0, 1)), None)
    return tuple(
        ZERO if size == 1 else simplify(position // stride if axis == leading else position // stride % size)
        for axis, (size, stride) in enumerate(zip(sizes, dense_strides(sizes), strict=True))
    )


@lru_cache(maxsize=1 << 16)
def _bulk(expr: Expr) -> tuple[int, int]:
    """The depth of an expression, and the length of its longest index arithmetic, written out in full."""
    if not expr.operands:
        return 1, 1
    depths, lengths = zip(*map(_bulk, expr.operands), strict=True)
    is_index = expr.dtype.is_integer or not (expr.buffers or expr.dtype.is_float)
    return 1 + max(depths), 1 + sum(lengths) if is_index else max(lengths)


def is_compact(expr: Expr) -> bool:
    """Whether one kernel should evaluate it. Each reshape of a transpose can double the length of an index, and the
    passes recurse on depth. So a value is stored rather than let either grow without bound."""
    depth, length = _bulk(expr)
    return depth <= DEEPEST_EXPRESSION and length <= LONGEST_INDEX


def is_inside(index: Sequence[Expr], sizes: Sequence[Size]) -> bool:
    return all(proves(bounds(i)[0] >= 0) and proves(bounds(i)[1] < size) for i, size in zip(index, sizes, strict=True))


def are_equal(a: Expr, b: Expr) -> bool:
    return simplify(a) is simplify(b) or is_const(simplify(a - b), 0)


def is_same_element(a: Sequence[Expr], b: Sequence[Expr], sizes: Sequence[Size]) -> bool:
    return tuple(a) == tuple(b) or are_equal(offset(a, sizes), offset(b, sizes))


def as_strides(position: Expr, index: Sequence[Expr]) -> tuple[Size, tuple[Size, ...]] | None:
    """The start and the strides of `position` along the axes of `index`, if it is no more than that."""
    form = linear(position)
    if any(atom not in index for atom in form.terms) or not all(
        proves(x >= 0) for x in (form.constant, *form.terms.values())
    ):
        return None
    return form.constant, tuple(form.terms.get(each, 0) for each in index)


@lru_cache(maxsize=1 << 14)
def _value_at(position: Expr, var: Var | None, steps: int) -> float:
    """Its value where `var` is `steps` and the other axes are 0. Shared subexpressions are evaluated once."""
    values = {each: steps if each is var else 0 for each in position.variables}

    def value(expr: Expr) -> Expr:
        return const(hint(expr.value) if isinstance(expr, Extent) else evaluate(expr, values), expr.dtype)

    return float(evaluate(rewriter(value)(position), {}))


def slopes(position: Expr, order: Sequence[Var]) -> list[float]:
    """How fast `position` grows along each axis: at its first step, or on average if that stays put.

    So an axis that is several merged ones, such as heads and their width, counts as its innermost. No loads may occur.
    """

    def over(var: Var, steps: int) -> float:
        return abs(_value_at(position, var, steps) - _value_at(position, None, 0)) / steps

    return [over(var, 1) or over(var, max(hint(extent(var)) - 1, 1)) for var in order]


@dataclass(frozen=True)
class Digits:
    """Some axes, cut into the finer ones of `order`. `cuts` gives each axis that was cut in terms of those."""

    order: tuple[Var, ...]
    cuts: Mapping[Var, Expr]

    @staticmethod
    def of(index: Iterable[Expr]) -> Digits:
        return Digits(tuple(variables(index)), {})

    def __call__(self, expr: Expr) -> Expr:
        return applied(expr, self.cuts)

    def within(self, coarse: Iterable[Var]) -> list[Var]:
        """The digits that make up these original axes."""
        wanted = frozenset().union(*(self(var).variables for var in coarse))
        return [var for var in self.order if var in wanted]

    def straightened(self, position: Expr) -> Digits | None:
        """Digits along which `position`, given in the original axes, is plain strides."""
        digits = self
        while as_strides(current := digits(position), digits.order) is None:
            if (cut := _find_cut(current, digits.order)) is None:
                return None
            digits = digits._cut(*cut)
        return digits

    def _cut(self, var: Var, unit: Size) -> Digits:
        high, low = _axis(f"{var.name}h", extent(var) // unit, var), _axis(f"{var.name}l", unit, var)
        change = {var: cast(high, var.dtype) * unit + low}
        place = self.order.index(var)
        cuts = {coarse: applied(value, change) for coarse, value in self.cuts.items()}
        return Digits((*self.order[:place], high, low, *self.order[place + 1 :]), {**cuts, **change})


def _find_cut(position: Expr, order: Sequence[Var]) -> tuple[Var, Size] | None:
    """An axis and a unit to cut it at, which lets some division in `position` fall between two digits."""
    for expr in subexpressions(position):
        match expr:
            case Binary("//" | "%", dividend, Invariant(divisor)) if proves(divisor > 0):
                for atom, stride in linear(dividend).terms.items():
                    if isinstance(atom, Var) and atom in order:
                        unit = split(divisor, gcd(divisor, stride))[0]
                        if unit not in (1, extent(atom)) and proves(unit > 0) and divides(unit, extent(atom)):
                            return atom, unit
    return None
