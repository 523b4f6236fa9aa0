"""Tensors that are made from nothing or filled: constants, ranges and evenly spaced points."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.graph.ir.builder import Builder, Operand, converted, rounded
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value, working_type
from tilewright.graph.ops.elementwise import convert, elementwise
from tilewright.graph.ops.registry import lowers, precondition, require
from tilewright.graph.ops.scalars import divide
from tilewright.ir.dtypes import FLOAT64, INT64
from tilewright.ir.expr import Expr, call, cast, const, select
from tilewright.ir.size import Size, maximum


@lowers("full", "full_like")
def full(g: Builder, result: Fake, _like: Any, fill_value: Size | float, dtype: Any = None) -> Value:
    return elementwise(g, result, lambda value: value, fill_value, exact=True)


@lowers("copy", "fill")
def copy(g: Builder, result: Fake, _destination: Value, src: Operand, non_blocking: bool = False) -> Value:
    return convert(g, result, src) if isinstance(src, Value) else full(g, result, result.shape, src)


@lowers("new_full")
def new_full(
    g: Builder, result: Fake, _like: Value, size: Sequence[Size], fill_value: Size | float, dtype: Any = None
) -> Value:
    return full(g, result, size, fill_value)


@lowers("scalar_tensor")
def scalar_tensor(g: Builder, result: Fake, value: Size | float, dtype: Any = None) -> Value:
    return full(g, result, (), value)


def _filled(value: int, g: Builder, result: Fake, *_shape: Any, dtype: Any = None) -> Value:
    return full(g, result, result.shape, value)


lowers("ones", "ones_like", "new_ones")(partial(_filled, 1))
lowers("zeros", "zeros_like", "new_zeros", "zero")(partial(_filled, 0))
lowers("empty", "empty_like", "new_empty", "empty_strided", "empty_permuted")(partial(_filled, 0))


@lowers("arange")
def arange(g: Builder, result: Fake, *ends: Size | float, dtype: Any = None) -> Value:
    start, step = ends[0] if len(ends) > 1 else 0, ends[2] if len(ends) > 2 else 1
    wide = FLOAT64 if isinstance(start, float) or isinstance(step, float) else INT64

    def element(index: Index) -> Expr:
        value = cast(index[0], wide) * cast(step, wide) + cast(start, wide)
        return rounded(converted(value, working_type(result.dtype)), result.dtype)

    return g.map(result.shape, result.dtype, element)


def _evenly_spaced(g: Builder, result: Fake, start: Operand, end: Operand, base: float | None) -> Value:
    """Each half is counted from its own end, so both ends are exact."""
    require(result.is_floating_point(), f"its dtype is {result.dtype}")
    dtype, [count] = working_type(result.dtype), result.shape

    def element(index: Index) -> Expr:
        (first, last), [i] = (g.element(each, (), dtype) for each in (start, end)), index
        step = divide(last - first, cast(maximum(count - 1, 1), dtype))
        found = select(
            i < maximum(count // 2, 1), first + step * cast(i, dtype), last - step * cast(count - 1 - i, dtype)
        )
        return found if base is None else call("pow", const(base, dtype), found)

    return g.map(result.shape, result.dtype, element)


@lowers("linspace.Tensor_Tensor", "linspace.Tensor_Scalar", "linspace.Scalar_Tensor")
def linspace(g: Builder, result: Fake, start: Operand, end: Operand, steps: Size, dtype: Any = None) -> Value:
    return _evenly_spaced(g, result, start, end, None)


@lowers("logspace.Tensor_Tensor", "logspace.Tensor_Scalar", "logspace.Scalar_Tensor")
def logspace(
    g: Builder, result: Fake, start: Operand, end: Operand, steps: Size, base: float = 10, dtype: Any = None
) -> Value:
    return _evenly_spaced(g, result, start, end, base)


@precondition("linspace", "logspace")
def _spaced_floats(g: Builder, *_ends: Any, dtype: Any = None, **_options: Any) -> None:
    """Which integer a point is cut down to depends on how PyTorch's own kernel rounds its step."""
    require(dtype is None or dtype.is_floating_point or dtype.is_complex, f"its dtype is {dtype}")


@lowers("prims.iota")
def iota(g: Builder, result: Fake, length: Size, start: Size, step: Size, dtype: Any = None) -> Value:
    return arange(g, result, start, start + length * step, step)
