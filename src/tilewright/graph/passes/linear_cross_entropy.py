"""Keeps the logits of an output layer, and their gradient, from being stored whole.

The loss needs only reductions of each row of logits, and a GEMM's epilogue can start those. The gradient is an operand
of two GEMMs, so it is made and used a chunk of the vocabulary at a time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from operator import add

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, replaced, rounded
from tilewright.graph.ir.indexing import axes
from tilewright.graph.ir.nodes import (
    Elementwise,
    ExternCall,
    Fake,
    Graph,
    Map,
    Node,
    Reduce,
    TemplateCall,
    Value,
    loads_of,
    source_of,
)
from tilewright.graph.ops.movement import concatenate
from tilewright.graph.passes.rewriting import is_plain_gemm, live_nodes, value_of, window_of
from tilewright.ir.expr import Binary, Call, Expr, Load, equal, select
from tilewright.ir.simplify import simplify
from tilewright.ir.size import Size, ceil_div, constant, product, round_up
from tilewright.ir.visit import subexpressions, substitute
from tilewright.kernels.core.device import Machine

FEWEST_CLASSES, FEWEST_LOGITS = 2**14, 2**25  # With fewer, the logits are small beside a model's other activations.
CHUNKS, CHUNK_UNIT = 4, 256


def are_large(rows: object, classes: object) -> bool:
    """Whether such logits are worth computing twice, to save their memory. Rows that vary count as many."""
    if not isinstance(classes, int) or classes < FEWEST_CLASSES:
        return False
    return not isinstance(rows, int) or rows * classes >= FEWEST_LOGITS


def fuse_linear_cross_entropy(graph: Graph, machine: Machine) -> Graph:
    """Needs maps not yet inlined. It follows horizontal fusion, which would join the chunks again."""
    shapes = (x.sizes for node in graph.nodes if _is_matmul(node) for x in (*node.outputs, *node.inputs))
    if not any(are_large(*shape) or are_large(*shape[::-1]) for shape in shapes):
        return graph
    rewrite = _Rewrite(graph, machine)
    by_logits: dict[Value, list[_Reader]] = {}
    for node in rewrite.live:
        if _is_matmul(node) and are_large(*node.outputs[0].sizes):
            rewrite.reduce_labels(node.outputs[0])
        if reader := rewrite.reader_of_gradient(node):
            by_logits.setdefault(source_of(reader.logit), []).append(reader)
    for logits, readers in by_logits.items():
        rewrite.in_chunks(logits, readers)
    return replace(graph, nodes=_in_order(each for node in graph.nodes for each in rewrite.changes.get(node, (node,))))


def _is_matmul(node: Node | ExternCall) -> bool:
    return (
        isinstance(node, TemplateCall) and is_plain_gemm(node) and not window_of(node) and len(node.output.sizes) == 2
    )


def _in_order(nodes: Iterable[Node | ExternCall]) -> list[Node | ExternCall]:
    """As they are, but that what a node needs comes before it."""
    positions = {node: position for position, node in enumerate(nodes)}
    definitions = {value: node for node in positions for value in node.outputs}
    found: dict[Node | ExternCall, None] = {}
    for node in positions:
        pending = [node]
        while pending:
            needed = (definitions[x] for x in pending[-1].inputs if x in definitions)
            if (first := next((each for each in needed if each not in found), None)) is None:
                found[pending.pop()] = None
            else:
                pending.append(first)
    return list(found)


@dataclass(frozen=True)
class _Reader:
    """A GEMM or a column sum that reads the gradient, as operand `number` and with the classes along `axis` of that.

    `gradient` is an element of a (rows, classes) matrix of `sizes`, and `logit` the load that it is made from.
    """

    node: TemplateCall | Reduce
    number: int
    axis: int
    sizes: tuple[Size, Size]
    gradient: Expr
    logit: Load


class _Rewrite:
    """`changes` has what takes the place of each node. That may stand before nodes that it reads."""

    def __init__(self, graph: Graph, machine: Machine) -> None:
        self.g, self.live = Builder(machine), live_nodes(graph)
        self.wanted = graph.wanted
        self.changes: dict[Node | ExternCall, list[Node | ExternCall]] = {}
        for node in graph.nodes:
            self.g.add(node)

    def _expanded(self, expr: Expr, is_opened: Callable[[Load], bool]) -> Expr:
        """With those maps that it loads written out."""
        while indexing.is_compact(expr):
            maps = {x: self.g.opened(x) for x in loads_of(expr) if is_opened(x) and self.g.opened(x) is not x}
            if not maps:
                break
            expr = simplify(substitute(expr, maps))
        return expr

    def _readers(self, logits: Value) -> Iterator[tuple[Node | ExternCall, Expr | None]]:
        """The nodes that read `logits`, or maps of them. A reduction, or a map that gathers, comes with its body."""
        maps = {logits}
        for node in self.live:
            if maps.isdisjoint(node.inputs):
                continue
            body = self._expanded(node.body, lambda x: x.buffer in maps) if isinstance(node, Map | Reduce) else None
            if (
                isinstance(node, Map)
                and body is not None
                and not (_gathers(body, logits) or node.output in self.wanted)
            ):
                maps.add(node.output)
            else:
                yield node, body

    # ---- The loss ----

    def reduce_labels(self, logits: Value) -> None:
        """Finds each label's logit as a sum along its row, if all other readers are such reductions too."""
        g, readers, (rows, classes) = self.g, dict(self._readers(logits)), logits.sizes
        statistics = {value for node in readers for value in node.outputs}
        bodies: dict[Elementwise, Expr] = {}
        for node, body in readers.items():
            if not (isinstance(node, Elementwise) and body is not None and indexing.is_compact(body)):
                return
            loads, gathers = [x for x in loads_of(body) if x.buffer is logits], _gathers(body, logits)
            is_by_row = isinstance(node, Reduce) and node.extents == (classes,) and statistics.isdisjoint(body.buffers)
            if (
                len(loads) > 1
                or product(node.domain) != (rows if gathers else rows * classes)
                or not (gathers or is_by_row)
            ):
                return
            bodies[node] = body
        if not any(_gathers(body, logits) for body in bodies.values()):
            return
        for node, body in bodies.items():
            start, g.name = len(g.graph.nodes), node.output.name
            for load in _gathers(body, logits):
                (row, label), column = load.indices, axes((*node.domain, classes))[-1]
                term = select(equal(column, label), Load(logits, (row, column)), 0.0)
                found = g.reduce("sum", node.domain, (classes,), lambda *_: term)  # noqa: B023
                body = substitute(body, {load: g.read(found, axes(node.domain))})
            self.changes[node] = [*g.graph.nodes[start:], replace(node, body=body)]

    # ---- Its gradient ----

    def reader_of_gradient(self, node: Node | ExternCall) -> _Reader | None:
        if isinstance(node, Reduce) and node.combiner == "sum" and len(node.extents) == 1:
            sizes = node.extents[0], node.output.elements
            if not (are_large(*sizes) and sizes[1] in node.output.sizes):
                return None
            row, column = axes(sizes)
            place = (*indexing.unflatten(column, node.output.sizes), row)
            return self._reader(node, 0, 1, sizes, indexing.at(node.body, node.domain, place))
        for number, operand in enumerate(node.inputs if _is_matmul(node) else ()):
            for axis in range(2):
                if are_large(*(sizes := (operand.sizes[1 - axis], operand.sizes[axis]))):
                    assert isinstance(node, TemplateCall)
                    element = self.g.read(operand, axes(sizes)[:: 1 if axis else -1])
                    if found := self._reader(node, number, axis, sizes, element):
                        return found
        return None

    def _reader(
        self, node: TemplateCall | Reduce, number: int, axis: int, sizes: tuple[Size, Size], element: Expr
    ) -> _Reader | None:
        """If `element` is made from the exponentials of one stored matrix, and from a test for the label."""
        row, column = axes(sizes)
        gradient = self._expanded(element, lambda load: column in load.variables)
        if not indexing.is_compact(gradient):
            return None
        dense = [each for each in subexpressions(gradient) if {row, column} <= each.variables]
        matrices = [each for each in dense if isinstance(each, Load)]
        has_label = any(isinstance(each, Binary) and each.op == "==" for each in dense)
        is_gradient = len(matrices) == 1 and has_label and any(isinstance(x, Call) and "exp" in x.name for x in dense)
        return _Reader(node, number, axis, sizes, gradient, matrices[0]) if is_gradient else None

    def _are_independent(self, readers: Sequence[_Reader]) -> bool:
        """Whether all can run where the first does: none needs another's result, nor anything that PyTorch does."""
        first, last = (self.live.index(each.node) for each in (readers[0], readers[-1]))
        late = set[Value]()
        for node in self.live[first:last]:
            if isinstance(node, ExternCall) or any(node is x.node for x in readers) or not late.isdisjoint(node.inputs):
                late.update(node.outputs)
        return all(late.isdisjoint(each.node.inputs) for each in readers)

    def in_chunks(self, logits: Value, readers: Sequence[_Reader]) -> None:
        """Logits that are computed again for these readers alone are computed in chunks too."""
        g, start, classes = self.g, len(self.g.graph.nodes), constant(readers[0].sizes[1])
        if any(each.sizes != readers[0].sizes for each in readers) or not self._are_independent(readers):
            return
        source, nodes = g.definitions.get(logits), {each.node for each in readers}
        is_private = (
            isinstance(source, TemplateCall) and _is_matmul(source) and nodes >= dict(self._readers(logits)).keys()
        )
        is_private = is_private and all(each.logit.indices == axes(each.sizes) for each in readers)
        width = constant(round_up(ceil_div(classes, CHUNKS), CHUNK_UNIT))
        parts: dict[_Reader, list[Value]] = {each: [] for each in readers}
        for first, end in pairwise((*range(0, classes, width), classes)):
            for reader in readers:
                g.name = reader.node.output.name
                chunk = self._chunk(reader, range(first, end), source if is_private else None)
                parts[reader].append(self._read(reader, chunk, range(first, end)))
        ends = [self._joined(reader, found) for reader, found in parts.items()]
        self.changes |= {reader.node: [end] for reader, end in zip(readers, ends, strict=True)}
        self.changes[readers[0].node][:0] = g.graph.nodes[start:]

    def _slice(self, operand: Value, axis: int, span: range) -> Value:
        sizes, whole = replaced(operand.sizes, axis, len(span)), value_of(self.g, operand)
        return self.g.view(whole, sizes, lambda i: replaced(i, axis, i[axis] + span.start))

    def _chunk(self, reader: _Reader, span: range, source: Node | None) -> Value:
        g, sizes = self.g, (reader.sizes[0], len(span))
        (row, column), stored = axes(sizes), reader.node.inputs[reader.number].stored
        gradient, logit = (
            indexing.at(x, reader.sizes, (row, simplify(column + span.start))) for x in (reader.gradient, reader.logit)
        )
        if isinstance(source, TemplateCall):
            [found] = g.call(source.template, value_of(g, source.operands[0]), self._slice(source.operands[1], 0, span))
            # The row statistics are those of rounded logits. Near a probability of 1, others would not cancel.
            gradient = substitute(gradient, {logit: rounded(g.read(found, (row, column)), found.stored)})
        # A row's factor has a division. Inlined, it would be done for each element, and take NVRTC minutes to compile.
        factors = [x for x in loads_of(gradient) if column not in x.variables and g.opened(x) is not x]
        gradient = substitute(gradient, {x: Load(g.operand(source_of(x), "strided"), x.indices) for x in factors})
        return g.map(sizes, stored, lambda _: gradient)

    def _read(self, reader: _Reader, chunk: Value, span: range) -> Value:
        """The reader's result for one chunk."""
        g, node = self.g, reader.node
        if isinstance(node, Reduce):
            return g.reduce("sum", chunk.sizes[1:], chunk.sizes[:1], lambda i, k: g.read(chunk, (*k, *i)))
        other = node.operands[1 - reader.number]
        operands = (chunk, self._slice(other, 1, span)) if reader.axis else (g.transposed(chunk), value_of(g, other))
        return g.call(node.template, *operands[:: -1 if reader.number else 1])[0]

    def _joined(self, reader: _Reader, parts: Sequence[Value]) -> Map:
        g, output = self.g, reader.node.output
        if isinstance(reader.node, TemplateCall) and reader.axis:  # The classes are its K.
            return Map(output, reduce(add, (g.read(each, axes(output.sizes)) for each in parts)))
        sizes = replaced(parts[0].sizes, reader.number, reader.sizes[1])
        whole = concatenate(g, Fake(sizes, parts[0].stored, (), g.machine.device), parts, reader.number)
        return Map(output, g.read(g.reshape(whole, output.sizes), axes(output.sizes)))


def _gathers(body: Expr, logits: Value) -> list[Load]:
    """The loads whose column, and not whose row, depends on data."""
    return [x for x in loads_of(body) if x.buffer is logits and x.indices[1].buffers and not x.indices[0].buffers]
