"""`mma.sync`: one warp multiplies fragments (PTX ISA, "Warp Level Matrix Multiply-Accumulate Instructions")."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.backends.cuda.chips import Chip, Feature
from tilewright.backends.cuda.memory import Memory
from tilewright.backends.cuda.mma.instruction import Fragments, MatrixInstruction, cleared, registers_at
from tilewright.backends.cuda.mma.metadata import load_metadata, metadata_at
from tilewright.backends.cuda.thread_ir import invoke, looped
from tilewright.ir.dtypes import FLOAT16, FLOAT64, INT8, DType
from tilewright.ir.expr import ZERO, Expr, Load, Var, all_of, call, cast, const, exprs, select
from tilewright.ir.loops import guarded, over, read, write
from tilewright.ir.program import WARP, Kernel
from tilewright.ir.simplify import counter, simplify
from tilewright.ir.stmt import Block, For, Gemm, Reduce, Region, Stmt, Store
from tilewright.ir.visit import walk
from tilewright.layouts.blocked import factorisations
from tilewright.layouts.registers import Layout
from tilewright.layouts.tensor_core import WarpGrid
from tilewright.passes.machine import WarpGemm
from tilewright.passes.tf32 import rounded


def _hiding_clears(op: Gemm, acc: Region) -> Block:
    """ptxas 13.0 to 13.5 folds a conditional clear into Hopper's float64 mma, and then gives it wrong sums for its
    lower eight rows. Adding 0 to one sum of each instruction hides the clear."""
    if acc.buffer.dtype != FLOAT64:
        return ()

    def element(at: Sequence[Expr]) -> Block:
        same = write(acc, at, call("ieee_add_rz", read(acc, at), const(0, FLOAT64)), op.span)
        return guarded(all_of([at[0] % 16 < 8, at[1] % 2 < 1]), same, op.span)

    return (over(acc.shape, element, op.span),)


class MmaSync(MatrixInstruction):
    """It serves any GEMM's shape and scopes: each step's operands are loaded into registers, and padded there."""

    name, statement, threads, m = "mma.sync", WarpGemm, WARP, 16
    a_scopes = b_scopes = ("fragment",)

    def __init__(self, needs: Feature, dtypes: tuple[DType, ...]) -> None:
        self.needs, self.dtypes = needs, dtypes

    def grid(self, op: Gemm, kernel: Kernel) -> WarpGrid | str:
        """The least padding; then whole rows per warp, if reductions or GEMMs read them; then the fewest loads."""
        if reason := self.dtype_obstacle(op):
            return reason
        if kernel.threads % self.threads:
            return f"{kernel.threads} threads are not whole warps"
        by_rows = any(
            isinstance(stmt, Reduce) or (isinstance(stmt, Gemm) and stmt.a.buffer.scope in self.a_scopes)
            for stmt in walk(kernel.body)
        )

        def cost(grid: WarpGrid) -> tuple[int, bool, int]:
            loads = self.m * grid.m_tiles + grid.warp_n
            return grid.m_tiles * grid.warp_n, by_rows and grid.warps_n > 1, loads

        splits = factorisations(kernel.threads // self.threads, 2)
        return min((WarpGrid(op.dst.sizes[0], op.dst.sizes[1], *split) for split in splits), key=cost)

    def sparsity_obstacle(self, op: Gemm, chip: Chip) -> str | None:
        dtype = op.a.buffer.dtype
        needs = Feature.FP8_MMA if dtype.is_float and dtype.bits == 8 else Feature.BF16
        return None if chip.has(needs) else f"this chip has none for {dtype}"

    def expand(self, op: Gemm, grid: WarpGrid, fragments: Fragments, chip: Chip) -> Block:
        before, acc, after = fragments.accumulator(op, grid.accumulator())
        is_fp8 = op.a.buffer.dtype.is_narrow_float and op.a.buffer.dtype.bits == 8
        widens = is_fp8 and not chip.has(Feature.FP8_MMA)
        a_type, b_type = (FLOAT16 if widens else each.buffer.dtype for each in (op.a, op.b))
        step_k, k = self.k(a_type), op.a.sizes[1]
        step = counter("k", -(-k // step_k))
        loads: list[Stmt] = []

        def fetched(operand: Region, k_axis: int, layout: Layout, dtype: DType) -> Region:
            """One step's part of an operand, padded with zeros."""
            part = fragments.new(f"{operand.buffer.name}_step", replace(layout, shape=layout.padded_shape), dtype, op)
            depth = layout.shape[k_axis]

            def fetch(position: Sequence[Expr]) -> Block:
                source = [index + step * depth if axis == k_axis else index for axis, index in enumerate(position)]
                exists = all_of(index < size for index, size in zip(source, operand.shape, strict=True))
                value = rounded(Load(operand.buffer, operand.element(source)))
                value = select(exists, value, const(0, value.dtype))
                return (Store(part.buffer, tuple(position), cast(simplify(value), dtype), span=op.span),)

            loads.append(over(part.shape, fetch, op.span))
            return part

        if k % step_k == 0 and fragments.claim(op.a, layout := grid.a_operand(k, a_type.bytes), a_type):
            prepare, whole = fragments.a_operand(op, layout)
            before += prepare
            a = Region(whole.buffer, (ZERO, step * step_k), (0, 1), exprs((grid.m, step_k)))
        else:
            a = fetched(op.a, 1, grid.a_operand(step_k, a_type.bytes), a_type)
        b = fetched(op.b, 0, grid.b_operand(step_k * op.b.sizes[0] // k, b_type.bytes), b_type)
        words = None
        if op.metadata is not None:
            load, words = load_metadata(op, grid, fragments, step, 1)
            loads.append(load)
        body = (*loads, WarpGemm(acc, a, b, metadata=words, grid=grid, span=op.span))
        steps = For(step, const(int(step.high) + 1), body, unroll=True, span=op.span)
        return *before, *cleared(op, acc), *_hiding_clears(op, acc), steps, *after

    def issue(self, op: Gemm, memory: Memory, warp: Var) -> Block:
        assert isinstance(op, WarpGemm)
        m, n = counter("m", op.grid.m_tiles), counter("n", op.grid.warp_n // self.n_unit)
        row, column = m * (self.m * op.grid.warps_m), n * self.n_unit
        parts = ((op.dst, row, column), (op.a, row, ZERO), (op.b, ZERO, column))
        arguments = *(registers_at(memory, *part) for part in parts), *metadata_at(memory, op, row, ZERO)
        return looped([m, n], [invoke("mma" if op.metadata is None else "mma_sparse", *arguments)])


MMA_SYNC = MmaSync(Feature.BF16, (*MatrixInstruction.dtypes, FLOAT64))
TURING_MMA_SYNC = MmaSync(Feature(0), (FLOAT16, INT8))
