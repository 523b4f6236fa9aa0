"""Refuses the uses of on-chip buffers that are sure to be wrong. What is only suspect is let through."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from tilewright.errors import ProgramError
from tilewright.ir.expr import TRUE, Binary, Buffer, Call, Cast, Const, Expr, Load, Var, call, const
from tilewright.ir.loops import inside
from tilewright.ir.printer import text
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import bounds, evaluate
from tilewright.ir.stmt import Atomic, Block, For, Gemm, If, Parallel, Reduce, Stmt, Store, While
from tilewright.ir.visit import jumps_out, subexpressions, walk
from tilewright.language.types.tiles import shape_text

_MOST_VARIABLES = 8
_UNKNOWN = Var("unknown", TRUE.dtype)  # The condition of a statement that may or may not be reached.


def _guarded(block: Block, guards: tuple[Expr, ...] = ()) -> Iterator[tuple[Stmt, tuple[Expr, ...]]]:
    """Every statement, with the conditions that lead to it."""
    for stmt in block:
        yield stmt, guards
        match stmt:
            case If(condition, body, orelse):
                yield from _guarded(body, (*guards, condition))
                yield from _guarded(orelse, (*guards, call("not", condition)))
            case For(body=body) | Parallel(body=body) | While(body=body):
                is_cut_short = isinstance(stmt, While) or jumps_out(body)
                extents = (
                    (stmt.extent,) if isinstance(stmt, For) else stmt.extents if isinstance(stmt, Parallel) else ()
                )
                entered = (each > 0 for each in extents if not isinstance(each, Const))
                yield from _guarded(body, (*guards, *entered, *[_UNKNOWN] * is_cut_short))


def _holds(guard: Expr, values: Mapping[Var, int]) -> bool:
    return (
        not _holds(guard.args[0], values)
        if isinstance(guard, Call) and guard.name == "not"
        else evaluate(guard, values)
    )


def _overrun(index: Expr, size: int, guards: Sequence[Expr], extents: Mapping[Var, Expr]) -> int | None:
    """A value outside `range(size)` that the index takes in a first or last iteration of the enclosing static loops."""
    variables = list(index.variables.union(*(guard.variables for guard in guards)))
    lasts = [int(extent.value) - 1 for extent in map(extents.get, variables) if isinstance(extent, Const)]
    if not len(lasts) == len(variables) <= _MOST_VARIABLES:
        return None
    with contextlib.suppress(LookupError, ZeroDivisionError):
        for corner in itertools.product(*((last, 0) for last in lasts)):
            values = dict(zip(variables, corner, strict=True))
            if all(_holds(guard, values) for guard in guards) and not 0 <= (found := evaluate(index, values)) < size:
                return int(found)
    return None


def check_overruns(kernel: Kernel) -> None:
    """No loop may take a store, or a load that it surely uses, past the end of an on-chip buffer."""
    extents: dict[Var, Expr] = dict(zip(kernel.blocks, kernel.grid, strict=True))
    extents[kernel.thread] = const(kernel.threads)
    for stmt, guards in _guarded(kernel.body):
        match stmt:
            case For(var, extent):
                extents[var] = extent
            case Parallel(variables, sizes):
                extents.update(zip(variables, sizes, strict=True))
            case Store(buffer, indices, value) | Atomic(_, buffer, indices, value):
                for access in subexpressions(Load(buffer, indices), *[value] * bool(value.buffers), eager=True):
                    if isinstance(access, Load) and access.buffer.scope != "global":
                        _check_access(access, stmt, guards, extents)


def _check_access(access: Load, stmt: Store | Atomic, guards: Sequence[Expr], extents: Mapping[Var, Expr]) -> None:
    buffer = access.buffer
    for index, size in zip(access.indices, buffer.shape, strict=True):
        if isinstance(size, Const) and (bounds(index)[0] < 0 or bounds(index)[1] >= size.value):
            is_kept = [inside(stmt.buffer, stmt.indices)] if stmt.buffer.scope == "global" else []
            if (found := _overrun(index, int(size.value), [*guards, *is_kept], extents)) is not None:
                where = f"`{buffer.name}`, whose shape is {shape_text(buffer.shape)}"
                raise ProgramError(f"the index {text(index)} reaches {found}, out of range for {where}", stmt.span)


def _is_computed_from(value: Expr, old: Expr) -> bool:
    """By arithmetic. Bit operations may be replacing a field, and a select may not take the old value."""
    is_arithmetic = isinstance(value, Cast | Call) or (
        isinstance(value, Binary) and value.op in ("+", "-", "*", "/", "min", "max")
    )
    return value is old or (is_arithmetic and any(_is_computed_from(operand, old) for operand in value.operands))


def _accumulates(stmt: Stmt) -> bool:
    match stmt:
        case Store(buffer, indices, value):
            return buffer in value.buffers and _is_computed_from(value, Load(buffer, indices))
        case Gemm(accumulate=accumulate):
            return accumulate is TRUE
        case Reduce(accumulate=carries):
            return carries
        case Atomic(op):
            return op in ("+", "min", "max")
    return False


def check_accumulators(kernel: Kernel) -> None:
    """Nothing may be accumulated into an on-chip buffer that has surely not been given a first value."""
    ever_set = {buffer for stmt in walk(kernel.body) if not _accumulates(stmt) for buffer in stmt.outputs}
    set_by_now: set[Buffer] = set()
    for stmt, guards in _guarded(kernel.body):
        if not _accumulates(stmt):
            set_by_now.update(stmt.outputs)
        elif (buffer := stmt.outputs[0]).scope != "global" and buffer not in (ever_set if guards else set_by_now):
            message = f"this accumulates into `{buffer.name}`, which has not been given a first value"
            raise ProgramError(message, stmt.span, help=f"write T.clear({buffer.name}) or T.fill before it")
