"""Resolves layout conflicts in little shared memory: a loop gathers its reads through a window, some rows at a time.

That takes more barriers and registers than the whole copy of `layout_conversion.py`, so it serves where that won't fit.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import Remark
from tilewright.ir.expr import Buffer, Expr, Load, all_of, const, equal, on_chip
from tilewright.ir.loops import guarded, inside
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import counter, simplify
from tilewright.ir.stmt import Block, For, Stmt, Store
from tilewright.ir.visit import rewrite, substitute, substitute_in, walk
from tilewright.passes.fragment_access import accesses_in
from tilewright.passes.layout_conversion import spread_over
from tilewright.passes.layout_inference import Layouts, conflicting, unrollable_counters
from tilewright.passes.machine import Spread

WINDOW_BYTES = 4096


def _gather(loop: Spread, load: Load, into: Buffer, layouts: Layouts) -> Stmt:
    """Fills `into`, which has the loop's layout, with the element that `load` gives in each."""
    source = load.buffer
    axis = max(range(len(source.sizes)), key=source.sizes.__getitem__)
    length = source.sizes[axis]
    height = max(WINDOW_BYTES * length // (math.prod(source.sizes) * source.dtype.bytes), 1)
    sizes = (*source.sizes[:axis], height, *source.sizes[axis + 1 :])
    window, part = (
        on_chip(f"{source.name}_window", sizes, source.dtype, "shared", loop.span),
        counter("part", -(-length // height)),
    )

    def shown(indices: Sequence[Expr]) -> tuple[Expr, Load]:
        place = (*indices[:axis], simplify(indices[axis] % height), *indices[axis + 1 :])
        return equal(indices[axis] // height, part), window[place]

    def publish(position: Sequence[Expr]) -> Block:
        is_shown, place = shown(position)
        return guarded(is_shown, [Store(window, place.indices, source[position])])

    def take(position: Sequence[Expr]) -> Block:
        indices = [substitute(index, dict(zip(loop.vars, position, strict=True))) for index in load.indices]
        is_shown, place = shown(indices)
        return guarded(all_of([is_shown, inside(source, indices)]), [Store(into, tuple(position), place)])

    steps = spread_over(layouts[source], publish, loop.span), spread_over(loop.layout, take, loop.span)
    return For(part, const(int(part.high) + 1), steps, span=loop.span)


def read_through_windows(kernel: Kernel, layouts: Layouts, remarks: list[Remark]) -> Kernel:
    """Serves the large fragments that a loop only reads, at places that are known before it starts."""
    counters = unrollable_counters(kernel.body)

    def settle(loop: Stmt) -> Stmt | Block:
        if not isinstance(loop, Spread):
            return loop
        inner = {var for stmt in walk(loop.body) for var in stmt.binds}
        gathers: list[Stmt] = []
        held: dict[Expr, Expr] = {}
        for buffer in conflicting(loop, loop.layout, layouts, counters):
            loads = [each for each in accesses_in(loop.body, "fragment") if each.buffer is buffer]
            is_known = not any(index.buffers or index.variables & inner for each in loads for index in each.indices)
            is_large = math.prod(buffer.sizes) * buffer.dtype.bytes > WINDOW_BYTES
            if not is_known or not is_large or buffer in loop.effects.writes:
                continue
            remarks.append(Remark(f"`{buffer.name}` goes through shared memory here, in parts that fit", loop.span))
            for load in loads:
                into = on_chip(f"{buffer.name}_gathered", loop.layout.shape, buffer.dtype, "fragment", loop.span)
                layouts[into], held[load] = loop.layout, into[loop.vars]
                gathers.append(_gather(loop, load, into, layouts))
        return *gathers, replace(loop, body=substitute_in(loop.body, held))

    return replace(kernel, body=rewrite(kernel.body, settle))
