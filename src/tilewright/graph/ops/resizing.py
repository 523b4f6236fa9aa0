"""Resizing, over the last axes of a tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, TypeAlias

from tilewright.graph.ir.builder import Builder, replaced
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import ratio
from tilewright.ir import size as sizes
from tilewright.ir.dtypes import FLOAT32, INT32, DType
from tilewright.ir.expr import Expr, cast, const, maximum, minimum
from tilewright.ir.size import Size, equal

LINEAR_MODES = "linear", "bilinear", "trilinear"
NEAREST_CENTRES = {"nearest": 0.0, "nearest-exact": 0.5}
Taps: TypeAlias = list[tuple[Expr, Expr | None]]  # The old positions that a new one reads, with any weights.


@dataclass(frozen=True)
class ResizedAxis:
    """One of an image. It is known to grow exactly so many `times`, unless that is 0."""

    old: Size
    new: Size
    times: int
    taps: Callable[[Expr], Taps]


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


def _nearest_axis(result: Fake, centre: float, old: Size, new: Size, factor: float | None) -> ResizedAxis:
    for times in (1, 2, 4, 8):
        if factor in (None, times):
            repeats = new == times * old
        else:
            repeats = times <= 2 and bool(equal(new, times * old))
            repeats = repeats and _ignores_scale(result, times, is_exact=centre > 0)
        if repeats:
            return ResizedAxis(old, new, times, lambda i: [(i // times, None)])  # noqa: B023

    def taps(i: Expr) -> Taps:
        return [(minimum(cast((cast(i, FLOAT32) + centre) * _step(old, new, factor, FLOAT32), INT32), old - 1), None)]

    return ResizedAxis(old, new, 0, taps)


def _linear_axis(dtype: DType, align_corners: bool, old: Size, new: Size, factor: float | None) -> ResizedAxis:
    times = next((n for n in (2, 4, 8) if new == n * old and factor in (None, n) and not align_corners), 0)

    def taps(position: Expr) -> Taps:
        i, half = cast(position, dtype), const(0.5, dtype)
        if align_corners:
            place = i * ratio(old - 1, sizes.maximum(new - 1, 1), dtype)
        else:
            place = maximum((i + half) * _step(old, new, factor, dtype) - half, const(0, dtype))
        low = minimum(cast(place, INT32), old - 1)
        share = place - cast(low, dtype)
        if times:  # The same in integers, where the compiler sees that neighbours share their loads.
            parts = maximum(2 * position + 1 - times, 0)
            low, share = parts // (2 * times), cast(parts % (2 * times), dtype) * const(0.5 / times, dtype)
        return [(low, const(1, dtype) - share), (minimum(low + 1, old - 1), share)]

    return ResizedAxis(old, new, times, taps)


def resized_axes(
    shape: Sequence[Size], result: Fake, dtype: DType, mode: str, align_corners: bool, factors: Sequence[float] | None
) -> list[ResizedAxis]:
    """As PyTorch's kernel for the result's device resizes a tensor of that `shape`. It computes in `dtype`."""
    scales: Sequence[float | None] = [*(factors or ())] or [None] * (len(shape) - 2)
    axes = list(zip(shape[2:], result.shape[2:], scales, strict=True))
    if mode in NEAREST_CENTRES:
        return [_nearest_axis(result, NEAREST_CENTRES[mode], *each) for each in axes]
    require(dtype.is_float, f"its dtype is {result.dtype}")
    if factors and (result.device.type == "cpu" or all(map(equal, shape, result.shape))):
        # PyTorch then copies along an axis that keeps its size.
        axes = [(old, new, 1 if equal(old, new) else factor) for old, new, factor in axes]
    return [_linear_axis(dtype, align_corners, *each) for each in axes]


def resized(g: Builder, result: Fake, x: Value, mode: str, align_corners: bool, factors: Any) -> Value:
    axes = resized_axes(x.sizes, result, x.dtype, mode, align_corners, factors)

    def element(index: Index, axis: int = 2) -> Expr:
        if axis == len(index):
            return g.read(x, index)
        taps = axes[axis - 2].taps(index[axis])
        found = ((element(replaced(index, axis, at), axis + 1), weight) for at, weight in taps)
        return reduce(add, (each if weight is None else each * weight for each, weight in found))

    return g.map(result.shape, result.dtype, element)


def _nearest(mode: str, g: Builder, result: Fake, x: Value, output_size: Any, scale_factors: Any) -> Value:
    return resized(g, result, x, mode, False, scale_factors)


def _linear(g: Builder, result: Fake, x: Value, output_size: Any, align_corners: bool, scale_factors: Any) -> Value:
    return resized(g, result, x, "linear", align_corners, scale_factors)


@lowers("upsample_bicubic2d.vec")
def bicubic(g: Builder, result: Fake, x: Value, *_options: Any) -> Value:
    """On a GPU PyTorch copies an image that keeps its size, whatever the scale. Its decomposition serves the rest."""
    require(result.device.type != "cpu" and all(map(equal, x.sizes, result.shape)), "Tilewright has no kernel for it")
    return x


for _rank, _name in enumerate(LINEAR_MODES, start=1):
    lowers(f"upsample_nearest{_rank}d.vec")(partial(_nearest, "nearest"))
    lowers(f"_upsample_nearest_exact{_rank}d.vec")(partial(_nearest, "nearest-exact"))
    lowers(f"upsample_{_name}{_rank}d.vec")(_linear)
