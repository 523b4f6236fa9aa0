"""Rounds the float32 operands of tensor-core GEMMs to TF32. The tensor cores only truncate, which biases sums.

Operands in registers are rounded where instructions are chosen. This file is about those in shared memory, which wgmma
reads directly.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Buffer, Call, Const, Expr, Load, call
from tilewright.ir.loops import over, read, write
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Atomic, Block, Evaluate, Gemm, Region, Stmt, Store
from tilewright.ir.visit import map_exprs, relocate, rewrite, rewriter, walk
from tilewright.passes.machine import AsyncGemm


def rounded(value: Expr) -> Expr:
    """`value` as an operand of the tensor cores."""
    is_zero = isinstance(value, Const) and value.value == 0
    return call("round_to_tf32", value) if value.dtype == FLOAT32 and not is_zero else value


def _shared_operands(stmt: Stmt) -> list[Region]:
    """The tiles in shared memory that the statement takes as TF32."""
    if not isinstance(stmt, Gemm) or stmt.exact or not stmt.a.buffer.dtype == stmt.b.buffer.dtype == FLOAT32:
        return []
    return [operand for operand in (stmt.a, stmt.b) if operand.buffer.scope == "shared"]


def mark_tf32_buffers(kernel: Kernel) -> Kernel:
    """Makes `tf32` the shared buffers that nothing but TF32 GEMMs read, so that they may be rounded on the way in."""
    operands = dict.fromkeys(operand.buffer for stmt in walk(kernel.body) for operand in _shared_operands(stmt))
    if not operands:
        return kernel
    exact: set[Buffer] = set()
    for stmt in walk(kernel.body):
        exact.update(*(expr.buffers for expr in stmt.expressions), () if _shared_operands(stmt) else stmt.inputs)
        exact.update(stmt.outputs if isinstance(stmt, Atomic | Evaluate) else ())
    body = kernel.body
    for buffer in operands:
        if buffer not in exact and not buffer.tf32:
            body = relocate(body, buffer, replace(buffer, tf32=True))
    return replace(kernel, body=body)


def round_shared_operands(kernel: Kernel) -> Kernel:
    """Needs expanded tile operations, and pipelined loads. TMA rounds the `tf32` buffers that it fills by itself.

    cp.async cannot round. Its rings are not `tf32`, and wgmma's threads round each stage in place once it has arrived.
    """
    if not any(buffer.tf32 for buffer in kernel.buffers) and not any(map(_shared_operands, walk(kernel.body))):
        return kernel

    def in_place(tile: Region, gemm: Stmt) -> Stmt:
        def element(position: Sequence[Expr]) -> Block:
            return write(tile, position, rounded(read(tile, position)), gemm.span)

        return over(tile.shape, element, gemm.span)

    def at_writers(stmt: Stmt) -> Stmt | Block:
        if isinstance(stmt, Store) and stmt.buffer.tf32:
            return replace(stmt, value=rounded(stmt.value))
        if isinstance(stmt, AsyncGemm):
            return *(in_place(tile, stmt) for tile in _shared_operands(stmt) if not tile.buffer.tf32), stmt
        return stmt

    def only_once(expr: Expr) -> Expr:
        match expr:
            case Call("round_to_tf32", (Load(Buffer(tf32=True)) as load,)):
                return load
        return expr

    return replace(kernel, body=map_exprs(rewrite(kernel.body, at_writers), rewriter(only_once)))
