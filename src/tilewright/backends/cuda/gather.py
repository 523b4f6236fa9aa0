"""Rows that are gathered by index, in a TMA pipeline.

Hopper's TMA cannot gather. So all the producer's threads fetch such rows by cp.async, and signal the stage's barrier
as TMA does. The consumers then issue nothing but GEMMs, and the next tile's rows arrive during an epilogue.
"""

from collections.abc import Collection

from tilewright.backends.cuda.memory import Memory
from tilewright.backends.cuda.thread_ir import invoke, pointer, registers, unrolled
from tilewright.backends.cuda.tma import region_obstacle
from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import ZERO, Buffer, Expr, Load, const, select
from tilewright.ir.loops import guarded, inside
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import is_multiple, simplify
from tilewright.ir.stmt import Block, For, Let, Parallel, Region, Stmt, Store
from tilewright.ir.visit import substitute, walk
from tilewright.passes.dataflow import overwrites
from tilewright.passes.machine import AsyncGemm, GatherRows

CHUNK_BYTES = 16
MOST_CHUNKS = 1024  # Of a tile. Each is an instruction of the producer.


def _as_gather(loop: Parallel, unaligned: Collection[Buffer]) -> GatherRows | None:
    """If the loop is `tile[i, j] = tensor[rows[first + i], column + j]` over a whole tile, in aligned chunks."""
    *names, store = loop.body
    if not (isinstance(store, Store) and len(loop.vars) == 2 and all(isinstance(each, Let) for each in names)):
        return None
    value, (i, j) = store.value, loop.vars
    for name in reversed(names):
        assert isinstance(name, Let)
        value = substitute(value, {name.var: name.value})
    match value:
        case Load(tensor, (Load(rows, (position,)), column)) if store.indices == (i, j) and rows.dtype == INT32:
            first, left = simplify(position - i), simplify(column - j)
        case _:
            return None
    tile, unit = store.buffer, CHUNK_BYTES // tensor.dtype.bytes
    is_fixed = all(not each.buffers and each.variables.isdisjoint(loop.vars) for each in (first, left))
    if not (is_fixed and overwrites(loop, tile) and tensor.scope == rows.scope == "global"):
        return None
    source, chunks = Region(tensor, (ZERO, left), (0, 1), tile.shape), tile.sizes[1] // unit
    is_whole = is_multiple(tensor.shape[1], unit) and tile.sizes[1] % unit == 0 and chunks in (2, 4, 8, 16, 32)
    if not is_whole or tile.sizes[0] * chunks > MOST_CHUNKS or region_obstacle(source, unaligned):
        return None
    return GatherRows(Region.whole(tile), source, Region(rows, (first,), (0,), tile.shape[:1]), span=loop.span)


def find_gathers(kernel: Kernel, unaligned: Collection[Buffer]) -> dict[Stmt, GatherRows]:
    """The steps of pipelined loops that gather a 16-bit operand of a wgmma."""
    operands = {x for stmt in walk(kernel.body) if isinstance(stmt, AsyncGemm) for x in stmt.inputs}
    operands = {each for each in operands if each.scope == "shared" and each.dtype.bits == 16}
    steps = (stmt for loop in walk(kernel.body) if isinstance(loop, For) and loop.stages for stmt in loop.body)
    loops = (stmt for stmt in steps if isinstance(stmt, Parallel) and stmt.body and stmt.effects.writes <= operands)
    return {loop: found for loop in loops if (found := _as_gather(loop, unaligned))}


def lower_gather(op: GatherRows, memory: Memory, thread: Expr, threads: int) -> tuple[Block, Block]:
    """One thread's loads of its indices, which need not wait for the stage, and then its copies."""
    (height, width), tensor, unit = op.dst.sizes, op.src.buffer, CHUNK_BYTES // op.dst.buffer.dtype.bytes
    lanes = width // unit
    together = threads // lanes
    count, column = -(-height // together), thread % lanes * unit
    sources, declaration = registers("sources", count, INT32)

    def row(n: Expr) -> Expr:
        return n * together + thread // lanes

    def load(n: Expr) -> Block:
        index = op.rows.element([row(n)])
        found = Load(op.rows.buffer, (memory.offset(op.rows.buffer, index),))
        return (Store(sources, (n,), select(inside(op.rows.buffer, index), found, const(0, INT32))),)

    def copy(n: Expr) -> Block:
        index = sources[n], op.src.starts[1] + column
        exists = inside(tensor, index)
        to = pointer(op.dst.buffer, memory.offset(op.dst.buffer, (row(n), column)))
        issue = invoke(f"copy_async<{CHUNK_BYTES}>", to, pointer(tensor, memory.offset(tensor, index)), exists)
        return guarded(simplify(row(n) < height), [issue])

    return (declaration, *unrolled("row", count, load)), unrolled("row", count, copy)
