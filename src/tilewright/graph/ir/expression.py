"""Expressions of the tile IR as the functions that kernels take. They name no tensor, so layers share kernels."""

from dataclasses import dataclass
from functools import cache

import tilewright.language as T
from tilewright.ir.dtypes import INT32, DType
from tilewright.ir.expr import Buffer, Expr, Extent, Load, Var, cast
from tilewright.ir.size import Size
from tilewright.ir.visit import rewriter
from tilewright.kernels.core.epilogue import Point
from tilewright.language.types.values import operand


@dataclass(frozen=True, eq=False)
class Given(Var):
    """Stands for `getattr(point, name)[number]`."""

    number: int = 0

    def __reduce__(self) -> tuple[object, ...]:
        return given, (self.name, self.number, self.dtype)


@dataclass(frozen=True, eq=False)
class Table(Buffer):
    number: int = 0

    def __reduce__(self) -> tuple[object, ...]:
        return given_table, (self.number, self.dtype, *[len(self.shape)] * bool(self.shape))


@cache
def given(field: str, number: int, dtype: DType) -> Given:
    return Given(field, dtype, number=number)


@cache
def given_table(number: int, dtype: DType, rank: int = 0) -> Table:
    return Table("table", tuple(Var("extent", INT32) for _ in range(rank)), dtype, "global", number=number)


def given_size(extent: Extent, numbers: dict[Size, int]) -> Given:
    """`numbers` collects the sizes that the point must have."""
    return given("sizes", numbers.setdefault(extent.value, len(numbers)), extent.dtype)


@dataclass(frozen=True)
class Expression:
    """A function of a point. Expressions are interned, so two of these are equal if they compute the same."""

    body: Expr

    def __call__(self, point: Point) -> T.Value:
        def bind(expr: Expr) -> Expr:
            if isinstance(expr, Given):
                return cast(operand(getattr(point, expr.name)[expr.number]), expr.dtype)
            if isinstance(expr, Load) and isinstance(expr.buffer, Table):
                element: T.Value = point.tables[expr.buffer.number][tuple(map(T.Value, expr.indices)) or 0]
                return element.expr
            return expr

        return T.Value(rewriter(bind)(self.body))
