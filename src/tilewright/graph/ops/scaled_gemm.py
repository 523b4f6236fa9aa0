"""GEMMs that the tensor cores do in fp8."""

import torch

from tilewright.backends.cuda.chips import Feature
from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index, at, axes
from tilewright.graph.ir.nodes import Fake, Map, Reduce, Value
from tilewright.graph.ops.movement import concatenation
from tilewright.graph.ops.registry import expect, lowers, require
from tilewright.graph.ops.scalars import divide, tree
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import ZERO, Binary, Const, Expr, Select, call, const, maximum, select
from tilewright.ir.size import ceil_div, product
from tilewright.kernels.gemm.scaled import Scaling
from tilewright.kernels.gemm.schedule import SCALED_BLOCK
from tilewright.kernels.gemm.template import Gemm
from tilewright.language.core.formats import WeightFormat

CODES = torch.float8_e4m3fn
LARGEST_CODE = torch.finfo(CODES).max
LEAST_SCALE = 2.0**-126  # Its reciprocal is finite.
MOST_UNPROMOTED = 4096  # The K up to which the tensor cores' own sums lose far less than rounding to fp8 does.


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


def _scale(largest: Expr) -> Expr:
    return maximum(largest * (1 / LARGEST_CODE), LEAST_SCALE)


def _code(element: Expr, largest: Expr) -> Expr:
    return element * divide(const(1.0), _scale(largest))


def quantized_blocks(g: Builder, x: Value) -> tuple[Value, Value]:
    """A matrix's codes, padded with zeros to whole blocks of columns, and their scales by block and row."""
    (m, k), blocks = x.sizes, ceil_div(x.sizes[1], SCALED_BLOCK)
    if halves := _halves(g, x):
        parts, factors = zip(*(quantized_blocks(g, half) for half in halves), strict=True)
        return concatenation(g, parts, 1, CODES), concatenation(g, factors, 0, torch.float32)

    def element(row: Expr, block: Expr, place: Expr) -> Expr:
        column = block * SCALED_BLOCK + place
        return select(column < k, g.read(x, (row, column)), const(0, FLOAT32))

    largest = g.reduce("max", (m, blocks), (SCALED_BLOCK,), lambda i, j: call("abs", element(*i, *j)))

    scales = g.map((blocks, m), torch.float32, lambda i: _scale(g.read(largest, i[::-1])))
    codes = g.map((m, blocks, SCALED_BLOCK), CODES, lambda i: _code(element(*i), g.read(largest, i[:2])))
    return g.reshape(codes, (m, blocks * SCALED_BLOCK)), scales


def quantized_rows(g: Builder, x: Value) -> tuple[Value, Value]:
    """A matrix's codes, and a scale for each row."""
    m, k = x.sizes
    largest = g.reduce("max", (m,), (k,), lambda i, j: call("abs", g.read(x, (*i, *j))))
    codes = g.map(x.sizes, CODES, lambda i: _code(g.read(x, i), g.read(largest, i[:1])))
    return codes, g.operand(g.map((m,), torch.float32, lambda i: _scale(g.read(largest, i))), "strided")


def _follows_norm(g: Builder, x: Value) -> bool:
    """Whether a matrix is computed from a statistic of each of its rows, and so by a kernel that holds whole rows."""
    (m, k), pending, seen = x.sizes, [x], {x}
    while pending:
        match g.definitions.get(pending.pop()):
            case Reduce(output) as node if output.elements == m and product(node.extents) == k:
                return True
            case Map() as node:
                pending += (fresh := [each for each in node.inputs if each not in seen])
                seen.update(fresh)
    return False


def fp8_linear(g: Builder, x: Value, format: WeightFormat, codes: Value, scales: Value) -> Value:
    """(M, K) times a weight that `takes_fp8`. A norm can scale whole rows, which leaves the mainloop no scales."""
    if format.group:
        return g.call(Gemm(x.stored, scaling=Scaling(True, True)), *quantized_blocks(g, x), codes, scales)[0]
    if g.machine.has(Feature.WGMMA) and x.sizes[1] == codes.sizes[1] <= MOST_UNPROMOTED and _follows_norm(g, x):
        a, of_rows = quantized_rows(g, x)
        [sums] = g.call(Gemm(torch.float32, scaling=Scaling(promotes=False)), a, codes)
        return g.map(
            sums.sizes, x.stored, lambda i: g.read(sums, i) * g.read(of_rows, i[:1]) * g.read(scales, (i[1], ZERO))
        )
    [sums] = g.call(Gemm(torch.float32, scaling=Scaling(of_a=True)), *quantized_blocks(g, x), codes)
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
