"""Chooses a layout for every fragment and parallel loop. It never backtracks, and it cannot fail.

GEMMs fix the first layouts. They propagate through loops and reductions, forward and backward; where nothing reaches,
the largest loop gets a coalesced layout, and they propagate again. `layout_conversion.py` resolves conflicts.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from tilewright.ir.expr import Buffer, Const, Expr, Load, Var, is_const, static
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import linear
from tilewright.ir.stmt import Atomic, Block, For, Gemm, Parallel, Reduce, Stmt
from tilewright.ir.visit import private_fragments, rewrite, walk
from tilewright.layouts.blocked import coalesced
from tilewright.layouts.registers import Layout, replicated
from tilewright.passes.dataflow import starts_afresh
from tilewright.passes.fragment_access import accesses_in, fragment_layout, is_direct, loop_layout, stores_in
from tilewright.passes.machine import Prefetch, Receive, Spread
from tilewright.passes.vector_width import VectorWidths

Layouts = dict[Buffer, Layout]


def unrollable_counters(body: Block) -> frozenset[Var]:
    """The counters of the static loops that are cheap enough to unroll so that register indices become static."""
    return frozenset(
        stmt.var
        for stmt in walk(body)
        if isinstance(stmt, For) and isinstance(stmt.extent, Const) and stmt.var.high == stmt.extent.value - 1
        if stmt.unroll or stmt.extent.value <= 8 or not any(isinstance(s, Gemm | Receive) for s in walk(stmt.body))
    )


def conflicting(
    loop: Parallel, layout: Layout, layouts: Mapping[Buffer, Layout], counters: frozenset[Var]
) -> list[Buffer]:
    """The fragments that the loop cannot reach in registers when it runs in `layout`."""
    written = stores_in(loop.body)
    return list(
        dict.fromkeys(
            access.buffer
            for access in accesses_in(loop.body, "fragment")
            if access.buffer in layouts
            and not is_direct(layout, loop.vars, layouts[access.buffer], access, access in written, counters)
        )
    )


def _shape(loop: Parallel) -> tuple[int, ...]:
    return tuple(map(static, loop.extents))


def _fastest_index(access: Load) -> Expr:
    axes = zip(access.indices, access.buffer.shape, access.buffer.strides, strict=False)
    contiguous = [index for index, extent, stride in axes if is_const(stride, 1) and not is_const(extent, 1)]
    return (contiguous or access.indices)[-1]


def _default_layout(loop: Parallel, threads: int, widths: VectorWidths) -> Layout:
    memory = accesses_in(loop.body, "global") or accesses_in(loop.body, "shared")
    inner = {var for stmt in walk([loop]) for var in stmt.binds}
    contiguous = (
        axis
        # A tile counts for more than a vector that is broadcast over it, or that picks its rows.
        for access in sorted(memory, key=lambda each: -len(each.variables & inner))
        if access.indices
        for axis, var in enumerate(loop.vars)
        if linear(_fastest_index(access)).terms.get(var) == 1
    )
    element_bytes = min((access.dtype.bytes for access in memory), default=4)
    axis = next(contiguous, -1)
    return coalesced(_shape(loop), threads, axis, element_bytes, widths.along(loop, axis) if loop.vars else 1)


def _can_be_repeated(loop: Parallel, staged: Collection[Buffer]) -> bool:
    """Whether replicas may all run an iteration, when only the first of them writes memory, `staged` fragments too."""
    writes = loop.effects.writes
    if any(isinstance(stmt, Atomic) and stmt.binds for stmt in walk(loop.body)):
        return False
    if any(buffer.scope == "local" and not starts_afresh(loop.body, buffer) for buffer in writes & loop.effects.reads):
        return False  # A thread's running total must count each iteration once.
    in_memory = {buffer for buffer in writes if buffer.scope in ("global", "shared") or buffer in staged}
    # If it writes nothing else, the others do not run it at all.
    return in_memory == writes or in_memory.isdisjoint(loop.effects.reads)


class _Inference:
    def __init__(self, kernel: Kernel, anchors: Mapping[Buffer, Layout], widths: VectorWidths) -> None:
        self.threads, self.widths = kernel.threads, widths
        self.counters = unrollable_counters(kernel.body)
        self.layouts: Layouts = {b: replicated(b.sizes, kernel.threads) for b in private_fragments(kernel.body)}
        self.layouts.update(anchors)
        self.reductions = [stmt for stmt in walk(kernel.body) if isinstance(stmt, Reduce)]
        self.results = {reduction.dst.buffer for reduction in self.reductions}
        loops = (stmt for stmt in walk(kernel.body) if isinstance(stmt, Parallel))
        self.accesses = {loop: accesses_in(loop.body, "fragment") for loop in loops}

    def sound(self, loop: Parallel, layout: Layout) -> Layout:
        if layout.replicas == 1 or _can_be_repeated(loop, conflicting(loop, layout, self.layouts, self.counters)):
            return layout
        return layout.without_replicas()

    def best_layout(self, loop: Parallel, *also: Layout) -> Layout | None:
        """Of the layouts that the loop's fragments suggest, the one that sends the least through shared memory."""
        known = (access for access in self.accesses[loop] if access.buffer in self.layouts)
        suggested = (loop_layout(self.layouts[each.buffer], loop.vars, _shape(loop), each) for each in known)
        candidates = [self.sound(loop, layout) for layout in (*suggested, *also) if layout is not None]
        if len(set(candidates)) <= 1:
            return next(iter(candidates), None)

        def cost(layout: Layout) -> tuple[int, int]:
            staged = conflicting(loop, layout, self.layouts, self.counters)
            moved = sum(math.prod(b.sizes) * b.dtype.bytes * (1 + (b in loop.effects.writes)) for b in staged)
            return moved, layout.register_count

        return min(dict.fromkeys(candidates), key=cost)

    def propagate_from(self, loop: Parallel, layout: Layout) -> None:
        for access in self.accesses[loop]:
            buffer = access.buffer
            if buffer not in self.layouts and buffer not in self.results:
                derived = fragment_layout(layout, loop.vars, access)
                fair_share = max(layout.register_count, -(-math.prod(buffer.sizes) // self.threads), 8)
                if derived is not None and derived.register_count <= 4 * fair_share:
                    self.layouts[buffer] = derived

    def reduce(self) -> None:
        for op in self.reductions:
            if op.src.buffer in self.layouts and op.dst.buffer not in self.layouts:
                self.layouts[op.dst.buffer] = self.layouts[op.src.buffer].without_axis(op.axis)

    def run(self, fragments: list[Buffer]) -> Layouts:
        def weight(loop: Parallel) -> tuple[int, bool]:
            """A loop that is unrolled over the slices of a fragment counts for all of them."""
            around = self.counters.difference(var for stmt in walk([loop]) for var in stmt.binds)
            slices = {var for access in self.accesses[loop] for var in access.variables & around}
            iterations = math.prod(_shape(loop)) * math.prod(int(var.high) + 1 for var in slices)
            return iterations, any(buffer.scope == "global" for buffer in loop.effects.touches)

        pending = sorted((loop for loop, accesses in self.accesses.items() if accesses), key=weight, reverse=True)
        while pending:
            self.reduce()
            reached = ((loop, self.best_layout(loop)) for loop in pending)
            loop, layout = next(((loop, layout) for loop, layout in reached if layout), (pending[0], None))
            self.propagate_from(loop, layout or _default_layout(loop, self.threads, self.widths))
            pending.remove(loop)
        for buffer in fragments:
            if buffer not in self.layouts and buffer not in self.results:
                self.layouts[buffer] = coalesced(buffer.sizes, self.threads)
        self.reduce()
        return self.layouts


def infer_layouts(kernel: Kernel, anchors: Mapping[Buffer, Layout], widths: VectorWidths) -> tuple[Kernel, Layouts]:
    """Needs expanded tile operations. Returns each fragment's layout, and makes every parallel loop a `Spread`."""
    inference = _Inference(kernel, anchors, widths)
    layouts = inference.run([buffer for buffer in kernel.buffers if buffer.scope == "fragment"])

    def assign(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Parallel):
            return stmt
        layout = inference.best_layout(stmt)
        if layout is None or conflicting(stmt, layout, layouts, inference.counters):
            layout = inference.best_layout(stmt, _default_layout(stmt, kernel.threads, widths))
        assert layout is not None
        return Spread(stmt.vars, stmt.extents, stmt.body, layout, isinstance(stmt, Prefetch), span=stmt.span)

    return replace(kernel, body=rewrite(kernel.body, assign)), layouts
