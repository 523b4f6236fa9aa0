"""Operators that training's graphs are rewritten to, so that several GEMMs are one launch."""

from collections.abc import Sequence
from operator import add

import torch
from torch import Tensor

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.elementwise import elementwise
from tilewright.graph.ops.matmul import gemm
from tilewright.graph.ops.registry import lowers
from tilewright.graph.ops.scalars import tree
from tilewright.kernels.gemm.summed import SummedGemm


@torch.library.custom_op("tilewright::summed_gemms", mutates_args=())
def summed_gemms(
    lefts: Sequence[Tensor], rights: Sequence[Tensor], scales: Sequence[float], addends: Sequence[Tensor]
) -> Tensor:
    """Only ever lowered. The sum of each `(left * scale) @ right`, in the result's shape, and of the addends."""
    raise NotImplementedError


@lowers("tilewright.summed_gemms")
def lowered(
    g: Builder,
    result: Fake,
    lefts: Sequence[Value],
    rights: Sequence[Value],
    scales: Sequence[float],
    addends: Sequence[Value],
) -> Value:
    def scaled(x: Value, scale: float) -> Value:
        return x if scale == 1 else g.map(x.sizes, x.stored, lambda index: g.read(x, index) * scale)

    pairs = zip(map(scaled, lefts, scales), map(g.transposed, rights), strict=True)
    [total] = g.call(SummedGemm(lefts[0].stored), *(each for pair in pairs for each in pair))
    return elementwise(g, result, lambda *terms: tree(add, terms), g.reshape(total, result.shape), *addends)


@torch.library.custom_op("tilewright::swapped_mm", mutates_args=())
def swapped_mm(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, with `right` as the GEMM's A. GEMMs that share their A can be one launch."""
    return left @ right


@lowers("tilewright.swapped_mm")
def swapped(g: Builder, result: Fake, left: Value, right: Value) -> Value:
    return g.transposed(gemm(g, g.transposed(right), left))
