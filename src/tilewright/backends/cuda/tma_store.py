"""The TMA epilogue. Each warp stores its own 16-row subtiles of the accumulator, so no block barrier is needed."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from itertools import pairwise

from tilewright.backends.cuda.memory import Memory
from tilewright.backends.cuda.resources import SUBTILE_ROWS, subtile_count, subtile_widths
from tilewright.backends.cuda.thread_ir import elected, invoke, pointer, unrolled
from tilewright.backends.cuda.tma import MapOf, region_obstacle, tiled_box
from tilewright.errors import Remark
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import FALSE, ZERO, Buffer, Expr, Var, exprs, on_chip
from tilewright.ir.program import WARP, Kernel
from tilewright.ir.simplify import counter, is_multiple, linear, proves, simplify
from tilewright.ir.stmt import Atomic, Block, Copy, For, If, Let, Region, Stmt, Store
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.visit import is_loop, rewrite_blocks, splice, substitute, walk, with_ancestors
from tilewright.layouts.tensor_core import WarpGrid, grid_of
from tilewright.passes.machine import AsyncGemm, Spread, SubtileStore
from tilewright.passes.vector_width import is_plain_add


def _never_overlap(loop: Stmt, dst: Region, places: Collection[Var], changing: Collection[Var]) -> bool:
    """Whether each iteration moves `dst`, along some axis, past all the places that it has within one iteration."""
    extents = dict(zip(dst.axes, dst.sizes, strict=True))
    for axis, start in enumerate(dst.starts):
        step, rest = linear(start).partition(changing)
        low, high = rest.partition(places)[0].bounds
        is_steady = isinstance(loop, For) and list(step.terms) == [loop.var]
        if is_steady and abs(sum(step.terms.values())) >= high - low + extents.get(axis, 1):
            return True
    return False


def _obstacle(
    kernel: Kernel, dst: Region, around: Sequence[Stmt], unaligned: Collection[Buffer], places: Collection[Var] = ()
) -> str | None:
    """TMA stores are not ordered with any other access, so this must be the only one of its elements."""
    tensor = dst.buffer
    if reason := region_obstacle(dst, unaligned):
        return reason
    if not is_multiple(tensor.shape[-1], 16 // tensor.dtype.bytes):
        return f"the rows of `{tensor.name}` may not be a multiple of 16 bytes long"
    if not all(proves(start >= 0) for start in dst.starts):
        return "its corner may be negative"
    users = [stmt for stmt in walk(kernel.body) if not stmt.blocks and tensor in stmt.effects.touches]
    if len(users) > 1 or kernel.may_overlap or any(tensor in stmt.effects.reads for stmt in kernel.body):
        return f"`{tensor.name}` may be accessed elsewhere in the kernel"
    loops = [stmt for stmt in around if is_loop(stmt)]
    changing = {var for loop in loops for stmt in walk([loop]) for var in stmt.binds}
    if not all(_never_overlap(loop, dst, places, changing) for loop in loops):
        return "a loop may store to the same elements again"
    return None


def skip_staging_buffers(kernel: Kernel, unaligned: Collection[Buffer]) -> Kernel:
    """Joins `fragment -> shared -> global` into one copy where subtiles, which take far less memory, can do it."""
    shapes = {stmt.dst.shape[0] for stmt in walk(kernel.body) if isinstance(stmt, AsyncGemm)}
    around = dict(with_ancestors(kernel.body))
    changes: dict[Stmt, Block] = {}

    def join(block: Block) -> Block:
        for first, second in pairwise(block):
            if not (isinstance(first, Copy) and isinstance(second, Copy) and first.dst == second.src):
                continue
            source, staging, tensor = first.src.buffer, first.dst.buffer, second.dst.buffer
            users = [stmt for stmt in walk(kernel.body) if not stmt.blocks and staging in stmt.effects.touches]
            if (
                (source.scope, staging.scope, tensor.scope) == ("fragment", "shared", "global")
                and staging.dtype in (source.dtype, tensor.dtype)
                and first.dst.is_whole
                and len(first.dst.shape) == 2
                and first.dst.shape[0] in shapes
                and users == [first, second]
                and not _obstacle(kernel, second.dst, around[second], unaligned)
            ):
                changes.update({first: (), second: (replace(second, src=first.src),)})
        return block

    rewrite_blocks(kernel.body, join)
    return replace(kernel, body=splice(kernel.body, changes))


def _as_subtile_store(
    loop: Spread, store: Store | Atomic, grid: WarpGrid, width: int, uniformity: Uniformity
) -> SubtileStore | None:
    """The loop with its store sent through subtiles of `width` columns, if each of those is a box of the tensor."""
    sizes, inner = (SUBTILE_ROWS, width), {var for stmt in walk(loop.body) for var in stmt.binds}
    place = counter("subtile_row", grid.m // SUBTILE_ROWS), counter("subtile_column", grid.n // width)
    within = [counter("within", size) for size in sizes]
    parts = {
        var: subtile * size + rest for var, subtile, size, rest in zip(loop.vars, place, sizes, within, strict=True)
    }
    indices = [simplify(substitute(index, parts)) for index in store.indices]
    forms = [linear(index).partition(within) for index in indices]
    axes = tuple(axis for axis, (moving, _) in enumerate(forms) if moving.terms)
    starts = tuple(rest.expr(index.dtype) for (_, rest), index in zip(forms, indices, strict=True))
    is_fixed = not uniformity.varies(*starts) and not any(start.buffers or start.variables & inner for start in starts)
    if not is_fixed or [forms[axis][0].terms for axis in axes] != [{var: 1} for var in within]:
        return None
    count = subtile_count(grid.warps_m * grid.warps_n, grid.m * grid.n, width)
    subtiles = on_chip(f"{store.buffer.name}_subtiles", (count, *sizes), store.buffer.dtype, "shared", loop.span)
    slot, dst = counter("slot", count), Region(store.buffer, starts, axes, exprs(sizes))
    fill = Store(subtiles, (slot, loop.vars[0] % SUBTILE_ROWS, loop.vars[1] % width), store.value, span=store.span)
    loop = replace(loop, body=(*loop.body[:-1], fill))
    return SubtileStore(
        loop.vars,
        loop.extents,
        loop.body,
        loop.layout,
        subtiles=subtiles,
        slot=slot,
        place=place,
        dst=dst,
        adds=isinstance(store, Atomic),
        span=loop.span,
    )


def _has_instruction(store: Store | Atomic) -> bool:
    """TMA's only atomic here is a float32 addition that orders nothing."""
    is_float_add = is_plain_add(store) and store.buffer.dtype == FLOAT32
    return store.buffer.scope == "global" and (isinstance(store, Store) or is_float_add)


def _sharing_subtiles(loop: SubtileStore, shared: dict[Hashable, Buffer]) -> SubtileStore:
    """Loops that alternate between a warp's two buffers, and end on the same one, can all use the same two."""
    own = loop.subtiles
    if (first := shared.setdefault((own.dtype, own.sizes, loop.layout.register_count % own.sizes[-1]), own)) is own:
        return loop
    return replace(loop, subtiles=first, body=(*loop.body[:-1], replace(loop.body[-1], buffer=first)))  # type: ignore[call-arg]


def store_by_subtiles(kernel: Kernel, unaligned: Collection[Buffer], remarks: list[Remark]) -> Kernel:
    """Turns each loop that ends by storing or adding an accumulator-shaped tile into a `SubtileStore`."""
    uniformity, shared = Uniformity(kernel), dict[Hashable, Buffer]()
    changes: dict[Stmt, Block] = {}
    for loop, around in with_ancestors(kernel.body):
        if not isinstance(loop, Spread) or not loop.body or (grid := grid_of(loop.layout)) is None:
            continue
        if not isinstance(store := loop.body[-1], Store | Atomic) or not _has_instruction(store):
            continue
        widths = subtile_widths(grid.warp_n, store.buffer.dtype.bytes) * (loop.layout.padded_shape == loop.layout.shape)
        found = next(filter(None, (_as_subtile_store(loop, store, grid, width, uniformity) for width in widths)), None)
        reason = (
            _obstacle(kernel, found.dst, () if found.adds else around, unaligned, found.place)
            if found
            else "a warp's rows do not form a TMA box of it"
        )
        if found and not reason:
            changes[loop] = (_sharing_subtiles(found, shared),)
        else:
            remarks.append(Remark(f"`{store.buffer.name}` is not stored by TMA: {reason}", loop.span))
    return replace(kernel, body=splice(kernel.body, changes))


def lower_subtile_store(
    loop: SubtileStore,
    memory: Memory,
    warp: Var,
    lower_part: Callable[[Expr, int], Block],
    map_of: MapOf,
) -> Block:
    """`lower_part(first, count)` lowers some of a thread's iterations."""
    count, _, width = loop.subtiles.sizes
    layout, own, per_subtile = memory.shared[loop.subtiles], count * WARP // loop.layout.thread_count, width // 2
    total = loop.layout.register_count // per_subtile

    def send(subtile: Expr) -> Block:
        row, column = loop.layout.element(warp * WARP, subtile * per_subtile)
        place = dict(zip(loop.place, (row // SUBTILE_ROWS, column // width), strict=True))
        dst = replace(loop.dst, starts=tuple(substitute(start, place) for start in loop.dst.starts))
        box = tiled_box(dst, (ZERO, ZERO), dst.sizes, layout.origin((loop.slot, ZERO, ZERO)), layout.span)
        store = invoke(
            "tma_add" if loop.adds else "tma_store",
            map_of(box),
            pointer(loop.subtiles, memory.stage_start(loop.subtiles) + box.offset),
            *box.coordinates,
        )
        # After an odd number of subtiles, the next tile starts with the buffer that was used last.
        is_reused = FALSE if total % own == 0 else subtile < 1
        return (
            Let(loop.slot, simplify(warp * own + subtile % own)),
            If(simplify(is_reused), (invoke("tma_store_wait<0>"),), (invoke(f"tma_store_wait<{own - 1}>"),)),
            invoke("sync_warp"),
            *lower_part(subtile * per_subtile, per_subtile),
            invoke("fence_async_proxy"),
            invoke("sync_warp"),
            If(elected(), (store, invoke("tma_store_commit"))),
        )

    return unrolled("subtile", total, send)
