"""Element types, and the type that two operands promote to."""

import math
from typing import Literal, NamedTuple

import torch

Kind = Literal["bool", "int", "uint", "float"]


class _Traits(NamedTuple):
    kind: Kind
    bits: int
    torch: torch.dtype


_TRAITS = {
    "bool": _Traits("bool", 8, torch.bool),
    **{f"int{bits}": _Traits("int", bits, getattr(torch, f"int{bits}")) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": _Traits("uint", bits, getattr(torch, f"uint{bits}")) for bits in (8, 16, 32, 64)},
    "float8_e4m3fn": _Traits("float", 8, torch.float8_e4m3fn),
    "float8_e5m2": _Traits("float", 8, torch.float8_e5m2),
    "float16": _Traits("float", 16, torch.float16),
    "bfloat16": _Traits("float", 16, torch.bfloat16),
    "float32": _Traits("float", 32, torch.float32),
    "float64": _Traits("float", 64, torch.float64),
}
NAMES = tuple(_TRAITS)
# Tensors of codes that the language unpacks by itself. The IR only moves their bytes.
_TRAITS |= {name: _Traits("uint", 8, getattr(torch, name)) for name in ("float4_e2m1fn_x2", "float8_e8m0fnu")}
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

    def as_torch(self) -> torch.dtype:
        return _TRAITS[self].torch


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
