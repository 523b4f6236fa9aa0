"""Lowers tensor-core products to thread IR."""

from collections.abc import Callable

from tilewright.backends.cuda.memory import Memory
from tilewright.backends.cuda.mma.selection import is_mn_major
from tilewright.backends.cuda.mma.wgmma_header import WgmmaForm
from tilewright.backends.cuda.thread_ir import intrinsic, invoke, looped, pointer
from tilewright.ir.dtypes import UINT64
from tilewright.ir.expr import ZERO, Buffer, Expr, Var, binary
from tilewright.ir.simplify import counter
from tilewright.ir.stmt import Block, Let, Region, Stmt
from tilewright.layouts.shared import SWIZZLE_ROWS
from tilewright.layouts.tensor_core import DEPTH_BYTES
from tilewright.passes.machine import AsyncGemm, AwaitGemms, WarpGemm


def _registers_at(memory: Memory, region: Region, *position: Expr) -> Expr:
    return pointer(region.buffer, memory.offset(region.buffer, region.element(position)))


def lower_mma(op: WarpGemm, memory: Memory) -> Block:
    band, tile = counter("band", op.grid.row_tiles), counter("tile", op.grid.columns // 8)
    row, column = band * (16 * op.grid.down), tile * 8
    parts = ((op.dst, row, column), (op.a, row, ZERO), (op.b, ZERO, column))
    return looped([band, tile], [invoke("mma", *(_registers_at(memory, *part) for part in parts))])


def wgmma_form(op: AsyncGemm) -> WgmmaForm:
    in_registers = op.a.buffer.scope == "fragment"
    a_mn_major = not in_registers and is_mn_major(op.a, 1)
    return WgmmaForm(op.width, op.a.buffer.dtype, op.b.buffer.dtype, in_registers, a_mn_major, is_mn_major(op.b, 0))


def _described(memory: Memory, operand: Region, k_axis: int, first: Expr) -> tuple[Let, Callable[[Expr, Expr], Expr]]:
    """A descriptor of the operand from row or column `first`, and a function that advances it along M or N, and K."""
    buffer, layout = operand.buffer, memory.shared[operand.buffer]
    panel, eight_rows = layout.rows * layout.row_bytes, SWIZZLE_ROWS * layout.row_bytes
    if is_mn_major(operand, k_axis):
        leading, stride = (panel, eight_rows) if layout.swizzled else (eight_rows, panel)
    else:
        leading, stride = 16 if layout.swizzled else panel, eight_rows

    def origin(along: Expr, k: Expr) -> Expr:
        return layout.origin(operand.element((along, k) if k_axis else (k, along)))

    start = pointer(buffer, memory.version_start(buffer) + origin(first, ZERO))
    descriptor = intrinsic(f"descriptor<{layout.span}, {leading}, {stride}>", start, dtype=UINT64)
    let = Let(Var(f"{buffer.name}_descriptor", UINT64), descriptor)

    def advanced(along: Expr, k: Expr) -> Expr:
        distance = (origin(first + along, k) - origin(first, ZERO)) * buffer.dtype.bytes
        return intrinsic("advance", let.var, distance, dtype=UINT64)

    return let, advanced


def _pinned(memory: Memory, *buffers: Buffer) -> list[Stmt]:
    fragments = (buffer for buffer in buffers if buffer.scope == "fragment")
    return [invoke(f"pin<{memory.register_count(each) * each.dtype.bytes // 4}>", pointer(each)) for each in fragments]


def lower_wgmma(op: AsyncGemm, memory: Memory, warp: Var) -> Block:
    form, grid, depth = wgmma_form(op), op.grid, DEPTH_BYTES // op.a.buffer.dtype.bytes
    k, band, part = (
        counter("k", op.a.sizes[1] // depth),
        counter("band", grid.row_tiles),
        counter("part", grid.columns // form.n),
    )
    row, column = band * (16 * grid.down), part * form.n
    b_let, b_at = _described(memory, op.b, 0, warp // grid.down * grid.columns)
    lets = [b_let]
    if form.a_in_registers:
        a = _registers_at(memory, op.a, row, k * depth)
    else:
        a_let, a_at = _described(memory, op.a, 1, warp % grid.down // 4 * 64)
        lets, a = [a_let, b_let], a_at(row, k * depth)
    carries = memory.flatten_expr(op.accumulate)
    issue = invoke(
        form.function,
        _registers_at(memory, op.dst, row, column),
        a,
        b_at(column, k * depth),
        binary("or", carries, k > 0),
    )
    fence = *_pinned(memory, op.dst.buffer, op.a.buffer), invoke("wgmma_fence")
    return *lets, *fence, *looped([k, band, part], [issue]), invoke("wgmma_commit")


def lower_gemm_wait(op: AwaitGemms, memory: Memory) -> Block:
    return invoke(f"wgmma_wait<{op.pending}>"), *_pinned(memory, *op.results)
