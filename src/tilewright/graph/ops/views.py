"""Views. Each is lowered axis by axis, so an axis that it leaves alone keeps a plain index."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from tilewright.graph.ir.builder import Builder, replaced
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.registry import expect, lowers
from tilewright.ir.expr import Expr, as_expr
from tilewright.ir.size import Size, maximum


@lowers(
    "view.default", "_unsafe_view", "reshape", "flatten.using_ints", "unflatten.int", "view_as", "reshape_as",
    "squeeze", "unsqueeze",
)  # fmt: skip
def reshape(g: Builder, result: Fake, x: Value, *_how: Any, **_named: Any) -> Value:
    return g.reshape(x, result.shape)


@lowers("expand", "expand_as", "broadcast_to")
def expand(g: Builder, result: Fake, x: Value, _shape: Any, implicit: bool = False) -> Value:
    return g.expand(x, result.shape)


@lowers("prims.broadcast_in_dim")
def broadcast_in_dim(g: Builder, result: Fake, x: Value, shape: Sequence[Size], dims: Sequence[int]) -> Value:
    return g.view(x, shape, lambda index: [index[dim] for dim in dims])


# ---- Other orders of the axes ----


@lowers("permute")
def permute(g: Builder, result: Fake, x: Value, dims: Sequence[int]) -> Value:
    return g.permute(x, [dim % len(x.sizes) for dim in dims])


@lowers("movedim")
def move_axes(
    g: Builder, result: Fake, x: Value, source: int | Sequence[int], destination: int | Sequence[int]
) -> Value:
    if len(x.sizes) < 2:
        return x
    old, new = (
        [k % len(x.sizes) for k in ([dims] if isinstance(dims, int) else dims)] for dims in (source, destination)
    )
    moved, others = dict(zip(new, old, strict=True)), (axis for axis in range(len(x.sizes)) if axis not in old)
    return g.permute(x, [moved[axis] if axis in moved else next(others) for axis in range(len(x.sizes))])


@lowers("transpose.int", "swapaxes", "swapdims", "t", "mT")
def transpose(g: Builder, result: Fake, x: Value, dim0: int = -2, dim1: int = -1) -> Value:
    order = range(len(x.sizes))
    return x if len(order) < 2 else g.permute(x, replaced(replaced(order, dim0, order[dim1]), dim1, order[dim0]))


@lowers("numpy_T")
def reverse_axes(g: Builder, result: Fake, x: Value) -> Value:
    return g.permute(x, range(len(x.sizes))[::-1])


# ---- Parts ----


def position_along(index: Size, extent: Size) -> Size:
    """A negative index counts from the end."""
    return index + extent if index < 0 else index


def start_of_slice(start: Size | None, extent: Size) -> Size:
    """Of a slice that is not empty."""
    found: Size = maximum(position_along(0 if start is None else start, extent), 0)
    return found


def _part(g: Builder, result: Fake, x: Value, dim: int, start: Size, step: Size = 1) -> Value:
    return g.view(x, result.shape, lambda index: replaced(index, dim, index[dim] * step + start))


@lowers("slice.Tensor")
def sliced(
    g: Builder, result: Fake, x: Value, dim: int = 0, start: Size | None = None, end: Any = None, step: Size = 1
) -> Value:
    return _part(g, result, x, dim, start_of_slice(start, x.sizes[dim]), step)


@lowers("narrow.default")
def narrow(g: Builder, result: Fake, x: Value, dim: int, start: Size, length: Size) -> Value:
    return _part(g, result, x, dim, position_along(start, x.sizes[dim]))


@lowers("split", "split_with_sizes", "chunk")
def split(g: Builder, results: Sequence[Fake], x: Value, _sizes: Any, dim: int = 0) -> list[Value]:
    starts = accumulate((each.shape[dim] for each in results), initial=0)
    return [_part(g, result, x, dim, start) for result, start in zip(results, starts, strict=False)]


@lowers("select.int")
def select(g: Builder, result: Fake, x: Value, dim: int, index: Size) -> Value:
    axis, position = dim % len(x.sizes), as_expr(position_along(index, x.sizes[dim]))
    return g.view(x, result.shape, lambda i: (*i[:axis], position, *i[axis:]))


@lowers("unbind.int")
def unbind(g: Builder, results: Sequence[Fake], x: Value, dim: int = 0) -> list[Value]:
    return [select(g, result, x, dim, index) for index, result in enumerate(results)]


def on_diagonal(rank: int, offset: Size, dim1: int, dim2: int, index: Index) -> list[Expr]:
    """Where an element of a diagonal lies in the whole."""
    shifts, others = {dim1 % rank: maximum(-offset, 0), dim2 % rank: maximum(offset, 0)}, iter(index)
    return [index[-1] + shifts[axis] if axis in shifts else next(others) for axis in range(rank)]


@lowers("diagonal")
def diagonal(g: Builder, result: Fake, x: Value, offset: Size = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return g.view(x, result.shape, partial(on_diagonal, len(x.sizes), offset, dim1, dim2))


def strided_position(
    x: Value, sizes: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Callable[[Index], Expr]:
    """Where in `x` each element of a view lies."""
    first = 0 if offset is None else offset
    expect(
        0 in sizes or first + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)) < x.elements
    )
    return lambda index: sum((i * stride for i, stride in zip(index, strides, strict=True)), as_expr(first))


@lowers("as_strided", "as_strided_copy")
def as_strided(
    g: Builder, result: Fake, x: Value, size: Any, stride: Sequence[Size], storage_offset: Size | None = None
) -> Value:
    """The importer lets through only a whole, contiguous `x`, whose memory is its elements in row-major order."""
    flat, position = g.reshape(x, (x.elements,)), strided_position(x, result.shape, stride, storage_offset)
    return g.view(flat, result.shape, lambda index: [position(index)])


@lowers("unfold")
def unfold(g: Builder, result: Fake, x: Value, dimension: int, size: Size, step: Size) -> Value:
    if not x.sizes:
        return g.expand(x, result.shape)
    axis = dimension % len(x.sizes)
    return g.view(x, result.shape, lambda index: replaced(index[:-1], axis, index[axis] * step + index[-1]))
