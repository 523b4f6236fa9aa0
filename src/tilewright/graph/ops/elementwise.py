"""Arithmetic, comparisons, activations and conversions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.graph.ir.builder import Builder, Operand, converted, rounded
from tilewright.graph.ir.indexing import Index, axes
from tilewright.graph.ir.nodes import Fake, Value, source_of, stored_type, working_type
from tilewright.graph.ops import scalars, special
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import divide, larger, number, plus, smaller, times
from tilewright.ir.dtypes import BOOL, INT32, INT64
from tilewright.ir.expr import Expr, Load, Operator, binary, call, cast, const, equal, is_const, select
from tilewright.ir.size import Size, hint

Scalar = Callable[..., Expr]


def operand_element(g: Builder, operand: Operand, index: Index, dtype: torch.dtype, *, exact: bool) -> Expr:
    if exact and isinstance(operand, Value):
        element = converted(g.exact(operand, index), working_type(dtype))
        return element if operand.stored == dtype else rounded(element, dtype)
    element = g.element(operand, index, working_type(dtype))
    return rounded(element, dtype) if exact else element


def elementwise(g: Builder, result: Fake, function: Scalar, *operands: Operand, exact: bool = False) -> Value:
    """`function` of the operands, in the result's working type.

    Fused values skip their roundings. A function with jumps would magnify that, so it asks for `exact` operands.
    """

    def element(index: Index) -> Expr:
        return function(*(operand_element(g, operand, index, result.dtype, exact=exact) for operand in operands))

    return g.map(result.shape, result.dtype, element)


def _register(function: Scalar, arity: int, *names: str, exact: bool = False) -> None:
    def unary(g: Builder, result: Fake, x: Operand) -> Value:
        return elementwise(g, result, function, x, exact=exact)

    def of_two(g: Builder, result: Fake, x: Operand, other: Operand) -> Value:
        return elementwise(g, result, function, x, other, exact=exact)

    lowers(*names)(unary if arity == 1 else of_two)


def _bitwise(on_integers: Operator, on_bools: Operator, a: Expr, b: Expr) -> Expr:
    return binary(on_bools if a.dtype == BOOL else on_integers, a, b)


def _to_whole(name: str, x: Expr) -> Expr:
    return call(name, x) if x.dtype.is_float else x


def _sign(x: Expr) -> Expr:
    return x if x.dtype == BOOL else select(x > number(0, x), number(1, x), select(x < number(0, x), number(-1, x), 0))


def _fmod(a: Expr, b: Expr) -> Expr:
    return call("fmod", a, b) if a.dtype.is_float else a - scalars.truncated_quotient(a, b) * b


def _with_divisor(function: Scalar, g: Builder, result: Fake, x: Operand, other: Operand) -> Value:
    """PyTorch fails an integer division by zero on the CPU. On a GPU it gives some number."""
    if not result.is_floating_point() and g.machine.device.type == "cpu" and result.numel():
        sizes, message = other.sizes if isinstance(other, Value) else (), f"integer division by zero in `{g.name}`"
        g.check(sizes, lambda index: converted(g.element(other, index, working_type(result.dtype)), BOOL), message)
    return elementwise(g, result, function, x, other, exact=True)


for _name in (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan", "asin", "acos",
    "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "lgamma", "sigmoid", "neg",
):  # fmt: skip
    _register(partial(call, _name), 1, _name)
for _name, _ours in {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "nearbyint"}.items():
    _register(partial(_to_whole, _ours), 1, _name, exact=True)
for _name in ("atan2", "hypot", "copysign"):
    _register(partial(call, _name), 2, _name)
_register(lambda x: call("abs", x) if x.dtype.kind in ("int", "float") else x, 1, "abs")
_register(lambda x: x * x, 1, "square")
_register(lambda x: divide(number(1, x), x), 1, "reciprocal")
_register(lambda x: larger(x, number(0, x)), 1, "relu")
_register(lambda x: x * call("sigmoid", x), 1, "silu")
_register(lambda x: call("not" if x.dtype == BOOL else "invert", x), 1, "bitwise_not")
_register(_sign, 1, "sign", "sgn", exact=True)
_register(times, 2, "mul")
_register(lambda a, b: select(equal(b, b), select(equal(a, a), larger(a, b), b), a), 2, "fmax")
_register(lambda a, b: select(equal(b, b), select(equal(a, a), smaller(a, b), b), a), 2, "fmin")
_register(
    lambda x: select(x < number(0, x), number(math.pi, x), select(call("isnan", x), x, 0.0)), 1, "angle", exact=True
)
_register(partial(call, "gcd"), 2, "gcd")
_register(lambda a, b: call("abs", scalars.floored_quotient(a, call("gcd", a, b)) * b), 2, "lcm")
_register(special.digamma, 1, "digamma")
_register(special.inverse_erf, 1, "erfinv")
_register(special.bessel_i0, 1, "i0")
lowers("remainder")(partial(_with_divisor, scalars.remainder))
lowers("floor_divide")(partial(_with_divisor, scalars.floored_quotient))
lowers("fmod")(partial(_with_divisor, _fmod))
_register(partial(binary, "<<"), 2, "bitwise_left_shift", "__lshift__", "__ilshift__")
_register(partial(binary, ">>"), 2, "bitwise_right_shift", "__rshift__", "__irshift__")
_register(partial(_bitwise, "&", "and"), 2, "bitwise_and", "__and__", "__iand__")
_register(partial(_bitwise, "|", "or"), 2, "bitwise_or", "__or__", "__ior__")
_register(partial(_bitwise, "^", "!="), 2, "bitwise_xor", "__xor__", "__ixor__")


@lowers("add")
def add(g: Builder, result: Fake, x: Operand, other: Operand, alpha: float = 1) -> Value:
    return elementwise(g, result, lambda a, b, c: plus(a, times(b, c)), x, other, alpha)


@lowers("prims.fma")
def multiply_add(g: Builder, result: Fake, a: Operand, b: Operand, c: Operand) -> Value:
    return elementwise(g, result, lambda x, y, z: x * y + z, a, b, c)


@lowers("sub")
def subtract(g: Builder, result: Fake, x: Operand, other: Operand, alpha: float = 1) -> Value:
    return elementwise(g, result, lambda a, b, c: a - times(b, c), x, other, alpha)


@lowers("rsub")
def subtract_from(g: Builder, result: Fake, x: Operand, other: Operand, alpha: float = 1) -> Value:
    return subtract(g, result, other, x, alpha)


@lowers("div", "true_divide")
def quotient(g: Builder, result: Fake, x: Operand, other: Operand, rounding_mode: str | None = None) -> Value:
    def truncated(a: Expr, b: Expr) -> Expr:
        return call("trunc", divide(a, b)) if a.dtype.is_float else scalars.truncated_quotient(a, b)

    if rounding_mode is None:
        return elementwise(g, result, lambda a, b: a if is_const(b, 1) else divide(a, b), x, other)
    return _with_divisor(truncated if rounding_mode == "trunc" else scalars.floored_quotient, g, result, x, other)


@lowers("pow")
def power(g: Builder, result: Fake, base: Operand, exponent: Operand) -> Value:
    def function(a: Expr, b: Expr) -> Expr:
        is_number = isinstance(exponent, int | float) and a.dtype != BOOL
        simple = scalars.power(a, exponent) if is_number else None  # type: ignore[arg-type]
        require(a.dtype != BOOL, f"its dtype is {result.dtype}")
        return simple if simple is not None else call("ipow" if a.dtype.is_integer else "pow", a, b)

    return elementwise(g, result, function, base, exponent)


@lowers("round.decimals")
def round_to_decimals(g: Builder, result: Fake, x: Value, decimals: int) -> Value:
    def function(a: Expr) -> Expr:
        scale = number(10.0 ** abs(decimals), a)
        return (
            divide(call("nearbyint", a * scale), scale)
            if decimals >= 0
            else call("nearbyint", divide(a, scale)) * scale
        )

    require(x.dtype.is_float and abs(decimals) < 38, "of its dtype or its number of decimals")
    return elementwise(g, result, function, x, exact=True)


@lowers("frexp.Tensor")
def mantissa_and_exponent(g: Builder, results: Sequence[Fake], x: Value) -> list[Value]:
    def exponent(a: Expr) -> Expr:
        is_regular = scalars.both(call("isfinite", a), binary("!=", a, number(0, a)))
        return select(is_regular, call("logb", a) + number(1, a), number(0, a))

    mantissas = elementwise(g, results[0], lambda a: call("ldexp", a, call("neg", exponent(a))), x, exact=True)
    return [mantissas, g.map(x.sizes, results[1].dtype, lambda index: exponent(g.exact(x, index)))]


@lowers("nextafter")
def next_after(g: Builder, result: Fake, x: Value, other: Value) -> Value:
    def function(*operands: Expr) -> Expr:
        return call("nextafter", *(cast(each, stored_type(result.dtype)) for each in operands))

    return elementwise(g, result, function, x, other, exact=True)


@lowers("gelu")
def gelu(g: Builder, result: Fake, x: Value, approximate: str = "none") -> Value:
    exact_form = partial(scalars.gelu, coarse=result.itemsize == 2)
    return elementwise(g, result, scalars.tanh_gelu if approximate == "tanh" else exact_form, x)


@lowers("leaky_relu")
def leaky_relu(g: Builder, result: Fake, x: Value, negative_slope: float = 0.01) -> Value:
    return elementwise(g, result, lambda a, slope: select(a > number(0, a), a, a * slope), x, negative_slope)


def _limited(function: Scalar, g: Builder, result: Fake, x: Value, limit: Operand) -> Value:
    """A limit commutes with rounding, but not with one to a narrower type, whose overflow it must see."""
    element = g.read(x, axes(x.sizes))
    is_widened = isinstance(element, Load) and source_of(element).stored.itemsize < result.itemsize
    return elementwise(g, result, function, x, limit, exact=is_widened)


lowers("maximum", "max.other", "clamp_min")(partial(_limited, larger))
lowers("minimum", "min.other", "clamp_max")(partial(_limited, smaller))


@lowers("clamp", "clip")
def clamp(g: Builder, result: Fake, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = x if min is None else _limited(larger, g, result, x, min)
    return x if max is None else _limited(smaller, g, result, x, max)


@lowers("hardtanh")
def hardtanh(g: Builder, result: Fake, x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    return clamp(g, result, x, min_val, max_val)


# ---- Conditions ----


def common_type(*operands: Operand) -> torch.dtype:
    """PyTorch's promotion, in which tensors with no axes count for less."""
    a, b = (
        torch.empty((1,) * bool(each.sizes), dtype=each.stored, device="meta")
        if isinstance(each, Value)
        else hint(each)  # type: ignore[arg-type]
        for each in operands
    )
    return torch.result_type(a, b)


def _compare(op: Operator, swapped: bool, g: Builder, result: Fake, x: Operand, other: Operand) -> Value:
    dtype = common_type(x, other)

    def element(index: Index) -> Expr:
        a, b = (operand_element(g, operand, index, dtype, exact=True) for operand in (x, other))
        a, b = (cast(each, INT32) if each.dtype == BOOL else each for each in (a, b))
        return binary(op, b, a) if swapped else binary(op, a, b)

    return g.map(result.shape, result.dtype, element)


_COMPARISONS: dict[str, tuple[Operator, bool]] = {
    "eq": ("==", False), "ne": ("!=", False), "lt": ("<", False), "le": ("<=", False),
    "gt": ("<", True), "ge": ("<=", True),
}  # fmt: skip
for _name, (_op, _swapped) in _COMPARISONS.items():
    lowers(_name)(partial(_compare, _op, _swapped))


def _logical(function: Scalar, g: Builder, result: Fake, *operands: Value) -> Value:
    def element(index: Index) -> Expr:
        return function(*(converted(operand_element(g, x, index, x.stored, exact=True), BOOL) for x in operands))

    return g.map(result.shape, result.dtype, element)


lowers("logical_and")(partial(_logical, scalars.both))
lowers("logical_or")(partial(_logical, scalars.either))
lowers("logical_xor")(partial(_logical, partial(binary, "!=")))
lowers("logical_not")(partial(_logical, partial(call, "not")))


def _classify(name: str, g: Builder, result: Fake, x: Value) -> Value:
    if not x.dtype.is_float:
        return g.map(result.shape, result.dtype, lambda _: const(name == "isfinite"))
    return g.map(result.shape, result.dtype, lambda index: call(name, g.exact(x, index)))


for _name in ("isnan", "isinf", "isfinite"):
    lowers(_name)(partial(_classify, _name))


@lowers("signbit")
def sign_bit(g: Builder, result: Fake, x: Value) -> Value:
    def element(index: Index) -> Expr:
        found = g.exact(x, index)
        return (call("copysign", number(1, found), found) if x.dtype.is_float else cast(found, INT64)) < 0

    return g.map(result.shape, result.dtype, element)


@lowers("nan_to_num")
def nan_to_num(g: Builder, result: Fake, x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if not x.dtype.is_float:
        return x
    most = torch.finfo(x.stored).max

    def function(a: Expr, undefined: Expr, high: Expr, low: Expr) -> Expr:
        return select(call("isnan", a), undefined, select(call("isinf", a), select(a > number(0, a), high, low), a))

    numbers = nan or 0.0, most if posinf is None else posinf, -most if neginf is None else neginf
    return elementwise(g, result, function, x, *numbers, exact=True)


@lowers("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(g: Builder, result: Fake, condition: Value, x: Operand, other: Operand) -> Value:
    def element(index: Index) -> Expr:
        arms = (operand_element(g, arm, index, result.dtype, exact=not isinstance(arm, Value)) for arm in (x, other))
        return select(g.element(condition, index, BOOL), *arms)

    return g.map(result.shape, result.dtype, element)


@lowers("masked_fill")
def masked_fill(g: Builder, result: Fake, x: Value, mask: Value, value: Operand) -> Value:
    return where(g, result, mask, value, x)


def _triangle(sign: int, g: Builder, result: Fake, x: Value, diagonal: Size = 0) -> Value:
    def element(index: Index) -> Expr:
        return select((index[-1] - index[-2] - diagonal) * sign >= 0, g.read(x, index), const(0, x.dtype))

    return g.map(x.sizes, x.stored, element)


lowers("triu")(partial(_triangle, 1))
lowers("tril")(partial(_triangle, -1))


# ---- Conversions ----


@lowers("to", "_to_copy", "type_as", "prims.convert_element_type")
def convert(g: Builder, result: Fake, x: Value, *_options: Any, **_named: Any) -> Value:
    """All that the options decide is the result's dtype. A conversion that is written out always rounds."""

    def element(index: Index) -> Expr:
        given = g.element(x, index)
        is_widened = isinstance(given, Load) and source_of(given).stored == result.dtype
        if is_widened or x.stored == result.dtype:
            return given
        return rounded(given if result.is_floating_point() else g.exact(x, index), result.dtype)

    return x if (x.stored, x.sizes) == (result.dtype, result.shape) else g.map(result.shape, result.dtype, element)


@lowers(
    "clone", "contiguous", "alias", "detach", "lift_fresh", "lift_fresh_copy", "positive", "resolve_neg", "resolve_conj"
)
def same(g: Builder, result: Fake, x: Value) -> Value:
    return x


@lowers("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(g: Builder, result: Fake, x: Value, p: float, train: bool) -> Value:
    require(not (train and p), "the module is in training mode")
    return x
