"""Lines up the columns that a GEMM's readers combine, so that fusion can make those readers epilogues.

An epilogue sees its accumulators only at one position. GEGLU combines a column with the one half of N away, and RoPE
with the one half a head away. So a result is cut into several, one for each set of columns that is read at a position,
and results that are read together form a *segment*. The graph means the same, whether or not the readers then fuse.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, pairwise
from typing import TypeAlias

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import is_view, replaced
from tilewright.graph.ir.indexing import Digits, axes, extent
from tilewright.graph.ir.nodes import (
    ExternCall,
    Graph,
    Map,
    Node,
    Reduce,
    Scatter,
    StridedLayout,
    TemplateCall,
    Value,
)
from tilewright.graph.passes.inline import inlined
from tilewright.ir.expr import ZERO, Const, Expr, Load, Select, total
from tilewright.ir.simplify import simplify
from tilewright.ir.size import constant, hint, is_symbolic, product
from tilewright.ir.visit import subexpressions, substitute
from tilewright.kernels.core.access import contiguous_runs
from tilewright.kernels.core.device import Machine
from tilewright.kernels.experts.template import ExpertGemm
from tilewright.kernels.gemm.columns import SHORTEST_RUN, Columns
from tilewright.kernels.gemm.dense import is_k_major
from tilewright.kernels.gemm.template import Gemm

MOST_PIECES = 8  # Of one result.
LONGEST_CHAIN = 3  # How many maps are followed to see whether two results meet.
Reader: TypeAlias = Map | Scatter
Reads: TypeAlias = tuple[Reader, dict[Load, Columns]]


def form_gemm_segments(graph: Graph, machine: Machine) -> Graph:
    """Needs layouts. Afterwards each GEMM that is no convolution lists its segments."""
    rewriter = _Rewriter(replace(graph, layouts=dict(graph.layouts)), machine)
    for position, node in enumerate(graph.nodes):
        if isinstance(node, TemplateCall) and isinstance(node.template, Gemm) and node.template.window is None:
            rewriter.form_segments(position, node, node.template)
        elif isinstance(node, TemplateCall) and isinstance(node.template, ExpertGemm):
            rewriter.form_gated_segment(position, node, node.template)
    return replace(rewriter.graph, nodes=[node for node in rewriter.nodes if node is not None])


def _forms(reader: Reader) -> Iterator[Reader]:
    """The reader, and then each way for it to write both halves of an axis at once, if it chooses between them."""
    yield reader
    if isinstance(reader, Scatter) and reader.further_writes:
        return
    domain = axes(reader.domain)
    base, index = (reader.base, reader.index) if isinstance(reader, Scatter) else (None, domain)
    tested = {var for x in subexpressions(reader.body) if isinstance(x, Select) for var in x.condition.variables}
    for axis, size in enumerate(reader.domain):
        if domain[axis] in tested and isinstance(size, int) and size % 2 == 0 and size > 2:
            own = axes(sizes := replaced(reader.domain, axis, size // 2))
            (*low_index, low), (*high_index, high) = (
                [
                    indexing.at(each, reader.domain, replaced(own, axis, own[axis] + start))
                    for each in (*index, reader.body)
                ]
                for start in (0, size // 2)
            )
            further = ((tuple(high_index), high),)
            yield Scatter(reader.output, low, base, tuple(low_index), sizes, further, inlined=reader.inlined)


def _columns_read(reader: Reader, value: Value, weight: int) -> dict[Load, Columns] | None:
    """The columns that each load runs through, if all are in step, and read each of their elements once."""
    loads, digits = reader.loads(value), Digits.of(axes(reader.domain))
    for load in loads:
        is_plain = is_view(load) and indexing.is_inside(load.indices, value.sizes)
        finer = is_plain and load.indices[:-1] == loads[0].indices[:-1] and digits.straightened(load.indices[-1])
        if not finer:
            return None
        digits = finer
    forms = list(filter(None, (indexing.as_strides(digits(load.indices[-1]), digits.order) for load in loads)))
    if len(forms) < len(loads) or len({strides for _, strides in forms}) != 1:
        return None
    steps, sizes = forms[0][1], list(map(extent, digits.order))
    if is_symbolic(
        *steps, *(first for first, _ in forms), *(n for n, step in zip(sizes, steps, strict=True) if step != 0)
    ):
        return None
    runs = contiguous_runs(sorted((k for k, step in enumerate(steps) if step), key=lambda k: -steps[k]), sizes, steps)
    extents, strides = tuple(product(sizes[k] for k in run) for run in runs), tuple(steps[run[-1]] for run in runs)
    is_nested = all(outer >= n * inner for (outer, inner), n in zip(pairwise(strides), extents[1:], strict=True))
    is_once = product(reader.domain) == product((*value.sizes[:-1], *extents))
    if (strides[-1:] != (1,) and strides != (2,)) or not (is_nested and is_once):
        return None
    if extents[-1] < SHORTEST_RUN or (len(extents) > 1 and extents[-1] % SHORTEST_RUN):
        return None
    return {load: Columns(weight, first, extents, strides) for load, (first, _) in zip(loads, forms, strict=True)}


def _are_disjoint(pieces: Sequence[Columns]) -> bool:
    """So that no column is computed twice."""
    lengths = ((each, constant(each.extents[-1]) if each.strides[-1] == 1 else 1) for each in pieces)
    runs = sorted((each.at(k), length) for each, length in lengths for k in range(0, constant(each.n), length))
    return all(start + length <= following for (start, length), (following, _) in pairwise(runs))


def _column_in(piece: Columns, column: Expr) -> Expr:
    """The inverse of `Columns.at`."""
    rest, digits = column - piece.first, []
    for stride, unit in zip(piece.strides, indexing.dense_strides(piece.extents), strict=True):
        digits.append(rest // stride * unit)
        rest %= stride
    return simplify(total(digits))


class _Rewriter:
    """`readers` has the positions of the nodes that read each value that owns memory."""

    def __init__(self, graph: Graph, machine: Machine) -> None:
        self.graph, self.machine = graph, machine
        self.wanted = set(graph.wanted)
        self.nodes: list[Node | ExternCall | None] = [None] * len(graph.nodes)
        self.readers: dict[Value, set[int]] = {}
        for position, node in enumerate(graph.nodes):
            self._put(position, node)

    def _put(self, position: int, node: Node | ExternCall | None) -> None:
        old, self.nodes[position] = self.nodes[position], node
        for value in old.inputs if old else ():
            self.readers[self.graph.layouts[value].owner].discard(position)
        for value in node.inputs if node else ():
            self.readers.setdefault(self.graph.layouts[value].owner, set()).add(position)

    def _elementwise_readers(self, value: Value) -> dict[int, Reader]:
        """All the readers, or none if the value must be stored as it is."""
        nodes = {position: self.nodes[position] for position in sorted(self.readers.get(value, ()))}
        found = {position: node for position, node in nodes.items() if isinstance(node, Map | Scatter)}
        bases = [self.graph.layouts[x.base].owner for x in found.values() if isinstance(x, Scatter) and x.base]
        return found if len(found) == len(nodes) and value not in self.wanted and value not in bases else {}

    def form_segments(self, position: int, node: TemplateCall, template: Gemm) -> None:
        operands = list(map(self.graph.view, node.operands))
        most, weights = template.most_accumulators(operands, self.machine), template.weights(operands)
        kinds = [(tuple(each.dtype for each in b), is_k_major(b[0])) for b in weights]

        def fits(pieces: set[Columns]) -> bool:
            are_runs = all(x.strides[-1] == 1 and (kinds[x.weight][1] or len(x.extents) == 1) for x in pieces)
            return len(pieces) <= most and are_runs and all(map(template.can_multiply, pieces))

        values: dict[Columns, Value] = {}
        for (whole,), value in zip(template.segments_of(operands), node.outputs, strict=True):
            values |= (not is_symbolic(whole.n) and self._cut(value, whole, fits)) or {whole: value}
        segments = [[each] for each in values]

        def merge(belong_together: Callable[[Columns, Columns], bool]) -> None:
            for a, b in combinations(segments, 2):
                shapes = {(each.extents, each.strides, kinds[each.weight]) for each in (*a, *b)}
                if len(shapes) == 1 and len(a) + len(b) <= most and any(belong_together(x, y) for x in a for y in b):
                    a += b
                    b.clear()

        if len(values) > 1:
            reached = {columns: self._reached(value, LONGEST_CHAIN) for columns, value in values.items()}
            merge(lambda a, b: not reached[a].isdisjoint(reached[b]))
            # Plain ranges share a tile, and so its loads of A. In a weight's gradient they would be too narrow for TMA.
            if is_k_major(operands[0]) and not template.is_skinny(operands, self.machine):
                lengths = {length for value in values.values() for length in self._reduced_rows(value, LONGEST_CHAIN)}
                if not any(template.takes_row_norms(each, operands, self.machine) for each in lengths):
                    merge(lambda a, _: len(a.extents) == 1)
        first, *further = (values[columns] for segment in segments for columns in segment)
        template = replace(template, segments=tuple(tuple(each) for each in segments if each))
        self._put(position, TemplateCall(first, template, node.operands, tuple(further)))

    def form_gated_segment(self, position: int, node: TemplateCall, template: ExpertGemm) -> None:
        """The experts' GEMM pairs only the two halves of its columns, or the even ones with the odd. Their GEMV can
        line up its slots instead, for the sum of a token's results."""
        n = constant(node.output.sizes[-1])
        pairs = [{Columns(0, k * step, (n // 2,), (stride,)) for k in (0, 1)} for step, stride in ((n // 2, 1), (1, 2))]
        operands = list(map(self.graph.view, node.operands))
        if template.is_gemv(operands, self.machine) and (slots := self._cut_rows(node.output)):
            self._put(position, TemplateCall(slots[0], replace(template, by_slot=True), node.operands, slots[1:]))
        elif n % 2 == 0 and (values := self._cut(node.output, Columns(0, 0, (n,)), pairs.__contains__)):
            first, *further = values.values()
            paired = replace(template, segment=tuple(values))
            self._put(position, TemplateCall(first, paired, node.operands, tuple(further)))

    def _cut_rows(self, value: Value) -> tuple[Value, ...]:
        """If the readers name the row in each load: has them read a value for each row instead, and gives those."""
        readers, (count, n) = self._elementwise_readers(value), map(constant, value.sizes)
        rows = {x: x.indices[0] for each in readers.values() for x in each.loads(value)}
        named = {load: int(row.value) for load, row in rows.items() if isinstance(row, Const)}
        if count == 1 or len(named) < len(rows) or set(named.values()) != set(range(count)):
            return ()
        values = tuple(Value.new(value.name, (1, n), value.stored) for _ in range(count))
        self.graph.layouts |= {each: StridedLayout(each, indexing.dense_strides(each.sizes)) for each in values}
        moved: dict[Expr, Expr] = {load: Load(values[row], (ZERO, load.indices[1])) for load, row in named.items()}
        for position, reader in readers.items():
            self._put(position, reader.rewritten(lambda expr: substitute(expr, moved)))
        return values

    def _reached(self, value: Value, depth: int) -> set[int]:
        """The maps and scatters that could be in the value's epilogue."""
        found = set()
        for position in self.readers.get(value, ()) if depth else ():
            if isinstance(node := self.nodes[position], Map | Scatter) and product(node.domain) == value.elements:
                found |= {position, *(self._reached(node.output, depth - 1) if isinstance(node, Map) else ())}
        return found

    def _reduced_rows(self, value: Value, depth: int) -> Iterator[int]:
        """The lengths of the rows that the value's epilogue might reduce, for which it would need wide tiles."""
        for position in self.readers.get(value, ()) if depth else ():
            if isinstance(node := self.nodes[position], Map | Reduce) and product(node.domain) == value.elements:
                if isinstance(node, Map):
                    yield from self._reduced_rows(node.output, depth - 1)
                elif isinstance(length := product(node.extents), int):
                    yield length

    def _cut(self, value: Value, whole: Columns, fits: Callable[[set[Columns]], bool]) -> dict[Columns, Value]:
        """Has the readers read pieces of `value`, and gives those. It changes nothing if there are none."""
        readers, shared = self._elementwise_readers(value), None
        if len(readers) == 1 and _read_whole(readers, value):
            # A map that several readers share, such as the sum with a bias, is computed by each for its own columns.
            [(shared, node)] = readers.items()
            if not (isinstance(node, Map) and node.constraint is None):
                return {}
            if _read_whole(readers := self._elementwise_readers(node.output), node.output):
                return {}
            readers = {position: inlined(node, reader) for position, reader in readers.items()}
        elif _read_whole(readers, value):
            return {}
        reads: dict[int, Reads] = {}
        for position, reader in readers.items():
            forms = ((form, _columns_read(form, value, whole.weight)) for form in _forms(reader))
            usable = ((x, found) for x, found in forms if found and fits({*found.values()}))
            chosen = next(((x, found) for x, found in usable if _are_disjoint([*{*found.values()}])), None)
            if chosen is None or not all(map(indexing.is_compact, chosen[0].expressions)):
                return {}
            reads[position] = chosen
        pieces = sorted({each for _, found in reads.values() for each in found.values()}, key=lambda each: each.first)
        if pieces == [whole] or len(pieces) > MOST_PIECES or not _are_disjoint(pieces):
            return {}
        values = {each: Value.new(value.name, (*value.sizes[:-1], each.n), value.stored) for each in pieces}
        self.graph.layouts |= {
            each: StridedLayout(each, indexing.dense_strides(each.sizes)) for each in values.values()
        }
        for position, (reader, found) in reads.items():
            moved: dict[Expr, Expr] = {
                load: Load(values[piece], (*load.indices[:-1], _column_in(piece, load.indices[-1])))
                for load, piece in found.items()
            }
            self._put(position, reader.rewritten(lambda expr: substitute(expr, moved)))  # noqa: B023
        if shared is not None:
            self._put(shared, None)
        return values


def _read_whole(readers: dict[int, Reader], value: Value) -> bool:
    """A quick test that cutting has nothing to offer."""
    return all(
        hint(product(each.domain)) >= hint(value.elements) and len(each.loads(value)) == 1 for each in readers.values()
    )
