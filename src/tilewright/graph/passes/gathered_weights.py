"""Finds experts that are written out as `weights[chosen]` and a batch of matrix-vector products."""

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import axes
from tilewright.graph.ir.nodes import Graph, TemplateCall, Value
from tilewright.graph.ops.experts import can_route, routed_gemm
from tilewright.graph.passes.rewriting import element_of, rewrite_gemms, value_of, window_of
from tilewright.ir.expr import Load
from tilewright.ir.size import is_symbolic, product
from tilewright.kernels.core.device import Machine


def route_gathered_weights(graph: Graph, machine: Machine) -> Graph:
    """Afterwards such a GEMM reads each weight where it lies, and no copy of it is made."""
    return rewrite_gemms(graph, machine, _routed)


def _routed(g: Builder, node: TemplateCall) -> Value | None:
    if window_of(node) or len(node.output.sizes) < 3:
        return None
    for vectors, matrices in (node.operands, node.operands[::-1]):
        if vectors.sizes[-2] == 1 and (found := _as_gather(g, matrices)):
            x = g.reshape(value_of(g, vectors), (product(vectors.sizes[:-1]), vectors.sizes[-1]))
            if can_route(x, found[0]):
                return routed_gemm(g, x, *found)
    return None


def _as_gather(g: Builder, matrices: Value) -> tuple[Value, Value] | None:
    """All the experts' matrices, and which of them each of the batch is."""
    *batch, n, k = axes(matrices.sizes)
    match g.opened(element_of(g, matrices)):
        case Load(Value() as table, (expert, *inside)) if expert.buffers and table.stored == matrices.stored:
            is_apart = expert.variables.isdisjoint((n, k)) and all(
                x.variables <= {n, k} and not x.buffers for x in inside
            )
            sizes = table.sizes[0], *matrices.sizes[-2:]
            if is_apart and not is_symbolic(*sizes) and indexing.is_inside([expert], sizes[:1]):
                weight = g.view(
                    table, sizes, lambda i: [i[0], *(indexing.at(x, matrices.sizes, (*batch, *i[1:])) for x in inside)]
                )
                chosen = g.map(matrices.sizes[:-2], expert.dtype.as_torch(), lambda _: expert)
                return weight, g.reshape(chosen, (chosen.elements,))
    return None
