"""Moves the scales of a GEMM's operands into its epilogue."""

import torch

from tilewright.graph.ir.builder import Builder, is_view, replaced
from tilewright.graph.ir.indexing import axes
from tilewright.graph.ir.nodes import Graph, TemplateCall, Value
from tilewright.graph.ops.scalars import divide, tree
from tilewright.graph.passes.rewriting import element_of, rewrite_gemms, value_of, window_of
from tilewright.ir.expr import Binary, Cast, Expr, const
from tilewright.kernels.core.device import Machine
from tilewright.kernels.gemm.template import Gemm


def hoist_gemm_scales(graph: Graph, machine: Machine) -> Graph:
    """`(a * s) @ b` becomes `(a @ b) * s`, if `s` is constant along K and `a` is an input or a weight.

    The GEMM then reads `a` where it lies, and converts it as it loads: an int8 weight is never stored at full width.
    """
    return rewrite_gemms(graph, machine, _hoisted)


def _hoisted(g: Builder, node: TemplateCall) -> Value | None:
    factored = [None if window_of(node) else _factored(g, each) for each in node.operands]
    if not any(factored):
        return None
    a, b = (parts[0] if parts else value_of(g, x) for parts, x in zip(factored, node.operands, strict=True))
    [found], (of_a, of_b) = g.call(Gemm(a.stored, unscaled=a.stored == torch.float16), a, b), factored
    scales = [each for each in (of_a and of_a[1], of_b and g.transposed(of_b[1])) if each is not None]
    factors = found, *scales
    return g.map(found.sizes, node.output.stored, lambda i: tree(Expr.__mul__, [g.element(x, i) for x in factors]))


def _factored(g: Builder, x: Value) -> tuple[Value, Value] | None:
    """An operand that is a scaled input or weight, as that and a factor for each row."""
    match g.opened(element_of(g, x)):
        case Binary("*", a, b):
            choices = [(a, b), (b, a)]
        case Binary("/", a, b):
            choices = [(a, divide(const(1.0), b))]
        case _:
            return None
    k = axes(x.sizes)[-1]
    for plain, factor in choices:
        source = g.opened(plain)
        while isinstance(source, Cast):
            source = source.value
        is_given = is_view(source) and not source.buffers & g.definitions.keys()
        if is_given and k in plain.variables and k not in factor.variables:
            sizes = replaced(x.sizes, -1, 1)
            return g.map(x.sizes, x.stored, lambda _: plain), g.map(sizes, torch.float32, lambda _: factor)  # noqa: B023
    return None
