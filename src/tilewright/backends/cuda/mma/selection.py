"""Chooses each GEMM's instruction: the first that the chip has and that can do it, or else FMAs, which can do any."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.backends.cuda.chips import Chip
from tilewright.backends.cuda.mma.instruction import Fragments, MatrixInstruction, cleared
from tilewright.backends.cuda.mma.mma_sync import MMA_SYNC
from tilewright.backends.cuda.mma.wgmma import WGMMA
from tilewright.errors import Remark
from tilewright.ir.expr import Buffer, Expr, Load, cast
from tilewright.ir.loops import over
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import counter
from tilewright.ir.stmt import Block, For, Gemm, Region, Stmt, Store
from tilewright.ir.visit import rewrite
from tilewright.layouts.blocked import for_outer_products
from tilewright.layouts.registers import Layout

INSTRUCTIONS: tuple[MatrixInstruction, ...] = (WGMMA, MMA_SYNC)  # Fastest first.


def instruction_of(op: Gemm) -> MatrixInstruction:
    """The instruction that was chosen for a GEMM."""
    return next(each for each in INSTRUCTIONS if isinstance(op, each.statement))


def _with_fma(op: Gemm, fragments: Fragments) -> Block:
    m, n = op.dst.sizes
    known = fragments.anchors.get(op.dst.buffer) if op.dst == Region.whole(op.dst.buffer) else None
    before, acc, after = fragments.accumulator(op, known or for_outer_products((m, n), fragments.kernel.threads))
    k, dtype = counter("k", op.a.shape[1]), acc.buffer.dtype

    def add(position: Sequence[Expr]) -> Block:
        a = cast(Load(op.a.buffer, op.a.element((position[0], k))), dtype)
        b = cast(Load(op.b.buffer, op.b.element((k, position[1]))), dtype)
        return (Store(acc.buffer, tuple(position), acc.buffer[position] + a * b, span=op.span),)

    return *before, *cleared(op, acc), For(k, op.a.shape[1], (over((m, n), add, op.span),), span=op.span), *after


def select_gemms(kernel: Kernel, chip: Chip, remarks: list[Remark]) -> tuple[Kernel, dict[Buffer, Layout]]:
    """Leaves no plain `Gemm`. Returns the layouts that the chosen instructions fix."""
    fragments = Fragments(kernel)

    def select(op: Stmt) -> Stmt | Block:
        if not isinstance(op, Gemm):
            return op
        refusals: dict[str, str] = {}
        for instruction in (each for each in INSTRUCTIONS if chip.has(each.needs)):
            grid = instruction.grid(op, kernel)
            if not isinstance(grid, str):
                for name, reason in refusals.items():
                    remarks.append(Remark(f"this GEMM uses {instruction.name} and not {name}: {reason}", op.span))
                return instruction.expand(op, grid, fragments, chip)
            refusals[instruction.name] = grid
        remarks.append(Remark(f"this GEMM does not use the tensor cores: {[*refusals.values()][-1]}", op.span))
        return _with_fma(op, fragments)

    return replace(kernel, body=rewrite(kernel.body, select)), fragments.anchors
