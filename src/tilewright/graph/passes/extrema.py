"""Keeps a tensor within its own extrema, where fusion would skip a rounding of the one but not of the other."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilewright.graph.ir.builder import rounded
from tilewright.graph.ir.nodes import Elementwise, ExternCall, Graph, Map, Node, Reduce, Value, source_of
from tilewright.ir.expr import Binary, Call, Expr, Load, call
from tilewright.ir.simplify import simplify
from tilewright.ir.size import hint
from tilewright.ir.visit import rewriter
from tilewright.kernels.core.device import Machine

_EXTREMA = ("amax", "amin", "argmax", "argmin")


def round_beside_extrema(graph: Graph, machine: Machine) -> Graph:
    """Needs maps not yet inlined. A node that reads a computed value beside its maximum or minimum reads it rounded.

    An extremum is that of the rounded elements. So `x - x.min()` could otherwise be negative, and its root NaN.
    """
    definitions = {value: node for node in graph.nodes for value in node.outputs}
    bounded: dict[Value, set[Value]] = {}  # For an extremum, and what is computed from it: whose it is.
    nodes: list[Node | ExternCall] = []
    for node in graph.nodes:
        behind = {value for each in node.inputs for value in bounded.get(each, ())}
        if isinstance(node, Reduce) and node.combiner in _EXTREMA and node.field == 0:
            bounded[node.output] = {value for each in node.inputs for value in _operands(each, definitions)}
        elif isinstance(node, Map):
            bounded[node.output] = {each for each in behind if hint(node.output.elements) < hint(each.elements)}
        if isinstance(node, Elementwise) and not behind.isdisjoint(node.inputs):
            node = _reading_rounded(node, behind, machine)
        nodes.append(node)
    return replace(graph, nodes=nodes)


def _operands(value: Value, definitions: Mapping[Value, Node | ExternCall]) -> Iterator[Value]:
    """The value if it is a computed float, and likewise the one of which it is the absolute value."""
    if value in definitions and value.stored.is_floating_point:
        yield value
    match definitions.get(value):
        case Map(body=Call("abs", (Load() as load,))):
            yield from _operands(source_of(load), definitions)


def _reading_rounded(node: Elementwise, values: set[Value], machine: Machine) -> Elementwise:
    """A wide value has no rounding to skip, but a GPU would contract its last product and a subtraction into an FMA."""
    loads = [load for value in values for load in node.loads(value)]

    def exact(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr in loads:
            return rounded(expr, source_of(expr).stored)
        if isinstance(expr, Binary) and expr.op == "-" and not machine.is_cpu and {*expr.operands} & {*loads}:
            return call("ieee_sub_rn", *expr.operands)
        return expr

    return node.rewritten(lambda expr: simplify(rewriter(exact)(expr)))
