"""Softmax and the norms. Statistics are float32, and a variance is taken about the mean."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.memory_format import channels_last, guess_format
from tilewright.graph.ops.reductions import Along, Dims, sum_terms
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import divide, either, number, ratio
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import ZERO, Expr, call, const, select
from tilewright.ir.size import Size, SymbolicSize, constant, product, proves
from tilewright.kernels.reduction.moments import Moments, is_small_group
from tilewright.kernels.reduction.standardise import Standardise, may_be_one_launch
from tilewright.kernels.reduction.tiling import LONGEST_RESIDENT_COLUMN

Element = Callable[[Index], Expr]


def _softmax(form: str, g: Builder, result: Fake, x: Value, dim: int, dtype: Any = None) -> Value:
    along, read = Along(g, x.sizes, dim), sum_terms(g, x, result)
    row_max, row_sum = along.softmax(read)

    def element(index: Index) -> Expr:
        shifted = read(index) - row_max(index)
        if form == "log":
            return shifted - call("log", row_sum(index))
        weight = call("exp", shifted) * divide(number(1, shifted), row_sum(index))
        is_seen = either(row_max(index) > number(-math.inf, shifted), call("isnan", read(index)))
        return select(is_seen, weight, number(0, weight)) if form == "safe" else weight

    return g.map(x.sizes, result.dtype, element)


lowers("softmax.int", "_softmax")(partial(_softmax, "plain"))
lowers("log_softmax.int", "_log_softmax")(partial(_softmax, "log"))
lowers("_safe_softmax")(partial(_softmax, "safe"))


def _affine(g: Builder, x: Expr, weight: Value | None, bias: Value | None, index: Sequence[Expr]) -> Expr:
    x = x if weight is None else x * g.element(weight, index, x.dtype)
    return x if bias is None else x + g.element(bias, index, x.dtype)


def _inverse_root(along: Along, squares: Element, eps: float) -> Element:
    """A norm's scale. `rsqrt` is not exact, so a division would gain nothing here."""
    return lambda i: call("rsqrt", squares(i) * ratio(1, along.count, squares(i).dtype) + number(eps, squares(i)))


def _statistics(g: Builder, x: Value, dims: Dims, eps: float, longest: int | None = None) -> tuple[Element, Element]:
    """The mean and the inverse standard deviation of the row that an index lies in."""
    along = Along(g, x.sizes, dims, longest)
    mean, squares = along.moments(partial(g.read, x))
    return mean, _inverse_root(along, squares, eps)


def _standardised(g: Builder, x: Value, mean: Element, scale: Element) -> Element:
    return lambda index: (g.read(x, index) - mean(index)) * scale(index)


def _saved(g: Builder, results: Sequence[Fake], *statistics: Element) -> list[Value]:
    """The statistics that follow a norm's result, for its backward operator. A composite asks for none."""
    return [g.map(each.shape, each.dtype, element) for each, element in zip(results[1:], statistics, strict=False)]


@lowers("native_layer_norm")
def native_layer_norm(
    g: Builder,
    results: Sequence[Fake],
    x: Value,
    normalized_shape: Sequence[Size],
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> list[Value]:
    statistics = _statistics(g, x, range(-len(normalized_shape), 0), eps)
    standard = _standardised(g, x, *statistics)
    found = g.map(x.sizes, results[0].dtype, lambda index: _affine(g, standard(index), weight, bias, index))
    return [found, *_saved(g, results, *statistics)]


@lowers("layer_norm")
def layer_norm(
    g: Builder,
    result: Fake,
    x: Value,
    normalized_shape: Sequence[Size],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    return native_layer_norm(g, [result], x, normalized_shape, weight, bias, eps)[0]


@lowers("_fused_rms_norm")
def fused_rms_norm(
    g: Builder, results: Sequence[Fake], x: Value, shape: Sequence[Size], weight: Value | None, eps: float | None
) -> list[Value]:
    along = Along(g, x.sizes, range(-len(shape), 0))
    squares = along.reduce("sum", lambda index: g.read(x, index) * g.read(x, index))
    scale = _inverse_root(along, squares, torch.finfo(x.dtype.as_torch()).eps if eps is None else eps)
    found = g.map(x.sizes, results[0].dtype, lambda i: _affine(g, g.read(x, i) * scale(i), weight, None, i))
    return [found, *_saved(g, results, scale)]


@lowers("rms_norm")
def rms_norm(
    g: Builder, result: Fake, x: Value, shape: Sequence[Size], weight: Value | None = None, eps: float | None = None
) -> Value:
    return fused_rms_norm(g, [result], x, shape, weight, eps)[0]


@lowers("native_group_norm")
def native_group_norm(
    g: Builder,
    results: Sequence[Fake],
    x: Value,
    weight: Value | None,
    bias: Value | None,
    _images: Size,
    _channels: Size,
    _pixels: Size,
    num_groups: int,
    eps: float,
) -> list[Value]:
    images, channels, pixels = x.sizes[0], constant(x.sizes[1]), product(x.sizes[2:])
    each = channels // num_groups
    (is_planar, is_given), is_fixed = guess_format(g, channels_last(g, x)), not isinstance(pixels, SymbolicSize)
    # Three launches merge a few long groups of a channels-last image sooner than a split reduction does.
    are_few = proves(images * num_groups <= 2 * g.machine.sms) and proves(pixels > LONGEST_RESIDENT_COLUMN)
    suits_moments = not is_given or (not is_planar and are_few and each >= 4 and not g.machine.is_cpu)
    if suits_moments and not is_small_group(pixels, each) and x.dtype == FLOAT32:
        by_pixel = g.transposed(g.reshape(x, (images, channels, pixels)))
        if (
            len(results) == 1
            and not (is_given or is_planar)
            and may_be_one_launch(g.machine, pixels, channels, num_groups)
        ):
            [standardised] = g.call(Standardise(num_groups, eps), by_pixel)
            read = partial(g.read, g.reshape(g.transposed(standardised), x.sizes))
            return [g.map(x.sizes, results[0].dtype, lambda index: _affine(g, read(index), weight, bias, index[1:2]))]
        [moments] = g.call(Moments(num_groups, eps), by_pixel)

        def statistic(which: int, image: Expr, channel: Expr) -> Expr:
            return g.read(moments, (const(which), image, channel))

    else:
        grouped = g.reshape(x, (images, num_groups, each, *x.sizes[2:]))
        longest = 0 if not is_fixed else LONGEST_RESIDENT_COLUMN * each if is_given and not is_planar else None
        of_groups = _statistics(g, grouped, range(2, len(grouped.sizes)), eps, longest)

        def statistic(which: int, image: Expr, channel: Expr) -> Expr:
            return of_groups[which]((image, channel // each, *(ZERO for _ in grouped.sizes[2:])))

    standard = _standardised(g, x, lambda i: statistic(0, *i[:2]), lambda i: statistic(1, *i[:2]))
    found = g.map(x.sizes, results[0].dtype, lambda index: _affine(g, standard(index), weight, bias, index[1:2]))
    saved = _saved(g, results, lambda i: statistic(0, i[0], i[1] * each), lambda i: statistic(1, i[0], i[1] * each))
    return [found, *saved]


@lowers("group_norm")
def group_norm(
    g: Builder,
    result: Fake,
    x: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    images, channels, *pixels = x.sizes
    return native_group_norm(g, [result], x, weight, bias, images, channels, product(pixels), num_groups, eps)[0]


@lowers("instance_norm")
def instance_norm(
    g: Builder, result: Fake, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, *rest: Any
) -> Value:
    if not own:
        return batch_norm(g, result, x, weight, bias, mean, variance, own, *rest)
    require(mean is None, "the module is in training mode")
    return group_norm(g, result, x, constant(x.sizes[1]), weight, bias, rest[1])


@lowers("batch_norm")
def batch_norm(
    g: Builder,
    result: Fake,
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
        standard = _standardised(g, x, *_statistics(g, x, (0, *range(2, len(x.sizes))), eps))
        return g.map(x.sizes, result.dtype, lambda index: _affine(g, standard(index), weight, bias, index[1:2]))
    require(not training, "the module is in training mode")
    return inference_batch_norm(g, [result], x, weight, bias, running_mean, running_var, momentum, eps)[0]


@lowers("_native_batch_norm_legit_no_training")
def inference_batch_norm(
    g: Builder,
    results: Sequence[Fake],
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value,
    running_var: Value,
    momentum: float,
    eps: float,
) -> list[Value]:
    """The saved statistics are empty on the CPU, and on a GPU come from the running ones."""

    def mean(channel: Index) -> Expr:
        return g.element(running_mean, channel, x.dtype)

    def inverse_deviation(channel: Index) -> Expr:
        return call("rsqrt", g.element(running_var, channel, x.dtype) + const(eps, x.dtype))

    def element(index: Index) -> Expr:
        channel = index[1:2]
        scale = _affine(g, inverse_deviation(channel), weight, None, channel)
        return g.read(x, index) * scale + _affine(g, call("neg", mean(channel)) * scale, None, bias, channel)

    return [g.map(x.sizes, results[0].dtype, element), *_saved(g, results, mean, inverse_deviation)]
