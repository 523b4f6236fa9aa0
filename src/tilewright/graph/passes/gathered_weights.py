"""Finds experts that are written out as `weights[chosen]` and a batch of matrix-vector products."""

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index, axes
from tilewright.graph.ir.nodes import Graph, TemplateCall, Value, source_of
from tilewright.graph.ops.experts import can_route, routed_gemm
from tilewright.graph.passes.rewriting import element_of, rewrite_gemms, value_of, window_of
from tilewright.ir.expr import Expr, Load
from tilewright.ir.simplify import simplify
from tilewright.ir.size import is_symbolic, product
from tilewright.kernels.core.device import Machine


def route_gathered_weights(graph: Graph, machine: Machine) -> Graph:
    """Afterwards such a GEMM reads each weight where it lies, and no copy of it is made."""
    return rewrite_gemms(graph, machine, _routed)


def _routed(g: Builder, node: TemplateCall) -> Value | None:
    """An einsum may have joined several experts' matrices along N."""
    for vectors, matrices in () if window_of(node) else (node.operands, node.operands[::-1]):
        (*batch, rows, k), element = matrices.sizes, g.opened(element_of(g, matrices))
        if not (vectors.sizes[-2] == 1 and isinstance(element, Load) and len(element.indices) == 3):
            continue
        table = source_of(element)
        are_alike = table.stored == vectors.stored == node.output.stored
        if not (element.indices[0].buffers and are_alike) or is_symbolic(*table.sizes, rows, k):
            continue
        n = product(table.sizes[1:]) // k
        if (
            n
            and rows % n == 0
            and (found := _as_gather(g, g.reshape(value_of(g, matrices), (*batch, rows // n, n, k))))
        ):
            chosen, weight = found
            x = g.reshape(g.expand(value_of(g, vectors), (*batch, rows // n, k)), (chosen.elements, k))
            if can_route(x, weight):
                return routed_gemm(g, x, chosen, weight)
    return None


def _as_gather(g: Builder, matrices: Value) -> tuple[Value, Value] | None:
    """Which of the experts' matrices each of the batch is, and all of them."""
    *batch, n, k = index = axes(matrices.sizes)
    element = simplify(g.opened(g.read(matrices, index)))
    if not isinstance(element, Load):
        return None
    table, (expert, *inside) = source_of(element), element.indices
    is_apart = expert.variables.isdisjoint((n, k)) and all(x.variables <= {n, k} and not x.buffers for x in inside)
    if not (is_apart and indexing.is_inside([expert], table.sizes[:1])):
        return None

    def source(own: Index) -> list[Expr]:
        return [own[0], *(indexing.at(each, matrices.sizes, (*batch, *own[1:])) for each in inside)]

    chosen = g.map(matrices.sizes[:-2], expert.dtype.as_torch(), lambda _: expert)
    return g.reshape(chosen, (chosen.elements,)), g.view(table, (table.sizes[0], *matrices.sizes[-2:]), source)
