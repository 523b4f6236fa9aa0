"""Recurrent layers: a GEMM over the whole sequence for the inputs, and one kernel for all the steps."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.matmul import gemm
from tilewright.graph.ops.movement import concatenate
from tilewright.graph.ops.registry import expect_shape, lowers, require
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import ZERO, Expr, as_expr, select
from tilewright.kernels.recurrent.cells import CELLS, Kind
from tilewright.kernels.recurrent.template import Recurrence


def _layer(
    g: Builder, like: Fake, kind: Kind, x: Value, weights: Sequence[Sequence[Value]], first: Sequence[Value]
) -> tuple[Value, Value, Value]:
    """The outputs and the last two states, of a (length, batch, inputs) `x`. Each direction has its `weights`."""
    (length, batch, inputs), (directions, _, width), gates = x.sizes, first[0].sizes, CELLS[kind][0]
    shapes = (gates * width, inputs), (gates * width, width), (gates * width,), (gates * width,)

    def stacked(number: int) -> Value:
        rows, *columns = shapes[number]
        if number >= len(weights[0]):
            return g.map((directions * rows,), x.stored, lambda _: ZERO)
        for own in weights:
            expect_shape(own[number].sizes, shapes[number])
        return concatenate(g, replace(like, shape=(directions * rows, *columns)), [own[number] for own in weights])

    products, bias = gemm(g, x, stacked(0)), stacked(2)
    from_inputs = g.map(products.sizes, x.stored, lambda i: g.read(products, i) + g.element(bias, i))
    states, carried = g.call(
        Recurrence(kind),
        g.reshape(from_inputs, (length, batch, directions, gates * width)),
        g.reshape(stacked(1), (directions, gates * width, width)),
        g.reshape(stacked(3), (directions, gates * width)),
        first[0],
        first[-1],
    )

    def output(index: Index) -> Expr:
        time, row, direction, unit = index
        return g.read(states, (direction, select(direction < 1, time + 1, length - time), row, unit))

    outputs = g.reshape(
        g.map((length, batch, directions, width), x.stored, output), (length, batch, directions * width)
    )
    return outputs, g.view(states, first[0].sizes, lambda i: (i[0], as_expr(length), *i[1:])), carried


def _require_plain(x: Value, others: Sequence[Value]) -> None:
    require(x.dtype == FLOAT32 and all(each.stored == x.stored for each in others), "of its dtypes")
    require(x.elements, "its input is empty")


def _network(
    kind: Kind,
    g: Builder,
    results: Sequence[Fake],
    x: Value,
    hx: Value | Sequence[Value],
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    first, directions, each = [hx] if isinstance(hx, Value) else hx, 1 + bidirectional, 4 if has_biases else 2
    _require_plain(x, (*first, *params))
    require(not (train and dropout and num_layers > 1), "it has dropout")
    require(len(params) == num_layers * directions * each, "it projects its hidden state")
    x, lasts = g.permute(x, (1, 0, 2)) if batch_first else x, []
    for state in first:
        expect_shape(state.sizes, (num_layers * directions, x.sizes[1], first[0].sizes[2]))
    for start in range(0, num_layers * directions, directions):
        own = [g.view(s, (directions, *s.sizes[1:]), lambda i, k=start: (i[0] + k, *i[1:])) for s in first]  # type: ignore[misc]
        weights = [params[k * each : (k + 1) * each] for k in range(start, start + directions)]
        x, *last = _layer(g, results[0], kind, x, weights, own)
        lasts.append(last)
    states = (concatenate(g, like, [last[k] for last in lasts]) for k, like in enumerate(results[1:]))
    return [g.permute(x, (1, 0, 2)) if batch_first else x, *states]


def _cell(
    kind: Kind,
    g: Builder,
    results: Fake | Sequence[Fake],
    x: Value,
    hx: Value | Sequence[Value],
    w_ih: Value,
    w_hh: Value,
    b_ih: Value | None = None,
    b_hh: Value | None = None,
) -> Value | list[Value]:
    require((b_ih is None) == (b_hh is None), "it has one bias")
    first, weights = [hx] if isinstance(hx, Value) else hx, [each for each in (w_ih, w_hh, b_ih, b_hh) if each]
    likes = [results] if isinstance(results, Fake) else results
    x, *first = (g.reshape(each, (1, *each.sizes)) for each in (x, *first))
    fakes = [replace(like, shape=(1, *like.shape)) for like in (likes[0], *likes)]
    _, *states = _network(kind, g, fakes, x, first, weights, b_ih is not None, 1, 0, False, False, False)
    states = [g.reshape(state, like.shape) for state, like in zip(states, likes, strict=True)]
    return states[0] if isinstance(results, Fake) else states


for _kind in CELLS:
    _name = _kind if _kind in ("lstm", "gru") else f"rnn_{_kind}"
    lowers(f"{_name}.input")(partial(_network, _kind))
    lowers(f"{_name}_cell")(partial(_cell, _kind))
