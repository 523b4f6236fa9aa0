"""Lowers `SyncGrid`: to a counter in global memory on a GPU, and to nothing where one worker does all."""

from dataclasses import replace

from tilewright.ir.dtypes import BOOL, INT32, UINT64
from tilewright.ir.expr import ONE, ZERO, Address, Extern, cast, const, equal, minimum, on_chip
from tilewright.ir.loops import guarded
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import simplify
from tilewright.ir.stmt import Assert, Block, Evaluate, Stmt, Store, Sync, SyncGrid, effects_of
from tilewright.ir.visit import rewrite, substitute_in, walk
from tilewright.passes.normalise import simplify_all


def expand_grid_barriers(kernel: Kernel) -> Kernel:
    """The first thread stands for its block. A block that has left is a fault for those that wait, not a deadlock."""
    assert kernel.workers is not None
    is_first, workers = equal(kernel.thread, 0), cast(kernel.workers, UINT64)
    arrivals, opened = on_chip("arrivals", (), UINT64, "local"), on_chip("opened", (), BOOL, "local")

    def expand(stmt: Stmt) -> Stmt | Block:
        if not isinstance(stmt, SyncGrid):
            return stmt
        span, call = stmt.span, Extern("tw::sync_grid", (Address(stmt.count, (ZERO,)), arrivals[()]), BOOL)
        meet = Evaluate(call, tensors, opened, span=span), Assert(opened[()], stmt.DISAGREE, terse=True, span=span)
        count = Store(arrivals, (), arrivals[()] + workers, span=span)
        return count, Sync(span=span), *guarded(is_first, meet, span), Sync(span=span)

    written = effects_of(kernel.body).writes
    tensors = tuple(buffer for buffer in kernel.buffers if buffer.scope == "global" and buffer in written)
    counts = {stmt.count for stmt in walk(kernel.body) if isinstance(stmt, SyncGrid)}  # At most one.
    leave = [Evaluate(Extern("tw::leave_grid", (Address(each, (ZERO,)),), INT32), (each,)) for each in counts]
    start = Store(arrivals, (), const(0, UINT64))
    return replace(kernel, body=(start, *rewrite(kernel.body, expand), *guarded(is_first, leave)))


def with_one_worker(kernel: Kernel) -> Kernel:
    """A kernel of independent blocks that does the same."""
    if kernel.workers is None:
        return kernel
    body = substitute_in(kernel.body, {kernel.workers: ONE, kernel.blocks[0]: ZERO})
    body = rewrite(body, lambda stmt: () if isinstance(stmt, SyncGrid) else stmt)
    return simplify_all(replace(kernel, grid=(simplify(minimum(kernel.grid[0], 1)),), body=body, workers=None))
