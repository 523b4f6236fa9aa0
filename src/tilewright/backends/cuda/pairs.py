"""Rewrites the arithmetic of two neighbouring 16-bit floats as that of one pair. Dequantising is made of such pairs.

A sum or a product of two such floats rounds to the same value whether or not it passes through float32.
"""

from tilewright.ir.dtypes import BFLOAT16, FLOAT16, INT32, UINT32, DType
from tilewright.ir.expr import ZERO, Binary, Bitcast, Cast, Const, Expr, binary, call, cast, const, is_const
from tilewright.ir.pairs import BOTH_HALVES, fma, splat
from tilewright.ir.simplify import bounds, may_wrap, simplify

SIGN = 0x8000


def _are_small(dtype: DType, *values: Expr) -> bool:
    """Whether they are integers whose range, with 0, fits in the mantissa."""
    ends = [0, *(end for value in values for end in bounds(value))]
    return all(value.dtype.is_integer for value in values) and max(ends) - min(ends) < 1 << dtype.mantissa_bits


def is_unpacked(value: Expr) -> bool:
    """Whether a value is arithmetic on half of a word or on a small integer, and so may gain from being paired."""
    match value:
        case Bitcast(Cast(Binary(">>"), half)):
            return half.bits == 16
        case Cast(integer) if value.dtype in (FLOAT16, BFLOAT16):
            return _are_small(value.dtype, integer)
        case Binary("+" | "-" | "*", a, b) if value.dtype in (FLOAT16, BFLOAT16):
            return is_unpacked(a) or is_unpacked(b)
    return False


def _shifted(value: Expr) -> tuple[Expr, Expr]:
    """`(word, shift)` for `word >> shift`, however the simplifier has spelled that."""
    match value:
        case Binary(">>", word, shift):
            return word, simplify(cast(shift, INT32))
        case Binary("//", word, Const(by)) if by > 0 and int(by).bit_count() == 1:
            return word, const(int(by).bit_length() - 1)
    return value, ZERO


def _fields(low: Expr, high: Expr) -> tuple[Expr, Expr, int] | None:
    """`(word, shift, mask)` if these are the bit fields at one place in both halves of a word."""
    match low, high:
        case Cast(a), Cast(b) if not (may_wrap(low) or may_wrap(high)):
            return _fields(a, b)
        case Binary("&" | "%" as op, a, Const(by) as b), Binary(other_op, c, d) if (op, b) == (other_op, d) and by > 0:
            (word, shift), (other_word, other_shift) = _shifted(a), _shifted(c)
            mask, (least, most) = int(by) - (op == "%"), bounds(shift)
            is_field = mask & (mask + 1) == 0 and least >= 0 and most + mask.bit_length() <= 16
            are_opposite = word is other_word and is_const(simplify(other_shift - shift), 16)
            if is_field and are_opposite and word.dtype.bits == 32:
                return cast(word, UINT32), shift, mask
    return None


def _converted(low: Expr, high: Expr, dtype: DType) -> Expr:
    """GPUs convert integers slowly. So each becomes the mantissa of a power of two, which is then subtracted."""
    mantissa, least = dtype.mantissa_bits, int(min(bounds(low)[0], bounds(high)[0], 0))
    low, high = (simplify(cast(each, INT32) - least) for each in (low, high))
    word, shift, mask = _fields(low, high) or (cast(low + high * 2**16, UINT32), ZERO, 2**mantissa - 1)
    place = simplify(shift % 8)  # Where the mantissa has room, the fields of one byte share a shift.
    place = place if bounds(place)[1] + max(mask, -least).bit_length() <= mantissa else ZERO
    power = (dtype.exponent_bias + mantissa - place) * 2**mantissa  # Its bit at `place` is worth 1.
    masks, powers, offsets = (
        cast(each, UINT32) * BOTH_HALVES
        for each in (binary("<<", mask, place), power, SIGN + power + binary("<<", -least, place))
    )
    biased = call("mask_or", binary(">>", word, simplify(shift - place)), masks, powers)
    return fma(dtype, biased, const(1, dtype), offsets)


def paired(low: Expr, high: Expr) -> Expr | None:
    """A word with both values, if that needs no load of two neighbours from memory, which a vector does better."""
    dtype = low.dtype
    match low, high:
        case Bitcast(Cast(a, half)), Bitcast(Cast(b)) if half.is_integer:
            (word, shift), (other_word, other_shift) = _shifted(a), _shifted(b)
            if word is other_word and word.dtype.bits == 32 and is_const(shift, 0) and is_const(other_shift, 16):
                return word
        case Cast(a), Cast(b) if is_unpacked(low) and _are_small(dtype, a, b):
            return _converted(a, b, dtype)
        case Binary(op, a, b), Binary(other_op, c, d) if op == other_op and is_unpacked(low):
            if (x := paired(a, c)) is None or (y := paired(b, d)) is None:
                return None
            if op == "*":
                return fma(dtype, x, y, const(-0.0, dtype))
            return fma(dtype, y, const(1 if op == "+" else -1, dtype), x)
    return splat(low, dtype) if low is high else None
