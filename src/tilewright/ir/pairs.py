"""Arithmetic on *pairs*: two float16 or bfloat16 numbers in the halves of one 32-bit word."""

import struct

from tilewright.ir.dtypes import BFLOAT16, UINT16, UINT32, DType
from tilewright.ir.expr import Bitcast, Expr, call, cast, const

BOTH_HALVES = 0x10001  # Times 16 bits, it puts them in both halves.


def splat(value: Expr | float, dtype: DType) -> Expr:
    """The pair with that float in both halves."""
    if isinstance(value, Expr):
        return cast(Bitcast(cast(value, dtype), UINT16), UINT32) * BOTH_HALVES
    value = dtype.round(value)
    bits = struct.pack("<f", value)[2:] if dtype == BFLOAT16 else struct.pack("<e", value)
    return const(int.from_bytes(bits, "little") * BOTH_HALVES, UINT32)


def fma(dtype: DType, a: Expr, b: Expr | float, c: Expr | float = -0.0) -> Expr:
    """`a * b + c` in each half. An integer operand is a pair, and a float stands in both halves."""
    pairs = (each if isinstance(each, Expr) and each.dtype.is_integer else splat(each, dtype) for each in (a, b, c))
    return call("fma_bf16x2" if dtype == BFLOAT16 else "fma_f16x2", *pairs)
