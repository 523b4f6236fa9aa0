"""A linear layer whose weight is packed into codes of a few bits."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.backends.cuda.chips import Feature
from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.matmul import gemm
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scaled_gemm import fp8_linear, takes_fp8
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Expr
from tilewright.ir.size import Size, product
from tilewright.kernels.gemm.dequant import can_stream
from tilewright.kernels.gemm.skinny_heuristics import LARGEST_SKINNY_M, is_skinny
from tilewright.kernels.gemm.template import Gemm
from tilewright.language.core.formats import LANES, Reader, WeightFormat

ROW_BYTES = 16  # TMA needs rows that start at multiples of this.


@dataclass(frozen=True)
class PackedWeight:
    """A weight of (..., N, `k`), as `WeightFormat` describes it.

    If its groups are not runs of inputs, its columns are sorted by group, and `order` has the input of each.
    """

    codes: Tensor
    scales: Tensor
    format: WeightFormat
    k: int
    order: Tensor | None = None

    @staticmethod
    def of(format: WeightFormat, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> "PackedWeight":
        """From a code for each weight, and a scale and a zero point for each block."""
        k = codes.shape[-1]
        codes = _padded(codes.view(torch.uint8) if format.per_word == 1 else codes, format.run)
        if format.per_word == 1:
            codes = codes.view(format.storage.as_torch())
        else:  # The axes of a run are a pair's place in its word, the lane, and the half of the word.
            pairs = codes.to(torch.uint8).unflatten(-1, (-1, format.per_word // 2, LANES, 2)).movedim(-3, -1)
            pairs = pairs[..., ::2] | pairs[..., 1::2] << 4 if format.bits == 4 else pairs
            codes = reinterpreted(pairs.flatten(-4), torch.int32)
        if zeros is not None:
            scales = torch.stack([scales, zeros.to(scales.dtype)], dim=-1).flatten(-2)
        return PackedWeight(codes, _padded(scales, ROW_BYTES // scales.itemsize), format, k)

    def parts(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The inverse of `of`."""
        format, codes = self.format, self.codes
        if format.per_word > 1:
            pairs = reinterpreted(codes, torch.uint8).unflatten(-1, (-1, LANES, 2, 2))
            pairs = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2) if format.bits == 4 else pairs
            codes = pairs.movedim(-1, -3).flatten(-4)
        scales = self.scales[..., : format.per_group * -(-self.k // (format.group or self.k))]
        return codes[..., : self.k], scales[..., :: format.per_group], scales[..., 1::2] if format.has_zeros else None

    def unpack(self, dtype: torch.dtype) -> Tensor:
        found: Tensor = dequantize(self.codes, self.scales, str(self.format), self.k, dtype)
        return found if self.order is None else found.take_along_dim(self.order.argsort().unsqueeze(-2), -1)

    def _values(self, dtype: torch.dtype) -> Tensor:
        if self.codes.dim() > 2:  # One at a time, since float32 would take several times the memory of the result.
            whole = self.codes.new_empty((*self.codes.shape[:-1], self.k), dtype=dtype)
            for number, matrix in enumerate(whole):
                matrix.copy_(self[number]._values(dtype))
            return whole
        codes, scales, zeros = self.parts()
        if self.format.kind == "mxfp4":
            size = (codes & 7).float()
            values = torch.where(size < 4, size / 2, torch.where(size < 7, size - 2, 6)) * (1 - (codes & 8) / 4)
            scales = torch.where(scales == 255, torch.nan, torch.exp2(scales.float() - 127))
        else:
            values = codes.float()

        def spread(blocks: Tensor) -> Tensor:
            blocks = blocks.float().repeat_interleave(self.format.rows, dim=0)[: len(codes)]
            return blocks.repeat_interleave(self.format.group, dim=1)[:, : self.k] if self.format.group else blocks

        return ((values if zeros is None else values - spread(zeros)) * spread(scales)).to(dtype)

    def __getitem__(self, expert: int | Tensor) -> "PackedWeight":
        order = None if self.order is None else self.order[expert]
        return replace(self, codes=self.codes[expert], scales=self.scales[expert], order=order)

    def linear(self, x: Tensor) -> Tensor:
        if self.order is not None and x.shape[-1] == self.k:
            x = x.index_select(-1, self.order % self.k)  # The remainder proves them good, so no launch checks them.
        found: Tensor = quantized_linear(x, self.codes, self.scales, str(self.format), self.k)
        return found


def reinterpreted(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes of each row, whatever the strides."""
    return matrix.contiguous().view(-1).view(dtype).view(*matrix.shape[:-1], -1)


def _padded(matrix: Tensor, multiple: int) -> Tensor:
    return F.pad(matrix, (0, extra)) if (extra := -matrix.shape[-1] % multiple) else matrix.contiguous()


@torch.library.custom_op("tilewright::dequantize", mutates_args=())
def dequantize(codes: Tensor, scales: Tensor, format: str, k: int, dtype: torch.dtype) -> Tensor:
    return PackedWeight(codes, scales, WeightFormat.parse(format), k)._values(dtype).contiguous()


@dequantize.register_fake
def _weight(codes: Tensor, scales: Tensor, format: str, k: int, dtype: torch.dtype) -> Tensor:
    return codes.new_empty((*codes.shape[:-1], k), dtype=dtype)


@torch.library.custom_op("tilewright::quantized_linear", mutates_args=())
def quantized_linear(x: Tensor, codes: Tensor, scales: Tensor, format: str, k: int) -> Tensor:
    return F.linear(x, PackedWeight(codes, scales, WeightFormat.parse(format), k)._values(x.dtype))


@quantized_linear.register_fake
def _result(x: Tensor, codes: Tensor, scales: Tensor, format: str, k: int) -> Tensor:
    if x.shape[-1] != k or not x.is_floating_point():
        raise RuntimeError(f"a quantised layer takes floats of (..., {k}), not {x.dtype} of {tuple(x.shape)}")
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


def dequantized(g: Builder, format: WeightFormat, codes: Value, scales: Value, k: Size, dtype: torch.dtype) -> Value:
    """The whole weight, of (..., N, `k`), as a map."""

    def element(index: Index) -> Expr:
        def reader(matrix: Value) -> Reader:
            return lambda *place: g.read(matrix, (*index[:-2], *place))

        return format.dequantize((reader(codes), reader(scales)), *index[-2:])

    return g.map((*codes.sizes[:-1], k), dtype, element)


@lowers("tilewright.dequantize")
def lower_dequantize(
    g: Builder, result: Fake, codes: Value, scales: Value, format: str, k: int, dtype: torch.dtype
) -> Value:
    return dequantized(g, WeightFormat.parse(format), codes, scales, k, dtype)


@lowers("tilewright.quantized_linear")
def lower(g: Builder, result: Fake, x: Value, codes: Value, scales: Value, format: str, k: int) -> Value:
    """The GEMM dequantises the weight as it multiplies. On a CPU, a large M repays doing that first, in the arena."""
    require(x.dtype == FLOAT32 and x.stored.itemsize > 1 and x.elements, f"its input is empty or a {x.stored}")
    packing, m = WeightFormat.parse(format), product(x.sizes[:-1])
    left = g.reshape(x, (m, k))
    if takes_fp8(packing) and g.machine.has(Feature.FP8_MMA) and m > LARGEST_SKINNY_M:
        return g.reshape(fp8_linear(g, left, packing, codes, scales), result.shape)
    if not g.machine.is_cpu or (can_stream(packing) and is_skinny(m, k, g.machine)):
        return g.reshape(g.call(Gemm(x.stored, packing=packing), left, codes, scales)[0], result.shape)
    return g.reshape(gemm(g, left, dequantized(g, packing, codes, scales, k, x.stored)), result.shape)
