"""The rules that a traced program must keep, where one statement alone cannot show that it breaks them."""

import math
from collections.abc import Iterable
from dataclasses import replace

from tilewright.errors import ProgramError, Span
from tilewright.ir.expr import FALSE, Binary, Buffer, Const, Expr, Load, Var, call, const
from tilewright.ir.printer import python_text, text
from tilewright.ir.program import Program
from tilewright.ir.simplify import bounds, simplify
from tilewright.ir.stmt import (
    Atomic,
    Block,
    Continue,
    For,
    If,
    Let,
    Parallel,
    Stmt,
    Store,
)
from tilewright.ir.visit import accesses_of, subexpressions, substitute, walk
from tilewright.language.types.declarations import is_symbol
from tilewright.language.types.tiles import shape_text


def check_program(program: Program) -> None:
    given = frozenset(each for each in program.arguments if isinstance(each, Var))
    names = [var.name for var in program.symbols]
    for name in {name for name in names if names.count(name) > 1}:
        raise ProgramError(f"T.dynamic({name!r}) is declared with two dtypes", program.span)
    for tensor in program.tensors:
        _check_host_sizes((*tensor.shape, *tensor.strides), given, f"the shape of `{tensor.name}`", tensor.span)
    for kernel in program.kernels:
        _check_host_sizes(kernel.grid, given, "the grid", kernel.span)
        for buffer in kernel.buffers:
            if buffer.scope == "global" and not buffer.absolute and buffer not in program.tensors:
                raise ProgramError(f"`{buffer.name}` is a tensor of another program", kernel.span)
            if buffer.scope == "shared":
                _check_host_sizes(buffer.shape, given, f"the shape of `{buffer.name}`", buffer.span)
        _check_scopes(kernel.body, {*given, *kernel.binds})
        for stmt in walk(kernel.body):
            _check_ranges(stmt)
            if isinstance(stmt, Parallel):
                _Races(stmt).block(stmt.body, ())


def _unbound(var: Var, span: Span | None) -> ProgramError:
    if is_symbol(var):
        note = "a symbol must be in a tensor argument's shape or strides, as `a * n + b`, or name a scalar argument"
        return ProgramError(f"no argument gives the value of T.dynamic({var.name!r})", span, note=note)
    message = f"`{var.name}` is used after the end of the run-time block that defined it"
    return ProgramError(message, span, help="carry the value in a T.alloc_var")


def _check_host_sizes(sizes: Iterable[Expr], given: frozenset[Var], what: str, span: Span | None) -> None:
    for size in sizes:
        for var in size.variables - given:
            if is_symbol(var):
                raise _unbound(var, span)
        try:
            python_text(size, dict.fromkeys(given, "size"))
        except LookupError:
            message = f"{what} must be integer arithmetic on sizes and scalar arguments, but has `{text(size)}`"
            raise ProgramError(message, span) from None


def _check_scopes(block: Block, outer: set[Var]) -> None:
    visible = set(outer)
    for stmt in block:
        for expr in stmt.expressions:
            for var in expr.variables - visible:
                raise _unbound(var, stmt.span)
        for inner in stmt.blocks:
            _check_scopes(inner, {*visible, *stmt.binds})
        if not stmt.blocks:
            visible.update(stmt.binds)


def _check_ranges(stmt: Stmt) -> None:
    for buffer, indices in accesses_of(stmt):
        if buffer.scope != "global":
            for index, size in zip(indices, buffer.shape, strict=True):
                if bounds(index)[0] >= bounds(size)[1] or bounds(index)[1] < 0:
                    where = f"`{buffer.name}`, whose shape is {shape_text(buffer.shape)}"
                    raise ProgramError(f"the index {text(index)} is out of range for {where}", stmt.span)


class _Races:
    """Refuses a parallel loop in which several iterations update one element, or one thread's array is shared out."""

    def __init__(self, loop: Parallel) -> None:
        self.span = loop.span
        self.variables = [var for var in loop.vars if var.high > 0]
        # What each name or private buffer is computed from: parallel variables, and loads.
        self.sources: dict[Var | Buffer, frozenset[Expr]] = {var: frozenset((var,)) for var in self.variables}

    def origins(self, *exprs: Expr) -> frozenset[Expr]:
        found: set[Expr] = set()
        for node in subexpressions(*exprs):
            if isinstance(node, Load):
                found |= {node, *self.sources.get(node.buffer, ())}
            elif isinstance(node, Var):
                found |= self.sources.get(node, frozenset())
        return frozenset(found)

    def singles_out(self, guard: Expr, var: Var) -> bool:
        """Whether a condition may hold for only one value of `var`."""
        if var not in self.origins(guard):
            return False
        if var not in guard.variables or guard.buffers:
            return True
        if any(isinstance(node, Binary) and node.op in ("==", "!=") for node in subexpressions(guard)):
            return True
        others = replace(var, low=1), replace(var, high=var.high - 1)
        return any(simplify(substitute(guard, {var: other})) is FALSE for other in others)

    def repeats(self, indices: tuple[Expr, ...], var: Var) -> bool:
        """Whether two values of `var` are known to give the same indices, as in `var // 2` or `var % 8`."""
        nodes = list(subexpressions(*indices))
        if any(node is not var and isinstance(node, Var | Load) and var in self.origins(node) for node in nodes):
            return False

        def at(value: int) -> list[Expr]:
            return [simplify(substitute(index, {var: const(value, var.dtype)})) for index in indices]

        divisions = (node for node in nodes if isinstance(node, Binary) and node.op in ("//", "%"))
        distances = {1 if each.op == "//" else int(each.b.value) for each in divisions if isinstance(each.b, Const)}
        return any(0 < distance <= var.high < math.inf and at(distance) == at(0) for distance in distances)

    def block(self, block: Block, guards: tuple[Expr, ...]) -> None:
        for stmt in block:
            for buffer, indices in accesses_of(stmt):
                # Of a tile's atomic update, the thread that is given an element supplies the value.
                is_supplied = isinstance(stmt, Atomic) and stmt.span == self.span
                if (
                    buffer.scope == "local"
                    and not is_supplied
                    and any(index.variables & set(self.variables) for index in indices)
                ):
                    message = f"a T.Parallel variable cannot index `{buffer.name}`, which each thread has for itself"
                    raise ProgramError(message, stmt.span, help="allocate it with T.alloc_fragment")
            match stmt:
                case Let(var, value) | For(var, value):
                    self.sources[var] = self.origins(value)
                case Atomic(var=Var() as var):
                    self.sources[var] = frozenset(self.variables)
                case Store(buffer, _, value) if buffer.scope == "local":
                    self.sources[buffer] = self.origins(value, *guards) | self.sources.get(buffer, frozenset())
                case Store():
                    self.store(stmt, guards)
            if isinstance(stmt, If):
                self.block(stmt.body, (*guards, stmt.condition))
                self.block(stmt.orelse, (*guards, call("not", stmt.condition)))
                if any(isinstance(each, Continue) for each in walk([stmt])):
                    guards = (*guards, call("not", stmt.condition))
            else:
                for inner in stmt.blocks:
                    self.block(inner, guards)

    def store(self, stmt: Store, guards: tuple[Expr, ...]) -> None:
        if Load(stmt.buffer, stmt.indices) not in self.origins(stmt.value):
            return
        used = self.origins(*stmt.indices)
        for var in self.variables:
            is_guarded = any(var in self.origins(guard) for guard in guards)
            if (var not in used and not any(self.singles_out(guard, var) for guard in guards)) or (
                not is_guarded and self.repeats(stmt.indices, var)
            ):
                raise ProgramError(
                    f"T.Parallel has a race on `{stmt.buffer.name}`: several `{var.name}` update the same element",
                    stmt.span,
                    help=f"use a T.reduce function or T.atomic_add, or loop over `{var.name}` with T.serial",
                )
