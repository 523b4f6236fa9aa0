"""Pooling and resizing, over the last axes of a tensor."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from operator import add
from typing import Any

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, rounded
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.movement import padded_read
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import both, divide, larger, ratio, tree, truncated_quotient
from tilewright.ir import expr as ir
from tilewright.ir import size as sizes
from tilewright.ir.dtypes import FLOAT32, INT32, INT64, DType
from tilewright.ir.expr import Expr, all_of, call, cast, const, exprs, maximum, minimum, select
from tilewright.ir.size import Size, ceil_div, divides, equal, is_symbolic

MOST_UNROLLED_TAPS = 25
Term = Callable[[Index, Index], Expr]


def _per_axis(values: Size | Sequence[Size], rank: int) -> list[Size]:
    listed = list(values) if isinstance(values, Sequence) else [values]
    return listed * rank if len(listed) == 1 else listed


def _over_window(g: Builder, result: Fake, size: Sequence[Size], term: Term, *, sums: bool) -> Callable[[Index], Expr]:
    """The sum or the maximum of `term(index, tap)` over a window. Small windows are written out, and so fuse freely."""
    if not is_symbolic(*size) and sizes.product(size) <= MOST_UNROLLED_TAPS:
        taps = [exprs(tap) for tap in product(*(range(sizes.constant(each)) for each in size))]
        return lambda index: tree(add if sums else larger, [term(index, tap) for tap in taps])
    found = g.reduce("sum" if sums else "max", result.shape, size, term)
    if sums or not found.dtype.is_float:
        return partial(g.read, found)
    has_nan = g.reduce("max", result.shape, size, lambda index, tap: cast(call("isnan", term(index, tap)), INT32))
    return lambda index: select(g.read(has_nan, index) > 0, const(math.nan, found.dtype), g.read(found, index))


def _maxima(
    g: Builder, results: Sequence[Fake], x: Value, size: Sequence[Size], source: Callable[[Index, Index], Index]
) -> list[Value]:
    """The maxima, and if there is a second result, where each lies in its image: the last NaN, or else the first."""
    result, rank, image = results[0], len(size), x.sizes[-len(size) :]

    def term(index: Index, tap: Index) -> Expr:
        return padded_read(g, x, source(index, tap), x.dtype.limits[0])

    found = [g.map(result.shape, result.dtype, _over_window(g, result, size, term, sums=False))]
    if len(results) == 1:
        return found

    def priority(index: Index, tap: Index) -> Expr:
        """A NaN's position, or the complement of a maximum's. No other pixel has more."""
        pixel, element = source(index, tap)[-rank:], rounded(term(index, tap), x.stored)
        position, lowest = cast(indexing.offset(pixel, image), INT64), cast(-sizes.product(image), INT64)
        is_inside = all_of(both(i >= 0, i < extent) for i, extent in zip(pixel, image, strict=True))
        ranked = select(both(is_inside, element >= g.exact(found[0], index)), -1 - position, lowest)
        return select(call("isnan", element), position, ranked) if x.dtype.is_float else ranked

    winner = _over_window(g, result, size, priority, sums=False)
    return [*found, g.map(result.shape, results[1].dtype, lambda i: maximum(winner(i), -1 - winner(i)))]


def _max_pool_with_indices(
    rank: int,
    g: Builder,
    results: Sequence[Fake],
    x: Value,
    kernel_size: Sequence[Size],
    stride: Sequence[Size] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[Value]:
    size, steps, pads, gaps = (
        _per_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding, dilation)
    )
    image = x.sizes[-rank:]

    def source(index: Index, tap: Index) -> Index:
        parts = zip(index[-rank:], tap, steps, gaps, pads, strict=True)
        pixel = [i * step + t * gap - pad for i, t, step, gap, pad in parts]
        if set(gaps) == {1}:
            # The nearest pixel inside the image is in the window too, and counting it twice changes no maximum.
            pixel = [minimum(maximum(i, 0), extent - 1) for i, extent in zip(pixel, image, strict=True)]
        return *index[:-rank], *pixel

    return _maxima(g, results, x, size, source)


def _max_pool(rank: int, g: Builder, result: Fake, *args: Any, **options: Any) -> Value:
    return _max_pool_with_indices(rank, g, [result], *args, **options)[0]


def _average_pool(
    rank: int,
    g: Builder,
    result: Fake,
    x: Value,
    kernel_size: Sequence[Size],
    stride: Sequence[Size] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    size, steps, pads = (_per_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding))

    def starts(index: Index) -> list[Expr]:
        return [i * step - pad for i, step, pad in zip(index[-rank:], steps, pads, strict=True)]

    def term(index: Index, tap: Index) -> Expr:
        return padded_read(g, x, (*index[:-rank], *map(add, starts(index), tap)), 0)

    def count(index: Index) -> Expr:
        margins = pads if count_include_pad else [0] * rank
        parts = zip(starts(index), size, x.sizes[-rank:], margins, strict=True)
        covered = (minimum(i + taps, extent + margin) - maximum(i, -margin) for i, taps, extent, margin in parts)
        return cast(divisor_override or ir.product(covered), x.dtype)

    total = _over_window(g, result, size, term, sums=True)
    quotient = divide if x.dtype.is_float else truncated_quotient
    return g.map(result.shape, result.dtype, lambda index: quotient(total(index), count(index)))


class _AdaptiveWindows:
    """`size` is that of the largest."""

    def __init__(self, rank: int, x: Value, result: Fake) -> None:
        require(x.elements, "its input is empty")
        self.rank, self.extents = rank, list(zip(x.sizes[-rank:], result.shape[-rank:], strict=True))
        self.are_even = all(divides(new, old) for old, new in self.extents)
        self.size = [old // new if self.are_even else ceil_div(old, new) + 1 for old, new in self.extents]

    def at(self, index: Index) -> list[tuple[Expr, Expr]]:
        """The start and the length along each axis."""
        pairs = zip(index[-self.rank :], self.extents, strict=True)
        return [(i * old // new, ir.ceildiv((i + 1) * old, new) - i * old // new) for i, (old, new) in pairs]


def _adaptive_max_pool(rank: int, g: Builder, results: Sequence[Fake], x: Value, output_size: Any) -> list[Value]:
    windows = _AdaptiveWindows(rank, x, results[0])
    if windows.are_even:
        return _max_pool_with_indices(rank, g, results, x, windows.size)

    def source(index: Index, tap: Index) -> Index:
        pairs = zip(windows.at(index), tap, strict=True)
        return *index[:-rank], *(start + minimum(t, length - 1) for (start, length), t in pairs)

    return _maxima(g, results, x, windows.size, source)


def _adaptive_average_pool(rank: int, g: Builder, result: Fake, x: Value, output_size: Any) -> Value:
    if (windows := _AdaptiveWindows(rank, x, result)).are_even:
        return _average_pool(rank, g, result, x, windows.size)

    def term(index: Index, tap: Index) -> Expr:
        starts, lengths = zip(*windows.at(index), strict=True)
        inside = all_of(t < length for t, length in zip(tap, lengths, strict=True))
        return select(inside, g.read(x, (*index[:-rank], *map(add, starts, tap))), const(0, x.dtype))

    def count(index: Index) -> Expr:
        return cast(ir.product(length for _, length in windows.at(index)), x.dtype)

    total = _over_window(g, result, windows.size, term, sums=True)
    return g.map(result.shape, result.dtype, lambda index: divide(total(index), count(index)))


# ---- Resizing ----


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
    lowers(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool_with_indices, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    lowers(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_average_pool, _rank))
    lowers(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
    lowers(f"upsample_nearest{_rank}d.vec")(partial(_nearest, 0.0))
    lowers(f"_upsample_nearest_exact{_rank}d.vec")(partial(_nearest, 0.5))
    lowers(f"upsample_{_name}{_rank}d.vec")(_linear)
