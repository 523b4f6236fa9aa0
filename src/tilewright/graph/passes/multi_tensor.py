"""Gathers pointwise groups that do the same work on different tensors, so that they can share launches."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tilewright.graph.ir.builder import is_view
from tilewright.graph.ir.nodes import Graph, Joined, Value, loads_of, source_of
from tilewright.graph.passes.groups import Group
from tilewright.ir.size import is_symbolic

FEWEST_TENSORS = 4


def batch_pointwise(groups: Sequence[Group], graph: Graph) -> list[Group]:
    """Needs groups in the order that they run in. A batch stands where its first did, with the others as its further
    epilogues, so a group joins only a batch that comes after all that it reads."""
    wanted, layouts = set(graph.wanted), graph.layouts
    batches: list[list[Group]] = []
    places: dict[Value, int] = dict.fromkeys((x.output for x in graph.nodes if isinstance(x, Joined)), len(groups))
    alike: dict[Hashable, list[int]] = {}
    for group in groups:
        place = len(batches)
        if _may_move(group, wanted):
            ready = max((places.get(layouts[each].owner, -1) for each in group.reads(group.members)), default=-1)
            others = alike.setdefault((*group.names, *(each.stored for each in group.members)), [])
            place = next((each for each in others if each > ready), place)
            others += [place] * (place == len(batches))
        batches += [[]] * (place == len(batches))
        batches[place].append(group)
        places.update(dict.fromkeys(group.outputs, place))
    if all(len(batch) < FEWEST_TENSORS for batch in batches):
        return list(groups)
    return [replace(first, further_epilogues=others) if others else first for first, *others in batches]


def _may_move(group: Group, wanted: set[Value]) -> bool:
    """What it stores must cost no memory for being stored early: it outlives the call anyway, or is a scalar."""
    if group.anchors or group.statistics or group.scatters or is_symbolic(*(x.elements for x in group.members)):
        return False
    size, loads = next(iter(group.members)).elements, loads_of(*(each.value for each in group.members.values()))
    is_plain = bool(loads) and all(is_view(each) and source_of(each).elements in (1, size) for each in loads)
    return is_plain and (size == 1 or not wanted.isdisjoint(group.members))
