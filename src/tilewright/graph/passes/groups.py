"""A group is the work of one kernel: an anchor, if any, and the maps, reductions and scatters computed beside it.

A group counts through its `order` of axes. Each *member* is a value of which it holds one element at each position, or
one for each row. A node joins if it reads the members only at that element, and its own elements can be stored with
plain strides, or it is a scatter. Nothing else is asked of it, and so every group that forms can be built.

A template's prologues, and its epilogues after the first, count through axes of their own, so each is a group inside.
So are the others of a batch of pointwise groups, which has no anchor.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate
from operator import mul
from typing import TypeVar

import torch

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import is_view
from tilewright.graph.ir.indexing import Digits, Index, applied, axes, variables
from tilewright.graph.ir.nodes import (
    Elementwise,
    ExternCall,
    Map,
    Node,
    Reduce,
    Scatter,
    StridedLayouts,
    TemplateCall,
    Value,
    loads_of,
    position_type,
    source_of,
    values_in,
)
from tilewright.graph.passes.inline import LARGEST_BODY, arithmetic
from tilewright.graph.passes.layout import in_memory_order
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Binary, Call, Expr, Load, Var, cast, is_const
from tilewright.ir.simplify import simplify
from tilewright.ir.size import Size, hint, product
from tilewright.ir.visit import substitute
from tilewright.kernels.core.combiners import COMBINERS, CombinerName
from tilewright.kernels.core.partial_reductions import Axis

MOST_MEMBERS, MOST_LOADS = 12, 40
N = TypeVar("N", bound=Elementwise)


@cache
def result(number: int, dtype: DType) -> Var:
    """What the kernel itself computes at a position: an accumulator, or a statistic of the row."""
    return Var(f"result{number}", dtype)


@dataclass(frozen=True)
class Member:
    """The element at `index` is `value`."""

    index: Index
    value: Expr


@dataclass(frozen=True)
class RowStatistic:
    """`terms` are an element's value and, for an indexed combiner, its position. `fields` stand for the result."""

    combiner: CombinerName
    terms: tuple[Expr, ...]
    round: int
    fields: tuple[Var, ...]


@dataclass(frozen=True)
class Partial:
    """A reduction that an epilogue begins. See `kernels.core.partial_reductions.PartialReduction`."""

    combiner: CombinerName
    terms: tuple[Expr, ...]
    axis: Axis
    stored: torch.dtype
    segments: Size = 1


@dataclass(frozen=True)
class Sequel:
    """A reduction of the rows of the member `source`, in the same kernel. See `kernels.core.row_norms.Rows`."""

    source: Value
    group: Group
    columns: tuple[Expr, ...]


@dataclass(eq=False)
class Group:
    """With `statistics`, the last axes of `order`, which hold `columns` elements, are the ones that are reduced.

    The expressions of `scatters` are in terms of `order`. `prologues` are by the number of the anchor's operand.
    The keys of `partials` stand for the states that it leaves, and `merges` are those that it finishes: one for each
    statistic, or else for its anchor.
    """

    order: tuple[Var, ...] = ()
    anchors: list[Node | ExternCall] = field(default_factory=list)
    members: dict[Value, Member] = field(default_factory=dict)
    statistics: list[RowStatistic] = field(default_factory=list)
    columns: Size = 1
    names: list[str] = field(default_factory=list)
    scatters: list[Scatter] = field(default_factory=list)
    prologues: dict[int, Group] = field(default_factory=dict)
    further_epilogues: list[Group] = field(default_factory=list)
    partials: dict[Value, Partial] = field(default_factory=dict)
    merges: list[Value] = field(default_factory=list)
    sequel: Sequel | None = None

    @property
    def outputs(self) -> list[Value]:
        """All that it can store."""
        fused = ((*each.members, *(x.output for x in each.scatters), *each.partials) for each in self.epilogues)
        sequels = (each.sequel.group.members for each in self.epilogues if each.sequel)
        return [
            value for values in (*fused, *sequels, *(anchor.outputs for anchor in self.anchors)) for value in values
        ]

    @property
    def epilogues(self) -> list[Group]:
        return [self, *self.further_epilogues]

    @property
    def has_effects(self) -> bool:
        """Whether it may leave a trace outside the arena, or act on what a failed check has spoilt."""
        return any(scatter.base for each in self.epilogues for scatter in each.scatters) or any(
            isinstance(node, ExternCall) or (isinstance(node, TemplateCall) and node.mutations) for node in self.anchors
        )

    def reads(self, needed: Container[Value]) -> tuple[Value, ...]:
        """What its own expressions load, if it computes those of its outputs that are `needed`."""
        source, later = (self.sequel.source, self.sequel.group.reads(needed)) if self.sequel else (None, ())
        return later + values_in(
            *(member.value for value, member in self.members.items() if value in needed or value is source),
            *(each.terms[0] for each in self.statistics if not self.merges),
            *(each.terms[0] for states, each in self.partials.items() if states in needed),
            *(expr for each in self.scatters if each.output in needed for expr in each.expressions),
        )

    @property
    def column_axes(self) -> tuple[Var, ...]:
        start = next(k for k in range(len(self.order), -1, -1) if indexing.elements(self.order[k:]) == self.columns)
        return self.order[start:]

    def refine(self, digits: Digits) -> None:
        self.order = digits.order
        if digits.cuts:
            self.members = {v: Member(tuple(map(digits, m.index)), digits(m.value)) for v, m in self.members.items()}
            self.statistics = [replace(each, terms=tuple(map(digits, each.terms))) for each in self.statistics]
            self.scatters = [each.rewritten(digits) for each in self.scatters]

    def add_statistic(self, node: Reduce, position: Index, term: Expr) -> None:
        """`position` is in the node's domain."""
        combiner, rank, index_type = COMBINERS[node.combiner], len(node.output.sizes), position_type(node.extents)
        column = simplify(cast(indexing.offset(position[rank:], node.extents), index_type))
        terms = (term, column) if combiner.is_indexed else (term,)
        found = next((each for each in self.statistics if (each.combiner, each.terms) == (node.combiner, terms)), None)
        if found is None:
            earlier = [each.round for each in self.statistics if term.variables.intersection(each.fields)]
            dtypes = enumerate(combiner.dtypes(term.dtype, index_type), sum(len(x.fields) for x in self.statistics))
            fields = tuple(result(number, DType(dtype)) for number, dtype in dtypes)
            found = RowStatistic(node.combiner, terms, 1 + max(earlier, default=-1), fields)
            self.statistics.append(found)
        self.members[node.output] = Member(position[:rank], found.fields[node.field])
        self.names += node.operators


def own_axes(sizes: Sequence[Size]) -> Index:
    """A group's axes, which must differ from those of the nodes that are substituted into it."""
    return axes(sizes, "g")


def of_call(node: TemplateCall) -> Group:
    names, epilogues = [each.name for each in node.outputs], []
    for values in node.epilogues:
        index = own_axes(values[0].sizes)
        members = {value: Member(index, result(number, value.dtype)) for number, value in enumerate(values)}
        epilogues.append(Group(tuple(variables(index)), [node], members, names=names))
    return replace(epilogues[0], further_epilogues=epilogues[1:]) if epilogues else Group(anchors=[node], names=names)


def of_scatter(node: Scatter) -> Group:
    index = own_axes(node.domain)
    scatter = node.rewritten(lambda expr: indexing.at(expr, node.domain, index))
    return Group(tuple(variables(index)), scatters=[scatter], names=list(node.operators))


def of_map(node: Map, layouts: StridedLayouts) -> Group:
    index, strides = own_axes(node.output.sizes), layouts[node.output].strides
    order = sorted(variables(index), key=lambda var: -hint(strides[index.index(var)]))
    member = Member(index, indexing.at(node.body, node.domain, index))
    return Group(tuple(order), members={node.output: member}, names=list(node.operators or ["copy"]))


def of_reduction(node: Reduce, layouts: StridedLayouts) -> Group:
    index, rank = own_axes(node.domain), len(node.output.sizes)
    term = indexing.at(node.body, node.domain, index)
    rows, columns = (in_memory_order(variables(part), term, layouts) for part in (index[:rank], index[rank:]))
    group = Group((*rows, *columns), columns=product(node.extents))
    group.add_statistic(node, index, term)
    return group


def inverse(load: Load, domain: Index, element: Index) -> tuple[Digits, dict[Var, Expr]] | None:
    """Where in `domain` a load reads the given `element` of its value, if it reads each element of it.

    That is the domain's digits, and the values of those that the load depends on.
    """
    sizes = source_of(load).sizes
    read = indexing.offset(load.indices, sizes)
    digits = Digits.of(domain).straightened(read) if is_view(load) else None
    found = digits and indexing.as_strides(digits(read), digits.order)
    if not digits or not found or found[0] != 0:
        return None
    solved, wanted = {}, indexing.offset(element, sizes)
    expected: Size = 1
    moving = ((stride, var) for stride, var in zip(found[1], digits.order, strict=True) if stride != 0)
    for stride, var in sorted(moving, key=lambda pair: hint(pair[0])):
        if stride != expected:
            return None
        expected *= indexing.extent(var)
        solved[var] = simplify(wanted // stride % indexing.extent(var))
    return (digits, solved) if expected == product(sizes) else None


def _alignment(group: Group, node: Elementwise, load: Load, layouts: StridedLayouts) -> Index | None:
    """The position in the node's domain that belongs to each position of the group, going by a load of a member."""
    domain, member = axes(node.domain), group.members[source_of(load)]
    if (found := inverse(load, domain, member.index)) is None:
        return None
    digits, solved = found
    if free := [var for var in digits.order if var not in solved]:
        # The node reads the member again and again, which suits a row's statistic if that is once for each column.
        columns = group.column_axes
        if indexing.elements(free) != group.columns or any(i.variables & set(columns) for i in member.index):
            return None
        free = in_memory_order(free, digits(node.body), layouts)
        column = indexing.offset(columns, [indexing.extent(var) for var in columns])
        solved.update(zip(free, indexing.unflatten(column, [indexing.extent(var) for var in free]), strict=True))
    return tuple(applied(digits(each), solved) for each in domain)


def _calls_math(body: Expr) -> bool:
    """A ratio of sizes counts too, since it may choose a pixel."""
    return any(
        (isinstance(expr, Call) and expr.dtype.is_float and expr.name != "neg")
        or (isinstance(expr, Binary) and expr.op == "/" and not (expr.buffers or expr.variables))
        for expr in arithmetic(body)
    )


def _fits(group: Group, body: Expr) -> bool:
    if sum(1 for _ in arithmetic(body)) > 2 * LARGEST_BODY or len(loads_of(body)) > MOST_LOADS:
        return False
    has_fast_math = any(isinstance(each, TemplateCall) and each.template.fast_math for each in group.anchors)
    return indexing.is_compact(body) and not (has_fast_math and _calls_math(body))


def _try_to_scatter(group: Group, node: Scatter, placed: Scatter, position: Index) -> bool:
    """Each position of the group must be one of the scatter's. Its index may read no member, since a tile's values and
    its indices are computed by different threads."""
    indices = [each for index, _ in node.writes for each in index]
    if product(node.domain) != indexing.elements(group.order) or group.members.keys() & set(values_in(*indices)):
        return False
    digits = Digits.of(group.order)
    for each in position:  # Plain digits let the tile compiler prove that stores are contiguous.
        digits = digits.straightened(each) or digits
    group.scatters.append(placed)
    group.names += node.operators
    group.refine(digits)
    return True


def placed_in(group: Group, node: N, layouts: StridedLayouts, position: Index | None = None) -> tuple[Index, N] | None:
    """The node's position and expressions in the group's terms, if it reads the members only at their own element."""
    loads = [load for load in loads_of(*node.expressions) if load.buffer in group.members]
    if position is None and loads:
        position = _alignment(group, node, max(loads, key=lambda load: hint(source_of(load).elements)), layouts)
    if position is None:
        return None
    values: dict[Expr, Expr] = {}
    for load in loads:
        member, index = group.members[source_of(load)], [indexing.at(i, node.domain, position) for i in load.indices]
        inside = is_view(load) and indexing.is_inside(load.indices, source_of(load).sizes)
        if not (inside and indexing.is_same_element(index, member.index, source_of(load).sizes)):
            return None
        values[load] = member.value
    placed = node.rewritten(lambda expr: indexing.at(substitute(expr, values), node.domain, position))
    return (position, placed) if all(_fits(group, each) for each in placed.expressions) else None


def try_to_join(
    group: Group, node: Map | Reduce | Scatter, layouts: StridedLayouts, position: Index | None = None
) -> bool:
    """Adds `node` to the group if that is valid. `position` is its place in its domain, if it reads no member."""
    if len(group.members) + len(group.scatters) >= MOST_MEMBERS or (isinstance(node, Reduce) and not group.statistics):
        return False
    if (found := placed_in(group, node, layouts, position)) is None:
        return False
    position, placed = found
    if isinstance(node, Scatter):
        assert isinstance(placed, Scatter)
        return _try_to_scatter(group, node, placed, position)
    body = placed.body
    rank, columns = len(node.output.sizes), set(group.column_axes)
    if isinstance(node, Reduce):
        covers_a_row = product(node.extents) == group.columns and all(i.variables <= columns for i in position[rank:])
        if not covers_a_row or any(i.variables & columns for i in position[:rank]):
            return False
    digits = Digits.of(group.order).straightened(
        indexing.offset(position[:rank], node.output.sizes, layouts[node.output].strides)
    )
    if digits is None:
        return False
    if isinstance(node, Reduce):
        group.add_statistic(node, position, body)
    else:
        group.members[node.output] = Member(position, body)
        group.names += node.operators
    group.refine(digits)
    return True


def try_to_adopt(group: Group, node: Map, shared: Value, layouts: StridedLayouts) -> bool:
    """Adds a map that reads no member, if the group stores a whole tensor that reads each element of `shared` too."""
    whole = [each.value for value, each in group.members.items() if value.elements == shared.elements]
    ours, theirs = ([x for x in loads_of(*bodies) if x.buffer is shared] for bodies in (whole, [node.body]))
    if not ours or len(theirs) != 1 or indexing.elements(group.order) != shared.elements:
        return False
    domain = axes(node.domain)
    if inverse(ours[0], group.order, axes(shared.sizes)) is None or not (
        found := inverse(theirs[0], domain, ours[0].indices)
    ):
        return False
    digits, solved = found
    return try_to_join(group, node, layouts, tuple(applied(digits(each), solved) for each in domain))


def try_to_absorb(producer: Group, node: Reduce, layouts: StridedLayouts) -> bool:
    """Turns a group of one map into the reduction that reads it, which then computes the map as it goes."""
    if producer.anchors or producer.statistics or producer.scatters or len(producer.members) != 1:
        return False
    [(value, member)], fresh = producer.members.items(), of_reduction(node, layouts)
    term = fresh.statistics[0].terms[0]
    loads = [load for load in loads_of(term) if load.buffer is value]
    if (
        len(loads) != 1
        or product(node.domain) != value.elements
        or inverse(loads[0], fresh.order, member.index) is None
    ):
        return False
    digits = Digits.of(fresh.order).straightened(indexing.offset(loads[0].indices, value.sizes, layouts[value].strides))
    if digits is None:
        return False
    element = applied(
        member.value, {v: i for v, i in zip(member.index, loads[0].indices, strict=True) if isinstance(v, Var)}
    )
    producer.order, producer.columns = fresh.order, fresh.columns
    producer.members = {value: Member(loads[0].indices, element)}
    producer.add_statistic(node, own_axes(node.domain), substitute(term, {loads[0]: element}))
    producer.refine(digits)
    return True


def is_prologue(group: Group, operand: Value, layouts: StridedLayouts) -> bool:
    """Whether the group's axes are those of `operand`, cut finer, with any statistics along its last axis."""
    layout = layouts[operand]
    owner, flat = layout.owner, indexing.offset(group.order, list(map(indexing.extent, group.order)))
    if not (owner.stored == operand.stored and owner.elements == operand.elements == indexing.elements(group.order)):
        return False
    ends = {indexing.elements(group.order[:k]) for k in range(len(group.order) + 1)}
    if not ends.issuperset(accumulate(operand.sizes, mul)):
        return False
    written = indexing.offset(group.members[owner].index, owner.sizes, layouts[owner].strides)
    read = indexing.offset(indexing.unflatten(flat, operand.sizes), operand.sizes, layout.strides) + layout.offset
    return is_const(simplify(written - read), 0) and (not group.statistics or group.columns == operand.sizes[-1])
