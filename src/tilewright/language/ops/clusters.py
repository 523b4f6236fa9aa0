"""Clusters: a block's rank, the cluster's barrier, and copies between its blocks."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.ir import clusters as calls
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import Address, Buffer, Expr, Extern, Load, Var
from tilewright.ir.loops import guarded, inside, over, read
from tilewright.ir.printer import text
from tilewright.ir.simplify import bounds, is_multiple, simplify
from tilewright.ir.stmt import Block, Evaluate, Let, Region
from tilewright.ir.visit import rewriter, substitute
from tilewright.language.core.formats import DECLARED
from tilewright.language.core.let_binding import pinned
from tilewright.language.core.trace import Launch, current, error, here, launch, whole_block
from tilewright.language.ops import tile_ops
from tilewright.language.ops.warp_specialize import alloc_barrier, barrier_address, rank_of
from tilewright.language.types.regions import paired, with_an_axis
from tilewright.language.types.values import Value, integer

_COPY, _VECTOR_BYTES = "T.copy_cluster", 16


def _rank(state: Launch) -> Expr:
    places = (ir.cast(block % size, INT32) for block, size in zip(state.blocks, state.cluster, strict=True))
    return simplify(ir.total(place * math.prod(state.cluster[:axis]) for axis, place in enumerate(places)))


def block_rank_in_cluster() -> Value:
    """The block's place in its cluster, with x counting fastest."""
    return Value(_rank(launch("T.block_rank_in_cluster")))


def _meet(what: str, *functions: str) -> None:
    whole_block(what).emit(*(Evaluate(Extern(function, (), INT32), span=here()) for function in functions))


def cluster_arrive() -> None:
    """Arrives at the cluster's barrier, and releases this thread's writes. It does not block."""
    _meet("T.cluster_arrive", calls.ARRIVE)


def cluster_arrive_relaxed() -> None:
    """Arrives, and orders no memory."""
    _meet("T.cluster_arrive_relaxed", calls.ARRIVE_RELAXED)


def cluster_wait() -> None:
    """Blocks until all the cluster's threads have arrived, and acquires what they released."""
    _meet("T.cluster_wait", calls.WAIT)


def cluster_sync() -> None:
    _meet("T.cluster_sync", calls.ARRIVE, calls.WAIT)


def _in_vectors(src: Region, dst: Region) -> bool:
    """Whether the copy is made of aligned runs of 16 bytes, which every layout of shared memory keeps together."""
    width = _VECTOR_BYTES // dst.buffer.dtype.bytes
    return src.buffer.dtype == dst.buffer.dtype and all(
        each.buffer.scope == "shared"
        and each.buffer not in current().views
        and each.axes[-1] == len(each.starts) - 1
        and all(is_multiple(size, width) for size in (each.starts[-1], each.shape[-1], each.buffer.shape[-1]))
        for each in (src, dst)
    )


def _send(src: Region, dst: Region, rank: Expr, written: tuple[Buffer, ...]) -> Block:
    span, dtype = here(), dst.buffer.dtype
    if src.buffer.scope == "local" or dst.buffer.scope != "shared":
        raise error(f"{_COPY} with `dst_block` sends a tile to a shared buffer")
    is_converted = DECLARED.get(src.buffer) != DECLARED.get(dst.buffer) and dst.buffer in DECLARED
    if is_converted or current().storage(dst.buffer).dtype != dtype:
        raise error(
            f"{_COPY} cannot convert to the type of `{dst.buffer.name}`", help="send between buffers of one type"
        )
    exists = ir.all_of(inside(src.buffer, corner) for corner in (src.starts, src.ends))
    width = _VECTOR_BYTES // dtype.bytes if simplify(exists) is ir.TRUE and _in_vectors(src, dst) else 1

    def send(position: Sequence[Expr]) -> Block:
        position = *position[:-1], position[-1] * width
        to = Address(dst.buffer, tuple(map(simplify, dst.element(position))))
        if width > 1:
            call = Extern(calls.SEND_VECTOR, (to, rank, Address(src.buffer, src.element(position))), INT32)
        else:
            call = Extern(calls.SEND_ELEMENT, (to, rank, ir.cast(read(src, position), dtype)), INT32)
        return guarded(inside(dst.buffer, to.indices), [Evaluate(call, written, span=span)], span)

    loop = over([*dst.shape[:-1], simplify(dst.shape[-1] // width)], send, span)
    return (replace(loop, corner=(rank, *dst.starts), source=src.starts),)


def _as_in_block(start: Expr, blocks: dict[Var, Expr]) -> Expr:
    """What `start` is in the block at this position. Blocks share their loops' counters, and all tensors."""
    trace, state = current(), launch(_COPY)
    bindings = {var: stmt for frame in trace.frames[1:] for stmt in frame.body if not stmt.blocks for var in stmt.binds}

    def spelled_out(node: Expr) -> Expr:
        binding = bindings.get(node) if isinstance(node, Var) else None
        if isinstance(binding, Let):
            return visit(binding.value)
        if (
            binding is not None
            or isinstance(node, Extern)
            or (isinstance(node, Load) and node.buffer.scope != "global")
        ):
            message = f"{_COPY} with `cluster_mask` cannot tell where another block's tile lies"
            raise error(message, help="find its position from block indices, loop counters and tensors alone")
        if isinstance(node, Load):
            state.reloaded[trace.storage(node.buffer)] = here()
        return node

    visit = rewriter(spelled_out)
    return simplify(substitute(visit(start), blocks))


def _shared_by(src: Region, mask: Expr) -> Region:
    """The tile of the mask's lowest rank, for the ranks in the mask."""
    state = launch(_COPY)
    count = math.prod(state.cluster)
    if bounds(mask)[1] < 0 or bounds(mask)[0] >= 1 << count:
        raise error(f"`cluster_mask` has a bit for each of {count} block(s), so it cannot be {text(mask)}")
    lowest: Expr = ir.ZERO
    is_set: Expr = ir.FALSE
    for rank in reversed(range(count)):
        has_bit = ir.binary("!=", ir.binary("&", mask, 1 << rank), 0)
        lowest = ir.select(has_bit, rank, lowest)
        is_set = ir.binary("or", ir.all_of([has_bit, ir.equal(_rank(state), rank)]), is_set)
    is_set = ir.TRUE if ir.is_const(mask, 2**count - 1) else is_set
    blocks = {
        block: ir.select(is_set, block // size * size + lowest // math.prod(state.cluster[:axis]) % size, block)
        for axis, (block, size) in enumerate(zip(state.blocks, state.cluster, strict=True))
        if size > 1
    }
    trace = current()
    views = (trace.views[name] for name in trace.aliases([src.buffer]) if name in trace.views)
    if any(_as_in_block(var, blocks) is not _as_in_block(var, {}) for view in views for var in view.variables):
        message = f"{_COPY} with `cluster_mask` needs one tensor, but each block has its own `{src.buffer.name}`"
        raise error(message, help="use T.copy, with the address of the tile that the block needs")
    return replace(src, starts=tuple(pinned(_as_in_block(start, blocks)) for start in src.starts))


def copy_cluster(
    src: Any, dst: Any, *, dst_block: Any = None, cluster_mask: Any = None, remote_barrier: Any = None, **hints: Any
) -> None:
    """`T.copy` into the shared memory of rank `dst_block`, or of one tile into that of all ranks in `cluster_mask`."""
    trace = whole_block(_COPY)
    for name in hints.keys() - inspect.signature(tile_ops.copy).parameters.keys():
        raise error(f"{_COPY} has no argument `{name}`")
    if dst_block is None and remote_barrier is not None:
        raise error(f"`remote_barrier` of {_COPY} needs a `dst_block`")
    if dst_block is not None and cluster_mask is not None:
        raise error(f"{_COPY} takes `dst_block` or `cluster_mask`, not both")
    source, target = map(with_an_axis, paired(src, dst, _COPY))
    if dst_block is None:
        mask = ir.ZERO if cluster_mask is None else pinned(integer(cluster_mask, "cluster_mask"))
        if not ir.is_const(mask, 0):
            if source.buffer.scope != "global":
                raise error(f"{_COPY} with `cluster_mask` loads from a tensor, not from `{source.buffer.name}`")
            source = _shared_by(source, mask)
        tile_ops.move(_COPY, source, target)
        return
    rank = rank_of(dst_block, "dst_block")
    if remote_barrier is None:
        trace.emit(*_send(source, target, rank, (target.buffer,)))
        return
    # One thread arrives for all. Both loops count as writing the mbarrier, so a barrier of the block parts them.
    address = barrier_address(remote_barrier, _COPY)
    arrive = Evaluate(Extern(calls.BARRIER_ARRIVE, (address, rank), INT32), (address.buffer,), span=here())
    trace.emit(*_send(source, target, rank, (target.buffer, address.buffer)), over([1], lambda _: (arrive,), here()))


_FUNCTIONS = block_rank_in_cluster, cluster_arrive, cluster_arrive_relaxed, cluster_wait, cluster_sync, copy_cluster
CLUSTERS: dict[str, Any] = {**{each.__name__: each for each in _FUNCTIONS}, "alloc_cluster_barrier": alloc_barrier}
