"""Moves a reduction of short rows into the epilogue of the kernel that computes them, with all that it goes on to do.

That is how the norm of each head of q or k and its rotation, or the norm of a pixel's channels, cost no launch.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import is_view
from tilewright.graph.ir.nodes import Graph, Pairs, TemplateCall, Value, loads_of, source_of, values_in
from tilewright.graph.passes.groups import Group, Member, Sequel, result
from tilewright.graph.passes.layout import position
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Call, Expr, Load, Var, call
from tilewright.ir.simplify import simplify
from tilewright.ir.size import divides, product
from tilewright.ir.visit import rewriter, substitute
from tilewright.kernels.core.combiners import COMBINERS
from tilewright.kernels.core.device import Machine

MOST_MATRICES = 2  # That the rows become. Each is held in registers beside the accumulator.


def fuse_row_norms(groups: Sequence[Group], graph: Graph, machine: Machine) -> list[Group]:
    """Needs groups in the order that they run in. A reduction joins the kernel that computes its terms.

    What else it reads from later groups, such as a table of angles, moves ahead of that kernel.
    """
    kept: list[Group] = []
    for group in groups:
        if not (_is_plain_reduction(group) and _try_to_fuse(kept, group, graph, machine)):
            kept.append(group)
    return kept


def _try_to_fuse(kept: list[Group], rows: Group, graph: Graph, machine: Machine) -> bool:
    def read_by(group: Group) -> set[Value]:
        given = (value for anchor in group.anchors for value in anchor.inputs)
        return {graph.layouts[each].owner for each in (*group.reads(group.outputs), *given)}

    terms = {graph.layouts[each].owner for each in values_in(*(x.terms[0] for x in rows.statistics))}
    place = next((k for k in reversed(range(len(kept))) if not terms.isdisjoint(kept[k].outputs)), None)
    if place is None or len(own := read_by(rows).intersection(kept[place].outputs)) != 1:
        return False
    if (fused := _fused(kept[place], own.pop(), rows, graph, machine)) is None:
        return False
    needed, ahead = read_by(rows).difference(kept[place].outputs), list[Group]()
    for group in reversed(kept[place:]):
        if not needed.isdisjoint(group.outputs):
            if group is kept[place] or not _may_move(group):
                return False
            needed |= read_by(group)
            ahead.insert(0, group)
    kept[place:] = [*ahead, fused, *(each for each in kept[place + 1 :] if each not in ahead)]
    return True


def _may_move(group: Group) -> bool:
    """Whether it only computes maps, or stands for no work at all."""
    return not (group.scatters or group.merges) and all(isinstance(each, Pairs) for each in group.anchors)


def row_element(epilogue: Group, source: Value) -> Expr:
    """A 16-bit activation takes the cheap sigmoid, as it would on its way to memory. No store shows that it may."""

    def cheapened(expr: Expr) -> Expr:
        return call("fast_sigmoid", *expr.operands) if isinstance(expr, Call) and expr.name == "sigmoid" else expr

    value = epilogue.members[source].value
    return rewriter(cheapened)(value) if source.stored.itemsize == 2 else value


def _is_plain_reduction(group: Group) -> bool:
    if group.anchors or group.scatters or group.merges or group.partials or not isinstance(group.columns, int):
        return False
    return bool(group.statistics) and all(len(COMBINERS[each.combiner].fields) == 1 for each in group.statistics)


def _flat(order: Sequence[Var]) -> Expr:
    return indexing.offset(order, [indexing.extent(each) for each in order])


def _fused(producer: Group, source: Value, rows: Group, graph: Graph, machine: Machine) -> Group | None:
    epilogues = producer.epilogues
    number = next((k for k, each in enumerate(epilogues) if source in each.members), None)
    if number is None or not producer.anchors or not isinstance(anchor := producer.anchors[0], TemplateCall):
        return None
    epilogue, length = epilogues[number], rows.columns
    assert isinstance(length, int)
    if epilogue.sequel or epilogue.scatters or epilogue.partials:
        return None
    if not anchor.template.takes_row_norms(length, [*map(graph.view, anchor.operands)], machine):
        return None
    # Both must count through the source as it lies, and the rows' axes must make up the kernel's own.
    sizes, ends = anchor.epilogues[number][0].sizes, {1, *accumulate(map(indexing.extent, rows.order), mul)}
    if source.dtype != FLOAT32 or not divides(length, sizes[-1]):  # The rows replace a tile's accumulators.
        return None
    place = indexing.offset(epilogue.members[source].index, source.sizes, graph.layouts[source].strides)
    is_whole = product(sizes) == source.elements == indexing.elements(rows.order)
    if not (is_whole and ends >= {*accumulate(sizes, mul)} and indexing.are_equal(place, _flat(epilogue.order))):
        return None
    if (sequel := _sequel(rows, source, graph)) is None:
        return None
    epilogues[number] = replace(epilogue, sequel=sequel)
    return replace(epilogues[0], further_epilogues=epilogues[1:], names=[*producer.names, *rows.names])


def _sequel(rows: Group, source: Value, graph: Graph) -> Sequel | None:
    """With values of the kernel's own for the loads of `source`, if each stays within its row."""
    terms = [each for statistic in rows.statistics for each in statistic.terms]
    loads = loads_of(*terms, *(each.value for each in rows.members.values()))
    own = [each for each in loads if graph.layouts[source_of(each)].owner is source]
    columns = {load: _column_read(load, rows, graph) for load in own if load.buffer is source}
    found = [each for each in dict.fromkeys(columns.values()) if each is not None]
    if len(columns) < len(own) or any(each is None for each in columns.values()):
        return None
    first = sum(len(each.fields) for each in rows.statistics)
    values: dict[Expr, Expr] = {
        load: result(first + next(k for k, x in enumerate(found) if x is column), load.dtype)
        for load, column in columns.items()
    }
    members = {value: Member(each.index, substitute(each.value, values)) for value, each in rows.members.items()}
    statistics = [replace(x, terms=tuple(substitute(term, values) for term in x.terms)) for x in rows.statistics]
    matrices = {each.value for value, each in members.items() if value.elements == source.elements}
    if len(matrices) > MOST_MATRICES or sorted(statistics, key=lambda each: each.round) != statistics:
        return None
    return Sequel(source, replace(rows, members=members, statistics=statistics), tuple(found))


def _column_read(load: Load, rows: Group, graph: Graph) -> Expr | None:
    """As a function of the one axis of `axes([rows.columns])`."""
    if not (is_view(load) and indexing.is_inside(load.indices, source_of(load).sizes)):
        return None
    inner, [own] = rows.column_axes, indexing.axes([rows.columns])
    column = simplify(position(load, graph.layouts) - _flat(rows.order) + _flat(inner))
    if not (column.variables <= set(inner) and indexing.is_inside([column], [rows.columns])):
        return None
    digits = indexing.unflatten(own, [indexing.extent(each) for each in inner])
    return indexing.applied(column, dict(zip(inner, digits, strict=True)))
