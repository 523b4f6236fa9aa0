"""Predicates the divergent branches in which threads pass data to each other, so that barriers can be placed there.

A barrier needs all threads, so `if c: a; b` becomes `if c: a` and `if c: b`, and a test moves inside a loop.
"""

from collections import Counter
from dataclasses import replace

from tilewright.ir.expr import TRUE, Binary, Expr, Extern, all_of, call, const, parts_of, select
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import bounds, variable_for
from tilewright.ir.stmt import Atomic, Block, For, If, Let, Parallel, Stmt, Store, Sync, TileOp, While
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.visit import jumps_out, map_blocks, subexpressions, walk
from tilewright.passes.fragment_access import accesses_in

MOST_STEPS = 1024


def _passes_data(branch: If, kernel: Kernel, uniformity: Uniformity) -> bool:
    """Whether several threads may touch what the branch writes to shared memory, and it does not order that itself."""
    inner = list(walk([branch]))
    is_for_one = not branch.orelse and any(
        isinstance(test, Binary) and test.op == "==" and test.a is kernel.thread and not uniformity.varies(test.b)
        for test in parts_of(branch.condition, "and")
    )
    may_wait = any(isinstance(stmt, While | Sync | Parallel | TileOp) for stmt in inner) or any(
        isinstance(expr, Extern) for stmt in inner for expr in subexpressions(*stmt.expressions)
    )
    places = Counter(access.buffer for access in accesses_in([branch], "shared"))
    return not (is_for_one or may_wait) and any(places[buffer] > 1 for buffer in branch.effects.writes)


def predicate_divergent_branches(kernel: Kernel) -> Kernel:
    uniformity = Uniformity(kernel)

    def arms(branch: If, active: Expr) -> Block:
        tests = branch.condition, call("not", branch.condition)
        lets = [Let(variable_for("taken", test), all_of([active, test]), span=branch.span) for test in tests]
        return *lets, *under(lets[0].var, branch.body), *under(lets[1].var, branch.orelse)

    def under(active: Expr, block: Block) -> Block:
        result: list[Stmt] = []
        for index, stmt in enumerate(block):
            match stmt:
                case Atomic() if stmt.binds:  # Its name cannot leave the branch.
                    return *result, If(active, block[index:], span=stmt.span)
                case Let(var, value):
                    uniformity.varying.add(var)
                    result.append(replace(stmt, value=select(active, value, const(0, value.dtype))))
                case Store(buffer, _, value) if buffer.scope == "shared" and buffer in value.buffers:
                    let = Let(variable_for("value", value), value, span=stmt.span)
                    result += under(active, (let, replace(stmt, value=let.var)))
                case If():
                    result += arms(stmt, active)
                case For() if (uniform := with_uniform_steps(stmt)) is not stmt:
                    result += under(active, (uniform,))
                case For(body=body) if not uniformity.diverges(stmt) and not jumps_out(body):
                    result.append(replace(stmt, body=under(active, body)))
                case _:
                    result.append(If(active, (stmt,), span=stmt.span))
        return tuple(result)

    def with_uniform_steps(loop: For) -> For:
        """A loop whose trip count differs between threads, as the longest of those loops with a test inside."""
        most = bounds(loop.extent)[1]
        if not uniformity.varies(loop.extent) or most > MOST_STEPS or jumps_out(loop.body):
            return loop
        return replace(loop, extent=const(int(most)), body=(If(loop.var < loop.extent, loop.body, span=loop.span),))

    def visit(block: Block) -> Block:
        return tuple(new for stmt in block for new in opened(stmt))

    def opened(stmt: Stmt) -> Block:
        if not uniformity.diverges(stmt):
            return (stmt if isinstance(stmt, Parallel) else map_blocks(stmt, visit),)
        if isinstance(stmt, For) and _passes_data(If(TRUE, (stmt,)), kernel, uniformity):
            return under(TRUE, (stmt,))
        if isinstance(stmt, If) and not jumps_out([stmt]) and _passes_data(stmt, kernel, uniformity):
            return arms(stmt, TRUE)
        return (stmt,)

    return replace(kernel, body=visit(kernel.body))
