"""Softmax and the norms. Statistics are float32, and a variance is taken about the mean."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Moments, Value
from tilewright.graph.ops.reductions import Along, Dims, sum_terms
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import divide, either, number
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Expr, call, const, select
from tilewright.kernels.reduction.moments import is_small_group


def _softmax(form: str, g: Builder, result: Tensor, x: Value, dim: int, dtype: Any = None) -> Value:
    along, read = Along(g, x.sizes, dim), sum_terms(g, x, result)
    row_max, row_sum = along.softmax(read)

    def element(index: Index) -> Expr:
        shifted = read(index) - row_max(index)
        if form == "log":
            return shifted - call("log", row_sum(index))
        weight = call("exp", shifted) * divide(number(1, shifted), row_sum(index))
        is_seen = either(row_max(index) > number(-math.inf, shifted), call("isnan", read(index)))
        return select(is_seen, weight, number(0, weight)) if form == "safe" else weight

    weights = g.map(x.sizes, result.dtype, element)
    if form == "plain" and along.dims == [len(x.sizes) - 1] and result.itemsize >= x.stored.itemsize:
        g.softmaxes[weights] = x
    return weights


lowers("softmax.int", "_softmax")(partial(_softmax, "plain"))
lowers("log_softmax.int", "_log_softmax")(partial(_softmax, "log"))
lowers("_safe_softmax")(partial(_softmax, "safe"))


def _affine(g: Builder, x: Expr, weight: Value | None, bias: Value | None, index: Sequence[Expr]) -> Expr:
    x = x if weight is None else x * g.element(weight, index, x.dtype)
    return x if bias is None else x + g.element(bias, index, x.dtype)


def _inverse_root(along: Along, squares: Callable[[Index], Expr], eps: float) -> Callable[[Index], Expr]:
    """A norm's scale. `rsqrt` is not exact, so a division would gain nothing here."""
    return lambda i: call("rsqrt", squares(i) * number(1 / along.count, squares(i)) + number(eps, squares(i)))


def _standardised(g: Builder, x: Value, dims: Dims, eps: float) -> Callable[[Index], Expr]:
    along, read = Along(g, x.sizes, dims), partial(g.read, x)
    centre, squares = along.moments(read)
    scale = _inverse_root(along, squares, eps)
    return lambda index: (read(index) - centre(index)) * scale(index)


@lowers("layer_norm")
def layer_norm(
    g: Builder,
    result: Tensor,
    x: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    standard = _standardised(g, x, range(-len(normalized_shape), 0), eps)
    return g.map(x.sizes, result.dtype, lambda index: _affine(g, standard(index), weight, bias, index))


@lowers("rms_norm")
def rms_norm(
    g: Builder, result: Tensor, x: Value, shape: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> Value:
    along = Along(g, x.sizes, range(-len(shape), 0))
    squares = along.reduce("sum", lambda index: g.read(x, index) * g.read(x, index))
    scale = _inverse_root(along, squares, torch.finfo(x.dtype.as_torch()).eps if eps is None else eps)
    return g.map(x.sizes, result.dtype, lambda i: _affine(g, g.read(x, i) * scale(i), weight, None, i))


@lowers("group_norm")
def group_norm(
    g: Builder,
    result: Tensor,
    x: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    images, channels, pixels = *x.sizes[:2], math.prod(x.sizes[2:])
    each = channels // num_groups
    # A row kernel is built for one length of row, so sizes that vary take the other way too.
    if (g.generic or not is_small_group(pixels, each)) and x.dtype == FLOAT32:
        image = g.operand(g.transposed(g.reshape(x, (images, channels, pixels))), "strided")
        moments = g.define(Moments, (2, images, channels), torch.float32, image, num_groups, eps)

        def standard(index: Index) -> Expr:
            centre, scale = (g.read(moments, (const(k), *index[:2])) for k in range(2))
            return (g.read(x, index) - centre) * scale

    else:
        grouped = g.reshape(x, (images, num_groups, each, *x.sizes[2:]))
        in_groups = _standardised(g, grouped, range(2, len(grouped.sizes)), eps)

        def standard(index: Index) -> Expr:
            return in_groups((index[0], index[1] // each, index[1] % each, *index[2:]))

    return g.map(x.sizes, result.dtype, lambda index: _affine(g, standard(index), weight, bias, index[1:2]))


@lowers("instance_norm")
def instance_norm(
    g: Builder, result: Tensor, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, *rest: Any
) -> Value:
    if not own:
        return batch_norm(g, result, x, weight, bias, mean, variance, own, *rest)
    require(mean is None, "the module is in training mode")
    return group_norm(g, result, x, x.sizes[1], weight, bias, rest[1])


@lowers("batch_norm")
def batch_norm(
    g: Builder,
    result: Tensor,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Value:
    if running_mean is None or running_var is None:
        standard = _standardised(g, x, (0, *range(2, len(x.sizes))), eps)
        return g.map(x.sizes, result.dtype, lambda index: _affine(g, standard(index), weight, bias, index[1:2]))
    require(not training, "the module is in training mode")

    def element(index: Index) -> Expr:
        channel = index[1:2]
        deviation = call("rsqrt", g.element(running_var, channel, x.dtype) + const(eps, x.dtype))
        scale = _affine(g, deviation, weight, None, channel)
        shift = _affine(g, call("neg", g.element(running_mean, channel, x.dtype)) * scale, None, bias, channel)
        return g.read(x, index) * scale + shift

    return g.map(x.sizes, result.dtype, element)


@lowers("_native_batch_norm_legit_no_training")
def functional_batch_norm(g: Builder, results: Sequence[Tensor], x: Value, *args: Any) -> list[Value]:
    unused = [g.map(each.shape, each.dtype, lambda _: const(0)) for each in results[1:]]
    weight, bias, mean, variance, momentum, eps = args
    return [batch_norm(g, results[0], x, weight, bias, mean, variance, False, momentum, eps), *unused]
