"""Sums and their kin. Statistics are float32, and a variance is taken about the mean."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.graph.ir.builder import Builder, converted, rounded
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value, working_type
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import divide, number, widened
from tilewright.ir.dtypes import BOOL, FLOAT64, INT32, INT64, DType
from tilewright.ir.expr import Expr, call, cast, const, maximum, select
from tilewright.ir.size import Size, guard, product
from tilewright.kernels.core.combiners import CombinerName
from tilewright.kernels.reduction.tiling import LONGEST_RESIDENT_COLUMN, LONGEST_RESIDENT_ROW

Dims = int | Sequence[int] | None


class Along:
    """Reductions of tensors of one shape along `dims`. Their results keep those axes, with size 1.

    `longest` is the longest row that will fit in registers. Outer axes are taken to be strided, which allows less.
    """

    def __init__(self, g: Builder, sizes: Sequence[Size], dims: Dims, longest: int | None = None) -> None:
        named = [dims] if isinstance(dims, int) else dims or range(len(sizes))
        self.g, self.dims = g, sorted({dim % len(sizes) for dim in named}) if sizes else []
        self.kept = [1 if axis in self.dims else size for axis, size in enumerate(sizes)]
        self.extents = [sizes[dim] for dim in self.dims]
        self.count = product(self.extents)
        is_outer = any(size != 1 for size in self.kept[min(self.dims, default=0) :])
        self.longest = (LONGEST_RESIDENT_COLUMN if is_outer else LONGEST_RESIDENT_ROW) if longest is None else longest

    @property
    def is_streamed(self) -> bool:
        """Whether a row is too long for registers. Each round of reductions then reads it again, so one round wins."""
        return guard(self.count > self.longest)

    def reduce(self, combiner: CombinerName, term: Callable[[Index], Expr], field: int = 0) -> Callable[[Index], Expr]:
        """Gives a field of the reduction of `term` for the row that an index lies in."""

        def of(index: Index, position: Index) -> Expr:
            inner = dict(zip(self.dims, position, strict=True))
            return term(tuple(inner.get(axis, i) for axis, i in enumerate(index)))

        return partial(self.g.read, self.g.reduce(combiner, self.kept, self.extents, of, field))

    def mean(self, term: Callable[[Index], Expr]) -> Callable[[Index], Expr]:
        """It divides, since a product with the reciprocal would miss the mean of equal values by a rounding."""
        total = self.reduce("sum", term)
        return lambda index: divide(total(index), number(self.count, total(index)))

    def moments(self, x: Callable[[Index], Expr]) -> tuple[Callable[[Index], Expr], Callable[[Index], Expr]]:
        """The mean, and the sum of the squared distances from it."""
        if self.is_streamed:
            return self.reduce("welford", x, field=1), self.reduce("welford", x, field=2)
        mean = self.mean(x)
        return mean, self.reduce("sum", lambda index: (x(index) - mean(index)) * (x(index) - mean(index)))

    def softmax(self, x: Callable[[Index], Expr]) -> tuple[Callable[[Index], Expr], Callable[[Index], Expr]]:
        """The row max, and the row sum of `exp(x - row max)`. Its largest term is 1, so `fast_exp` loses nothing."""
        if self.is_streamed:
            return self.reduce("online_softmax", x, field=0), self.reduce("online_softmax", x, field=1)
        row_max = self.reduce("max", x)
        return row_max, self.reduce("sum", lambda index: call("fast_exp", x(index) - row_max(index)))

    def finish(self, result: Fake, element: Callable[[Index], Expr]) -> Value:
        return self.g.reshape(self.g.map(self.kept, result.dtype, element), result.shape)


def accumulator(result: Fake) -> DType:
    return working_type(result.dtype) if result.is_floating_point() else INT64


def narrows_terms(x: Value, result: Fake) -> bool:
    """Whether PyTorch's conversion of the terms to the result's type rounds them."""
    return result.dtype != x.stored and result.itemsize < 4


def sum_terms(g: Builder, x: Value, result: Fake) -> Callable[[Index], Expr]:
    """The elements of `x` in the type that sums for `result` are kept in."""
    dtype, narrows = accumulator(result), narrows_terms(x, result)
    return lambda index: converted(rounded(g.read(x, index), result.dtype) if narrows else g.read(x, index), dtype)


@lowers("sum")
def total(g: Builder, result: Fake, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    along = Along(g, x.sizes, dim)
    return along.finish(result, along.reduce("sum", sum_terms(g, x, result)))


@lowers("prod")
def product_of(g: Builder, result: Fake, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    along = Along(g, x.sizes, dim)
    return along.finish(result, along.reduce("prod", sum_terms(g, x, result)))


@lowers("mean")
def mean(g: Builder, result: Fake, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    along = Along(g, x.sizes, dim)
    return along.finish(result, along.mean(sum_terms(g, x, result)))


def _variance(
    root: bool, g: Builder, result: Any, x: Value, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> Value | list[Value]:
    """Or its `root`. If there are two results, the second is the mean."""
    along, read = Along(g, x.sizes, dim), partial(g.read, x)
    correction = 1 if correction is None else correction
    exact = FLOAT64 if isinstance(correction, float) else INT64
    freedom = cast(maximum(cast(along.count, exact) - cast(correction, exact), const(0, exact)), x.dtype)
    mean, squares = along.moments(read) if along.count != 0 else [lambda _: const(math.nan, x.dtype)] * 2

    def element(index: Index) -> Expr:
        variance = divide(squares(index), freedom)
        return call("sqrt", variance) if root else variance

    if isinstance(result, Fake):
        return along.finish(result, element)
    return [along.finish(result[0], element), along.finish(result[1], mean)]


def _variance_along(
    root: bool, g: Builder, result: Any, x: Value, dim: Dims, unbiased: bool = True, keepdim: bool = False
) -> Value | list[Value]:
    return _variance(root, g, result, x, dim, int(unbiased))


def _variance_of_all(root: bool, g: Builder, result: Any, x: Value, unbiased: bool = True) -> Value | list[Value]:
    return _variance(root, g, result, x, None, int(unbiased))


for _name in ("var", "var_mean", "std", "std_mean"):
    for _overload, _lowering in (("correction", _variance), ("dim", _variance_along), ("default", _variance_of_all)):
        lowers(f"{_name}.{_overload}")(partial(_lowering, _name.startswith("std")))


def _truth(
    combiner: CombinerName, g: Builder, result: Fake, x: Value, dim: Dims = None, keepdim: bool = False
) -> Value:
    require(dim is None or isinstance(dim, int) or dim, "it reduces no axis")
    along = Along(g, x.sizes, dim)
    found = along.reduce(combiner, lambda index: cast(converted(g.exact(x, index), BOOL), INT32))
    return along.finish(result, found)


lowers("any")(partial(_truth, "max"))
lowers("all")(partial(_truth, "min"))


def comparable(g: Builder, x: Value, index: Index) -> Expr:
    element = g.exact(x, index)
    return cast(element, widened(element.dtype))


def _extreme(
    combiner: CombinerName, field: int, g: Builder, result: Fake, x: Value, dim: Dims = None, keepdim: bool = False
) -> Value:
    along = Along(g, x.sizes, dim)
    found = along.reduce(combiner, partial(comparable, g, x), field)
    # The remainder changes no index. It proves its range, which spares a gather its check.
    return along.finish(result, lambda index: found(index) % along.count if field else found(index))


def _extreme_with_index(
    combiner: CombinerName, g: Builder, results: Sequence[Fake], x: Value, dim: int, keepdim: bool = False
) -> list[Value]:
    return [_extreme(combiner, field, g, result, x, dim) for field, result in enumerate(results)]


lowers("amax", "max.default")(partial(_extreme, "amax", 0))
lowers("amin", "min.default")(partial(_extreme, "amin", 0))
lowers("argmax")(partial(_extreme, "argmax", 1))
lowers("argmin")(partial(_extreme, "argmin", 1))
lowers("max.dim")(partial(_extreme_with_index, "argmax"))
lowers("min.dim")(partial(_extreme_with_index, "argmin"))


def _norm(g: Builder, result: Fake, length: Size, p: float, difference: Callable[[Index, Index], Expr]) -> Value:
    """The `p`-norm of `difference(index, position)`."""

    def term(index: Index, position: Index) -> Expr:
        size = call("abs", difference(index, position))
        if p == 0:
            return select(size > number(0, size), number(1, size), size)
        return size if p in (1, math.inf) else size * size if p == 2 else call("pow", size, number(p, size))

    def root(total: Expr) -> Expr:
        return (
            total
            if p in (0, 1, math.inf)
            else call("sqrt", total)
            if p == 2
            else call("pow", total, number(1 / p, total))
        )

    total = g.reduce("amax" if p == math.inf and length != 0 else "sum", result.shape, (length,), term)
    return g.map(result.shape, result.dtype, lambda index: root(g.read(total, index)))


@lowers("cdist", "_cdist_forward")
def distances(g: Builder, result: Fake, a: Value, b: Value, p: float = 2, compute_mode: int | None = None) -> Value:
    by_gemm = p == 2 and (compute_mode == 1 or (not compute_mode and (a.sizes[-2] > 25 or b.sizes[-2] > 25)))
    require(not by_gemm, "PyTorch finds it by a GEMM")
    return _norm(
        g, result, a.sizes[-1], p, lambda i, k: g.element(a, (*i[:-1], *k)) - g.element(b, (*i[:-2], i[-1], *k))
    )
