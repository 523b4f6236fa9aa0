"""Asks PyTorch's generator once for many draws, since each call of the host cuts a CUDA graph in two."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from tilewright.graph.ir.indexing import axes
from tilewright.graph.ir.nodes import ExternCall, Graph, Map, Node
from tilewright.graph.ops.random_numbers import Reservation, reserve
from tilewright.ir.expr import Load, as_expr


def _merged(calls: list[ExternCall], reservation: Reservation) -> Iterator[Node | ExternCall]:
    yield (joint := reserve(reservation.device, [call.sizes[0] for call in calls]))
    for number, call in enumerate(calls):
        [state] = call.outputs
        yield Map(state, Load(joint.outputs[0], (as_expr(number), axes(state.sizes)[1])))


def merge_reservations(graph: Graph) -> Graph:
    """Joins the reservations that no other effect comes between, and puts them right after the effect before."""
    effects = [node for node in graph.nodes if isinstance(node, ExternCall) and node.effect]
    after: dict[Node | ExternCall | None, list[Node | ExternCall]] = {}
    moved, previous = set[Node | ExternCall](), None
    for function, run in groupby(effects, key=lambda call: call.function):
        calls = list(run)
        if isinstance(function, Reservation):
            after[previous] = list(_merged(calls, function))
            moved.update(calls)
        previous = calls[-1]
    rest = (each for node in graph.nodes if node not in moved for each in (node, *after.get(node, ())))
    return replace(graph, nodes=[*after.get(None, ()), *rest])
