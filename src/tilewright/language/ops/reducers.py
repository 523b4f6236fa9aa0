"""Reducers: fragments that the iterations of a parallel loop may all update.

Each iteration is given an element of its own to update, and those are reduced when the loop ends. Where the loop or
its indices are not plain enough for that, the updates are atomics on shared memory.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.errors import ProgramError
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import FLOAT32, INT32
from tilewright.ir.expr import Binary, Buffer, Call, Cast, Const, Expr, Load, Select
from tilewright.ir.loops import identity, over, write
from tilewright.ir.simplify import simplify
from tilewright.ir.stmt import Atomic, Block, Combiner, Fill, Let, Parallel, Reduce, Region, Stmt, Store
from tilewright.ir.visit import map_blocks, map_exprs, relocate, rewrite, rewriter, substitute, walk
from tilewright.language.core.trace import error, launch
from tilewright.language.ops import tile_ops
from tilewright.language.types.declarations import alloc_fragment
from tilewright.language.types.tiles import Element, Tile
from tilewright.language.types.values import Value, binary

_KINDS: dict[str, Combiner] = {"sum": "+", "max": "max", "min": "min", "bitand": "&", "bitor": "|", "bitxor": "^"}


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: str | None = None) -> Tile:
    """A fragment that several iterations of a `T.Parallel` loop may update with `op`."""
    if op not in _KINDS:
        raise error(f"there is no reducer {op!r}", note=f"the kinds are {', '.join(_KINDS)}")
    tile = alloc_fragment(shape, dtype)
    launch("T.alloc_reducer").reducers[tile.buffer] = _KINDS[op]
    return tile


def _kind(reducer: Any, what: str) -> Combiner:
    if not isinstance(reducer, Tile | Element) or reducer.buffer not in launch(what).reducers:
        raise error(f"{what} needs a buffer from T.alloc_reducer, not {reducer!r}")
    return launch(what).reducers[reducer.buffer]


def reducer_init(reducer: Any, value: Any = None) -> None:
    neutral = Value(identity(_kind(reducer, "T.reducer_init"), reducer.buffer.dtype))
    tile_ops.fill(reducer, neutral if value is None else value)


def reducer_update(element: Any, value: Any) -> None:
    element.store(binary(_kind(element, "T.reducer_update"), element, value))


def finalize_reducer(reducer: Any, dst: Any = None, batch: int = 1) -> None:
    """Every loop leaves a reducer complete, so this only copies it."""
    _kind(reducer, "T.finalize_reducer")
    if dst is not None:
        tile_ops.copy(reducer, dst)


def _is_update(value: Expr, element: Expr, op: Combiner) -> bool:
    """Whether `value` is that element of a reducer, combined by `op` with terms that do not depend on the reducer."""
    assert isinstance(element, Load)
    carrying = [index for index, operand in enumerate(value.operands) if element.buffer in operand.buffers]
    match value, carrying:
        case Load(), []:
            return value is element
        case (Cast(), [0]) | (Select(), [1, 2]):
            is_allowed = True
        case Binary(), [index]:
            is_allowed = value.op == op or (op, value.op, index) == ("+", "-", 0)
        case Call("fma"), [2]:
            is_allowed = op == "+"
        case _:
            return False
    return is_allowed and all(_is_update(value.operands[index], element, op) for index in carrying)


def _other_use(loop: Parallel, reducer: Buffer, op: Combiner) -> Stmt | None:
    """A statement that uses the reducer other than to update one element by `op`."""
    names: dict[Expr, Expr] = {}
    for stmt in walk(loop.body):
        if isinstance(stmt, Let):
            names[stmt.var] = substitute(stmt.value, names)
        elif isinstance(stmt, Store) and stmt.buffer is reducer:
            element, value = (simplify(substitute(each, names)) for each in (reducer[stmt.indices], stmt.value))
            if not _is_update(value, element, op):
                return stmt
        elif any(reducer in substitute(expr, names).buffers for expr in stmt.expressions):
            return stmt
    return None


def _with_atomics(loop: Parallel, reducer: Buffer, op: Combiner) -> Block:
    dtype, span = reducer.dtype, loop.span
    wide = dtype if dtype.bits >= 32 else FLOAT32 if dtype.is_float else INT32
    updates = ir.on_chip(f"{reducer.name}_updates", reducer.sizes, wide, "shared", span)
    from_nothing = rewriter(lambda e: identity(op, dtype) if isinstance(e, Load) and e.buffer is reducer else e)

    def as_atomic(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store) and stmt.buffer is reducer:
            return Atomic(op, updates, stmt.indices, ir.cast(stmt.value, wide), span=stmt.span)
        return stmt

    def add(at: Sequence[Expr]) -> Block:
        return write(Region.whole(reducer), at, ir.binary(op, reducer[at], updates[at]), span)

    start = Fill(Region.whole(updates), ir.cast(identity(op, dtype), wide), span=span)
    return start, *rewrite(map_exprs([loop], from_nothing), as_atomic), over(reducer.shape, add, span)


def _without_races(loop: Parallel, reducer: Buffer, op: Combiner) -> Block:
    stores = [stmt for stmt in walk(loop.body) if isinstance(stmt, Store) and stmt.buffer is reducer]
    indices, inner = stores[0].indices, {var for stmt in walk([loop]) for var in stmt.binds}
    kept = [axis for axis, var in enumerate(loop.vars) if any(var in index.variables for index in indices)]
    is_plain = all(store.indices == indices for store in stores) and all(
        index in loop.vars or not (index.buffers or index.variables & inner) for index in indices
    )
    other_use = _other_use(loop, reducer, op)
    if len(kept) == len(loop.vars) and (is_plain or other_use):  # It is a loop like any other.
        return (loop,)
    if other_use:  # An iteration sees only its own part of the reducer.
        kind = next(name for name, combiner in _KINDS.items() if combiner == op)
        message = f"`{reducer.name}` is a {kind!r} reducer, so this loop may only update it in that way"
        raise ProgramError(message, other_use.span, help="use T.reducer_update, and read it after the loop")
    if is_plain and all(isinstance(extent, Const) for extent in loop.extents):
        return _with_own_elements(loop, stores[0], kept, op)
    return _with_atomics(loop, reducer, op)


def _with_own_elements(loop: Parallel, update: Store, kept: Sequence[int], op: Combiner) -> Block:
    """`kept` are the loop's axes that index the reducer."""
    reducer, indices, span = update.buffer, update.indices, update.span
    own = Region.whole(Buffer(f"{reducer.name}_terms", loop.extents, reducer.dtype, "fragment", span=span))
    block: list[Stmt] = [Fill(own, identity(op, reducer.dtype), span=span)]
    block += relocate([loop], reducer, own.buffer, lambda _: loop.vars)
    for axis in reversed([axis for axis in range(len(loop.vars)) if axis not in kept]):
        fewer = Region.whole(replace(own.buffer, shape=own.shape[:axis] + own.shape[axis + 1 :] or (ir.ONE,)))
        block.append(
            Reduce(fewer if len(own.shape) > 1 else replace(fewer, axes=(), shape=()), own, axis, op, span=span)
        )
        own = fewer

    def add(position: Sequence[Expr]) -> Block:
        at = tuple(
            substitute(index, dict(zip((loop.vars[axis] for axis in kept), position, strict=False)))
            for index in indices
        )
        return (Store(reducer, at, ir.binary(op, Load(reducer, at), own.buffer[position]), span=span),)

    return *block, over(own.shape, add, span)


def resolve_reducer(body: Block, reducer: Buffer, op: Combiner) -> Block:
    result: list[Stmt] = []
    for stmt in body:
        is_update = reducer in stmt.effects.reads & stmt.effects.writes
        if is_update and isinstance(stmt, Parallel):
            result += _without_races(stmt, reducer, op)
        elif is_update and isinstance(stmt, Store):
            raise ProgramError(f"`{reducer.name}` is a reducer, so it is updated in T.Parallel loops", stmt.span)
        else:
            result.append(map_blocks(stmt, lambda inner: resolve_reducer(inner, reducer, op)))
    return tuple(result)


REDUCERS = {each.__name__: each for each in (alloc_reducer, reducer_init, reducer_update, finalize_reducer)}
