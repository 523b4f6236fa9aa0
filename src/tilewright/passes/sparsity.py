"""What the metadata of a sparse GEMM means: the dense GEMM that equals it, and the words that the tensor cores take.

A row of metadata is a sequence of nibbles, lowest first. A nibble covers 4 columns of the dense A, and holds the places
of the 2 that are kept. In float32 it covers 2 columns, and is 4 to keep the first or 14 to keep the second.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from tilewright.ir.dtypes import FLOAT32, UINT32, DType
from tilewright.ir.expr import Expr, Load, Operator, Var, all_of, binary, cast, const, equal, on_chip, select
from tilewright.ir.loops import over
from tilewright.ir.simplify import simplify
from tilewright.ir.stmt import Block, Gemm, Let, Region, Store

_EACH_NIBBLE = 0x11111111
FIRST_PLACES = const(4 * _EACH_NIBBLE, UINT32)  # Valid metadata for every type.


def _word(op: Operator, a: Expr, b: Expr | int) -> Expr:
    return binary(op, a, const(b, UINT32) if isinstance(b, int) else cast(b, UINT32))


def bits_of(metadata: Region, row: Expr, index: Expr, width: int) -> Expr:
    """Field `index` of a row that is cut into fields of `width` bits. Past the region's end the bits are 0."""
    size = metadata.buffer.dtype.bits

    def element(column: Expr) -> Expr:
        exists = all_of([row < metadata.shape[0], column < metadata.shape[1]])
        value = cast(Load(metadata.buffer, metadata.element((row, column))), UINT32)
        return select(exists, _word("&", value, 2**size - 1), const(0, UINT32))

    if width < size:
        fields = size // width
        return _word("&", _word(">>", element(index // fields), index % fields * width), 2**width - 1)
    parts = (_word("<<", element(index * (width // size) + part), part * size) for part in range(width // size))
    return reduce(partial(_word, "|"), parts)


def made_valid(nibbles: Expr, dtype: DType) -> Expr:
    """The tensor cores' result is undefined for a nibble that names one place twice, as the zeros past a tensor's edge
    do. So its second place moves to the neighbouring column. In float32 the top bit decides."""
    if dtype == FLOAT32:
        second = _word("&", nibbles, 8 * _EACH_NIBBLE)
        return _word("|", _word("|", second, _word(">>", second, 2)), FIRST_PLACES)
    differences = _word("^", nibbles, _word("<<", nibbles, 2))
    differs = _word("&", _word("|", differences, _word(">>", differences, 1)), FIRST_PLACES)
    return _word("^", nibbles, _word("^", differs, FIRST_PLACES))


def as_dense(op: Gemm) -> Block:
    """The general lowering: A is expanded into a fragment."""
    metadata, dtype = op.metadata, op.a.buffer.dtype
    assert metadata is not None
    dense = on_chip(f"{op.a.buffer.name}_dense", (op.a.sizes[0], op.b.sizes[0]), dtype, "fragment", op.span)
    kept = 1 if dtype == FLOAT32 else 2

    def expand(position: Sequence[Expr]) -> Block:
        row, group, place = position[0], position[1] // (2 * kept), position[1] % (2 * kept)
        nibble = Let(Var("nibble", UINT32), simplify(made_valid(bits_of(metadata, row, group, 4), dtype)), span=op.span)
        value: Expr = const(0, dtype)
        for index, shift in enumerate((3,) if kept == 1 else (0, 2)):
            own = _word("&", _word(">>", nibble.var, shift), 2 * kept - 1)
            element = Load(op.a.buffer, op.a.element((row, group * kept + index)))
            value = select(equal(own, cast(place, UINT32)), element, value)
        return nibble, Store(dense, tuple(position), simplify(value), span=op.span)

    return over(dense.shape, expand, op.span), replace(op, a=Region.whole(dense), metadata=None)
