"""Programmatic dependent launch: a kernel starts while its predecessor runs, and reads constant tensors meanwhile.

It loads only what its pipeline has stages for. Prefetching more weights into L2 during the wait made decoding 2 to 10%
slower on an H100, and the UNet 3%.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import ZERO, Buffer, on_chip
from tilewright.ir.loops import guarded
from tilewright.ir.stmt import Block, Break, If, Stmt, Store, effects_of
from tilewright.ir.visit import instantiate, is_loop, map_blocks, rewrite, walk
from tilewright.passes.dataflow import backward_slice
from tilewright.passes.machine import AwaitPreviousKernel, Preload, Receive, TileLoop, TmaPipeline


def _needs_previous_kernel(block: Sequence[Stmt], constants: Collection[Buffer]) -> bool:
    return any(buffer.scope == "global" and buffer not in constants for buffer in effects_of(block).touches)


def await_previous_kernel(body: Block, constants: Collection[Buffer], *, is_producer: bool) -> Block:
    """Puts the wait before a role's first statement that touches any other tensor.

    The consumers wait in any case: the next kernel waits for this one alone, and relies on it for those before.
    """

    def must_wait(stmt: Stmt) -> bool:
        own = [stmt] if is_producer else rewrite([stmt], lambda each: () if isinstance(each, Receive) else each)
        return _needs_previous_kernel(own, constants)

    def may_wait_inside(stmt: Stmt) -> bool:
        is_branch = not is_producer and isinstance(stmt, If) and not stmt.condition.buffers
        return isinstance(stmt, TileLoop) or (is_branch and not any(isinstance(x, Receive) for x in walk([stmt])))

    inside = partial(await_previous_kernel, constants=constants, is_producer=is_producer)
    for index, stmt in enumerate(body):
        if must_wait(stmt):
            if may_wait_inside(stmt):
                return *body[:index], map_blocks(stmt, inside), *body[index + 1 :]
            return *body[:index], AwaitPreviousKernel(span=stmt.span), *body[index:]
    return body if is_producer else (*body, AwaitPreviousKernel())


def preload_constants(producer: Block, constants: Collection[Buffer], pipeline: TmaPipeline, depth: int) -> Block:
    """Gives a head start to the constant tensors in a TMA pipeline that has others too, which would hold them back.

    The producer first walks its loops only as far as the `depth` stages reach, and loads only those tensors.
    """
    receives = [stmt for stmt in walk(producer) if isinstance(stmt, Receive) and stmt.pipeline is pipeline]
    loads = [load for stmt in receives for load in stmt.body]
    early = frozenset(pipeline.buffers) - {load.outputs[0] for load in loads if load.inputs[0] not in constants}
    if not early or early == set(pipeline.buffers):
        return producer
    filled = on_chip("preloaded", (), INT32, "local")

    def preload(stmt: Stmt) -> Stmt | Block:
        if not isinstance(stmt, Receive) or stmt.pipeline is not pipeline:
            return stmt
        own = Preload(
            pipeline, filled[()], tuple(load for load in stmt.body if load.outputs[0] in early), span=stmt.span
        )
        return guarded(filled[()] < depth, [own, Store(filled, (), filled[()] + 1)])

    def cut_short(stmt: Stmt) -> Stmt:
        leave = guarded(filled[()] >= depth, [Break()])
        return map_blocks(stmt, lambda body: (*leave, *body)) if is_loop(stmt) else stmt

    preloads = backward_slice(rewrite(instantiate(producer, {}), preload), lambda stmt: isinstance(stmt, Preload))
    if _needs_previous_kernel(preloads, constants):
        return producer
    rest = rewrite(producer, lambda stmt: replace(stmt, preloaded=early) if isinstance(stmt, Receive) else stmt)
    return Store(filled, (), ZERO), *rewrite(preloads, cut_short), *rest
