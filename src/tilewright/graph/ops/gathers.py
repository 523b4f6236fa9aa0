"""Reads at indices that are data. Each index is checked."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.executor.executable import RangeCheck
from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, broadcast, is_view, replaced, rounded
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import ExternCall, Fake, TemplateCall, Value, source_of
from tilewright.graph.ops.registry import expect_shape, lowers, require
from tilewright.graph.ops.scalars import both
from tilewright.ir.dtypes import INT32, INT64
from tilewright.ir.expr import Expr, Load, cast, const, maximum, minimum, select
from tilewright.ir.simplify import simplify
from tilewright.ir.size import Size, is_narrow, is_symbolic, proves
from tilewright.kernels.sorting.sort import Sort
from tilewright.kernels.sorting.topk import TopK


def are_ranks_below(g: Builder, indices: Value, size: Size) -> bool:
    """Whether they are the indices that a sort or a top-k gives, for rows of at most `size`."""
    element = g.read(indices, indexing.axes(indices.sizes))
    node = g.definitions.get(source_of(element)) if isinstance(element, Load) else None
    if not (isinstance(node, TemplateCall) and isinstance(node.template, Sort | TopK)):
        return False
    return node.outputs[1] in element.buffers and is_view(element) and proves(node.operands[0].sizes[-1] <= size)


def check_indices(g: Builder, indices: Value, low: Size, size: Size) -> None:
    """The CPU can read the caller's own indices without a kernel, and then the error quotes the index."""

    def is_inside(index: Index) -> Expr:
        found = cast(g.read(indices, index), INT64)
        return both(found >= low, found < size)

    if proves(low <= 0) and are_ranks_below(g, indices, size):
        return
    element = g.read(indices, indexing.axes(indices.sizes))
    if g.machine.is_cpu and is_view(element) and element.buffers <= set(g.graph.inputs):
        checked = g.operand(indices, "strided")
        g.graph.nodes.append(ExternCall("index check", RangeCheck(g.name), (checked,), (), sizes=(low, size)))
    else:
        entries = "" if is_symbolic(size) else f", which selects from {size} entries"
        g.check(indices.sizes, is_inside, f"an index is out of range in `{g.name}`{entries}")


def position_in(g: Builder, indices: Value, index: Sequence[Expr], size: Size, *, wraps: bool) -> Expr:
    """An element of a tensor of indices, all of which are checked. If it `wraps`, negative ones count from the end."""
    require(indices.dtype.kind == "int", "it indexes with a mask")
    check_indices(g, indices, -size * wraps, size)
    found = g.element(indices, index)
    return simplify(select(found < 0, found + size, found)) if wraps else found


def flat_position(g: Builder, x: Value, indices: Value, index: Index) -> Expr:
    """An element of a tensor of indices that count through all of `x` in row-major order."""
    return position_in(g, indices, index, x.elements, wraps=True)


def clamped(i: Expr, size: Size) -> Expr:
    """An index out of range fails its check. Clamping it gives the index algebra a range, and spares a mask."""
    return cast(minimum(maximum(i, 0), size - 1), INT32 if is_narrow(size, 2**31) else INT64)


def gathered(g: Builder, x: Value, index: Sequence[Expr]) -> Expr:
    return g.read(x, tuple(map(clamped, index, x.sizes))) if x.elements else const(0, x.dtype)


def with_an_axis(g: Builder, x: Value) -> Value:
    return x if x.sizes else g.reshape(x, (1,))


def assigned(g: Builder, values: Value, sizes: Sequence[Size]) -> Value:
    """The right side of an assignment to a part that has those sizes."""
    expect_shape(values.sizes, sizes, broadcasts=True)
    return g.expand(g.reshape(values, values.sizes[-len(sizes) :] if sizes else ()), sizes)


@lowers("embedding")
def embedding(g: Builder, result: Fake, weight: Value, indices: Value, *_for_gradients: Any) -> Value:
    def element(index: Index) -> Expr:
        return gathered(g, weight, (position_in(g, indices, index[:-1], weight.sizes[0], wraps=False), index[-1]))

    return g.map(result.shape, result.dtype, element)


@lowers("gather")
def gather(g: Builder, result: Fake, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    x, indices = with_an_axis(g, x), with_an_axis(g, indices)

    def element(index: Index) -> Expr:
        return gathered(g, x, replaced(index, dim, position_in(g, indices, index, x.sizes[dim], wraps=False)))

    return g.reshape(g.map(indices.sizes, result.dtype, element), result.shape)


@lowers("index_select")
def index_select(g: Builder, result: Fake, x: Value, dim: int, indices: Value) -> Value:
    require(x.sizes, "it has no axes")

    def element(index: Index) -> Expr:
        return gathered(g, x, replaced(index, dim, position_in(g, indices, [index[dim]], x.sizes[dim], wraps=False)))

    return g.map(result.shape, result.dtype, element)


def advanced_index(
    g: Builder, x: Value, indices: Sequence[Value | None]
) -> tuple[tuple[Size, ...], Callable[[Index], list[Expr]]]:
    """The shape of `x[indices]`, and the index into `x` of each of its elements."""
    chosen = {axis: each for axis, each in enumerate(indices) if each is not None}
    require(all(each.dtype.kind == "int" for each in chosen.values()), "it indexes with a mask")
    block = broadcast(*(each.sizes for each in chosen.values()))
    start = min(chosen) if max(chosen) - min(chosen) + 1 == len(chosen) else 0
    rest = [size for axis, size in enumerate(x.sizes) if axis not in chosen]

    def source(index: Index) -> list[Expr]:
        inner, others = index[start : start + len(block)], iter((*index[:start], *index[start + len(block) :]))
        return [
            position_in(g, chosen[axis], inner, size, wraps=True) if axis in chosen else next(others)
            for axis, size in enumerate(x.sizes)
        ]

    return (*rest[:start], *block, *rest[start:]), source


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(g: Builder, result: Fake, x: Value, indices: Sequence[Value | None]) -> Value:
    sizes, source = advanced_index(g, x, indices)
    return g.map(sizes, result.dtype, lambda index: gathered(g, x, source(index)))


@lowers("_unsafe_masked_index")
def masked_index(
    g: Builder, result: Fake, x: Value, mask: Value, indices: Sequence[Value | None], fill: float
) -> Value:
    found = index(g, result, x, within_bounds(g, x, indices)) if x.elements else None
    filling = rounded(cast(fill, x.dtype), x.stored)
    return g.map(
        result.shape, x.stored, lambda i: select(g.element(mask, i), g.read(found, i), filling) if found else filling
    )


def within_bounds(g: Builder, x: Value, indices: Sequence[Value | None]) -> list[Value | None]:
    def limited(each: Value, size: Size) -> Value:
        return g.map(each.sizes, each.stored, lambda i: minimum(maximum(g.read(each, i), -size), size - 1))

    return [each and limited(each, size) for each, size in zip(indices, x.sizes, strict=False)]


@lowers("take")
def take(g: Builder, result: Fake, x: Value, indices: Value) -> Value:
    flat = g.reshape(x, (x.elements,))
    return g.map(result.shape, result.dtype, lambda index: gathered(g, flat, [flat_position(g, x, indices, index)]))
