"""The gradients of the norms, from the statistics that their forward operators saved."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.reductions import Along
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import ratio
from tilewright.ir.expr import Expr, call, const
from tilewright.ir.size import Size

Element: TypeAlias = Callable[[Index], Expr]


def _wanted(results: Sequence[Fake | None], mask: Sequence[bool], *makers: Callable[[Fake], Value]) -> list[Any]:
    return [make(x) if x and is_wanted else None for x, is_wanted, make in zip(results, mask, makers, strict=True)]


def _summed(g: Builder, x: Value, dims: Sequence[int], term: Element, result: Fake) -> Value:
    if not dims:
        return g.map(result.shape, result.dtype, term)
    along = Along(g, x.sizes, dims)
    return along.finish(result, along.reduce("sum", term))


def _row_norm_backward(
    g: Builder, gradient: Value, x: Value, rank: int, mean: Value | None, scale: Value, weight: Value | None
) -> list[Callable[[Fake], Value]]:
    """Of the input, the weight and the bias. An RMSNorm has no mean."""
    along, rows = Along(g, x.sizes, range(-rank, 0)), range(len(x.sizes) - rank)

    def standard(i: Index) -> Expr:
        return (g.read(x, i) - g.element(mean, i, x.dtype) if mean else g.read(x, i)) * g.element(scale, i, x.dtype)

    def scaled(i: Index) -> Expr:
        return g.read(gradient, i) * g.element(weight, i, x.dtype) if weight else g.read(gradient, i)

    def of_input(result: Fake) -> Value:
        slope, share = along.reduce("sum", lambda i: scaled(i) * standard(i)), ratio(1, along.count, x.dtype)
        total = along.reduce("sum", scaled) if mean else lambda _: const(0, x.dtype)
        return g.map(
            x.sizes,
            result.dtype,
            lambda i: (scaled(i) - (standard(i) * slope(i) + total(i)) * share) * g.element(scale, i, x.dtype),
        )

    of_weight = partial(_summed, g, x, rows, lambda i: g.read(gradient, i) * standard(i))
    return [of_input, of_weight, partial(_summed, g, x, rows, partial(g.read, gradient))]


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    g: Builder,
    results: Sequence[Fake | None],
    gradient: Value,
    x: Value,
    shape: Sequence[Size],
    mean: Value,
    scale: Value,
    weight: Value | None,
    _bias: Value | None,
    mask: Sequence[bool],
) -> list[Any]:
    require(x.elements and gradient.dtype == x.dtype, "its input is empty")
    return _wanted(results, mask, *_row_norm_backward(g, gradient, x, len(shape), mean, scale, weight))


@lowers("_fused_rms_norm_backward")
def rms_norm_backward(
    g: Builder,
    results: Sequence[Fake | None],
    gradient: Value,
    x: Value,
    shape: Sequence[Size],
    scale: Value,
    weight: Value | None,
    mask: Sequence[bool],
) -> list[Any]:
    require(x.elements and gradient.dtype == x.dtype, "its input is empty")
    return _wanted(results, mask, *_row_norm_backward(g, gradient, x, len(shape), None, scale, weight)[:2])


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    g: Builder,
    results: Sequence[Fake | None],
    gradient: Value,
    x: Value,
    weight: Value | None,
    running_mean: Any,
    running_var: Any,
    saved_mean: Any,
    saved_scale: Any,
    train: bool,
    eps: float,
    mask: Sequence[bool],
) -> list[Any]:
    require(x.elements and gradient.dtype == x.dtype, "its input is empty")
    along = Along(g, x.sizes, (0, *range(2, len(x.sizes))))
    # Without cuDNN, a GPU's evaluation saves its statistics too. The running ones may have moved since.
    is_saved = train or (g.machine.device.type == "cuda" and saved_scale is not None and saved_scale.elements != 0)

    def of_channel(value: Value, i: Index) -> Expr:
        return g.element(value, i[1:2], x.dtype)

    def scale(i: Index) -> Expr:
        if is_saved:
            return of_channel(saved_scale, i)
        return call("rsqrt", of_channel(running_var, i) + const(eps, x.dtype))

    def centred(i: Index) -> Expr:
        return g.read(x, i) - of_channel(saved_mean if is_saved else running_mean, i)

    moment = along.reduce("sum", lambda i: g.read(gradient, i) * centred(i))
    total, share = along.reduce("sum", partial(g.read, gradient)), ratio(1, along.count, x.dtype)

    def of_input(i: Index) -> Expr:
        found = g.read(gradient, i)
        found = found - total(i) * share - centred(i) * (moment(i) * share * scale(i) * scale(i)) if train else found
        return found * (scale(i) * of_channel(weight, i) if weight else scale(i))

    return _wanted(
        results,
        mask,
        lambda result: g.map(x.sizes, result.dtype, of_input),
        lambda result: along.finish(result, lambda i: moment(i) * scale(i)),
        lambda result: along.finish(result, total),
    )
