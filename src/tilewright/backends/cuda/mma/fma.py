"""GEMM without the tensor cores: each thread adds outer products to its own tile of the result."""

import math
from collections.abc import Sequence

from tilewright.backends.cuda.mma.instruction import Fragments, cleared
from tilewright.ir.expr import FALSE, Buffer, Expr, Load, cast, const
from tilewright.ir.loops import over, read, write
from tilewright.ir.simplify import counter
from tilewright.ir.stmt import Block, Fill, For, Gemm, Region, Stmt, Store
from tilewright.layouts.blocked import for_outer_products
from tilewright.layouts.registers import Digit, Layout
from tilewright.passes.vector_width import WIDEST_BYTES

MOST_STEP_K = 4
MOST_APART = 32  # Registers for a second accumulator.
MOST_UNROLLED = 2048  # FMAs of a thread. Longer code would miss the instruction cache.


def _is_k_major(operand: Region, k_axis: int) -> bool:
    return operand.axes[k_axis] > operand.axes[1 - k_axis]


def _operand_layout(acc: Layout, k_axis: int, step_k: int, is_k_major: bool) -> Layout:
    """Each thread holds `step_k` elements for each of its rows or columns, in the order of memory."""
    threads = tuple(Digit(each.extent) if each.axis == k_axis else each for each in acc.threads)
    own = sorted((each for each in acc.registers if each.axis != k_axis), key=lambda each: each.stride)
    along_k = Digit(step_k, k_axis, 1)
    shape = (acc.shape[0], step_k) if k_axis else (step_k, acc.shape[1])
    return Layout(shape, threads, (along_k, *own) if is_k_major else (*own, along_k))


def with_fma(op: Gemm, fragments: Fragments) -> Block:
    """A step loads a few columns of A and rows of B into registers, in vectors along whichever axis is contiguous."""
    (m, n), k = op.dst.sizes, op.a.sizes[1]
    vector, k_major = (
        min(WIDEST_BYTES // op.a.buffer.dtype.bytes, MOST_STEP_K),
        (_is_k_major(op.a, 1), _is_k_major(op.b, 0)),
    )
    known = fragments.anchors.get(op.dst.buffer) if op.dst == Region.whole(op.dst.buffer) else None
    vectors = 1 if k_major[0] else vector, 1 if k_major[1] else vector
    layout = known or for_outer_products((m, n), fragments.kernel.threads, vectors)
    before, acc, after = fragments.accumulator(op, layout)
    step_k, dtype = math.gcd(k, vector) if any(k_major) else 1, acc.buffer.dtype
    step, within = counter("k", k // step_k), counter("within", step_k)
    loads: list[Stmt] = []

    def fetched(operand: Region, k_axis: int) -> Buffer:
        own = _operand_layout(layout, k_axis, step_k, _is_k_major(operand, k_axis))
        part = fragments.new(f"{operand.buffer.name}_step", own, operand.buffer.dtype, op).buffer

        def fetch(position: Sequence[Expr]) -> Block:
            source = [index + step * step_k if axis == k_axis else index for axis, index in enumerate(position)]
            return (Store(part, tuple(position), Load(operand.buffer, operand.element(source)), span=op.span),)

        loads.append(over(part.shape, fetch, op.span))
        return part

    a, b = fetched(op.a, 1), fetched(op.b, 0)

    def add(position: Sequence[Expr]) -> Block:
        product = cast(a[position[0], within], dtype) * cast(b[within, position[1]], dtype)
        return (Store(sums.buffer, tuple(position), sums.buffer[position] + product, span=op.span),)

    def add_to_total(position: Sequence[Expr]) -> Block:
        return write(acc, position, read(acc, position) + read(sums, position), op.span)

    # Rounding errors grow with the length of a chain of additions, so each GEMM starts its own if that is cheap.
    is_apart = dtype.is_float and op.accumulate is not FALSE and layout.register_count <= MOST_APART <= 2 * k
    sums = fragments.new(f"{acc.buffer.name}_part", layout, dtype, op) if is_apart else acc
    products = For(within, const(step_k), (over((m, n), add, op.span),), unroll=True, span=op.span)
    unroll = k * layout.register_count <= MOST_UNROLLED
    body: Block = (For(step, const(k // step_k), (*loads, products), unroll=unroll, span=op.span),)
    if is_apart:
        body = Fill(sums, const(0, dtype), span=op.span), *body, over((m, n), add_to_total, op.span)
    return *before, *cleared(op, acc), *body, *after
