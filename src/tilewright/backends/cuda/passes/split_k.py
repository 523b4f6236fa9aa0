"""Split-K: divides a mainloop among the blocks of a cluster, which reduce through distributed shared memory."""

from collections.abc import Mapping
from dataclasses import replace

from tilewright.backends.cuda.resources import cluster_scratch
from tilewright.errors import Remark
from tilewright.ir.expr import TRUE, Buffer, Var, ceildiv, const, equal, maximum, minimum, on_chip
from tilewright.ir.loops import guarded
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import counter, simplify
from tilewright.ir.stmt import Fill, For, Gemm, Region, Stmt, effects_of
from tilewright.ir.visit import is_loop, jumps_out, rewrite, substitute_in, walk, with_ancestors
from tilewright.layouts.registers import Layout
from tilewright.passes.dataflow import overwrites, starts_afresh
from tilewright.passes.machine import ClusterSum
from tilewright.passes.multibuffering import is_transfer


def _obstacle(kernel: Kernel, loop: For, sums: list[Buffer], shared_bytes: int) -> str | None:
    if loop not in kernel.body or jumps_out(loop.body):
        return "it is nested, or has a break or a continue"
    index = kernel.body.index(loop)
    before, after = effects_of(kernel.body[: index + 1]), kernel.body[index + 1 :]
    if any(buffer.scope == "global" for buffer in before.writes):
        return "global memory is written before its end"
    for stmt in walk(loop.body):
        adds = isinstance(stmt, Gemm) and stmt.accumulate is TRUE and not {stmt.a.buffer, stmt.b.buffer} & set(sums)
        own = {*stmt.inputs, *stmt.outputs, *(buffer for expr in stmt.expressions for buffer in expr.buffers)}
        if not adds and own & set(sums):
            return "an accumulator is used other than by GEMMs that add to it"
    for buffer in loop.effects.writes - set(sums):
        later = next((stmt for stmt in after if buffer in stmt.effects.touches), None)
        is_left_over = later is not None and (buffer in later.effects.reads or not overwrites(later, buffer))
        if is_left_over or not starts_afresh(loop.body, buffer):
            return "it carries more than its accumulators from step to step"
    # The producer must be able to finish before the cluster barrier, which waits for it too.
    late = [(stmt.outputs[0], around) for stmt, around in with_ancestors(after) if is_transfer(stmt)]
    if len(dict(late)) < len(late) or any(b in before.touches or any(map(is_loop, around)) for b, around in late):
        return "a shared buffer is loaded again after it"
    if not sums or any(buffer.dtype.bytes != 4 for buffer in sums):
        return "it has no 32-bit accumulator"
    needed = max(buffer.sizes[-2] * buffer.sizes[-1] * 8 for buffer in sums) + loop.split * kernel.threads * 16
    return "its partial sums would not fit in shared memory" if needed > shared_bytes else None


def split_loop(kernel: Kernel, shared_bytes: int, remarks: list[Remark]) -> tuple[Kernel, Var | None]:
    """Honours the first `split` hint that is safe. Returns the variable for a block's rank in its cluster, if so."""
    for loop in walk(kernel.body):
        if not isinstance(loop, For) or loop.split == 1:
            continue
        gemms = (stmt.dst.buffer for stmt in walk(loop.body) if isinstance(stmt, Gemm))
        sums = [buffer for buffer in dict.fromkeys(gemms) if not starts_afresh(loop.body, buffer)]
        if reason := _obstacle(kernel, loop, sums, shared_bytes):
            remarks.append(Remark(f"this loop is not split: {reason}", loop.span))
            continue
        rank, index, span = counter("rank", loop.split), kernel.body.index(loop), loop.span
        share = ceildiv(maximum(loop.extent, 0), loop.split)
        extent = simplify(minimum(share, loop.extent - rank * share))
        step = counter(loop.var.name, extent)
        part = replace(
            loop, var=step, extent=extent, split=1, body=substitute_in(loop.body, {loop.var: rank * share + step})
        )
        body = (
            *kernel.body[:index],
            *guarded(
                rank > 0, [Fill(Region.whole(buffer), const(0, buffer.dtype), span=span) for buffer in sums], span
            ),
            part,
            *(ClusterSum(buffer, loop.split, span=span) for buffer in sums),
            *guarded(equal(rank, 0), kernel.body[index + 1 :], span),
        )
        return replace(kernel, body=body), rank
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
