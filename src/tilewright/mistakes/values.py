"""Abstract scalars, one for each iteration of a parallel loop, and the IR's operations on them.

A known value is its own `bits`, which for a float are those of a float64. Any other has a hash of how it was computed.
That of an integer respects `+`, `-` and `*`, so `block * 64 + (i + 1)` meets the `block * 64 + i` of the next `i`.
"""

import zlib
from collections.abc import Callable
from functools import cache, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.ir.dtypes import BOOL, FLOAT32, UINT64, DType, promote
from tilewright.ir.expr import COMPARISONS, PYTHON_OPERATORS, Operator, Var, const

Array: TypeAlias = Any  # A NumPy array or scalar. All those of one loop broadcast against each other.

# Symbolic integers with equal hashes are equal. Symbolic floats with different hashes are taken to differ.
OPAQUE, SYMBOLIC, KNOWN = np.int8(0), np.int8(1), np.int8(2)
# Whether a statement is reached, or a condition holds. `SURELY - x` negates, and the minimum is `and`.
NEVER, MAYBE, SURELY = np.int8(0), np.int8(1), np.int8(2)
DEFINED = np.int32(0)

_ODD = np.int64(0x2545F4914F6CDD1D)
_CANCELLED = 2**31  # A hash this small is what is left when its symbols have cancelled.
_ON_INTEGERS: dict[str, Callable[..., Array]] = {**PYTHON_OPERATORS, "min": np.minimum, "max": np.maximum}  # type: ignore[dict-item]


class Value(NamedTuple):
    """`poison` is nonzero if the value is surely undefined, and then names the read that it came from."""

    bits: Array
    level: Array
    poison: Array = DEFINED

    def map(self, change: Callable[[Array], Array]) -> "Value":
        return Value(*map(change, self))

    def is_exactly(self, bits: int) -> Array:
        return (self.level == KNOWN) & (self.bits == bits)

    @property
    def truth(self) -> Array:
        return np.where(self.level == KNOWN, (self.bits != 0) * SURELY, MAYBE)


def where(condition: Array, a: Value, b: Value) -> Value:
    if not np.ndim(condition):
        return a if condition else b
    return Value(*(np.where(condition, x, y) for x, y in zip(a, b, strict=True)))


@cache
def _salt(name: str) -> Array:
    return np.int64(zlib.crc32(name.encode()))


def hashed(name: str, *parts: Array) -> Array:
    state = _salt(name)
    for part in parts:
        state = (state ^ (state >> 29)) * _ODD + part
    state = (state ^ (state >> 32)) * _ODD
    return state ^ (state >> 29)


def _poison_of(*operands: Value) -> Array:
    return reduce(np.maximum, (each.poison for each in operands))


def _unless_absorbed(a: Value, b: Value) -> Array:
    """The poison of a product or a conjunction, whose other operand may be 0 if it is merely unknown."""
    may_absorb = ((a.level != KNOWN) & (a.poison == 0)) | ((b.level != KNOWN) & (b.poison == 0))
    return np.where(may_absorb, DEFINED, _poison_of(a, b))


def _level_of(*operands: Value) -> Array:
    return reduce(np.minimum, (each.level for each in operands))


def constant(number: float, dtype: DType) -> Value:
    exact = const(number, dtype).value
    return Value(np.float64(exact).view(np.int64) if dtype.is_float else np.uint64(exact % 2**64).view(np.int64), KNOWN)


def symbol(var: Var, number: int) -> Value:
    with np.errstate(over="ignore"):
        return Value(hashed("symbol", np.int64(number)), OPAQUE if var.dtype.is_float else SYMBOLIC)


UNKNOWN = Value(_ODD, OPAQUE)


def applied(name: str, dtype: DType, *operands: Value) -> Value:
    """The result of a function that is not evaluated."""
    level = np.minimum(_level_of(*operands), SYMBOLIC) if dtype.is_float else OPAQUE
    return Value(hashed(name, *(each.bits for each in operands)), level, _poison_of(*operands))


def _floats(value: Value) -> Array:
    return np.asarray(value.bits).view(np.float64)


def _wrapped(bits: Array, dtype: DType) -> Array:
    return np.asarray(bits).astype(str(dtype)).astype(np.int64)


def _where_known(is_known: Array, bits: Array, otherwise: Callable[[], Value]) -> Value:
    return Value(bits, KNOWN) if is_known.all() else where(is_known, Value(bits, KNOWN), otherwise())


def cast(value: Value, source: DType, to: DType) -> Value:
    is_known = value.level == KNOWN
    if source.is_float and to.is_float:
        if to.bits > source.bits and promote(source, to) == to:
            return value
        return where(value.is_exactly(0), value, applied(to, to, value))
    if source.is_float:
        is_known = is_known & (np.abs(_floats(value)) < 128) & (_floats(value) > -1)
        bits = _wrapped(_floats(value) if to == BOOL else np.trunc(_floats(value)), to)
    elif to.is_float:
        bits = np.asarray(value.bits).astype(np.float64).view(np.int64)
        is_exact = (value.bits >= 0) & (value.bits <= (2**24 if to.bits >= FLOAT32.bits else 8))
        level = np.where(is_known, np.where(is_exact, KNOWN, SYMBOLIC), OPAQUE)
        return Value(bits, level, value.poison)
    elif to.bits >= max(source.bits, 32):
        return value._replace(bits=np.where(is_known, _wrapped(value.bits, to), value.bits))
    else:
        bits = _wrapped(value.bits, to)
    return _where_known(is_known, bits, lambda: applied(to, to, value))


def _on_floats(op: Operator, dtype: DType, a: Value, b: Value) -> Value:
    """Only what is exact is evaluated, since the kernel may round or fuse the rest in its own way."""
    is_known = _level_of(a, b) == KNOWN
    if op in COMPARISONS:
        bits = PYTHON_OPERATORS[op](_floats(a), _floats(b)).astype(np.int64)
        return _where_known(is_known, bits, lambda: applied(op, BOOL, a, b))
    result = applied(op, dtype, a, b)
    if op in ("min", "max"):
        bits = (np.fmin if op == "min" else np.fmax)(_floats(a), _floats(b)).view(np.int64)
        result = _where_known(is_known, bits, lambda: where(a.bits == b.bits, result._replace(bits=a.bits), result))
    elif op in ("+", "-"):  # A store of `x - 0 * y` leaves `x` as it was, and so races with nothing.
        result = result._replace(bits=np.where(b.bits == 0, a.bits, result.bits))
    elif op == "*":
        result = result._replace(bits=np.where((a.bits == 0) | (b.bits == 0), 0, result.bits))
    return result


def _on_integers(op: Operator, dtype: DType, a: Value, b: Value) -> Value:
    level = _level_of(a, b)
    is_known = level == KNOWN
    if op in ("+", "-", "*"):
        bits = _ON_INTEGERS[op](a.bits, b.bits)
        is_known = is_known | ((level == SYMBOLIC) & (np.abs(bits) < _CANCELLED))
        poison = _poison_of(a, b)
        if op == "*":
            is_known, poison = is_known | a.is_exactly(0) | b.is_exactly(0), _unless_absorbed(a, b)
        return _where_known(is_known, _wrapped(bits, dtype), lambda: Value(bits, level, poison))
    left, right = a.bits, b.bits
    if op in COMPARISONS and dtype.kind == "int":
        is_near = (level == SYMBOLIC) & (np.abs(left - right) < _CANCELLED)
        is_known = is_known | is_near
    if dtype == UINT64:
        is_known = is_known & (left >= 0) & (right >= 0)
    if op in ("//", "%"):
        is_known = is_known & (right != 0)
    if op in ("<<", ">>"):
        is_known = is_known & (right >= 0) & (right < dtype.bits)
    to = BOOL if op in COMPARISONS else dtype
    result = _where_known(is_known, _wrapped(_ON_INTEGERS[op](left, right), to), lambda: applied(op, to, a, b))
    if op in ("&", "|"):  # These may be replacing one field of an unwritten word, unless they only take its low bits.
        is_remainder = (op == "&") & (b.level == KNOWN) & (right > 0) & (right & right + 1 == 0)
        return result._replace(poison=np.where(is_remainder, a.poison, np.minimum(a.poison, b.poison)))
    return result


def binary(op: Operator, dtype: DType, a: Value, b: Value) -> Value:
    """`dtype` is the operands'."""
    if op in ("and", "or"):
        deciding = int(op == "or")
        is_decided = a.is_exactly(deciding) | b.is_exactly(deciding)
        open_ = Value(hashed(op, a.bits, b.bits), OPAQUE, _unless_absorbed(a, b))
        bits = np.where(is_decided, deciding, 1 - deciding)
        return where(is_decided | (_level_of(a, b) == KNOWN), Value(bits, KNOWN), open_)
    return (_on_floats if dtype.is_float else _on_integers)(op, dtype, a, b)


def call(name: str, dtype: DType, *operands: Value) -> Value:
    """`dtype` is the result's."""
    first = operands[0]
    if name == "not":
        return first._replace(bits=first.bits ^ 1)
    if name == "neg" and dtype.is_integer:
        return binary("-", dtype, constant(0, dtype), first)
    if name == "abs" and dtype.kind == "int":
        return binary("max", dtype, first, call("neg", dtype, first))
    return applied(name, dtype, *operands)


def select(dtype: DType, condition: Value, a: Value, b: Value) -> Value:
    chosen, is_known = where(condition.bits != 0, a, b), condition.level == KNOWN
    if is_known.all():
        return chosen
    either = applied("select", dtype, a, b)
    poison = np.maximum(condition.poison, np.minimum(a.poison, b.poison))
    return where(is_known, chosen, Value(np.where(a.bits == b.bits, a.bits, either.bits), either.level, poison))


def folded(value: Value, axis: int, dtype: DType, needs_all: bool = True) -> Value:
    """Something computed from all the elements along an axis, which stays with an extent of 1."""
    bits = hashed("term", value.bits).sum(axis, keepdims=True)
    level = np.minimum(value.level.min(axis, keepdims=True), SYMBOLIC if dtype.is_float else OPAQUE)
    return Value(bits, level, (np.max if needs_all else np.min)(value.poison, axis, keepdims=True))
