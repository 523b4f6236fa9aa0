"""A differentiable `interpolate`, whose gradient gathers.

Under AOTAutograd PyTorch's own becomes indexing, and its gradient a scatter that sorts an index for every element.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.graph.ir.builder import Builder, replaced
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.pooling_backward import over_windows
from tilewright.graph.ops.registry import lowers
from tilewright.graph.ops.resizing import LINEAR_MODES, NEAREST_CENTRES, ResizedAxis, resized, resized_axes
from tilewright.graph.ops.scalars import number
from tilewright.ir import size as sizes
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Expr, cast, equal, select

EXACT_POSITIONS = 2**21  # A position in float32 errs by less than one pixel in so many.


def _empty(like: Tensor, size: Sequence[int], is_channels_last: bool) -> Tensor:
    if is_channels_last:
        return like.new_empty((like.shape[0], *size, like.shape[1])).movedim(-1, 1).detach()
    return like.new_empty((*like.shape[:2], *size))


@torch.library.custom_op("tilewright::resize", mutates_args=())
def resize(
    x: Tensor,
    size: Sequence[int],
    is_channels_last: bool,
    mode: str,
    align_corners: bool,
    factors: Sequence[float] | None,
) -> Tensor:
    """`size` is the result's, with `factors` too."""
    with torch.autocast(x.device.type, enabled=False):
        found = F.interpolate(x, None if factors else size, factors, mode, align_corners or None)
    return _empty(x, size, is_channels_last).copy_(found)


@torch.library.custom_op("tilewright::resize_backward", mutates_args=())
def resize_backward(
    gradient: Tensor,
    size: Sequence[int],
    is_channels_last: bool,
    mode: str,
    align_corners: bool,
    factors: Sequence[float] | None,
) -> Tensor:
    """`size` is that of the forward's input."""
    found, name = _empty(gradient, size, is_channels_last), {"nearest-exact": "_upsample_nearest_exact"}.get(mode)
    kernel = getattr(torch.ops.aten, f"{name or 'upsample_' + mode}{len(size)}d_backward")
    options = *[align_corners] * (mode in LINEAR_MODES), *(factors or ())
    return found.copy_(kernel(gradient, gradient.shape[2:], found.shape, *options))


def _result(x: Tensor, size: Sequence[int], is_channels_last: bool, *_: Any) -> Tensor:
    return _empty(x, size, is_channels_last)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[0].shape[2:], *inputs[2:]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return resize_backward(gradient, *ctx.options), *[None] * len(ctx.options)


resize.register_fake(_result)
resize_backward.register_fake(_result)
resize.register_autograd(_gradients, setup_context=_save)


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """PyTorch's function of this name, by way of our operator wherever that fits. PyTorch's gives the result's form."""
    plain: Tensor = F.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    given = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * (input.dim() - 2)
    factors = [] if scale_factor is None or recompute_scale_factor else given
    is_ours = mode in (*NEAREST_CENTRES, *LINEAR_MODES) and not antialias and plain.is_floating_point()
    if not (is_ours and all(isinstance(each, int | float) for each in factors)):
        return plain
    options = mode, bool(align_corners), [*map(float, factors)] or None
    found: Tensor = resize(input.to(plain.dtype), plain.shape[2:], not plain.is_contiguous(), *options)
    return found


@lowers("tilewright.resize")
def lower_resize(g: Builder, result: Fake, x: Value, _size: Any, _is_channels_last: bool, *options: Any) -> Value:
    return resized(g, result, x, *options)


@lowers("tilewright.resize_backward")
def lower_resize_backward(
    g: Builder,
    result: Fake,
    gradient: Value,
    _size: Any,
    _is_channels_last: bool,
    mode: str,
    align_corners: bool,
    factors: Sequence[float] | None,
) -> Value:
    """An axis at a time, outermost first, since the first pass reads the most."""
    forward = replace(result, shape=gradient.sizes)
    for place, axis in enumerate(resized_axes(result.shape, forward, gradient.dtype, mode, align_corners, factors), 2):
        summed = replace(result, shape=replaced(gradient.sizes, place, axis.old), dtype=gradient.dtype.as_torch())
        gradient = _gathered(g, summed, gradient, place - len(result.shape), axis, mode in LINEAR_MODES, align_corners)
    return g.map(result.shape, result.dtype, lambda index: g.read(gradient, index))


def _gathered(
    g: Builder, result: Fake, gradient: Value, place: int, axis: ResizedAxis, is_linear: bool, align_corners: bool
) -> Value:
    """Each old position sums over a window of new ones that holds all its readers, and asks each for its taps."""
    new, old = (axis.new - 1, sizes.maximum(axis.old - 1, 1)) if align_corners else (axis.new, axis.old)
    margin = 2 + axis.new // EXACT_POSITIONS  # For rounding, and for a factor that is not quite the ratio.
    count = axis.times * (1 + is_linear) or sizes.ceil_div(new * (1 + is_linear), old) + 2 * margin

    def last(pixel: Index) -> Index:
        if axis.times:
            return (pixel[0] + 1) * axis.times - 1 + is_linear * axis.times // 2, *pixel[1:]
        halves = 2 * cast(pixel[0], INT64) + 2 + (is_linear and not align_corners)
        return cast(halves * new // (2 * old), pixel[0].dtype) + margin - 1, *pixel[1:]

    def term(pixel: Index, reader: Index) -> Expr:
        value = g.read(gradient, reader)
        if axis.times and not is_linear:
            return value
        shares = ((at, value if weight is None else value * weight) for at, weight in axis.taps(reader[place]))
        return reduce(add, (select(equal(cast(at, pixel[0].dtype), pixel[0]), x, number(0, x)) for at, x in shares))

    return over_windows(g, result, gradient, [count, *[1] * (-place - 1)], last, term)
