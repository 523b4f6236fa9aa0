"""What the metadata of a sparse GEMM means: the dense GEMM that equals it, and the words that the tensor cores take.

A row of metadata is a sequence of nibbles, lowest first. A nibble covers 4 columns of the dense A, and holds the places
of the 2 that are kept. In float32 it covers 2 columns, and is 4 to keep the first or 14 to keep the second.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

from tilewright.ir.dtypes import BOOL, FLOAT32, INT32, UINT32, DType
from tilewright.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Load,
    Operator,
    Var,
    all_of,
    binary,
    call,
    cast,
    const,
    equal,
    on_chip,
    select,
)
from tilewright.ir.loops import guarded, over, read, write
from tilewright.ir.simplify import counter, simplify
from tilewright.ir.stmt import Block, For, Gemm, If, Let, Region, Stmt, Store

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


def _kept_in_group(op: Gemm) -> int:
    return 1 if op.a.buffer.dtype == FLOAT32 else 2


def _nibble(op: Gemm, row: Expr, group: Expr) -> Let:
    assert op.metadata is not None
    nibble = made_valid(bits_of(op.metadata, row, group, 4), op.a.buffer.dtype)
    return Let(Var("nibble", UINT32), simplify(nibble), span=op.span)


def _kept(op: Gemm, row: Expr, group: Expr, nibble: Var) -> Iterator[tuple[Expr, Expr]]:
    """Each element that a group keeps: its place there, and its value."""
    kept = _kept_in_group(op)
    for index, shift in enumerate((3,) if kept == 1 else (0, 2)):
        place = cast(_word("&", _word(">>", nibble, shift), 2 * kept - 1), INT32)
        yield place, Load(op.a.buffer, op.a.element((row, group * kept + index)))


def _expanded(op: Gemm) -> Block:
    """A dense GEMM, with zeros for the elements of A that are not kept."""
    dtype, width = op.a.buffer.dtype, 2 * _kept_in_group(op)
    dense = on_chip(f"{op.a.buffer.name}_dense", (op.a.sizes[0], op.b.sizes[0]), dtype, "fragment", op.span)

    def expand(position: Sequence[Expr]) -> Block:
        row, group = position[0], position[1] // width
        nibble = _nibble(op, row, group)
        value: Expr = const(0, dtype)
        for place, element in _kept(op, row, group, nibble.var):
            value = select(equal(place, position[1] % width), element, value)
        return nibble, Store(dense, tuple(position), simplify(value), span=op.span)

    return over(dense.shape, expand, op.span), replace(op, a=Region.whole(dense), metadata=None)


def _term_by_term(op: Gemm) -> Stmt:
    """The GEMM by scalar arithmetic, which touches only the rows of B that kept elements meet."""
    width, total = 2 * _kept_in_group(op), on_chip("total", (), FLOAT32, "local", op.span)
    group, groups = counter("group", op.b.sizes[0] // width), const(op.b.sizes[0] // width)

    def element(position: Sequence[Expr]) -> Block:
        row, column = position
        nibble = _nibble(op, row, group)
        value: Expr = total[()]
        for place, kept in _kept(op, row, group, nibble.var):
            value += cast(kept, FLOAT32) * cast(read(op.b, (group * width + place, column)), FLOAT32)
        start = select(op.accumulate, cast(read(op.dst, position), FLOAT32), const(0, FLOAT32))
        steps = For(group, groups, (nibble, Store(total, (), value, span=op.span)), span=op.span)
        return Store(total, (), start, span=op.span), steps, *write(op.dst, position, total[()], op.span)

    return over(op.dst.shape, element, op.span)


def as_dense(op: Gemm) -> Block:
    """The general lowering. The zeros of an expanded A would turn an infinity or a NaN of B into a NaN where the sparse
    instruction ignores it, so a tile of B that has one goes term by term."""
    if not op.b.buffer.dtype.is_float:
        return _expanded(op)
    span, flag = op.span, on_chip(f"{op.b.buffer.name}_finite", (1,), INT32, "shared", op.span)
    is_finite = Let(Var("is_finite", BOOL), equal(flag[ZERO], 1), span=span)

    def inspect(position: Sequence[Expr]) -> Block:
        is_special = call("not", call("isfinite", cast(read(op.b, position), FLOAT32)))
        return guarded(is_special, [Store(flag, (ZERO,), ZERO, span=span)], span)

    return (
        over([1], lambda _: (Store(flag, (ZERO,), ONE, span=span),), span),
        over(op.b.shape, inspect, span),
        is_finite,
        If(is_finite.var, _expanded(op), (_term_by_term(op),), span=span),
    )
