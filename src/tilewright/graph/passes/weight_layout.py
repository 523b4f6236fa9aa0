"""Gathers the copies that make convolution weights channels-last, which every call repeats, into a few launches."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import is_view
from tilewright.graph.ir.nodes import (
    ExternCall,
    Graph,
    Map,
    Node,
    StridedLayout,
    StridedLayouts,
    TemplateCall,
    Value,
    source_of,
)
from tilewright.graph.passes.layout import position
from tilewright.ir.expr import Load
from tilewright.ir.size import constant
from tilewright.kernels.core.view import same_strides
from tilewright.kernels.elementwise.channels_last import ChannelsLast

MOST_WEIGHTS, MOST_BYTES = 24, 32 << 20  # A launch's copies are all in the arena at once.
SHORTEST_RUN, LONGEST_RUN, MOST_TAPS = 16, 64, 128
_BY_FILTER = 0, 2, 1, 3  # The order in memory of a copy that is (groups, taps, filters, channels).


def gather_weight_copies(graph: Graph) -> Graph:
    """Each launch stands where the first of its copies did."""
    launches: list[tuple[int, dict[Map, Value]]] = []
    latest: dict[Hashable, dict[Map, Value]] = {}
    for node in graph.nodes:
        if isinstance(node, Map) and (weight := _transposed_weight(node, graph, graph.layouts)) is not None:
            run = math.gcd(constant(weight.sizes[1]), LONGEST_RUN)
            kind = weight.stored, math.prod(weight.sizes[2:]), run
            if kind not in latest or not _fit_one_launch([*latest[kind].values(), weight]):
                latest[kind] = {}
                launches.append((run, latest[kind]))
            latest[kind][node] = weight
    changes: dict[Node | ExternCall, list[Node]] = {node: [] for _, copies in launches for node in copies}
    layouts = dict(graph.layouts)
    for run, copies in launches:
        outputs = tuple(node.output for node in copies)
        layouts |= {each: StridedLayout(each, indexing.dense_strides(each.sizes, _BY_FILTER)) for each in outputs}
        template = ChannelsLast(run, tuple(each.sizes for each in outputs))
        changes[next(iter(copies))] = [TemplateCall(outputs[0], template, tuple(copies.values()), outputs[1:])]
    return replace(graph, nodes=[each for node in graph.nodes for each in changes.get(node, (node,))], layouts=layouts)


def _fit_one_launch(weights: Sequence[Value]) -> bool:
    return len(weights) <= MOST_WEIGHTS and sum(each.elements * each.stored.itemsize for each in weights) <= MOST_BYTES


def _transposed_weight(node: Map, graph: Graph, layouts: StridedLayouts) -> Value | None:
    """The dense (filters, channels, *taps) weight that `node` is a channels-last copy of, as a convolution's B."""
    body, copy = node.body, node.output
    if not (
        node.constraint in ("matrix", "rows")
        and isinstance(body, Load)
        and is_view(body)
        and body.buffer in graph.weights
    ):
        return None
    weight = source_of(body)
    if (
        len(weight.sizes) < 3
        or len(copy.sizes) != 4
        or (weight.elements, weight.stored) != (copy.elements, copy.stored)
    ):
        return None
    (filters, channels), taps = weight.sizes[:2], math.prod(weight.sizes[2:])
    if channels % SHORTEST_RUN or taps > MOST_TAPS or weight.elements >= 2**30:
        return None
    sizes = filters, taps, channels
    index = indexing.axes(sizes, "w")
    group, row, tap, column = indexing.unflatten(indexing.offset(index, sizes), [copy.sizes[k] for k in _BY_FILTER])
    read = indexing.at(position(body, layouts), copy.sizes, (group, tap, row, column))
    wanted = indexing.offset(index, sizes, (channels * taps, 1, taps))
    is_transposed = indexing.as_strides(read, index) == indexing.as_strides(wanted, index)
    is_dense = same_strides(weight.sizes, layouts[weight].strides, indexing.dense_strides(weight.sizes))
    return weight if is_transposed and is_dense else None
