"""Brings a sparse GEMM's metadata into registers (PTX ISA, "Sparse matrix storage"), for mma.sp and wgmma.sp alike.

Each quad of lanes serves rows g and g + 8 of a warp's tile. With 8-bit operands an instruction takes 64 bits of each
row: even lanes have row g, and the quad's second pair has the upper words. Otherwise it takes 32 bits of each, from the
first pair (sparsity selector 0): a lane has 16 bits of row g below the same 16 of row g + 8.
"""

from collections.abc import Sequence

from tilewright.backends.cuda.memory import Memory
from tilewright.backends.cuda.mma.instruction import Fragments, registers_at
from tilewright.ir.dtypes import UINT32
from tilewright.ir.expr import Expr, Var, binary, const
from tilewright.ir.loops import over
from tilewright.ir.simplify import simplify
from tilewright.ir.stmt import Block, Gemm, Let, Region, Stmt, Store
from tilewright.layouts.tensor_core import WarpGrid
from tilewright.passes.sparsity import bits_of, made_valid


def _lanes(op: Gemm) -> int:
    return 4 if op.a.buffer.dtype.bits == 8 else 2


def load_metadata(op: Gemm, grid: WarpGrid, fragments: Fragments, first: Expr, steps: int) -> tuple[Stmt, Region]:
    """A fragment with the words for so many `steps` along K from the `first`, and the loop that fills it."""
    metadata, lanes = op.metadata, _lanes(op)
    assert metadata is not None
    words = fragments.new(f"{metadata.buffer.name}_words", grid.metadata(steps, lanes), UINT32, op)

    def load(position: Sequence[Expr]) -> Block:
        row, column = position[0] // 8 * 16 + position[0] % 8, first * lanes + position[1]
        if lanes == 4:
            value = bits_of(metadata, row + column % 2 * 8, column // 2, 32)
        else:
            low, high = (bits_of(metadata, row + half, column, 16) for half in (0, 8))
            value = binary("|", low, binary("<<", high, const(16, UINT32)))
        word = Let(Var("word", UINT32), simplify(value), span=op.span)
        return word, Store(words.buffer, tuple(position), made_valid(word.var, op.a.buffer.dtype), span=op.span)

    return over(words.shape, load, op.span), words


def metadata_at(memory: Memory, op: Gemm, row: Expr, step: Expr) -> tuple[Expr, ...]:
    """What an instruction's wrapper takes after B: the address of its word, if the GEMM is sparse."""
    return () if op.metadata is None else (registers_at(memory, op.metadata, row // 2, step * _lanes(op)),)
