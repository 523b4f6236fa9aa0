"""What the threads of a warp or a block do together in thread-level code: shuffles, votes and all-reduces."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tilewright.ir import expr as ir
from tilewright.ir.dtypes import BOOL, INT32, UINT32, DType
from tilewright.ir.expr import Expr, Extern, Operator, Var
from tilewright.ir.loops import on_each_thread, read
from tilewright.ir.program import WARP
from tilewright.ir.simplify import simplify
from tilewright.ir.stmt import Block, Evaluate, Let, Store
from tilewright.language.core.trace import error, here, in_kernel, launch, whole_block
from tilewright.language.ops.scalars import if_then_else, logical_not
from tilewright.language.ops.thread_index import get_lane_idx, get_thread_binding, get_thread_extents
from tilewright.language.types.declarations import alloc_var, temporary
from tilewright.language.types.regions import keeping, region_of, with_an_axis
from tilewright.language.types.tiles import Element, snapshot
from tilewright.language.types.values import Value, binary, condition, integer, operand, static_int

EVERY_LANE = 0xFFFFFFFF


def _lanes(mask: Any) -> Expr | None:
    """The mask as a uint32, or None if it is known to name every lane."""
    lanes = ir.cast(simplify(integer(EVERY_LANE if mask is None else mask, "a mask")), UINT32)
    if ir.is_const(lanes, 0):
        raise error("a mask must name the lanes that take part, so it cannot be 0")
    return None if ir.is_const(lanes, EVERY_LANE) else lanes


def _across_lanes(what: str, function: str, dtype: DType, *args: Expr) -> Value:
    """Calls a function of the warp once, here."""
    trace = whole_block(what)
    result = trace.anonymous(Var("exchanged", dtype))
    trace.emit(Let(result, Extern(f"tw::{function}", args, dtype), span=here()))
    return Value(result)


def _shuffle(name: str, source: Callable[[Value, Value, int], Any]) -> Callable[..., Value]:
    """`source(lane, argument, width)` is the lane to read."""

    def function(value: Any, delta: Any, width: int = WARP, mask: Any = EVERY_LANE) -> Value:
        own, size = ir.as_expr(operand(value)), static_int(width, "width")
        if size not in (1, 2, 4, 8, 16, 32):
            raise error(f"the width of T.{name} is a power of 2 up to 32, not {size}")
        lane = ir.cast(integer(source(get_lane_idx(), Value(integer(delta, "a lane")), size), "a lane"), INT32)
        sent = ir.cast(own, own.dtype.wide)
        lanes = _lanes(mask)
        called, args = ("shuffle", (sent, lane)) if lanes is None else ("shuffle_among", (lanes, sent, lane))
        return _across_lanes(f"T.{name}", called, sent.dtype, *args).astype(own.dtype)

    function.__name__ = function.__qualname__ = name
    return function


shfl_sync = _shuffle("shfl_sync", lambda lane, n, width: lane // width * width + n % width)
shfl_up = _shuffle("shfl_up", lambda lane, n, width: if_then_else(lane % width >= n, lane - n, lane))
shfl_down = _shuffle("shfl_down", lambda lane, n, width: if_then_else(lane % width + n < width, lane + n, lane))
shfl_xor = _shuffle(
    "shfl_xor", lambda lane, n, width: if_then_else((lane ^ n) // width <= lane // width, lane ^ n, lane)
)


def _with_mask_first(shuffle: Callable[..., Value]) -> Callable[..., Value]:
    return lambda mask, value, lane, width=WARP, warp_size=WARP: shuffle(value, lane, width, mask)


def _has_whole_warps(what: str) -> bool:
    return launch(what).thread.high % WARP == WARP - 1


def _warp_reduce(op: Operator) -> Callable[[Any], Value]:
    def function(value: Any) -> Value:
        if not _has_whole_warps("a reduction over a warp"):
            raise error("a reduction over a warp needs a thread count that is a multiple of 32")
        result: Value = snapshot(Value(ir.as_expr(operand(value))))
        for distance in (16, 8, 4, 2, 1):
            result = snapshot(binary(op, result, shfl_xor(result, distance)))
        return result

    return function


def all_sync(predicate: Any, mask: Any = EVERY_LANE) -> Value:
    if _lanes(mask) is None:
        return _across_lanes("T.all_sync", "all_lanes", BOOL, condition(predicate))
    return logical_not(ballot_sync(logical_not(predicate), mask))


def any_sync(predicate: Any, mask: Any = EVERY_LANE) -> Value:
    return logical_not(all_sync(logical_not(predicate), mask))


def ballot_sync(predicate: Any, mask: Any = EVERY_LANE) -> Value:
    """A uint32 with a bit for each lane of `mask` on which `predicate` holds."""
    lanes = _lanes(mask)
    if lanes is not None or not _has_whole_warps("T.ballot_sync"):
        among = ir.const(EVERY_LANE, UINT32) if lanes is None else lanes
        return _across_lanes("T.ballot_sync", "ballot_among", UINT32, among, condition(predicate))
    sync_warp()
    return _warp_reduce("|")(Value(ir.cast(condition(predicate), UINT32)) << get_lane_idx().astype(UINT32))


def sync_warp(mask: Any = EVERY_LANE) -> None:
    lanes = _lanes(mask)
    call = Extern("tw::sync_warp", (), INT32) if lanes is None else Extern("tw::sync_among", (lanes,), INT32)
    whole_block("T.sync_warp").emit(Evaluate(call, span=here()))


def _over_region(what: str, op: Operator) -> Callable[[Any], Value]:
    def function(tile: Any) -> Value:
        region, found, span = region_of(tile, what), alloc_var(BOOL, op == "and"), here()

        def step(position: Sequence[Expr]) -> Block:
            holds = condition(Value(read(region, position)))
            return (Store(found.buffer, (), ir.binary(op, found.expr, holds), span=span),)

        in_kernel(what).emit(*on_each_thread(region.shape, step, span))
        return Value(found.expr)

    return function


def dp4a(a: Any, b: Any, c: Any) -> None:
    """Adds to the element `c` the products of the four elements that start at `a` and at `b`."""
    left, right = (with_an_axis(keeping(region_of(each, "T.dp4a"), ())) for each in (a, b))
    if not isinstance(c, Element):
        raise error(f"T.dp4a adds to an element, not to {c!r}")
    terms = ([ir.cast(read(side, [ir.const(n)]), INT32) for side in (left, right)] for n in range(4))
    c.store(c + Value(ir.total(x * y for x, y in terms)))


@dataclass(frozen=True)
class comm_reducer:
    combine: Callable[[Any, Any], Any]
    identity: Any


@contextmanager
def attr(node: Any, key: str, value: Any) -> Iterator[None]:
    """Names the combining function of the all-reduces in its block."""
    if key != "reduce_scope" or not isinstance(node, comm_reducer):
        raise error("T.attr is supported only with a T.comm_reducer and 'reduce_scope'")
    combiners = launch("T.attr").combiners
    combiners.append(node.combine)
    yield
    combiners.pop()


def tvm_thread_allreduce(count: Any, value: Any, predicate: Any, out: Any, *axes: Any, dtype: Any = None) -> None:
    """Combines `value` over the threads that differ only along `axes`, and stores the result on each."""
    what, span = "T.tvm_thread_allreduce", here()
    trace, state = whole_block(what), launch(what)
    own, along = [get_thread_binding(dim).expr for dim in range(3)], [integer(axis, "an axis") for axis in axes]
    is_plain = static_int(count, "the count") == 1 and condition(predicate) is ir.TRUE and isinstance(out, Element)
    if not state.combiners or not is_plain or not set(along) <= set(own):
        raise error(f"{what} takes one value, True, an element and thread indices, under T.attr(T.comm_reducer(...))")
    extents = get_thread_extents()[::-1]
    board = temporary("all_reduce", extents, out.buffer.dtype, "shared").buffer
    Element(board, tuple(own[::-1])).store(value)
    sizes = [extent if index in along else 1 for index, extent in zip(own[::-1], extents, strict=True)]

    def peer(position: Sequence[Expr]) -> Element:
        return Element(
            board, tuple(new if mine in along else mine for new, mine in zip(position, own[::-1], strict=True))
        )

    def step(position: Sequence[Expr]) -> Block:
        frame = trace.open("branch")
        is_first = Value(ir.equal(ir.total(position), 0))
        result[0] = if_then_else(is_first, peer(position), state.combiners[-1](result[0], peer(position)))
        return trace.close(frame)

    result = alloc_var(board.dtype)
    trace.emit(*on_each_thread(ir.exprs(sizes), step, span))
    out.store(result)


_REDUCTIONS: dict[str, Operator] = {"sum": "+", "max": "max", "min": "min", "bitand": "&", "bitor": "|"}
_NAMED: tuple[Any, ...] = (
    shfl_sync, shfl_up, shfl_down, shfl_xor, all_sync, any_sync, ballot_sync, sync_warp, dp4a,
    comm_reducer, attr, tvm_thread_allreduce,
)  # fmt: skip
WARP_LEVEL: dict[str, Any] = {
    **{each.__name__: each for each in _NAMED},
    **{f"warp_reduce_{name}": _warp_reduce(op) for name, op in _REDUCTIONS.items()},
    "tvm_warp_shuffle": _with_mask_first(shfl_sync),
    "tvm_warp_shuffle_up": _with_mask_first(shfl_up),
    "tvm_warp_shuffle_down": _with_mask_first(shfl_down),
    "tvm_warp_activemask": lambda: EVERY_LANE,
    "any_of": _over_region("T.any_of", "or"),
    "all_of": _over_region("T.all_of", "and"),
}
