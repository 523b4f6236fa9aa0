"""Special functions that C's library lacks, from their series. A float64 gets more terms."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add

from tilewright.graph.ops.scalars import divide, number, tree
from tilewright.ir.expr import Expr, call, equal, select

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
_WINITZKI = 0.147  # In his closed form for erf, whose inverse errs by 2e-3.


def _nested(x: Expr, ratios: Sequence[float]) -> Expr:
    """`1 + r0 x (1 + r1 x (...))`, in which no coefficient underflows."""
    return reduce(lambda rest, ratio: rest * x * number(ratio, x) + number(1, x), reversed(ratios), number(1, x))


def digamma(x: Expr) -> Expr:
    """Reflected to the right of zero, and stepped up to where the asymptotic series holds."""
    zero, one, (steps, terms) = number(0, x), number(1, x), (10, 7) if x.dtype.bits == 64 else (6, 3)
    right = select(x < zero, one - x, x)
    far = right + number(steps, x)
    square, series = divide(one, far * far), zero
    for k in reversed(range(terms)):
        series = (series + number(_BERNOULLI[k] / (2 * k + 2), x)) * square
    stepped = tree(add, [divide(one, right + number(k, x) if k else right) for k in range(steps)])
    found = call("log", far) - divide(number(0.5, x), far) - series - stepped
    fraction = x - call("nearbyint", x)
    reflected = found - divide(number(math.pi, x), call("tan", fraction * number(math.pi, x)))
    return select(x < zero, select(equal(fraction, zero), number(math.nan, x), reflected), found)


def inverse_erf(y: Expr) -> Expr:
    """A closed form, and then steps of Halley's method. In the tail those use erfc, which keeps its digits there."""
    one, size = number(1, y), call("abs", y)
    log = call("log1p", size) + call("log1p", call("neg", size))
    middle, product = log * number(0.5, y) + number(2 / (math.pi * _WINITZKI), y), log * number(-1 / _WINITZKI, y)
    x = call("sqrt", call("abs", call("sqrt", middle * middle + product) - middle))
    x = select(size < number(0.1, y), size * number(math.sqrt(math.pi) / 2, y), x)
    for _ in range(3 if y.dtype.bits == 64 else 2):
        excess = select(size > number(0.5, y), one - size - call("erfc", x), call("erf", x) - size)
        x -= divide(excess, call("exp", call("neg", x * x)) * number(2 / math.sqrt(math.pi), y) + x * excess)
    return call("copysign", select(equal(size, one), number(math.inf, y), x), y)


def bessel_i0(x: Expr) -> Expr:
    """The power series near zero, and the asymptotic one beyond."""
    size, (border, near, far) = call("abs", x), (20, 40, 20) if x.dtype.bits == 64 else (9, 17, 9)
    series = _nested(x * x, [1 / (2 * k) ** 2 for k in range(1, near)])
    tail = _nested(divide(number(1, x), size), [(2 * k - 1) ** 2 / (8 * k) for k in range(1, far)])
    return select(
        size <= number(border, x), series, call("exp", size) * (call("rsqrt", size * number(math.tau, x)) * tail)
    )
