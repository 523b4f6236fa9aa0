"""Sort, top-k and medians. The kernels work along the last axis, so the operand and the results are views."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tilewright.graph.ir.builder import Builder, replaced
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.gathers import gathered, with_an_axis
from tilewright.graph.ops.reductions import Along
from tilewright.graph.ops.registry import lowers, require
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import ZERO, Expr, call, cast, maximum, select
from tilewright.ir.size import Size
from tilewright.kernels.core.template import Template
from tilewright.kernels.sorting.sort import Sort
from tilewright.kernels.sorting.topk import LARGEST_K, TopK


def _along(g: Builder, template: Template[Any], sizes: Sequence[Size], x: Value, dim: int) -> list[Value]:
    """The values and their indices. Each is the template's own result, or the start of it."""
    if not x.sizes or 0 in sizes or x.sizes[dim] == 1:
        return [g.view(x, sizes, tuple), g.map(sizes, torch.int64, lambda _: ZERO)]
    order = sorted(range(len(x.sizes)), key=lambda axis: axis == dim % len(x.sizes))
    found = g.call(template, g.permute(x, order))
    return [g.view(each, sizes, lambda index: [index[axis] for axis in order]) for each in found]


def sorted_along(g: Builder, x: Value, dim: int) -> list[Value]:
    """Ascending and stable, with NaNs last."""
    return _along(g, Sort(False), x.sizes, x, dim)


@lowers("sort.default", "sort.stable")
def sort(
    g: Builder, results: Sequence[Fake], x: Value, dim: int = -1, descending: bool = False, stable: Any = None
) -> list[Value]:
    return _along(g, Sort(descending), x.sizes, x, dim)


@lowers("topk.default")
def topk(
    g: Builder, results: Sequence[Fake], x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    # Integers tie all the time, and only PyTorch's own kernel knows which of them it would pick.
    require(x.dtype.is_float, f"its dtype is {x.stored}")
    return _along(
        g, TopK(k, largest) if isinstance(k, int) and k <= LARGEST_K else Sort(largest), results[0].shape, x, dim
    )


def _median_along(
    skips_nans: bool, g: Builder, results: Sequence[Fake], x: Value, dim: int, keepdim: bool = False
) -> list[Value]:
    """The lower of two. Unless NaNs are skipped, the first one wins."""
    require(x.elements, "its input is empty")
    x = with_an_axis(g, x)
    along, length = Along(g, x.sizes, dim), cast(x.sizes[dim], INT64)
    nans = (
        along.reduce("sum", lambda index: cast(call("isnan", g.exact(x, index)), INT64)) if x.dtype.is_float else None
    )

    def element(ascending: Value, index: Index) -> Expr:
        numbers = length - nans(index) if nans else length
        middle = maximum(numbers - 1, 0) // 2
        place = middle if skips_nans else select(numbers < length, numbers, middle)
        return gathered(g, ascending, replaced(index, dim, place))

    pairs = zip(results, sorted_along(g, x, dim), strict=False)
    return [along.finish(result, partial(element, each)) for result, each in pairs]


def _median(skips_nans: bool, g: Builder, result: Fake, x: Value) -> Value:
    return _median_along(skips_nans, g, [result], g.reshape(x, (x.elements,)), 0)[0]


for _name in ("median", "nanmedian"):
    lowers(f"{_name}.default")(partial(_median, _name == "nanmedian"))
    lowers(f"{_name}.dim")(partial(_median_along, _name == "nanmedian"))
