"""Pooling and other sliding windows, over the last axes of a tensor."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from operator import add, floordiv
from typing import Any

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, rounded
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.movement import padded_read
from tilewright.graph.ops.registry import expect_shape, lowers, require
from tilewright.graph.ops.scalars import both, divide, either, larger, tree, truncated_quotient
from tilewright.ir import expr as ir
from tilewright.ir import size as sizes
from tilewright.ir.dtypes import FLOAT32, INT32, INT64
from tilewright.ir.expr import Expr, all_of, call, cast, const, exprs, maximum, minimum, select
from tilewright.ir.size import Size, ceil_div, divides, is_symbolic

MOST_UNROLLED_TAPS = 25
Term = Callable[[Index, Index], Expr]


def per_axis(values: Size | Sequence[Size], rank: int) -> list[Size]:
    listed = list(values) if isinstance(values, Sequence) else [values]
    return listed * rank if len(listed) == 1 else listed


def _unrolled(size: Sequence[Size]) -> list[Index]:
    """A small window's taps."""
    is_small = not is_symbolic(*size) and sizes.product(size) <= MOST_UNROLLED_TAPS
    return [exprs(tap) for tap in product(*(range(sizes.constant(each)) for each in size))] if is_small else []


def _better(a: tuple[Expr, Expr], b: tuple[Expr, Expr], best: Expr | None = None) -> tuple[Expr, Expr]:
    """Of two elements with their positions. The comparison is the one that finds the maximum anyway."""
    wins = a[0] < (b[0] if best is None else best)
    wins = either(wins, call("isnan", b[0])) if b[0].dtype.is_float else wins
    return select(wins, b[0], a[0]), select(wins, b[1], a[1])


def _over_window(g: Builder, result: Fake, size: Sequence[Size], term: Term, *, sums: bool) -> Callable[[Index], Expr]:
    """The sum or the maximum of `term(index, tap)` over a window. Small windows are written out, and so fuse freely."""
    if taps := _unrolled(size):
        return lambda index: tree(add if sums else larger, [term(index, tap) for tap in taps])
    found = g.reduce("sum" if sums else "max", result.shape, size, term)
    if sums or not found.dtype.is_float:
        return partial(g.read, found)
    has_nan = g.reduce("max", result.shape, size, lambda index, tap: cast(call("isnan", term(index, tap)), INT32))
    return lambda index: select(g.read(has_nan, index) > 0, const(math.nan, found.dtype), g.read(found, index))


def _maxima(
    g: Builder,
    results: Sequence[Fake],
    x: Value,
    size: Sequence[Size],
    source: Callable[[Index, Index], Index],
    *,
    is_padded: bool = False,
) -> list[Value]:
    """The maxima, and if there is a second result, where each lies in its image: the last NaN, or else the first."""
    result, rank, image = results[0], len(size), x.sizes[-len(size) :]

    def term(index: Index, tap: Index) -> Expr:
        return padded_read(g, x, source(index, tap), x.dtype.limits[0])

    found = [g.map(result.shape, result.dtype, _over_window(g, result, size, term, sums=False))]
    if len(results) == 1:
        return found

    # Floats count exactly this far. As integers these would be an index, too long to share the maxima's kernel.
    counter = FLOAT32 if sizes.proves(sizes.product(image) < 2**24) else INT64

    def candidate(index: Index, tap: Index) -> tuple[Expr, Expr]:
        position = indexing.offset(source(index, tap)[-rank:], image)
        return rounded(term(index, tap), x.stored), cast(position, counter)

    def by_tournament(index: Index) -> Expr:
        """Its final is judged by the maximum, and so it joins the maximum's kernel."""
        halves = taps[: len(taps) // 2], taps[len(taps) // 2 :]
        first, second = (tree(_better, [candidate(index, tap) for tap in half]) for half in halves)
        return _better(first, second, g.exact(found[0], index))[1]

    if not is_padded and len(taps := _unrolled(size)) > 1:
        return [*found, g.map(result.shape, results[1].dtype, by_tournament)]

    def priority(index: Index, tap: Index) -> Expr:
        """A NaN's position, or the complement of a maximum's. No other pixel has more."""
        pixel, element = source(index, tap)[-rank:], rounded(term(index, tap), x.stored)
        position, lowest = cast(indexing.offset(pixel, image), counter), cast(-sizes.product(image), counter)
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
    size, steps, pads, gaps = (per_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding, dilation))
    image = x.sizes[-rank:]

    def source(index: Index, tap: Index) -> Index:
        parts = zip(index[-rank:], tap, steps, gaps, pads, strict=True)
        pixel = [i * step + t * gap - pad for i, t, step, gap, pad in parts]
        if set(gaps) == {1}:
            # The nearest pixel inside the image is in the window too, and counting it twice changes no maximum.
            pixel = [minimum(maximum(i, 0), extent - 1) for i, extent in zip(pixel, image, strict=True)]
        return *index[:-rank], *pixel

    return _maxima(g, results, x, size, source, is_padded=set(gaps) != {1})


def _max_pool(rank: int, g: Builder, result: Fake, *args: Any, **options: Any) -> Value:
    return _max_pool_with_indices(rank, g, [result], *args, **options)[0]


def pixels_covered(
    starts: Sequence[Expr], size: Sequence[Size], image: Sequence[Size], margins: Sequence[Size]
) -> Expr:
    """How much of a window lies within the image and its `margins`."""
    parts = zip(starts, size, image, margins, strict=True)
    return ir.product(minimum(i + taps, extent + margin) - maximum(i, -margin) for i, taps, extent, margin in parts)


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
    size, steps, pads = (per_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding))

    def starts(index: Index) -> list[Expr]:
        return [i * step - pad for i, step, pad in zip(index[-rank:], steps, pads, strict=True)]

    def term(index: Index, tap: Index) -> Expr:
        return padded_read(g, x, (*index[:-rank], *map(add, starts(index), tap)), 0)

    def count(index: Index) -> Expr:
        covered = pixels_covered(starts(index), size, x.sizes[-rank:], pads if count_include_pad else [0] * rank)
        return cast(divisor_override or covered, x.dtype)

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


# ---- Windows as columns ----


def _window_counts(image: Sequence[Size], *settings: Sequence[int]) -> list[Size]:
    """`settings` are the window's size, dilation, padding and stride."""
    axes = zip(image, *settings, strict=True)
    return [(extent + 2 * pad - gap * (taps - 1) - 1) // step + 1 for extent, taps, gap, pad, step in axes]


@lowers("im2col")
def unfold(
    g: Builder,
    result: Fake,
    x: Value,
    size: Sequence[int],
    gaps: Sequence[int],
    pads: Sequence[int],
    steps: Sequence[int],
) -> Value:
    def element(index: Index) -> Expr:
        parts = zip(index[-2:], index[-4:-2], steps, gaps, pads, strict=True)
        return padded_read(g, x, (*index[:-4], *(i * step + tap * gap - pad for i, tap, step, gap, pad in parts)), 0)

    shape = (*x.sizes[:-2], *size, *_window_counts(x.sizes[-2:], size, gaps, pads, steps))
    return g.reshape(g.map(shape, result.dtype, element), result.shape)


@lowers("col2im")
def fold(
    g: Builder,
    result: Fake,
    x: Value,
    image: Sequence[Size],
    size: Sequence[int],
    gaps: Sequence[int],
    pads: Sequence[int],
    steps: Sequence[int],
) -> Value:
    """Each pixel sums over the windows that cover it, which needs no atomics."""
    require(x.dtype.is_float, f"its dtype is {x.stored}")
    counts = _window_counts(image, size, gaps, pads, steps)
    expect_shape(x.sizes[-2:], (result.shape[-3] * math.prod(size), sizes.product(counts)))
    columns = g.reshape(x, (*result.shape[:-2], *size, *counts))

    def term(index: Index, back: Index) -> Expr:
        """Of the window that lies `back` so many from the last one that starts at or before the pixel."""
        padded = [i + pad for i, pad in zip(index[-2:], pads, strict=True)]
        windows = [i // step - k for i, step, k in zip(padded, steps, back, strict=True)]
        offsets = [i % step + k * step for i, step, k in zip(padded, steps, back, strict=True)]
        is_tap = all_of(ir.equal(offset % gap, 0) for offset, gap in zip(offsets, gaps, strict=True))
        found = padded_read(g, columns, (*index[:-2], *map(floordiv, offsets, gaps), *windows), 0)
        return select(is_tap, found, const(0, x.dtype))

    covering = [ceil_div(gap * (taps - 1) + 1, step) for taps, gap, step in zip(size, gaps, steps, strict=True)]
    return g.map(result.shape, result.dtype, _over_window(g, result, covering, term, sums=True))


for _rank in (1, 2, 3):
    lowers(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool_with_indices, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    lowers(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_average_pool, _rank))
    lowers(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
