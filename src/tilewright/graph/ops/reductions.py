"""Sums and their kin. Statistics are float32, and a variance is taken about the mean."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.graph.ir.builder import Builder, converted, replaced, rounded
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value, working_type
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import divide, number
from tilewright.ir.dtypes import BOOL, FLOAT64, INT32, INT64, DType
from tilewright.ir.expr import Expr, call, cast, const, select
from tilewright.ir.size import Size, guard, product, proves
from tilewright.kernels.core.combiners import CombinerName
from tilewright.kernels.reduction.rowwise import LONGEST_RESIDENT_ROW
from tilewright.kernels.reduction.scan import Cumsum

Dims = int | Sequence[int] | None
# A small scan is a masked sum for each element. That is quadratic, but it fuses with the work that leads to it.
LONGEST_MASKED_SCAN, MOST_MASKED_TERMS = 64, 2**22


class Along:
    """Reductions of tensors of one shape along `dims`. Their results keep those axes, with size 1."""

    def __init__(self, g: Builder, sizes: Sequence[Size], dims: Dims) -> None:
        named = [dims] if isinstance(dims, int) else dims or range(len(sizes))
        self.g, self.dims = g, sorted({dim % len(sizes) for dim in named}) if sizes else []
        self.kept = [1 if axis in self.dims else size for axis, size in enumerate(sizes)]
        self.extents = [sizes[dim] for dim in self.dims]
        self.count = product(self.extents)

    @property
    def is_streamed(self) -> bool:
        """Whether a row is too long for registers. Each round of reductions then reads it again, so one round wins."""
        return guard(self.count > LONGEST_RESIDENT_ROW)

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
        """The row max, and the row sum of `exp(x - row max)`."""
        if self.is_streamed:
            return self.reduce("online_softmax", x, field=0), self.reduce("online_softmax", x, field=1)
        row_max = self.reduce("max", x)
        return row_max, self.reduce("sum", lambda index: call("exp", x(index) - row_max(index)))

    def finish(self, result: Fake, element: Callable[[Index], Expr]) -> Value:
        return self.g.reshape(self.g.map(self.kept, result.dtype, element), result.shape)


def _accumulator(result: Fake) -> DType:
    return working_type(result.dtype) if result.is_floating_point() else INT64


def _narrows(x: Value, result: Fake) -> bool:
    """Whether PyTorch's conversion of the terms to the result's type rounds them."""
    return result.dtype != x.stored and result.itemsize < 4


def sum_terms(g: Builder, x: Value, result: Fake) -> Callable[[Index], Expr]:
    """The elements of `x` in the type that sums for `result` are kept in."""
    dtype, narrows = _accumulator(result), _narrows(x, result)
    return lambda index: converted(rounded(g.read(x, index), result.dtype) if narrows else g.read(x, index), dtype)


@lowers("sum")
def total(g: Builder, result: Fake, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    along = Along(g, x.sizes, dim)
    return along.finish(result, along.reduce("sum", sum_terms(g, x, result)))


@lowers("mean")
def mean(g: Builder, result: Fake, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    along = Along(g, x.sizes, dim)
    return along.finish(result, along.mean(sum_terms(g, x, result)))


def _variance(
    root: bool, g: Builder, result: Fake, x: Value, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> Value:
    along, read = Along(g, x.sizes, dim), partial(g.read, x)
    correction = 1 if correction is None else correction
    require(along.count > correction, "it has no degrees of freedom")
    freedom = cast(
        cast(along.count, FLOAT64) - cast(correction, FLOAT64)
        if isinstance(correction, float)
        else along.count - correction,
        x.dtype,
    )
    _, squares = along.moments(read)

    def element(index: Index) -> Expr:
        variance = divide(squares(index), freedom)
        return call("sqrt", variance) if root else variance

    return along.finish(result, element)


lowers("var.correction")(partial(_variance, False))
lowers("std.correction")(partial(_variance, True))


def _truth(
    combiner: CombinerName, g: Builder, result: Fake, x: Value, dim: Dims = None, keepdim: bool = False
) -> Value:
    require(dim is None or isinstance(dim, int) or dim, "it reduces no axis")
    along = Along(g, x.sizes, dim)
    found = along.reduce(combiner, lambda index: cast(converted(g.exact(x, index), BOOL), INT32))
    return along.finish(result, found)


lowers("any")(partial(_truth, "max"))
lowers("all")(partial(_truth, "min"))


def _comparable(g: Builder, x: Value, index: Index) -> Expr:
    element = g.exact(x, index)
    return cast(element, INT32) if element.dtype.bits < 32 else element


def _extreme(
    combiner: CombinerName, field: int, g: Builder, result: Fake, x: Value, dim: Dims = None, keepdim: bool = False
) -> Value:
    along = Along(g, x.sizes, dim)
    found = along.reduce(combiner, partial(_comparable, g, x), field)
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


@lowers("cumsum.default")
def cumsum(g: Builder, result: Fake, x: Value, dim: int, dtype: Any = None) -> Value:
    terms = sum_terms(g, x, result)
    if not (x.sizes and x.elements):
        return g.map(x.sizes, result.dtype, terms)
    length = x.sizes[dim]
    if proves(length <= LONGEST_MASKED_SCAN) and proves(x.elements * length <= MOST_MASKED_TERMS):

        def so_far(index: Index, position: Index) -> Expr:
            term = terms(replaced(index, dim, position[0]))
            return select(position[0] <= index[dim], term, const(0, term.dtype))

        return g.map(x.sizes, result.dtype, partial(g.read, g.reduce("sum", x.sizes, (length,), so_far)))
    if _narrows(x, result):
        x = g.map(x.sizes, result.dtype, terms)
    order = sorted(range(len(x.sizes)), key=lambda axis: axis == dim % len(x.sizes))
    back = tuple(map(order.index, range(len(order))))
    [sums] = g.call(Cumsum(_accumulator(result).as_torch(), result.dtype, back), g.permute(x, order))
    return g.permute(sums, back)
