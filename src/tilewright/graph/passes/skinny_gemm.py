"""Gathers the products of a few rows with large weights into one node each, with the work before and after them.

Their kernel can make any two runs of a weight's rows meet in an epilogue, and write anywhere. So it takes in readers
that a tiled product cannot: a rotary embedding, which pairs a column with the one half a head away, and a cache write.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.graph.codegen.epilogue import make_epilogue
from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import is_view
from tilewright.graph.ir.indexing import Digits, Index, axes, extent, variables
from tilewright.graph.ir.nodes import (
    ExternCall,
    Graph,
    Map,
    Node,
    Reduce,
    Scatter,
    StridedLayouts,
    TemplateCall,
    Value,
    loads_of,
    source_of,
    values_in,
)
from tilewright.graph.passes.groups import own_axes, result
from tilewright.graph.passes.inline import inlined
from tilewright.graph.passes.layout import is_plain_gemm
from tilewright.ir.expr import ZERO, Expr, Load, Select, Var
from tilewright.ir.simplify import counter
from tilewright.ir.visit import subexpressions, substitute
from tilewright.kernels.core.access import contiguous_runs
from tilewright.kernels.core.combiners import COMBINERS
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Queue
from tilewright.kernels.core.view import View
from tilewright.kernels.gemm import skinny as kernel
from tilewright.kernels.gemm.dense import Gemm
from tilewright.kernels.gemm.skinny import Source
from tilewright.kernels.gemm.skinny_heuristics import LOWEST_PART, PARTS, is_skinny
from tilewright.kernels.reduction.rowwise import LONGEST_RESIDENT_ROW, Statistic
from tilewright.language.core.formats import Format

SHALLOWEST = 256
FEWEST_COLUMNS = 64
MOST_SEGMENTS = 4


@dataclass(frozen=True)
class _Segment:
    """The elements of `output`, as (index, value) pairs in terms of `order`: the rows' digits, then the columns'."""

    output: Value
    order: tuple[Var, ...]
    columns: tuple[int, ...]
    sources: tuple[Source, ...]
    writes: tuple[tuple[Index, Expr], ...]

    @property
    def expressions(self) -> list[Expr]:
        return [each for index, value in self.writes for each in (value, *index)]


@dataclass(frozen=True)
class _Prologue:
    """A single row along `axis`. The `terms` are those of the `reductions`."""

    axis: Var
    element: Expr
    reductions: tuple[Reduce, ...] = ()
    terms: tuple[Expr, ...] = ()


@dataclass(eq=False)
class SkinnyGemm(Node):
    """`scatters` are the readers that it has taken in and that write into an existing value."""

    gemms: tuple[TemplateCall, ...]
    prologue: _Prologue | None
    segments: tuple[_Segment, ...]
    scatters: tuple[Scatter, ...]

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple(each.output for each in self.segments)

    @property
    def operands(self) -> tuple[Value, ...]:
        left = values_in(self.prologue.element, *self.prologue.terms) if self.prologue else (self.gemms[0].operands[0],)
        weights = (value for each in self.gemms for value in each.inputs if value is not each.operands[0])
        return (*left, *weights, *values_in(*(expr for each in self.segments for expr in each.expressions)))

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (*self.operands, *(each.base for each in self.scatters))

    def emit(
        self, queue: Queue, layouts: StridedLayouts, tensor: Callable[[Value], View], constants: Collection[Value]
    ) -> None:
        left: kernel.Prologue | View
        if (prologue := self.prologue) is None:
            left = tensor(self.gemms[0].operands[0])
        else:
            elementwise, (element, *terms) = make_epilogue(
                [prologue.axis], {}, (prologue.element, *prologue.terms), layouts, tensor
            )
            pairs = zip(prologue.reductions, terms, strict=True)
            statistics = (Statistic(node.combiner, term, dtype=node.body.dtype.as_torch()) for node, term in pairs)
            left = kernel.Prologue(elementwise, tuple(statistics), element)
        segments = []
        for number, each in enumerate(self.segments):
            elementwise, functions = make_epilogue(each.order, {}, each.expressions, layouts, tensor)
            size = len(functions) // len(each.writes)
            starts = range(0, len(functions), size)
            writes = (kernel.Write(number, tuple(functions[k + 1 : k + size]), functions[k]) for k in starts)
            segments.append(kernel.Segment(each.columns, each.sources, elementwise, tuple(writes)))
        parts = [[value for value in each.inputs if value is not each.operands[0]] for each in self.gemms]
        weights = [kernel.Weight(*map(tensor, each)) for each in parts]
        are_constant = all(layouts[value].owner in constants for each in parts for value in each)
        destinations = list(map(tensor, self.outputs))
        packing = _packing(self.gemms[0])
        kernel.run_skinny_gemm(queue, left, weights, packing, segments, destinations, are_constant=are_constant)


def _packing(node: TemplateCall) -> Format | None:
    return node.template.packing if isinstance(node.template, Gemm) else None


# ---- Epilogues ----


def _cases(domain: Index, body: Expr) -> Iterator[list[Index]]:
    """Ways to cover `domain`: as a whole, or as the two halves of an axis between which `body` chooses."""
    yield [domain]
    conditions = (each.condition for each in subexpressions(body) if isinstance(each, Select))
    for axis in dict.fromkeys(next(iter(each.variables)) for each in conditions if len(each.variables) == 1):
        if axis in domain and extent(axis) % 2 == 0 and (half := extent(axis) // 2) > 1:
            low = counter(f"{axis.name}half", half)
            yield [tuple(low + start if each is axis else each for each in domain) for start in (0, half)]


def _segment(reader: Map | Scatter, gemms: Sequence[TemplateCall]) -> _Segment | None:
    """`reader` as an epilogue, if each position needs no more than two runs of columns, from one row."""
    domain = own_axes(reader.domain)
    index = reader.index if isinstance(reader, Scatter) else axes(reader.domain)
    for positions in _cases(domain, indexing.at(reader.body, reader.domain, domain)):
        writes = [
            (tuple(indexing.at(i, reader.domain, each) for i in index), indexing.at(reader.body, reader.domain, each))
            for each in positions
        ]
        order = [var for each in positions[0] for var in each.variables]
        if found := _lined_up(reader.output, order, writes, gemms):
            return found
    return None


def _lined_up(
    output: Value, order: Sequence[Var], writes: Sequence[tuple[Index, Expr]], gemms: Sequence[TemplateCall]
) -> _Segment | None:
    numbers = {each.output: number for number, each in enumerate(gemms)}
    loads = [each for each in loads_of(*(value for _, value in writes)) if each.buffer in numbers]
    if not loads or any(value in numbers for index, _ in writes for value in values_in(*index)):
        return None
    digits: Digits | None = Digits.of(order)
    for load in loads:
        if not (is_view(load) and indexing.is_inside(load.indices, source_of(load).sizes)):
            return None
        for each in load.indices:
            digits = digits and digits.straightened(each)
    if digits is None:
        return None

    def strides_of(position: Expr) -> tuple[int, dict[Var, int]]:
        found = indexing.as_strides(digits(position), digits.order)
        assert found is not None, "cutting axes further keeps strides plain"
        return found[0], dict(zip(digits.order, found[1], strict=True))

    by_row, by_column = (strides_of(each)[1] for each in loads[0].indices)
    rows = sorted((var for var in digits.order if by_row[var]), key=lambda var: -by_row[var])
    columns = sorted((var for var in digits.order if not by_row[var]), key=lambda var: -by_column[var])
    dense = dict.fromkeys(columns, 0) | dict(zip(rows, indexing.dense_strides(list(map(extent, rows))), strict=True))
    if not columns or indexing.elements(rows) != gemms[0].output.sizes[0] or by_column[columns[-1]] != 1:
        return None
    runs = contiguous_runs(range(len(columns)), list(map(extent, columns)), [by_column[var] for var in columns])
    extents = tuple(indexing.elements(columns[k] for k in run) for run in runs)
    sources: dict[Source, int] = {}
    values: dict[Expr, Expr] = {}
    for load in loads:
        first, strides = strides_of(load.indices[1])
        if strides_of(load.indices[0]) != (0, dense) or strides != by_column or any(strides[var] for var in rows):
            return None
        source = Source(numbers[source_of(load)], first, tuple(strides[columns[run[-1]]] for run in runs))
        values[load] = result(sources.setdefault(source, len(sources)), load.dtype)
    if len(sources) > PARTS or (len(extents) > 1 and extents[-1] % LOWEST_PART):
        return None
    written = tuple((tuple(map(digits, index)), digits(substitute(value, values))) for index, value in writes)
    return _Segment(output, (*rows, *columns), extents, tuple(sources), written)


def _as_it_is(gemm: TemplateCall, number: int) -> _Segment:
    index, value = own_axes(gemm.output.sizes), result(0, gemm.output.dtype)
    columns, source = gemm.output.sizes[1:], Source(number, 0, (1,))
    return _Segment(gemm.output, tuple(variables(index)), columns, (source,), ((index, value),))


# ---- The pass ----


def form_skinny_gemms(graph: Graph, layouts: StridedLayouts, machine: Machine) -> Graph:
    families: dict[object, list[TemplateCall]] = {}
    for node in graph.nodes:
        if isinstance(node, TemplateCall) and (_packing(node) or _qualifies(node, graph, layouts, machine)):
            families.setdefault((node.operands[0], _packing(node)), []).append(node)
    gathering = _Gathering(graph, layouts)
    for family in families.values():
        if len(family) <= MOST_SEGMENTS or _packing(family[0]):
            for start in range(0, len(family), MOST_SEGMENTS):
                gathering.gather(family[start : start + MOST_SEGMENTS])
    return replace(graph, nodes=sorted(gathering.topological_order, key=gathering.topological_order.__getitem__))


def _qualifies(node: TemplateCall, graph: Graph, layouts: StridedLayouts, machine: Machine) -> bool:
    if not is_plain_gemm(node) or len(node.operands[1].sizes) != 2:
        return False
    (rows, depth), left, right, dtype = (
        node.operands[0].sizes,
        layouts[node.operands[0]],
        layouts[node.operands[1]],
        node.operands[0].stored,
    )
    is_plain = left.strides[1] == right.strides[1] == 1 and left.owner.stored == right.owner.stored == dtype
    is_large = depth >= SHALLOWEST and node.operands[1].sizes[0] >= FEWEST_COLUMNS and right.owner in graph.weights
    return is_plain and is_large and is_skinny(rows, depth, machine) and (rows == 1 or dtype.itemsize == 2)


class _Gathering:
    def __init__(self, graph: Graph, layouts: StridedLayouts) -> None:
        self.layouts, self.wanted = layouts, {*graph.results, *graph.updates.values()}
        self.topological_order: dict[Node | ExternCall, int] = {}
        self.writers: dict[Value, Node | ExternCall] = {}
        self.readers: dict[Value, dict[Node | ExternCall, None]] = {}
        for position, node in enumerate(graph.nodes):
            self._add(node, position)

    def _owners(self, values: Sequence[Value]) -> set[Value]:
        return {self.layouts[value].owner for value in values}

    def _add(self, node: Node | ExternCall, position: int) -> None:
        self.topological_order[node] = position
        self.writers.update(dict.fromkeys(node.outputs, node))
        for value in self._owners(node.inputs):
            self.readers.setdefault(value, {})[node] = None

    def _remove(self, node: Node | ExternCall) -> None:
        del self.topological_order[node]
        for value in self._owners(node.inputs):
            del self.readers[value][node]

    def _is_only_for(self, value: Value, nodes: Collection[Node]) -> bool:
        return value not in self.wanted and all(each in nodes for each in self.readers[value])

    def _readers_of(self, nodes: Sequence[Node]) -> list[Node | ExternCall]:
        found = {reader for node in nodes for reader in self.readers.get(node.output, ()) if reader not in nodes}
        return sorted(found, key=self.topological_order.__getitem__)

    def gather(self, gemms: Sequence[TemplateCall]) -> None:
        before, prologue = self._prologue(gemms) if gemms[0].operands[0].sizes[0] == 1 else ([], None)
        for between in dict.fromkeys((self._between(gemms), ())):
            epilogues = self._epilogues(gemms, between)
            taken, node = [*gemms, *between, *epilogues], self._node(gemms, prologue, epilogues)
            position = max(self.topological_order[each] for each in taken)
            if epilogues and self._is_valid(node, taken, position):
                break
        else:  # The weights are there from the start, so the products themselves can always move up to the first.
            taken, node, position = list(gemms), self._node(gemms, prologue, {}), self.topological_order[gemms[0]]
        for each in (*before, *taken):
            self._remove(each)
        self._add(node, position)

    def _node(
        self, gemms: Sequence[TemplateCall], prologue: _Prologue | None, epilogues: dict[Node, _Segment]
    ) -> SkinnyGemm:
        read = {source.weight for each in epilogues.values() for source in each.sources}
        stored = (_as_it_is(each, number) for number, each in enumerate(gemms) if number not in read)
        scatters = tuple(each for each in epilogues if isinstance(each, Scatter))
        return SkinnyGemm(gemms[0].output, tuple(gemms), prologue, (*epilogues.values(), *stored), scatters)

    def _is_valid(self, node: SkinnyGemm, taken: Sequence[Node], position: int) -> bool:
        """Whether it repeats no work, reads nothing that it writes, and is in time with all that others need."""
        work = sum(len(each.sources) * math.prod(each.columns) for each in node.segments)
        bases = [self.layouts[each.base].owner for each in node.scatters]
        return (
            len(node.segments) <= MOST_SEGMENTS
            and work <= sum(each.output.sizes[1] for each in node.gemms)
            and len(set(bases)) == len(bases)
            and self._owners(node.operands).isdisjoint(bases)
            and self._owners(node.inputs).isdisjoint(each.output for each in taken)
            and all(each.output in node.outputs or self._is_only_for(each.output, taken) for each in taken)
            and all(
                self.topological_order[each] > position
                for value in node.outputs
                for each in self.readers.get(value, ())
            )
        )

    def _between(self, gemms: Sequence[TemplateCall]) -> tuple[Map, ...]:
        """The readers that several elementwise nodes share, such as the sum with a bias."""
        maps = (each for each in self._readers_of(gemms) if isinstance(each, Map) and each.constraint is None)
        return tuple(each for each in maps if all(isinstance(x, Map | Scatter) for x in self._readers_of([each])))

    def _epilogues(self, gemms: Sequence[TemplateCall], between: Sequence[Map]) -> dict[Node, _Segment]:
        """The readers that can be epilogues. A product that another reader needs is stored, for all its readers."""
        found: dict[Node, _Segment] = {}
        for reader in self._readers_of([*gemms, *between]):
            if isinstance(reader, Map | Scatter):
                whole = reader
                for each in reversed(between):
                    whole = inlined(each, whole)
                if segment := _segment(whole, gemms):
                    found[reader] = segment
        for _ in gemms:
            for value in (each.output for each in gemms if not self._is_only_for(each.output, [*found, *between])):
                found = {reader: segment for reader, segment in found.items() if reader not in self.readers[value]}
        return found

    def _prologue(self, gemms: Sequence[TemplateCall]) -> tuple[list[Node], _Prologue]:
        """The single row, and the nodes that the kernel takes over in order to compute it."""
        left, axis = gemms[0].operands[0], counter("k", gemms[0].operands[0].sizes[1])
        place, node = self.layouts[left], self.writers.get(self.layouts[left].owner)
        if not (
            isinstance(node, Map) and node.output.elements == extent(axis) and self._is_only_for(node.output, gemms)
        ):
            return [], _Prologue(axis, Load(left, (ZERO, axis)))
        index = indexing.unflatten(axis, node.domain)
        position = indexing.offset(index, node.domain, self.layouts[node.output].strides)
        if node.output.stored != left.stored or indexing.as_strides(position, [axis]) != (0, place.strides[1:]):
            return [], _Prologue(axis, Load(left, (ZERO, axis)))
        taken: list[Node] = [node, *self._reductions(node, extent(axis))]
        reductions = sorted(
            (each for each in taken if isinstance(each, Reduce)), key=self.topological_order.__getitem__
        )

        def along_row(each: Map | Reduce) -> Expr:
            body = indexing.at(each.body, each.domain, indexing.unflatten(axis, each.domain))
            numbers = {reduction.output: number for number, reduction in enumerate(reductions)}
            loads = [load for load in loads_of(body) if load.buffer in numbers]
            return substitute(body, {load: result(numbers[source_of(load)], load.dtype) for load in loads})

        return taken, _Prologue(axis, along_row(node), tuple(reductions), tuple(map(along_row, reductions)))

    def _reductions(self, node: Map, depth: int) -> list[Reduce]:
        """Those over one row of that length, which nothing needs but `node` and the others."""
        found: list[Reduce] = []
        writers = (self.writers.get(value) for value in node.inputs)
        for each in sorted(
            (each for each in writers if isinstance(each, Reduce)), key=lambda each: -self.topological_order[each]
        ):
            is_one_row = each.output.elements == 1 and math.prod(each.extents) == depth <= LONGEST_RESIDENT_ROW
            is_scalar = len(COMBINERS[each.combiner].fields) == 1
            if is_one_row and is_scalar and self._is_only_for(each.output, [node, *found]):
                found.append(each)
        return found
