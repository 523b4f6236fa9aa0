"""The loops of the language. Each is a description, which a `for` statement opens and closes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import Span
from tilewright.ir import expr as ir
from tilewright.ir.expr import ONE, Const, Expr, Var
from tilewright.ir.limits import MOST_UNROLLED_STATEMENTS
from tilewright.ir.loops import nest
from tilewright.ir.simplify import bounds, counter, simplify
from tilewright.ir.stmt import Block, For, Let, Stmt, effects_of
from tilewright.ir.stmt import Parallel as ParallelStmt
from tilewright.ir.visit import jumps_out
from tilewright.language.core.let_binding import pinned, without_loads
from tilewright.language.core.trace import error
from tilewright.language.ops.scalars import index_to_coordinates
from tilewright.language.types.values import Value, integer, shown, static_int


@dataclass(frozen=True)
class Loop:
    """Counts through a box of `extents`. `place` turns the counters into the values that the user's names get."""

    extents: tuple[Expr, ...]
    place: Callable[..., Sequence[Any]] = lambda *counters: counters
    is_parallel: bool = False
    unroll: bool = False
    stages: int = 0
    split: int = 1

    @property
    def is_static(self) -> bool:
        return all(isinstance(extent, Const) for extent in self.extents)

    @property
    def rounds(self) -> int:
        return math.prod(map(ir.static, self.extents))

    @property
    def is_empty(self) -> bool:
        return any(bounds(extent)[1] <= 0 for extent in self.extents)

    def target(self, counters: Iterable[Any]) -> Any:
        found = self.place(*counters)
        return found[0] if len(found) == 1 else tuple(found)

    def unrolled(self) -> Iterator[Any]:
        return map(self.target, itertools.product(*(range(ir.static(extent)) for extent in self.extents)))

    def __iter__(self) -> Iterator[Any]:
        if self.is_parallel or not self.is_static:
            help = "write it as a `for` statement, in a function decorated with @T.prim_func or @T.macro"
            raise error("Python cannot iterate over this run-time loop", help=help)
        return self.unrolled()

    def statements(self, variables: tuple[Var, ...], body: Block, span: Span, in_parallel: bool) -> Block:
        if not body:
            return ()
        if not self.is_parallel:
            hints = {} if in_parallel else {"stages": self.stages, "split": self.split}
            copies = self.rounds if self.is_static else 1
            unroll = self.unroll and copies * _unrolled_length(body) <= MOST_UNROLLED_STATEMENTS
            return nest(variables, self.extents, body, span, unroll=unroll, **hints)
        if jumps_out(body):  # A `continue` needs a sequential loop to act on.
            body = (For(counter("once", 1), ONE, body, span=span),)
        return (_one_space(ParallelStmt(variables, self.extents, body, span=span)),)


def _unrolled_length(block: Block) -> int:
    def copies(stmt: Stmt) -> int:
        return ir.static(stmt.extent) if isinstance(stmt, For) and stmt.unroll and isinstance(stmt.extent, Const) else 1

    return sum(copies(stmt) * max(sum(map(_unrolled_length, stmt.blocks)), 1) for stmt in block)


def _one_space(outer: ParallelStmt) -> ParallelStmt:
    """Joins a parallel loop with one that it directly holds."""
    *lets, inner = outer.body
    if not isinstance(inner, ParallelStmt) or not all(isinstance(stmt, Let) for stmt in lets):
        return outer
    bound = {*outer.vars, *(var for stmt in lets for var in stmt.binds)}
    if any(extent.variables & bound for extent in inner.extents) or effects_of(lets).conflicts(inner.effects):
        return outer
    return ParallelStmt(outer.vars + inner.vars, outer.extents + inner.extents, (*lets, *inner.body), span=outer.span)


def sequential(stmt: Stmt) -> Stmt | Block:
    """A parallel loop inside another, that could not join it, runs on the thread that reaches it."""
    return nest(stmt.vars, stmt.extents, stmt.body, stmt.span) if isinstance(stmt, ParallelStmt) else stmt


def _extents(what: str, extents: Sequence[Any]) -> tuple[Expr, ...]:
    if not extents:
        raise error(f"{what} needs at least one extent")
    return tuple(pinned(integer(extent, f"an extent of {what}")) for extent in extents)


def _range(what: str, start: Any, stop: Any, step: Any, **hints: Any) -> Loop:
    if stop is None:
        start, stop = 0, start
    first, last, stride = (integer(each, f"a bound of {what}") for each in (start, stop, 1 if step is None else step))
    first, last, stride = without_loads(first), without_loads(last), pinned(stride)
    if ir.is_const(stride, 0):
        raise error(f"the step of {what} cannot be 0")
    distance = ir.select(simplify(stride > 0), last - first, first - last)
    extent = simplify(ir.ceildiv(distance, ir.select(simplify(stride > 0), stride, 0 - stride)))
    return Loop((extent,), lambda count: [shown(first) + count * shown(stride)], **hints)


def serial(start: Any, stop: Any = None, step: Any = None, *, annotations: Any = None) -> Loop:
    """A sequential loop with the bounds of `range`."""
    return _range("T.serial", start, stop, step)


def unroll(
    start: Any,
    stop: Any = None,
    step: Any = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Any = None,
) -> Loop:
    """`T.serial`, with a hint to unroll it."""
    return _range("T.unroll", start, stop, step, unroll=unroll_factor is None)


def Pipelined(
    start: Any,
    stop: Any = None,
    num_stages: int = 0,
    order: Any = None,
    stage: Any = None,
    sync: Any = None,
    group: Any = None,
    *,
    split: int = 1,
    annotations: Any = None,
) -> Loop:
    """`T.serial`, with hints: pipeline the loads through `num_stages` stages, and split K among `split` blocks."""
    stages, parts = static_int(num_stages, "num_stages"), static_int(split, "split")
    if stages < 0:
        raise error(f"num_stages cannot be negative, but is {stages}")
    if not 1 <= parts <= 16:
        raise error(f"split must be from 1 to 16, not {parts}")
    return _range("T.Pipelined", start, stop, None, stages=stages, split=parts)


def grid(*extents: Any, annotations: Any = None) -> Loop:
    """Nested sequential loops."""
    return Loop(_extents("T.grid", extents))


def Parallel(
    *extents: Any,
    coalesced_width: Any = None,
    loop_layout: Any = None,
    prefer_async: Any = None,
    annotations: Any = None,
) -> Loop:
    """A loop whose independent iterations are shared among the block's threads."""
    return Loop(_extents("T.Parallel", extents), is_parallel=True)


def Persistent(domain: Sequence[Any], wave_size: Any, index: Any, group_size: Any = 8) -> Loop:
    """The tiles of `domain` that fall to worker `index` of `wave_size`, in strips of `group_size` on the last axis."""
    extents = _extents("T.Persistent", domain)
    workers, first, group = _extents("T.Persistent", (wave_size, index, group_size))
    if min(bounds(workers)[1], bounds(group)[1]) < 1:
        raise error("T.Persistent needs a positive wave_size and group_size")
    *leading, columns = extents
    strip_size = ir.product(leading) * group

    def place(count: Any) -> list[Any]:
        tile = first + integer(count, "a counter") * workers
        strip, within = tile // strip_size, tile % strip_size
        width = group if ir.is_const(simplify(columns % group), 0) else ir.minimum(group, columns - strip * group)
        row = index_to_coordinates(within // width, leading)
        return [shown(simplify(each)) for each in (*row, strip * group + within % width)]

    return Loop((simplify(ir.ceildiv(ir.product(extents) - first, workers)),), place)


def python_range(*args: Any) -> Any:
    """The built-in `range`, which may also have run-time bounds."""
    return serial(*args) if any(isinstance(arg, Value) for arg in args) else range(*args)
