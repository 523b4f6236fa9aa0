"""Expressions of the tile IR as the functions that kernels take. They name no tensor, so layers share kernels."""

from collections import Counter
from dataclasses import dataclass
from functools import cache, lru_cache

import tilewright.language as T
from tilewright.ir.dtypes import INT32, DType
from tilewright.ir.expr import Buffer, Call, Expr, Extent, Load, Var, cast
from tilewright.ir.size import Size
from tilewright.ir.visit import rewriter, substitute
from tilewright.kernels.core.combiners import named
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

        values: dict[Expr, Expr] = {}
        for each in _worth_naming(self.body):
            values[each] = named([T.Value(rewriter(bind)(substitute(each, values)))])[0].expr
        return T.Value(rewriter(bind)(substitute(self.body, values)))


@lru_cache(maxsize=4096)
def _worth_naming(body: Expr) -> tuple[Expr, ...]:
    """The parts that take a square root and are used twice, innermost first. Under a select, as in a norm's clamp,
    NVRTC would compute them again for each use and each element."""
    uses, order = Counter[Expr](), dict[Expr, bool]()

    def has_root(expr: Expr) -> bool:
        if expr not in order:
            uses.update(expr.operands)
            inside = [has_root(each) for each in expr.operands]
            order[expr] = any(inside) or (isinstance(expr, Call) and expr.name == "sqrt")
        return order[expr]

    has_root(body)
    return tuple(x for x, found in order.items() if found and uses[x] > 1 and x.dtype.is_float and not x.buffers)


@dataclass(frozen=True)
class OfColumn:
    """A function of a column, which is the first counter."""

    expression: Expression

    @staticmethod
    def of(body: Expr) -> "OfColumn":
        return OfColumn(Expression(substitute(body, {x: given("counters", 0, x.dtype) for x in body.variables})))

    def __call__(self, column: T.Value | int) -> T.Value:
        return self.expression(Point((), (), (), [column]))
