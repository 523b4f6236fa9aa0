"""Flips, concatenation, padding, gathers and scatters. All but the scatters are only addressing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.executor.executable import RangeCheck
from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, Operand, broadcast, is_view, replaced, rounded
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import ExternCall, Fake, Value
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import both
from tilewright.graph.ops.views import position_along, start_of_slice
from tilewright.ir.dtypes import BOOL, INT32, INT64
from tilewright.ir.expr import ZERO, Expr, all_of, call, cast, const, maximum, minimum, select
from tilewright.ir.simplify import simplify
from tilewright.ir.size import Size, is_narrow, is_symbolic

MOST_FUSED_PARTS, PARTS_PER_LAUNCH = 64, 32  # A concatenation of more parts is written to memory, a run at a time.


@lowers("flip")
def flip(g: Builder, result: Fake, x: Value, dims: Sequence[int]) -> Value:
    flipped = {dim % max(len(x.sizes), 1) for dim in dims}
    return g.view(x, x.sizes, lambda index: [x.sizes[a] - 1 - i if a in flipped else i for a, i in enumerate(index)])


@lowers("roll")
def roll(g: Builder, result: Fake, x: Value, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    if not (dims and x.sizes):
        return g.reshape(roll(g, result, g.reshape(x, (x.elements,)), shifts, (0,)), x.sizes)

    def source(index: Index) -> Index:
        for shift, dim in zip(shifts, dims, strict=True):
            index = replaced(index, dim, (index[dim] + -shift % x.sizes[dim]) % x.sizes[dim])
        return index

    return g.view(x, x.sizes, source)


@lowers("repeat")
def repeat(g: Builder, result: Fake, x: Value, repeats: Sequence[Size]) -> Value:
    added = len(repeats) - len(x.sizes)
    return g.view(x, result.shape, lambda index: [i % size for i, size in zip(index[added:], x.sizes, strict=True)])


@lowers("cat", "concat", "concatenate")
def concatenate(g: Builder, result: Fake, tensors: Sequence[Value], dim: int = 0) -> Value:
    def element(index: Index, parts: Sequence[Value], start: Size) -> Expr:
        if len(parts) == 1:
            found = g.read(parts[0], replaced(index, dim, index[dim] - start))
            return found if parts[0].stored == result.dtype else rounded(found, result.dtype)
        half = len(parts) // 2
        middle = start + sum(part.sizes[dim] for part in parts[:half])
        return select(index[dim] < middle, element(index, parts[:half], start), element(index, parts[half:], middle))

    def joined(parts: Sequence[Value]) -> Value:
        sizes = replaced(result.shape, dim, sum(part.sizes[dim] for part in parts))
        return g.map(sizes, result.dtype, lambda index: element(index, parts, 0))

    if not (filled := [x for x in tensors if x.elements]):
        return g.map(result.shape, result.dtype, lambda _: ZERO)
    if len(filled) <= MOST_FUSED_PARTS:
        return joined(filled)
    return g.join([joined(filled[k : k + PARTS_PER_LAUNCH]) for k in range(0, len(filled), PARTS_PER_LAUNCH)], dim)


@lowers("stack")
def stack(g: Builder, result: Fake, tensors: Sequence[Value], dim: int = 0) -> Value:
    return concatenate(g, result, [g.reshape(x, replaced(result.shape, dim, 1)) for x in tensors], dim)


def padded_read(g: Builder, x: Value, index: Sequence[Expr], fill: float) -> Expr:
    inside = all_of(both(i >= 0, i < size) for i, size in zip(index, x.sizes, strict=True))
    return select(simplify(inside), g.read(x, index), rounded(cast(fill, x.dtype), x.stored))


@lowers("pad")
def pad(g: Builder, result: Fake, x: Value, pad: Sequence[Size], mode: str = "constant", value: Any = None) -> Value:
    require(mode == "constant" or all(each >= 0 for each in pad), "it crops as well as pads")
    befores = [0] * (len(x.sizes) - len(pad) // 2) + list(pad[-2::-2])
    folds: dict[str, Callable[[Expr, Size], Expr]] = {
        "replicate": lambda i, size: minimum(maximum(i, 0), size - 1),
        "reflect": lambda i, size: size - 1 - call("abs", size - 1 - call("abs", i)),
        "circular": lambda i, size: i % size,
    }

    def element(index: Index) -> Expr:
        shifted = [i - before for i, before in zip(index, befores, strict=True)]
        if mode == "constant":
            return padded_read(g, x, shifted, value or 0)
        axes = zip(shifted, x.sizes, result.shape, strict=True)
        return g.read(x, [i if size == grown else folds[mode](i, size) for i, size, grown in axes])

    return g.map(result.shape, result.dtype, element)


@lowers("constant_pad_nd")
def constant_pad(g: Builder, result: Fake, x: Value, amounts: Sequence[Size], value: float = 0) -> Value:
    return pad(g, result, x, amounts, "constant", value)


# ---- Indices that are data ----


def check_indices(g: Builder, indices: Value, low: Size, size: Size) -> None:
    """The CPU can read the caller's own indices without a kernel, and then the error quotes the index."""

    def is_inside(index: Index) -> Expr:
        found = cast(g.read(indices, index), INT64)
        return both(found >= low, found < size)

    element = g.read(indices, indexing.axes(indices.sizes))
    if g.machine.is_cpu and is_view(element) and element.buffers <= set(g.graph.inputs):
        checked = g.operand(indices, "strided")
        g.graph.nodes.append(ExternCall("index check", RangeCheck(g.name), (checked,), (), sizes=(low, size)))
    else:
        entries = "" if is_symbolic(size) else f", which selects from {size} entries"
        g.check(indices.sizes, is_inside, f"an index is out of range in `{g.name}`{entries}")


def _position(g: Builder, indices: Value, index: Sequence[Expr], size: Size, *, wraps: bool) -> Expr:
    """An element of a tensor of indices, all of which are checked. If it `wraps`, negative ones count from the end."""
    require(indices.dtype.kind == "int", "it indexes with a mask")
    check_indices(g, indices, -size * wraps, size)
    found = g.element(indices, index)
    return simplify(select(found < 0, found + size, found)) if wraps else found


def _gathered(g: Builder, x: Value, index: Sequence[Expr]) -> Expr:
    """An index out of range fails its check. Clamping it gives the index algebra a range, and spares a mask."""
    clamped = (
        cast(minimum(maximum(i, 0), size - 1), INT32 if is_narrow(size, 2**31) else INT64)
        for i, size in zip(index, x.sizes, strict=True)
    )
    return g.read(x, tuple(clamped)) if x.elements else const(0, x.dtype)


@lowers("embedding")
def embedding(g: Builder, result: Fake, weight: Value, indices: Value, *_for_gradients: Any) -> Value:
    def element(index: Index) -> Expr:
        return _gathered(g, weight, (_position(g, indices, index[:-1], weight.sizes[0], wraps=False), index[-1]))

    return g.map(result.shape, result.dtype, element)


@lowers("gather")
def gather(g: Builder, result: Fake, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    require(x.sizes and indices.sizes, "it has no axes")

    def element(index: Index) -> Expr:
        return _gathered(g, x, replaced(index, dim, _position(g, indices, index, x.sizes[dim], wraps=False)))

    return g.map(result.shape, result.dtype, element)


@lowers("index_select")
def index_select(g: Builder, result: Fake, x: Value, dim: int, indices: Value) -> Value:
    require(x.sizes, "it has no axes")

    def element(index: Index) -> Expr:
        return _gathered(g, x, replaced(index, dim, _position(g, indices, [index[dim]], x.sizes[dim], wraps=False)))

    return g.map(result.shape, result.dtype, element)


def _advanced(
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
            _position(g, chosen[axis], inner, size, wraps=True) if axis in chosen else next(others)
            for axis, size in enumerate(x.sizes)
        ]

    return (*rest[:start], *block, *rest[start:]), source


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(g: Builder, result: Fake, x: Value, indices: Sequence[Value | None]) -> Value:
    sizes, source = _advanced(g, x, indices)
    return g.map(sizes, result.dtype, lambda index: _gathered(g, x, source(index)))


def _put_under_mask(g: Builder, x: Value, axis: int, mask: Value, values: Value) -> Value:
    """`x[mask] = values` is a choice, if each place that the mask picks gets the same."""
    end = axis + len(mask.sizes)
    sizes = (1,) * len(x.sizes) + values.sizes
    require(mask.sizes and sizes[end - len(x.sizes) - 1] == 1, "it gives each place of a mask its own value")
    values = g.reshape(values, sizes[-(len(x.sizes) - len(mask.sizes) + 1) :])

    def element(index: Index) -> Expr:
        given = g.element(values, (*index[:axis], ZERO, *index[end:]), x.dtype)
        return select(g.read(mask, index[axis:end]), given, g.read(x, index))

    return g.map(x.sizes, x.stored, element)


@lowers("index_put")
def index_put(
    g: Builder, result: Fake, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    require(not accumulate, "it accumulates")
    chosen = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    if len(chosen) == 1 and chosen[0][1].dtype == BOOL:
        return _put_under_mask(g, x, *chosen[0], values)
    sizes, place = _advanced(g, x, indices)
    return g.scatter(x, g.expand(g.reshape(values, values.sizes[-len(sizes) :] if sizes else ()), sizes), place)


@lowers("index_copy.default")
def index_copy(g: Builder, result: Fake, x: Value, dim: int, indices: Value, source: Value) -> Value:
    require(x.sizes and len(source.sizes) == len(x.sizes), "it has no axes")
    position = partial(_position, g, indices, size=x.sizes[dim], wraps=False)
    return g.scatter(x, source, lambda index: replaced(index, dim, position([index[dim]])))


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(g: Builder, result: Fake, x: Value, dim: int, indices: Value, value: Operand) -> Value:
    """PyTorch decomposes it into `index_copy`, which rejects the negative indices that it takes."""
    require(x.sizes, "it has no axes")
    filling = g.map(replaced(x.sizes, dim, indices.elements), x.stored, lambda _: g.element(value, (), x.dtype))
    position = partial(_position, g, indices, size=x.sizes[dim], wraps=True)
    return g.scatter(x, filling, lambda index: replaced(index, dim, position([index[dim]])))


@lowers("scatter.src", "scatter.value")
def scatter(g: Builder, result: Fake, x: Value, dim: int, indices: Value, source: Operand) -> Value:
    require(x.sizes and len(indices.sizes) == len(x.sizes), "it has no axes")
    if isinstance(source, Value):
        require(len(source.sizes) == len(x.sizes), "it has no axes")
        written = g.view(source, indices.sizes, tuple)
    else:
        written = g.map(indices.sizes, x.stored, lambda _: cast(source, x.dtype))
    return g.scatter(x, written, lambda i: replaced(i, dim, _position(g, indices, i, x.sizes[dim], wraps=False)))


@lowers("slice_scatter")
def slice_scatter(
    g: Builder, result: Fake, x: Value, src: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    first = start_of_slice(start, x.sizes[dim])
    if src.sizes == x.sizes:
        return src
    return g.scatter(x, src, lambda index: replaced(index, dim, index[dim] * step + first))


@lowers("select_scatter")
def select_scatter(g: Builder, result: Fake, x: Value, src: Value, dim: int, index: Size) -> Value:
    return slice_scatter(
        g, result, x, g.reshape(src, replaced(x.sizes, dim, 1)), dim, position_along(index, x.sizes[dim])
    )
