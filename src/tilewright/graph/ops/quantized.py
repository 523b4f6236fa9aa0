"""A linear layer whose weight is packed into codes of a few bits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Value
from tilewright.graph.ops.matmul import gemm
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.passes.skinny_gemm import QuantizedMatmul, is_skinny
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Expr, binary, cast
from tilewright.kernels.gemm.skinny_heuristics import WORD_BITS, Packing


def unpack(packed: Tensor, scales_and_zeros: Tensor, bits: int, group: int) -> Tensor:
    """The (columns, depth) weight. See `kernels.gemm.skinny.Weight` for the format."""
    shifts = torch.arange(0, WORD_BITS, bits, dtype=torch.int32, device=packed.device)
    codes = (packed[..., None] >> shifts & (2**bits - 1)).view(len(packed), -1, group)
    scales, minima = scales_and_zeros.view(len(packed), -1, 2)[:, : codes.shape[1]].float().split(1, dim=2)
    weight: Tensor = codes * scales + minima
    return weight.flatten(1).to(scales_and_zeros.dtype)


@torch.library.custom_op("tilewright::packed_linear", mutates_args=())
def packed_linear(x: Tensor, packed: Tensor, scales_and_zeros: Tensor, bits: int, group: int) -> Tensor:
    return F.linear(x.to(scales_and_zeros.dtype), unpack(packed, scales_and_zeros, bits, group))


@packed_linear.register_fake
def _result(x: Tensor, packed: Tensor, scales_and_zeros: Tensor, bits: int, group: int) -> Tensor:
    return scales_and_zeros.new_empty((*x.shape[:-1], packed.shape[0]))


@lowers("tilewright.packed_linear")
def lower(g: Builder, result: Tensor, x: Value, packed: Value, scales_and_zeros: Value, bits: int, group: int) -> Value:
    """A few rows unpack the weight as they multiply. Many rows repay unpacking it first, into the arena."""
    require(
        x.stored == scales_and_zeros.stored and x.dtype == FLOAT32 and x.elements, f"its input is empty or a {x.stored}"
    )
    packing, rows, columns, depth = Packing(bits, group), math.prod(x.sizes[:-1]), packed.sizes[0], x.sizes[-1]
    left = g.reshape(x, (rows, depth))
    if is_skinny(rows, depth, g.machine):
        operands = (
            g.operand(left, "rows"),
            g.operand(packed, "rows"),
            None,
            g.operand(scales_and_zeros, "rows"),
            packing,
        )
        return g.reshape(g.define(QuantizedMatmul, (rows, columns), x.stored, *operands), result.shape)

    def element(index: Index) -> Expr:
        column, k = index
        word = g.read(packed, (column, k // packing.per_word))
        code = binary("&", binary(">>", word, k % packing.per_word * bits), 2**bits - 1)
        scale, minimum = (g.read(scales_and_zeros, (column, k // group * 2 + part)) for part in range(2))
        return cast(code, FLOAT32) * scale + minimum

    return g.reshape(gemm(g, left, g.map((columns, depth), x.stored, element)), result.shape)
