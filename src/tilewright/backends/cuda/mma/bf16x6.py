"""BF16x6: an exact float32 GEMM as six bfloat16 GEMMs on the tensor cores.

A float32 is exactly `high + middle / 2^8 + low / 2^16`, with three bfloat16 pieces. The scales keep the small pieces
from underflowing, so denormals are split exactly too. Of the nine products of pieces, the three smallest are left out,
which is like changing an operand by less than its last place. The tensor cores truncate their sums, so they add only
`CHUNK` terms, smallest products first, and ordinary additions round those partial sums into the accumulator.

That is more accurate than one chain of FMAs over 256 terms or more. The *fine* form is for where cuBLAS has shorter
chains: each instruction on the high pieces starts afresh, so that no sum is truncated twice.

The scaled pieces can overflow where the operands' own products do not, and an infinity turns its pieces into NaNs.
Either leaves a sum that is not finite. So such a sum is never used: it is found again by float32 arithmetic.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import NamedTuple

from tilewright.backends.cuda.chips import Chip, Feature
from tilewright.backends.cuda.resources import SPARE_REGISTERS, consumer_register_limit
from tilewright.errors import Span
from tilewright.ir.dtypes import BFLOAT16, BOOL, FLOAT32, UINT32
from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Bitcast,
    Buffer,
    Expr,
    Extern,
    Scope,
    Var,
    binary,
    call,
    cast,
    const,
    equal,
    exprs,
    on_chip,
    select,
)
from tilewright.ir.loops import over, read, write
from tilewright.ir.program import WARP
from tilewright.ir.simplify import counter, negated, simplify
from tilewright.ir.stmt import Block, For, Gemm, If, Let, Reduce, Region, Stmt, Store
from tilewright.passes.machine import WordCopy

NEVER, FINE = 0, 2  # Values of the setting, whose default is between them.
PRODUCTS = 6
CHUNK = 64  # With more, the error of a short GEMM would exceed that of FMAs.
K_UNIT = 16
SCALE = 256.0
PROBES = 4  # Independent sums of a thread's results, by which it sees whether all are finite.
HIGH_BITS = 0xFFFF0000  # Those of a float32 that a bfloat16 has.
# Truncating a product with this rounds to about the nearest bfloat16, but never up to infinity.
ROUNDER = 1 + 2**-8.5
# Which pieces of A and of B multiply, by falling scale.
LEVELS = (((2, 0), (0, 2), (1, 1)), ((1, 0), (0, 1)), ((0, 0),))


def pays(chip: Chip) -> bool:
    """Whether six bfloat16 products are clearly faster than one FMA. They are not on consumer chips."""
    rate = chip.rates.tensor_bytes / BFLOAT16.bytes * chip.has(Feature.BF16)
    return rate / PRODUCTS >= 2 * chip.rates.scalar_multiply_adds


def registers(threads: int, m: int, n: int, chunk: int, is_fine: bool = False) -> int:
    """A thread's share of the accumulators, and of the pieces of A."""
    return ((2 + is_fine) * m * n + 3 * m * chunk // 2) // threads


def shared_bytes(n: int, k: int) -> int:
    """For the pieces of B."""
    return 3 * n * k * BFLOAT16.bytes


def chunk_for(op: Gemm, chip: Chip, threads: int, is_fine: bool) -> int | None:
    """How much of K the tensor cores sum at a time, if the GEMM suits them."""
    (m, n), k = op.dst.sizes, op.a.sizes[1]
    if threads % WARP or k % K_UNIT or not pays(chip):
        return None
    room, chunks = consumer_register_limit(chip, threads) - SPARE_REGISTERS, range(CHUNK, 0, -K_UNIT)
    return next((each for each in chunks if k % each == 0 and registers(threads, m, n, each, is_fine) <= room), None)


def _truncated(value: Expr) -> Expr:
    return Bitcast(binary("&", Bitcast(value, UINT32), const(HIGH_BITS, UINT32)), FLOAT32)


def _split(source: Region, pieces: Sequence[Region], span: Span | None) -> Stmt:
    """An infinity or a NaN stays in the high piece, and makes the others NaN."""

    def element(position: Sequence[Expr]) -> Block:
        whole, high, rest, middle = (Var(name, FLOAT32) for name in ("whole", "high", "rest", "middle"))
        names = (
            Let(whole, read(source, position), span=span),
            Let(high, _truncated(call("multiply_toward_zero", whole, const(ROUNDER, FLOAT32))), span=span),
            Let(rest, (whole - high) * SCALE, span=span),
            Let(middle, _truncated(rest), span=span),
        )
        pairs = zip(pieces, (high, middle, (rest - middle) * SCALE), strict=True)
        return *names, *(stmt for piece, value in pairs for stmt in write(piece, position, value, span))

    return over(source.shape, element, span)


def _pieces_of(operand: Region, shape: Sequence[int], scope: Scope, span: Span | None) -> list[Region]:
    names = (f"{operand.buffer.name}_{each}" for each in ("high", "middle", "low"))
    return [Region.whole(on_chip(name, shape, BFLOAT16, scope, span)) for name in names]


def _transposed(tile: Region) -> Region:
    return replace(tile, axes=tile.axes[::-1], shape=tile.shape[::-1])


def _along_k(tile: Region, k_axis: int, first: int, length: int) -> Region:
    corner, shape = [0, 0], list(tile.sizes)
    corner[k_axis], shape[k_axis] = first, length
    return replace(tile, starts=tuple(map(simplify, tile.element(corner))), shape=exprs(shape))


def _joined(pieces: Sequence[Region], position: Sequence[Expr]) -> Expr:
    """The inverse of `_split`."""
    high, middle, low = (cast(read(each, position), FLOAT32) for each in pieces)
    return select(call("isfinite", high), high + (middle + low * (1 / SCALE)) * (1 / SCALE), high)


def _redone_unless_finite(part: Region, a: Sequence[Region], b: Sequence[Region], scratch: Sequence[Region]) -> Block:
    """A warp holds whole rows of A, so it can redo its own sums, a column at a time, and waits for no other warp."""
    terms, *copies = scratch
    (m, n), name, span = part.sizes, part.buffer.name, part.buffer.span
    probes, column = on_chip(f"{name}_probes", (PROBES,), FLOAT32, "local", span), counter("column", n)
    sums, slots = Region.whole(on_chip(f"{name}_column", (m,), FLOAT32, "fragment", span)), exprs(range(PROBES))

    def probe(at: Sequence[Expr]) -> Block:
        slot = at[0] // 8 % 2 * 2 + at[1] % 2
        return (Store(probes, (slot,), probes[slot] + read(part, at), span=span),)

    redo = (
        over(terms.shape, lambda at: write(terms, at, _joined(copies, at) * _joined(b, (at[1], column)), span), span),
        Reduce(sums, terms, 1, "+", span=span),
        over(part.shape, lambda at: write(part, at, select(equal(at[1], column), read(sums, at[:1]), read(part, at)))),
    )
    are_finite = Var("are_finite", BOOL)
    vote = Extern("tw::all_lanes", (call("isfinite", reduce(add, (probes[slot] for slot in slots))),), BOOL)
    return (
        *(Store(probes, (slot,), const(0, FLOAT32), span=span) for slot in slots),
        over(part.shape, probe, span),
        Let(are_finite, vote, span=span),
        If(negated(are_finite), (*map(WordCopy, copies, a), For(column, const(n), redo, span=span)), span=span),
    )


class Expansion(NamedTuple):
    """Tile IR with only bfloat16 GEMMs. `alike` pairs a fragment with one of theirs, whose layout it needs."""

    body: Block
    alike: tuple[tuple[Region, Buffer], ...]


def expand(op: Gemm, chunk: int, is_fine: bool) -> Expansion:
    """A is split in registers, and B in shared memory."""
    (m, n), k, span, name = op.dst.sizes, op.a.sizes[1], op.span, op.dst.buffer.name
    part, term = (Region.whole(on_chip(f"{name}_{x}", (m, n), FLOAT32, "fragment", span)) for x in ("part", "term"))
    a = _pieces_of(op.a, (m, chunk), "fragment", span)
    terms = Region.whole(on_chip(f"{name}_terms", (m, chunk), FLOAT32, "fragment", span))
    scratch = [terms, *_pieces_of(terms, (m, chunk), "fragment", span)]
    # The pieces of B lie as B does, so that both are accessed in vectors.
    is_k_major = op.b.axes[0] > op.b.axes[1]
    stored = _transposed(op.b) if is_k_major else op.b
    b = _pieces_of(op.b, stored.sizes, "shared", span)
    body, split_b = list[Stmt](), _split(stored, b, span)
    b = list(map(_transposed, b)) if is_k_major else b

    def update(tile: Region, value: Callable[[Sequence[Expr]], Expr]) -> Stmt:
        return over(tile.shape, lambda at: write(tile, at, value(at), span), span)

    def promoted(adds: Expr, at: Sequence[Expr]) -> Expr:
        return select(adds, read(op.dst, at) + read(part, at), read(part, at))

    for first in range(0, k, chunk):
        own_b = [_along_k(each, 0, first, chunk) for each in b]
        body.append(_split(_along_k(op.a, 1, first, chunk), a, span))
        body += [] if first else [split_b]  # It waits for all warps, so it comes after what needs no barrier.
        for level in LEVELS[:-1]:
            body += [Gemm(part, a[i], own_b[j], FALSE if (i, j) == LEVELS[0][0] else TRUE, span=span) for i, j in level]
            body.append(update(part, lambda at: read(part, at) * (1 / SCALE)))
        for start in range(0, chunk, length := K_UNIT if is_fine else chunk):
            high = _along_k(a[0], 1, start, length), _along_k(own_b[0], 0, start, length)
            body.append(Gemm(term, *high, FALSE, span=span) if start else Gemm(part, *high, TRUE, span=span))
            body += [update(part, lambda at: read(part, at) + read(term, at))] if start else []
        body += _redone_unless_finite(part, a, own_b, scratch)
        body.append(update(op.dst, partial(promoted, TRUE if first else op.accumulate)))
    return Expansion(tuple(body), ((op.dst, part.buffer), *((each, a[0].buffer) for each in scratch)))
