"""Has GEMMs and other templates write their results straight into the concatenations that they are part of."""

from dataclasses import replace
from itertools import pairwise

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import is_view, replaced
from tilewright.graph.ir.nodes import (
    ExternCall,
    Graph,
    Joined,
    Map,
    Node,
    StridedLayout,
    StridedLayouts,
    Value,
    epilogue_results,
    source_of,
)
from tilewright.ir.expr import Binary, Expr, Invariant, Load, Select
from tilewright.ir.size import Size, divides, hint, proves

ALIGNMENT = 16


def join_in_place(graph: Graph) -> Graph:
    """Turns a stored concatenation into a copy of each part, which fusion then makes an output of the part's kernel."""
    layouts, fusible = dict(graph.layouts), set[Value]()
    nodes: list[Node | ExternCall] = []
    results = set(graph.results)
    for node in graph.nodes:
        is_plain_map = isinstance(node, Map) and node.constraint is None
        is_whole = isinstance(node, Map) and (node.constraint in (None, "whole") or node.output in results)
        if isinstance(node, Map) and is_whole and (parts := _parts(node, layouts, fusible)):
            layouts.update({part.output: StridedLayout(part.output, layouts[node.output].strides) for part in parts})
            nodes += [*parts, Joined(node.output, {part.output: offset for part, offset in parts.items()})]
            continue
        nodes.append(node)
        sizes = {value.elements for value in node.inputs if value in fusible}
        fusible.update(node.outputs if is_plain_map and node.outputs[0].elements in sizes else epilogue_results(node))
    return replace(graph, nodes=nodes, layouts=layouts)


def _cuts(body: Expr) -> set[tuple[Expr, Size]]:
    """The index and the bound in each test by which `body` chooses its source."""
    match body:
        case Select(Binary("<", index, Invariant(bound)), low, high):
            return {(index, bound), *_cuts(low), *_cuts(high)}
    return set()


def _parts(node: Map, layouts: StridedLayouts, fusible: set[Value]) -> dict[Map, Size]:
    whole, index, cuts = node.output, indexing.axes(node.output.sizes), _cuts(node.body)
    tested = {each for each, _ in cuts}
    if len(tested) != 1 or not tested <= set(indexing.variables(index)):
        return {}
    axis, parts = index.index(tested.pop()), {}
    for start, end in pairwise([0, *sorted((bound for _, bound in cuts), key=hint), whole.sizes[axis]]):
        offset = start * layouts[whole].strides[axis]
        if not (proves(start < end) and divides(ALIGNMENT, offset * whole.stored.itemsize)):
            return {}
        part = Value.new(whole.name, replaced(whole.sizes, axis, end - start), whole.stored)
        own = indexing.axes(part.sizes)
        body = indexing.at(node.body, whole.sizes, replaced(own, axis, own[axis] + start))
        if not (isinstance(body, Load) and is_view(body) and source_of(body) in fusible):
            return {}
        if source_of(body).elements != part.elements:
            return {}
        parts[Map(part, body)] = offset
    return parts
