"""Takes divisions by launch-time sizes out of the loops that they do not depend on.

Each costs a dozen instructions. NVRTC does not move one out of a branch, since it might trap, so under the masks of a
vector's lanes it would be done again for every lane.
"""

from collections.abc import Iterator, Set

from tilewright.ir.expr import Binary, Const, Expr, Var
from tilewright.ir.simplify import bounds, variable_for
from tilewright.ir.stmt import Block, For, Let, Stmt
from tilewright.ir.visit import map_exprs, rewrite, subexpressions, substitute, walk


def _is_slow(expr: Expr) -> bool:
    return isinstance(expr, Binary) and expr.op in ("//", "%") and not isinstance(expr.b, Const)


def _invariant_divisions(expr: Expr, bound: Set[Var]) -> Iterator[Expr]:
    """The outermost ones, that cannot divide by zero."""
    if _is_slow(expr) and not expr.buffers and bound.isdisjoint(expr.variables):
        if all(bounds(each.operands[1])[0] > 0 for each in subexpressions(expr) if _is_slow(each)):
            yield expr
    elif any(map(_is_slow, subexpressions(expr))):
        for operand in expr.operands:
            yield from _invariant_divisions(operand, bound)


def hoist_divisions(block: Block) -> Block:
    def hoist(loop: Stmt) -> Stmt | Block:
        if not isinstance(loop, For) or any(isinstance(stmt, For) for stmt in walk(loop.body)):
            return loop
        bound = {var for stmt in walk([loop]) for var in stmt.binds}
        found = (x for stmt in walk(loop.body) for expr in stmt.expressions for x in _invariant_divisions(expr, bound))
        names = {each: variable_for("hoisted", each) for each in dict.fromkeys(found)}
        return *map(Let, names.values(), names), *map_exprs([loop], lambda expr: substitute(expr, names))

    has_any = any(map(_is_slow, subexpressions(*(expr for stmt in walk(block) for expr in stmt.expressions))))
    return rewrite(block, hoist) if has_any else block
