"""Sort and top-k. Their kernels work along the last axis, so the operand and the results are views."""

from collections.abc import Sequence
from typing import Any

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.registry import lowers
from tilewright.ir.expr import ZERO
from tilewright.kernels.core.template import Template
from tilewright.kernels.sorting.sort import Sort
from tilewright.kernels.sorting.topk import LARGEST_K, TopK


def _along(g: Builder, template: Template[Any], results: Sequence[Fake], x: Value, dim: int) -> list[Value]:
    """Each result is the template's own, or the start of it."""
    values, indices = results
    if not (x.sizes and values.numel()) or x.sizes[dim] == 1:
        return [g.view(x, values.shape, tuple), g.map(indices.shape, indices.dtype, lambda _: ZERO)]
    order = sorted(range(len(x.sizes)), key=lambda axis: axis == dim % len(x.sizes))
    found = g.call(template, g.permute(x, order))
    return [g.view(each, values.shape, lambda index: [index[axis] for axis in order]) for each in found]


@lowers("sort.default", "sort.stable")
def sort(
    g: Builder, results: Sequence[Fake], x: Value, dim: int = -1, descending: bool = False, stable: Any = None
) -> list[Value]:
    return _along(g, Sort(descending), results, x, dim)


@lowers("topk.default")
def topk(
    g: Builder, results: Sequence[Fake], x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    return _along(g, TopK(k, largest) if isinstance(k, int) and k <= LARGEST_K else Sort(largest), results, x, dim)
