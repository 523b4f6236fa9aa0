"""Sizes as kernels see them: an integer, or an expression of the tile IR that is known only at launch.

A symbolic size has no `__index__`, so specialising on one by accident raises. Host code in the library may:

- do arithmetic on sizes, and pass one to its kernel with `Signature.size`;
- compare them, for legality: the answer must hold for every value, and an open question raises;
- read `hint(size)` in a heuristic, where any answer gives a correct kernel;
- ask for `constant(size)`, where the kernel is built for one value, such as a head's width.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

from tilewright.errors import InternalError
from tilewright.ir.expr import Const, Expr
from tilewright.ir.simplify import bounds, simplify


@dataclass(frozen=True)
class SymbolicSize:
    """`hint` is its value in the traced call. Two sizes are `==` only if they are the same expression."""

    expr: Expr
    hint: int

    def __add__(self, other: Size) -> Size:
        return _combined(operator.add, self, other)

    def __radd__(self, other: int) -> Size:
        return _combined(operator.add, other, self)

    def __sub__(self, other: Size) -> Size:
        return _combined(operator.sub, self, other)

    def __rsub__(self, other: int) -> Size:
        return _combined(operator.sub, other, self)

    def __mul__(self, other: Size) -> Size:
        return _combined(operator.mul, self, other)

    def __rmul__(self, other: int) -> Size:
        return _combined(operator.mul, other, self)

    def __floordiv__(self, other: Size) -> Size:
        return _combined(operator.floordiv, self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return _combined(operator.floordiv, other, self)

    def __mod__(self, other: Size) -> Size:
        return _combined(operator.mod, self, other)

    def __lt__(self, other: Size) -> bool:
        return _is_negative(self - other)

    def __le__(self, other: Size) -> bool:
        return _is_negative(self - other - 1)

    def __gt__(self, other: Size) -> bool:
        return not self <= other

    def __ge__(self, other: Size) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self > 0


Size: TypeAlias = int | SymbolicSize


def hint(size: Size) -> int:
    """A typical value, for heuristics. Legality never reads it."""
    return size.hint if isinstance(size, SymbolicSize) else size


def upper_bound(size: Size) -> int:
    return int(bounds(size.expr)[1]) if isinstance(size, SymbolicSize) else size


def constant(size: Size) -> int:
    """The value of a size that a kernel is specialised on."""
    if isinstance(size, SymbolicSize):
        raise InternalError("a kernel needs a constant where it was given a symbolic size; this is a bug in Tilewright")
    return size


def product(sizes: Iterable[Size]) -> Size:
    one: Size = 1
    return reduce(operator.mul, sizes, one)


def _combined(function: Callable[[Any, Any], Any], a: Size, b: Size) -> Size:
    expr = simplify(function(*(each.expr if isinstance(each, SymbolicSize) else each for each in (a, b))))
    return int(expr.value) if isinstance(expr, Const) else SymbolicSize(expr, function(hint(a), hint(b)))


def _is_negative(size: Size) -> bool:
    low, high = bounds(size.expr) if isinstance(size, SymbolicSize) else (size, size)
    if low < 0 <= high:
        raise InternalError("a comparison of symbolic sizes depends on their values; this is a bug in Tilewright")
    return high < 0
