"""Reductions over segments whose ends are data."""

from collections.abc import Sequence

import torch

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.accumulating import COMBINE, REDUCTIONS
from tilewright.graph.ops.gathers import check_indices, clamped
from tilewright.graph.ops.movement import padded_read
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import both, divide, number
from tilewright.graph.ops.scans import scanned
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import ONE, ZERO, Expr, as_expr, binary, cast, const, equal, maximum, select
from tilewright.ir.size import Size, product
from tilewright.kernels.indexed.segments import Segments


def _checked_bounds(g: Builder, offsets: Value, end: Size) -> Value:
    """Each row of `offsets` must ascend, and stay from 0 to `end`."""

    def ascends(i: Index) -> Expr:
        first, last = (g.element(offsets, (i[0], i[1] + k), INT64) for k in (0, 1))
        return both(both(first >= 0, first <= last), last <= end)

    message = f"the offsets of `{g.name}` must ascend, and stay within its input"
    g.check((offsets.sizes[0], offsets.sizes[1] - 1), ascends, message)
    return g.map(offsets.sizes, torch.int64, lambda i: clamped(g.read(offsets, i), end + 1))


@lowers("segment_reduce")
def segment_reduce(
    g: Builder,
    result: Fake,
    x: Value,
    reduce: str,
    lengths: Value | None = None,
    indices: None = None,
    offsets: Value | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Value:
    require(x.dtype.is_float and x.elements, "of its dtype, or its input is empty")
    name, axis = REDUCTIONS[reduce], axis % len(x.sizes)
    batch, length, count = product(x.sizes[:axis]), x.sizes[axis], result.shape[axis]
    if offsets is None:
        assert lengths is not None
        ends = scanned(g, "sum", g.reshape(lengths, (batch, count)), 1, INT64, torch.int64)
        offsets = g.map((batch, count + 1), torch.int64, lambda i: padded_read(g, ends, (i[0], i[1] - 1), 0))
        adds_up = "its lengths add up to those of its input"
        g.check(
            (batch * (not unsafe),),
            lambda i: equal(g.read(ends, (i[0], as_expr(count - 1))), length),
            f"`{g.name}` needs that {adds_up}",
        )
    bounds = _checked_bounds(g, g.reshape(offsets, (batch, count + 1)), length)
    table, rows = (
        g.reshape(x, (batch, length, product(x.sizes[axis + 1 :]))),
        g.map((batch, length), torch.int64, lambda i: i[1]),
    )
    [total] = g.call(Segments(name, x.dtype.as_torch()), table, rows, bounds)

    def element(i: Index) -> Expr:
        found = g.read(total, i) if initial is None else COMBINE[name](g.read(total, i), const(initial, x.dtype))
        terms = cast(g.read(bounds, (i[0], i[1] + 1)) - g.read(bounds, i[:2]), x.dtype)
        return found if reduce != "mean" else divide(found, terms if initial is None else maximum(terms, 1.0))

    return g.reshape(g.map(total.sizes, result.dtype, element), result.shape)


@lowers("embedding_bag")
def embedding_bag(
    g: Builder,
    results: Sequence[Fake],
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> list[Value | None]:
    """`mode` is sum, mean or max. The other results serve only a backward pass, and differ from device to device."""
    result, rows = results[0], weight.sizes[0]
    require(weight.dtype.is_float and len(indices.sizes) == 1, "of its dtype or its indices' axes")
    if not (indices.elements and result.numel()):
        return [g.map(result.shape, result.dtype, lambda _: ZERO), None, None, None]
    check_indices(g, indices, 0, rows)
    g.check((), lambda _: equal(g.element(offsets, [ZERO], INT64), 0), f"the offsets of `{g.name}` must start at 0")
    padding = -1 if padding_idx is None else padding_idx + rows * (padding_idx < 0)

    def offset(i: Index) -> Expr:
        """The last bag ends with the indices, whatever the last offset says."""
        return select(i[1] < result.shape[0], g.element(offsets, i[1:], INT64), cast(indices.elements, INT64))

    def row(i: Index) -> Expr:
        found = clamped(g.read(indices, i[1:]), rows)
        return select(equal(found, padding), -1, found)

    bounds = _checked_bounds(g, g.map((1, result.shape[0] + 1), torch.int64, offset), indices.elements)
    chosen = g.map((1, indices.elements), torch.int64, row)
    weights = [g.reshape(per_sample_weights, chosen.sizes)] if per_sample_weights else []
    template = Segments("max" if mode == 2 else "sum", weight.dtype.as_torch())
    [total] = g.call(template, g.reshape(weight, (1, *weight.sizes)), chosen, bounds, *weights)

    def element(i: Index) -> Expr:
        found = g.read(total, (ZERO, *i))
        if padding_idx is None:
            count = g.read(bounds, (ZERO, i[0] + 1)) - g.read(bounds, (ZERO, i[0]))
        else:
            ones = g.map((1, rows, 1), torch.int32, lambda _: ONE)
            count = g.read(g.call(Segments("sum", torch.int32), ones, chosen, bounds)[0], (ZERO, i[0], ZERO))
        mean = divide(found, cast(maximum(count, 1), found.dtype))
        return (found, mean, select(binary("!=", count, 0), found, number(0, found)))[mode]

    return [g.map(result.shape, result.dtype, element), None, None, None]
