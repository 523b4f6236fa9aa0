"""The functions that give storage another shape, type or order."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tilewright.ir import expr as ir
from tilewright.ir.expr import Binary, Buffer, Cast, Const, Expr, Var
from tilewright.ir.printer import text
from tilewright.ir.simplify import bounds, counter, proves, simplify
from tilewright.ir.visit import substitute
from tilewright.language.core.trace import error, launch
from tilewright.language.core.views import Indices, View, flattened
from tilewright.language.ops.unsupported import Unsupported
from tilewright.language.types.declarations import listed, view_of
from tilewright.language.types.tiles import Tile, shape_text
from tilewright.language.types.values import Value, converted, integer


def view(src: Any, shape: Any = None, dtype: Any = None) -> Tile:
    """The same bits, in row-major order, with another shape or type."""
    return view_of(src, shape, dtype)


def reshape(src: Any, shape: Any) -> Tile:
    return view_of(src, shape, None)


class Layout:
    """Maps indices to physical ones. It places the elements of a tensor, or of a buffer that external code sees."""

    def __init__(self, shape: Any, forward_fn: Any = None, *args: Any, **kwargs: Any) -> None:
        self.shape, self.forward_fn = shape, forward_fn

    def __getattr__(self, name: str) -> Any:
        return getattr(Unsupported("T.Layout", "the algebra of layouts"), name)


def _annotate(what: str, tensor: Buffer, **changes: Any) -> None:
    annotated = launch(what).annotated
    annotated[tensor] = replace(annotated.get(tensor, View(tensor, tensor)), **changes)


def _end(index: Expr, extents: Mapping[Expr, Expr], *, greatest: bool) -> Expr:
    """The greatest or the least value of a physical index, as the logical ones go through their `extents`."""
    if all(isinstance(extents.get(var), Const) for var in index.variables):
        return ir.const(int(bounds(index)[greatest]))
    if index.variables.isdisjoint(extents):
        return index
    match index:
        case Var():
            return extents[index] - 1 if greatest else ir.ZERO
        case Binary("%", _, period) if greatest:
            return _end(period, extents, greatest=True) - 1
        case Binary("%", _, period) if bounds(period)[0] >= 0:
            return ir.ZERO
        case Binary("//", a, b) if b.variables.isdisjoint(extents) and bounds(b)[0] >= 0:
            return _end(a, extents, greatest=greatest) // b
        case Binary("+" | "-" as op, a, b):
            return ir.binary(
                op, _end(a, extents, greatest=greatest), _end(b, extents, greatest=greatest == (op == "+"))
            )
        case Binary("*", a, Const(factor)):
            return _end(a, extents, greatest=greatest == (factor > 0)) * index.b
        case Binary("*", a, b) if min(bounds(a)[0], bounds(b)[0]) >= 0:
            return _end(a, extents, greatest=greatest) * _end(b, extents, greatest=greatest)
        case Cast(value):
            return ir.cast(_end(value, extents, greatest=greatest), index.dtype)
    if max(map(abs, bounds(index))) < 2**30:  # Such as the digit of a swizzle.
        return ir.const(int(bounds(index)[greatest]))
    raise error(f"the range of the layout's index `{text(index)}` cannot be worked out")


def _physical(buffer: Buffer, function: Any) -> tuple[list[Expr], Callable[[Indices], Expr]]:
    """The range of a layout's function, and an element's place in it."""
    logical = [counter("index", extent) for extent in buffer.shape]
    physical = [simplify(integer(each, "a physical index")) for each in listed(function(*map(Value, logical)))]
    extents: dict[Expr, Expr] = dict(zip(logical, buffer.shape, strict=True))
    shape = [simplify(_end(index, extents, greatest=True) + 1) for index in physical]

    def number(indices: Indices) -> Expr:
        return flattened([substitute(index, dict(zip(logical, indices, strict=True))) for index in physical], shape)

    return shape, number


def _place_elements(tensor: Buffer, function: Any) -> None:
    if not callable(function):
        raise error(f"the layout of the tensor `{tensor.name}` must be a T.Layout with a function")
    shape, number = _physical(tensor, function)
    if tensor.strides != ir.dense_strides(tensor.shape) or proves(ir.product(tensor.shape) < ir.product(shape)):
        note = f"the layout's range is {shape_text(shape)}, and the tensor's shape {shape_text(tensor.shape)}"
        raise error(f"the layout does not fit a dense `{tensor.name}`", note=note)
    _annotate("T.annotate_layout", tensor, number=number)


def laid_out(shared: Buffer, function: Any) -> View:
    """A shared buffer as a view of storage in which its elements lie where a layout's function puts them."""
    shape, number = _physical(shared, function)
    return View(shared, replace(shared, shape=(simplify(ir.product(shape)),)), number)


def annotate_layout(layouts: Mapping[Any, Any]) -> None:
    for tile, layout in layouts.items():
        if not isinstance(tile, Tile):
            raise error(f"T.annotate_layout needs buffers as its keys, not {tile!r}")
        function = layout.forward_fn if isinstance(layout, Layout) else layout
        if tile.buffer.scope == "global":
            _place_elements(tile.buffer, function)
        elif tile.buffer.scope == "shared" and callable(function):
            launch("T.annotate_layout").shared_layouts[tile.buffer] = function


def annotate_safe_value(values: Mapping[Any, Any]) -> None:
    """Sets what a load outside each tensor gives in this kernel."""
    for tile, value in values.items():
        if not isinstance(tile, Tile) or tile.buffer.scope != "global":
            raise error(f"T.annotate_safe_value needs tensors as its keys, not {tile!r}")
        _annotate("T.annotate_safe_value", tile.buffer, outside=converted(value, tile.buffer.dtype))
