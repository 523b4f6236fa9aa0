"""Moves the scales of a GEMM's operands into its epilogue."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tilewright.graph.ir.builder import Builder, is_view, replaced
from tilewright.graph.ir.indexing import Index, axes
from tilewright.graph.ir.nodes import Graph, TemplateCall, Value
from tilewright.graph.ops.scalars import divide
from tilewright.graph.passes.rewriting import element_of, rewrite_gemms, value_of, window_of
from tilewright.ir.expr import Binary, Cast, Expr
from tilewright.kernels.core.device import Machine
from tilewright.kernels.gemm.template import Gemm

_WIDE_RANGES = (torch.bfloat16, torch.float32)


class _Scaled(NamedTuple):
    """An input or a weight, which is multiplied or divided by a scale for each row."""

    plain: Value
    scale: Value
    apply: Callable[[Expr, Expr], Expr]
    has_wide_range: bool


def hoist_gemm_scales(graph: Graph, machine: Machine) -> Graph:
    """`(a * s) @ b` becomes `(a @ b) * s`, if `s` is constant along K and `a` is an input or a weight.

    The GEMM then reads `a` where it lies, and converts it as it loads: an int8 weight is never stored at full width.
    """
    return rewrite_gemms(graph, machine, _hoisted)


def _hoisted(g: Builder, node: TemplateCall) -> Value | None:
    factored = [None if window_of(node) else _factored(g, each) for each in node.operands]
    if not any(factored):
        return None
    if all(each and each.has_wide_range for each in factored):
        factored[0] = None  # The scales may be what keeps the products within float32's range.
    a, b = (each.plain if each else value_of(g, x) for each, x in zip(factored, node.operands, strict=True))
    [found] = g.call(Gemm(a.stored, unscaled=a.stored == torch.float16), a, b)
    scales = [(x.apply, g.transposed(x.scale) if is_b else x.scale) for is_b, x in enumerate(factored) if x]

    def scaled(index: Index) -> Expr:
        total = g.element(found, index)
        for apply, scale in scales:
            total = apply(total, g.element(scale, index))
        return total

    return g.map(found.sizes, node.output.stored, scaled)


def _factored(g: Builder, x: Value) -> _Scaled | None:
    apply: Callable[[Expr, Expr], Expr]
    match g.opened(element_of(g, x)):
        case Binary("*", a, b):
            apply, choices = Expr.__mul__, [(a, b), (b, a)]
        case Binary("/", a, b):  # The reciprocal of a tiny divisor would overflow.
            apply, choices = divide, [(a, b)]
        case _:
            return None
    k = axes(x.sizes)[-1]
    for plain, factor in choices:
        source = g.opened(plain)
        while isinstance(source, Cast):
            source = source.value
        is_given = is_view(source) and not source.buffers & g.definitions.keys()
        if is_given and k in plain.variables and k not in factor.variables:
            scale = g.map(replaced(x.sizes, -1, 1), torch.float32, lambda _: factor)  # noqa: B023
            is_wide = any(each.stored in _WIDE_RANGES for each in source.buffers if isinstance(each, Value))
            return _Scaled(g.map(x.sizes, x.stored, lambda _: plain), scale, apply, is_wide)  # noqa: B023
    return None
