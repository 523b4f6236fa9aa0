"""Turns the elements of tiles into offsets: in registers, in shared memory, and in tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.backends.cuda.chips import Chip
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import ZERO, Access, Buffer, Expr, Var, as_expr, cast, dense_strides, total
from tilewright.ir.simplify import bounds, simplify
from tilewright.ir.stmt import Atomic, Block, Evaluate, Stmt, Store
from tilewright.ir.visit import map_exprs, rewrite, rewriter, substitute
from tilewright.layouts.registers import Layout
from tilewright.layouts.shared import SharedLayout


def _tensor_offset(tensor: Buffer, indices: Sequence[Expr]) -> Expr:
    """64 bits wide, unless the whole tensor is proved to lie within 2^31 elements."""
    reach = sum(bounds(size)[1] * bounds(stride)[1] for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    if reach > 2**31 and tensor.strides != (as_expr(1),):
        indices = [cast(index, INT64) for index in indices]
    return total(index * stride for index, stride in zip(indices, tensor.strides, strict=True))


@dataclass(frozen=True)
class Memory:
    """`stages` gives, for a multi-buffered tile, the stage that the thread is at.

    The tensors in `unaligned` may start anywhere; the others start at a multiple of 16 bytes.
    """

    chip: Chip
    thread: Var
    unaligned: frozenset[Buffer]
    fragments: Mapping[Buffer, Layout]
    shared: Mapping[Buffer, SharedLayout]
    stages: Mapping[Buffer, Expr]

    def stage_start(self, buffer: Buffer) -> Expr:
        return self.stages.get(buffer, ZERO) * (self.shared[buffer].bytes // buffer.dtype.bytes)

    def register_count(self, buffer: Buffer) -> int:
        return self.fragments[buffer].register_count if buffer.scope == "fragment" else math.prod(buffer.sizes)

    def offset(self, buffer: Buffer, indices: Sequence[Expr]) -> Expr:
        match buffer.scope:
            case "global":
                return simplify(_tensor_offset(buffer, indices))
            case "shared":
                return simplify(self.stage_start(buffer) + self.shared[buffer].offset(indices))
            case "fragment":
                return simplify(as_expr(self.fragments[buffer].register(indices)))
        return simplify(
            total(index * stride for index, stride in zip(indices, dense_strides(buffer.shape), strict=True))
        )

    def flatten(self, block: Sequence[Stmt], *, spread: bool = False) -> Block:
        """Gives every access one index. In a `spread` loop all threads use the same register, so thread 0 names it."""

        def flat(buffer: Buffer, indices: Sequence[Expr]) -> tuple[Expr]:
            if spread and buffer.scope == "fragment":
                indices = [substitute(index, {self.thread: ZERO}) for index in indices]
            return (self.offset(buffer, indices),)

        def flatten_load(expr: Expr) -> Expr:
            return type(expr)(expr.buffer, flat(expr.buffer, expr.indices)) if isinstance(expr, Access) else expr

        def flatten_store(stmt: Stmt) -> Stmt:
            return replace(stmt, indices=flat(stmt.buffer, stmt.indices)) if isinstance(stmt, Store | Atomic) else stmt

        loads = rewriter(flatten_load)
        return rewrite(map_exprs(block, lambda e: e if isinstance(e, Var) else simplify(loads(e))), flatten_store)

    def flatten_expr(self, expr: Expr) -> Expr:
        return self.flatten([Evaluate(expr)])[0].expressions[0]
