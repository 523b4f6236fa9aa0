"""`wgmma`: a warpgroup multiplies tiles in shared memory, asynchronously.

See the PTX ISA, "Asynchronous Warpgroup Level Matrix Multiply-Accumulate Instructions".
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

from tilewright.backends.cuda.chips import Chip, Feature
from tilewright.backends.cuda.memory import Memory
from tilewright.backends.cuda.mma.instruction import Fragments, MatrixInstruction, registers_at
from tilewright.backends.cuda.mma.metadata import load_metadata, metadata_at
from tilewright.backends.cuda.mma.wgmma_header import WgmmaForm
from tilewright.backends.cuda.resources import register_limit, wgmma_registers
from tilewright.backends.cuda.thread_ir import intrinsic, invoke, looped, pointer
from tilewright.ir.dtypes import FLOAT32, INT8, UINT64
from tilewright.ir.expr import FALSE, TRUE, ZERO, Buffer, Expr, Var, binary, const
from tilewright.ir.program import MOST_THREADS, WARP, WARPGROUP, Kernel
from tilewright.ir.simplify import counter, is_multiple
from tilewright.ir.stmt import Block, Gemm, If, Let, Reduce, Region, Stmt
from tilewright.ir.visit import walk
from tilewright.layouts.shared import SWIZZLE_ROWS, shared_layout
from tilewright.layouts.tensor_core import K_BYTES, WarpGrid
from tilewright.passes.machine import AsyncGemm, AwaitGemms

LARGEST_N, LEAST_FULL_RATE_N = 256, 64
LEAST_LONE_K_BYTES = 512
MOST_PINNED = 176  # Registers of fragments, for each thread.


def _is_mn_major(operand: Region, k_axis: int) -> bool:
    """Whether a shared operand is contiguous along M or N, and not along K."""
    return operand.axes[k_axis] < operand.axes[1 - k_axis]


def _along_k(operand: Region, k_axis: int, first: int, end: int) -> Region:
    shape = (operand.shape[0], const(end - first)) if k_axis else (const(end - first), operand.shape[1])
    return replace(operand, starts=operand.element((0, first) if k_axis else (first, 0)), shape=shape)


def _has_a_in_registers(op: Gemm) -> bool:
    """From shared memory, wgmma transposes only 16-bit operands. Threads can load a float32 A whichever way it lies."""
    is_transposed = op.a.buffer.dtype == FLOAT32 and op.metadata is None and _is_mn_major(op.a, 1)
    return op.a.buffer.scope != "shared" or is_transposed


def launch_registers(op: Gemm, n: int) -> int:
    return wgmma_registers(n, _has_a_in_registers(op)) + (op.metadata is not None)  # One more for metadata.


def form_of(op: AsyncGemm) -> WgmmaForm:
    in_registers = op.a.buffer.scope == "fragment"
    a_mn_major = not in_registers and _is_mn_major(op.a, 1)
    dtypes, is_sparse = (op.a.buffer.dtype, op.b.buffer.dtype), op.metadata is not None
    return WgmmaForm(op.n, *dtypes, in_registers, a_mn_major, _is_mn_major(op.b, 0), is_sparse)


def _instruction_n(op: Gemm, grid: WarpGrid, all_threads: int) -> int | None:
    """The largest N that divides a warpgroup's columns, and at which every instruction's part of B is aligned."""
    unit = shared_layout(op.b.buffer, for_wgmma=True).width if _is_mn_major(op.b, 0) else SWIZZLE_ROWS
    with_a_producer = min(grid.warps_m * grid.warps_n * WARP + WARPGROUP, MOST_THREADS)
    registers = register_limit(max(with_a_producer, all_threads))
    for n in range(min(grid.warp_n, LARGEST_N), 0, -8):
        exists = op.a.buffer.dtype != INT8 or n <= 24 or n % 16 == 0
        if exists and launch_registers(op, n) <= registers and grid.warp_n % n == 0 and (n % unit == 0 or n == grid.n):
            return n
    return None


def _operand_obstacle(operand: Region, k_axis: int) -> str | None:
    buffer, rank = operand.buffer, len(operand.buffer.shape)
    is_matrix = set(operand.axes) == {rank - 2, rank - 1}
    if not is_matrix or buffer.sizes[-2] % SWIZZLE_ROWS or buffer.sizes[-1] * buffer.dtype.bytes % 16:
        return f"`{buffer.name}` does not have a multiple of 8 rows, each a multiple of 16 bytes long"
    if buffer.row_major:
        return f"external code has the address of `{buffer.name}`"
    is_mn_major = _is_mn_major(operand, k_axis)
    if is_mn_major and buffer.dtype.bits != 16:
        return f"`{buffer.name}` is not contiguous along K, which only 16-bit operands may be"
    unit = shared_layout(buffer, for_wgmma=True).width if is_mn_major else K_BYTES // buffer.dtype.bytes
    if not is_multiple(operand.starts[-2], SWIZZLE_ROWS) or not is_multiple(operand.starts[-1], unit):
        return f"the slice of `{buffer.name}` may not start at a multiple of 8 rows and {unit} columns"
    return None


def _rounding_obstacle(op: Gemm) -> str | None:
    for buffer in (op.b.buffer,) if _has_a_in_registers(op) else (op.a.buffer, op.b.buffer):
        if buffer.dtype == FLOAT32 and not buffer.tf32:
            return f"`{buffer.name}` has other readers too, so it cannot be rounded to TF32 in place"
    return None


def _is_for_one_warpgroup(op: Gemm, kernel: Kernel) -> bool:
    """Warpgroups that divide N each read all of A, and below N = 64 that takes longer than multiplying does.

    They must also exchange what they reduce. So one alone finds the scores of 64 wide heads, and any product like it.
    """
    users = [stmt for stmt in walk(kernel.body) if op.dst.buffer in stmt.effects.touches]
    gemms = [stmt for stmt in users if isinstance(stmt, Gemm)]
    return (
        op.dst.sizes[0] == WGMMA.m
        and op.dst.sizes[1] <= LEAST_FULL_RATE_N
        and not any(map(_has_a_in_registers, gemms))
        and sum(each.a.sizes[1] * each.a.buffer.dtype.bytes for each in gemms) >= LEAST_LONE_K_BYTES
        and any(isinstance(stmt, Reduce) for stmt in users)
        and op.metadata is None
    )


def _lacks_registers(memory: Memory) -> bool:
    return sum(layout.words(buffer.dtype.bytes) for buffer, layout in memory.fragments.items()) > MOST_PINNED


def _descriptor(
    memory: Memory, operand: Region, k_axis: int, first: Expr, *, hoisted: bool
) -> tuple[Let, Callable[[Expr, Expr], Expr]]:
    """A descriptor of the operand from row or column `first`, and a function that advances it along M or N, and K.

    NVRTC lifts all that is fixed of `hoisted` ones out of the loop, so wgmmas issue back to back. That takes registers.
    Any other is worked out in the loop, by one addition for the stage and one for each instruction.
    """
    buffer, layout = operand.buffer, memory.shared[operand.buffer]
    panel, eight_rows = layout.rows * layout.row_bytes, SWIZZLE_ROWS * layout.row_bytes
    if _is_mn_major(operand, k_axis):
        leading, stride = (panel, eight_rows) if layout.swizzled else (eight_rows, panel)
    else:
        leading, stride = 16 if layout.swizzled else panel, eight_rows

    def origin(along: Expr, k: Expr) -> Expr:
        return layout.origin(operand.element((along, k) if k_axis else (k, along)))

    def moved(descriptor: Expr, elements: Expr) -> Expr:
        return intrinsic("advance", descriptor, elements * buffer.dtype.bytes, dtype=UINT64)

    name, stage = f"descriptor<{layout.span}, {leading}, {stride}>", memory.stage_start(buffer)
    start = intrinsic(name, pointer(buffer, (stage if hoisted else ZERO) + origin(first, ZERO)), dtype=UINT64)
    value = start if hoisted else intrinsic("unhoisted", moved(start, stage), dtype=UINT64)
    let = Let(Var(f"{buffer.name}_descriptor", UINT64), value)
    return let, lambda along, k: moved(let.var, origin(first + along, k) - origin(first, ZERO))


def _pinned(memory: Memory, *buffers: Buffer, how: str = "pin") -> list[Stmt]:
    fragments = (buffer for buffer in buffers if buffer.scope == "fragment")
    return [invoke(f"{how}<{memory.fragments[each].words(each.dtype.bytes)}>", pointer(each)) for each in fragments]


class Wgmma(MatrixInstruction):
    name, needs, statement, threads, m = "wgmma", Feature.WGMMA, AsyncGemm, WARPGROUP, 64
    a_scopes, b_scopes = ("shared", "fragment"), ("shared",)

    def _divided(self, op: Gemm, threads: int, all_threads: int = 0) -> WarpGrid | str:
        """How warpgroups divide the GEMM, along M if they can, or why they cannot."""
        (m, k), n = op.a.sizes, op.b.sizes[1]
        if reason := self.dtype_obstacle(op):
            return reason
        if threads % self.threads:
            return f"{threads} threads are not whole warpgroups of 128"
        if m % self.m or n % self.n_unit or k % self.k(op.a.buffer.dtype):
            return f"the tile is {m}x{n}x{k}, and it needs M a multiple of 64, N of 8 and K of 32 bytes"
        if op.b.buffer.scope not in self.b_scopes:
            return "its second operand is not in shared memory"
        a_obstacle = None if _has_a_in_registers(op) else _operand_obstacle(op.a, 1)
        if reason := _operand_obstacle(op.b, 0) or a_obstacle:
            return reason
        warpgroups = threads // self.threads
        along_m = math.gcd(warpgroups, m // self.m)
        grid = WarpGrid(m, n, 4 * along_m, warpgroups // along_m)
        if n % (self.n_unit * grid.warps_n) or _instruction_n(op, grid, all_threads) is None:
            return f"{warpgroups} warpgroups cannot divide a {m}x{n} tile"
        if grid.accumulator().register_count + 32 > min(255, 65536 // threads):
            return "the accumulator does not fit in the registers"
        return grid

    def keeps_rows_whole(self, op: Gemm, threads: int) -> bool:
        """Whether it can do the GEMM with each row of the result in one warp."""
        grid = self._divided(op, threads)
        return isinstance(grid, WarpGrid) and grid.warps_n == 1

    def grid(self, op: Gemm, kernel: Kernel) -> WarpGrid | str:
        grid = self._divided(op, kernel.threads, kernel.all_threads)
        if isinstance(grid, str):
            return grid
        return _rounding_obstacle(op) or replace(grid, is_lone=grid.warps_n > 1 and _is_for_one_warpgroup(op, kernel))

    def sparsity_obstacle(self, op: Gemm, chip: Chip) -> str | None:
        b, unit = op.b.buffer, 2 * self.k(op.b.buffer.dtype)
        if _is_mn_major(op.b, 0) or (b.sizes[-1] % unit == 0 and is_multiple(op.b.starts[-1], unit)):
            return None
        return f"the rows of `{b.name}`, and where its slice starts, are not multiples of {unit} columns"

    def expand(self, op: Gemm, grid: WarpGrid, fragments: Fragments, chip: Chip) -> Block:
        before, acc, after = fragments.accumulator(op, grid.accumulator())
        a = op.a
        if _has_a_in_registers(op) and not fragments.holds_columns(a, grid):
            prepare, a = fragments.a_operand(op, grid.a_operand(a.sizes[1], a.buffer.dtype.bytes))
            before += prepare
        n = _instruction_n(op, grid, fragments.kernel.all_threads)
        assert n is not None
        whole = AsyncGemm(acc, a, op.b, op.accumulate, metadata=op.metadata, grid=grid, n=n, span=op.span)
        return *before, *((whole,) if op.metadata is None else self._with_metadata(whole, fragments)), *after

    def _with_metadata(self, op: AsyncGemm, fragments: Fragments) -> Iterator[Stmt]:
        """A wgmma holds its metadata's registers until it ends. So K is halved: one half runs while the other loads."""
        step_k = self.k(op.a.buffer.dtype)
        steps = op.a.sizes[1] // step_k
        for first, end in pairwise(sorted({0, steps // 2, steps})):
            load, words = load_metadata(op, op.grid, fragments, const(first), end - first)
            a, b = (
                _along_k(op.a, 1, first * step_k, end * step_k),
                _along_k(op.b, 0, 2 * first * step_k, 2 * end * step_k),
            )
            yield from (load, replace(op, a=a, b=b, metadata=words, accumulate=TRUE if first else op.accumulate))

    def issue(self, op: Gemm, memory: Memory, warp: Var) -> Block:
        assert isinstance(op, AsyncGemm)
        form, grid, step_k = form_of(op), op.grid, self.k(op.a.buffer.dtype)
        k, m, n = counter("k", op.a.sizes[1] // step_k), counter("m", grid.m_tiles), counter("n", grid.warp_n // op.n)
        row, column = m * (16 * grid.warps_m), n * op.n
        first = ZERO if grid.is_lone else warp // grid.warps_m * grid.warp_n
        hoisted = not (grid.is_lone or form.sparse or _lacks_registers(memory))
        b_let, b_at = _descriptor(memory, op.b, 0, first, hoisted=hoisted)
        if form.a_in_registers:
            lets, a = [b_let], registers_at(memory, op.a, row, k * step_k)
        else:
            a_let, a_at = _descriptor(memory, op.a, 1, warp % grid.warps_m // 4 * self.m, hoisted=hoisted)
            lets, a = [a_let, b_let], a_at(row, k * step_k)
        accumulates = binary("or", memory.flatten_expr(op.accumulate), k > 0)
        acc = registers_at(memory, op.dst, row, column)
        b = b_at(column, k * (2 * step_k if form.sparse else step_k))
        issue = invoke(form.function, acc, a, b, *metadata_at(memory, op, row, k), accumulates)
        # Block-scaled fp8 reuses one accumulator, to which ptxas would give new registers before the old are read.
        is_dead = op.accumulate is FALSE and op.dst.buffer.dtype == FLOAT32 and op.a.buffer.dtype.bits > 8
        # Pinning also keeps the old values' readers ahead of the GEMM, so it is given up only for want of registers.
        old = _pinned(memory, op.dst.buffer, how="discard" if is_dead and _lacks_registers(memory) else "pin")
        fence = *old, *_pinned(memory, *(each.buffer for each in op.operands)), invoke("wgmma_fence")
        issued = *lets, *fence, *looped([k, m, n], [issue]), invoke("wgmma_commit")
        # Those that sit it out have one group fewer than later waits count on, so they finish their earlier ones.
        return (If(warp < grid.warps_m, issued, (invoke("wgmma_wait<0>"),)),) if grid.is_lone else issued

    def wait(self, op: AwaitGemms, memory: Memory) -> Block:
        return invoke(f"wgmma_wait<{op.pending}>"), *_pinned(memory, *op.results)


WGMMA = Wgmma()
