"""Takes apart a GEMM whose weight stacks several projections, as a fused QKV does, so that each gets its epilogue."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import is_view, replaced
from tilewright.graph.ir.nodes import (
    Elementwise,
    ExternCall,
    Graph,
    Map,
    Node,
    Reduce,
    Scatter,
    TemplateCall,
    Value,
    source_of,
    types_of,
)
from tilewright.graph.passes.rewriting import live_nodes
from tilewright.ir.expr import Expr, Load
from tilewright.ir.simplify import bounds, simplify
from tilewright.ir.size import constant, product
from tilewright.ir.visit import rewriter
from tilewright.kernels.core.device import Machine
from tilewright.kernels.gemm.template import Gemm

MOST_PROJECTIONS, LEAST_COLUMNS = 6, 32
LONGEST_CHAIN = 2  # A norm may widen its terms and square them, before it adds them.
Readers: TypeAlias = Mapping[Value, Sequence[Node | ExternCall]]


def split_stacked_projections(graph: Graph, machine: Machine) -> Graph:
    """The call gets a B for each range of columns that is read apart, as sibling GEMMs have.

    Only a row norm gains from that, since it needs a result of its own. `gemm_segments.py` serves the other readers.
    """
    readers, nodes = defaultdict[Value, list[Node | ExternCall]](list), live_nodes(graph)
    for node in nodes:
        for value in node.inputs:
            readers[value].append(node)
    definitions, split = {value: node for node in nodes for value in node.outputs}, _Split()
    for node in nodes:
        if isinstance(node, TemplateCall) and _has_one_b(node) and isinstance(b := definitions[node.operands[-1]], Map):
            maps = _maps_after(node.output, readers)
            last = maps[-1].output if maps else node.output
            lengths = _row_lengths(last, readers, LONGEST_CHAIN)
            has_norm = any(node.template.takes_row_norms(x, types_of(node.operands), machine) for x in lengths)
            if has_norm and {node.output, *(x.output for x in maps)}.isdisjoint(graph.wanted):
                split.plan(node, b, maps, _cuts(last, readers[last]))
    return replace(graph, nodes=[each for node in nodes for each in split.nodes_for(node)]) if split.pieces else graph


def _has_one_b(node: TemplateCall) -> bool:
    """Whether it is a GEMM whose last operand is all of B: one matrix, with a constant N."""
    gemm, operands = node.template, node.operands
    is_plain = isinstance(gemm, Gemm) and gemm.window is None and len(operands) == gemm.operands_of_a + 1
    return is_plain and len(operands[-1].sizes) == 2 and isinstance(operands[-1].sizes[0], int)


def _maps_after(value: Value, readers: Readers) -> list[Map]:
    """The maps that alone read it, one after another and column by column, as the sum with a bias does."""
    match readers[value]:
        case [Map(output, constraint=None) as node] if output.sizes[-1:] == value.sizes[-1:]:
            column = indexing.axes(output.sizes)[-1]
            if all(is_view(load) and load.indices[-1] is column for load in node.loads(value)):
                return [node, *_maps_after(output, readers)]
    return []


def _row_lengths(value: Value, readers: Readers, depth: int) -> Iterator[int]:
    """Those of the reductions that read it, through so many maps."""
    for node in readers[value]:
        if isinstance(node, Reduce) and isinstance(length := product(node.extents), int):
            yield length
        elif isinstance(node, Map) and depth:
            yield from _row_lengths(node.output, readers, depth - 1)


def _cuts(value: Value, readers: Sequence[Node | ExternCall]) -> list[int]:
    """The starts of the ranges of columns that no load reaches across, and the end of the last."""
    spans = []
    for node in readers:
        if not isinstance(node, Elementwise) or (isinstance(node, Scatter) and node.base is value):
            return []
        for load in node.loads(value):
            if not (is_view(load) and indexing.is_inside(load.indices, value.sizes)):
                return []
            spans.append(bounds(load.indices[-1]))
    starts = {int(low) for low, _ in spans if low % LEAST_COLUMNS == 0}
    cuts = (x for x in {0, *starts} if not any(low < x <= high for low, high in spans))
    return [*sorted(cuts), constant(value.sizes[-1])]


class _Split:
    """`pieces` has each value that is cut, by the first column of each piece."""

    def __init__(self) -> None:
        self.pieces: dict[Value, dict[int, Value]] = {}
        self.calls: dict[Node, list[Node]] = {}

    def plan(self, call: TemplateCall, b: Map, maps: Sequence[Map], cuts: Sequence[int]) -> None:
        ranges = list(pairwise(cuts))
        if not 1 < len(ranges) <= MOST_PROJECTIONS:
            return
        bs = [_narrowed(b, _piece(b.output, 0, end - start), 0, start) for start, end in ranges]
        merged = TemplateCall.new(call.output.name, call.template, (*call.operands[:-1], *(x.output for x in bs)))
        self.calls[call] = [*bs, merged]
        self.pieces[call.output] = dict(zip(cuts, merged.outputs, strict=False))
        for node in maps:
            self.pieces[node.output] = {start: _piece(node.output, -1, end - start) for start, end in ranges}

    def nodes_for(self, node: Node | ExternCall) -> Sequence[Node | ExternCall]:
        found: Sequence[Node | ExternCall] = [node]
        if isinstance(node, TemplateCall):
            found = self.calls.get(node, found)
        elif isinstance(node, Map) and node.output in self.pieces:
            found = [_narrowed(node, piece, -1, start) for start, piece in self.pieces[node.output].items()]
        return [
            x.rewritten(rewriter(self._moved)) if isinstance(x, Elementwise) and self.pieces.keys() & x.inputs else x
            for x in found
        ]

    def _moved(self, expr: Expr) -> Expr:
        if not (isinstance(expr, Load) and (pieces := self.pieces.get(source_of(expr)))):
            return expr
        start = max(each for each in pieces if each <= bounds(expr.indices[-1])[0])
        return Load(pieces[start], (*expr.indices[:-1], simplify(expr.indices[-1] - start)))


def _piece(value: Value, axis: int, length: int) -> Value:
    return Value.new(value.name, replaced(value.sizes, axis, length), value.stored)


def _narrowed(node: Map, piece: Value, axis: int, start: int) -> Map:
    index = indexing.axes(piece.sizes)
    return replace(
        node, output=piece, body=indexing.at(node.body, node.domain, replaced(index, axis, index[axis] + start))
    )
