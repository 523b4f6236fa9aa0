"""Makes the bounds checks of global accesses explicit, and keeps checks and masks out of the tiles that need none."""

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Binary,
    Const,
    Expr,
    Load,
    Select,
    Var,
    all_of,
    binary,
    const,
    parts_of,
    select,
)
from tilewright.ir.loops import atomic_where, guarded, inside
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import Linear, is_index, linear, negated, simplify
from tilewright.ir.stmt import Atomic, Block, If, Stmt, Store
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.visit import map_exprs, rewrite, rewriter, subexpressions, substitute_in, walk
from tilewright.passes.machine import Spread
from tilewright.passes.normalise import simplify_all

FEWEST_WORTH_A_VERSION = 16  # Iterations of a thread.


def check_bounds(kernel: Kernel) -> Kernel:
    """Afterwards no access is checked by itself: a global load is `Select(exists, load, 0)`, unless that was proved."""

    def check_load(expr: Expr) -> Expr:
        match expr:
            case Load(buffer, indices) if buffer.scope == "global":
                return select(inside(buffer, indices), expr, const(0, expr.dtype))
            case Select(outer, Select(inner, Load() as load, Const(0) as zero), otherwise) if otherwise is zero:
                return select(all_of([outer, inner]), load, zero)
        return expr

    def check_store(stmt: Stmt) -> Stmt | Block:
        if not isinstance(stmt, Store | Atomic) or stmt.buffer.scope != "global":
            return stmt
        exists = inside(stmt.buffer, stmt.indices)
        return guarded(exists, [stmt], stmt.span) if isinstance(stmt, Store) else atomic_where(exists, stmt)

    return replace(kernel, body=rewrite(map_exprs(kernel.body, rewriter(check_load)), check_store))


def _usual_outcomes(loop: Spread) -> Iterator[tuple[Expr, Expr]]:
    """The loop's tests, each with the outcome that leads to real work and not to a constant or to nothing."""
    for stmt in walk(loop.body):
        if isinstance(stmt, If) and not stmt.orelse:
            yield from ((part, TRUE) for part in parts_of(stmt.condition, "and"))
        for expr in subexpressions(*stmt.expressions):
            match expr:
                case Select(condition, _, Const()):
                    yield from ((part, TRUE) for part in parts_of(condition, "and"))
                case Select(condition, Const()):
                    yield from ((part, FALSE) for part in parts_of(condition, "or"))


def _for_all_iterations(test: Expr, loop: Spread, inner: frozenset[Var]) -> Expr:
    """A condition on the tile under which `test` holds throughout the loop. It is false if none is known."""
    if not isinstance(test, Binary) or test.op not in ("<", "<=") or test.buffers:
        return FALSE
    (a_box, a_rest), (b_box, b_rest) = (linear(side).partition(inner) for side in (test.a, test.b))
    dtype, boxes = test.a.dtype, (a_box, b_box)
    if not is_index(dtype) or not all(atom.variables <= set(loop.vars) for box in boxes for atom in box.terms):
        return FALSE
    if any(abs(end) > 2**27 for box in boxes for end in box.bounds):
        return FALSE
    a_worst = a_rest + Linear({}, int((a_box - b_box).bounds[1]))
    holds = binary(test.op, a_worst.expr(dtype), b_rest.expr(dtype))
    if all(form.fits(dtype) for form in (a_box + a_rest, b_box + b_rest, a_worst, b_rest)):
        return simplify(holds)
    far = int(dtype.limits[1]) - 2**29  # This far from the type's ends, nothing wraps.
    margins = [margin for rest in (a_rest, b_rest) for margin in (rest.expr(dtype) > -far, rest.expr(dtype) < far)]
    return simplify(all_of([*margins, holds]))


def skip_needless_masks(kernel: Kernel, uniformity: Uniformity) -> Kernel:
    """Loop versioning: a long loop gets an unmasked version, for the tiles that one test proves to be interior."""
    varying = [each for each in uniformity.varying if isinstance(each, Var)]

    def drop_idle_store(stmt: Stmt) -> Stmt | Block:
        return () if isinstance(stmt, Store) and stmt.value is Load(stmt.buffer, stmt.indices) else stmt

    def add_version(loop: Stmt) -> Stmt | Block:
        if not isinstance(loop, Spread) or loop.prefetch or loop.layout.register_count < FEWEST_WORTH_A_VERSION:
            return loop  # cp.async masks at no cost.
        inner = frozenset((*varying, *(var for stmt in walk([loop]) for var in stmt.binds)))
        settled: dict[Expr, Expr] = {}
        conditions: list[Expr] = []
        for test, outcome in dict(_usual_outcomes(loop)).items():
            condition = _for_all_iterations(test if outcome is TRUE else negated(test), loop, inner)
            if condition is not FALSE:
                settled[test] = outcome
                conditions += parts_of(condition, "and")
        if not settled:
            return loop
        body = rewrite(substitute_in(loop.body, settled), drop_idle_store)
        interior = simplify(all_of(dict.fromkeys(conditions)))
        if not body:
            return guarded(negated(interior), [loop], loop.span)
        return If(interior, (replace(loop, body=body),), (loop,), span=loop.span)

    return simplify_all(replace(kernel, body=rewrite(simplify_all(kernel).body, add_version)))
