"""Chooses the instruction for each product: wgmma, else mma.sync, else plain multiply-adds, which serve any."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tilewright.backends.cuda.chips import Feature
from tilewright.backends.cuda.module import CudaOptions
from tilewright.backends.cuda.resources import register_limit, wgmma_registers
from tilewright.errors import Remark
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, DType
from tilewright.ir.expr import ZERO, Buffer, Expr, Load, all_of, cast, const, exprs, on_chip, select
from tilewright.ir.loops import guarded, over, read, write
from tilewright.ir.program import MOST_THREADS, WARP, WARPGROUP, Kernel
from tilewright.ir.simplify import counter, is_multiple, negated, simplify
from tilewright.ir.stmt import Block, Copy, Fill, For, Gemm, Reduce, Region, Stmt, Store
from tilewright.ir.visit import private_fragments, rewrite, walk
from tilewright.layouts.blocked import factorisations, for_outer_products
from tilewright.layouts.registers import Layout
from tilewright.layouts.shared import SWIZZLE_ROWS, shared_layout
from tilewright.layouts.tensor_core import DEPTH_BYTES, WarpGrid
from tilewright.passes.machine import AsyncGemm, WarpGemm
from tilewright.passes.tf32 import rounded

WIDEST_WGMMA = 256


def is_mn_major(operand: Region, k_axis: int) -> bool:
    """Whether a shared operand is contiguous along M or N, and not along K."""
    return operand.axes[k_axis] < operand.axes[1 - k_axis]


def instruction_registers(op: Gemm, width: int) -> int:
    return wgmma_registers(width, op.a.buffer.scope == "fragment")


def _wgmma_width(op: Gemm, grid: WarpGrid, all_threads: int) -> int | None:
    """The widest N that divides a warpgroup's columns, and at which every instruction's part of B starts well."""
    unit = SWIZZLE_ROWS
    if is_mn_major(op.b, 0):
        unit = shared_layout(op.b.buffer, for_wgmma=True).width
    with_a_producer = min(grid.down * grid.across * WARP + WARPGROUP, MOST_THREADS)
    registers = register_limit(max(with_a_producer, all_threads))
    for width in range(min(grid.columns, WIDEST_WGMMA), 0, -8):
        exists = op.a.buffer.dtype != INT8 or width <= 24 or width % 16 == 0
        if (
            exists
            and instruction_registers(op, width) <= registers
            and grid.columns % width == 0
            and (width % unit == 0 or width == grid.n)
        ):
            return width
    return None


def _tensor_core_obstacle(op: Gemm) -> str | None:
    a, b = op.a.buffer.dtype, op.b.buffer.dtype
    if a == FLOAT32 and op.exact:
        return "exact float32 was asked for"
    is_fp8 = a.is_float and b.is_float and a.bits == b.bits == 8
    return None if is_fp8 or (a == b and a in (FLOAT16, BFLOAT16, FLOAT32, INT8)) else f"they do not multiply {a}"


def _operand_obstacle(operand: Region, k_axis: int) -> str | None:
    buffer, rank = operand.buffer, len(operand.buffer.shape)
    if (
        set(operand.axes) != {rank - 2, rank - 1}
        or buffer.sizes[-2] % SWIZZLE_ROWS
        or buffer.sizes[-1] * buffer.dtype.bytes % 16
    ):
        return f"`{buffer.name}` does not have a multiple of 8 rows, each a multiple of 16 bytes long"
    if buffer.row_major:
        return f"external code has the address of `{buffer.name}`"
    if is_mn_major(operand, k_axis) and buffer.dtype.bits != 16:
        return f"`{buffer.name}` is not contiguous along K, which only 16-bit operands may be"
    unit = (
        shared_layout(buffer, for_wgmma=True).width
        if is_mn_major(operand, k_axis)
        else DEPTH_BYTES // buffer.dtype.bytes
    )
    if not is_multiple(operand.starts[-2], SWIZZLE_ROWS) or not is_multiple(operand.starts[-1], unit):
        return f"the slice of `{buffer.name}` may not start at a multiple of 8 rows and {unit} columns"
    return None


def _rounding_obstacle(op: Gemm) -> str | None:
    for buffer in (op.a.buffer, op.b.buffer):
        if buffer.dtype == FLOAT32 and buffer.scope == "shared" and not buffer.tf32:
            return f"`{buffer.name}` has other readers too, so it cannot be rounded to TF32 where it lies"
    return None


def _wgmma_grid(op: Gemm, threads: int, all_threads: int = 0) -> WarpGrid | str:
    """How warpgroups divide the product, by rows if they can, or why wgmma cannot do it."""
    (m, k), n = op.a.sizes, op.b.sizes[1]
    if reason := _tensor_core_obstacle(op):
        return reason
    if threads % WARPGROUP:
        return f"{threads} threads are not whole warpgroups of 128"
    if m % 64 or n % 8 or k * op.a.buffer.dtype.bytes % DEPTH_BYTES:
        return f"the tile is {m}x{n}x{k}, and it needs M a multiple of 64, N of 8 and K of 32 bytes"
    if op.b.buffer.scope != "shared":
        return "its second operand is not in shared memory"
    if reason := _operand_obstacle(op.b, 0) or (_operand_obstacle(op.a, 1) if op.a.buffer.scope == "shared" else None):
        return reason
    groups = threads // WARPGROUP
    down = math.gcd(groups, m // 64)
    grid = WarpGrid(m, n, 4 * down, groups // down)
    if n % (8 * grid.across) or _wgmma_width(op, grid, all_threads) is None:
        return f"{groups} warpgroups cannot divide a {m}x{n} tile"
    if grid.accumulator().register_count + 32 > min(255, 65536 // threads):
        return "the accumulator does not fit in the registers"
    return grid


def keeps_rows_whole(op: Gemm, threads: int) -> bool:
    """Whether wgmma can do the product with each row of the result in one warp."""
    grid = _wgmma_grid(op, threads)
    return isinstance(grid, WarpGrid) and grid.across == 1


def _warp_grid(op: Gemm, warps: int, by_rows: bool) -> WarpGrid:
    """The division with the least padding, and then the fewest operand loads, or whole rows if those are wanted."""

    def cost(grid: WarpGrid) -> tuple[int, bool, int]:
        return grid.row_tiles * grid.columns, by_rows and grid.across > 1, 16 * grid.row_tiles + grid.columns

    return min((WarpGrid(op.dst.sizes[0], op.dst.sizes[1], *split) for split in factorisations(warps, 2)), key=cost)


@dataclass
class _Selector:
    kernel: Kernel
    options: CudaOptions
    remarks: list[Remark]
    anchors: dict[Buffer, Layout] = field(default_factory=dict)

    def new_fragment(self, name: str, layout: Layout, dtype: DType, op: Gemm) -> Region:
        buffer = on_chip(name, layout.shape, dtype, "fragment", op.span)
        self.anchors[buffer] = layout
        return Region.whole(buffer)

    def claim(self, region: Region, layout: Layout, dtype: DType) -> bool:
        """Gives a fragment the layout, if `region` is all of it and it is free to take one."""
        buffer = region.buffer
        is_free = buffer.scope == "fragment" and buffer not in private_fragments(self.kernel.body)
        fits = region == Region.whole(buffer) and buffer.dtype == dtype
        return is_free and fits and self.anchors.setdefault(buffer, layout) == layout

    def accumulating(self, op: Gemm, layout: Layout) -> tuple[Block, Region, Block]:
        """An accumulator in `layout`, and the copies that lead to it and back if `op.dst` cannot be that itself."""
        operand = op.a.buffer.dtype
        dtype = operand.wide if operand.is_float else INT32 if operand == INT8 else op.dst.buffer.dtype
        if op.dst.buffer not in (op.a.buffer, op.b.buffer) and self.claim(op.dst, layout, dtype):
            return (), op.dst, ()
        sums = self.new_fragment(f"{op.dst.buffer.name}_sums", layout, dtype, op)
        return guarded(op.accumulate, [Copy(sums, op.dst, span=op.span)]), sums, (Copy(op.dst, sums, span=op.span),)

    def in_registers(self, op: Gemm, layout: Layout) -> tuple[Block, Region]:
        """The whole of A as the tensor cores take it, and what makes it so if it is not `op.a` itself."""
        dtype = op.a.buffer.dtype
        if self.claim(op.a, layout, dtype) and dtype != FLOAT32:
            return (), op.a
        a = self.new_fragment(f"{op.a.buffer.name}_operand", layout, dtype, op)
        if dtype != FLOAT32:
            return (Copy(a, op.a, span=op.span),), a
        return (over(a.shape, lambda at: write(a, at, rounded(read(op.a, at)), op.span), op.span),), a

    def with_wgmma(self, op: Gemm, grid: WarpGrid) -> Block:
        before, sums, after = self.accumulating(op, grid.accumulator())
        a, dtype = op.a, op.a.buffer.dtype
        if a.buffer.scope != "shared":
            prepare, a = self.in_registers(op, grid.a_operand(a.sizes[1], dtype.bytes))
            before += prepare
        width = _wgmma_width(op, grid, self.kernel.all_threads)
        assert width is not None
        return *before, AsyncGemm(sums, a, op.b, op.accumulate, grid=grid, width=width, span=op.span), *after

    def cleared(self, op: Gemm, sums: Region) -> Block:
        return guarded(negated(op.accumulate), [Fill(sums, const(0, sums.buffer.dtype), span=op.span)])

    def with_mma(self, op: Gemm, grid: WarpGrid) -> Block:
        before, sums, after = self.accumulating(op, grid.accumulator())
        is_fp8 = op.a.buffer.dtype.is_narrow_float and op.a.buffer.dtype.bits == 8
        lacks_type = is_fp8 and not self.options.chip.has(Feature.FP8_MMA)
        a_type, b_type = (FLOAT16 if lacks_type else each.buffer.dtype for each in (op.a, op.b))
        depth, k = DEPTH_BYTES // a_type.bytes, op.a.sizes[1]
        step = counter("k", -(-k // depth))
        loads: list[Stmt] = []

        def fetched(operand: Region, k_axis: int, layout: Layout, dtype: DType) -> Region:
            """One step's part of an operand, padded with zeros."""
            part = self.new_fragment(
                f"{operand.buffer.name}_step", replace(layout, shape=layout.padded_shape), dtype, op
            )

            def fetch(position: Sequence[Expr]) -> Block:
                source = [index + step * depth if axis == k_axis else index for axis, index in enumerate(position)]
                exists = all_of(index < size for index, size in zip(source, operand.shape, strict=True))
                value = rounded(Load(operand.buffer, operand.element(source)))
                value = select(exists, value, const(0, value.dtype))
                return (Store(part.buffer, tuple(position), cast(simplify(value), dtype), span=op.span),)

            loads.append(over(part.shape, fetch, op.span))
            return part

        if k % depth == 0 and self.claim(op.a, layout := grid.a_operand(k, a_type.bytes), a_type):
            prepare, whole = self.in_registers(op, layout)
            before += prepare
            a = Region(whole.buffer, (ZERO, step * depth), (0, 1), exprs((grid.m, depth)))
        else:
            a = fetched(op.a, 1, grid.a_operand(depth, a_type.bytes), a_type)
        b = fetched(op.b, 0, grid.b_operand(depth, b_type.bytes), b_type)
        body = (*loads, WarpGemm(sums, a, b, grid=grid, span=op.span))
        return (
            *before,
            *self.cleared(op, sums),
            For(step, const(int(step.high) + 1), body, unroll=True, span=op.span),
            *after,
        )

    def with_fma(self, op: Gemm) -> Block:
        m, n = op.dst.sizes
        known = self.anchors.get(op.dst.buffer) if op.dst == Region.whole(op.dst.buffer) else None
        before, sums, after = self.accumulating(op, known or for_outer_products((m, n), self.kernel.threads))
        k, dtype = counter("k", op.a.shape[1]), sums.buffer.dtype

        def add(position: Sequence[Expr]) -> Block:
            a = cast(Load(op.a.buffer, op.a.element((position[0], k))), dtype)
            b = cast(Load(op.b.buffer, op.b.element((k, position[1]))), dtype)
            return (Store(sums.buffer, tuple(position), sums.buffer[position] + a * b, span=op.span),)

        return (
            *before,
            *self.cleared(op, sums),
            For(k, op.a.shape[1], (over((m, n), add, op.span),), span=op.span),
            *after,
        )

    def select(self, op: Stmt) -> Stmt | Block:
        if not isinstance(op, Gemm):
            return op
        threads = self.kernel.threads
        reason = _tensor_core_obstacle(op) or (threads % WARP and f"{threads} threads are not whole warps")
        if reason:
            self.remarks.append(Remark(f"this product does not use the tensor cores: {reason}", op.span))
            return self.with_fma(op)
        if self.options.chip.has(Feature.WGMMA):
            grid = _wgmma_grid(op, threads, self.kernel.all_threads)
            grid = grid if isinstance(grid, str) else _rounding_obstacle(op) or grid
            if isinstance(grid, WarpGrid):
                return self.with_wgmma(op, grid)
            self.remarks.append(Remark(f"this product uses mma.sync and not wgmma: {grid}", op.span))
        by_rows = any(
            isinstance(stmt, Reduce) or (isinstance(stmt, Gemm) and stmt.a.buffer.scope == "fragment")
            for stmt in walk(self.kernel.body)
        )
        return self.with_mma(op, _warp_grid(op, threads // WARP, by_rows))


def select_gemms(kernel: Kernel, options: CudaOptions, remarks: list[Remark]) -> tuple[Kernel, dict[Buffer, Layout]]:
    """Leaves no plain `Gemm`. Returns the layouts that the chosen instructions fix."""
    selector = _Selector(kernel, options, remarks)
    return replace(kernel, body=rewrite(kernel.body, selector.select)), selector.anchors
