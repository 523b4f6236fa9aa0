"""Integer algebra: ranges, divisibility, and a simplifier that uses both.

An int32 or int64 expression is brought to a linear form, a constant plus multiples of atoms. Integers wrap, so that
form equals the expression only modulo 2^32 or 2^64, which is enough to add and multiply. To divide, compare or widen
takes the `exact` form, which looks into a sum only where its range proves that it does not wrap.

In the graph IR, coefficients, divisors and the ends of ranges may be symbolic sizes, so `(i * n + j) // n` is `i`
if `j` is less than `n`. No rule guards on a size, except that an index has room in its type.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

from tilewright.ir.dtypes import BOOL, INT32, INT64, DType
from tilewright.ir.expr import (
    FALSE,
    PYTHON_OPERATORS,
    TRUE,
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    ExprLike,
    Extern,
    Invariant,
    Load,
    Select,
    Var,
    as_expr,
    binary,
    call,
    cast,
    const,
    select,
)
from tilewright.ir.size import content, divides, gcd, hint, holds, is_narrow, is_symbolic, maximum, minimum, split
from tilewright.ir.visit import rewriter

Number: TypeAlias = Any  # An int, or in the graph IR any size. Comparing two then need not give a bool.
Bounds = tuple[Number, Number]
_memoised = lru_cache(maxsize=1 << 13)  # Enough for a kernel. More would only keep the IR of earlier ones alive.


def is_index(dtype: DType) -> bool:
    return dtype in (INT32, INT64)


def _is_below(a: Number, b: Number) -> bool:
    """Whether that is sure."""
    return (a < b) is True


def _lies_under(ends: Bounds, unit: Number) -> bool:
    return _is_below(-1, ends[0]) and _is_below(ends[1], unit)


def _is_power_of_two(number: Number) -> bool:
    return not is_symbolic(number) and not number & (number - 1)


def _split(number: Number, by: Number) -> tuple[Number, Number]:
    """As `divmod`, but a symbolic rest may exceed `by`."""
    whole, rest = split(number, by)
    return (whole - 1, rest + by) if _is_below(rest, 0) and is_symbolic(by) else (whole, rest)


@dataclass(frozen=True)
class Linear:
    """`constant + sum(atom * coefficient)`."""

    terms: Mapping[Expr, Number]
    constant: Number = 0

    def __add__(self, other: Linear) -> Linear:
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient
        return Linear({atom: c for atom, c in terms.items() if c != 0}, self.constant + other.constant)

    def __mul__(self, factor: Number) -> Linear:
        return Linear({atom: c * factor for atom, c in self.terms.items() if factor != 0}, self.constant * factor)

    def __sub__(self, other: Linear) -> Linear:
        return self + other * -1

    def divide(self, divisor: Number) -> tuple[Linear, Linear]:
        """`(whole, rest)` with `self == whole * divisor + rest`, where `whole` takes the terms that divide."""
        whole = {atom: parts[0] for atom, c in self.terms.items() if (parts := split(c, divisor))[1] == 0}
        rest = {atom: c for atom, c in self.terms.items() if atom not in whole}
        carry, left = _split(self.constant, divisor)
        return Linear(whole, carry), Linear(rest, left)

    def partition(self, variables: Iterable[Var]) -> tuple[Linear, Linear]:
        """The terms that depend on any of `variables`, and the others with the constant."""
        wanted = frozenset(variables)
        inside = Linear({atom: c for atom, c in self.terms.items() if atom.variables & wanted})
        return inside, self - inside

    @property
    def bounds(self) -> Bounds:
        low = high = self.constant
        for atom, coefficient in self.terms.items():
            a, b = bounds(atom)
            a, b = a * coefficient, b * coefficient
            if _is_below(coefficient, 0):
                a, b = b, a
            elif not _is_below(-1, coefficient):
                a, b = minimum(a, b), maximum(a, b)
            low, high = low + a, high + b
        return low, high

    def fits(self, dtype: DType) -> bool:
        return holds(dtype, *self.bounds)

    def wrapped(self, dtype: DType) -> Linear:
        """The form with the smallest numbers that has the same low bits."""
        numbers = (self.constant, *self.terms.values())
        if is_symbolic(*numbers) or dtype.holds(min(numbers), max(numbers)):
            return self
        terms = {atom: dtype.wrap(c) for atom, c in self.terms.items() if dtype.wrap(c)}
        return Linear(terms, dtype.wrap(self.constant))

    def expr(self, dtype: DType = INT32) -> Expr:
        """The form's value, wrapped to `dtype`."""
        form, least = self.wrapped(dtype), dtype.limits[0]
        result: Expr | None = None
        for atom, coefficient in sorted(form.terms.items(), key=lambda term: hint(term[1]) < 0):
            if result is not None and least < hint(coefficient) < 0:
                result -= cast(atom, dtype) * cast(-coefficient, dtype)
            else:
                term = cast(atom, dtype) * cast(coefficient, dtype)
                result = term if result is None else result + term
        if result is None:
            return cast(form.constant, dtype)
        if least < hint(form.constant) < 0:
            return result - cast(-form.constant, dtype)
        return result + cast(form.constant, dtype)


@_memoised
def linear(expr: Expr) -> Linear:
    """A form that has the expression's bits, but may differ from it where it wraps. Simplify first for fewest atoms."""
    if is_index(expr.dtype):
        match expr:
            case Invariant(value):
                return Linear({}, value)
            case Binary("+", a, b):
                return (linear(a) + linear(b)).wrapped(expr.dtype)
            case Binary("-", a, b):
                return (linear(a) - linear(b)).wrapped(expr.dtype)
            case Binary("*", a, Invariant(factor)) | Binary("*", Invariant(factor), a):
                scaled: Linear = linear(a) * factor
                return scaled.wrapped(expr.dtype)
            case Call("neg", (a,)):
                return (linear(a) * -1).wrapped(expr.dtype)
            case Cast(value) if value.dtype == INT32:
                return exact(value)
            case Cast(value) if value.dtype == INT64:
                return linear(value).wrapped(INT32)
    return Linear({expr: 1})


@_memoised
def exact(expr: Expr) -> Linear:
    """A form that equals the expression. A sum that may wrap is one atom, apart from low digits that cannot carry."""
    form = linear(expr)
    if form.fits(expr.dtype):
        return form
    small = _below_carry(form, 1 << expr.dtype.bits - 1)
    return Linear({(form - small).expr(expr.dtype): 1}) + small


def _binary_bounds(expr: Binary) -> Bounds | None:
    (a_low, a_high), (b_low, b_high) = bounds(expr.a), bounds(expr.b)
    a_is_natural, b_is_natural = _is_below(-1, a_low), _is_below(-1, b_low)
    match expr.op:
        case "+":
            return a_low + b_low, a_high + b_high
        case "-":
            return a_low - b_high, a_high - b_low
        case "*" if a_is_natural and b_is_natural:
            return a_low * b_low, a_high * b_high
        case "*":
            ends = [a * b for a in (a_low, a_high) for b in (b_low, b_high)]
            return minimum(*ends), maximum(*ends)
        case "//" if b_is_natural and _is_below(0, b_high):
            b_positive = maximum(b_low, 1)  # A division by zero has no value.
            return minimum(a_low // b_positive, a_low // b_high), maximum(a_high // b_positive, a_high // b_high)
        case "%" if b_is_natural and _is_below(0, b_high):
            return 0, a_high if a_is_natural and _is_below(a_high, b_high) else b_high - 1
        case "min":
            return minimum(a_low, b_low), minimum(a_high, b_high)
        case "max":
            return maximum(a_low, b_low), maximum(a_high, b_high)
        case "&" if a_is_natural or b_is_natural:
            return 0, minimum(*[a_high] * a_is_natural, *[b_high] * b_is_natural)
        case "|" | "^" if a_is_natural and b_is_natural and not is_symbolic(a_high, b_high):
            return 0, (1 << int(max(a_high, b_high)).bit_length()) - 1
        case "<<" if a_is_natural and _lies_under((b_low, b_high), expr.dtype.bits) and not is_symbolic(b_low, b_high):
            return a_low * 2 ** int(b_low), a_high * 2 ** int(b_high)
        case ">>" if a_is_natural:
            return 0, a_high
    return None


def _unwrapped_bounds(expr: Expr) -> Bounds | None:
    """The range of the last operation's result before it is wrapped, if anything is known."""
    match expr:
        case Invariant(value):
            return value, value
        case Var(low=low, high=high) if is_symbolic(high):
            return low, high
        case Var(low=low, high=high):
            return max(low, expr.dtype.limits[0]), min(high, expr.dtype.limits[1])
        case Extern(limits=limits):
            return limits
        case Load(buffer) if buffer.period:
            return 0, buffer.period - 1
        case Binary():
            return _binary_bounds(expr)
        case Select(_, a, b):
            return minimum(bounds(a)[0], bounds(b)[0]), maximum(bounds(a)[1], bounds(b)[1])
        case Call("neg", (a,)):
            return -bounds(a)[1], -bounds(a)[0]
        case Cast(value) if not value.dtype.is_float:
            return bounds(value)
    return None


def may_wrap(expr: Expr) -> bool:
    """Whether the last operation of an integer expression may give a result that its type does not hold."""
    found = _unwrapped_bounds(expr)
    return found is None or not holds(expr.dtype, *found)


@_memoised
def bounds(expr: Expr) -> Bounds:
    """The least and the greatest value that an integer expression can take."""
    dtype = expr.dtype
    if not dtype.is_integer:
        return dtype.limits
    low, high = _unwrapped_bounds(expr) or dtype.limits
    if not holds(dtype, low, high):
        form = linear(expr)
        low, high = form.bounds if expr not in form.terms and form.fits(dtype) else dtype.limits
    if high == dtype.limits[1] and is_index(dtype):  # Leaves room for the low digits that `exact` takes out.
        high -= high % _power_of_two(_unwrapped_divisor(expr), dtype)
    return low, high


def _power_of_two(number: int, dtype: DType) -> int:
    """The part of a divisor that survives wrapping."""
    return math.gcd(number, 1 << dtype.bits - 1)


def _unwrapped_divisor(expr: Expr) -> int:
    """What `divisor` would be if the last operation did not wrap."""
    match expr:
        case Invariant(value):
            return content(value)
        case Var():
            return expr.divisor
        case Binary("*", a, b):
            return divisor(a) * divisor(b)
        case Binary("+" | "-" | "%" | "min" | "max", a, b) | Select(_, a, b):
            return math.gcd(divisor(a), divisor(b))
        case Binary("^" | "|", a, b):
            return _power_of_two(math.gcd(divisor(a), divisor(b)), expr.dtype)
        case Binary("//", a, Const(by)) if by > 0 and divisor(a) % by == 0:
            return divisor(a) // int(by)
        case Cast(value) if is_index(value.dtype):
            return divisor(value)
    return 1


@_memoised
def divisor(expr: Expr) -> int:
    """A number that divides every value of the expression: 0 if that is always 0."""
    if not is_index(expr.dtype):
        return 1
    found = _unwrapped_divisor(expr)
    return _power_of_two(found, expr.dtype) if found & (found - 1) and may_wrap(expr) else found


def _atom(op: Any, form: Linear, by: Number, dtype: DType) -> Linear:
    narrow = all(atom.dtype == INT32 for atom in form.terms) and form.fits(INT32)
    return Linear({binary(op, form.expr(INT32 if narrow and is_narrow(by, 2**31) else dtype), by): 1})


def _split_small(form: Linear, by: Number) -> tuple[Number, Linear, Linear] | None:
    """`(unit, large, small)` with `form == large * unit + small` and `0 <= small < unit`, for a factor of `by`."""
    units = dict.fromkeys(gcd(by, coefficient) for coefficient in form.terms.values())
    for unit in sorted((unit for unit in units if unit != 1 and _is_below(0, unit)), key=hint, reverse=True):
        large, small = form.divide(unit)
        if _lies_under(small.bounds, unit):
            return unit, large, small
    return None


def _below_carry(form: Linear, period: int) -> Linear:
    """The most of `form` that lies in `[0, unit)` while the rest is a multiple of `unit`, for a factor of `period`.

    That part cannot change the sign of `form`, or its quotient by a multiple of `period`.
    """
    steps = {atom: divisor(atom) * content(coefficient) for atom, coefficient in form.terms.items()}
    for unit in sorted({math.gcd(period, step) for step in steps.values()} - {0, 1}, reverse=True):
        small = Linear({atom: c for atom, c in form.terms.items() if steps[atom] % unit}, split(form.constant, unit)[1])
        if _lies_under(small.bounds, unit):
            return small
    return Linear({})


def _single(form: Linear) -> Expr | None:
    return next(iter(form.terms)) if list(form.terms.values()) == [1] and form.constant == 0 else None


def _only_quotient(ends: Bounds, by: Number) -> Number | None:
    """The quotient that all of a range has."""
    quotient = ends[0] // by
    return quotient if ends[0] == ends[1] or _is_below(ends[1], (quotient + 1) * by) else None


def _quotient(form: Linear, by: Number, dtype: DType) -> Linear:
    """`form // by`, for a form whose values `dtype` holds."""
    whole, rest = form.divide(by)
    if (only := _only_quotient(ends := rest.bounds, by)) is not None:
        return whole + Linear({}, only)
    if not holds(dtype, *ends):
        return _atom("//", form, by, dtype)
    if parts := _split_small(rest, by):
        return whole + _quotient(parts[1], by // parts[0], dtype)
    match _single(rest):
        case Binary("//", inner, Invariant(first) as b) if _is_positive(b) and holds(inner.dtype, 0, first * by):
            return whole + _quotient(exact(inner), by * first, inner.dtype)
        case Binary("%", inner, Invariant(period) as b) if _is_positive(b) and divides(by, period):
            return whole + _remainder(_quotient(exact(inner), by, inner.dtype), period // by, inner.dtype)
    return whole + _atom("//", rest, by, dtype)


def _is_positive(number: Invariant) -> bool:
    """A symbolic size must also not have wrapped."""
    return _is_below(0, bounds(number)[0])


def _remainder(form: Linear, by: Number, dtype: DType) -> Linear:
    """`form % by`, for a form whose values `dtype` holds. If `by` is a power of two, they may also wrap."""
    rest = form.divide(by)[1]
    rest = Linear({atom: c for atom, c in rest.terms.items() if not divides(by, divisor(atom) * c)}, rest.constant)
    if (only := _only_quotient(ends := rest.bounds, by)) is not None:
        return rest - Linear({}, only * by)
    if not _is_power_of_two(by) and not holds(dtype, *ends):
        return _atom("%", form, by, dtype)
    if parts := _split_small(rest, by):
        unit, large, small = parts
        whole: Linear = _remainder(large, by // unit, dtype) * unit
        return whole + small
    match _single(rest):
        case Binary("%", inner, Invariant(period) as b) if _is_positive(b) and divides(by, period):
            return _remainder(exact(inner), by, inner.dtype)
    return _atom("%", rest, by, dtype)


def _recombined(form: Linear) -> Linear:
    """Joins digits again: `x // n * n + x % n` is `x`, and `x // n % m * n + x % n` is `x % (n * m)`."""
    for atom, coefficient in form.terms.items():
        match atom:
            case Binary("%", whole, Invariant(by) as b) if _is_positive(b):
                above = _single(_quotient(exact(whole), by, whole.dtype))
                for other, other_coefficient in form.terms.items():
                    if other_coefficient != coefficient * by:
                        continue
                    match other:
                        case _ if other is above:
                            joined = exact(whole)
                        case Binary("%", inner, Invariant(period) as b) if (
                            inner is above and _is_positive(b) and holds(whole.dtype, 0, by * period)
                        ):
                            joined = _remainder(exact(whole), by * period, whole.dtype)
                        case _:
                            continue
                    digits = Linear({atom: coefficient, other: other_coefficient})
                    return _recombined(form - digits + joined * coefficient)
    return form


def _comparison(expr: Binary) -> Expr:
    difference = _recombined(exact(expr.a) - exact(expr.b))
    if expr.op in ("==", "!="):
        low, high = difference.bounds
        if _is_below(0, low) or _is_below(high, 0) or low == high == 0:
            return const((low == high == 0) == (expr.op == "=="))
        return expr
    if expr.op == "<=":
        difference -= Linear({}, 1)
    low, high = difference.bounds  # The question is now whether the difference is negative.
    if _is_below(high, 0) or _is_below(-1, low):
        return const(_is_below(high, 0))
    difference -= _below_carry(difference, 0)
    whole, rest = difference.divide(math.gcd(*map(content, difference.terms.values())) or 1)
    difference = difference if is_symbolic(rest.constant) else whole
    left = Linear({atom: c for atom, c in difference.terms.items() if hint(c) > 0})
    right, dtype = left - difference, expr.a.dtype
    constant = Linear({}, right.constant)
    sides = [(left - constant, right - constant)] * bool(right.terms) + [(left, right)]
    return next((a.expr(dtype) < b.expr(dtype) for a, b in sides if a.fits(dtype) and b.fits(dtype)), expr)


def _integer(expr: Expr) -> Expr:
    match expr:
        case Binary("//", a, Invariant(by) as b) if _is_positive(b):
            form = _quotient(exact(a), by, expr.dtype)
        case Binary("%", a, Invariant(by) as b) if _is_positive(b):
            form = _remainder(linear(a) if _is_power_of_two(by) else exact(a), by, expr.dtype)
        case Binary("//" | "%" as op, a, b) if _is_below(-1, bounds(b)[0]) and divisor(b) > 1:
            small = _below_carry(exact(a), divisor(b))
            small = small if (exact(a) - small).fits(expr.dtype) else Linear({})
            form = Linear({binary(op, (exact(a) - small).expr(expr.dtype), b): 1}) + small * (op == "%")
        case Binary(">>", a, Const(shift)) if 0 <= shift < 31:
            form = _quotient(exact(a), 1 << int(shift), expr.dtype)
        case Binary("min" | "max", a, b):
            low, high = (exact(a) - exact(b)).bounds
            if _is_below(high, 1) or _is_below(-1, low):
                return a if _is_below(high, 1) == (expr.op == "min") else b
            return expr
        case Binary("^", a, Const(0)) | Binary("^", Const(0), a):
            return a
        case Var(low=low, high=high) if low == high:
            return const(low, expr.dtype)
        case _:
            form = linear(expr)
    return expr if _single(form) is expr else _recombined(form).expr(expr.dtype)


@_memoised
def simplify(expr: Expr) -> Expr:
    """An expression with the same value. Float arithmetic is left as it was written."""
    operands = tuple(map(simplify, expr.operands))
    if operands != expr.operands:
        expr = expr.with_operands(operands)
    if is_index(expr.dtype):
        return _integer(expr)
    match expr:
        case Binary("<" | "<=" | "==" | "!=", a, _) if is_index(a.dtype):
            return _comparison(expr)
        case Call("not", (Binary("<" | "<=" as op, a, b),)) if is_index(a.dtype):
            return simplify(b <= a if op == "<" else b < a)
        case Select(condition, a, b) if (a, b) == (TRUE, FALSE):
            return condition
    return expr


def without_wrapping(size: Expr) -> Expr:
    """Arithmetic on int32 values, done in 64 bits: what it means as the length of a slice or of a grid."""

    def widen(node: Expr) -> Expr:
        return cast(node, INT64) if node.dtype == INT32 else node

    return simplify(rewriter(widen)(size))


def proves(condition: Expr) -> bool:
    return simplify(condition) is TRUE


def negated(condition: Expr) -> Expr:
    return simplify(call("not", condition))


def _congruent(form: Linear, modulus: int) -> Linear:
    """`form` without the remainders that make no difference modulo `modulus`."""
    for atom, scale in form.terms.items():
        match atom:
            case Binary("%", whole, Const(period)) if period > 0 and content(scale) * period % modulus == 0:
                form += (linear(whole) - Linear({atom: 1})) * scale
    return form


def is_multiple(expr: Expr, of: int) -> bool:
    """For a power of two, which wrapping keeps, it also sees that `x - x % of` is one."""
    if divisor(expr := simplify(expr)) % of == 0:
        return True
    if of & (of - 1) or not is_index(expr.dtype):
        return False
    form = linear(expr)
    return (plain := _congruent(form, of)) is not form and divisor(plain.expr(expr.dtype)) % of == 0


def variable_for(name: str, value: Expr) -> Var:
    """A variable to bind to `value`, which keeps what is known about it."""
    if not value.dtype.is_integer:
        return Var(name, value.dtype)
    return Var(name, value.dtype, *bounds(value), max(divisor(value), 1))


def counter(name: str, extent: ExprLike) -> Var:
    """A variable for the values from 0 up to `extent`."""
    extent = as_expr(extent)
    return Var(name, INT64 if extent.dtype == INT64 else INT32, 0, maximum(bounds(extent)[1] - 1, 0))


def _wrapped(value: Any, expr: Expr) -> Any:
    if not is_index(expr.dtype) or not may_wrap(expr) or (expr.dtype == INT64 and not isinstance(value, int)):
        return value  # NumPy's int64 wraps by itself.
    return expr.dtype.wrap(value)


def evaluate(expr: Expr, values: Mapping[Var, Any]) -> Any:
    """The value of integer arithmetic on `values`, which may be NumPy arrays of int64. Else raises `LookupError`."""
    match expr:
        case Const(value):
            return value
        case Var():
            return values[expr]
        case Cast(value) if is_index(expr.dtype) and (is_index(value.dtype) or value.dtype == BOOL):
            return _wrapped(evaluate(value, values) * 1, expr)
        case Binary("min" | "max", a, b) if is_index(a.dtype):
            return evaluate(select(a < b if expr.op == "min" else b < a, a, b), values)
        case Binary("<<" | ">>", a, b) if bounds(b)[0] < 0 or bounds(b)[1] >= a.dtype.bits:
            pass
        case Binary(op, a, b) if is_index(a.dtype) or a.dtype == BOOL:
            return _wrapped(PYTHON_OPERATORS[op](evaluate(a, values), evaluate(b, values)), expr)
        case Select(condition, a, b) if is_index(a.dtype):
            otherwise = evaluate(b, values)
            return otherwise + evaluate(condition, values) * (evaluate(a, values) - otherwise)
    raise LookupError(expr)
