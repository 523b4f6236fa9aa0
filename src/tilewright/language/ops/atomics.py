"""Atomic updates of elements and of tiles."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from tilewright.ir import expr as ir
from tilewright.ir.expr import Buffer, Expr, Var
from tilewright.ir.loops import guarded, inside, on_each_thread, over, read
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import proves, simplify
from tilewright.ir.stmt import Atomic, Block, Combiner, MemoryOrder, Region, Update
from tilewright.ir.uniformity import Uniformity
from tilewright.language.core.let_binding import without_loads
from tilewright.language.core.trace import Trace, error, here, in_kernel, launch, whole_block
from tilewright.language.types.regions import keeping, paired, region_of, squeezed, with_an_axis
from tilewright.language.types.tiles import Element, Tile, shape_text
from tilewright.language.types.values import Value, converted

_ORDERS = ("relaxed", "consume", "acquire", "release", "acq_rel", "seq_cst")


def _memory_order(order: str | None) -> MemoryOrder:
    if order is not None and order not in _ORDERS:
        raise error(f"there is no memory order {order!r}", note=f"the orders are {', '.join(_ORDERS)}")
    return cast(MemoryOrder, "acquire" if order == "consume" else order or "relaxed")


def _check_atomic(what: str, op: Update, buffer: Buffer) -> None:
    if buffer.scope not in ("global", "shared"):
        raise error(f"{what} needs global or shared memory, but `{buffer.name}` is {buffer.scope}")
    dtype = buffer.dtype
    if dtype.bits < (16 if dtype.is_float else 32) or (op == "|" and dtype.is_float):
        floats = "" if op == "|" else ", and floats of 16, 32 and 64 bits"
        raise error(f"{what} does not support {dtype}", note=f"it takes integers of 32 and 64 bits{floats}")


def _depends_on_the_thread(trace: Trace, target: Region, src: Region | None) -> bool:
    """Whether each thread adds its own values to its own part. With a tile as the source, that depends on the roles."""
    places = (*target.starts, *target.shape)
    if (src is not None and src.buffer.scope != "local") or not any(place.variables for place in places):
        return False
    state, so_far = launch("an atomic"), tuple(stmt for frame in trace.frames for stmt in frame.body)
    return Uniformity(Kernel("", state.grid, state.blocks, 1, state.thread, so_far)).varies(*places)


def _atomic(what: str, op: Update, dst: Any, value: Any, memory_order: str | None, return_prev: bool) -> Any:
    trace, span, order = in_kernel(what), here(), _memory_order(memory_order)
    buffer = dst.buffer if isinstance(dst, Tile | Element) else region_of(dst, what).buffer
    _check_atomic(what, op, buffer)
    if isinstance(dst, Element) and not isinstance(value, Tile):
        old = trace.anonymous(Var("old", buffer.dtype)) if return_prev else None
        indices = tuple(map(simplify, dst.indices))
        trace.emit(Atomic(op, buffer, indices, converted(value, buffer.dtype), order, old, span=span))
        return None if old is None else Value(old)
    if return_prev:
        raise error(f"{what} can return the old value of one element, not of a tile", caught_as=NotImplementedError)
    is_region = isinstance(value, Tile) or (isinstance(value, Element) and not value.buffer.is_variable)
    src, target = paired(value, dst, what) if is_region else (None, region_of(dst, what))
    scalar = without_loads(converted(value if src is None else 0, buffer.dtype))

    def body(position: Sequence[Expr]) -> Block:
        indices = tuple(map(simplify, target.element(position)))
        item = scalar if src is None else ir.cast(read(src, position), buffer.dtype)
        exists = ir.TRUE if buffer.scope == "global" else inside(buffer, indices)
        return guarded(exists, [Atomic(op, buffer, indices, item, order, span=span)], span)

    is_local = src is not None and src.buffer.scope == "local"
    if (is_local and trace.in_parallel) or (not trace.in_parallel and _depends_on_the_thread(trace, target, src)):
        trace.emit(*on_each_thread(target.shape, body, span))
    else:
        rank = len(target.shape)
        loop = over(target.shape or (1,), lambda position: body(position[:rank]), span)
        whole_block(what).emit(replace(loop, corner=target.starts, source=src.starts if src and not is_local else ()))
    return None


def _atomic_function(name: str, op: Combiner) -> Callable[..., Any]:
    def function(
        dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, use_tma: bool = False
    ) -> Any:
        """Atomically combines a scalar into an element, or a tile into a tile."""
        return _atomic(f"T.{name}", op, dst, value, memory_order, return_prev)

    function.__name__ = function.__qualname__ = name
    return function


def _vector(operand: Any, count: int, what: str) -> Region:
    """The row that starts at an element or a buffer's first, or else a slice's own axis."""
    region = region_of(operand, what)
    if not (isinstance(operand, Tile) and operand.is_slice):
        return with_an_axis(keeping(region, ()))
    line = squeezed(region)
    if len(line.axes) != 1 or proves(line.shape[0] < count):
        shape = shape_text(region.shape)
        raise error(f"{what} needs {count} elements along one axis, but the slice of `{operand.name}` is {shape}")
    return line


def _vector_add(count: int) -> Callable[..., Any]:
    def function(dst: Any, value: Any, return_prev: bool = False) -> tuple[Value, ...] | None:
        """Atomically adds consecutive elements, starting at the two that are named. A slice takes the old values."""
        what = f"T.atomic_addx{count}"
        rows = [_vector(each, count, what) for each in (dst, value)]
        pairs = [[Element(row.buffer, row.element([offset])) for row in rows] for offset in range(count)]
        old = tuple(_atomic(what, "+", target, source, None, return_prev) for target, source in pairs)
        return old if return_prev else None

    return function


def atomic_load(src: Any, memory_order: str = "seq_cst") -> Any:
    """Reads an element as an atomic that changes nothing."""
    is_float = isinstance(src, Element) and src.buffer.dtype.is_float
    return _atomic("T.atomic_load", "+", src, -0.0 if is_float else 0, memory_order, True)


def atomic_store(dst: Any, value: Any, memory_order: str = "seq_cst") -> None:
    _atomic("T.atomic_store", "=", dst, value, memory_order, False)


_ATOMICS: dict[str, Combiner] = {"atomic_add": "+", "atomic_max": "max", "atomic_min": "min", "atomic_or": "|"}
ATOMICS: dict[str, Callable[..., Any]] = {
    **{name: _atomic_function(name, op) for name, op in _ATOMICS.items()},
    **{f"atomic_addx{count}": _vector_add(count) for count in (2, 4)},
    "atomic_load": atomic_load,
    "atomic_store": atomic_store,
}
