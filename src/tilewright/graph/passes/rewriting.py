"""The driver of the passes that replace a node by something equal that is built with the lowerings' own tools."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.nodes import ExternCall, Graph, Map, Node, Reduce, TemplateCall, Value, source_of
from tilewright.ir.expr import Expr, Load
from tilewright.ir.simplify import simplify
from tilewright.ir.visit import rewriter
from tilewright.kernels.core.device import Machine
from tilewright.kernels.gemm.dense import Gather
from tilewright.kernels.gemm.template import Gemm

Rule: TypeAlias = Callable[[Builder, TemplateCall], Value | None]


def rewrite_gemms(graph: Graph, machine: Machine, rule: Rule) -> Graph:
    """Offers `rule` each GEMM or convolution of two plain operands, in order. It gives a replacement, or `None`.

    The graph must be as it was imported, with its maps not yet inlined. What is no longer read is left to that pass.
    """
    g, replaced = Builder(machine), set[Value]()
    g.graph = replace(graph, nodes=[])

    def composed(expr: Expr) -> Expr:
        return g.read(source_of(expr), expr.indices) if isinstance(expr, Load) and expr.buffer in replaced else expr

    for node in graph.nodes:
        if isinstance(node, Map | Reduce) and not replaced.isdisjoint(node.body.buffers):
            body = simplify(rewriter(composed)(node.body))
            node = replace(node, body=body) if indexing.is_compact(body) else node
        elif isinstance(node, TemplateCall) and is_plain_gemm(node):
            g.name = node.output.name
            if (found := rule(g, node)) is not None:
                assert found.stored == node.output.stored
                node = Map(node.output, g.read(g.reshape(found, node.output.sizes), indexing.axes(node.output.sizes)))
                replaced.add(node.output)
        g.add(node)
    return g.graph


def live_nodes(graph: Graph) -> list[Node | ExternCall]:
    needed, live = set(graph.wanted), []
    for node in reversed(graph.nodes):
        if not node.outputs or not needed.isdisjoint(node.outputs) or (isinstance(node, ExternCall) and node.effect):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]


def is_plain_gemm(node: object) -> bool:
    """The rewrites compute in float32, so a float64 GEMM is none."""
    if not (isinstance(node, TemplateCall) and isinstance(node.template, Gemm)):
        return False
    return len(node.operands) == 2 and node.template.dtype.itemsize <= 4 and node.template.scaling is None


def window_of(node: TemplateCall) -> Gather | None:
    assert isinstance(node.template, Gemm)
    return node.template.window


def element_of(g: Builder, operand: Value) -> Expr:
    """An operand's element, in terms of the value that the template was called on."""
    return g.opened(g.read(operand, indexing.axes(operand.sizes)))


def value_of(g: Builder, operand: Value) -> Value:
    """An operand without its layout constraint, which need not be in memory."""
    return g.map(operand.sizes, operand.stored, lambda _: element_of(g, operand))
