"""A linear layer whose weight is packed into codes of a few bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.matmul import gemm
from tilewright.graph.ops.registry import lowers, require
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.size import product
from tilewright.kernels.gemm.skinny_heuristics import is_skinny
from tilewright.kernels.gemm.template import Gemm
from tilewright.language.core.formats import Reader, affine_format


def unpack(packed: Tensor, scales_and_zeros: Tensor, bits: int, group: int) -> Tensor:
    """The (N, K) weight that is stored in `affine_format(bits, group)`."""
    shifts = torch.arange(0, 8 * packed.itemsize, bits, dtype=torch.int32, device=packed.device)
    codes = (packed[..., None] >> shifts & (2**bits - 1)).view(len(packed), -1, group)
    scales, zeros = scales_and_zeros.view(len(packed), -1, 2)[:, : codes.shape[1]].float().split(1, dim=2)
    weight: Tensor = codes * scales + zeros
    return weight.flatten(1).to(scales_and_zeros.dtype)


@torch.library.custom_op("tilewright::packed_linear", mutates_args=())
def packed_linear(x: Tensor, packed: Tensor, scales_and_zeros: Tensor, bits: int, group: int) -> Tensor:
    return F.linear(x.to(scales_and_zeros.dtype), unpack(packed, scales_and_zeros, bits, group))


@packed_linear.register_fake
def _result(x: Tensor, packed: Tensor, scales_and_zeros: Tensor, bits: int, group: int) -> Tensor:
    return scales_and_zeros.new_empty((*x.shape[:-1], packed.shape[0]))


@lowers("tilewright.packed_linear")
def lower(g: Builder, result: Fake, x: Value, packed: Value, scales_and_zeros: Value, bits: int, group: int) -> Value:
    """A skinny GEMM dequantises the weight as it multiplies. A large M repays dequantising it first, in the arena."""
    require(
        x.stored == scales_and_zeros.stored and x.dtype == FLOAT32 and x.elements, f"its input is empty or a {x.stored}"
    )
    format, m, n, k = affine_format(bits, group), product(x.sizes[:-1]), packed.sizes[0], x.sizes[-1]
    left = g.reshape(x, (m, k))
    if is_skinny(m, k, g.machine):
        return g.reshape(g.call(Gemm(x.stored, packing=format), left, packed, scales_and_zeros)[0], result.shape)

    def reader(matrix: Value) -> Reader:
        return lambda *index: g.read(matrix, index)

    weight = g.map((n, k), x.stored, lambda i: format.dequantize((reader(packed), reader(scales_and_zeros)), *i))
    return g.reshape(gemm(g, left, weight), result.shape)
