"""Run-time scalars as the user sees them, and the typing rules of their operators."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch

from tilewright.ir import expr as ir
from tilewright.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType, Kind, promote
from tilewright.ir.expr import Const, Expr, Operator, Var
from tilewright.ir.functions import function as function_named
from tilewright.ir.printer import text
from tilewright.ir.simplify import is_index, simplify
from tilewright.language.core.formats import Format, format_of
from tilewright.language.core.let_binding import compact, preserved
from tilewright.language.core.trace import ACTIVE, Unroll, error, tick
from tilewright.language.types.dtypes import element_type

_BITWISE = ("&", "|", "^", "<<", ">>")
_ON_BOOLS: dict[Operator, Operator] = {"&": "and", "|": "or", "^": "!=", "min": "and", "max": "or"}


class dtype(DType):
    """An element type, from any of its spellings. It equals its name, and calling it casts."""

    name: str  # As a plain string, which is all that Dynamo can put in a graph.

    def __new__(cls, spelling: object) -> dtype:
        format = format_of(spelling)
        self = super().__new__(cls, format.name if format else element_type(spelling))
        self.name = str(self)
        return self

    @property
    def kind(self) -> Kind:
        return element_type(self).kind

    @property
    def bits(self) -> int:
        return (format_of(self) or element_type(self)).bits

    def as_torch(self) -> torch.dtype:
        format = format_of(self)
        return (format.storage if format else element_type(self)).as_torch()

    def __call__(self, value: object) -> Value:
        if format := format_of(self):
            return Value(format.rounded(ir.as_expr(operand(value))), format)
        return Value(ir.cast(operand(value), element_type(self)))


def _operator(op: Operator, *, swapped: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        return binary(op, other, self) if swapped else binary(op, self, other)

    return method


class Value:
    """A scalar that is known only when the kernel runs. Its operators build expressions.

    One of a packed type has its `format`, and an expression of the wider type that holds it.
    """

    __slots__ = ("_expr", "_loaded", "format")
    __array_ufunc__ = None  # Makes a NumPy scalar on the left defer to our operators.

    def __init__(self, expr: Expr, format: Format | None = None) -> None:
        self.format = format
        trace = ACTIVE.get() if expr.buffers else None
        self._expr, self._loaded = expr, None if trace is None else (trace.frames[-1], tick())

    @property
    def expr(self) -> Expr:
        """An expression for the value, which no store since the value was made has changed."""
        if self._loaded is not None and self._expr.buffers:
            self._expr = preserved(self._expr, *self._loaded)
        return self._expr

    @property
    def dtype(self) -> dtype:
        return dtype(self.format.name if self.format else self._expr.dtype)

    @property
    def name(self) -> str:
        """That of a `T.Var`."""
        if not isinstance(self._expr, Var):
            raise AttributeError(f"the expression `{self}` has no name")
        return self._expr.name

    def astype(self, to: object) -> Value:
        return dtype(to)(self)

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", swapped=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", swapped=True)
    __and__, __rand__ = _operator("&"), _operator("&", swapped=True)
    __or__, __ror__ = _operator("|"), _operator("|", swapped=True)
    __xor__, __rxor__ = _operator("^"), _operator("^", swapped=True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", swapped=True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", swapped=True)
    __lt__, __gt__ = _operator("<"), _operator("<", swapped=True)
    __le__, __ge__ = _operator("<="), _operator("<=", swapped=True)

    def __eq__(self, other: object) -> Any:
        return binary("==", self, other) if is_scalar(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return binary("!=", self, other) if is_scalar(other) else NotImplemented

    def __hash__(self) -> int:
        return id(self) if self._loaded else hash(self._expr)

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __pow__(self, exponent: Any) -> Value:
        return power(self, exponent)

    def __rpow__(self, base: Any) -> Value:
        return power(base, self)

    def __pos__(self) -> Value:
        return Value(self.expr)

    def __neg__(self) -> Value:
        return call("neg", self)

    def __abs__(self) -> Value:
        return call("abs", self)

    def __invert__(self) -> Value:
        return call("not" if self.expr.dtype == BOOL else "invert", self)

    def _now(self, use: str, help: str) -> int | float:
        """The value, for Python code that needs it while tracing."""
        expr = simplify(self.expr)
        if isinstance(expr, Const):
            return expr.value
        trace = ACTIVE.get()
        if trace is not None and not expr.buffers and expr.variables and expr.variables <= trace.unrollable.keys():
            raise Unroll(trace.unrollable[var] for var in expr.variables)
        raise error(f"`{self}` is known only at run time, so Python cannot use it as {use}", help=help)

    def __bool__(self) -> bool:
        help = "outside @T.prim_func and @T.macro, write T.if_then_else, T.min, T.max, `&` and `|`"
        return bool(self._now("a condition", help))

    def __index__(self) -> int:
        if self.expr.dtype.is_float:
            raise error(f"an integer is needed here, but `{self}` is {self.dtype}")
        return int(self)

    def __int__(self) -> int:
        return int(self._now("an integer", "keep run-time data in a buffer; T.cast(x, T.int32) converts a value"))

    def __float__(self) -> float:
        return float(self._now("a number", "use T's math functions, such as T.sqrt; T.cast converts a value"))

    def __repr__(self) -> str:
        return text(self._expr)


class Unfrozen(Value):
    """A value whose loads are made where it is used, not where it was built."""

    __slots__ = ()

    @property
    def expr(self) -> Expr:
        return self._expr


def is_scalar(value: object) -> bool:
    return isinstance(value, Value | numbers.Real | np.bool_)


def operand(value: object) -> Expr | int | float:
    """The expression of a run-time scalar, or a Python number, whose type is still open."""
    if isinstance(value, Value):
        return value.expr
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**64:
            raise error(f"{value} does not fit 64 bits")
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise error(f"a scalar is needed here, not {value!r}")


def _largest(narrow: DType) -> float:
    return torch.finfo(narrow.as_torch()).max


def promoted(*values: object) -> list[Expr]:
    """The values in their common type. A literal is rounded once, so it loses nothing beside a float64."""
    operands = [operand(value) for value in values]
    common = reduce(promote, (FLOAT32 if type(each) is float else ir.as_expr(each).dtype for each in operands))
    if common.is_narrow_float and any(type(each) is int and abs(each) > _largest(common) for each in operands):
        common = FLOAT32  # `half / 70000` must not divide by infinity.
    return [ir.cast(each, common) for each in operands]


def common_format(a: object, b: object) -> Format | None:
    """That of a choice between two values, if both are of one packed type."""
    return a.format if isinstance(a, Value) and isinstance(b, Value) and a.format is b.format else None


def converted(value: object, to: DType) -> Expr:
    """`value` as it is stored into a buffer of type `to`."""
    number = operand(value)
    if isinstance(number, float) and to.is_integer and not math.isfinite(number):
        raise error(f"{to} cannot hold {number}", help="use T.min_value(dtype) or T.max_value(dtype)")
    return ir.cast(simplify(compact(ir.cast(number, to))), to)


def integer(value: object, what: str) -> Expr:
    """An index or a size, as int32 or int64."""
    expr = ir.as_expr(operand(value)) if is_scalar(value) else None
    if expr is None or expr.dtype.is_float:
        raise error(f"{what} must be an integer, not {value!r}" + ("" if expr is None else f" ({expr.dtype})"))
    return expr if is_index(expr.dtype) else ir.cast(expr, INT32 if expr.dtype.bits < 32 else INT64)


def static_int(value: object, what: str) -> int:
    expr = simplify(integer(value, what))
    if not isinstance(expr, Const):
        raise error(f"{what} must be known at compile time, but `{value}` is a run-time value")
    return int(expr.value)


def condition(value: object) -> Expr:
    """Whether `value` is non-zero."""
    expr = ir.as_expr(operand(value))
    return simplify(expr if expr.dtype == BOOL else ir.binary("!=", expr, ir.const(0, expr.dtype)))


def shown(expr: Expr) -> Any:
    """A size as the user gets it: a Python int if it is static."""
    return expr.value if isinstance(expr, Const) else Value(expr)


def _bit_operand(value: object, other: object) -> object:
    """In a bit operation, an integer literal takes the other operand's type if that has room for it."""
    if type(value) is int and isinstance(other, Value) and other.expr.dtype.is_integer:
        bits = other.expr.dtype.bits
        if -(1 << bits - 1) <= value < 1 << bits:
            return dtype(other.expr.dtype)(value)
    return value


def binary(op: Operator, left: object, right: object) -> Value:
    if op in _BITWISE:
        left, right = _bit_operand(left, right), _bit_operand(right, left)
    a, b = promoted(left, right)
    if a.dtype.is_float and op in (*_BITWISE, "//", "%"):
        help = "use T.reinterpret to get at the bits" if op in _BITWISE else "use T.floor(a / b) or T.fmod(a, b)"
        raise error(f"`{op}` needs integers, not {a.dtype}", help=help)
    if op == "/" and not a.dtype.is_float:
        raise error("`/` needs a float operand, but both are integers", help="use `//`, or cast one side to a float")
    if op in ("//", "%") and ir.is_const(b, 0):
        raise error("integer division by zero")
    if a.dtype == BOOL and op in _ON_BOOLS:
        op = _ON_BOOLS[op]
    elif a.dtype == BOOL and op not in ir.COMPARISONS:
        a = ir.cast(a, INT32)
    return Value(ir.binary(op, a, b))


def call(name: str, *args: object) -> Value:
    """A function of the IR's table. One that is defined on floats takes an integer as a float32."""
    function = function_named(name)
    if len(args) != function.arity:
        raise error(f"T.{name} takes {function.arity} argument{'s' * (function.arity > 1)}, not {len(args)}")
    operands = promoted(*args)
    given = operands[0].dtype
    if function.takes == "integer" and not given.is_integer:
        raise error(f"`{name}` needs an integer, not {given}")
    if function.takes == "float" and not given.is_float:
        if name in ("floor", "ceil", "trunc", "nearbyint", "round"):
            return Value(operands[0])
        operands = [ir.cast(each, FLOAT32) for each in operands]
    if function.takes == "number" and given == BOOL:
        operands = [ir.cast(operands[0], INT32)]
    return Value(ir.call(name, *operands))


def power(base: object, exponent: object) -> Value:
    a, b = promoted(base, exponent)
    count = operand(exponent)
    if type(count) is int and 0 <= count <= (2 if a.dtype.is_float else 64):
        return Value(reduce(lambda x, y: x * y, [a] * count) if count else ir.const(1, a.dtype))
    if a.dtype.is_float:
        if a.dtype.is_narrow_float:  # An integer exponent may not fit the narrow type.
            return call("pow", dtype(FLOAT32)(base), dtype(FLOAT32)(exponent)).astype(a.dtype)
        return call("pow", Value(a), Value(b))
    if ir.is_const(a, 2):
        return Value(ir.binary("<<", ir.const(1, a.dtype), b))
    return call("ipow", Value(a), Value(b))
