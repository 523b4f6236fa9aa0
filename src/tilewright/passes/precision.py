"""Uses approximate math functions where their error cannot be seen, because the result is then rounded to 16 bits."""

from collections.abc import Collection
from dataclasses import replace

from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Access, Address, Binary, Buffer, Call, Cast, Const, Expr, Select, Var, call, cast
from tilewright.ir.functions import function
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Block, Copy, If, Let, Parallel, Stmt, Store
from tilewright.ir.visit import is_loop, jumps_out, map_blocks, map_fields
from tilewright.passes.dataflow import overwrites

Exact = set[Var | Buffer]  # The names and buffers whose present values are needed in full precision.


def _is_never_negative(expr: Expr) -> bool:
    match expr:
        case Const(value):
            return value >= 0
        case Call(name):
            return name in ("exp", "exp2", "sigmoid", "sqrt", "rsqrt", "abs")
    return False


def _cheapened(expr: Expr, rounded: bool, exact: Exact) -> Expr:
    """`rounded` says that only a small relative error matters. Adds to `exact` what is needed in full."""
    if isinstance(expr, Var | Access) and (isinstance(expr, Address) or not rounded):
        exact.add(expr if isinstance(expr, Var) else expr.buffer)
    narrow = expr.dtype.is_narrow_float
    rounded = narrow or (rounded and expr.dtype == FLOAT32)
    match expr:
        case Cast() | Select() | Call("neg" | "abs") | Binary("*" | "/" | "min" | "max"):
            passes_on = rounded
        case Binary("+", a, b):
            passes_on = rounded and _is_never_negative(a) and _is_never_negative(b)
        case _:
            passes_on = False
    operands = [_cheapened(operand, passes_on, exact) for operand in expr.operands]
    coarse = function(expr.name).coarse if isinstance(expr, Call) else None
    if isinstance(expr, Binary) and expr.op == "/":
        coarse = "coarse_divide"
    is_approximate = isinstance(expr, Call) and function(expr.name).is_approximate and expr.dtype == FLOAT32
    if coarse and (rounded or is_approximate):
        return cast(call(coarse, *(cast(operand, FLOAT32) for operand in operands)), expr.dtype)
    return expr.with_operands(operands)


def _visit(block: Block, exact: Exact, later: Exact) -> Block:
    """Walks backward. `exact` holds what the rest of the block needs, and `later` what stays needed regardless."""
    result = []
    for stmt in reversed(block):
        result.append(_statement(stmt, exact, later))
    return tuple(reversed(result))


def _statement(stmt: Stmt, exact: Exact, later: Exact) -> Stmt:
    def is_rounded(target: Var | Buffer) -> bool:
        is_private = isinstance(target, Var) or target.scope != "global"
        return target.dtype.is_narrow_float or (is_private and target not in exact and target not in later)

    def in_full(value: object) -> object:
        return _cheapened(value, False, exact) if isinstance(value, Expr) else value

    replaced = {buffer for buffer in stmt.effects.writes if buffer.scope != "global" and overwrites(stmt, buffer)}
    match stmt:
        case Let(var, value):
            return replace(stmt, value=_cheapened(value, is_rounded(var), exact))
        case Store(buffer, indices, value):
            value = _cheapened(value, is_rounded(buffer), exact)
            return replace(stmt, value=value, indices=tuple(_cheapened(index, False, exact) for index in indices))
        case Copy(dst, src):
            rounded = dst.buffer.dtype.is_float and is_rounded(dst.buffer)
            exact -= replaced
            exact.update(() if rounded else (src.buffer,))
            return stmt
        case Parallel(body=body):
            inner: Exact = set()
            stmt = replace(stmt, body=_visit(body, inner, exact | later))
            exact -= replaced
            exact |= inner
            return stmt
    if is_loop(stmt) or isinstance(stmt, If):
        # An error that is carried around a loop could grow, so what a loop reads is exact when an iteration ends.
        after = exact | (stmt.effects.reads if is_loop(stmt) else set())
        kept = later | after if any(map(jumps_out, stmt.blocks)) else later

        def visit_branch(branch: Block) -> Block:
            needs = set(after)
            branch = _visit(branch, needs, kept)
            exact.update(needs)
            return branch

        stmt = map_blocks(stmt, visit_branch)
    exact.update(stmt.inputs)
    return stmt if stmt.binds and not stmt.outputs else map_fields(stmt, in_full)


def use_coarse_math(kernel: Kernel, exact: Collection[Buffer] = ()) -> Kernel:
    """Multiplications, divisions and selects do not magnify a relative error, so those may lie before the rounding.

    What is stored to the buffers in `exact` is needed in full, whether or not the kernel reads it.
    """
    return replace(kernel, body=_visit(kernel.body, set(), set(exact)))
