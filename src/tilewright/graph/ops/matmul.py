"""GEMMs."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add, and_

import torch

from tilewright.graph.ir.builder import Builder, broadcast
from tilewright.graph.ir.indexing import Digits, Index, axes, extent
from tilewright.graph.ir.nodes import Fake, Value, loads_of
from tilewright.graph.ops.elementwise import elementwise
from tilewright.graph.ops.factories import full
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import tree, widened
from tilewright.ir.dtypes import FLOAT32, FLOAT64
from tilewright.ir.expr import ZERO, Expr, cast, const, is_const
from tilewright.ir.size import Size, constant, product
from tilewright.kernels.gemm.template import Gemm

LARGEST_DIRECT_MATRIX = 4


def require_multipliable(result: Fake, *operands: Value, takes_float64: bool = False) -> None:
    floats = (FLOAT32, FLOAT64) if takes_float64 else (FLOAT32,)
    require(all(x.dtype in floats or x.dtype.is_integer for x in operands), f"its dtype is {operands[0].stored}")
    require(all(each.stored == result.dtype for each in operands), "its operands' dtypes are not the result's")
    require(all(each.elements for each in operands), "an operand is empty")


def summed(
    g: Builder, like: Value, sizes: Sequence[Size], extents: Sequence[Size], term: Callable[[Index, Index], Expr]
) -> Value:
    """Products that the tensor cores do not take. Integers wrap, so a narrow one loses nothing in a wider sum."""
    wide = widened(like.dtype)
    total = g.reduce("sum", sizes, extents, lambda index, position: cast(term(index, position), wide))
    return g.map(sizes, like.stored, partial(g.read, total))


def _direct_gemm(g: Builder, a: Value, b: Value, sizes: Sequence[Size], dtype: torch.dtype) -> Value:
    """A sum written out term by term, for an outer product, or a batch of matrices that would each waste a block."""

    def element(index: Index) -> Expr:
        *batch, m, n = index
        places = map(const, range(constant(a.sizes[-1])))
        return tree(add, [g.element(a, (*batch, m, k)) * g.element(b, (*batch, n, k)) for k in places])

    return g.map(sizes, dtype, element)


def gemm(g: Builder, a: Value, b: Value, *, unscaled: bool = False) -> Value:
    """(..., M, K) times (..., N, K), with the leading axes broadcast. See `Gemm` for `unscaled`."""
    batch = broadcast(a.sizes[:-2], b.sizes[:-2])
    sizes, is_batched = (*batch, a.sizes[-2], b.sizes[-2]), product(b.sizes[:-2]) != 1
    are_tiny = reduce(and_, (size <= LARGEST_DIRECT_MATRIX for size in (a.sizes[-1], *sizes[-2:])))
    if a.sizes[-1] == 1 or (is_batched and are_tiny):
        return _direct_gemm(g, a, b, sizes, torch.float32 if unscaled else a.stored)
    if a.dtype.is_integer:
        return summed(
            g, a, sizes, a.sizes[-1:], lambda i, k: g.element(a, (*i[:-1], *k)) * g.element(b, (*i[:-2], i[-1], *k))
        )
    if is_batched:
        a, b = (g.expand(each, (*batch, *each.sizes[-2:])) for each in (a, b))
    else:
        a, b = g.reshape(a, (product(sizes[:-1]), a.sizes[-1])), g.reshape(b, b.sizes[-2:])
    return g.reshape(g.call(Gemm(a.stored, unscaled=unscaled), a, b)[0], sizes)


def _unflattened(g: Builder, a: Value, b: Value) -> tuple[Value, Value]:
    """The operands of `bmm` as they were before `matmul` was decomposed into it, when they were strided views."""
    batch, n, k = axes(b.sizes)
    if batch not in g.read(b, (batch, n, k)).variables:
        return a, g.view(b, b.sizes[1:], lambda index: (ZERO, *index))
    digits = Digits.of([batch])
    for load in loads_of(*(g.read(each, (batch, ZERO, ZERO)) for each in (a, b))):
        for index in load.indices:
            digits = digits.straightened(index) or digits
    sizes = [extent(digit) for digit in digits.order]
    return g.reshape(a, (*sizes, *a.sizes[1:])), g.reshape(b, (*sizes, *b.sizes[1:]))


@lowers("matmul", "mm.default", "bmm.default", "mv", "dot")
def matmul(g: Builder, result: Fake, a: Value, b: Value, *, unscaled: bool = False) -> Value:
    if not (a.elements and b.elements):
        return full(g, result, result.shape, 0)
    require_multipliable(result, a, b, takes_float64=True)
    a = g.reshape(a, (1, *a.sizes)) if len(a.sizes) == 1 else a
    b = g.reshape(b, (1, *b.sizes)) if len(b.sizes) == 1 else g.transposed(b)
    if len(a.sizes) == len(b.sizes) == 3 and a.sizes[0] == b.sizes[0]:
        a, b = _unflattened(g, a, b)
    return g.reshape(gemm(g, a, b, unscaled=unscaled), result.shape)


@lowers("linear")
def linear(g: Builder, result: Fake, x: Value, weight: Value, bias: Value | None = None) -> Value:
    found = matmul(g, result, x, g.transposed(weight) if len(weight.sizes) == 2 else weight)
    return found if bias is None else elementwise(g, result, add, found, bias)


@lowers("addmm.default", "baddbmm.default", "addmv")
def add_gemm(g: Builder, result: Fake, x: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    def function(added: Expr, found: Expr, weight: Expr, scale: Expr) -> Expr:
        found = found if is_const(scale, 1) else found * scale
        return found if is_const(weight, 0) else found + (added if is_const(weight, 1) else added * weight)

    sums = matmul(g, result, a, b, unscaled=alpha != 1 and result.dtype == torch.float16)
    return elementwise(g, result, function, x, sums, beta, alpha)


@lowers("addbmm")
def add_gemms(g: Builder, result: Fake, x: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    """The batch joins K."""
    (batch, m, k), n = a.sizes, b.sizes[2]
    a, b = g.reshape(g.permute(a, (1, 0, 2)), (m, batch * k)), g.reshape(b, (batch * k, n))
    return add_gemm(g, result, x, a, b, beta, alpha)


@lowers("bilinear")
def bilinear(g: Builder, result: Fake, a: Value, b: Value, weight: Value, bias: Value | None = None) -> Value:
    """A GEMM over the second operand, and then a sum over the first."""
    require_multipliable(result, a, b, weight, takes_float64=True)
    (outputs, left, right), rows = weight.sizes, product(a.sizes[:-1])
    a, inner = (
        g.reshape(a, (rows, left)),
        gemm(g, g.reshape(b, (rows, right)), g.reshape(weight, (outputs * left, right))),
    )
    total = summed(
        g, a, (rows, outputs), (left,), lambda i, k: g.read(inner, (i[0], i[1] * left + k[0])) * g.read(a, (i[0], *k))
    )
    found = g.reshape(total, result.shape)
    return found if bias is None else elementwise(g, result, add, found, bias)
