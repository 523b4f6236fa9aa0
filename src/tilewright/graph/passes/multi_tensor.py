"""Gathers groups that do the same work on different tensors, so that they can share launches."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tilewright.graph.ir.builder import is_view
from tilewright.graph.ir.nodes import Graph, Joined, Value, loads_of, source_of
from tilewright.graph.passes.groups import Group
from tilewright.ir.size import is_symbolic

FEWEST_TENSORS, LONGEST_PAIRED_ROW = 4, 512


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


def pair_reductions(groups: Sequence[Group], graph: Graph) -> list[Group]:
    """Two reductions of equally short rows that run one after the other, as the norms of query and key heads do,
    become one group if the second does not need the first. It is then the first's further epilogue."""

    def are_siblings(first: Group, second: Group) -> bool:
        pair = first, second
        if any(x.anchors or x.merges or x.partials or x.further_epilogues or not x.statistics for x in pair):
            return False
        if any(member.elements == 0 for each in pair for member in each.members):  # Alone, it is not launched.
            return False
        bases = (each.base for each in second.scatters if each.base)
        read = {graph.layouts[each].owner for each in (*second.reads(second.outputs), *bases)}
        written = {graph.layouts[each].owner for each in first.outputs} | joined
        is_short = isinstance(first.columns, int) and first.columns <= LONGEST_PAIRED_ROW
        return is_short and first.columns == second.columns and read.isdisjoint(written)

    joined = {node.output for node in graph.nodes if isinstance(node, Joined)}
    paired: list[Group] = []
    for group in groups:
        if paired and are_siblings(paired[-1], group):
            paired[-1] = replace(paired[-1], further_epilogues=[group], names=[*paired[-1].names, *group.names])
        else:
            paired.append(group)
    return paired


def _may_move(group: Group, wanted: set[Value]) -> bool:
    """What it stores must cost no memory for being stored early: it outlives the call anyway, or is a scalar."""
    if group.anchors or group.statistics or group.scatters or is_symbolic(*(x.elements for x in group.members)):
        return False
    size, loads = next(iter(group.members)).elements, loads_of(*(each.value for each in group.members.values()))
    is_plain = bool(size and loads) and all(is_view(each) and source_of(each).elements in (1, size) for each in loads)
    return is_plain and (size == 1 or not wanted.isdisjoint(group.members))
