"""PyTorch's grouped GEMM, whose groups are runs of one axis, and the form of it that transformers has for any dtype."""

from collections.abc import Sequence

import torch

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.experts import routed_gemm
from tilewright.graph.ops.matmul import gemm, require_multipliable
from tilewright.graph.ops.registry import expect, lowers, require
from tilewright.graph.ops.searching import owners
from tilewright.ir.expr import as_expr, const, select
from tilewright.ir.size import is_narrow
from tilewright.kernels.experts.weight_gradient import ExpertWeightGradient


def _by_rows(g: Builder, x: Value, weight: Value, ends: Value) -> Value:
    """Each run of rows of `x` times its own (N, K) weight. PyTorch leaves the rows after the last run undefined."""
    expect(ends.sizes == weight.sizes[:1] and x.sizes[1] == weight.sizes[2])
    return routed_gemm(g, x, owners(g, ends, x.sizes[0]), weight)


def _by_runs_of_k(g: Builder, a: Value, b: Value, ends: Value) -> Value:
    """Of a (K, M) and a (K, N) operand."""
    expect(a.sizes[0] == b.sizes[0])
    require(is_narrow(a.sizes[0]), "it has too many rows")
    return g.call(ExpertWeightGradient(), a, b, ends)[0]


def _with_zeros_after(g: Builder, x: Value, ends: Value) -> Value:
    end = g.read(ends, [as_expr(ends.sizes[0] - 1)])
    return g.map(x.sizes, x.stored, lambda index: select(index[0] < end, g.read(x, index), const(0, x.dtype)))


@lowers("_grouped_mm")
def grouped_mm(
    g: Builder,
    result: Fake,
    a: Value,
    b: Value,
    offs: Value | None = None,
    bias: Value | None = None,
    out_dtype: torch.dtype | None = None,
) -> Value:
    require_multipliable(result, a, b)
    expect(bias is None)
    if offs is None:
        return gemm(g, a, g.transposed(b))
    if len(b.sizes) == 3:
        return _by_rows(g, a, g.transposed(b), offs)
    if len(a.sizes) == 3:
        return g.transposed(_by_rows(g, g.transposed(b), a, offs))
    return _by_runs_of_k(g, g.transposed(a), b, offs)


@lowers("transformers.grouped_mm_fallback")
def any_dtype(g: Builder, result: Fake, input: Value, weight: Value, offs: Value) -> Value:
    return _with_zeros_after(g, grouped_mm(g, result, input, weight, offs), offs)


@lowers("transformers.grouped_mm_fallback_backward")
def any_dtype_backward(
    g: Builder, results: Sequence[Fake], input: Value, weight: Value, offs: Value, grad_output: Value
) -> list[Value]:
    require_multipliable(results[0], input, weight, grad_output)
    return [
        _with_zeros_after(g, _by_rows(g, grad_output, weight, offs), offs),
        _by_runs_of_k(g, input, grad_output, offs),
    ]
