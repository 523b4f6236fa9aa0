"""Deals the nodes out to groups, in one pass, and orders the groups."""

from collections.abc import Hashable, Iterable, Set
from itertools import count

from tilewright.graph.ir import indexing
from tilewright.graph.ir.nodes import (
    Check,
    ExternCall,
    Graph,
    Map,
    Node,
    Reduce,
    Scatter,
    StridedLayouts,
    TemplateCall,
    Value,
)
from tilewright.graph.passes import groups
from tilewright.graph.passes.groups import Group, Member
from tilewright.graph.passes.layout import in_memory_order, is_plain_gemm
from tilewright.graph.passes.skinny_gemm import SkinnyGemm
from tilewright.ir.expr import TRUE
from tilewright.kernels.gemm.dense import MOST_GEMMS

MOST_CHECKS, LONGEST_WAIT = 12, 8


def fuse(graph: Graph, layouts: StridedLayouts) -> list[Group]:
    """Groups that between them compute every node, each after those that it reads."""
    fusion = _Fusion(layouts)
    for node in graph.nodes:
        if not isinstance(node, Check):
            fusion.add(node)
    checks = [node for node in graph.nodes if isinstance(node, Check) and node.body is not TRUE]
    topological_order = fusion.check_groups(checks, graph.constants.keys()) | fusion.topological_order
    return sorted(topological_order, key=topological_order.__getitem__)


class _Fusion:
    def __init__(self, layouts: StridedLayouts) -> None:
        self.layouts = layouts
        self.topological_order: dict[Group, int] = {}
        self._clock = count()
        self._homes: dict[Value, Group] = {}
        self._read: set[Group] = set()
        self._alike: dict[Hashable, Group] = {}  # The latest group that a node could join without reading it.

    def add(self, node: Node | ExternCall) -> None:
        sources = dict.fromkeys(self._homes_of(node.inputs))
        group = self._joined(node, sources) or self._new(node)
        others = [each for each in sources if each is not group]
        if group not in self.topological_order or any(
            self.topological_order[each] > self.topological_order[group] for each in others
        ):
            self.topological_order[group] = next(self._clock)
        self._read.update(others)
        self._homes.update(dict.fromkeys(node.outputs, group))
        if (kind := self._kind(node)) is not None:
            self._alike[kind] = group

    def check_groups(self, checks: Iterable[Check], constants: Set[Value]) -> dict[Group, int]:
        """A check runs before any write or effect that follows its inputs. It waits a few launches for others to share
        a launch with, unless it reads only constants, which need checking just once."""
        effects = [
            position for group, position in self.topological_order.items() if any(map(_is_visible, group.anchors))
        ]
        ready = {
            node: max((self.topological_order[each] + 1 for each in self._homes_of(node.inputs)), default=0)
            for node in checks
        }
        due: dict[tuple[int, bool], list[Check]] = {}
        shared: dict[int, int] = {}
        latest = -1
        for position in sorted(set(ready.values()), reverse=True):
            may_wait = position < latest <= position + LONGEST_WAIT and not any(
                position <= each < latest for each in effects
            )
            shared[position] = latest = latest if may_wait else position
        for node, position in ready.items():
            due.setdefault((shared[position], constants >= set(node.inputs)), []).append(node)
        return {
            Group(anchors=[*nodes[start : start + MOST_CHECKS]], names=["check"]): position
            for (position, _), nodes in due.items()
            for start in range(0, len(nodes), MOST_CHECKS)
        }

    def _homes_of(self, values: Iterable[Value]) -> Iterable[Group]:
        return (self._homes[owner] for value in values if (owner := self.layouts[value].owner) in self._homes)

    def _may_wait_for(self, group: Group, sources: Iterable[Group]) -> bool:
        """Whether `group` runs after `sources`, or can be put off because nothing reads it yet."""
        return group not in self._read or all(
            self.topological_order[each] <= self.topological_order[group] for each in sources
        )

    def _kind(self, node: Node | ExternCall) -> Hashable | None:
        """Nodes of one kind read the same input in the same way."""
        if is_plain_gemm(node):
            right = self.layouts[node.operands[1]]
            return node.operands[0], node.operands[1].sizes, right.strides[-1] == 1, right.owner.stored
        return (node.output.sizes, node.extents, frozenset(node.inputs)) if isinstance(node, Reduce) else None

    def _joined(self, node: Node | ExternCall, sources: Iterable[Group]) -> Group | None:
        sibling = self._alike.get(self._kind(node))
        if is_plain_gemm(node) and sibling and sibling not in sources and self._may_wait_for(sibling, sources):
            return _add_gemm(sibling, node)
        if not isinstance(node, Map | Reduce) or not node.output.elements:
            return None
        for group in sorted(sources, key=self.topological_order.__getitem__, reverse=True):
            own = [value for value in node.inputs if self._homes.get(value) is group]
            if group.members.keys() >= set(own) and self._may_wait_for(group, sources):
                if groups.try_to_join(group, node, self.layouts):
                    return group
                if isinstance(node, Reduce) and groups.try_to_absorb(group, node, self.layouts):
                    return group
        if isinstance(node, Reduce) and sibling and self._may_wait_for(sibling, sources):
            return self._add_reduction(sibling, node)
        return None

    def _add_reduction(self, group: Group, node: Reduce) -> Group | None:
        twin = next(each for each in reversed(group.members) if each.sizes == node.output.sizes)
        own, columns = indexing.axes(node.domain)[len(twin.sizes) :], group.column_axes
        order = in_memory_order(indexing.variables(own), node.body, self.layouts)
        column = indexing.offset(columns, [indexing.extent(var) for var in columns])
        solved = dict(zip(order, indexing.unflatten(column, [indexing.extent(var) for var in order]), strict=True))
        position = (*group.members[twin].index, *(indexing.applied(each, solved) for each in own))
        return group if groups.try_to_join(group, node, self.layouts, position) else None

    def _new(self, node: Node | ExternCall) -> Group:
        if isinstance(node, TemplateCall):
            return groups.of_call(node)
        if isinstance(node, Map):
            return groups.of_map(node, self.layouts)
        if isinstance(node, Reduce):
            return groups.of_reduction(node, self.layouts)
        return Group(anchors=[node], names=[node.name if isinstance(node, ExternCall) else node.output.name])


def _is_visible(node: Node | ExternCall) -> bool:
    """Whether it may leave a trace outside the arena, or act on what a failed check has spoilt."""
    if isinstance(node, TemplateCall):
        return bool(node.mutations)
    return isinstance(node, ExternCall | Scatter) or (isinstance(node, SkinnyGemm) and bool(node.scatters))


def _add_gemm(group: Group, node: TemplateCall) -> Group | None:
    if len(group.anchors) == MOST_GEMMS:
        return None
    index = group.members[group.anchors[0].outputs[0]].index
    group.members[node.output] = Member(index, groups.result(len(group.anchors), node.output.dtype))
    group.anchors.append(node)
    group.names.append(node.output.name)
    return group
