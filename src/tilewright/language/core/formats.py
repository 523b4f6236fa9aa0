"""Types that tensors store but that no arithmetic has: the 4-bit types, and the 8-bit scale that is all exponent.

A value of such a type is held in a wider one that represents it exactly. Only tensors hold the codes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tilewright.ir.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from tilewright.ir.expr import Bitcast, Buffer, Expr, binary, call, cast, const, equal, minimum, select, total


@dataclass(frozen=True)
class Format:
    """A tensor of `storage` packs codes of `bits`, the first in the low bits. A code is an int32 here."""

    name: str
    bits: int
    storage: DType
    value: DType
    limits: tuple[float, float]
    decode: Callable[[Expr], Expr]
    encode: Callable[[Expr], Expr]

    def rounded(self, value: Expr) -> Expr:
        return cast(self.decode(self.encode(value)), self.value)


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


FORMATS = {
    each.name: each
    for each in (
        Format("int4", 4, INT8, INT8, (-8, 7), lambda code: binary("^", code, 8) - 8, _low_nibble),
        Format("uint4", 4, UINT8, UINT8, (0, 15), lambda code: code, _low_nibble),
        Format("float4_e2m1fn", 4, DType("float4_e2m1fn_x2"), FLOAT16, (-6, 6), _decode_e2m1, _encode_e2m1),
        Format(
            "float8_e8m0fnu", 8, DType("float8_e8m0fnu"), FLOAT32, (2.0**-127, 2.0**127), _decode_e8m0, _encode_e8m0
        ),
    )
}

# The buffers that were declared with a format. Each has that format's `value` type.
DECLARED: WeakKeyDictionary[Buffer, Format] = WeakKeyDictionary()


def format_of(spelling: object) -> Format | None:
    return FORMATS.get(str(spelling).removeprefix("torch."))
