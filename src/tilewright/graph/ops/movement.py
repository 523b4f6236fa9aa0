"""Flips, concatenation and padding, which are only addressing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import add
from typing import Any

import torch

from tilewright.graph.ir.builder import Builder, replaced, rounded
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import both
from tilewright.ir import size as sizes
from tilewright.ir.expr import ZERO, Expr, all_of, call, cast, maximum, minimum, select
from tilewright.ir.simplify import simplify
from tilewright.ir.size import Size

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
    if not (filled := [x for x in tensors if x.elements]):
        return g.map(result.shape, result.dtype, lambda _: ZERO)
    return concatenation(g, filled, dim, result.dtype)


def concatenation(g: Builder, filled: Sequence[Value], dim: int, dtype: torch.dtype) -> Value:
    """Of values that are not empty."""

    def element(index: Index, parts: Sequence[Value], start: Size) -> Expr:
        if len(parts) == 1:
            found = g.read(parts[0], replaced(index, dim, index[dim] - start))
            return found if parts[0].stored == dtype else rounded(found, dtype)
        half = len(parts) // 2
        middle = start + sum(part.sizes[dim] for part in parts[:half])
        return select(index[dim] < middle, element(index, parts[:half], start), element(index, parts[half:], middle))

    def joined(parts: Sequence[Value]) -> Value:
        shape = replaced(parts[0].sizes, dim, sum(part.sizes[dim] for part in parts))
        return g.map(shape, dtype, lambda index: element(index, parts, 0))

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
    if mode == "circular" and any(each < 0 for each in pad):  # It wraps around what the crop leaves.
        cuts, amounts = [sizes.minimum(each, 0) for each in pad], [sizes.maximum(each, 0) for each in pad]
        shrunk = [0] * (len(x.sizes) - len(pad) // 2) + [a + b for a, b in zip(cuts[-2::-2], cuts[::-2], strict=True)]
        kept = tuple(map(add, x.sizes, shrunk))
        x, pad = constant_pad(g, replace(result, shape=kept), x, cuts), amounts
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
