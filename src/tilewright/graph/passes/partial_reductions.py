"""Moves the first part of a reduction into the epilogue of the kernel that computes its terms.

That kernel stores a state for each tile, and the reduction only merges the states. The readers that qualify are a
reduction group that would stream its rows through memory, and a template that only reduces an operand along M.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import rounded
from tilewright.graph.ir.nodes import Graph, Joined, Map, TemplateCall, Value, loads_of, source_of, values_in
from tilewright.graph.passes.groups import Group, Partial, RowStatistic, placed_in
from tilewright.ir.size import Size, divides, hint, is_narrow, product, proves
from tilewright.ir.visit import substitute
from tilewright.kernels.core.combiners import CombinerName
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.partial_reductions import Axis
from tilewright.kernels.reduction.tiling import LONGEST_RESIDENT_ROW

# A tile is reduced once for each segment that it reaches into, so there must not be many short ones.
FEW_SEGMENTS, SHORTEST_SEGMENT = 4, 32
SHORTEST_COLUMN = 2048  # Of a sum over all axes but N, such as a bias's gradient, that an epilogue begins.
_AXES: dict[Axis, int] = {"N": -1, "M": -2}


def fuse_partial_reductions(groups: Sequence[Group], graph: Graph, machine: Machine) -> list[Group]:
    """Needs groups in the order that they run in, and keeps it."""
    fusion = _Fusion(graph, machine)
    return [fusion.add(group) for group in groups]


class _Fusion:
    """It works on copies of the groups. `epilogues` has the one that each member of a template's epilogue is in."""

    def __init__(self, graph: Graph, machine: Machine) -> None:
        self.graph, self.layouts, self.machine = graph, graph.layouts, machine
        self.epilogues: dict[Value, Group] = {}
        self.times: dict[Value, int] = {}
        self.joined = {node.output: node.parts for node in graph.nodes if isinstance(node, Joined)}
        self.known: dict[Hashable, Value] = {}

    def add(self, original: Group) -> Group:
        first, *further = (replace(each, partials={}) for each in original.epilogues)
        group = replace(first, further_epilogues=further)
        match group.anchors:
            case [TemplateCall() as call]:
                group.merges = self._of_operand(call)
                self.epilogues.update((value, each) for each in group.epilogues for value in each.members)
            case [] if hint(group.columns) >= SHORTEST_COLUMN and not any(each.round for each in group.statistics):
                group.merges = self._of_rows(group)
        self.times.update(dict.fromkeys(group.outputs, len(self.times)))
        return group

    def _takes(self, epilogue: Group, axis: Axis) -> bool:
        [call] = epilogue.anchors
        assert isinstance(call, TemplateCall)
        return call.template.takes_partial_reductions(axis, list(map(self.graph.view, call.operands)), self.machine)

    def _states(self, epilogue: Group, partial: Partial) -> Value:
        """Equal reductions, such as of a result and of its place in a concatenation, are done once."""
        if (epilogue, partial) not in self.known:
            states = self.known[epilogue, partial] = Value.new("partial_states", (1,), partial.stored)
            epilogue.partials[states] = partial
        return self.known[epilogue, partial]

    # ---- Reduction groups ----

    def _of_rows(self, group: Group) -> list[Value]:
        """States for all the statistics, or for none: any other would read the rows anyway."""
        found = [self._of_statistic(group, each) for each in group.statistics]
        return [self._states(*each) for each in found if each] if all(found) else []

    def _of_statistic(self, group: Group, statistic: RowStatistic) -> tuple[Group, Partial] | None:
        sources = (self.layouts[value].owner for value in values_in(statistic.terms[0]))
        latest = max(sources, key=lambda value: self.times.get(value, -1), default=None)
        if latest not in self.epilogues:
            return None
        epilogue, sizes = self.epilogues[latest], tuple(map(indexing.extent, group.order))
        own = dict(zip(group.order, indexing.axes(sizes), strict=True))
        term, *others = (indexing.applied(each, own) for each in statistic.terms)
        loads = [load for load in loads_of(term) if load.buffer in epilogue.members]
        rest = (self.layouts[value].owner for value in values_in(term) if value not in epilogue.members)
        if any(self.times.get(value) == self.times[latest] for value in rest):
            return None
        member = next((source_of(load) for load in loads if load is term), None)
        # The terms are rounded as if they were stored, since a second pass over the rows would read them so.
        term = substitute(term, {load: rounded(load, source_of(load).stored) for load in loads})
        if (found := placed_in(epilogue, Map(Value.new("", sizes, term.dtype.as_torch()), term), self.layouts)) is None:
            return None
        position, node = found
        split = len(sizes) - len(group.column_axes)
        row, column = (indexing.offset(position[part], sizes[part]) for part in (slice(split), slice(split, None)))
        result, index = _result(epilogue)
        for axis, k in _AXES.items():
            if len(index) < -k or not self._takes(epilogue, axis):
                continue
            is_all_but_n = result.elements == result.sizes[-1] * group.columns == product(sizes) and not others
            if axis == "M" and is_all_but_n and indexing.are_equal(row, index[-1]):
                # A member shares its way through shared memory with its own store. Other terms cost more than a pass.
                # So does a sum beside two maps, such as an activation and its gradient: the registers would spill.
                if member is None or len(epilogue.members) > len(epilogue.anchors[0].outputs) + 1:
                    continue
                return epilogue, Partial(statistic.combiner, (epilogue.members[member].value,), axis, member.stored)
            if result.sizes[k] != group.columns or not proves(group.columns > LONGEST_RESIDENT_ROW):
                continue
            kept = [each for each in range(len(index)) if each != k % len(index)]
            wanted = indexing.offset([index[each] for each in kept], [result.sizes[each] for each in kept])
            if indexing.are_equal(row, wanted) and indexing.are_equal(column, index[k]):
                terms = (node.body, *(indexing.at(each, sizes, position) for each in others))
                return epilogue, Partial(statistic.combiner, terms, axis, term.dtype.as_torch())
        return None

    # ---- Templates ----

    def _of_operand(self, call: TemplateCall) -> list[Value]:
        """States for the stored results that between them are the columns of its first operand, in order."""
        combiner = call.needs[0].reduced_by if call.operands else None
        if combiner is None:
            return []
        operand, layout = call.operands[0], self.layouts[call.operands[0]]
        parts = self.joined.get(layout.owner, {layout.owner: 0})
        widths = [self._columns(part, operand) for part in parts]
        if not all(widths) or [*accumulate(widths, initial=layout.offset)] != [*parts.values(), operand.sizes[2]]:
            return []
        return [self._of_member(part, combiner, operand.sizes[0]) for part in parts]

    def _of_member(self, value: Value, combiner: CombinerName, segments: Size) -> Value:
        epilogue = self.epilogues[value]
        return self._states(epilogue, Partial(combiner, (epilogue.members[value].value,), "M", value.stored, segments))

    def _columns(self, part: Value, operand: Value) -> Size:
        """The N of the kernel that stores `part`, if its columns are the operand's, and its M runs through the
        operand's segments one after another. Otherwise 0."""
        if (epilogue := self.epilogues.get(part)) is None or not self._takes(epilogue, "M"):
            return 0
        (result, (*_, row, column)), (segments, length, width) = _result(epilogue), operand.sizes
        (m, n), dense = result.sizes[-2:], indexing.dense_strides(operand.sizes)
        strides = zip(operand.sizes, self.layouts[operand].strides, dense, strict=True)
        is_dense = all(size == 1 or a == b for size, a, b in strides)
        is_whole = part.elements == result.elements == segments * length * n and divides(segments, m)
        pays = hint(segments) <= FEW_SEGMENTS or hint(m) // hint(segments) >= SHORTEST_SEGMENT
        if not (is_dense and is_whole and pays and is_narrow(m)):
            return 0
        address = indexing.offset(epilogue.members[part].index, part.sizes, self.layouts[part].strides)
        return n * (
            indexing.are_equal(address % width, column)
            and indexing.are_equal(address // dense[0], row // (m // segments))
        )


def _result(epilogue: Group) -> tuple[Value, indexing.Index]:
    """The first of the kernel's own results, whose last axes are M and N, and its index."""
    value, member = next(iter(epilogue.members.items()))
    return value, member.index
