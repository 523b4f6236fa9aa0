"""A linear layer whose weight is packed into codes of a few bits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Value
from tilewright.graph.ops.matmul import product
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.passes.skinny_gemm import PackedProduct, has_few_rows
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Expr, binary, cast
from tilewright.kernels.gemm.skinny_heuristics import WORD_BITS, Packing


def unpack(words: Tensor, ranges: Tensor, bits: int, group: int) -> Tensor:
    """The (columns, depth) weight. See `kernels.gemm.skinny.Weight` for the format."""
    shifts = torch.arange(0, WORD_BITS, bits, dtype=torch.int32, device=words.device)
    codes = (words[..., None] >> shifts & (2**bits - 1)).view(len(words), -1, group)
    scales, minima = ranges.view(len(words), -1, 2)[:, : codes.shape[1]].float().split(1, dim=2)
    weight: Tensor = codes * scales + minima
    return weight.flatten(1).to(ranges.dtype)


@torch.library.custom_op("tilewright::packed_linear", mutates_args=())
def packed_linear(x: Tensor, words: Tensor, ranges: Tensor, bits: int, group: int) -> Tensor:
    return F.linear(x.to(ranges.dtype), unpack(words, ranges, bits, group))


@packed_linear.register_fake
def _result(x: Tensor, words: Tensor, ranges: Tensor, bits: int, group: int) -> Tensor:
    return ranges.new_empty((*x.shape[:-1], words.shape[0]))


@lowers("tilewright.packed_linear")
def lower(g: Builder, result: Tensor, x: Value, words: Value, ranges: Value, bits: int, group: int) -> Value:
    """A few rows unpack the weight as they multiply. Many rows repay unpacking it first, into the arena."""
    require(x.stored == ranges.stored and x.dtype == FLOAT32 and x.elements, f"its input is empty or a {x.stored}")
    packing, rows, columns, depth = Packing(bits, group), math.prod(x.sizes[:-1]), words.sizes[0], x.sizes[-1]
    left = g.reshape(x, (rows, depth))
    if has_few_rows(rows, depth, g.machine):
        operands = g.operand(left, "rows"), g.operand(words, "rows"), None, g.operand(ranges, "rows"), packing
        return g.reshape(g.define(PackedProduct, (rows, columns), x.stored, *operands), result.shape)

    def element(index: Index) -> Expr:
        column, k = index
        word = g.read(words, (column, k // packing.per_word))
        code = binary("&", binary(">>", word, k % packing.per_word * bits), 2**bits - 1)
        scale, minimum = (g.read(ranges, (column, k // group * 2 + part)) for part in range(2))
        return cast(code, FLOAT32) * scale + minimum

    return g.reshape(product(g, left, g.map((columns, depth), x.stored, element)), result.shape)
