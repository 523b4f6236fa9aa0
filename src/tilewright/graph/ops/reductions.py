"""Sums and their kin, softmax, and the norms. Statistics are float32, and a variance is taken about the mean."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.graph.ir.builder import Builder, converted, replaced, rounded
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Moments, Value, working_type
from tilewright.graph.ops.movement import padded_read
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import divide, either, number
from tilewright.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from tilewright.ir.expr import Expr, call, cast, const, select
from tilewright.kernels.core.device import ceil_div
from tilewright.kernels.reduction.moments import is_small_group
from tilewright.kernels.reduction.rowwise import Combiner

Dims = int | Sequence[int] | None
SCAN_BLOCK = 64


class Along:
    """Reductions of tensors of one shape along `dims`. Their results keep those axes, with size 1."""

    def __init__(self, g: Builder, sizes: Sequence[int], dims: Dims) -> None:
        named = [dims] if isinstance(dims, int) else dims or range(len(sizes))
        self.g, self.dims = g, sorted({dim % len(sizes) for dim in named}) if sizes else []
        self.kept = [1 if axis in self.dims else size for axis, size in enumerate(sizes)]
        self.extents = [sizes[dim] for dim in self.dims]
        self.count = math.prod(self.extents)

    def reduce(self, combiner: Combiner, term: Callable[[Index], Expr]) -> Callable[[Index], Expr]:
        """Gives the reduction of `term` for the row that an index lies in."""

        def of(index: Index, position: Index) -> Expr:
            inner = dict(zip(self.dims, position, strict=True))
            return term(tuple(inner.get(axis, i) for axis, i in enumerate(index)))

        return partial(self.g.read, self.g.reduce(combiner, self.kept, self.extents, of))

    def mean(self, term: Callable[[Index], Expr]) -> Callable[[Index], Expr]:
        """It divides, since a product with the reciprocal would miss the mean of equal values by a rounding."""
        total = self.reduce("sum", term)
        return lambda index: divide(total(index), number(self.count, total(index)))

    def squares(self, x: Callable[[Index], Expr], mean: Callable[[Index], Expr]) -> Callable[[Index], Expr]:
        """The sum of the squared distances from the mean."""
        return self.reduce("sum", lambda index: (x(index) - mean(index)) * (x(index) - mean(index)))

    def finish(self, result: Tensor, element: Callable[[Index], Expr]) -> Value:
        return self.g.reshape(self.g.map(self.kept, result.dtype, element), result.shape)


def _terms(g: Builder, x: Value, result: Tensor) -> Callable[[Index], Expr]:
    """The elements of `x` in the type that sums for `result` are kept in."""
    dtype: DType = working_type(result.dtype) if result.is_floating_point() else INT64
    narrows = result.dtype != x.stored and result.itemsize < 4
    return lambda index: converted(rounded(g.read(x, index), result.dtype) if narrows else g.read(x, index), dtype)


@lowers("sum")
def total(g: Builder, result: Tensor, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    along = Along(g, x.sizes, dim)
    return along.finish(result, along.reduce("sum", _terms(g, x, result)))


@lowers("mean")
def mean(g: Builder, result: Tensor, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    along = Along(g, x.sizes, dim)
    return along.finish(result, along.mean(_terms(g, x, result)))


def _variance(
    root: bool, g: Builder, result: Tensor, x: Value, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> Value:
    along, read = Along(g, x.sizes, dim), partial(g.read, x)
    freedom = along.count - (1 if correction is None else correction)
    require(freedom > 0, "it has no degrees of freedom")
    squares = along.squares(read, along.mean(read))

    def element(index: Index) -> Expr:
        variance = divide(squares(index), const(freedom, x.dtype))
        return call("sqrt", variance) if root else variance

    return along.finish(result, element)


lowers("var.correction")(partial(_variance, False))
lowers("std.correction")(partial(_variance, True))


def _truth(combiner: Combiner, g: Builder, result: Tensor, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    require(dim is None or isinstance(dim, int) or dim, "it reduces no axis")
    along = Along(g, x.sizes, dim)
    found = along.reduce(combiner, lambda index: cast(converted(g.exact(x, index), BOOL), INT32))
    return along.finish(result, found)


lowers("any")(partial(_truth, "max"))
lowers("all")(partial(_truth, "min"))


def _comparable(g: Builder, x: Value, index: Index) -> Expr:
    element = g.exact(x, index)
    return cast(element, INT32) if element.dtype.bits < 32 else element


def _extreme(
    combiner: Combiner, g: Builder, result: Tensor, x: Value, dim: Dims = None, keepdim: bool = False
) -> Value:
    along, read = Along(g, x.sizes, dim), partial(_comparable, g, x)
    best = along.reduce(combiner, read)
    if not x.dtype.is_float:
        return along.finish(result, best)
    has_nan = along.reduce("max", lambda index: cast(call("isnan", read(index)), INT32))
    return along.finish(result, lambda index: select(has_nan(index) > 0, const(math.nan, x.dtype), best(index)))


def _argument(
    combiner: Combiner, g: Builder, result: Tensor, x: Value, dim: Any = None, keepdim: bool = False
) -> Value:
    """The first NaN, or else the first extreme."""
    if dim is None or not x.sizes:
        x, dim = g.reshape(x, (x.elements,)), 0
    along, read = Along(g, x.sizes, dim), partial(_comparable, g, x)
    best, count = along.reduce(combiner, read), along.count

    def rank(index: Index) -> Expr:
        place = cast(index[dim], INT32 if count < 2**30 else INT64)
        reaches = read(index) >= best(index) if combiner == "max" else read(index) <= best(index)
        ranked = select(reaches, place + count, 2 * count)
        return select(call("isnan", read(index)), place, ranked) if x.dtype.is_float else ranked

    first = along.reduce("min", rank)
    return along.finish(result, lambda index: first(index) % count)


def _both(combiner: Combiner, g: Builder, results: Sequence[Tensor], x: Value, dim: int, keepdim: bool = False) -> Any:
    return _extreme(combiner, g, results[0], x, dim), _argument(combiner, g, results[1], x, dim)


_COMBINERS: tuple[Combiner, ...] = ("max", "min")
for _combiner in _COMBINERS:
    lowers(f"a{_combiner}", f"{_combiner}.default")(partial(_extreme, _combiner))
    lowers(f"arg{_combiner}")(partial(_argument, _combiner))
    lowers(f"{_combiner}.dim")(partial(_both, _combiner))


@lowers("cumsum.default")
def cumsum(g: Builder, result: Tensor, x: Value, dim: int, dtype: Any = None) -> Value:
    require(x.sizes, "it has no axes")
    terms = _terms(g, x, result)
    wide = working_type(result.dtype).as_torch() if result.is_floating_point() else torch.int64
    sums = _running_sums(g, g.map(x.sizes, wide, terms), dim)
    return g.map(x.sizes, result.dtype, partial(g.read, sums))


def _running_sums(g: Builder, x: Value, dim: int) -> Value:
    """Each element sums its own block up to itself, and adds the running sum of the blocks before."""
    block = min(x.sizes[dim], SCAN_BLOCK)

    def term(index: Index, number: Expr, position: Index) -> Expr:
        return padded_read(g, x, replaced(index, dim, number * block + position[0]), 0)

    def term_so_far(index: Index, position: Index) -> Expr:
        return select(position[0] <= index[dim] % block, term(index, index[dim] // block, position), const(0, x.dtype))

    own = g.reduce("sum", x.sizes, (block,), term_so_far)
    if block == x.sizes[dim]:
        return own
    sizes = replaced(x.sizes, dim, ceil_div(x.sizes[dim], block))
    before = _running_sums(g, g.reduce("sum", sizes, (block,), lambda i, position: term(i, i[dim], position)), dim)
    return g.map(
        x.sizes, x.stored, lambda i: g.read(own, i) + padded_read(g, before, replaced(i, dim, i[dim] // block - 1), 0)
    )


# ---- Softmax and norms ----


def _softmax(form: str, g: Builder, result: Tensor, x: Value, dim: int, dtype: Any = None) -> Value:
    along, read = Along(g, x.sizes, dim), _terms(g, x, result)
    row_max = along.reduce("max", read)
    row_sum = along.reduce("sum", lambda index: call("exp", read(index) - row_max(index)))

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
    centre = along.mean(read)
    scale = _inverse_root(along, along.squares(read, centre), eps)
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
