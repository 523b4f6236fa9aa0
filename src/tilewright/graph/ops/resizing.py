"""Resizing, over the last axes of a tensor."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import ratio
from tilewright.ir import size as sizes
from tilewright.ir.dtypes import FLOAT32, INT32, DType
from tilewright.ir.expr import Expr, cast, const, maximum, minimum
from tilewright.ir.size import Size, equal


def _resized_axes(x: Value, result: Fake, factors: Sequence[float | None] | None) -> list[tuple[Size, Size, Any]]:
    """For each axis of the image: its old and new extents, and its scale factor or None."""
    return list(zip(x.sizes[2:], result.shape[2:], factors or [None] * (len(x.sizes) - 2), strict=True))


def _step(old: Size, new: Size, factor: float | None, dtype: DType) -> Expr:
    """Through the old axis, for each pixel of the new."""
    return const(1 / factor, dtype) if factor else ratio(old, new, dtype)


def _ignores_scale(result: Fake, times: int, *, is_exact: bool) -> bool:
    """Whether PyTorch's nearest kernel for this device ignores the factor of an axis that grows `times` times."""
    rank = result.dim() - 2
    if result.device.type != "cpu":
        return times == 1 and rank == 2
    is_channels_last = result.strides[1] == 1 and result.shape[1] > 3
    return bool(rank > 1 and not is_exact and (is_channels_last or (rank == 2 and sum(result.shape[2:]) <= 128)))


def _nearest(centre: float, g: Builder, result: Fake, x: Value, output_size: Any, scale_factors: Any) -> Value:
    def source(i: Expr, old: Size, new: Size, factor: float | None) -> Expr:
        for times in (1, 2, 4, 8):
            if factor in (None, times):
                repeats = new == times * old
            else:
                repeats = times <= 2 and bool(equal(new, times * old))
                repeats = repeats and _ignores_scale(result, times, is_exact=centre > 0)
            if repeats:
                return i // times
        return minimum(cast((cast(i, FLOAT32) + centre) * _step(old, new, factor, FLOAT32), INT32), old - 1)

    def element(index: Index) -> Expr:
        pairs = zip(index[2:], _resized_axes(x, result, scale_factors), strict=True)
        return g.read(x, (*index[:2], *(source(i, *axis) for i, axis in pairs)))

    return g.map(result.shape, result.dtype, element)


def _linear(g: Builder, result: Fake, x: Value, output_size: Any, align_corners: bool, scale_factors: Any) -> Value:
    require(x.dtype.is_float, f"its dtype is {x.stored}")
    resized = _resized_axes(x, result, scale_factors)
    if scale_factors and (result.device.type == "cpu" or all(map(equal, x.sizes, result.shape))):
        # PyTorch then copies along an axis that keeps its size.
        resized = [(old, new, 1 if equal(old, new) else factor) for old, new, factor in resized]

    def element(index: Index, axis: int = 2) -> Expr:
        if axis == len(index):
            return g.read(x, index)
        (old, new, factor), i, half = resized[axis - 2], cast(index[axis], x.dtype), const(0.5, x.dtype)
        times = next((n for n in (2, 4, 8) if new == n * old and factor in (None, n) and not align_corners), 0)
        if align_corners:
            place = i * ratio(old - 1, sizes.maximum(new - 1, 1), x.dtype)
        else:
            place = maximum((i + half) * _step(old, new, factor, x.dtype) - half, const(0, x.dtype))
        low = minimum(cast(place, INT32), old - 1)
        share = place - cast(low, x.dtype)
        if times:  # The same in integers, where the compiler sees that neighbours share their loads.
            parts = maximum(2 * index[axis] + 1 - times, 0)
            low, share = parts // (2 * times), cast(parts % (2 * times), x.dtype) * const(0.5 / times, x.dtype)
        a, b = (element((*index[:axis], at, *index[axis + 1 :]), axis + 1) for at in (low, minimum(low + 1, old - 1)))
        return a * (const(1, x.dtype) - share) + b * share

    return g.map(result.shape, result.dtype, element)


@lowers("upsample_bicubic2d.vec")
def bicubic(g: Builder, result: Fake, x: Value, *_options: Any) -> Value:
    """On a GPU PyTorch copies an image that keeps its size, whatever the scale. Its decomposition serves the rest."""
    require(result.device.type != "cpu" and all(map(equal, x.sizes, result.shape)), "Tilewright has no kernel for it")
    return x


for _rank, _name in enumerate(("linear", "bilinear", "trilinear"), start=1):
    lowers(f"upsample_nearest{_rank}d.vec")(partial(_nearest, 0.0))
    lowers(f"_upsample_nearest_exact{_rank}d.vec")(partial(_nearest, 0.5))
    lowers(f"upsample_{_name}{_rank}d.vec")(_linear)
