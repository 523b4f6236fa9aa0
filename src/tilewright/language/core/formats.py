"""The table of quantised formats: narrow codes that tensors store but that no arithmetic has.

A `Format` is a dtype of the language, such as int4 or e2m1. Its values are held in a wider type that represents them
exactly. A `WeightFormat` says how two matrices, of codes and of scales, make up a weight.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from tilewright.ir.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT16, UINT32, DType
from tilewright.ir.expr import (
    ZERO,
    Bitcast,
    Buffer,
    Expr,
    binary,
    call,
    cast,
    const,
    equal,
    minimum,
    select,
    total,
)
from tilewright.ir.pairs import BOTH_HALVES, fma, splat

Index: TypeAlias = Any  # An integer, an expression or a tensor.
Reader: TypeAlias = Callable[[Expr, Expr], Expr]
"""Gives an element of one of the matrices that a weight is stored as, wherever that lies: in a graph, or in a tile."""
Block: TypeAlias = tuple[Reader, Expr, Expr]
"""The scales, and the row and the group of one."""


@dataclass(frozen=True)
class Format:
    """Each word of `storage` packs codes of `bits`, the first in the low bits. A code is an int32 here."""

    name: str
    bits: int
    storage: DType
    value: DType
    limits: tuple[float, float]
    decode: Callable[[Expr], Expr] = field(repr=False)
    encode: Callable[[Expr], Expr] = field(repr=False)

    @property
    def per_word(self) -> int:
        return self.storage.bits // self.bits

    def rounded(self, value: Expr) -> Expr:
        return cast(self.decode(self.encode(value)), self.value)

    def code(self, word: Expr, place: Expr) -> Expr:
        return binary("&", binary(">>", cast(word, INT32), place * self.bits), 2**self.bits - 1)


def _unchanged(code: Expr) -> Expr:
    return code


def _signed_nibble(code: Expr) -> Expr:
    return binary("^", code, 8) - 8


def _low_nibble(value: Expr) -> Expr:
    return binary("&", cast(value, INT32), 15)


def _decode_e2m1(code: Expr) -> Expr:
    """In a float16's fields, the code's bits give its value over 2^14. It is named once, since conversions nest."""
    fields = binary("&", binary(">>", binary("<<", cast(code, INT32), 28), 19), 0x8E00)
    return cast(Bitcast(cast(fields, UINT16), FLOAT16), FLOAT32) * 2.0**14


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


DTYPE_FORMATS = {
    each.name: each
    for each in (
        Format("int4", 4, INT8, INT8, (-8, 7), _signed_nibble, _low_nibble),
        Format("uint4", 4, UINT8, UINT8, (0, 15), _unchanged, _low_nibble),
        Format("float4_e2m1fn", 4, DType("float4_e2m1fn_x2"), FLOAT16, (-6, 6), _decode_e2m1, _encode_e2m1),
        Format(
            "float8_e8m0fnu", 8, DType("float8_e8m0fnu"), FLOAT32, (2.0**-127, 2.0**127), _decode_e8m0, _encode_e8m0
        ),
    )
}

# The buffers that were declared with a format. Each has that format's `value` type.
DECLARED: WeakKeyDictionary[Buffer, Format] = WeakKeyDictionary()


def format_of(spelling: object) -> Format | None:
    return DTYPE_FORMATS.get(str(spelling).removeprefix("torch."))


def _small_integer(code: Expr) -> Expr:
    """As float32. GPUs convert integers slowly, so it becomes the low bits of 2^23."""
    return Bitcast(binary("|", code, 0x4B000000), FLOAT32) - 2.0**23


def _finite_exponent(byte: Expr) -> Expr:
    """e8m0 without its two special cases: no weight is NaN, and 2^-127 is as good as 0."""
    return Bitcast(binary("<<", cast(byte, INT32), 23), FLOAT32)


class _Kind(NamedTuple):
    bits: int
    storage: DType
    has_zeros: bool
    decode: Callable[[Expr], Expr] = _small_integer
    decode_scale: Callable[[Expr], Expr] = _unchanged


WEIGHT_KINDS = {
    "int8": _Kind(8, INT32, True),
    "int4": _Kind(4, INT32, True),
    "fp8": _Kind(8, FLOAT8_E4M3, False),
    "mxfp4": _Kind(4, INT32, False, _decode_e2m1, _finite_exponent),
}
LANES = 4  # That share a row of an operand of the tensor cores (PTX ISA, "Matrix fragments for mma.m16n8k16").


@dataclass(frozen=True)
class WeightFormat:
    """An (N, K) weight is `(code - zero) * scale`. Both of its matrices may have leading axes, such as one of experts.

    | kind       | codes                                 | a row of scales has, for each group                     |
    | int8, int4 | unsigned, in int32 (N, K / per_word)  | a scale and a zero point: floats, whole if 16-bit       |
    | fp8        | float8_e4m3fn (N, K)                  | a float32 scale                                         |
    | mxfp4      | e2m1, in int32 (N, K / 8)             | a uint8 scale, which is 2^(byte - 127)                  |

    A block of `rows` by `group` weights shares a scale. A `group` of 0 is all of K. The rows of both matrices are
    padded to multiples of 16 bytes, as TMA needs.
    With `fp8_activations`, a GEMM may round A to fp8 too.
    """

    kind: str
    group: int = 0
    rows: int = 1
    fp8_activations: bool = False

    def __str__(self) -> str:
        """As operators take it."""
        return f"{self.kind} {self.rows}x{self.group}" + " w8a8" * self.fp8_activations

    @staticmethod
    def parse(text: str) -> WeightFormat:
        kind, block, *flags = text.split()
        rows, group = map(int, block.split("x"))
        return WeightFormat(kind, group, rows, bool(flags))

    @property
    def bits(self) -> int:
        return WEIGHT_KINDS[self.kind].bits

    @property
    def storage(self) -> DType:
        return WEIGHT_KINDS[self.kind].storage

    @property
    def has_zeros(self) -> bool:
        return WEIGHT_KINDS[self.kind].has_zeros

    @property
    def per_word(self) -> int:
        return self.storage.bits // self.bits

    @property
    def per_group(self) -> int:
        """How many elements each group has in a row of scales."""
        return 1 + self.has_zeros

    @property
    def run(self) -> int:
        """How many codes along K are shuffled among themselves. They take 16 bytes."""
        return 128 // self.bits

    def place(self, k: Index) -> tuple[Index, Index]:
        """The word of a row that holds code `k`, and its lowest bit there.

        Words are in *fragment order*. Of every eight columns of a tensor core's operand, a lane holds a pair. So each
        lane has one word of a run, and a pair lies at the same place in both of its halves, where one mask finds it.
        """
        return k // self.run * LANES + k // 2 % LANES, k % 2 * 16 + k % self.run // 8 * self.bits

    def code(self, codes: Reader, n: Expr, k: Expr) -> Expr:
        """The number that weight (n, k) has before its zero point and scale, as float32."""
        if self.per_word == 1:
            return cast(codes(n, k), FLOAT32)
        word, bit = self.place(k)
        return cast(
            WEIGHT_KINDS[self.kind].decode(binary("&", binary(">>", codes(n, word), bit), 2**self.bits - 1)), FLOAT32
        )

    def scale(self, scales: Reader, row: Expr, group: Expr) -> Expr:
        """As float32. `row` is one of the scales, so `n // rows`."""
        return cast(WEIGHT_KINDS[self.kind].decode_scale(scales(row, group * self.per_group)), FLOAT32)

    def zero(self, scales: Reader, row: Expr, group: Expr) -> Expr:
        return cast(scales(row, 2 * group + 1), FLOAT32) if self.has_zeros else const(0, FLOAT32)

    def dequantize(self, stored: Sequence[Reader], n: Expr, k: Expr) -> Expr:
        """Element (n, k) of the weight, as float32."""
        codes, scales = stored
        return self._scaled(self.code(codes, n, k), (scales, n // self.rows, k // self.group if self.group else ZERO))

    def _scaled(self, code: Expr, block: Block) -> Expr:
        return (code - self.zero(*block) if self.has_zeros else code) * self.scale(*block)

    def widened(self, codes: Reader, n: Expr, k: Expr, block: Block, dtype: DType) -> Expr:
        """Element (n, k) for an operand of a GPU's tensor cores. Where it can, it works on both codes of a pair at
        once, at under two instructions for each weight. The scale is then rounded to `dtype` first."""
        scales, row, group = block
        scale, zero = (scales(row, group * self.per_group + part) for part in (0, self.per_group - 1))
        if self.per_word == 1 or dtype.bits != 16 or scale.dtype.bits > 16 or self.group % 2:
            return cast(self._scaled(self.code(codes, n, k), block), dtype)
        is_bf16, mantissa = dtype == BFLOAT16, dtype.mantissa_bits
        word, bit = self.place(k // 2 * 2)
        low = cast(bit % 8, UINT32)  # The upper nibble of a byte stays where it is, which saves a shift.
        mask = binary("<<", const((2**self.bits - 1) * BOTH_HALVES, UINT32), low)
        pair = binary("&", binary(">>", cast(codes(n, word), UINT32), bit // 8 * 8), mask)

        def lowered(power_of_two: float) -> Expr:
            """Divided by 2^`low`."""
            return splat(power_of_two, dtype) - low * (BOTH_HALVES << mantissa)

        if not self.has_zeros:  # The bits of e2m1 move to their places in the wider type, which has another bias.
            size, sign = (binary("<<", pair, shift - low) for shift in (mantissa - 1, 12))
            moved = pair * binary(">>", const(0x1040, UINT32), low) if is_bf16 else binary("|", size, sign)
            fields = const((0x8000 | 7 << mantissa - 1) * BOTH_HALVES, UINT32)
            pair = fma(dtype, binary("&", moved, fields), 2.0 ** (dtype.exponent_bias - 1))
            exponent = cast(scale, UINT32)
            scale = exponent * (BOTH_HALVES << mantissa) if is_bf16 else Bitcast(binary("<<", exponent, 23), FLOAT32)
        elif is_bf16:  # Read as a float, a byte is that many times 2^-133.
            pair = fma(dtype, pair, lowered(2.0**127), fma(dtype, zero, -(2.0**-6)))
            scale = fma(dtype, scale, 2.0**6)
        else:  # A byte becomes the low bits of 1024.
            offset = fma(dtype, zero, -1.0, lowered(-1024.0))
            pair = fma(dtype, binary("|", pair, splat(1024.0, dtype)), lowered(1.0), offset)
        return Bitcast(cast(binary(">>", fma(dtype, pair, scale), k % 2 * 16), UINT16), dtype)
