"""Deals the nodes out to groups, in one pass, and orders the groups."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence, Set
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
    epilogue_results,
    loads_of,
    source_of,
)
from tilewright.graph.passes import groups
from tilewright.graph.passes.groups import Group
from tilewright.graph.passes.inline import is_stencil
from tilewright.graph.passes.layout import in_memory_order
from tilewright.ir.expr import TRUE
from tilewright.ir.size import product, proves
from tilewright.kernels.core.device import Machine
from tilewright.kernels.reduction.tiling import LONGEST_RESIDENT_ROW

MOST_CHECKS, LONGEST_WAIT = 12, 8


def fuse(graph: Graph, machine: Machine) -> list[Group]:
    """Groups that between them compute every node, each after those that it reads."""
    prologues, fusion = (
        _Prologues(graph, machine),
        _Fusion(graph.layouts, adopts=bool(graph.recomputed or graph.many_updates())),
    )
    fusion.kept_apart = _too_heavy_for_epilogues(graph, prologues.readers)
    # In a norm's backward, such a map would be computed for each pass, with too many registers for either.
    fusion.kept_apart |= {node.outputs[0] for node in graph.nodes if graph.recomputed and is_stencil(node)}
    for node in graph.nodes:
        if node in prologues.lone_maps:
            # An epilogue computes an element once, and a prologue once in every block that needs it.
            if fusion.try_to_join(node):
                del prologues.by_output[node.outputs[0]]
        elif node not in prologues.with_statistics:
            fusion.add(node, prologues.of(node))
    order = fusion.check_groups(graph.constants.keys()) | fusion.topological_order
    return sorted(order, key=order.__getitem__)


def _too_heavy_for_epilogues(graph: Graph, readers: Mapping[Value, Sequence[Node | ExternCall]]) -> set[Value]:
    """The results whose readers would load and store several matrices each, as SwiGLU's backward does. The tensor cores
    would wait for that longer than a pointwise kernel takes."""

    def is_heavy(value: Value) -> bool:
        maps = [x for x in readers.get(value, ()) if isinstance(x, Map) and x.output.elements == value.elements]
        matrices = {x for each in maps for x in each.inputs if x is not value and x.elements == value.elements}
        return len(maps) > 1 and len(matrices) > 1

    return {value for node in graph.nodes if graph.recomputed for value in epilogue_results(node) if is_heavy(value)}


class _Prologues:
    """The operands that templates compute for themselves: maps that nothing else reads, with their statistics."""

    def __init__(self, graph: Graph, machine: Machine) -> None:
        self.graph, self.wanted = graph, set(graph.wanted)
        self.by_output: dict[Value, Group] = {}
        self.lone_maps: set[Node] = set()
        self.with_statistics: set[Node] = set()
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self.definitions = {value: node for node in graph.nodes for value in node.outputs}
        self.readers: dict[Value, list[Node | ExternCall]] = {}
        for node in graph.nodes:
            for value in node.inputs:
                self.readers.setdefault(graph.layouts[value].owner, []).append(node)
        taken: dict[Value, list[Value]] = {}
        for node in (each for each in graph.nodes if isinstance(each, TemplateCall)):
            views = list(map(graph.view, node.operands))
            for number, operand in enumerate(node.operands):
                if node.template.takes_prologue(number, views, machine):
                    taken.setdefault(graph.layouts[operand].owner, []).append(operand)
        for value, operands in taken.items():
            self._find(value, operands)

    def of(self, node: Node | ExternCall) -> dict[int, Group]:
        owners = (self.graph.layouts[value].owner for value in node.inputs)
        return {number: self.by_output[value] for number, value in enumerate(owners) if value in self.by_output}

    def _find(self, value: Value, operands: Sequence[Value]) -> None:
        layouts, node = self.graph.layouts, self.definitions.get(value)
        if not isinstance(node, Map) or value in self.wanted or len(self.readers[value]) > len(operands):
            return
        for nodes in ([*self._row_statistics(node, operands[0]), node], [node]):
            fusion = _Fusion(layouts)
            for each in nodes:
                fusion.add(each, {})
            group, *others = fusion.topological_order
            if not others and all(groups.is_prologue(group, each, layouts) for each in operands):
                (self.with_statistics if group.statistics else self.lone_maps).update(nodes)
                self.by_output[value] = group
                return

    def _row_statistics(self, node: Map, operand: Value) -> list[Reduce]:
        """The reductions along the operand's last axis that nothing needs but `node` and each other, in order."""
        found: list[Reduce] = []
        reductions = (each for each in map(self.definitions.get, node.inputs) if isinstance(each, Reduce))
        for each in sorted(reductions, key=self.positions.__getitem__, reverse=True):
            is_row = (product(each.extents),) == operand.sizes[-1:] and proves(
                operand.sizes[-1] <= LONGEST_RESIDENT_ROW
            )
            is_private = each.output not in self.wanted and {node, *found} >= set(self.readers[each.output])
            if is_row and is_private and product(each.domain) == operand.elements:
                found.append(each)
        return found[::-1]


class _Fusion:
    """If it `adopts`, a map joins a kernel that reads the same tensor. No epilogue reads what is `kept_apart`."""

    def __init__(self, layouts: StridedLayouts, *, adopts: bool = False) -> None:
        self.layouts, self._adopts = layouts, adopts
        self.kept_apart: Set[Value] = set()
        self.topological_order: dict[Group, int] = {}
        self._clock = count()
        self._checks: list[Check] = []
        self._homes: dict[Value, Group] = {}
        self._readers: dict[Value, dict[Group, None]] = {}
        self._read: set[Group] = set()
        self._may_fail: dict[Group, None] = {}  # The extern calls so far, and the groups whose results are checked.
        self._alike: dict[Hashable, Group] = {}  # The latest group that a reduction could join without reading it.

    def add(self, node: Node | ExternCall, prologues: dict[int, Group]) -> None:
        if isinstance(node, Check):
            self._checks += [node] * (node.body is not TRUE)
            self._may_fail.update(dict.fromkeys(self._homes_of(node.inputs)))
            return
        if not self.try_to_join(node):
            inputs = [*node.inputs, *(value for each in prologues.values() for value in each.reads(each.members))]
            group = self._new(node)
            for number, prologue in prologues.items():
                group.prologues[number] = prologue
                group.names[:0] = prologue.names
            self._note(node, inputs, group)

    def try_to_join(self, node: Node | ExternCall) -> bool:
        """Adds the node to one of the groups so far, if it can."""
        if not isinstance(node, Map | Reduce | Scatter) or not node.output.elements:
            return False
        inputs = node.inputs
        group = self._joined(node, inputs)
        if group is not None:
            self._note(node, inputs, group)
        return group is not None

    def _note(self, node: Node | ExternCall, inputs: Sequence[Value], group: Group) -> None:
        sources, before = self._homes_of(inputs), self._before_writing(node)
        others = [each for each in (*sources, *before) if each is not group]
        order = self.topological_order
        if group not in order or any(order[each] > order[group] for each in others):
            order[group] = next(self._clock)
        self._read.update(others)
        self._homes.update(dict.fromkeys(node.outputs, group))
        for value in inputs:
            self._readers.setdefault(self.layouts[value].owner, {})[group] = None
        if isinstance(node, ExternCall):
            self._may_fail[group] = None
        if isinstance(node, Reduce):
            self._alike.update(dict.fromkeys(_kinds(node), group))

    def _before_writing(self, node: Node | ExternCall) -> list[Group]:
        """What must run before a scatter can write in place: the readers of the old contents, and all that may fail."""
        if not isinstance(node, Scatter) or node.base is None:
            return []
        return [*self._homes_of([node.base]), *self._readers.get(self.layouts[node.base].owner, ()), *self._may_fail]

    def check_groups(self, constants: Set[Value]) -> dict[Group, int]:
        """A check runs before any write or effect that follows its inputs. It waits a few launches for others to share
        a launch with, unless it reads only constants, which need checking just once."""
        order = self.topological_order
        effects = [position for group, position in order.items() if group.has_effects]
        ready = {node: max((order[x] + 1 for x in self._homes_of(node.inputs)), default=0) for node in self._checks}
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
        order = self.topological_order
        return group not in self._read or all(order[each] <= order[group] for each in sources)

    def _joined(self, node: Map | Reduce | Scatter, inputs: Sequence[Value]) -> Group | None:
        sources, before = dict.fromkeys(self._homes_of(inputs)), self._before_writing(node)
        for group in sorted(sources, key=self.topological_order.__getitem__, reverse=True):
            own = {value for value in inputs if self._homes.get(value) is group}
            epilogue = next((each for each in group.epilogues if each.members.keys() >= own), None)
            if (
                epilogue
                and own.isdisjoint(self.kept_apart)
                and group not in before
                and self._may_wait_for(group, [*sources, *before])
            ):
                if groups.try_to_join(epilogue, node, self.layouts):
                    return group
                if isinstance(node, Reduce) and groups.try_to_absorb(group, node, self.layouts):
                    return group
        kinds = _kinds(node) if isinstance(node, Reduce) else ()
        for sibling in dict.fromkeys(self._alike[each] for each in kinds if each in self._alike):
            own = {value for value in inputs if self._homes.get(value) is sibling}
            may_join = sibling.members.keys() >= own and self._may_wait_for(sibling, sources)
            if may_join and isinstance(node, Reduce) and self._add_reduction(sibling, node):
                return sibling
        return self._adopted(node, sources) if self._adopts and isinstance(node, Map) else None

    def _adopted(self, node: Map, sources: Collection[Group]) -> Group | None:
        for value in (each for each in node.inputs if each.elements == node.output.elements):
            for group in reversed(self._readers.get(value, {})):
                is_pointwise = not (group.anchors or group.statistics or group in sources)
                may_join = not sources or (is_pointwise and self._may_wait_for(group, sources))
                if may_join and any(groups.try_to_adopt(each, node, value, self.layouts) for each in group.epilogues):
                    return group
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
        match node:
            case TemplateCall():
                return groups.of_call(node)
            case Map():
                return groups.of_map(node, self.layouts)
            case Reduce():
                return groups.of_reduction(node, self.layouts)
            case Scatter():
                return groups.of_scatter(node)
        return Group(anchors=[node], names=[node.name if isinstance(node, ExternCall) else node.output.name])


def _kinds(node: Reduce) -> list[Hashable]:
    """Reductions of one kind have the same rows, and the same inputs or a large one that they read in the same way."""
    large = (load for load in loads_of(node.body) if source_of(load).elements == product(node.domain))
    return [(node.output.sizes, node.extents, each) for each in (frozenset(node.inputs), *large)]
