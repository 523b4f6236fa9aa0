"""Buffers, their slices and their elements, as the user sees them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import ONE, ZERO, Buffer, Const, Expr, Load, cast, const
from tilewright.ir.printer import text
from tilewright.ir.simplify import bounds, linear, simplify, without_wrapping
from tilewright.ir.stmt import Region, Store
from tilewright.language.core.formats import DECLARED
from tilewright.language.core.let_binding import evaluated, pinned, without_loads
from tilewright.language.core.trace import current, error, here, in_kernel
from tilewright.language.types.values import Unfrozen, Value, converted, dtype, integer, shown


class Element(Value):
    """`buffer[indices]`: its value, or its place for an operation that wants one."""

    __slots__ = ("buffer", "indices")

    def __init__(self, buffer: Buffer, indices: tuple[Expr, ...]) -> None:
        super().__init__(Load(buffer, indices), DECLARED.get(buffer))
        self.buffer, self.indices = buffer, indices

    def store(self, value: object) -> None:
        trace = in_kernel(f"a store to `{self.buffer.name}`")
        stored = converted(self.dtype(value) if self.format else value, self.buffer.dtype)
        trace.emit(Store(self.buffer, tuple(map(simplify, self.indices)), stored, span=here()))


class Variable(Element, Unfrozen):
    """An element that a name stands for, so that assigning to the name stores: `T.alloc_var`, or a `T.Ref`."""

    __slots__ = ()

    def __getitem__(self, index: object) -> Element:
        if index not in (0, ()):
            raise error(f"`{self.buffer.name}` is a scalar variable, and has no element {index}")
        return Element(self.buffer, self.indices)

    def __setitem__(self, index: object, value: object) -> None:
        self[index].store(value)


def _counts_from_end(index: Expr) -> bool:
    """Whether an index is negative by its form, as `-1` and `-i - 1` are.

    `i - 2` is not: its meaning must not change when a small input leaves few blocks, or few steps of a loop.
    """
    return bounds(index)[1] < 0 and all(factor < 0 for factor in linear(index).terms.values())


def _position(value: object, extent: Expr) -> Expr:
    index = integer(value, "an index")
    if extent.dtype == INT64:
        index = cast(index, INT64)
    return index + extent if _counts_from_end(index) else index


def _distance(start: Expr, stop: Expr) -> Expr:
    """A slice such as `k * 64 // 2 : (k + 1) * 64 // 2` has a static length, even where ranges do not prove it."""
    length = simplify(stop - start)
    ideal = length if isinstance(length, Const) else without_wrapping(stop - start)
    return cast(ideal, length.dtype) if isinstance(ideal, Const) else length


class Tile:
    """A buffer, or a slice of one. A slice has the axes that were sliced, and shares the buffer's storage."""

    __slots__ = ("is_slice", "region")

    def __init__(self, source: Buffer | Region) -> None:
        self.is_slice = isinstance(source, Region)
        self.region = source if isinstance(source, Region) else Region.whole(source)

    @property
    def buffer(self) -> Buffer:
        return self.region.buffer

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(shown, self.region.shape))

    @property
    def dtype(self) -> dtype:
        return dtype(DECLARED[self.buffer].name if self.buffer in DECLARED else self.buffer.dtype)

    @property
    def strides(self) -> tuple[Any, ...]:
        return tuple(shown(self.buffer.strides[axis]) for axis in self.region.axes if self.buffer.strides)

    @property
    def data(self) -> Tile:
        return self

    def scope(self) -> str:
        return self.buffer.scope

    def __getitem__(self, key: Any) -> Any:
        keys = key if isinstance(key, tuple | list) else (key,)
        region = self.region
        if len(keys) != len(region.axes):
            raise error(f"`{self.name}` has {len(region.axes)} dimensions, but is indexed with {len(keys)}")
        offsets, axes, shape = [], [], []
        for each, axis, extent in zip(keys, region.axes, region.shape, strict=True):
            if not isinstance(each, slice):
                offsets.append(_position(each, extent))
                continue
            if each.step is not None and (isinstance(each.step, Value) or each.step != 1):
                raise error(f"a slice of `{self.name}` cannot have a step", caught_as=RuntimeError)
            start = ZERO if each.start is None else _position(each.start, extent)
            length = _distance(start, extent if each.stop is None else _position(each.stop, extent))
            if bounds(length)[1] < 0:
                raise error(f"a slice of `{self.name}` ends before it starts")
            offsets.append(start)
            axes.append(axis)
            shape.append(length)
        starts = region.element(offsets)
        return Tile(Region(self.buffer, starts, tuple(axes), tuple(shape))) if axes else Element(self.buffer, starts)

    def __setitem__(self, key: Any, value: object) -> None:
        place = self[key]
        if isinstance(place, Element):
            place.store(value)
        elif type(value) is tuple and [n for n in place.region.shape if n is not ONE] == [const(len(value))]:
            place = Tile(pinned_region(place.region))
            for position, each in enumerate(snapshot(value)):
                place[[0 if extent is ONE else position for extent in place.region.shape]] = each
        else:
            raise error(f"a slice of `{self.name}` cannot be assigned to", help="use T.copy or T.fill")

    def _is_no_scalar(self, *_: object) -> NoReturn:
        raise error(f"`{self.name}` is a buffer, not a scalar", help="work on its elements in a T.Parallel loop")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _is_no_scalar
    __neg__ = __lt__ = __le__ = __gt__ = __ge__ = __iter__ = _is_no_scalar

    def __matmul__(self, other: object) -> NoReturn:
        raise error("buffers have no `@`", help="T.gemm(A, B, C) adds `A @ B` to the fragment `C`")

    def __repr__(self) -> str:
        return f"the {self.buffer.scope} {'slice' if self.is_slice else 'buffer'} `{self.name}`"


def shape_text(shape: Sequence[Expr]) -> str:
    return f"({', '.join(map(text, shape))}{',' * (len(shape) == 1)})"


def pinned_region(region: Region) -> Region:
    return replace(region, starts=tuple(map(pinned, region.starts)), shape=tuple(map(pinned, region.shape)))


def reference(element: Element) -> Variable:
    return Variable(element.buffer, tuple(map(without_loads, element.indices)))


def snapshot(value: Any) -> Any:
    """`value` with its loads made now. A new variable stays a variable, and a list stays the same list."""
    if isinstance(value, Value):
        if isinstance(value, Variable) and value.buffer in current().unnamed:
            return value
        if isinstance(value, Element) and (kernel := current().launch) and value.buffer in kernel.barriers:
            return Element(value.buffer, tuple(map(without_loads, value.indices)))  # An mbarrier has only a place.
        expr = evaluated(value.expr)
        return value if expr is value.expr else Value(expr, value.format)
    if isinstance(value, Tile) and value.is_slice:
        return Tile(pinned_region(value.region))
    if type(value) is tuple:
        return tuple(map(snapshot, value))
    if type(value) in (list, dict):
        for key, item in list(value.items() if type(value) is dict else enumerate(value)):
            if isinstance(item, Variable):
                value[key] = snapshot(item)
    return value


def name_after(value: object, name: str) -> None:
    """Gives the user's name to what `value` holds, if that has none yet."""
    trace = current()
    if isinstance(value, Tile | Variable):
        trace.christen(value.buffer, name)
    elif isinstance(value, Value):
        for var in value.expr.variables & trace.unnamed:
            trace.christen(var, name if var is value.expr else f"{name}_{var.name}")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            name_after(item, f"{name}{index}")
