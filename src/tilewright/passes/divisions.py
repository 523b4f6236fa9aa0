"""Turns an integer division by zero into a fault, for the targets that run on the host. A GPU gives some value."""

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir.expr import FALSE, TRUE, Binary, Expr, Select, Var, all_of, binary, call, const
from tilewright.ir.loops import inside
from tilewright.ir.program import Kernel, Program
from tilewright.ir.simplify import bounds, simplify
from tilewright.ir.stmt import Assert, Atomic, Block, Copy, Im2col, Stmt, Store
from tilewright.ir.visit import loads_in, rewrite, subexpressions, walk


def _may_divide_by_zero(expr: Expr) -> bool:
    return isinstance(expr, Binary) and expr.op in ("//", "%") and bounds(expr.b)[0] <= 0 <= bounds(expr.b)[1]


def _divisors(expr: Expr, reached: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Each divisor that may be zero, inner ones first, with the condition under which it is evaluated."""
    conditions = [reached] * len(expr.operands)
    match expr:
        case Select(test):
            conditions[1:] = all_of([reached, test]), all_of([reached, call("not", test)])
        case Binary("and" | "or" as op, test):
            conditions[1] = all_of([reached, test if op == "and" else call("not", test)])
    for operand, condition in zip(expr.operands, conditions, strict=True):
        yield from _divisors(operand, condition)
    if _may_divide_by_zero(expr):
        yield expr.operands[1], reached


def _reads_no_padding(kernel: Kernel, given: frozenset[Var]) -> Expr:
    """A condition on the block under which it reads nothing outside a tensor."""
    places = [(load.buffer, load.indices) for load in loads_in(kernel.body)]
    for stmt in walk(kernel.body):
        if isinstance(stmt, Im2col):
            return FALSE
        if isinstance(stmt, Copy):
            places += [(stmt.src.buffer, stmt.src.starts), (stmt.src.buffer, stmt.src.ends)]
    tests = (inside(buffer, indices) for buffer, indices in places if buffer.scope == "global")
    return all_of(test if test.variables <= given and not test.buffers else FALSE for test in dict.fromkeys(tests))


def _checked(kernel: Kernel, scalars: frozenset[Var]) -> Kernel:
    if not any(map(_may_divide_by_zero, subexpressions(*(e for stmt in walk(kernel.body) for e in stmt.expressions)))):
        return kernel
    given = scalars.union(kernel.blocks)
    unpadded = _reads_no_padding(kernel, given)

    def check(stmt: Stmt) -> Block:
        checks: list[Stmt] = []
        for divisor, reached in dict.fromkeys(pair for expr in stmt.expressions for pair in _divisors(expr, TRUE)):
            if isinstance(stmt, Store | Atomic) and stmt.buffer.scope == "global":
                counts = inside(stmt.buffer, stmt.indices)
            else:
                counts = TRUE if divisor.variables <= scalars and not divisor.buffers else unpadded
            is_sound = binary(
                "or", call("not", all_of([counts, reached])), binary("!=", divisor, const(0, divisor.dtype))
            )
            if (is_sound := simplify(is_sound)) is not TRUE:
                checks.append(Assert(is_sound, "integer division by zero", span=stmt.span))
        return *checks, stmt

    return replace(kernel, body=rewrite(kernel.body, check))


def check_divisions(program: Program) -> Program:
    """Puts an assertion before each integer division whose divisor may be zero.

    Past a tensor's end a load gives 0, and what is computed from that is dropped. So a store that is skipped is not
    checked, and nor is a value on its way to an on-chip buffer, in a block that may have read such padding.
    """
    scalars = frozenset(argument for argument in program.arguments if isinstance(argument, Var))
    kernels = tuple(_checked(kernel, scalars) for kernel in program.kernels)
    return program if kernels == program.kernels else replace(program, kernels=kernels)
