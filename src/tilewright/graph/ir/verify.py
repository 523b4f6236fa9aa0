"""Checks the graph IR's invariants, so that a broken pass fails here and not as a wrong result.

It asks a node only for its inputs, outputs and fields, so a new kind needs no case.
"""

from collections.abc import Iterator, Mapping, Set
from dataclasses import fields, is_dataclass

from tilewright.errors import InternalError
from tilewright.graph.ir.indexing import axes, span, variables
from tilewright.graph.ir.nodes import Elementwise, ExternCall, Graph, Map, Node, StridedLayout, Value, values_in
from tilewright.graph.ir.printer import text
from tilewright.ir.expr import Expr
from tilewright.ir.size import example
from tilewright.ir.verify import expression_fault
from tilewright.ir.visit import subexpressions


def verify(graph: Graph) -> None:
    """Each value is defined once and before it is read, each expression is well formed, and each view is in bounds.

    Symbolic views are checked at the traced sizes, since a guard here would make verifying change the plan.
    """
    defined = {*graph.inputs, *graph.weights, *graph.constants}
    for node in graph.nodes:
        for fault in _node_faults(node, defined, graph.layouts):
            raise _invalid(fault, text(node))
        defined.update(node.outputs)
    for fault in _boundary_faults(graph, defined):
        raise _invalid(fault)


def _invalid(fault: str, note: str = "") -> InternalError:
    return InternalError(f"invalid graph IR: {fault}; this is a bug in Tilewright", note=note)


def _node_faults(node: Node | ExternCall, defined: Set[Value], layouts: Mapping[Value, StridedLayout]) -> Iterator[str]:
    for value in node.inputs:
        if (layouts[value].owner if value in layouts else value) not in defined:
            yield f"`{value.name}` is read before it is defined"
    for number, value in enumerate(node.outputs):
        if value in defined or value in node.outputs[:number]:
            yield f"`{value.name}` is defined twice"
    if layouts:
        for value in (*node.inputs, *node.outputs):
            yield from _layout_faults(value, layouts)
    roots = list(_expressions(node))
    yield from filter(None, map(expression_fault, subexpressions(*roots)))
    if isinstance(node, Elementwise):
        own = frozenset(variables(axes(node.domain)))
        yield from (f"`{var.name}` is no axis of the node" for root in roots for var in root.variables - own)
        yield from (f"`{value.name}` is read but is no input" for value in set(values_in(*roots)) - set(node.inputs))


def _expressions(item: object) -> Iterator[Expr]:
    if isinstance(item, Expr):
        yield item
    elif isinstance(item, tuple | list):
        for each in item:
            yield from _expressions(each)
    elif is_dataclass(item) and not isinstance(item, Value | type):
        yield from _expressions([getattr(item, each.name) for each in fields(item)])


def _last_offset(value: Value, layout: StridedLayout) -> int:
    return example(layout.offset + span(value.sizes, layout.strides) - 1)


def _layout_faults(value: Value, layouts: Mapping[Value, StridedLayout]) -> Iterator[str]:
    layout = layouts.get(value)
    if layout is None or len(layout.strides) != len(value.sizes):
        yield f"`{value.name}` lacks a stride for each axis"
    elif (whole := layouts.get(layout.owner)) is None or whole.owner is not layout.owner:
        yield f"`{value.name}` is a view of a value that has no memory of its own"
    elif value.elements and not 0 <= example(layout.offset) <= _last_offset(value, layout) <= _last_offset(
        layout.owner, whole
    ):
        yield f"the view `{value.name}` reaches outside `{layout.owner.name}`"


def _boundary_faults(graph: Graph, defined: Set[Value]) -> Iterator[str]:
    for value in graph.wanted:
        if value not in defined:
            yield f"the result `{value.name}` is never defined"
    given = {*graph.inputs, *graph.weights, *graph.constants}
    saved = {node.output for node in graph.nodes if isinstance(node, Map) and node.constraint == "saved"}
    for value in (*given, *(each for each in graph.results if each not in saved and each not in graph.layouts)):
        if value not in graph.strides or len(graph.strides[value]) != len(value.sizes):
            yield f"`{value.name}` lacks a stride for each axis"
    for old, new in graph.updates.items():
        if old not in given or (old.sizes, old.stored) != (new.sizes, new.stored):
            yield f"`{new.name}` cannot update `{old.name}`"
