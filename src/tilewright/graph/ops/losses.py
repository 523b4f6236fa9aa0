"""Cross-entropy, in pieces that store nothing as large as the logits but their gradient."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.graph.ir.builder import Builder, replaced
from tilewright.graph.ir.indexing import Index, axes
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.gathers import clamped
from tilewright.graph.ops.reductions import Along
from tilewright.graph.ops.registry import lowers
from tilewright.graph.ops.scalars import both, divide, number
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import ZERO, Binary, Cast, Expr, Select, binary, call, cast, equal, is_const, select

_MEAN = 1  # ATen's number for that reduction.


@torch.library.custom_op("tilewright::softmax_statistics", mutates_args=())
def softmax_statistics(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The row max, and the row sum of `exp(x - row max)`."""
    row_max = x.amax(dim, keepdim=True)
    return row_max.contiguous(), (x - row_max).exp().sum(dim, keepdim=True).contiguous()


@softmax_statistics.register_fake
def _(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    shape = replaced(x.shape, dim, 1)
    return x.new_empty(shape), x.new_empty(shape)


@lowers("tilewright.softmax_statistics")
def statistics(g: Builder, results: Sequence[Fake], x: Value, dim: int) -> list[Value]:
    along = Along(g, x.sizes, dim)
    return list(map(along.finish, results, along.softmax(partial(g.read, x))))


@torch.library.custom_op("tilewright::as_stored", mutates_args=(), tags=(torch.Tag.pointwise,))
def as_stored(x: Tensor) -> Tensor:
    """The same elements, with the rounding that a fused reader would skip."""
    return x.clone()


as_stored.register_fake(lambda x: torch.empty_like(x))


@lowers("tilewright.as_stored")
def lowered_as_stored(g: Builder, result: Fake, x: Value) -> Value:
    return g.map(result.shape, result.dtype, partial(g.exact, x))


@lowers("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    g: Builder,
    result: Fake,
    gradient: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignore_index: int,
    total_weight: Value,
) -> Value:
    axis = min(len(x.sizes) - 1, 1)

    def label(index: Index) -> Expr:
        return cast(g.element(target, (ZERO, *index[:axis], *index[axis + 1 :])), INT64)

    def at_label(index: Index) -> Expr:
        found = call("neg", g.element(gradient, (ZERO, *index[:axis], *index[axis + 1 :]), x.dtype))
        found = found * g.element(weight, [clamped(label(index), x.sizes[axis])], x.dtype) if weight else found
        found = divide(found, g.element(total_weight, [ZERO], x.dtype)) if reduction == _MEAN else found
        return select(binary("!=", label(index), cast(ignore_index, INT64)), found, number(0, found))

    rows = g.map(replaced(x.sizes, axis, 1), result.dtype, at_label)
    return g.map(
        x.sizes,
        result.dtype,
        lambda i: select(equal(label(i), cast(i[axis], INT64)), g.read(rows, i), number(0, g.read(rows, i))),
    )


def _sum_of_one_hot(g: Builder, x: Value, dim: int) -> Value | None:
    """The sum of each row, if all its elements but one are zero, as in the gradient of `nll_loss`."""
    index = axes(x.sizes)
    match g.opened(g.read(x, index)):
        case Select(Binary("==", label, column), value, zero) if is_const(zero, 0):
            label, column = (column, label) if index[dim] in label.variables else (label, column)
            is_column = (column.value if isinstance(column, Cast) else column) is index[dim]
            if is_column and index[dim] not in label.variables | value.variables:
                is_inside = both(label >= 0, label < x.sizes[dim])
                return g.map(replaced(x.sizes, dim, 1), x.stored, lambda _: select(is_inside, value, zero))
    return None


@lowers("_log_softmax_backward_data")
def log_softmax_backward(g: Builder, result: Fake, gradient: Value, output: Value, dim: int, _dtype: Any) -> Value:
    known = _sum_of_one_hot(g, gradient, dim) if gradient.sizes else None
    total = partial(g.read, known) if known else Along(g, gradient.sizes, dim).reduce("sum", partial(g.read, gradient))
    return g.map(
        result.shape, result.dtype, lambda i: g.read(gradient, i) - call("fast_exp", g.read(output, i)) * total(i)
    )
