"""GEMMs that the tensor cores do in fp8."""

import torch

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index, at, axes
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.movement import concatenation
from tilewright.graph.ops.registry import expect, lowers, require
from tilewright.graph.ops.scalars import divide, tree
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import ZERO, Binary, Const, Expr, Select, call, const, maximum, select
from tilewright.ir.size import ceil_div
from tilewright.kernels.gemm.scaled import Scaling
from tilewright.kernels.gemm.schedule import SCALED_BLOCK
from tilewright.kernels.gemm.template import Gemm
from tilewright.language.core.formats import WeightFormat

LARGEST_CODE = torch.finfo(torch.float8_e4m3fn).max
LEAST_SCALE = 2.0**-126  # Its reciprocal is finite.


def takes_fp8(format: WeightFormat) -> bool:
    """Whether `fp8_linear` may multiply by such a weight."""
    return format.fp8_activations and (format.rows, format.group) in ((1, 0), (SCALED_BLOCK, SCALED_BLOCK))


def _halves(g: Builder, x: Value) -> list[Value]:
    """Those of a concatenation of whole blocks of columns. Each can be quantised by the kernel that computes it."""
    (m, k), index = x.sizes, axes(x.sizes)
    match body := g.opened(g.read(x, index)):
        case Select(Binary("<", column, Const(cut))) if column is index[1] and cut % SCALED_BLOCK == 0:
            first = g.map((m, int(cut)), x.stored, lambda i: at(body, x.sizes, i))
            return [first, g.map((m, k - int(cut)), x.stored, lambda i: at(body, x.sizes, (i[0], i[1] + int(cut))))]
    return []


def quantized_rows(g: Builder, x: Value) -> tuple[Value, Value]:
    """A matrix's e4m3 codes, padded with zeros to whole blocks of columns, and their scales by block and row."""
    (m, k), blocks = x.sizes, ceil_div(x.sizes[1], SCALED_BLOCK)
    if halves := _halves(g, x):
        each = [quantized_rows(g, half) for half in halves]
        return concatenation(g, [x for x, _ in each], 1, torch.float8_e4m3fn), concatenation(
            g, [x for _, x in each], 0, torch.float32
        )

    def element(row: Expr, block: Expr, place: Expr) -> Expr:
        column = block * SCALED_BLOCK + place
        return select(column < k, g.read(x, (row, column)), const(0, FLOAT32))

    largest = g.reduce("max", (m, blocks), (SCALED_BLOCK,), lambda i, j: call("abs", element(*i, *j)))

    def scale(block: Index) -> Expr:
        return maximum(g.read(largest, block) * (1 / LARGEST_CODE), LEAST_SCALE)

    scales = g.map((blocks, m), torch.float32, lambda i: scale(i[::-1]))
    sizes = m, blocks, SCALED_BLOCK
    codes = g.map(sizes, torch.float8_e4m3fn, lambda i: element(*i) * divide(const(1.0), scale(i[:2])))
    return g.reshape(codes, (m, blocks * SCALED_BLOCK)), scales


def fp8_linear(g: Builder, x: Value, format: WeightFormat, codes: Value, scales: Value) -> Value:
    """(M, K) times a weight that `takes_fp8`."""
    a = quantized_rows(g, x)
    if format.group:
        return g.call(Gemm(x.stored, scaling=Scaling(True, True)), *a, codes, scales)[0]
    [sums] = g.call(Gemm(torch.float32, scaling=Scaling(True, False)), *a, codes)
    return g.map(sums.sizes, x.stored, lambda i: g.read(sums, i) * g.read(scales, (i[1], ZERO)))


@lowers("_scaled_mm.default")
def scaled_mm(
    g: Builder,
    result: Fake,
    a: Value,
    b: Value,
    scale_a: Value,
    scale_b: Value,
    bias: Value | None = None,
    scale_result: Value | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Value:
    """Each scale is one number, one for each row or column, or one for each block. Sums are always promoted."""
    (m, k), n = a.sizes, b.sizes[1]
    require(result.dtype.itemsize > 1 and scale_result is None, "its result is scaled or rounded to fp8")
    require(scale_a.stored == scale_b.stored == torch.float32 and k != 0, "its scales are not float32, or K is 0")
    expect(bias is None or bias.elements == n)
    operands, factors, blocks = [a], [], ceil_div(k, SCALED_BLOCK)
    are_tensorwise = scale_a.elements == 1 and scale_b.elements == 1
    if are_tensorwise or (scale_a.sizes == (m, 1) and scale_b.sizes == (1, n)):
        operands += [g.transposed(b)]
        factors = [g.reshape(each, ()) if are_tensorwise else each for each in (scale_a, scale_b)]
    else:
        are_blocks = scale_a.sizes == (m, blocks) and scale_b.sizes == (blocks, ceil_div(n, SCALED_BLOCK))
        require(are_blocks, "its blocks are not 1x128 of A and 128x128 of B")
        operands += [g.transposed(scale_a), g.transposed(b), g.transposed(scale_b)]
    [sums] = g.call(Gemm(torch.float32, scaling=Scaling(not factors, not factors)), *operands)
    added = None if bias is None else g.reshape(bias, (n,))

    def element(index: Index) -> Expr:
        found = tree(Expr.__mul__, [g.element(each, index) for each in (sums, *factors)])
        return found if added is None else found + g.element(added, index)

    return g.map(sums.sizes, result.dtype, element)
