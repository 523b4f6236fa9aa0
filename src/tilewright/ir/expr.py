"""Scalar expressions and the buffers that they read.

Expressions are immutable and interned, so two are equal only if they are the same object.
The helpers at the end of this file promote types and fold constants; prefer them to the bare constructors.
"""

from __future__ import annotations

import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, ClassVar, Literal, TypeAlias

from tilewright.errors import Span
from tilewright.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT8_E5M2,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT64,
    DType,
    promote,
)
from tilewright.ir.functions import function
from tilewright.ir.locks import fork_safe
from tilewright.ir.memo import memoised

Scope = Literal["global", "shared", "fragment", "local"]
Operator = Literal[
    "+", "-", "*", "/", "//", "%", "min", "max", "&", "|", "^", "<<", ">>", "<", "<=", "==", "!=", "and", "or"
]
COMPARISONS = ("<", "<=", "==", "!=")
ExprLike: TypeAlias = "Expr | int | float | Symbolic"


class Symbolic:
    """A size that is known only at launch. See `size.py`."""

    def as_expr(self, dtype: DType | None = None) -> Expr:
        """In `dtype`, if that is int32 or int64, and otherwise in the narrower of those that holds it."""
        raise NotImplementedError


class _Interned(type):
    """Makes a constructor return the existing node with the same fields, if there is one."""

    _nodes: ClassVar[weakref.WeakValueDictionary[tuple[Any, ...], Any]] = weakref.WeakValueDictionary()
    _lock = fork_safe(threading.Lock())

    def __call__(cls, *fields: Any) -> Any:
        fields = fields[:-1] if fields[-1] is None else fields  # An optional last field may be given or left out.
        # 0.0 equals -0.0 and NaN equals nothing, so a float is keyed by its text.
        key = (cls, repr(fields[0]), *fields[1:]) if type(fields[0]) is float else (cls, *fields)
        node = _Interned._nodes.get(key)
        if node is None:
            with _Interned._lock:
                node = _Interned._nodes.setdefault(key, super().__call__(*fields))
        return node


_NOTHING: frozenset[Any] = frozenset()


def _union(parts: Iterable[frozenset[Any]]) -> frozenset[Any]:
    """One of the parts itself, if it holds the others. A set is larger than the node that remembers it."""
    found = _NOTHING
    for part in parts:
        if not part <= found:
            found = part if found <= part else found | part
    return found


class Expr:
    """A typed scalar. Its operators build expressions, apart from `==`, which compares nodes: see `equal`."""

    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return self

    @memoised
    def variables(self) -> frozenset[Var]:
        return _union(operand.variables for operand in self.operands)

    @memoised
    def buffers(self) -> frozenset[Buffer]:
        """The buffers that this expression reads."""
        return _union(operand.buffers for operand in self.operands)

    @memoised
    def dimensions(self) -> tuple[int, int]:
        """How deep the expression is, and how many nodes it has when it is written out."""
        parts = [operand.dimensions for operand in self.operands]
        return 1 + max((depth for depth, _ in parts), default=0), 1 + sum(size for _, size in parts)

    def __bool__(self) -> bool:
        raise TypeError("an IR expression has no truth value at compile time")

    def __add__(self, other: ExprLike) -> Expr:
        return binary("+", self, other)

    def __radd__(self, other: ExprLike) -> Expr:
        return binary("+", other, self)

    def __sub__(self, other: ExprLike) -> Expr:
        return binary("-", self, other)

    def __rsub__(self, other: ExprLike) -> Expr:
        return binary("-", other, self)

    def __mul__(self, other: ExprLike) -> Expr:
        return binary("*", self, other)

    def __rmul__(self, other: ExprLike) -> Expr:
        return binary("*", other, self)

    def __floordiv__(self, other: ExprLike) -> Expr:
        return binary("//", self, other)

    def __mod__(self, other: ExprLike) -> Expr:
        return binary("%", self, other)

    def __lt__(self, other: ExprLike) -> Expr:
        return binary("<", self, other)

    def __le__(self, other: ExprLike) -> Expr:
        return binary("<=", self, other)

    def __gt__(self, other: ExprLike) -> Expr:
        return binary("<", other, self)

    def __ge__(self, other: ExprLike) -> Expr:
        return binary("<=", other, self)


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """An immutable name. An integer one lies in `[low, high]` and is a multiple of `divisor`."""

    name: str
    dtype: DType = INT32
    low: float = -math.inf
    high: float = math.inf
    divisor: int = 1

    @memoised
    def variables(self) -> frozenset[Var]:
        return frozenset((self,))


class AddressParameter(Var):
    """An int64 parameter for which a caller may pass a tensor, and then it is that tensor's address."""


@dataclass(frozen=True, eq=False)
class Invariant(Expr, metaclass=_Interned):
    """A value that is the same throughout a launch, and that index algebra can take for a coefficient."""

    value: Any
    dtype: DType


@dataclass(frozen=True, eq=False)
class Const(Invariant):
    """A value that `dtype` holds exactly."""

    value: int | float


class Extent(Invariant):
    """A symbolic size, wrapped to `dtype`. Only the graph IR has these, and a kernel gets each as a parameter."""


@dataclass(frozen=True, eq=False)
class Binary(Expr, metaclass=_Interned):
    """An operation on two values of one type.

    `//` and `%` round toward minus infinity. A NaN loses in `min` and `max`. `and` and `or` are lazy.
    Integers wrap. A shift by a negative count, or by the type's width or more, shifts every bit out.
    """

    op: Operator
    a: Expr
    b: Expr

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", BOOL if self.op in COMPARISONS else self.a.dtype)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.a, self.b

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return binary(self.op, *operands)


@dataclass(frozen=True, eq=False)
class Cast(Expr, metaclass=_Interned):
    """Floats truncate to integers, narrow to the nearest even, and, if finite, saturate into 8 bits."""

    value: Expr
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return cast(operands[0], self.dtype)


@dataclass(frozen=True, eq=False)
class Bitcast(Expr, metaclass=_Interned):
    """The bits of `value`, as another type of the same width."""

    value: Expr
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Bitcast(operands[0], self.dtype)


@dataclass(frozen=True, eq=False)
class Select(Expr, metaclass=_Interned):
    """`then if condition else otherwise`. Only the chosen arm is evaluated."""

    condition: Expr
    then: Expr
    otherwise: Expr

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", self.then.dtype)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.condition, self.then, self.otherwise

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return select(*operands)


@dataclass(frozen=True, eq=False)
class Call(Expr, metaclass=_Interned):
    """A function of the table in `functions.py`."""

    name: str
    args: tuple[Expr, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", BOOL if function(self.name).gives_bool else self.args[0].dtype)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return call(self.name, *operands)


@dataclass(frozen=True, eq=False)
class Extern(Expr, metaclass=_Interned):
    """A call of a C++ function by name. The CUDA back end reaches the hardware through these.

    `limits` are the least and the greatest result, where those are known.
    """

    name: str
    args: tuple[Expr, ...]
    dtype: DType
    limits: tuple[int, int] | None = None

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Extern(self.name, tuple(operands), self.dtype, self.limits)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A named array.

    A `global` one is a tensor, with `strides` in elements. A `shared` one or a `fragment` exists once per block,
    and a `local` one once per thread. A mutable variable is a local buffer of shape `()`.
    A `row_major` shared buffer is addressed by external code, so the compiler may not choose its layout.
    An `authored` one was allocated by the program itself, and not by the compiler or for an operation of the language.
    An `absolute` global buffer is no argument but all of memory: its one index is an address in bytes, and unchecked.
    Whatever writes a `tf32` buffer rounds to TF32, since only GEMMs read it.
    A counter that the compiler keeps in a buffer lies in `range(period)`.
    A tensor that has two elements in each byte is the storage of its `unpacked` declaration.
    """

    name: str
    shape: tuple[Expr, ...]
    dtype: DType
    scope: Scope
    strides: tuple[Expr, ...] = ()
    span: Span | None = None
    row_major: bool = False
    absolute: bool = False
    authored: bool = False
    tf32: bool = False
    period: int | None = None
    unpacked: Buffer | None = None

    @memoised
    def sizes(self) -> tuple[int, ...]:
        """The shape of an on-chip buffer, which is static."""
        return tuple(static(extent) for extent in self.shape)

    @property
    def is_variable(self) -> bool:
        """Whether it is one scalar of each thread, as a local array of one element also is."""
        return self.scope == "local" and math.prod(self.sizes) == 1

    def __getitem__(self, indices: ExprLike | Sequence[ExprLike]) -> Load:
        return Load(self, exprs(indices if isinstance(indices, Sequence) else (indices,)))


@dataclass(frozen=True, eq=False)
class Access(Expr, metaclass=_Interned):
    """One element of a buffer."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", self.buffer.dtype)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.indices

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return type(self)(self.buffer, tuple(operands))

    @memoised
    def buffers(self) -> frozenset[Buffer]:
        return frozenset((self.buffer,)).union(*(index.buffers for index in self.indices))


class Load(Access):
    """The element's value. Outside a global buffer that is 0; on-chip buffers are unchecked."""


class Address(Access):
    """A pointer to the element, as an argument of an `Extern`."""


def const(value: int | float, dtype: DType | None = None) -> Const:
    """`value` converted to `dtype`, or to the type of a Python literal."""
    if dtype is None:
        if isinstance(value, bool | float):
            dtype = BOOL if isinstance(value, bool) else FLOAT32
        else:
            dtype = INT32 if -(2**31) <= value < 2**31 else INT64 if value < 2**63 else UINT64
    if dtype == BOOL:
        return Const(bool(value), dtype)
    if dtype.is_integer:
        return Const(dtype.wrap(int(value)), dtype)
    if dtype == FLOAT64 or value == 0:
        return Const(float(value), dtype)
    if dtype.bits == 8 and not math.isnan(value) and not (dtype == FLOAT8_E5M2 and math.isinf(value)):
        value = max(-dtype.largest, min(dtype.largest, value))
    return Const(dtype.round(float(value)), dtype)


_literal = lru_cache(maxsize=1 << 12)(const)
TRUE, FALSE, ZERO, ONE = const(True), const(False), const(0), const(1)


def as_expr(value: ExprLike) -> Expr:
    if type(value) is int:
        return _literal(value)
    return value if isinstance(value, Expr) else value.as_expr() if isinstance(value, Symbolic) else const(value)


def exprs(values: Iterable[ExprLike]) -> tuple[Expr, ...]:
    return tuple(map(as_expr, values))


def static(expr: Expr) -> int:
    """The value of an expression that is known to be an integer constant."""
    assert isinstance(expr, Const), f"{expr} is not a constant"
    return int(expr.value)


def is_const(expr: Expr, value: float) -> bool:
    return isinstance(expr, Const) and expr.value == value


def cast(value: ExprLike, dtype: DType) -> Expr:
    if not isinstance(value, Expr):
        return cast(value.as_expr(dtype), dtype) if isinstance(value, Symbolic) else const(value, dtype)
    if value.dtype == dtype:
        return value
    if isinstance(value, Const) and (math.isfinite(value.value) or not dtype.is_integer):
        return const(value.value, dtype)
    if (
        isinstance(value, Cast)
        and value.dtype == FLOAT32
        and value.value.dtype == dtype
        and dtype in (FLOAT16, BFLOAT16)
    ):
        return value.value
    return Cast(value, dtype)


PYTHON_OPERATORS: dict[Operator, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv,
    "%": operator.mod, "min": min, "max": max, "&": operator.and_, "|": operator.or_, "^": operator.xor,
    "<<": operator.lshift, ">>": operator.rshift, "<": operator.lt, "<=": operator.le, "==": operator.eq,
    "!=": operator.ne, "and": operator.and_, "or": operator.or_,
}  # fmt: skip


def _fold(op: Operator, a: Expr, b: Expr) -> Expr | None:
    """The result, if constant operands decide it."""
    if op in ("and", "or"):
        deciding = FALSE if op == "and" else TRUE
        if deciding in (a, b):
            return deciding
        return b if isinstance(a, Const) or a is b else a if isinstance(b, Const) else None
    if isinstance(a, Const) and isinstance(b, Const):
        undefined = (op in ("/", "//", "%") and b.value == 0) or (op in ("<<", ">>") and not 0 <= b.value < 64)
        if undefined or math.isnan(a.value) or math.isnan(b.value):
            return None
        result = PYTHON_OPERATORS[op](a.value, b.value)
        return const(result, BOOL if op in COMPARISONS else a.dtype)
    if a.dtype.is_integer:
        if (op in ("+", "-") and is_const(b, 0)) or (op in ("*", "//") and is_const(b, 1)):
            return a
        if (op == "+" and is_const(a, 0)) or (op == "*" and is_const(a, 1)):
            return b
        if (op == "*" and (is_const(a, 0) or is_const(b, 0))) or (op == "%" and is_const(b, 1)):
            return const(0, a.dtype)
    return None


def binary(op: Operator, a: ExprLike, b: ExprLike) -> Expr:
    return _binary(op, as_expr(a), as_expr(b))


@lru_cache(maxsize=1 << 13)  # Index arithmetic repeats itself, and this is most of the time that tracing takes.
def _binary(op: Operator, a: Expr, b: Expr) -> Expr:
    dtype = promote(a.dtype, b.dtype)
    a, b = cast(a, dtype), cast(b, dtype)
    folded = _fold(op, a, b)
    return Binary(op, a, b) if folded is None else folded


def select(condition: Expr, then: ExprLike, otherwise: ExprLike) -> Expr:
    then, otherwise = as_expr(then), as_expr(otherwise)
    dtype = promote(then.dtype, otherwise.dtype)
    then, otherwise = cast(then, dtype), cast(otherwise, dtype)
    if isinstance(condition, Const) or then is otherwise:
        return otherwise if condition is FALSE else then
    return Select(condition, then, otherwise)


def call(name: str, *args: ExprLike) -> Expr:
    operands = exprs(args)
    dtype = reduce(promote, (operand.dtype for operand in operands))
    match name, operands[0]:
        case "not", Const(value):
            return const(not value)
        case "neg", Const(value):
            return const(-value, dtype)
        case "not", Call("not", (inner,)):
            return inner
    return Call(name, tuple(cast(operand, dtype) for operand in operands))


def equal(a: ExprLike, b: ExprLike) -> Expr:
    return binary("==", a, b)


def minimum(a: ExprLike, b: ExprLike) -> Expr:
    return binary("min", a, b)


def maximum(a: ExprLike, b: ExprLike) -> Expr:
    return binary("max", a, b)


def ceildiv(a: ExprLike, b: ExprLike) -> Expr:
    return (as_expr(a) + (as_expr(b) - 1)) // b


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(lambda a, b: binary("and", a, b), conditions, as_expr(True))


def parts_of(condition: Expr, op: Operator) -> list[Expr]:
    """The operands of a chain of `and`, or of `or`."""
    if isinstance(condition, Binary) and condition.op == op:
        return parts_of(condition.a, op) + parts_of(condition.b, op)
    return [condition]


def total(terms: Iterable[ExprLike]) -> Expr:
    return reduce(operator.add, terms, as_expr(0))


def product(factors: Iterable[ExprLike]) -> Expr:
    """Of sizes. Constants do not wrap here: their product is an int64 if it must be."""

    def times(a: Expr, b: Expr) -> Expr:
        is_large = isinstance(a, Const) and isinstance(b, Const) and abs(a.value * b.value) >= 2**31
        return (cast(a, INT64) if is_large else a) * b

    return reduce(times, exprs(factors), as_expr(1))


def dense_strides(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    """Row-major strides. A product of run-time extents is an int64."""
    strides: list[Expr] = [ONE]
    for extent in reversed(shape[1:]):
        stays_small = strides[0] is ONE or (isinstance(extent, Const) and isinstance(strides[0], Const))
        strides.insert(0, product([strides[0], extent if stays_small else cast(extent, INT64)]))
    return tuple(strides[: len(shape)])


def on_chip(name: str, sizes: Iterable[int], dtype: DType, scope: Scope, span: Span | None = None) -> Buffer:
    return Buffer(name, exprs(sizes), dtype, scope, span=span)
