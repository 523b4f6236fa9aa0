"""Moves the start of a sum down columns into a kernel that reduces the same tensor along its rows.

That is a norm's backward, whose weight's and bias's gradients then cost no pass of their own, and nor does that of the
bias before it.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import is_view
from tilewright.graph.ir.nodes import Graph, Map, Value, loads_of, source_of
from tilewright.graph.passes.groups import Group, Partial, placed_in
from tilewright.graph.passes.layout import position
from tilewright.ir.size import hint
from tilewright.kernels.core.device import Machine
from tilewright.kernels.reduction.column_sums import LONGEST_ROW

FARTHEST = 8  # Groups between the two.
FEWEST_ROWS, SHORTEST_ROW, MOST_SUMS = 2048, 128, 4


def fuse_column_sums(groups: Sequence[Group], graph: Graph, machine: Machine) -> list[Group]:
    """Needs groups in the order that they run in. A sum that stood before its new source moves behind it."""
    order = list(groups)
    for group in filter(_is_column_sum, () if machine.is_cpu else groups):
        if group not in order:  # It has become a host.
            continue
        here = order.index(group)
        for there in sorted(
            range(max(here - FARTHEST, 0), min(here + FARTHEST, len(order))), key=lambda k: abs(k - here)
        ):
            host, between = order[there], order[min(here, there) + 1 : max(here, there) + (there > here)]
            if (
                host is not group
                and _is_host(host, group)
                and _may_pass(group, host, between, graph, is_later=there > here)
            ):
                partials = [_partial(group, number, host, graph) for number in range(len(group.statistics))]
                if all(partials):
                    states = {Value.new("partial_states", (1,), each.stored): each for each in partials if each}
                    order[there] = replace(host, partials=host.partials | states)
                    del order[here]
                    order.insert(max(here, there), replace(group, merges=list(states)))
                    break
    return order


def _is_column_sum(group: Group) -> bool:
    are_sums = bool(group.statistics) and all(x.combiner == "sum" and not x.round for x in group.statistics)
    return are_sums and not (group.merges or group.partials) and hint(group.columns) >= FEWEST_ROWS


def _is_host(host: Group, group: Group) -> bool:
    if not host.statistics or host.merges or host.scatters or not isinstance(host.columns, int):
        return False
    is_crosswise = indexing.elements(host.order) == indexing.elements(group.order) == host.columns * group.columns
    has_room = len(host.partials) + len(group.statistics) <= MOST_SUMS
    return is_crosswise and has_room and SHORTEST_ROW <= host.columns <= LONGEST_ROW


def _may_pass(group: Group, host: Group, between: Sequence[Group], graph: Graph, *, is_later: bool) -> bool:
    """Whether the sum's terms can be had where the host stands. It waits for a later host only if nothing reads it."""
    if is_later:
        inputs = (x for each in between for anchor in each.anchors for x in anchor.inputs)
        parts = (part for each in between for part in (*each.epilogues, *each.prologues.values()))
        read = {graph.layouts[x].owner for x in (*inputs, *(x for each in parts for x in each.reads(each.outputs)))}
        return read.isdisjoint(group.outputs) and not any(each.has_effects for each in between)
    read = {graph.layouts[each].owner for each in group.reads(())}
    return all(read.isdisjoint(each.outputs) for each in between)


def _partial(group: Group, number: int, host: Group, graph: Graph) -> Partial | None:
    """If the host has one of the sum's large tensors at hand, and goes along that tensor's contiguous axis."""
    sizes, count = tuple(map(indexing.extent, group.order)), len(group.order) - len(group.column_axes)
    term = indexing.applied(
        group.statistics[number].terms[0], dict(zip(group.order, indexing.axes(sizes), strict=True))
    )
    columns = host.column_axes
    column, row = (indexing.offset(x, [*map(indexing.extent, x)]) for x in (columns, host.order[: -len(columns)]))
    place = (*indexing.unflatten(column, sizes[:count]), *indexing.unflatten(row, sizes[count:]))
    node = Map(Value.new("", sizes, term.dtype.as_torch()), term)
    if (found := placed_in(host, node, graph.layouts, place)) is None:
        return None
    own = loads_of(*(each.value for each in host.members.values()), *(each.terms[0] for each in host.statistics))
    large = [x for x in own if is_view(x) and source_of(x).elements == node.output.elements]
    # In a square tensor a sum along rows is crosswise too, but it would read other elements than the host does.
    alike = ((x, y) for x in large for y in loads_of(found[1].body) if x.buffer is y.buffer)
    is_at_hand = any(indexing.is_same_element(x.indices, y.indices, source_of(x).sizes) for x, y in alike)
    shares = not host.members.keys().isdisjoint(node.inputs) or is_at_hand
    layouts = (indexing.as_strides(position(load, graph.layouts), host.order) for load in large)
    is_along_rows = all(each and each[1][-1] == 1 for each in layouts)
    return Partial("sum", (found[1].body,), "M", node.output.stored) if shares and is_along_rows else None
