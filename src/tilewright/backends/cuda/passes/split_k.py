"""Divides a loop among the blocks of a cluster, which meet in distributed shared memory.

A loop may add GEMMs to accumulators, which is split-K. Or each of its steps may fill a slice of shared buffers, for the
code after it to merge, as split-KV attention does.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from tilewright.backends.cuda.resources import SUM_VECTOR, cluster_scratch
from tilewright.errors import Remark
from tilewright.ir.expr import TRUE, Binary, Buffer, Var, ceildiv, const, equal, is_const, maximum, minimum, on_chip
from tilewright.ir.loops import guarded
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import counter, simplify
from tilewright.ir.stmt import Block, Fill, For, Gemm, Region, Stmt, Store, effects_of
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
    needed = max(math.prod(buffer.sizes[-2:]) * 8 for buffer in sums) + loop.split * kernel.threads * 16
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


def _cleared(buffers: Iterable[Buffer], loop: For) -> Block:
    return tuple(Fill(Region.whole(buffer), const(0, buffer.dtype), span=loop.span) for buffer in buffers)


def _summed(loop: For, sums: list[Buffer], rank: Var) -> Block:
    share, span = ceildiv(maximum(loop.extent, 0), loop.split), loop.span
    extent = simplify(minimum(share, loop.extent - rank * share))
    step = counter(loop.var.name, extent)
    return (
        *guarded(rank > 0, _cleared(sums, loop), span),
        replace(loop, var=step, extent=extent, split=1, body=substitute_in(loop.body, {loop.var: rank * share + step})),
        *(ClusterSum(buffer, loop.split, span=span) for buffer in sums),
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
        slices = _sliced_by(loop)
        if reason := _obstacle(kernel, loop, slices) if slices else _obstacle_to_sums(kernel, loop, sums, shared_bytes):
            remarks.append(Remark(f"this loop is not split: {reason}", loop.span))
            continue
        rank, index = counter("rank", loop.split), kernel.body.index(loop)
        if slices:
            # A step need not fill all of its slice, but all of that is sent.
            unset = (each for each in slices if each not in effects_of(kernel.body[:index]).writes)
            body = substitute_in(loop.body, {loop.var: rank})
            part = *_cleared(unset, loop), *body, ClusterGather(slices, span=loop.span)
        else:
            part = _summed(loop, sums, rank)
        rest = guarded(equal(rank, 0), kernel.body[index + 1 :], loop.span)
        return replace(kernel, body=(*kernel.body[:index], *part, *rest)), rank
    return kernel, None


def add_cluster_scratch(kernel: Kernel, layouts: Mapping[Buffer, Layout]) -> Kernel:
    """Gives each `ClusterSum` room for the parts that a block is sent, and for any totals that the first is sent."""

    def add(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, ClusterSum):
            return stmt
        fragment = stmt.fragment
        sizes = cluster_scratch(stmt.ranks, kernel.threads, layouts[fragment].register_count)
        names = (f"{fragment.name}_{role}" for role in ("parts", "totals"))
        scratch = (
            on_chip(name, [n], fragment.dtype, "shared", stmt.span) for name, n in zip(names, sizes, strict=False)
        )
        return replace(stmt, scratch=tuple(scratch))

    return replace(kernel, body=rewrite(kernel.body, add))
