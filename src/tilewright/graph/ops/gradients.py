"""The gradients of activations, embeddings and views, whose decompositions would store more, or scatter."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, replaced
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.elementwise import elementwise, operand_element
from tilewright.graph.ops.movement import padded_read
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import normal_logit, number
from tilewright.graph.ops.sorting import sorted_along
from tilewright.graph.ops.views import position_along, start_of_slice
from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import ZERO, Expr, as_expr, call, cast, const, equal, select
from tilewright.ir.size import Size, is_narrow
from tilewright.kernels.indexed.embedding_gradient import EmbeddingGradient

# ---- Activations ----


@lowers("gelu_backward")
def gelu_backward(g: Builder, result: Fake, gradient: Value, x: Value, approximate: str = "none") -> Value:
    def exact(dy: Expr, a: Expr) -> Expr:
        below = (call("erf", a * number(math.sqrt(0.5), a)) + number(1, a)) * number(0.5, a)
        below = call("fast_sigmoid", normal_logit(a)) if result.itemsize == 2 else below
        return dy * (below + a * call("fast_exp", a * a * number(-0.5, a)) * number((2 * math.pi) ** -0.5, a))

    def by_tanh(dy: Expr, a: Expr) -> Expr:
        slope, square = 2 * math.sqrt(2 / math.pi), a * a
        below = call("fast_sigmoid", a * (square * number(0.044715 * slope, a) + number(slope, a)))
        inner = square * number(3 * 0.044715 * slope, a) + number(slope, a)
        return dy * (below + a * below * (number(1, a) - below) * inner)

    return elementwise(g, result, by_tanh if approximate == "tanh" else exact, gradient, x)


@lowers("threshold_backward")
def threshold_backward(g: Builder, result: Fake, gradient: Value, x: Value, threshold: float) -> Value:
    def element(index: Index) -> Expr:
        given, limit = (operand_element(g, each, index, result.dtype, exact=True) for each in (x, threshold))
        return select(given <= limit, number(0, given), g.element(gradient, index, given.dtype))

    return g.map(result.shape, result.dtype, element)


@lowers("silu_backward")
def silu_backward(g: Builder, result: Fake, gradient: Value, x: Value) -> Value:
    def function(dy: Expr, a: Expr) -> Expr:
        gate = call("fast_sigmoid", a)
        return dy * gate * (a * (number(1, a) - gate) + number(1, a))

    return elementwise(g, result, function, gradient, x)


# ---- Embeddings ----


@torch.library.custom_op("tilewright::add_embedding_gradient", mutates_args=())
def add_embedding_gradient(table: Tensor, gradient: Tensor, indices: Tensor, padding_idx: int) -> Tensor:
    """The gradient of an embedding whose weight has another one, `table`, as a weight that is tied does."""
    return table + torch.ops.aten.embedding_dense_backward(gradient, indices, len(table), padding_idx, False)  # type: ignore[no-any-return]


@lowers("tilewright.add_embedding_gradient")
def added_to_table(g: Builder, result: Fake, table: Value, gradient: Value, indices: Value, padding_idx: int) -> Value:
    """The forward has checked the indices."""
    require(is_narrow(indices.elements) and is_narrow(table.sizes[0]), "it has too many rows")
    if not gradient.elements:
        return table

    def key(index: Index) -> Expr:
        found = cast(g.read(indices, indexing.unflatten(index[0], indices.sizes)), INT32)
        return select(equal(found, const(padding_idx)), const(-1), found)

    keys, rows = g.map((indices.elements,), torch.int32, key), g.reshape(gradient, (indices.elements, table.sizes[1]))
    return g.call(EmbeddingGradient(), table, rows, *sorted_along(g, keys, 0))[0]


@lowers("embedding_dense_backward")
def embedding_backward(
    g: Builder, result: Fake, gradient: Value, indices: Value, _rows: Size, padding_idx: int, scale_grad_by_freq: bool
) -> Value:
    require(not scale_grad_by_freq, "it scales by frequency")
    zeros = g.map(result.shape, result.dtype, lambda _: const(0, gradient.dtype))
    return added_to_table(g, result, zeros, gradient, indices, padding_idx)


# ---- Views ----


@lowers("slice_backward")
def slice_backward(
    g: Builder, result: Fake, gradient: Value, _shape: Any, dim: int, start: Size, _end: Any, step: Size
) -> Value:
    if not gradient.elements:
        return g.map(result.shape, result.dtype, lambda _: const(0, gradient.dtype))
    first = start_of_slice(start, result.shape[dim])

    def element(index: Index) -> Expr:
        found = padded_read(g, gradient, replaced(index, dim, (index[dim] - first) // step), 0)
        return select(equal((index[dim] - first) % step, ZERO), found, number(0, found))

    return g.map(result.shape, result.dtype, element)


@lowers("select_backward")
def select_backward(g: Builder, result: Fake, gradient: Value, _shape: Any, dim: int, index: Size) -> Value:
    axis, position = dim % len(result.shape), as_expr(position_along(index, result.shape[dim]))

    def element(i: Index) -> Expr:
        return select(equal(i[axis], position), g.read(gradient, (*i[:axis], *i[axis + 1 :])), const(0, gradient.dtype))

    return g.map(result.shape, result.dtype, element)
