"""The one table of scalar functions. The language, and every back end, read it."""

from dataclasses import dataclass
from functools import partial
from typing import Literal


@dataclass(frozen=True, slots=True)
class Function:
    """A scalar function whose operands all have one type.

    A function on floats takes every float type: the narrow ones compute in float32 and round once, unless it
    `takes_narrow` itself. `c` is its C++ name, overloaded for the other types, and `header` what must be included for
    that. `coarse` names a cheaper function for the GPU, whose relative error is small enough for a result that is
    then rounded to 16 bits. One that `is_approximate` takes that form wherever it computes in float32. For
    cost models, its cheapest form on a GPU takes as long as so many `instructions`.
    """

    c: str
    arity: int = 1
    takes: Literal["float", "integer", "number", "bool"] = "float"
    gives_bool: bool = False
    coarse: str | None = None
    takes_narrow: bool = False
    header: str | None = None
    is_approximate: bool = False
    instructions: int = 1


_FROM_LIBM = (
    "log", "log2", "log10", "log1p", "expm1", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh",
    "erf", "erfc", "lgamma", "logb", "exp10",
)  # fmt: skip
_TO_WHOLE_NUMBERS = ("floor", "ceil", "trunc", "nearbyint", "round")
_SFU, _LIBM = 8, 30  # The special-function unit has an eighth of the FMAs' rate.
_WITH_COARSE_FORM = {
    **dict.fromkeys(("exp", "exp2", "tanh", "sqrt", "rsqrt"), _SFU),
    **dict.fromkeys(("sin", "cos", "sigmoid"), 2 * _SFU),
}

FUNCTIONS: dict[str, Function] = {
    **{name: Function(f"tw::{name}", instructions=_LIBM) for name in _FROM_LIBM},
    **{name: Function(f"tw::{name}", instructions=_SFU) for name in _TO_WHOLE_NUMBERS},
    **{name: Function(f"tw::{name}", coarse=f"coarse_{name}", instructions=n) for name, n in _WITH_COARSE_FORM.items()},
    **{name: Function(f"tw::{name}", 2, instructions=_LIBM) for name in ("pow", "atan2", "fmod", "hypot")},
    **{name: Function(f"tw::{name}", 2) for name in ("copysign", "ldexp")},
    "nextafter": Function("tw::nextafter", 2, takes_narrow=True),
    **{name: Function(f"tw::{name}", gives_bool=True) for name in ("isnan", "isinf", "isfinite")},
    **{name: Function(f"tw::{name}", takes="integer") for name in ("popcount", "clz")},
    **{name: Function(f"tw::{name}", 2, takes="integer") for name in ("ipow", "gcd")},
    # On the two 16-bit floats of each uint32 at once.
    **{f"fma_{name}x2": Function(f"tw::fma_pairs<{name}>", 3, takes="integer") for name in ("f16", "bf16")},
    "mask_or": Function("tw::mask_or", 3, takes="integer"),  # `a & b | c` of uint32, in one instruction.
    "widen_e4m3x2": Function("tw::decode_e4m3_pair", takes="integer"),  # The low two bytes, to a pair of float16.
    "philox": Function("tw::philox", 4, takes="integer", instructions=_LIBM),
    "fast_sigmoid": Function("tw::sigmoid", coarse="coarse_sigmoid", is_approximate=True, instructions=2 * _SFU),
    "fast_exp": Function("tw::exp", coarse="coarse_exp", is_approximate=True, instructions=_SFU),
    "fma": Function("tw::fma", 3),
    "abs": Function("tw::abs", takes="number"),
    "neg": Function("-", takes="number"),
    "invert": Function("~", takes="integer"),
    "not": Function("!", takes="bool"),
}

# The CUDA back end alone introduces these.
COARSE_FUNCTIONS: dict[str, Function] = {
    **{f"coarse_{name}": Function(f"tw::coarse::{name}") for name in _WITH_COARSE_FORM},
    "coarse_divide": Function("tw::coarse::divide", 2, instructions=_SFU),
    "quotient": Function("tw::quotient", 2, takes="integer"),
    "round_to_tf32": Function("tw::round_to_tf32"),
    "multiply_toward_zero": Function("tw::multiply_toward_zero", 2),
}

ROUNDING_MODES = {"rn": "NEAREST", "rz": "TO_ZERO", "ru": "UP", "rd": "DOWN"}
ROUNDED_OPERATIONS = {"add": 2, "sub": 2, "mul": 2, "fdiv": 2, "fmaf": 3, "frcp": 1, "fsqrt": 1}  # With their arities.
_exactly_rounded = partial(Function, takes_narrow=True, header="rounding.h")
ROUNDED_FUNCTIONS: dict[str, Function] = {
    **{
        f"ieee_{name}_{mode}": _exactly_rounded(f"tw::ieee::{name}<tw::ieee::{c_mode}>", arity)
        for name, arity in ROUNDED_OPERATIONS.items()
        for mode, c_mode in ROUNDING_MODES.items()
    },
    "ieee_frsqrt": _exactly_rounded("tw::ieee::frsqrt"),
}


def function(name: str) -> Function:
    return FUNCTIONS.get(name) or COARSE_FUNCTIONS.get(name) or ROUNDED_FUNCTIONS[name]
