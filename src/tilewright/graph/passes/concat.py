"""Has the kernels that compute the parts of a concatenation write them straight into it."""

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
    Reduce,
    StridedLayout,
    Value,
    epilogue_results,
    overwritten,
    source_of,
)
from tilewright.graph.passes.layout import position
from tilewright.ir.expr import Binary, Expr, Invariant, Load, Select, Var
from tilewright.ir.size import Size, divides, hint, product, proves
from tilewright.ir.visit import subexpressions

ALIGNMENT = 16
LEAST_FUSED_SHARE = 1 / 4  # Of the elements. For fewer, a producer's strided stores cost more than they save.


def join_in_place(graph: Graph) -> Graph:
    """Cuts a stored map that chooses its source along an axis into a map for each part, which fusion then gives to the
    kernel behind that part. A part that only copies a value which lies as it would is that value, with no map."""
    joiner = _Joiner(graph)
    return replace(graph, nodes=[each for node in graph.nodes for each in joiner.add(node)], layouts=joiner.layouts)


def _cuts(body: Expr) -> dict[Var, set[Size]]:
    """For each axis, the bounds in the tests by which `body` chooses its source."""
    found: dict[Var, set[Size]] = {}
    for expr in subexpressions(body):
        match expr:
            case Select(Binary("<", Var() as axis, Invariant(bound))) if expr.buffers:
                found.setdefault(axis, set()).add(bound)
    return found


class _Joiner:
    """`domains` has the values whose readers can run in their own kernel, with the number of positions in that.

    The values in `movable` may be placed inside a concatenation: none is a result, or is written in place.
    """

    def __init__(self, graph: Graph) -> None:
        self.layouts, self.results = dict(graph.layouts), set(graph.results)
        self.domains: dict[Value, Size] = {}
        self.movable: set[Value] = set()
        pairs = (pair for node in graph.nodes for pair in overwritten(node).items())
        self.overwritten = {self.layouts[each].owner for pair in pairs for each in pair if each}
        self.pinned = {*graph.strides, *graph.wanted, *self.overwritten}

    def add(self, node: Node | ExternCall) -> list[Node | ExternCall]:
        if isinstance(node, Map) and (node.constraint not in ("copy", "saved") or node.output in self.results):
            for axis, bounds in _cuts(node.body).items():
                if (parts := self._parts(node, axis, bounds)) and self._gains(node, list(parts)):
                    return self._joined(node.output, parts)
        if isinstance(node, Reduce):
            self.domains[node.output] = product(node.domain)
        elif isinstance(node, Map) and node.constraint is None and (domain := self._domain(node)) is not None:
            self.domains[node.output] = domain
        self.domains.update({each: each.elements for each in epilogue_results(node)})
        self.movable.update(each for each in node.outputs if each in self.domains and each not in self.pinned)
        return [node]

    def _domain(self, node: Map) -> Size | None:
        """That of a kernel which could compute the map too, for each of its positions or each of its rows."""
        known = ((each, self.domains[each]) for each in node.inputs if each in self.domains)
        return next((domain for each, domain in known if node.output.elements in (each.elements, domain)), None)

    def _is_fusible(self, node: Map) -> bool:
        return self._domain(node) is not None

    def _parts(self, node: Map, axis: Var, bounds: set[Size]) -> dict[Map, Size]:
        """With their offsets."""
        whole, parts = node.output, {}
        number = indexing.axes(whole.sizes).index(axis)
        for start, end in pairwise([0, *sorted(bounds, key=hint), whole.sizes[number]]):
            offset = start * self.layouts[whole].strides[number]
            if not (proves(start < end) and divides(ALIGNMENT, offset * whole.stored.itemsize)):
                return {}
            part = Value.new(whole.name, replaced(whole.sizes, number, end - start), whole.stored)
            own = indexing.axes(part.sizes)
            body = indexing.at(node.body, whole.sizes, replaced(own, number, own[number] + start))
            parts[Map(part, body, inlined=node.inlined)] = offset
        return parts

    def _gains(self, node: Map, parts: list[Map]) -> bool:
        """Whether less is copied, in no more launches."""
        fused = [hint(each.output.elements) for each in parts if self._is_fusible(each)]
        is_worth_it = len(fused) >= len(parts) - 1 and sum(fused) >= LEAST_FUSED_SHARE * hint(node.output.elements)
        return is_worth_it and not self._is_fusible(node)

    def _joined(self, whole: Value, parts: dict[Map, Size]) -> list[Node | ExternCall]:
        maps, offsets = list[Node | ExternCall](), {}
        for part, offset in parts.items():
            layout = StridedLayout(part.output, self.layouts[whole].strides)
            if whole not in self.overwritten and (source := self._copied_as_it_lies(part, layout)):
                self.movable.remove(source)
                offsets[source] = offset
            else:
                maps.append(part)
                self.layouts[part.output], offsets[part.output] = layout, offset
        return [*maps, Joined(whole, offsets)]

    def _copied_as_it_lies(self, part: Map, layout: StridedLayout) -> Value | None:
        body, value = part.body, part.output
        if not (isinstance(body, Load) and is_view(body) and (source := source_of(body)) in self.movable):
            return None
        place = indexing.offset(indexing.axes(value.sizes), value.sizes, layout.strides)
        is_alike = (source.elements, source.stored) == (value.elements, value.stored)
        is_inside = indexing.is_inside(body.indices, source.sizes)
        return source if is_alike and is_inside and indexing.are_equal(place, position(body, self.layouts)) else None
