"""Scalar functions: integer division, selects and math."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tilewright.ir import expr as ir
from tilewright.ir.dtypes import FLOAT32, UINT32, UINT64
from tilewright.ir.functions import FUNCTIONS, ROUNDED_OPERATIONS, ROUNDING_MODES
from tilewright.ir.simplify import bounds
from tilewright.language.core.trace import error
from tilewright.language.ops.casts import cast
from tilewright.language.types import values
from tilewright.language.types.values import Value, binary, call, common_format, condition, operand, promoted


def _is_static(*args: object) -> bool:
    return not any(isinstance(operand(arg), ir.Expr) for arg in args)


def if_then_else(cond: Any, then: Any, otherwise: Any) -> Value:
    """`then` where `cond` holds, else `otherwise`. Only the chosen arm is evaluated."""
    return Value(ir.select(condition(cond), *promoted(then, otherwise)), common_format(then, otherwise))


def _extreme(op: ir.Operator, a: Any, b: Any) -> Any:
    if not _is_static(a, b):
        return binary(op, a, b)
    result = b if a != a else a if b != b else ir.PYTHON_OPERATORS[op](a, b)
    return float(result) if isinstance(a, float) or isinstance(b, float) else result


def minimum(a: Any, b: Any, *more: Any) -> Any:
    """The least operand. A NaN loses."""
    return reduce(lambda x, y: _extreme("min", x, y), (b, *more), a)


def maximum(a: Any, b: Any, *more: Any) -> Any:
    """The greatest operand. A NaN loses."""
    return reduce(lambda x, y: _extreme("max", x, y), (b, *more), a)


def clamp(x: Any, min_val: Any, max_val: Any) -> Any:
    return minimum(maximum(x, min_val), max_val)


def absolute(x: Any) -> Any:
    return abs(x) if _is_static(x) else call("abs", x)


def ceildiv(a: Any, b: Any) -> Any:
    """`a / b` rounded up, for a positive `b`."""
    for each in (a, b):
        values.integer(each, "an operand of T.ceildiv")
    if _is_static(b) and b == 0:
        raise error("T.ceildiv divides by zero")
    return -(-a // b) if _is_static(a, b) else (a + (b - 1)) // b


def align_up(x: Any, y: Any) -> Any:
    return ceildiv(x, y) * y


def truncdiv(a: Any, b: Any) -> Any:
    """`a / b` rounded toward zero, as in C."""
    if _is_static(a, b):
        return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)
    if all(bounds(each)[0] >= 0 for each in promoted(a, b)):
        return a // b
    return a // b + ((a % b != 0) & ((a < 0) ^ (b < 0)))


def truncmod(a: Any, b: Any) -> Any:
    return a - truncdiv(a, b) * b


def rounded(x: Any, rounding_mode: str = "ties-to-even") -> Value:
    modes = {"ties-to-even": "nearbyint", "ties-away-from-zero": "round"}
    if rounding_mode not in modes:
        raise error(f"T.round has no rounding mode {rounding_mode!r}", note=f"the modes are {' and '.join(modes)}")
    return call(modes[rounding_mode], x)


def ldexp(x: Any, exponent: Any) -> Value:
    given = promoted(x, exponent)[0].dtype
    if given.is_narrow_float:  # The exponent may not fit the narrow type.
        return call("ldexp", cast(x, FLOAT32), cast(exponent, FLOAT32)).astype(given)
    return call("ldexp", x, exponent)


def logical_and(*conditions: Any) -> Value:
    return Value(ir.all_of(map(condition, conditions)))


def logical_or(*conditions: Any) -> Value:
    return logical_not(logical_and(*map(logical_not, conditions)))


def logical_not(cond: Any) -> Value:
    return Value(ir.call("not", condition(cond)))


def index_to_coordinates(index: Any, shape: Sequence[Any]) -> list[Any]:
    """The position of the `index`-th element of a row-major array."""
    coordinates = []
    for extent in reversed(shape):
        coordinates.append(index % extent)
        index = index // extent
    return coordinates[::-1]


def _from_table(name: str) -> Callable[..., Value]:
    def function(*args: Any) -> Value:
        return call(name, *args)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The math function `{name}`. Narrow floats compute in float32 and round once."
    return function


def philox(key: Any, counter: Any, subsequence: Any = 0, word: Any = 0) -> Value:
    """A random uint32: one of the four words that Philox4x32-10 gives. The other arguments count as uint64."""
    operands = (
        ir.cast(values.integer(each, "an operand of T.philox"), UINT64) for each in (key, counter, subsequence, word)
    )
    return Value(ir.cast(ir.call("philox", *operands), UINT32))


def _exactly_rounded(name: str, arity: int) -> Callable[..., Value]:
    def function(*args: Any, rounding_mode: str = "rn") -> Value:
        """The exact result, rounded once: to the nearest ("rn"), toward zero ("rz"), up ("ru") or down ("rd")."""
        if len(args) == arity + 1:
            args, rounding_mode = args[:-1], args[-1]
        if not isinstance(rounding_mode, str) or rounding_mode not in ROUNDING_MODES:
            modes = ", ".join(ROUNDING_MODES)
            raise error(f"T.{name} has no rounding mode {rounding_mode!r}", note=f"the modes are {modes}")
        return call(f"{name}_{rounding_mode}", *args)

    function.__name__ = function.__qualname__ = name
    return function


_INTERNAL = ("neg", "invert", "not", "ipow", "fma_f16x2", "fma_bf16x2", "widen_e4m3x2")
MATH: dict[str, Callable[..., Any]] = {
    **{name: _from_table(name) for name in FUNCTIONS if name not in _INTERNAL},
    # The exact functions serve for their approximate forms.
    **{f"__{name}": _from_table(name) for name in ("exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan")},
    **{f"ieee_{name}": _exactly_rounded(f"ieee_{name}", arity) for name, arity in ROUNDED_OPERATIONS.items()},
    "ieee_frsqrt": _from_table("ieee_frsqrt"),
    "fast_rcp": lambda x: binary("/", 1, x),
    "philox": philox, "align_up": align_up,
    "abs": absolute, "round": rounded, "ldexp": ldexp, "pow": values.power, "min": minimum, "max": maximum,
    "floordiv": operator.floordiv, "floormod": operator.mod, "shift_left": operator.lshift,
    "shift_right": operator.rshift, "bitwise_and": operator.and_, "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor, "bitwise_not": operator.invert,
    "And": logical_and, "Or": logical_or, "Not": logical_not,
}  # fmt: skip
