"""Shapes innermost loops so that the C++ compiler vectorises them.

Bounds checks are comparisons that are linear in the loop's variable, so they all hold on one interval. The loop is
split into that interval, which runs without them, and the parts before and after it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Binary,
    Buffer,
    Const,
    Expr,
    Select,
    Var,
    all_of,
    cast,
    const,
    maximum,
    minimum,
    parts_of,
    select,
)
from tilewright.ir.simplify import Linear, bounds, exact, is_index, simplify
from tilewright.ir.stmt import Assert, Atomic, Block, For, If, Let, Parallel, Print, Stmt, Store, While, effects_of
from tilewright.ir.visit import jumps_out, loads_in, map_exprs, rewrite, rewriter, subexpressions, substitute_in, walk

_SHORTEST_WORTH_CUTTING = 4


@dataclass(frozen=True, eq=False)
class Scope(Stmt):
    """A block of its own for the names that `body` binds."""

    body: Block

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Interval(Stmt):
    """Runs `body` for `var` from `start` up to `stop`. If `independent`, no iteration touches what another writes."""

    var: Var
    start: Expr
    stop: Expr
    body: Block
    independent: bool

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(frozen=True)
class _Limit:
    """The comparison `slope * var + rest < 0`, where `rest` is the same in every iteration."""

    slope: int
    rest: Expr


class _Loop:
    """An innermost loop, with the values that are the same in every iteration moved to `setup`."""

    def __init__(self, var: Var, body: Block, overlapping: frozenset[Buffer]) -> None:
        self.var, self.body = var, body
        self.setup: list[Stmt] = []
        written = effects_of(body).writes
        self._written = written | overlapping if written & overlapping else written
        bindings = Counter(bound for stmt in walk(body) for bound in stmt.binds)
        self._varying = {var, *bindings}
        for name in (name for name, count in bindings.items() if count == 1):
            self._open_up(name)

    def _open_up(self, name: Var) -> None:
        """Moves a name's definition out of the loop, or writes it in place if it may be part of a limit."""
        let = next((stmt for stmt in walk(self.body) if isinstance(stmt, Let) and stmt.var is name), None)
        if let is None:
            return
        value, others = simplify(let.value), rewrite(self.body, lambda stmt: () if stmt is let else stmt)
        is_test = value.dtype == BOOL and all(map(self.limit, parts_of(value, "and")))
        if self.is_fixed(value):
            self.setup.append(replace(let, value=value))
            self._varying.remove(name)
            self.body = others
        elif is_test or (is_index(value.dtype) and self._as_limit(exact(value))):
            self.body = substitute_in(others, {name: value})

    def is_fixed(self, expr: Expr) -> bool:
        return not (expr.variables & self._varying or expr.buffers & self._written)

    def _as_limit(self, form: Linear) -> _Limit | None:
        moving = {atom: c for atom, c in form.terms.items() if not self.is_fixed(atom)}
        rest = form - Linear(moving)
        if max(map(abs, rest.bounds)) > 2**62:  # Solving it might wrap.
            return None
        match list(moving.items()):
            case []:
                return _Limit(0, rest.expr(INT64))
            case [(atom, slope)] if atom is self.var:
                return _Limit(slope, rest.expr(INT64))
            case [(Binary("//", dividend, Const(by)), 1)] if by > 0:  # x // by < n is x < n * by.
                return self._as_limit(exact(dividend) + rest * int(by))
            case [(Binary("//", dividend, Const(by)), -1)] if by > 0:  # n < x // by is (n + 1) * by - 1 < x.
                return self._as_limit(rest * int(by) + Linear({}, int(by) - 1) - exact(dividend))
        return None

    def limit(self, test: Expr) -> _Limit | None:
        match test:
            case Binary("<" | "<=" as op, a, b) if is_index(a.dtype):
                return self._as_limit(exact(simplify(a)) - exact(simplify(b)) - Linear({}, int(op == "<=")))
        return None

    def limits(self, condition: Expr) -> list[_Limit]:
        return [limit for limit in map(self.limit, parts_of(condition, "and")) if limit]

    def guards(self) -> Iterator[Expr]:
        """The conditions that usually hold: those with nothing to do, or only a constant to give, when they fail."""
        for stmt in walk(self.body):
            if isinstance(stmt, If) and all(isinstance(other, Assert) for other in stmt.orelse):
                yield stmt.condition
            for expr in subexpressions(*stmt.expressions):
                if isinstance(expr, Select) and isinstance(expr.otherwise, Const):
                    yield expr.condition

    def specialised(self, limits: Sequence[_Limit], *, hold: bool) -> Block:
        """The body for the iterations in which all of `limits` hold, or for those in which some do not."""

        def decide(condition: Expr) -> Expr:
            if hold:
                return all_of(test for test in parts_of(condition, "and") if self.limit(test) not in limits)
            return FALSE if set(limits) <= set(self.limits(condition)) else condition

        def in_expression(expr: Expr) -> Expr:
            return select(decide(expr.condition), expr.then, expr.otherwise) if isinstance(expr, Select) else expr

        def in_statement(stmt: Stmt) -> Stmt | Sequence[Stmt]:
            if not isinstance(stmt, If):
                return stmt
            condition = decide(stmt.condition)
            if condition not in (TRUE, FALSE):
                return replace(stmt, condition=condition)
            taken = stmt.body if condition is TRUE else stmt.orelse
            return Scope(taken, span=stmt.span) if any(inner.binds for inner in taken) else taken

        return rewrite(map_exprs(self.body, rewriter(in_expression)), in_statement)


def _solve(limits: Sequence[_Limit], extent: Expr) -> tuple[Expr, Expr]:
    """The interval within 0 and `extent` on which the limits hold. If it is empty its stop may precede its start."""
    starts = [limit.rest // -limit.slope + 1 for limit in limits if limit.slope < 0]
    stops = [(limit.slope - 1 - limit.rest) // limit.slope for limit in limits if limit.slope > 0]
    possible = all_of(limit.rest < 0 for limit in limits if limit.slope == 0)
    start = minimum(reduce(maximum, starts, cast(0, INT64)), maximum(extent, 0))
    return simplify(start), simplify(select(possible, reduce(minimum, stops, cast(extent, INT64)), 0))


def _are_independent(var: Var, body: Block) -> bool:
    """Whether iterations that are independent for the language are so in memory too, which is safe to promise.

    They are not if they share a local array, or meet in atomics. Single variables live in registers and do not count.
    """
    statements = list(walk(body))
    if any(isinstance(stmt, Atomic | Print | Assert) for stmt in statements):
        return False
    places: dict[Buffer, set[tuple[Expr, ...]]] = {buffer: set() for buffer in effects_of(body).writes if buffer.shape}
    accesses = [(stmt.buffer, stmt.indices) for stmt in statements if isinstance(stmt, Store)]
    for buffer, indices in (*accesses, *((load.buffer, load.indices) for load in loads_in(body))):
        if buffer in places:
            places[buffer].add(tuple(map(simplify, indices)))
    return all(
        buffer.scope != "local" and len(found) == 1 and any(var in index.variables for index in next(iter(found)))
        for buffer, found in places.items()
    )


def _cut(original: For, overlapping: frozenset[Buffer], *, parallel: bool) -> Stmt:
    var, extent = original.var, cast(original.extent, original.var.dtype)
    loop = _Loop(var, original.body, overlapping)
    limits = list(dict.fromkeys(limit for guard in loop.guards() for limit in loop.limits(guard)))

    def part(start: Expr, stop: Expr, body: Block) -> Block:
        independent = parallel and _are_independent(var, body)
        return (Interval(var, start, stop, body, independent),) if body and start is not stop else ()

    def named(name: str, value: Expr) -> Expr:
        if isinstance(value, Const):
            return cast(value, var.dtype)
        loop.setup.append(Let(bound := Var(name, var.dtype), cast(value, var.dtype)))
        return bound

    zero = const(0, var.dtype)
    if not limits:
        return Scope((*loop.setup, *part(zero, extent, loop.body)), span=original.span)
    first, last = _solve(limits, extent)
    start = named("start", first)
    stop = named("stop", simplify(maximum(last, cast(start, INT64))))
    within, outside = (loop.specialised(limits, hold=hold) for hold in (True, False))
    parts = (*part(zero, start, outside), *part(start, stop, within), *part(stop, extent, outside))
    return Scope((*loop.setup, *parts), span=original.span)


def _serial(loop: For, overlapping: frozenset[Buffer], *, parallel: bool = False) -> Stmt:
    is_innermost = not any(isinstance(stmt, For | While | Interval) for stmt in walk(loop.body))
    worth_it = is_innermost and not jumps_out(loop.body) and bounds(loop.extent)[1] >= _SHORTEST_WORTH_CUTTING
    return _cut(loop, overlapping, parallel=parallel) if worth_it else loop


def _nest(loop: Parallel, overlapping: frozenset[Buffer]) -> Stmt:
    axes = list(zip(loop.vars, loop.extents, strict=True))
    axes.sort(key=lambda axis: bounds(axis[1])[1] > 1)  # An axis with one point must not be the innermost.
    body = loop.body
    for var, extent in reversed(axes):
        body = (_serial(For(var, extent, body, span=loop.span), overlapping, parallel=True),)
    return body[0] if axes else Scope(body, span=loop.span)


def vectorise(body: Block, overlapping: frozenset[Buffer]) -> Block:
    """Takes a body from `lowering.lower`, and leaves no `Parallel`. `overlapping` tensors may share memory."""

    def rule(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Parallel):
            return _nest(stmt, overlapping)
        return _serial(stmt, overlapping) if isinstance(stmt, For) else stmt

    return rewrite(body, rule)
