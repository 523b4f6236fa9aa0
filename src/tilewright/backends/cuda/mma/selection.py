"""Chooses each GEMM's instruction: the first that the chip has and that can do it, or else FMAs, which can do any."""

from dataclasses import replace

from tilewright.backends.cuda.chips import Chip
from tilewright.backends.cuda.mma import bf16x6
from tilewright.backends.cuda.mma.fma import with_fma
from tilewright.backends.cuda.mma.instruction import Fragments, MatrixInstruction
from tilewright.backends.cuda.mma.mma_sync import MMA_SYNC, TURING_MMA_SYNC
from tilewright.backends.cuda.mma.wgmma import WGMMA
from tilewright.errors import Remark
from tilewright.ir.expr import Buffer
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Block, Gemm, Stmt
from tilewright.ir.visit import rewrite
from tilewright.layouts.registers import Layout
from tilewright.passes.sparsity import as_dense

INSTRUCTIONS: tuple[MatrixInstruction, ...] = (WGMMA, MMA_SYNC, TURING_MMA_SYNC)  # Fastest first.


def instruction_of(op: Gemm) -> MatrixInstruction:
    """The instruction that was chosen for a GEMM."""
    return next(each for each in INSTRUCTIONS if isinstance(op, each.statement))


def select_gemms(
    kernel: Kernel, chip: Chip, remarks: list[Remark], splitting: int = bf16x6.NEVER
) -> tuple[Kernel, dict[Buffer, Layout]]:
    """Leaves no plain `Gemm`. Returns the layouts that the chosen instructions fix.

    With the `splitting` of exact float32 into bfloat16 pieces, the kernel needs more shared memory and barriers.
    """
    fragments, available = Fragments(kernel), [each for each in INSTRUCTIONS if chip.has(each.needs)]

    def select(op: Stmt) -> Stmt | Block:
        if not isinstance(op, Gemm):
            return op
        is_fine = splitting == bf16x6.FINE
        if op.exact and splitting and (chunk := bf16x6.chunk_for(op, chip, kernel.threads, is_fine)):
            pieces = bf16x6.expand(op, chunk, is_fine)
            first = next(each for each in pieces.body if isinstance(each, Gemm))
            if not all(isinstance(each.grid(first, kernel), str) for each in available):
                selected = rewrite(pieces.body, select)
                for fragment, model in pieces.alike:
                    fragments.claim(fragment, fragments.anchors[model], fragment.buffer.dtype)
                return selected
        refusals: dict[str, str] = {}
        for instruction in available:
            grid = instruction.grid(op, kernel)
            if op.metadata is not None and not isinstance(grid, str):
                grid = instruction.sparsity_obstacle(op, chip) or grid
            if not isinstance(grid, str):
                for name, reason in refusals.items():
                    remarks.append(Remark(f"this GEMM uses {instruction.name} and not {name}: {reason}", op.span))
                return instruction.expand(op, grid, fragments, chip)
            refusals[instruction.name] = grid
        reason = [*refusals.values()][-1]
        if op.metadata is not None:
            remarks.append(Remark(f"this GEMM expands A, and does not use the sparse tensor cores: {reason}", op.span))
            return rewrite(as_dense(op), select)
        remarks.append(Remark(f"this GEMM does not use the tensor cores: {reason}", op.span))
        return with_fma(op, fragments)

    return replace(kernel, body=rewrite(kernel.body, select)), fragments.anchors
