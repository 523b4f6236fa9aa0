"""Traversal and rewriting of expressions and statements."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

from tilewright.ir.expr import Access, Binary, Buffer, Expr, Extern, Load, Select, Var, cast
from tilewright.ir.stmt import Atomic, Block, Break, Continue, Evaluate, For, If, Parallel, Region, Stmt, Store, While

S = TypeVar("S", bound=Stmt)


def subexpressions(*roots: Expr, eager: bool = False) -> Iterator[Expr]:
    """Each distinct node once, parents first. With `eager`, only those that are sure to be evaluated."""
    seen: set[Expr] = set()
    pending = list(reversed(roots))
    while pending:
        expr = pending.pop()
        if expr not in seen:
            seen.add(expr)
            yield expr
            pending += reversed(eager_operands(expr) if eager else expr.operands)


def eager_operands(expr: Expr) -> tuple[Expr, ...]:
    """The operands that are evaluated whenever `expr` is."""
    is_lazy = isinstance(expr, Select) or (isinstance(expr, Binary) and expr.op in ("and", "or"))
    return expr.operands[:1] if is_lazy else expr.operands


def rewriter(rule: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A function that applies `rule` to every node of an expression, operands first."""
    done: dict[Expr, Expr] = {}

    def visit(expr: Expr) -> Expr:
        if expr not in done:
            operands = tuple(map(visit, expr.operands))
            done[expr] = rule(expr if operands == expr.operands else expr.with_operands(operands))
        return done[expr]

    return visit


def _substitution(values: Mapping[Any, Expr], *, converts: bool = False) -> Callable[[Expr], Expr]:
    """Replaces all the keys at once. A value may be a key too, and stays even where arithmetic folds down to it."""
    done: dict[Expr, Expr] = {}

    def visit(expr: Expr) -> Expr:
        if expr not in done:
            operands = tuple(map(visit, expr.operands))
            new = expr if operands == expr.operands else expr.with_operands(operands)
            is_key = new in values and (new is expr or isinstance(expr, Access))
            done[expr] = (cast(values[new], new.dtype) if converts else values[new]) if is_key else new
        return done[expr]

    return visit


def substitute(expr: Expr, values: Mapping[Any, Expr]) -> Expr:
    return _substitution(values)(expr)


def walk(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement, nested ones included, in program order."""
    for stmt in block:
        yield stmt
        for inner in stmt.blocks:
            yield from walk(inner)


def with_ancestors(block: Block, ancestors: tuple[Stmt, ...] = ()) -> Iterator[tuple[Stmt, tuple[Stmt, ...]]]:
    """Every statement, with those that enclose it, outermost first."""
    for stmt in block:
        yield stmt, ancestors
        for inner in stmt.blocks:
            yield from with_ancestors(inner, (*ancestors, stmt))


def map_blocks(stmt: S, change: Callable[[Block], Iterable[Stmt]]) -> S:
    """`stmt` with `change` applied to the blocks nested directly in it. It is the same object if none changes."""
    changed = tuple(tuple(change(block)) for block in stmt.blocks)
    if changed == stmt.blocks:
        return stmt
    replacements: dict[str, Any] = dict(zip(("body", "orelse"), changed, strict=False))
    return replace(stmt, **replacements)


def rewrite(block: Sequence[Stmt], rule: Callable[[Stmt], Stmt | Sequence[Stmt]]) -> Block:
    """Replaces every statement, inner ones first, by what `rule` returns for it."""
    result: list[Stmt] = []
    for stmt in block:
        new = rule(map_blocks(stmt, lambda inner: rewrite(inner, rule)))
        result += [new] if isinstance(new, Stmt) else new
    return tuple(result)


def splice(block: Block, changes: Mapping[Stmt, Sequence[Stmt]]) -> Block:
    """Replaces the given statements, wherever they stand."""
    return tuple(
        new
        for stmt in block
        for new in (changes[stmt] if stmt in changes else (map_blocks(stmt, lambda inner: splice(inner, changes)),))
    )


def rewrite_blocks(block: Sequence[Stmt], rule: Callable[[Block], Sequence[Stmt]]) -> Block:
    """Replaces every block, inner ones first, by what `rule` returns for it."""
    return tuple(rule(tuple(map_blocks(stmt, lambda inner: rewrite_blocks(inner, rule)) for stmt in block)))


def map_fields(stmt: S, change: Callable[[Any], Any]) -> S:
    """`stmt` with `change` applied to each of its own fields, and to each item of those that are tuples."""

    def visit(value: Any) -> Any:
        return tuple(map(visit, value)) if type(value) is tuple else change(value)

    old = {each.name: getattr(stmt, each.name) for each in fields(stmt) if each.name not in ("body", "orelse")}
    new = {name: visit(value) for name, value in old.items()}
    return stmt if new == old else replace(stmt, **new)


def map_exprs(block: Sequence[Stmt], change: Callable[[Expr], Expr]) -> Block:
    """Applies `change` to every whole expression of every statement, the variables that they bind included."""

    def visit(value: Any) -> Any:
        if isinstance(value, Region):
            return replace(value, starts=tuple(map(change, value.starts)), shape=tuple(map(change, value.shape)))
        return change(value) if isinstance(value, Expr) else value

    return rewrite(block, lambda stmt: map_fields(stmt, visit))


def substitute_in(block: Sequence[Stmt], values: Mapping[Any, Expr]) -> Block:
    """Each value is converted to the type of what it stands for."""
    return map_exprs(block, _substitution(values, converts=True))


def instantiate(block: Sequence[Stmt], values: Mapping[Var, Expr]) -> Block:
    """A copy of `block` that may stand beside it: new statements with new variables, and `values` put in."""
    fresh = {var: replace(var) for stmt in walk(block) for var in stmt.binds}
    return rewrite(substitute_in(block, {**fresh, **values}), replace)


Placement = Callable[[tuple[Expr, ...]], tuple[Expr, ...]]


def relocate(block: Sequence[Stmt], old: Buffer, new: Buffer, place: Placement = lambda indices: indices) -> Block:
    """Moves every access of `old` to `new`. `place` may shift the indices, and put more in front of them."""
    added = len(new.shape) - len(old.shape)

    def move_field(value: Any) -> Any:
        if isinstance(value, Region) and value.buffer is old:
            return Region(new, place(value.starts), tuple(axis + added for axis in value.axes), value.shape)
        return new if value is old else value

    def move_stmt(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store | Atomic) and stmt.buffer is old:
            return replace(stmt, buffer=new, indices=place(stmt.indices))
        return map_fields(stmt, move_field)

    def move_load(expr: Expr) -> Expr:
        return type(expr)(new, place(expr.indices)) if isinstance(expr, Access) and expr.buffer is old else expr

    mover = rewriter(move_load)
    return tuple(
        moved
        for stmt in block
        for moved in (rewrite(map_exprs([stmt], mover), move_stmt) if old in stmt.effects.touches else (stmt,))
    )


def loads_in(block: Iterable[Stmt]) -> list[Load]:
    roots = [expr for stmt in walk(block) for expr in stmt.expressions if expr.buffers]
    return [expr for expr in subexpressions(*roots) if isinstance(expr, Load)]


def accesses_of(stmt: Stmt) -> Iterator[tuple[Buffer, tuple[Expr, ...]]]:
    """The elements that the statement itself stores to and loads."""
    if isinstance(stmt, Store | Atomic):
        yield stmt.buffer, stmt.indices
    for node in subexpressions(*(expr for expr in stmt.expressions if expr.buffers)):
        if isinstance(node, Load):
            yield node.buffer, node.indices


def buffers_in(block: Iterable[Stmt]) -> tuple[Buffer, ...]:
    """The buffers touched, in order of first use."""
    found: dict[Buffer, None] = {}
    for stmt in walk(block):
        roots = [expr for expr in stmt.expressions if expr.buffers]
        loaded = (expr.buffer for expr in subexpressions(*roots) if isinstance(expr, Access))
        found.update(dict.fromkeys((*loaded, *stmt.inputs, *stmt.outputs)))
    return tuple(found)


def private_fragments(body: Block) -> frozenset[Buffer]:
    """The fragments that are stored to outside parallel loops. Every thread keeps its own whole copy of these."""
    return frozenset(
        stmt.buffer
        for stmt, around in with_ancestors(body)
        if isinstance(stmt, Store) and stmt.buffer.scope == "fragment"
        if not any(isinstance(outer, Parallel) for outer in around)
    )


def variables_in(block: Iterable[Stmt]) -> frozenset[Var]:
    """The variables that are used."""
    return frozenset().union(*(expr.variables for stmt in walk(block) for expr in stmt.expressions))


def jumps_out(block: Iterable[Stmt]) -> bool:
    """Whether a `break` or `continue` in `block` acts on a loop around it."""
    return any(
        isinstance(stmt, Break | Continue) or (isinstance(stmt, If) and jumps_out((*stmt.body, *stmt.orelse)))
        for stmt in block
    )


def is_call(stmt: Stmt, *names: str) -> bool:
    """Whether it only calls one of these external functions."""
    return isinstance(stmt, Evaluate) and isinstance(stmt.value, Extern) and stmt.value.name in names


def is_loop(stmt: Stmt) -> bool:
    return isinstance(stmt, For | While)
