"""`T.Kernel`, which opens a kernel and adds it to the program when its block ends."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any

from tilewright.errors import ProgramError
from tilewright.ir import program
from tilewright.ir.expr import ONE, Const, Expr, Var, cast, ceildiv, equal
from tilewright.ir.loops import without_pipelining
from tilewright.ir.program import MOST_IN_CLUSTER, MOST_THREADS
from tilewright.ir.simplify import bounds, counter, is_multiple, simplify, without_wrapping
from tilewright.ir.stmt import Assert, Block, Let, Stmt, effects_of
from tilewright.ir.visit import variables_in
from tilewright.language.core.trace import Launch, Trace, current, error, here
from tilewright.language.lowering.cluster_sync import needs_cluster
from tilewright.language.lowering.finalize import closed
from tilewright.language.ops.external import import_source
from tilewright.language.ops.thread_index import LoneIndex
from tilewright.language.types.values import Value, integer, static_int


class SignatureKnown(BaseException):
    """Ends the run that only learns an eager function's signature."""


def _host_statements(trace: Trace, body: Block) -> Block:
    """The loads and assertions that stand before the kernel and that it needs. Each kernel runs them for itself."""
    kept: list[Stmt] = []
    host = trace.frames[0]

    def used_by(block: Sequence[Stmt]) -> frozenset[Var]:
        names = trace.aliases(effects_of(block).touches)
        return variables_in(block).union(*(trace.views[name].variables for name in names if name in trace.views))

    needed = used_by(body) if host.body else frozenset()
    for stmt, time in zip(reversed(host.body), reversed(host.times), strict=True):
        if isinstance(stmt, Let) and stmt.var not in needed:
            continue
        for buffer in (each for each in stmt.effects.reads if trace.last_written.get(each, 0) > time):
            message = f"`{buffer.name}` is read outside a kernel, and then written by one"
            raise ProgramError(message, stmt.span, help="read it inside the kernel")
        kept.insert(0, replace(stmt))
        needed |= used_by([stmt])
    return tuple(kept)


def _grid_extent(given: Any) -> Expr:
    """The host works it out in Python's integers, so the kernel's own view of it must not wrap either."""
    extent = integer(given, "a grid extent")
    return simplify(cast(without_wrapping(extent), extent.dtype) if extent.variables else extent)


def _cluster_extents(given: Any, grid: tuple[Expr, ...]) -> tuple[int, ...]:
    listed = [static_int(size, "cluster_dims") for size in (given if isinstance(given, tuple | list) else (given,))]
    if not 1 <= len(listed) <= 3 or min(listed) < 1 or math.prod(listed) > MOST_IN_CLUSTER:
        raise error(f"a cluster has from 1 to {MOST_IN_CLUSTER} blocks, in up to 3 dimensions, not {given}")
    for axis, extent, size in zip("xyz", (*grid, ONE, ONE), listed, strict=False):
        if isinstance(extent, Const) and extent.value % size:
            raise error(f"the grid's {extent.value} block(s) along {axis} do not make whole clusters of {size}")
    return (*listed, 1, 1)[: len(grid)]


class Kernel:
    """`with T.Kernel(gx, gy, gz, threads=128) as (x, y, z)` runs its body on each block of a grid."""

    def __init__(
        self,
        *grid: Any,
        threads: Any = None,
        cluster_dims: Any = None,
        prelude: str | None = None,
        is_cpu: bool = False,
    ) -> None:
        if current("T.Kernel").constants is None:
            raise SignatureKnown
        self.span = here()
        import_source(prelude)
        self.grid = tuple(map(_grid_extent, grid or (1,)))
        if len(self.grid) > 3:
            raise error(f"a grid has at most 3 dimensions, not {len(self.grid)}")
        if any(bounds(extent)[1] < 0 for extent in self.grid):
            raise error("a grid extent cannot be negative")
        listed = threads if isinstance(threads, tuple | list) else (128 if threads is None else threads,)
        self.threads = tuple(static_int(count, "threads") for count in listed)
        if not 1 <= len(self.threads) <= 3 or min(self.threads) < 1 or math.prod(self.threads) > MOST_THREADS:
            raise error(f"a block has from 1 to {MOST_THREADS} threads, in up to 3 dimensions, not {threads}")
        self.cluster = _cluster_extents(1 if cluster_dims is None else cluster_dims, self.grid)

    def __enter__(self) -> Any:
        trace = current()
        if len(trace.frames) > 1:
            raise error("T.Kernel cannot stand inside another kernel")
        # Even a grid that is too small for one cluster must start, to report that.
        ragged = {
            axis: size for axis, size in enumerate(self.cluster) if size > 1 and not is_multiple(self.grid[axis], size)
        }
        grid = tuple(
            _grid_extent(Value(ceildiv(extent, ragged[axis]) * ragged[axis])) if axis in ragged else extent
            for axis, extent in enumerate(self.grid)
        )
        blocks = tuple(trace.anonymous(counter(f"b{axis}", size)) for axis, size in zip("xyz", grid, strict=False))
        thread = trace.anonymous(counter("thread", math.prod(self.threads)))
        self.launch = trace.launch = Launch(grid, blocks, self.threads, thread, self.cluster)
        self.frame = trace.open("kernel")
        for axis, size in ragged.items():
            message = f"the grid's blocks along {'xyz'[axis]} do not make whole clusters of {size}"
            trace.emit(Assert(equal(self.grid[axis] % size, 0), message, span=self.span))
        return LoneIndex(blocks[0]) if len(blocks) == 1 else tuple(map(Value, blocks))

    def __exit__(self, kind: type | None, exception: BaseException | None, traceback: TracebackType | None) -> None:
        if kind is not None:
            return
        trace, state = current(), self.launch
        constants = tuple(tensor for tensor in map(trace.storage, state.constants) if not tensor.absolute)
        traced = trace.close(self.frame)
        for body in closed(trace, state, (*_host_statements(trace, traced), *traced), self.span):
            if trace.may_overlap:  # A load that runs ahead could pass a store to the same memory under another name.
                body = without_pipelining(body)
            if written := [tensor.name for tensor in constants if tensor in effects_of(body).writes]:
                raise ProgramError(f"`{written[0]}` is annotated as constant, but this kernel writes it", self.span)
            name = f"{trace.name}_{len(trace.kernels) + 1}" if trace.kernels else trace.name
            threads = math.prod(self.threads)
            hints = state.order, state.min_blocks, self.span, constants, trace.may_overlap
            kernel = program.Kernel(name, state.grid, state.blocks, threads, state.thread, body, *hints)
            cluster = state.cluster if needs_cluster(body, state.cluster) else ()
            trace.kernels.append(replace(kernel, cluster=cluster, workers=state.workers))
        trace.launch = None


class ClusterKernel(Kernel):
    """`T.Kernel`, with neighbouring blocks in clusters of the extents `cluster_dims`."""

    def __init__(self, *grid: Any, cluster_dims: Any, threads: Any = None, prelude: str | None = None) -> None:
        super().__init__(*grid, threads=threads, cluster_dims=cluster_dims, prelude=prelude)
