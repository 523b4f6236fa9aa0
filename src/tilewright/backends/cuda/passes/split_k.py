"""Divides a loop among the blocks of a cluster, which meet in distributed shared memory.

A loop may add GEMMs to accumulators, which is split-K. Or each of its steps may fill a slice of shared buffers, for the
code after it to merge, as split-KV attention does. The first block then runs the rest, unless that is a loop over
ranges of the accumulator's columns, which the blocks share too.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from tilewright.backends.cuda.reductions import vectors_of
from tilewright.backends.cuda.resources import SUM_VECTOR, cluster_scratch, most_scratch_bytes
from tilewright.errors import Remark
from tilewright.ir.expr import (
    TRUE,
    Binary,
    Buffer,
    Const,
    Var,
    ceildiv,
    const,
    equal,
    is_const,
    maximum,
    minimum,
    on_chip,
    static,
)
from tilewright.ir.loops import guarded
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import counter, simplify
from tilewright.ir.stmt import Block, Copy, Fill, For, Gemm, If, Let, Region, Stmt, Store, effects_of
from tilewright.ir.visit import is_loop, jumps_out, rewrite, substitute_in, walk, with_ancestors
from tilewright.layouts.registers import Layout
from tilewright.passes.dataflow import is_dead_between_rounds, overwrites, starts_afresh
from tilewright.passes.machine import ClusterGather, ClusterSum
from tilewright.passes.multibuffering import is_transfer


def _only_adds(stmt: Stmt, sums: set[Buffer]) -> bool:
    """Whether it adds to its result something that depends on none of the `sums`."""
    match stmt:
        case Gemm(operands=operands, accumulate=accumulate):
            return accumulate is TRUE and sums.isdisjoint(operand.buffer for operand in operands)
        case Store(buffer, indices, Binary("+", a, b)) if buffer.scope == "fragment":
            others = [each for each in (a, b) if each is not buffer[indices]]
            return len(others) == 1 and all(sums.isdisjoint(each.buffers) for each in (*others, *indices))
    return False


def _obstacle(kernel: Kernel, loop: For, results: Collection[Buffer]) -> str | None:
    """Why the steps cannot run in different blocks, if only the `results` are brought together."""
    if loop not in kernel.body or jumps_out(loop.body):
        return "it is nested, or has a break or a continue"
    index = kernel.body.index(loop)
    before, after = effects_of(kernel.body[: index + 1]), kernel.body[index + 1 :]
    if any(buffer.scope == "global" for buffer in before.writes):
        return "global memory is written before its end"
    for buffer in loop.effects.writes - set(results):
        later = next((stmt for stmt in after if buffer in stmt.effects.touches), None)
        is_left_over = later is not None and (buffer in later.effects.reads or not overwrites(later, buffer))
        if is_left_over or not is_dead_between_rounds(loop.body, buffer):
            return "it carries more than its accumulators from step to step"
    # The producer must be able to finish before the cluster barrier, which waits for it too.
    late = [(stmt.outputs[0], around) for stmt, around in with_ancestors(after) if is_transfer(stmt)]
    if len(dict(late)) < len(late) or any(b in before.touches or any(map(is_loop, around)) for b, around in late):
        return "a shared buffer is loaded again after it"
    return None


def _obstacle_to_sums(kernel: Kernel, loop: For, sums: list[Buffer], shared_bytes: int) -> str | None:
    for stmt in walk(loop.body):
        own = {*stmt.inputs, *stmt.outputs, *(buffer for expr in stmt.expressions for buffer in expr.buffers)}
        if own & set(sums) and not _only_adds(stmt, set(sums)):
            return "an accumulator is used other than by adding to it"
    if reason := _obstacle(kernel, loop, sums):
        return reason
    if not sums or any(buffer.dtype.bytes != 4 for buffer in sums):
        return "it has no 32-bit accumulator"
    needed = most_scratch_bytes(loop.split, kernel.threads, max(math.prod(buffer.sizes[-2:]) for buffer in sums))
    return "its partial sums would not fit in shared memory" if needed > shared_bytes else None


def _sliced_by(loop: For) -> tuple[Buffer, ...]:
    """If each block would get one step: the shared buffers of which step `s` only stores to `buffer[s]`."""

    def is_sliced(buffer: Buffer) -> bool:
        if buffer.scope != "shared" or buffer in loop.effects.reads or len(buffer.shape) < 2:
            return False
        writers = (stmt for stmt in walk(loop.body) if buffer in stmt.outputs)
        has_vectors = buffer.dtype.bytes == 4 and buffer.sizes[-1] % SUM_VECTOR == 0 and buffer.sizes[0] == loop.split
        return has_vectors and all(isinstance(stmt, Store) and stmt.indices[0] is loop.var for stmt in writers)

    written = dict.fromkeys(buffer for stmt in walk(loop.body) for buffer in stmt.outputs)
    return tuple(filter(is_sliced, written)) if is_const(loop.extent, loop.split) else ()


def _copy_of_step(stmt: Stmt, loop: For, step: int) -> Copy | None:
    """If only that step runs it, and it fills a buffer with some fixed columns of another."""
    match stmt:
        case If(condition, (Copy(dst, src) as copy,), ()) if condition is equal(loop.var, step) and dst.is_whole:
            return copy if isinstance(src.starts[-1], Const) and isinstance(src.ends[-1], Const) else None
    return None


def _shared_out(before: Block, rest: Block, sums: list[Buffer], rank: Var) -> tuple[Block, tuple[range, ...]]:
    """A block's own part of the `rest`, and the columns that each block needs of the one accumulator.

    The rest must be a split loop, whose steps first copy their columns. Its hint promises that no step reads what
    another has written, and a loop that plainly does is all the first block's, as any other rest is.
    """
    *lets, loop = rest or (None,)
    if not (isinstance(loop, For) and 1 < loop.split <= rank.high + 1 and is_const(loop.extent, loop.split)):
        return rest, ()
    copies = [copy for k, stmt in enumerate(loop.body[: loop.split]) if (copy := _copy_of_step(stmt, loop, k))]
    others, ends = loop.body[loop.split :], {(copy.dst.buffer, copy.src.buffer) for copy in copies}
    if len(copies) < loop.split or [source for _, source in ends] != sums or jumps_out(others):
        return rest, ()
    earlier, effects = effects_of(before).writes, loop.effects
    is_carried = any(each in (effects.reads if each.scope == "global" else earlier) for each in effects.writes)
    if is_carried or not all(isinstance(x, Let) for x in lets) or sums[0] in effects_of((*lets, *others)).touches:
        return rest, ()
    shares = tuple(range(static(copy.src.starts[-1]), static(copy.src.ends[-1]) + 1) for copy in copies)
    return (*lets, *substitute_in(loop.body, {loop.var: rank})), shares


def _cleared(buffers: Iterable[Buffer], loop: For) -> Block:
    return tuple(Fill(Region.whole(buffer), const(0, buffer.dtype), span=loop.span) for buffer in buffers)


def _summed(loop: For, sums: list[Buffer], rank: Var, shares: tuple[range, ...]) -> Block:
    share, span = ceildiv(maximum(loop.extent, 0), loop.split), loop.span
    extent = simplify(minimum(share, loop.extent - rank * share))
    step = counter(loop.var.name, extent)
    return (
        *guarded(rank > 0, _cleared(sums, loop), span),
        replace(loop, var=step, extent=extent, split=1, body=substitute_in(loop.body, {loop.var: rank * share + step})),
        *(ClusterSum(buffer, loop.split, shares, span=span) for buffer in sums),
    )


def split_loop(kernel: Kernel, shared_bytes: int, remarks: list[Remark]) -> tuple[Kernel, Var | None]:
    """Honours the first `split` hint that is safe. Returns the variable for a block's rank in its cluster, if so."""
    for loop in walk(kernel.body):
        if not isinstance(loop, For) or loop.split == 1:
            continue
        results = [stmt.dst.buffer for stmt in walk(loop.body) if isinstance(stmt, Gemm)]
        # A GEMM's product may be scaled on its way to the sum, as fp8's is.
        stores = (x for x in walk(loop.body) if isinstance(x, Store) and not x.value.buffers.isdisjoint(results))
        results += [each.buffer for each in stores if _only_adds(each, {each.buffer})]
        sums = [buffer for buffer in dict.fromkeys(results) if not starts_afresh(loop.body, buffer)]
        slices, rank = _sliced_by(loop), counter("rank", loop.split)
        index = kernel.body.index(loop) if loop in kernel.body else len(kernel.body)
        after, shares = _shared_out(kernel.body[:index], kernel.body[index + 1 :], [] if slices else sums, rank)
        own = replace(kernel, body=(*kernel.body[: index + 1], *after))
        if reason := _obstacle(own, loop, slices) if slices else _obstacle_to_sums(own, loop, sums, shared_bytes):
            remarks.append(Remark(f"this loop is not split: {reason}", loop.span))
            continue
        if slices:
            # A step need not fill all of its slice, but all of that is sent.
            unset = (each for each in slices if each not in effects_of(kernel.body[:index]).writes)
            body = substitute_in(loop.body, {loop.var: rank})
            gather = ClusterGather(slices, span=loop.span)
            part = *_cleared(unset, loop), replace(gather, opens=True), *body, gather
        else:
            part = _summed(loop, sums, rank, shares)
        rest = guarded(simplify(rank < len(shares)) if shares else equal(rank, 0), after, loop.span)
        return replace(kernel, body=(*kernel.body[:index], *part, *rest)), rank
    return kernel, None


def add_cluster_scratch(kernel: Kernel, layouts: Mapping[Buffer, Layout]) -> Kernel:
    """Gives each `ClusterSum` room for the parts that a block is sent, and for any totals that the first is sent."""

    def add(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, ClusterSum):
            return stmt
        fragment = stmt.fragment
        sizes = cluster_scratch(stmt.ranks, kernel.threads, layouts[fragment].register_count)
        if stmt.shares:
            most = max(len(vectors_of(layouts[fragment], each)) for each in stmt.shares)
            sizes = ((stmt.ranks - 1) * most * kernel.threads * SUM_VECTOR,)
        names = (f"{fragment.name}_{role}" for role in ("parts", "totals"))
        scratch = (
            on_chip(name, [n], fragment.dtype, "shared", stmt.span) for name, n in zip(names, sizes, strict=False)
        )
        return replace(stmt, scratch=tuple(scratch))

    return replace(kernel, body=rewrite(kernel.body, add))
