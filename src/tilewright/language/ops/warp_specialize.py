"""Warp specialisation by hand: `T.ws`, mbarriers, named barriers, and the explicitly asynchronous copies.

A copy or GEMM that need not wait may also finish at once, so most of those are the ordinary operations.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilewright.ir import expr as ir
from tilewright.ir.dtypes import INT32, UINT64
from tilewright.ir.expr import Address, Expr, Extern
from tilewright.ir.loops import guarded, on_each_thread, read, write
from tilewright.ir.printer import text
from tilewright.ir.simplify import bounds
from tilewright.ir.stmt import BarrierCopy, Copy, Evaluate, Sync
from tilewright.language.core.let_binding import pinned
from tilewright.language.core.trace import current, error, here, in_kernel, launch, whole_block
from tilewright.language.ops import tile_ops
from tilewright.language.ops.external import Pointer
from tilewright.language.ops.hints import ignore
from tilewright.language.ops.thread_index import get_warp_group_idx
from tilewright.language.types.declarations import temporary
from tilewright.language.types.regions import keeping, region_of, with_an_axis
from tilewright.language.types.tiles import Tile
from tilewright.language.types.values import condition, integer, static_int

MOST_ARRIVALS = 2**20 - 1


def _call(function: str, *args: Expr | int) -> Evaluate:
    numbers = (each if isinstance(each, Address) else ir.cast(each, INT32) for each in args)
    return Evaluate(Extern(f"tw::{function}", tuple(numbers), INT32), span=here())


@contextmanager
def ws(*groups: Any) -> Iterator[None]:
    """Limits its block to these warpgroups of 128 threads."""
    trace, span = whole_block("T.ws"), here()
    numbers = sorted({static_int(group, "a warpgroup") for group in groups})
    if not numbers or numbers[0] < 0 or numbers[-1] * 128 > launch("T.ws").thread.high:
        raise error(f"T.ws names the warpgroups {numbers}, which this block does not all have")
    group, chosen = get_warp_group_idx().expr, ir.as_expr(False)
    for number in numbers:
        chosen = ir.binary("or", chosen, ir.equal(group, number))
    frame = trace.open("branch")
    yield
    trace.emit(*guarded(chosen, trace.close(frame), span))


def alloc_barrier(arrive_count: Any) -> Tile:
    """One mbarrier for each count. A phase ends when that many threads have arrived."""
    counts = [
        static_int(n, "arrive_count")
        for n in (arrive_count if isinstance(arrive_count, list | tuple) else [arrive_count])
    ]
    if not counts or not all(1 <= count <= MOST_ARRIVALS for count in counts):
        raise error(f"a barrier counts from 1 to {MOST_ARRIVALS} arrivals, not {arrive_count}")
    state, barriers = launch("T.alloc_barrier"), temporary("barrier", [len(counts)], UINT64, "shared").buffer
    setup = [_call("barrier_init", Address(barriers, ir.exprs([n])), count) for n, count in enumerate(counts)]
    state.barriers[current().anonymous(barriers)] = guarded(
        ir.equal(state.thread, 0), [*setup, _call("barrier_init_fence")]
    )
    return Tile(barriers)


def barrier_address(barrier: Any, what: str) -> Address:
    region = region_of(barrier, what)
    if region.buffer not in launch(what).barriers:
        raise error(f"{what} needs a barrier from T.alloc_barrier, not {barrier!r}")
    return Address(region.buffer, region.starts)


def rank_of(given: Any, what: str) -> Expr:
    """A block of the cluster."""
    rank, blocks = pinned(ir.cast(integer(given, what), INT32)), math.prod(launch(what).cluster)
    if bounds(rank)[1] < 0 or bounds(rank)[0] >= blocks:
        raise error(f"{what} must be the rank of one of the cluster's {blocks} block(s), not {text(rank)}")
    return rank


def mbarrier_arrive(mbarrier: Any, cta_id: Any = None) -> None:
    """Counts one arrival for each thread that executes it, on the barrier of this block or of that rank."""
    trace, address = whole_block("T.barrier_arrive"), barrier_address(mbarrier, "T.barrier_arrive")
    if cta_id is None:
        trace.emit(_call("barrier_arrive", address))
    else:
        trace.emit(_call("cluster_barrier_arrive", address, rank_of(cta_id, "cta_id")))


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Any = None) -> None:
    """`T.tma_copy` announces its own bytes."""
    mbarrier_arrive(mbarrier)


def mbarrier_wait_parity(mbarrier: Any, parity: Any) -> None:
    """Blocks until the phase of this parity is over."""
    what = "T.barrier_wait"
    whole_block(what).emit(_call("barrier_wait", barrier_address(mbarrier, what), integer(parity, "a parity") % 2))


def _named(what: str, function: str, barrier_id: Any, count: Any) -> None:
    number, threads = integer(barrier_id, "barrier_id"), static_int(count, "a thread count")
    if (
        threads % 32
        or not 0 < threads <= launch(what).thread.high + 1
        or (isinstance(number, ir.Const) and not 0 <= number.value < 16)
    ):
        raise error(f"{what} needs a barrier from 0 to 15, and a multiple of 32 of the block's threads")
    whole_block(what).emit(_call(function, number, threads))


def named_barrier_arrive(barrier_id: Any, thread_count: Any) -> None:
    _named("T.named_barrier_arrive", "arrive_named", barrier_id, thread_count)


def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> None:
    """A barrier for the threads that reach it, or for `arrive_count` of them. Tile operations need none."""
    if arrive_count is None:
        whole_block("T.sync_threads").emit(Sync(span=here()))
    else:
        _named("T.sync_threads", "sync_named", 0 if barrier_id is None else barrier_id, arrive_count)


def tma_copy(src: Any, dst: Any, barrier: Any = None, **hints: Any) -> None:
    """A load that is complete once `barrier` ends its phase. It neither arrives nor waits."""
    address = None if barrier is None else barrier_address(barrier, "T.tma_copy")
    tile_ops.copy(src, dst)
    body = current().frames[-1].body
    if address is not None and body and type(copy := body[-1]) is Copy:
        body[-1] = BarrierCopy(copy.dst, copy.src, address, span=copy.span)


def ptx_cp_async(dst: Any, src: Any, num_elems: Any, predicate: Any = None) -> None:
    """Copies consecutive elements between two pointers, or writes zeros where `predicate` is false."""
    if not isinstance(dst, Pointer) or not isinstance(src, Pointer):
        raise error("T.ptx_cp_async needs two pointers from T.access_ptr")
    target, source = (with_an_axis(keeping(each.region, ())) for each in (dst, src))
    wanted, span = ir.TRUE if predicate is None else condition(predicate), here()
    zero, count = ir.const(0, source.buffer.dtype), ir.exprs([static_int(num_elems, "num_elems")])
    copies = on_each_thread(count, lambda at: write(target, at, ir.select(wanted, read(source, at), zero), span), span)
    in_kernel("T.ptx_cp_async").emit(*copies)


_NOTHING_TO_WAIT_FOR = (
    "wait_wgmma", "tma_store_wait", "tma_store_arrive", "ptx_commit_group", "ptx_wait_group", "mbarrier_expect_tx",
    "warpgroup_arrive", "warpgroup_commit_batch", "warpgroup_wait", "warpgroup_fence_operand",
)  # fmt: skip
ROLES: dict[str, Any] = {
    **{each.__name__: each for each in (ws, alloc_barrier, named_barrier_arrive, sync_threads, tma_copy, ptx_cp_async)},
    **dict.fromkeys(("barrier_arrive", "mbarrier_arrive", "cp_async_barrier_noinc"), mbarrier_arrive),
    "mbarrier_arrive_expect_tx": mbarrier_arrive_expect_tx,
    **dict.fromkeys(("barrier_wait", "mbarrier_wait_parity"), mbarrier_wait_parity),
    **dict.fromkeys(_NOTHING_TO_WAIT_FOR, ignore),
    "async_copy": tile_ops.copy,
    "wgmma_gemm": tile_ops.gemm,
}
