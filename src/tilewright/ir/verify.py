"""Checks the invariants that the IR's docstrings state, so that a broken pass fails here and not in a C++ compiler."""

from collections.abc import Iterable

from tilewright.errors import InternalError
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Access, Binary, Expr, Load, Select, Var
from tilewright.ir.printer import text
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import (
    Atomic,
    Block,
    Break,
    Continue,
    Copy,
    For,
    If,
    Let,
    Parallel,
    Scan,
    Stmt,
    Store,
    Sync,
    TileOp,
    While,
)
from tilewright.ir.visit import is_loop, subexpressions


def expression_fault(expr: Expr) -> str | None:
    match expr:
        case Binary(_, a, b) if a.dtype != b.dtype:
            return "the operands differ in type"
        case Select(condition, a, b) if condition.dtype != BOOL or a.dtype != b.dtype:
            return "a select is mistyped"
        case Access(buffer, indices) if len(indices) != len(buffer.shape):
            return f"`{buffer.name}` has the wrong number of indices"
    return None


def _statement_fault(stmt: Stmt, in_loop: bool, in_parallel: bool) -> str | None:
    match stmt:
        case Store(buffer, indices, value) | Atomic(_, buffer, indices, value):
            is_sound = value.dtype == buffer.dtype and len(indices) == len(buffer.shape)
            return None if is_sound else "the value or the indices do not suit the buffer"
        case Let(var, value) if var.dtype != value.dtype:
            return "the value does not suit the name"
        case If(condition) | While(condition) if condition.dtype != BOOL:
            return "the condition is not a bool"
        case Break() | Continue() if not in_loop:
            return "there is no loop to leave"
        case Parallel() | TileOp() | Sync() if in_parallel:
            return "it stands inside a parallel loop"
        case For() | Parallel() | TileOp() if any(isinstance(each, Load) for each in subexpressions(*stmt.expressions)):
            return "an extent or an offset holds a load"
        case Copy(dst, src) | Scan(dst, src) if dst.shape != src.shape:
            return "the regions differ in shape"
    return None


def _visit(block: Block, bound: frozenset[Var], in_loop: bool, in_parallel: bool) -> None:
    for stmt in block:
        visible = bound.union(stmt.binds) if stmt.blocks else bound
        unbound = [var.name for expr in stmt.expressions for var in expr.variables - visible]
        faults = (
            f"`{unbound[0]}` is not bound" if unbound else None,
            _statement_fault(stmt, in_loop, in_parallel),
            *map(expression_fault, subexpressions(*stmt.expressions)),
        )
        if fault := next(filter(None, faults), None):
            raise InternalError(f"invalid IR: {fault}; this is a bug in Tilewright", stmt.span, note=text(stmt))
        is_parallel = isinstance(stmt, Parallel)
        for inner in stmt.blocks:
            _visit(inner, visible, is_loop(stmt) or (in_loop and not is_parallel), in_parallel or is_parallel)
        bound = bound if stmt.blocks else bound.union(stmt.binds)


def verify(kernel: Kernel, given: Iterable[Var]) -> None:
    """`given` are the variables that the launch binds, besides the kernel's own."""
    _visit(kernel.body, frozenset((*given, *kernel.binds)), in_loop=False, in_parallel=False)
