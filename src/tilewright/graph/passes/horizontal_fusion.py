"""Horizontal fusion: sibling GEMMs, which share their A, become one call with several Bs.

How the siblings then share tiles and launches is up to `gemm_segments.py` and the template's schedules.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilewright.graph.ir.indexing import axes
from tilewright.graph.ir.nodes import ExternCall, Graph, Map, Node, TemplateCall, Value, source_of
from tilewright.graph.passes.rewriting import is_plain_gemm, live_nodes
from tilewright.ir.expr import Load
from tilewright.ir.simplify import simplify
from tilewright.ir.size import ceil_div, constant, guard, proves
from tilewright.kernels.gemm.dense import MOST_GEMMS
from tilewright.kernels.gemm.grouped import MOST_WEIGHTS, GroupedGemm, starts
from tilewright.kernels.gemm.skinny_heuristics import LARGEST_SKINNY_M
from tilewright.kernels.gemm.template import Gemm

MANY_GEMMS, LARGEST_M = 8, 1280  # So many short GEMMs gain more from one launch than from their epilogues.
MOST_SHARED_N = 8192
Changes: TypeAlias = dict[Node | ExternCall, list[Node]]


def fuse_gemms_horizontally(graph: Graph) -> Graph:
    """Each merged call stands where the first sibling did, after the maps that make the others' Bs."""
    siblings = _Siblings(graph)
    changes: Changes = {}
    for family in siblings.families():
        many = [node for node in family if siblings.weight_of(node) is not None]
        are_many = len(many) >= MANY_GEMMS and many[0].output.stored.itemsize <= 4
        if are_many and guard(many[0].output.sizes[0] <= LARGEST_M):
            share = ceil_div(len(many), ceil_div(len(many), MOST_WEIGHTS))
            for first in range(0, len(many), share):
                changes |= siblings.without_epilogues(many[first : first + share])
        for calls in siblings.launches([node for node in family if node not in changes]):
            changes |= siblings.with_epilogues(calls)
    nodes = dict.fromkeys(each for node in graph.nodes for each in changes.get(node, (node,)))
    return replace(graph, nodes=list(nodes))


def _count_of_a(node: TemplateCall) -> int:
    assert isinstance(node.template, Gemm)
    return node.template.operands_of_a


def _is_best_alone(node: TemplateCall) -> bool:
    """A large GEMM fills the GPU. Alone, it can hide its activation by ping-pong, and its siblings stay grouped."""
    m, n = node.output.sizes[-2:]
    return proves(n > MOST_SHARED_N) and not proves(m <= LARGEST_M)


class _Siblings:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self.definitions = {value: node for node in graph.nodes for value in node.outputs}
        self.calls = {node: k for k, node in enumerate(x for x in graph.nodes if isinstance(x, TemplateCall))}

    def families(self) -> list[list[TemplateCall]]:
        found: dict[Hashable, list[TemplateCall]] = {}
        for node in self.calls:
            if isinstance(node.template, Gemm) and node.template.window is None and not node.further_outputs:
                found.setdefault((node.operands[: _count_of_a(node)], node.template), []).append(node)
        families = [family for family in found.values() if len(family) > 1]
        live = set(live_nodes(self.graph)) if families else set()
        return [[node for node in family if node in live] for family in families]

    def launches(self, family: Sequence[TemplateCall]) -> Iterator[list[TemplateCall]]:
        """The siblings to merge. Those of unequal N gain little unless they are skinny, so they must be neighbours:
        moving one far ahead, such as a residual block's shortcut, would cost it its epilogue."""
        launches: list[list[TemplateCall]] = []
        for node in family:
            for calls in reversed(launches):
                suits = (
                    node.output.sizes == calls[-1].output.sizes
                    or (self.calls[node] == self.calls[calls[-1]] + 1 and not any(map(_is_best_alone, (node, *calls))))
                    or proves(node.output.sizes[-2] <= LARGEST_SKINNY_M)
                )
                if suits and len(calls) < MOST_GEMMS and self._maps_behind(node.operands, calls[0]) is not None:
                    calls.append(node)
                    break
            else:
                launches.append([node])
        return (calls for calls in launches if len(calls) > 1)

    def _maps_behind(self, values: Sequence[Value], leader: Node) -> list[Node] | None:
        """The nodes after `leader` that `values` come from, in order, if all are maps and so can move ahead of it."""
        found: dict[Node, None] = {}
        pending = list(values)
        while pending:
            node = self.definitions.get(pending.pop())
            if node is not None and node not in found and self.positions[node] >= self.positions[leader]:
                if not isinstance(node, Map):
                    return None
                found[node] = None
                pending += node.inputs
        return sorted(found, key=self.positions.__getitem__)

    def with_epilogues(self, calls: Sequence[TemplateCall]) -> Changes:
        leader, *others = calls
        operands = (*leader.operands, *(value for node in others for value in node.operands[_count_of_a(node) :]))
        merged = replace(leader, operands=operands, further_outputs=tuple(node.output for node in others))
        return {leader: [*(self._maps_behind(operands, leader) or ()), merged]} | {node: [] for node in others}

    def weight_of(self, node: TemplateCall) -> Value | None:
        """The row-major weight that B is the whole of."""
        if not is_plain_gemm(node):
            return None
        b, definition = node.operands[1], self.definitions[node.operands[1]]
        body = definition.body if isinstance(definition, Map) else None
        if len(b.sizes) != 2 or not isinstance(body, Load) or body.indices != axes(b.sizes):
            return None
        weight = source_of(body)
        is_plain = weight in self.graph.weights and (weight.sizes, weight.stored) == (b.sizes, node.output.stored)
        return weight if is_plain and self.graph.strides[weight] == (b.sizes[1], 1) else None

    def without_epilogues(self, calls: Sequence[TemplateCall]) -> Changes:
        """Each result becomes a view of one `GroupedGemm`, as when every layer projects the same embedding."""
        leader, weights = calls[0], list(filter(None, map(self.weight_of, calls)))
        merged = TemplateCall.new(leader.output.name, GroupedGemm(), (leader.operands[0], *weights))
        changes: Changes = {}
        for node, first in zip(calls, starts([constant(weight.sizes[0]) for weight in weights]), strict=False):
            row, column = axes(node.output.sizes)
            view = Map(node.output, Load(merged.output, (row, simplify(column + first))))
            changes[node] = [merged, view] if node is leader else [view]
        return changes
