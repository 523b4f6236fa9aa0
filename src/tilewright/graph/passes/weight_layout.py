"""Gathers the copies that make convolution weights channels-last, which every call repeats, into a few launches."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from torch import Tensor

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import is_view
from tilewright.graph.ir.nodes import ExternCall, Graph, Map, Node, StridedLayouts, Value, source_of
from tilewright.graph.passes.layout import position
from tilewright.ir.expr import Load
from tilewright.kernels.core.launch import Queue
from tilewright.kernels.elementwise.channels_last import run_channels_last

MOST_WEIGHTS, MOST_BYTES = 24, 32 << 20  # A launch's copies are all in the arena at once.
SHORTEST_RUN, LONGEST_RUN, MOST_TAPS = 16, 64, 128


@dataclass(eq=False)
class ChannelsLast(Node):
    """`copies` maps each output to its weight. See `kernels.elementwise.channels_last.run_channels_last`."""

    copies: dict[Value, Value]
    run: int

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple(self.copies)

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(self.copies.values())

    def has_room_for(self, weight: Value) -> bool:
        size = sum(each.elements for each in (*self.inputs, weight)) * weight.stored.itemsize
        return len(self.copies) < MOST_WEIGHTS and size <= MOST_BYTES

    def emit(self, queue: Queue, tensor: Callable[[Value], Tensor]) -> None:
        weights = [tensor(each).flatten(2) for each in self.inputs]
        outputs = [tensor(value).view(each.mT.shape) for value, each in zip(self.outputs, weights, strict=True)]
        run_channels_last(queue, weights, outputs, self.run)


def gather_weight_copies(graph: Graph, layouts: StridedLayouts) -> Graph:
    """Each launch stands where the first of its copies did."""
    nodes: list[Node | ExternCall] = []
    latest: dict[Hashable, ChannelsLast] = {}
    for node in graph.nodes:
        if not isinstance(node, Map) or (weight := _transposed_weight(node, graph, layouts)) is None:
            nodes.append(node)
            continue
        run = math.gcd(weight.sizes[1], LONGEST_RUN)
        kind = weight.stored, math.prod(weight.sizes[2:]), run
        if kind not in latest or not latest[kind].has_room_for(weight):
            latest[kind] = ChannelsLast(node.output, {}, run)
            nodes.append(latest[kind])
        latest[kind].copies[node.output] = weight
    return replace(graph, nodes=nodes)


def _is_dense(value: Value, layouts: StridedLayouts) -> bool:
    pairs = zip(value.sizes, layouts[value].strides, indexing.dense_strides(value.sizes), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in pairs)


def _transposed_weight(node: Map, graph: Graph, layouts: StridedLayouts) -> Value | None:
    """The dense (filters, channels, *taps) weight that `node` is a dense, channels-last copy of."""
    body, copy = node.body, node.output
    if not (node.constraint == "matrix" and isinstance(body, Load) and is_view(body) and body.buffer in graph.weights):
        return None
    weight = source_of(body)
    if len(weight.sizes) < 3 or (weight.elements, weight.stored) != (copy.elements, copy.stored):
        return None
    (filters, channels), taps = weight.sizes[:2], math.prod(weight.sizes[2:])
    if channels % SHORTEST_RUN or taps > MOST_TAPS or weight.elements >= 2**30:
        return None
    sizes = filters, taps, channels
    index = indexing.axes(sizes, "w")
    read = indexing.at(
        position(body, layouts), copy.sizes, indexing.unflatten(indexing.offset(index, sizes), copy.sizes)
    )
    wanted = indexing.offset(index, sizes, (channels * taps, 1, taps))
    is_transposed = indexing.as_strides(read, index) == indexing.as_strides(wanted, index)
    return weight if is_transposed and _is_dense(weight, layouts) and _is_dense(copy, layouts) else None
