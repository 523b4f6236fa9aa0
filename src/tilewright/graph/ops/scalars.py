"""PyTorch's scalar functions, where they differ from the tile IR's."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from tilewright.ir.dtypes import BOOL, INT32, DType
from tilewright.ir.expr import FALSE, Const, Expr, binary, call, cast, const, equal, is_const, minimum, select
from tilewright.ir.loops import identity
from tilewright.ir.size import Size
from tilewright.ir.stmt import Combiner
from tilewright.kernels.core.combiners import COMBINERS, CombinerName

T = TypeVar("T")
_OPERATORS: dict[str, Combiner] = {"sum": "+", "prod": "*", "max": "max", "min": "min"}
# The logit of the normal distribution function is x times this polynomial in x * x. The fit errs by 4e-6 in GELU.
_NORMAL_LOGIT = (1.5956563, 7.2937582e-2, -2.4972314e-4, -6.1162041e-5, 2.2381661e-6)


def number(value: Size | float, like: Expr) -> Expr:
    return cast(value, like.dtype)


def widened(dtype: DType) -> DType:
    """The type that a reduction takes a working type in. Only integers and bools are narrower than 32 bits."""
    return dtype if dtype.bits >= 32 else INT32


def neutral(combiner: CombinerName, dtype: DType) -> Expr:
    """The term that changes no result of a combiner with one field."""
    [field] = COMBINERS[combiner].fields
    return identity(_OPERATORS[field.op], dtype)


def ratio(a: Size, b: Size, dtype: DType) -> Expr:
    if isinstance(a, int) and isinstance(b, int) and b:
        return const(a / b, dtype)
    return divide(cast(a, dtype), cast(b, dtype))


def divide(a: Expr, b: Expr) -> Expr:
    return binary("/", a, b)


def either(a: Expr, b: Expr) -> Expr:
    return binary("or", a, b)


def both(a: Expr, b: Expr) -> Expr:
    return binary("and", a, b)


def times(a: Expr, b: Expr) -> Expr:
    return both(a, b) if a.dtype == BOOL else a if is_const(b, 1) else b if is_const(a, 1) else a * b


def plus(a: Expr, b: Expr) -> Expr:
    return either(a, b) if a.dtype == BOOL else a + b


def larger(a: Expr, b: Expr) -> Expr:
    """The maximum. A NaN wins."""
    return _extreme(a, b, lambda x, y: x < y) if a.dtype.is_float else _plain_extreme("max", a, b)


def smaller(a: Expr, b: Expr) -> Expr:
    return _extreme(a, b, lambda x, y: y < x) if a.dtype.is_float else _plain_extreme("min", a, b)


def _plain_extreme(which: str, a: Expr, b: Expr) -> Expr:
    if a.dtype == BOOL:
        return either(a, b) if which == "max" else both(a, b)
    return binary("max" if which == "max" else "min", a, b)


def _extreme(a: Expr, b: Expr, loses: Callable[[Expr, Expr], Expr]) -> Expr:
    never_nan = isinstance(b, Const) and not math.isnan(b.value)
    return select(loses(a, b) if never_nan else either(loses(a, b), call("isnan", b)), b, a)


def tree(combine: Callable[[T, T], T], terms: Sequence[T]) -> T:
    """The terms combined pairwise, which keeps the expression shallow."""
    half = len(terms) // 2
    return combine(tree(combine, terms[:half]), tree(combine, terms[half:])) if half else terms[0]


def _is_minus_one(divisor: Expr) -> Expr:
    return equal(divisor, number(-1, divisor)) if divisor.dtype.kind == "int" else FALSE


def _safe(divisor: Expr) -> Expr:
    """An integer divisor that cannot trap, as 0 does, and as -1 does under the least integer."""
    return select(either(equal(divisor, number(0, divisor)), _is_minus_one(divisor)), number(1, divisor), divisor)


def _floored(a: Expr, b: Expr) -> Expr:
    return select(_is_minus_one(b), call("neg", a), a // _safe(b))


def truncated_quotient(a: Expr, b: Expr) -> Expr:
    inexact = both(binary("!=", a % _safe(b), number(0, a)), binary("!=", a < number(0, a), b < number(0, b)))
    return select(inexact, _floored(a, b) + number(1, a), _floored(a, b))


def remainder(a: Expr, b: Expr) -> Expr:
    """The remainder that has the divisor's sign."""
    if not a.dtype.is_float:
        return a % _safe(b)
    rest, zero = call("fmod", a, b), number(0, a)
    return select(both(binary("!=", rest, zero), binary("!=", rest < zero, b < zero)), rest + b, rest)


def floored_quotient(a: Expr, b: Expr) -> Expr:
    if not a.dtype.is_float:
        return _floored(a, b)
    return select(equal(b, number(0, b)), divide(a, b), call("nearbyint", divide(a - remainder(a, b), b)))


def power(base: Expr, exponent: float) -> Expr | None:
    """The powers that need no `pow`."""
    if exponent in (0.5, -0.5) and base.dtype.is_float:
        return call("sqrt" if exponent > 0 else "rsqrt", base)
    if not math.isfinite(exponent) or exponent != int(exponent) or abs(exponent) > (4 if base.dtype.is_float else 64):
        return None
    whole = tree(lambda a, b: a * b, [base] * abs(int(exponent)) or [number(1, base)])
    return whole if exponent >= 0 else divide(number(1, base), whole) if base.dtype.is_float else None


def gelu(x: Expr, *, coarse: bool) -> Expr:
    """The `coarse` form costs half as much, and is exact to well within the rounding of a 16-bit result."""
    if not coarse:
        return x * number(0.5, x) * (call("erf", x * number(math.sqrt(0.5), x)) + number(1, x))
    return x * call("sigmoid", normal_logit(x))


def normal_logit(x: Expr) -> Expr:
    square, polynomial = minimum(x * x, 36.0), number(_NORMAL_LOGIT[-1], x)
    for coefficient in reversed(_NORMAL_LOGIT[:-1]):
        polynomial = polynomial * square + coefficient
    return x * polynomial


def tanh_gelu(x: Expr) -> Expr:
    slope = 2 * math.sqrt(2 / math.pi)
    return x * call("sigmoid", x * (x * x * number(0.044715 * slope, x) + number(slope, x)))
