"""Decides which maps exist in memory. The others are substituted into the nodes that read them, and dead work goes."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import TypeVar

from torch import Tensor

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import is_view
from tilewright.graph.ir.nodes import (
    Elementwise,
    ExternCall,
    Graph,
    Map,
    Node,
    Reduce,
    Value,
    epilogue_results,
    loads_of,
)
from tilewright.ir.expr import Binary, Call, Cast, Const, Expr, Invariant, Load, Select, Var
from tilewright.ir.simplify import is_index, simplify
from tilewright.ir.size import hint, product
from tilewright.ir.visit import substitute

E = TypeVar("E", bound=Elementwise)

CHEAP = 12  # A map that costs no more than this is computed again wherever it is needed.
LARGEST_BODY, MOST_TAPS = 160, 4
WIDE_BROADCAST, MANY_ELEMENTS = 16, 2**20
_CHEAP_FUNCTIONS = ("neg", "abs", "not", "invert", "rsqrt", "isnan", "isinf")


def arithmetic(body: Expr) -> Iterator[Expr]:
    """The distinct operations on elements, without the arithmetic on positions."""
    seen, pending = {body}, [body]
    while pending:
        expr = pending.pop()
        if expr.buffers or expr.dtype.is_float:
            yield expr
            fresh = [each for each in expr.operands if each not in seen]
            seen.update(fresh)
            pending += fresh


def _own_cost(body: Expr) -> int:
    def of(expr: Expr) -> int:
        if isinstance(expr, Load):
            return 0 if is_view(expr) else CHEAP + 1
        if isinstance(expr, Call):
            return 1 if expr.name in _CHEAP_FUNCTIONS else CHEAP + 1
        is_choice_of_source = isinstance(expr, Select) and not expr.condition.buffers
        return int(isinstance(expr, Binary | Select) and not is_choice_of_source)

    return sum(map(of, arithmetic(body)))


def only_moves(body: Expr) -> bool:
    """Whether each element is a constant or an element of some value, as after concatenation or padding."""
    return _own_cost(body) == 0 and not any(
        isinstance(expr, Cast) and not is_index(expr.dtype) for expr in arithmetic(body)
    )


def _summarised(graph: Graph) -> dict[Value, set[Value]]:
    """For each statistic, such as a norm's scale, the values that it sums up. No epilogue of theirs can read it."""
    found: dict[Value, set[Value]] = {}
    maps = {node.output: node for node in graph.nodes if isinstance(node, Map)}
    for node in graph.nodes:
        if isinstance(node, Reduce):
            terms = (x for each in node.inputs if each in maps for x in maps[each].inputs)
            found[node.output] = {*node.inputs, *terms}
        elif isinstance(node, Map):
            statistics = [found[x] for x in node.inputs if x in found and x.elements == node.output.elements]
            found.update({node.output: set().union(*statistics)} if statistics else {})
    return found


def is_stencil(node: Node | ExternCall) -> bool:
    """Whether it is a map that reads its inputs at several places each, as a pooling's gradient does."""
    return isinstance(node, Map) and len(loads_of(node.body)) > 3 * len(node.inputs)


def _costs(graph: Graph) -> dict[Value, float]:
    """What it costs to compute an element again. Work that an epilogue could do once is never worth repeating.

    But a backward has many gradients that several kernels read. To scale one of those would only store a second.
    """
    costs: dict[Value, float] = {}
    others = (x for x in graph.nodes if not (isinstance(x, Map) and x.constraint is None and is_view(x.body)))
    readers = Counter(value for node in (others if graph.recomputed else ()) for value in node.inputs)
    summarised = _summarised(graph)
    for node in graph.nodes:
        costs.update(dict.fromkeys(epilogue_results(node), math.inf))
        if isinstance(node, Map):
            large = [each for each in node.inputs if hint(each.elements) >= hint(node.output.elements)]
            stored = [each for each in large if len(large) == 1 and readers[each] > 1 and costs.get(each) == math.inf]
            stored += [x for each in node.inputs for x in summarised.get(each, ()) if costs.get(x) == math.inf]
            costs[node.output] = _own_cost(node.body) + sum(costs.get(x, 0) for x in node.inputs if x not in stored)
            if graph.recomputed and is_stencil(node):
                costs[node.output] += CHEAP
    return costs


def _partial_maps(graph: Graph) -> set[Node]:
    """Those with fewer elements than the result that they come from. They are no epilogue until joined again."""
    behind: dict[Value, int] = {}
    for node in graph.nodes:
        behind.update({value: hint(value.elements) for value in epilogue_results(node)})
        if isinstance(node, Map):
            behind[node.output] = max((behind.get(each, 0) for each in node.inputs), default=0)
    return {node for node in graph.nodes if isinstance(node, Map) and hint(node.output.elements) < behind[node.output]}


def _share(body: Expr, load: Load) -> float:
    """At most what part of its positions `body` needs `load` at, if it is a concatenation in some way."""

    @cache
    def of(expr: Expr) -> float:
        match expr:
            case _ if expr is load or load.buffer not in expr.buffers:
                return expr is load
            case Select(Binary("<", Var() as axis, Invariant(end)), a, b):
                first = hint(end) / hint(indexing.extent(axis))
                return first * of(a) + (1 - first) * of(b)
            case Select(Binary("<", Binary("%", _, Const(period)), Const(end)) as test, a, b) if not test.buffers:
                return end / period * of(a) + (1 - end / period) * of(b)
        return min(sum(map(of, expr.operands)), 1)

    return of(body)


def _should_inline(node: Map, readers: list[Elementwise], cost: float, is_partial: bool, is_recomputed: bool) -> bool:
    size, loads = sum(1 for _ in arithmetic(node.body)), [reader.loads(node.output) for reader in readers]
    if any(
        sum(1 for _ in arithmetic(r.body)) + size * len(each) > LARGEST_BODY
        for r, each in zip(readers, loads, strict=True)
    ):
        return False
    if is_recomputed and all(hint(product(each.domain)) <= hint(node.output.elements) for each in readers):
        return True
    uses = ((reader, load) for reader, each in zip(readers, loads, strict=True) for load in each)
    is_shared_out = is_partial or cost < math.inf  # An epilogue rather writes into its concatenation.
    evaluations = sum(hint(product(r.domain)) * (_share(r.body, load) if is_shared_out else 1) for r, load in uses)
    if round(evaluations) <= hint(node.output.elements):
        return True
    must_be_stored = any(isinstance(r, Map) and r.constraint not in (None, "copy") and is_view(r.body) for r in readers)
    written = sum(hint(each.output.elements) for each in readers)
    if written >= WIDE_BROADCAST * hint(node.output.elements):
        if written >= MANY_ELEMENTS and len(loads_of(node.body)) > 1 and only_moves(node.body):
            return False  # A small concatenation costs little to store, and is then loaded in vectors.
        cost = _own_cost(node.body) if is_partial else cost  # It is no epilogue, so it would take a launch.
    # A wide window would repeat the work for each tap, until its body is full and a float32 intermediate is stored.
    most = CHEAP if max(map(len, loads), default=0) <= MOST_TAPS else 1
    return not must_be_stored and (cost <= most or only_moves(node.body))


def _reads_nothing_new(node: Map, readers: list[Elementwise], graph: Graph) -> bool:
    """Whether it is a cheap function of one gradient and of saved tensors that its readers load anyway, as a ReLU's
    backward is after a norm. The gradient's own kernel is then spared those loads."""
    if not graph.recomputed or any(isinstance(x, Map) and x.constraint and is_view(x.body) for x in readers):
        return False
    large = [each for each in node.inputs if each.elements == node.output.elements]
    saved = {value for each in large for value in graph.recomputed.get(each, ())}
    is_cheap = sum(each not in graph.recomputed for each in large) == 1 and _own_cost(node.body) <= CHEAP
    return bool(saved) and is_cheap and any(saved <= set(each.inputs) for each in readers)


def inlined(node: Map, reader: E) -> E:
    """A copy of `reader` that computes the elements of `node` for itself."""

    def put_in(expr: Expr) -> Expr:
        # An index may itself read the value, so this repeats until none does.
        while loads := [load for load in loads_of(expr) if load.buffer is node.output]:
            innermost = [load for load in loads if not any(node.output in index.buffers for index in load.indices)]
            bodies = {load: indexing.at(node.body, node.output.sizes, load.indices) for load in innermost}
            expr = simplify(substitute(expr, bodies))
        return expr

    names = tuple(dict.fromkeys((*node.operators, *reader.inlined)))
    return replace(reader.rewritten(put_in), inlined=names)


def _try_to_inline(node: Map, readers: list[Elementwise]) -> bool:
    """Changes all the readers, or none."""
    changed = [inlined(node, reader) for reader in readers]
    if not all(indexing.is_compact(root) for each in changed for root in each.expressions):
        return False
    for reader, each in zip(readers, changed, strict=True):
        vars(reader).update(vars(each))
    return True


def _for_its_effect(node: ExternCall) -> ExternCall:
    """Without its outputs. A draw that only advances the generator computes nothing, so it is no fallback."""

    def run(*inputs: Tensor) -> list[Tensor]:
        node.function(*inputs)
        return []

    return replace(node, function=run, outputs=(), reason="" if node.effect == "draws" else node.reason)


def _with_lone_draws_first(nodes: list[Node | ExternCall]) -> list[Node | ExternCall]:
    """Draws that only advance the generator, such as LayerDrop's, would each cut a CUDA graph in two."""
    effects = (node for node in nodes if isinstance(node, ExternCall) and node.effect)
    first = dict.fromkeys(takewhile(lambda node: node.effect == "draws" and not (node.inputs or node.outputs), effects))
    return [*first, *(node for node in nodes if node not in first)]


def inline_maps(graph: Graph) -> Graph:
    """Afterwards every node's outputs are needed, and every map is to be stored or is an operand."""
    costs, partial = _costs(graph), _partial_maps(graph)
    readers: dict[Value, dict[Node | ExternCall, None]] = {}
    kept: list[Node | ExternCall] = []
    wanted = set(graph.wanted)
    updates = graph.many_updates()  # Each is computed once, so that one kernel can store it and all that follows.
    for original in reversed(graph.nodes):
        users = [user for output in original.outputs for user in readers.pop(output, ())]
        node = replace(original)
        if node.outputs and not users and wanted.isdisjoint(node.outputs):
            if not (isinstance(node, ExternCall) and node.effect):
                continue
            node = _for_its_effect(node)
        elementwise = [user for user in users if isinstance(user, Elementwise)]
        if (
            isinstance(node, Map)
            and node.constraint is None
            and len(elementwise) == len(users)
            and not (len(users) > 1 and any(each.output in updates and is_view(each.body) for each in elementwise))
            and (
                _reads_nothing_new(node, elementwise, graph)
                or _should_inline(
                    node, elementwise, costs[node.output], original in partial, node.output in graph.recomputed
                )
            )
            and _try_to_inline(node, elementwise)
        ):
            for user in elementwise:
                for value in set(node.inputs).intersection(user.inputs):
                    readers.setdefault(value, {})[user] = None
            continue
        kept.append(node)
        for value in node.inputs:
            readers.setdefault(value, {})[node] = None
    return replace(graph, nodes=_with_lone_draws_first(kept[::-1]))
