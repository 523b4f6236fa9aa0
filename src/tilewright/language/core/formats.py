"""The table of quantised formats: narrow codes that tensors store but that no arithmetic has.

A row without a `group` is a dtype of the language, such as int4 or e2m1. Its values are held in a wider type that
represents them exactly. A row with one is a format of weights, whose codes share scales and zero points.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias
from weakref import WeakKeyDictionary

from tilewright.ir.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from tilewright.ir.expr import Bitcast, Buffer, Expr, binary, call, cast, const, equal, minimum, select, total

Reader: TypeAlias = Callable[[Expr, Expr], Expr]
"""Gives an element of one of the matrices that a weight is stored as, wherever that lies: in a graph, or in a tile."""


@dataclass(frozen=True)
class Format:
    """Each word of `storage` packs codes of `bits`, the first in the low bits. A code is an int32 here.

    In a format of weights, `group` neighbouring codes along K share a scale, and `dequantizer` says how the stored
    matrices make up the weight.
    """

    name: str
    bits: int
    storage: DType
    value: DType
    limits: tuple[float, float]
    decode: Callable[[Expr], Expr] = field(repr=False)
    encode: Callable[[Expr], Expr] = field(repr=False)
    group: int = 0
    dequantizer: Callable[[Format, Sequence[Reader], Expr, Expr], Expr] | None = field(default=None, repr=False)

    @property
    def per_word(self) -> int:
        return self.storage.bits // self.bits

    def rounded(self, value: Expr) -> Expr:
        return cast(self.decode(self.encode(value)), self.value)

    def code(self, word: Expr, place: Expr) -> Expr:
        return binary("&", binary(">>", cast(word, INT32), place * self.bits), 2**self.bits - 1)

    def dequantize(self, stored: Sequence[Reader], n: Expr, k: Expr) -> Expr:
        """Element (n, k) of the (N, K) weight, as float32."""
        assert self.dequantizer is not None, f"{self.name} is no format of weights"
        return self.dequantizer(self, stored, n, k)


def _unsigned(code: Expr) -> Expr:
    return code


def _signed_nibble(code: Expr) -> Expr:
    return binary("^", code, 8) - 8


def _low_byte(value: Expr) -> Expr:
    return binary("&", cast(value, INT32), 255)


def _low_nibble(value: Expr) -> Expr:
    return binary("&", cast(value, INT32), 15)


def _decode_e2m1(code: Expr) -> Expr:
    size = cast(code % 8, FLOAT32)
    magnitude = select(size < 4.0, size * 0.5, select(size < 7.0, size - 2.0, 6.0))
    return select(code < 8, magnitude, call("neg", magnitude))


def _encode_e2m1(value: Expr) -> Expr:
    """Rounds to the nearest even code, and saturates."""
    wide = cast(value, FLOAT32)
    size, midpoints = call("abs", wide), (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
    passed = (size >= midpoint if code % 2 else size > midpoint for code, midpoint in enumerate(midpoints))
    return total(cast(each, INT32) for each in passed) + select(Bitcast(wide, INT32) < 0, 8, 0)


def _decode_e8m0(code: Expr) -> Expr:
    special = select(equal(code, 0), 2.0**-127, const(float("nan")))
    return select(equal(code % 255, 0), special, Bitcast(binary("<<", code, 23), FLOAT32))


def _encode_e8m0(value: Expr) -> Expr:
    """Rounds the exponent by the first bit of the mantissa, as PyTorch does."""
    bits = Bitcast(call("abs", cast(value, FLOAT32)), INT32)
    return select(bits <= 1 << 22, 0, minimum((binary(">>", bits, 22) + 1) // 2, 255))


def _affine(format: Format, stored: Sequence[Reader], n: Expr, k: Expr) -> Expr:
    """`code * scale + zero`. The packed weights are (N, K / per_word). In the second matrix, row n has a scale and
    then a zero point for each group. The zero point is a float: the value of code 0."""
    packed, scales_and_zeros = stored
    code = format.code(packed(n, k // format.per_word), k % format.per_word)
    scale, zero = (cast(scales_and_zeros(n, k // format.group * 2 + part), FLOAT32) for part in range(2))
    return cast(format.decode(code), FLOAT32) * scale + zero


FORMATS = {
    each.name: each
    for each in (
        Format("int4", 4, INT8, INT8, (-8, 7), _signed_nibble, _low_nibble),
        Format("uint4", 4, UINT8, UINT8, (0, 15), _unsigned, _low_nibble),
        Format("float4_e2m1fn", 4, DType("float4_e2m1fn_x2"), FLOAT16, (-6, 6), _decode_e2m1, _encode_e2m1),
        Format(
            "float8_e8m0fnu", 8, DType("float8_e8m0fnu"), FLOAT32, (2.0**-127, 2.0**127), _decode_e8m0, _encode_e8m0
        ),
        Format("affine_uint4", 4, INT32, UINT8, (0, 15), _unsigned, _low_nibble, 128, _affine),
        Format("affine_uint8", 8, INT32, UINT8, (0, 255), _unsigned, _low_byte, 128, _affine),
    )
}
DTYPE_FORMATS = {name: each for name, each in FORMATS.items() if not each.group}

# The buffers that were declared with a format. Each has that format's `value` type.
DECLARED: WeakKeyDictionary[Buffer, Format] = WeakKeyDictionary()


def format_of(spelling: object) -> Format | None:
    return DTYPE_FORMATS.get(str(spelling).removeprefix("torch."))


def affine_format(bits: int, group: int) -> Format:
    """The format that `tw.accelerate(weights=...)` packs to."""
    return replace(FORMATS[f"affine_uint{bits}"], group=group)
