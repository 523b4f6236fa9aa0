"""BF16x6: an exact float32 GEMM as six bfloat16 GEMMs on the tensor cores.

A float32 is exactly `high + middle / 2^8 + low / 2^16`, with three bfloat16 pieces. The scales keep the small pieces
from underflowing, so denormals are split exactly too. Of the nine products of pieces, the three smallest are left out,
which is like changing an operand by less than its last place. The tensor cores truncate their sums, so they add only
`CHUNK` terms, smallest products first, and ordinary additions round those partial sums into the accumulator.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tilewright.backends.cuda.chips import Chip
from tilewright.backends.cuda.resources import SPARE_REGISTERS, consumer_register_limit
from tilewright.errors import Span
from tilewright.ir.dtypes import BFLOAT16, FLOAT32, UINT32
from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Bitcast,
    Buffer,
    Expr,
    Scope,
    Var,
    binary,
    call,
    const,
    exprs,
    maximum,
    on_chip,
    select,
)
from tilewright.ir.loops import over, read, write
from tilewright.ir.program import WARP
from tilewright.ir.simplify import simplify
from tilewright.ir.stmt import Block, Gemm, Let, Region, Stmt

PRODUCTS = 6
CHUNK = 64  # With more, the error of a short GEMM would exceed that of FMAs.
K_UNIT = 16
SCALE = 256.0
HIGH_BITS = 0xFFFF0000  # Those of a float32 that a bfloat16 has.
LARGEST = 3.4028234663852886e38
# Truncating a product with this rounds to about the nearest bfloat16, but never up to infinity.
ROUNDER = 1 + 2**-8.5
# Which pieces of A and of B multiply, by falling scale.
LEVELS = (((2, 0), (0, 2), (1, 1)), ((1, 0), (0, 1)), ((0, 0),))


def pays(chip: Chip) -> bool:
    """Whether six bfloat16 products are clearly faster than one FMA. They are not on consumer chips."""
    return chip.rates.tensor_bytes / BFLOAT16.bytes / PRODUCTS >= 2 * chip.rates.scalar_multiply_adds


def registers(threads: int, m: int, n: int, chunk: int) -> int:
    """A thread's share of two accumulators, and of the pieces of A."""
    return (2 * m * n + 3 * m * chunk // 2) // threads


def shared_bytes(n: int, k: int) -> int:
    """For the pieces of B."""
    return 3 * n * k * BFLOAT16.bytes


def chunk_for(op: Gemm, chip: Chip, threads: int) -> int | None:
    """How much of K the tensor cores sum at a time, if the GEMM suits them."""
    (m, n), k = op.dst.sizes, op.a.sizes[1]
    if threads % WARP or k % K_UNIT or not pays(chip):
        return None
    room, chunks = consumer_register_limit(chip, threads) - SPARE_REGISTERS, range(CHUNK, 0, -K_UNIT)
    return next((each for each in chunks if k % each == 0 and registers(threads, m, n, each) <= room), None)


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


def expand(op: Gemm, chunk: int) -> tuple[Block, Buffer]:
    """Tile IR with only bfloat16 GEMMs, and their accumulator. A is split in registers, and B in shared memory."""
    (m, k), span = op.a.sizes, op.span
    part = Region.whole(on_chip(f"{op.dst.buffer.name}_part", op.dst.sizes, FLOAT32, "fragment", span))
    a = _pieces_of(op.a, (m, chunk), "fragment", span)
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
        after_each_level = (
            update(part, lambda at: read(part, at) * (1 / SCALE)),
            # The maximum drops a NaN. The high pieces alone then say what comes of an operand that is not finite.
            update(part, lambda at: maximum(read(part, at) * (1 / SCALE), -LARGEST)),
            update(op.dst, partial(promoted, TRUE if first else op.accumulate)),
        )
        body.append(_split(_along_k(op.a, 1, first, chunk), a, span))
        body += [] if first else [split_b]  # It waits for all warps, so it comes after what needs no barrier.
        for level, after in zip(LEVELS, after_each_level, strict=True):
            for i, j in level:
                accumulate = FALSE if (i, j) == LEVELS[0][0] else TRUE
                body.append(Gemm(part, a[i], _along_k(b[j], 0, first, chunk), accumulate, span=span))
            body.append(after)
    return tuple(body), part.buffer
