"""What the compiler knows of a matrix instruction. Another chip's is one more subclass, listed in `selection.py`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from tilewright.backends.cuda.chips import Chip, Feature
from tilewright.backends.cuda.memory import Memory
from tilewright.backends.cuda.thread_ir import pointer
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, DType
from tilewright.ir.expr import Buffer, Const, Expr, Var, const, is_const, on_chip, static
from tilewright.ir.loops import guarded, over, read, write
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import negated
from tilewright.ir.stmt import Block, Copy, Fill, Gemm, Region
from tilewright.ir.visit import private_fragments
from tilewright.layouts.registers import Layout
from tilewright.layouts.tensor_core import K_BYTES, WarpGrid
from tilewright.passes.machine import AwaitGemms
from tilewright.passes.tf32 import rounded


@dataclass
class Fragments:
    """Puts a kernel's GEMM operands in the layouts that instructions need. `anchors` gathers the layouts so fixed."""

    kernel: Kernel
    anchors: dict[Buffer, Layout] = field(default_factory=dict)

    def new(self, name: str, layout: Layout, dtype: DType, op: Gemm) -> Region:
        buffer = on_chip(name, layout.shape, dtype, "fragment", op.span)
        self.anchors[buffer] = layout
        return Region.whole(buffer)

    def claim(self, region: Region, layout: Layout, dtype: DType) -> bool:
        """Gives a fragment the layout, if `region` is all of it and it is free to take one."""
        buffer = region.buffer
        is_free = buffer.scope == "fragment" and buffer not in private_fragments(self.kernel.body)
        fits = region == Region.whole(buffer) and buffer.dtype == dtype
        return is_free and fits and self.anchors.setdefault(buffer, layout) == layout

    def accumulator(self, op: Gemm, layout: Layout) -> tuple[Block, Region, Block]:
        """An accumulator in `layout`, and the copies that lead to it and back if `op.dst` cannot be that itself."""
        operand = op.a.buffer.dtype
        dtype = operand.wide if operand.is_float else INT32 if operand == INT8 else op.dst.buffer.dtype
        if op.dst.buffer not in (op.a.buffer, op.b.buffer) and self.claim(op.dst, layout, dtype):
            return (), op.dst, ()
        acc = self.new(f"{op.dst.buffer.name}_acc", layout, dtype, op)
        return guarded(op.accumulate, [Copy(acc, op.dst, span=op.span)]), acc, (Copy(op.dst, acc, span=op.span),)

    def holds_columns(self, a: Region, grid: WarpGrid) -> bool:
        """Whether A is whole instructions' worth of the columns of a fragment that already lies as an operand does."""
        buffer = a.buffer
        if a.axes != (0, 1) or len(buffer.shape) != 2 or buffer.dtype == FLOAT32 or not isinstance(a.starts[1], Const):
            return False
        first, (m, k) = static(a.starts[1]), buffer.sizes
        is_inside = is_const(a.starts[0], 0) and a.sizes[0] == m and 0 <= first <= k - a.sizes[1]
        is_aligned = first * buffer.dtype.bytes % K_BYTES == k * buffer.dtype.bytes % K_BYTES == 0
        return is_inside and is_aligned and self.anchors.get(buffer) == grid.a_operand(k, buffer.dtype.bytes)

    def a_operand(self, op: Gemm, layout: Layout) -> tuple[Block, Region]:
        """The whole of A in registers as the tensor cores take it, and what makes it so if it is not `op.a` itself."""
        dtype = op.a.buffer.dtype
        if self.claim(op.a, layout, dtype) and dtype != FLOAT32:
            return (), op.a
        a = self.new(f"{op.a.buffer.name}_operand", layout, dtype, op)
        if dtype != FLOAT32:
            return (Copy(a, op.a, span=op.span),), a
        return (over(a.shape, lambda at: write(a, at, rounded(read(op.a, at)), op.span), op.span),), a


class MatrixInstruction(ABC):
    """A family of tensor-core instructions. Each is `m` rows by a multiple of `n_unit` columns by `K_BYTES` along K.

    `threads` issue one together. `a_scopes` and `b_scopes` are where it reads its operands. In the tile IR it is a
    `statement`, whose `WarpGrid` gives the layouts of the accumulator and of the operands in registers.
    """

    name: str
    needs: Feature
    statement: type[Gemm]
    threads: int
    m: int
    n_unit: int = 8
    a_scopes: tuple[str, ...]
    b_scopes: tuple[str, ...]
    dtypes: tuple[DType, ...] = (FLOAT16, BFLOAT16, FLOAT32, INT8)  # And any two of the fp8 types.

    def k(self, dtype: DType) -> int:
        return K_BYTES // dtype.bytes

    def dtype_obstacle(self, op: Gemm) -> str | None:
        a, b = op.a.buffer.dtype, op.b.buffer.dtype
        if a == FLOAT32 and op.exact:
            return "exact float32 was asked for"
        is_fp8 = a.is_float and b.is_float and a.bits == b.bits == 8
        return None if is_fp8 or (a == b and a in self.dtypes) else f"they do not multiply {a}"

    def sparsity_obstacle(self, op: Gemm, chip: Chip) -> str | None:
        """Why its sparse form, which takes twice as much of B along K, cannot do a GEMM that has a `grid`."""
        return "it has no sparse form"

    @abstractmethod
    def grid(self, op: Gemm, kernel: Kernel) -> WarpGrid | str:
        """How the kernel's warps would divide the GEMM, or why this instruction cannot do it."""

    @abstractmethod
    def expand(self, op: Gemm, grid: WarpGrid, fragments: Fragments, chip: Chip) -> Block:
        """Tile IR that does the GEMM by `statement`s, with whatever moves its operands to where they are read."""

    @abstractmethod
    def issue(self, op: Gemm, memory: Memory, warp: Var) -> Block:
        """The thread IR of a `statement`."""

    def wait(self, op: AwaitGemms, memory: Memory) -> Block:
        """The thread IR that retires issued GEMMs. A synchronous instruction needs none."""
        return ()


def cleared(op: Gemm, acc: Region) -> Block:
    """Zeroes the accumulator where the GEMM does not accumulate, for instructions that always add."""
    return guarded(negated(op.accumulate), [Fill(acc, const(0, acc.buffer.dtype), span=op.span)])


def registers_at(memory: Memory, region: Region, *position: Expr) -> Expr:
    return pointer(region.buffer, memory.offset(region.buffer, region.element(position)))
