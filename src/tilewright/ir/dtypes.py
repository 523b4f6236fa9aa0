"""Element types, and the type that two operands promote to."""

import math
import sys
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    import torch

Kind = Literal["bool", "int", "uint", "float"]


class _Traits(NamedTuple):
    kind: Kind
    bits: int
    mantissa_bits: int = 0
    least_exponent: int = 0  # Of a normal number.
    largest: float = math.inf


_TRAITS = {
    "bool": _Traits("bool", 8),
    **{f"int{bits}": _Traits("int", bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": _Traits("uint", bits) for bits in (8, 16, 32, 64)},
    "float8_e4m3fn": _Traits("float", 8, 3, -6, 448.0),
    "float8_e5m2": _Traits("float", 8, 2, -14, 57344.0),
    "float16": _Traits("float", 16, 10, -14, 65504.0),
    "bfloat16": _Traits("float", 16, 7, -126, 2.0**128 - 2.0**120),
    "float32": _Traits("float", 32, 23, -126, 2.0**128 - 2.0**104),
    "float64": _Traits("float", 64, 52, -1022, sys.float_info.max),
}
NAMES = tuple(_TRAITS)
# Tensors of codes that the language unpacks by itself. The IR only moves their bytes.
_TRAITS |= {name: _Traits("uint", 8) for name in ("float4_e2m1fn_x2", "float8_e8m0fnu")}
STORED_NAMES = tuple(_TRAITS)


class DType(str):
    """An element type. It is equal to its name, which is one of `NAMES`."""

    __slots__ = ()

    @property
    def kind(self) -> Kind:
        return _TRAITS[self].kind

    @property
    def bits(self) -> int:
        return _TRAITS[self].bits

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def mantissa_bits(self) -> int:
        return _TRAITS[self].mantissa_bits

    @property
    def exponent_bias(self) -> int:
        return 1 - _TRAITS[self].least_exponent

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_narrow_float(self) -> bool:
        """Whether values are only stored in this type: each operation computes in float32 and rounds once."""
        return self.is_float and self.bits < 32

    @property
    def wide(self) -> "DType":
        """The type in which arithmetic on this one is done."""
        return FLOAT32 if self.is_narrow_float else self

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value, infinities included."""
        match self.kind:
            case "bool":
                return 0, 1
            case "int":
                return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
            case "uint":
                return 0, (1 << self.bits) - 1
        return -math.inf, math.inf

    def wrap(self, value: int) -> int:
        """The value of this integer type that has the low bits of `value`."""
        low = -(1 << self.bits - 1) if self.kind == "int" else 0
        return (value - low) % (1 << self.bits) + low

    def holds(self, low: float, high: float) -> bool:
        least, greatest = self.limits
        return least <= low and high <= greatest

    @property
    def largest(self) -> float:
        """The greatest finite value of this float type."""
        return _TRAITS[self].largest

    def round(self, value: float) -> float:
        """The nearest value of this float type, with ties to even. As in PyTorch, a narrow one goes through float32."""
        value = FLOAT32.round(value) if self.is_narrow_float else value
        if not math.isfinite(value) or abs(value) >= 2 * self.largest:
            return value * math.inf
        traits = _TRAITS[self]
        step = math.ldexp(1, max(math.frexp(value)[1] - 1, traits.least_exponent) - traits.mantissa_bits)
        rounded = round(abs(value) / step) * step
        return math.copysign(rounded if rounded <= traits.largest else math.inf, value)

    def as_torch(self) -> "torch.dtype":
        import torch  # Workers lower programs without it, and so start in a fraction of the time.

        dtype: torch.dtype = getattr(torch, self)
        return dtype


BOOL = DType("bool")
INT8, INT16, INT32, INT64 = (DType(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{bits}") for bits in (8, 16, 32, 64))
FLOAT8_E4M3, FLOAT8_E5M2 = DType("float8_e4m3fn"), DType("float8_e5m2")
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = DType("float16"), DType("bfloat16"), DType("float32"), DType("float64")


def promote(a: DType, b: DType) -> DType:
    """The type of `a + b`: a float beats an integer, then the wider wins, then the unsigned."""
    if a == b:
        return a
    if a.is_float and b.is_float and a.bits == b.bits:
        return FLOAT32
    return max(a, b, key=lambda dtype: (dtype.is_float, dtype.kind != "bool", dtype.bits, dtype.kind == "uint"))
