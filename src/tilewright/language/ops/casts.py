"""Conversions between types, and the limits of each."""

import math
from typing import Any

import torch

from tilewright.ir import expr as ir
from tilewright.ir.dtypes import BOOL, FLOAT8_E4M3, FLOAT64, INT32, INT64, UINT8, UINT32
from tilewright.ir.expr import Expr
from tilewright.language.core.formats import format_of
from tilewright.language.core.trace import error
from tilewright.language.types import values
from tilewright.language.types.dtypes import element_type, is_dtype
from tilewright.language.types.values import Value, operand

ROUNDING_MODES = ("", "rn", "rz", "rp", "rm", "rs")
_TO_INTEGER = {"rn": "nearbyint", "rz": "trunc", "rp": "ceil", "rm": "floor"}


def cast(value: Any, dtype: Any, round: str = "", sat: bool = True, rbits: Any = None) -> Value:
    """`round` is to the nearest ("rn"), toward zero ("rz"), up ("rp"), down ("rm"), or by the 32 random `rbits` ("rs").

    By default that is "rn" for a float type and "rz" for an integer one. 8-bit floats saturate whatever `sat` says.
    """
    if round not in ROUNDING_MODES:
        modes = ", ".join(ROUNDING_MODES[1:])
        raise error(f"T.cast has no rounding mode {round!r}", note=f"the modes are {modes}", caught_as=ValueError)
    if not isinstance(sat, bool):
        raise error(f"`sat` of T.cast must be True or False, not {sat!r}", caught_as=ValueError)
    if (rbits is None) == (round == "rs"):
        raise error('T.cast takes `rbits` exactly if it has round="rs"', caught_as=ValueError)
    to = values.dtype(dtype)
    if not round or (to.is_float and round == "rn"):
        return to(value)
    source = ir.as_expr(operand(value))
    if not (to.is_float or source.dtype.is_float):
        return to(value)
    exact = ir.cast(source, source.dtype.wide if source.dtype.is_float else FLOAT64)
    if to.is_integer and round in _TO_INTEGER:
        return to(Value(ir.call(_TO_INTEGER[round], exact)))
    if not to.is_float or (source.dtype.is_integer and source.dtype.bits == 64):
        raise error(f"T.cast cannot round {source.dtype} to {to} with {round!r}")
    if to == "float8_e8m0fnu":  # It has no sign, no zero and no infinity.
        size, (least, greatest) = ir.call("abs", exact), (ir.const(end, exact.dtype) for end in _finite_limits(to))
        exact = ir.select(size < least, least, ir.select(size > greatest, greatest, size))
    below, above = _neighbours(exact, to)
    if round == "rs":
        low, high = (ir.cast(each, exact.dtype) for each in (below, above))
        bits = ir.cast(ir.cast(values.integer(rbits, "`rbits`"), UINT32), FLOAT64)
        share = ir.cast(ir.binary("/", exact - low, high - low), FLOAT64)  # Either will do where the two are equal.
        whole = ir.const(2.0**32, FLOAT64)
        is_nearer = ir.equal(to(value).expr, above)  # No chance is in proportion to an infinite gap.
        goes_up = ir.select(ir.call("isfinite", high - low), share * whole + bits >= whole, is_nearer)
    else:
        goes_up = exact < ir.const(0, exact.dtype) if round == "rz" else ir.const(round == "rp")
    return Value(ir.select(goes_up, above, below), format_of(to))


def _neighbours(exact: Expr, to: values.dtype) -> tuple[Expr, Expr]:
    """The values of a float type next below and above. Both are `exact` itself if the type has that."""
    nearest, format = to(Value(exact)).expr, format_of(to)
    back = ir.cast(nearest, exact.dtype)

    def toward(sign: int) -> Expr:
        if format is None:
            end = ir.const(sign * (math.inf if to.bits > 8 else nearest.dtype.largest), nearest.dtype)
            return ir.call("nextafter", nearest, end)
        # The low bits of a format's codes count away from zero.
        outward = ir.select(exact < ir.const(0, exact.dtype), -sign, sign)
        is_last = ir.all_of([outward > 0, ir.call("abs", back) >= ir.const(format.limits[1], back.dtype)])
        return ir.select(is_last, nearest, ir.cast(format.decode(format.encode(nearest) + outward), nearest.dtype))

    return ir.select(back > exact, toward(-1), nearest), ir.select(back < exact, toward(1), nearest)


def Cast(dtype: Any, value: Any) -> Value:
    return cast(value, dtype)


def reinterpret(value: Any, dtype: Any) -> Value:
    """The bits of `value` as another type of the same width. The arguments may come in either order."""
    if isinstance(value, str) or is_dtype(value):
        value, dtype = dtype, value
    if dtype == "handle":  # An address.
        return cast(value, INT64)
    source, to = ir.as_expr(operand(value)), element_type(dtype)
    given = source.dtype
    if isinstance(value, Value) and value.format:  # Its code counts as a byte.
        source, given = ir.cast(value.format.encode(source), UINT8), value.dtype
    if format := format_of(dtype):
        if source.dtype.is_integer:
            return Value(ir.cast(format.decode(ir.cast(source, INT32) % 2**format.bits), to), format)
    elif source.dtype == to:
        return Value(source)
    elif source.dtype.bits == to.bits and BOOL not in (source.dtype, to):
        return Value(ir.Bitcast(source, to))
    raise error(f"T.reinterpret needs two numeric types of one width, not {given} and {values.dtype(dtype)}")


def infinity(dtype: Any) -> Value:
    if not element_type(dtype).is_float or element_type(dtype) == FLOAT8_E4M3 or format_of(dtype):
        raise error(f"{dtype} has no infinity", help="use T.max_value(dtype) or T.min_value(dtype)")
    return cast(float("inf"), dtype)


def _finite_limits(dtype: Any) -> tuple[float, float]:
    to, format = element_type(dtype), format_of(dtype)
    if format is not None:
        return format.limits
    return (torch.finfo(to.as_torch()).min, torch.finfo(to.as_torch()).max) if to.is_float else to.limits


def min_value(dtype: Any) -> Value:
    """The least finite value."""
    return cast(_finite_limits(dtype)[0], element_type(dtype))


def max_value(dtype: Any) -> Value:
    """The greatest finite value."""
    return cast(_finite_limits(dtype)[1], element_type(dtype))
