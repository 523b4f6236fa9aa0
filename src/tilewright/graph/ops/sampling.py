"""`grid_sample`, in images and volumes."""

from functools import partial
from itertools import product
from operator import add, mul

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.movement import padded_read
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import larger, number, ratio, smaller, tree
from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import Expr, call, cast, const, select
from tilewright.ir.size import Size, maximum

_BILINEAR, _NEAREST, _BICUBIC = _ZEROS, _BORDER, _REFLECTION = range(3)  # ATen's numbers.
_CUBIC = -0.75  # The free parameter of Keys's cubic convolution, as PyTorch sets it.


def _padded(size: Size, padding: int, corners: bool, place: Expr) -> Expr:
    """Where a place outside the axis is read. Beyond the first pixel outside, zeros are all the same."""
    if padding == _REFLECTION:
        edge, span = number(0 if corners else -0.5, place), number(maximum(size - corners, 1), place)
        place = span - call("abs", call("fmod", call("abs", place - edge), span + span) - span) + edge
    first, last = (-2, size) if padding == _ZEROS else (0, size - 1)
    return smaller(larger(place, number(first, place)), number(last, place))


def _pixel(whole: Expr) -> Expr:
    return cast(select(call("isnan", whole), number(0, whole), whole), INT32)


def _cubic_weight(distance: Expr, *, is_near: bool) -> Expr:
    coefficients = (_CUBIC + 2, -_CUBIC - 3, 0, 1) if is_near else (_CUBIC, -5 * _CUBIC, 8 * _CUBIC, -4 * _CUBIC)
    a, b, c, d = (number(each, distance) for each in coefficients)
    return ((a * distance + b) * distance + c) * distance + d


@lowers("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(g: Builder, result: Fake, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    require(x.stored == grid.stored, "its dtypes differ")

    def neighbours(coordinate: Expr, size: Size) -> list[tuple[Expr, Expr]]:
        """The pixels around a coordinate from -1 to 1, each with its weight."""
        padded, one = partial(_padded, size, padding, corners), number(1, coordinate)
        place = (coordinate + one) * ratio(size - corners, 2, one.dtype) - number(0 if corners else 0.5, one)
        if mode == _NEAREST:
            return [(_pixel(call("nearbyint", padded(place))), one)]
        place = padded(place) if mode == _BILINEAR else place
        low = call("floor", place)
        if mode == _BILINEAR:
            return [(_pixel(low), low + one - place), (_pixel(low) + 1, place - low)]
        taps = {k: low + number(k, one) for k in range(-1, 3)}
        return [
            (_pixel(padded(at)), _cubic_weight(call("abs", place - at), is_near=k in (0, 1))) for k, at in taps.items()
        ]

    def element(index: Index) -> Expr:
        n, channel, *position = index
        axes = [neighbours(g.exact(grid, (n, *position, const(k))), x.sizes[-1 - k]) for k in range(len(position))]
        taps = (zip(*tap, strict=True) for tap in product(*reversed(axes)))
        terms: list[Expr] = [padded_read(g, x, (n, channel, *at), 0) * tree(mul, weights) for at, weights in taps]
        return tree(add, terms)

    return g.map(result.shape, result.dtype, element)
