"""Merges the many small products that share one input, as when every layer projects the same embedding."""

from dataclasses import replace

from tilewright.graph.ir.indexing import axes
from tilewright.graph.ir.nodes import ExternCall, Graph, Map, Node, TemplateCall, Value, source_of
from tilewright.graph.passes.layout import is_plain_gemm
from tilewright.ir.expr import Load
from tilewright.ir.simplify import simplify
from tilewright.kernels.core.device import ceil_div
from tilewright.kernels.gemm.grouped import MOST_WEIGHTS, GroupedGemm, starts

FEWEST_GEMMS = 8  # Fewer are better off in a product's own kernel, with their epilogues.
MOST_ROWS = 1280


def fuse_gemms_horizontally(graph: Graph) -> Graph:
    """Afterwards each product that was merged is a view of a `GroupedGemm`."""
    maps = {node.output: node for node in graph.nodes if isinstance(node, Map)}
    families: dict[Value, list[tuple[TemplateCall, Value]]] = {}
    for node in graph.nodes:
        if is_plain_gemm(node) and (weight := _weight_of(node, maps[node.operands[1]], graph)):
            families.setdefault(node.operands[0], []).append((node, weight))
    changes: dict[Node | ExternCall, list[Node]] = {}
    for left, family in families.items():
        if len(family) >= FEWEST_GEMMS:
            share = ceil_div(len(family), ceil_div(len(family), MOST_WEIGHTS))
            for first in range(0, len(family), share):
                changes |= _stacked(left, dict(family[first : first + share]))
    return replace(graph, nodes=[each for node in graph.nodes for each in changes.get(node, (node,))])


def _weight_of(node: TemplateCall, right: Map, graph: Graph) -> Value | None:
    """The row-major weight that a short product's right operand is the whole of."""
    body, sizes = right.body, node.operands[1].sizes
    if (
        len(sizes) != 2
        or node.operands[0].sizes[0] > MOST_ROWS
        or not isinstance(body, Load)
        or body.indices != axes(sizes)
    ):
        return None
    weight = source_of(body)
    is_plain = weight in graph.weights and (weight.sizes, weight.stored) == (sizes, node.operands[0].stored)
    return weight if is_plain and graph.strides[weight] == (sizes[1], 1) else None


def _stacked(left: Value, weights: dict[TemplateCall, Value]) -> dict[Node | ExternCall, list[Node]]:
    *firsts, _ = starts([weight.sizes[0] for weight in weights.values()])
    leader = next(iter(weights))
    stack = TemplateCall.new(leader.output.name, GroupedGemm(), (left, *weights.values()))
    changes: dict[Node | ExternCall, list[Node]] = {}
    for node, first in zip(weights, firsts, strict=True):
        row, column = axes(node.output.sizes)
        view = Map(node.output, Load(stack.output, (row, simplify(column + first))))
        changes[node] = [stack, view] if node is leader else [view]
    return changes
