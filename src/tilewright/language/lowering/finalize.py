"""Turns a traced kernel's body into plain IR: views, reducers and grid-wide barriers go, and set-up comes first."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import ProgramError, Span
from tilewright.ir.clusters import SENDS
from tilewright.ir.expr import Address, Load, exprs
from tilewright.ir.simplify import bounds
from tilewright.ir.stmt import Block, Evaluate, Let, Store, effects_of
from tilewright.ir.visit import buffers_in, is_call, relocate, rewrite, subexpressions, walk
from tilewright.language.core.formats import DECLARED
from tilewright.language.core.trace import Launch, Trace
from tilewright.language.lowering.cluster_sync import after_setup, needs_cluster
from tilewright.language.lowering.cooperative_grid import nested_barrier, share_out_grid
from tilewright.language.lowering.grid_sync import phases_of
from tilewright.language.lowering.resolve_views import keep_rounded, resolve
from tilewright.language.ops.aliases import laid_out
from tilewright.language.ops.reducers import resolve_reducer


def _without_unused_results(body: Block) -> Block:
    """A function that returns nothing is often declared with a type."""
    read = effects_of(body).reads
    return rewrite(body, lambda s: replace(s, result=None) if isinstance(s, Evaluate) and s.result not in read else s)


def _with_addressed_buffers_fixed(body: Block, state: Launch) -> Block:
    """External code finds a shared buffer in the layout that it was annotated with, or else row-major."""
    calls = [stmt.value for stmt in walk(body) if isinstance(stmt, Evaluate) and not is_call(stmt, *SENDS)]
    for buffer in dict.fromkeys(each.buffer for each in subexpressions(*calls) if isinstance(each, Address)):
        if buffer.scope == "shared" and buffer not in state.barriers:
            if buffer in state.shared_layouts:
                view = laid_out(buffer, state.shared_layouts[buffer])
                body, buffer = resolve(body, view), view.base
            body = relocate(body, buffer, replace(buffer, row_major=True))
    return body


def _with_room_past_local_lists(body: Block) -> Block:
    """`a[n] = x if c else a[n]` appends to a list without a branch, even when the list is full.

    So a local array that is read and rewritten at an index that is data gets a spare element.
    """
    loaded = {stmt.var for stmt in walk(body) if isinstance(stmt, Let) and stmt.value.buffers}
    places = [
        Load(stmt.buffer, stmt.indices)
        for stmt in walk(body)
        if isinstance(stmt, Store) and stmt.buffer.scope == "local" and len(stmt.indices) == 1
        if (index := stmt.indices[0]).buffers or index.variables & loaded
        if bounds(index)[1] >= stmt.buffer.sizes[0]
    ]
    read = set(subexpressions(*(expr for stmt in walk(body) for expr in stmt.expressions))) if places else set()
    for array in dict.fromkeys(place.buffer for place in places if place in read):
        body = relocate(body, array, replace(array, shape=exprs([array.sizes[0] + 1])))
    return body


def closed(trace: Trace, state: Launch, body: Block, span: Span) -> Sequence[Block]:
    """The bodies of the launches that the kernel takes."""
    for buffer in effects_of(body).touches - state.allocated - trace.views.keys():
        if buffer.scope != "global":
            raise ProgramError(f"`{buffer.name}` belongs to another kernel", span, help="use T.alloc_global")
    for reducer, op in state.reducers.items():
        body = resolve_reducer(body, reducer, op)
    for buffer in buffers_in(body) if DECLARED else ():
        if buffer in DECLARED and buffer not in trace.views:
            body = keep_rounded(body, buffer, DECLARED[buffer])
    for buffer in dict.fromkeys((*reversed(trace.views), *state.annotated)):
        for view in (state.annotated.get(buffer), trace.views.get(buffer)):
            if view is not None and buffer in effects_of(body).touches:
                body = resolve(body, view)
    body = _with_addressed_buffers_fixed(_without_unused_results(body), state)
    for tensor in (each for each in state.reloaded if each in effects_of(body).writes):
        message = f"`{tensor.name}` says where a tile of T.copy_cluster lies, so this kernel cannot write it"
        raise ProgramError(message, state.reloaded[tensor])
    if barrier := nested_barrier(body):
        if needs_cluster(body, state.cluster):
            raise ProgramError(
                "blocks that work in clusters cannot have T.sync_grid under run-time control flow", barrier.span
            )
        body = share_out_grid(body, trace, state, barrier.span)
    launches = []
    for phase in phases_of(body, trace, state):
        effects = effects_of(phase)
        barriers = [stmt for buffer, setup in state.barriers.items() if buffer in effects.touches for stmt in setup]
        zeroed = [replace(stmt) for stmt in state.entry if stmt.effects.writes & effects.touches]
        launches.append(after_setup(tuple(barriers), (*zeroed, *_with_room_past_local_lists(phase)), span))
    return launches
