"""Complex numbers, as pairs of reals. Elementwise work is written out, and what is linear is done to each part."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import torch

from tilewright.graph.ir.builder import Builder, rounded
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value, is_supported, working_type
from tilewright.graph.ops.registry import Lowering, require
from tilewright.graph.ops.scalars import both, divide, either, number
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import ONE, ZERO, Expr, Load, binary, call, const, equal, select
from tilewright.torch_private import pytree

Complex: TypeAlias = tuple[Expr, Expr]
# Each of these gives zeros for zeros, and treats every tensor of the result's dtype alike.
_LINEAR = {
    "view", "_unsafe_view", "reshape", "flatten", "unflatten", "view_as", "reshape_as", "squeeze", "unsqueeze",
    "expand", "expand_as", "broadcast_to", "prims.broadcast_in_dim", "permute", "movedim", "transpose", "swapaxes",
    "swapdims", "t", "mT", "numpy_T", "slice", "narrow", "split", "split_with_sizes", "chunk", "select", "unbind",
    "diagonal", "unfold", "flip", "roll", "repeat", "cat", "concat", "concatenate", "stack", "embedding", "gather",
    "index_select", "index", "slice_scatter", "select_scatter", "triu", "tril", "clone", "contiguous", "alias",
    "detach", "positive", "resolve_conj", "resolve_neg", "lift_fresh", "lift_fresh_copy", "zeros", "zeros_like",
    "new_zeros", "empty", "empty_like", "sum", "mean",
}  # fmt: skip
_LOWERINGS: dict[str, Lowering] = {}


def complex_lowering(name: str, real: Lowering | None) -> Lowering | None:
    """For an operator that takes or gives a complex number. `real` is its lowering for real ones."""
    return partial(_on_each_part, real) if real and name in _LINEAR else _LOWERINGS.get(name)


def _part(g: Builder, x: Value, which: Expr) -> Value:
    pairs = g.pairs_of(x)
    return g.view(pairs, x.sizes, lambda index: (*index, which))


def _from_parts(g: Builder, real: Value, imaginary: Value) -> Value:
    def element(index: Index) -> Expr:
        a, b = g.read(real, index[:-1]), g.read(imaginary, index[:-1])
        if isinstance(a, Load) and a.indices[-1:] == (ZERO,) and b is Load(a.buffer, (*a.indices[:-1], ONE)):
            return Load(a.buffer, (*a.indices[:-1], index[-1]))  # A view of a complex tensor is one of its pairs.
        return select(index[-1] < 1, a, b)

    return g.complex_of(g.map((*real.sizes, 2), real.stored, element))


def _on_each_part(lowering: Lowering, g: Builder, result: Any, *args: Any, **options: Any) -> Any:
    """Tensors after the first argument may also be integers, which are indices."""
    first, others = (
        [x.stored for x in pytree.tree_leaves(part) if isinstance(x, Value)] for part in (args[:1], args[1:])
    )
    dtypes = {*first, *(x for x in others if x.is_complex or x.is_floating_point)}
    require(
        len(dtypes | {each.dtype for each in pytree.tree_leaves(result)}) == 1, "it mixes dtypes, one of them complex"
    )

    def on(which: Expr) -> Any:
        def real(each: Any) -> Any:
            if isinstance(each, Value) and each.stored.is_complex:
                return _part(g, each, which)
            if isinstance(each, Fake):
                return replace(each, dtype=each.dtype.to_real())
            return each.to_real() if isinstance(each, torch.dtype) else each

        own, given, named = pytree.tree_map(real, (result, args, options))
        return lowering(g, own, *given, **named)

    return pytree.tree_map(partial(_from_parts, g), on(ZERO), on(ONE))


def _element(g: Builder, x: Any, index: Index, dtype: DType) -> Complex:
    if isinstance(x, Value) and x.stored.is_complex:
        return tuple(g.element(_part(g, x, which), index, dtype) for which in (ZERO, ONE))  # type: ignore[return-value]
    if isinstance(x, complex):
        return const(x.real, dtype), const(x.imag, dtype)
    return g.element(x, index, dtype), const(0, dtype)


def _elementwise(g: Builder, result: Fake, function: Callable[..., Complex | Expr], *operands: Any) -> Value:
    """`function` gives a pair if the result is complex."""
    floats = [x.stored.to_real() for x in operands if isinstance(x, Value) and x.stored.is_complex]
    dtype = working_type(
        result.dtype.to_real() if result.dtype != torch.bool else max(floats, key=lambda x: x.itemsize)
    )
    require(all(is_supported(x.stored.to_real()) for x in operands if isinstance(x, Value)), "of its operands' dtypes")

    def element(index: Index) -> Any:
        return function(*(_element(g, each, index, dtype) for each in operands))

    if not result.dtype.is_complex:
        return g.map(result.shape, result.dtype, element)
    return _from_parts(g, *(g.map(result.shape, result.dtype.to_real(), lambda i, k=k: element(i)[k]) for k in (0, 1)))  # type: ignore[misc]


def _times(a: Complex, b: Complex) -> Complex:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _over(a: Complex, b: Complex) -> Complex:
    """Smith's method, which divides by the divisor's larger part first, so that no square overflows."""
    is_wide, zero = call("abs", b[0]) >= call("abs", b[1]), number(0, b[0])
    large, small = select(is_wide, *b), select(is_wide, *b[::-1])
    ratio = select(equal(large, zero), zero, divide(small, large))
    scale = select(equal(large, zero), zero, large + small * ratio)
    real = select(is_wide, a[0] + a[1] * ratio, a[0] * ratio + a[1])
    return divide(real, scale), divide(select(is_wide, a[1] - a[0] * ratio, a[1] * ratio - a[0]), scale)


def _polar(length: Expr, angle: Expr) -> Complex:
    return length * call("cos", angle), length * call("sin", angle)


def _exp(z: Complex) -> Complex:
    real, imaginary = _polar(call("exp", z[0]), z[1])
    return real, select(equal(z[1], number(0, real)), z[1], imaginary)  # Infinity times the sine would be NaN.


def _where(test: Complex, a: Complex, b: Complex) -> Complex:
    holds = binary("!=", *test)
    return select(holds, a[0], b[0]), select(holds, a[1], b[1])


def _conjugate(z: Complex) -> Complex:
    return z[0], call("neg", z[1])


_FUNCTIONS: dict[str, Callable[..., Complex | Expr]] = {
    "real": lambda z: z[0],
    "imag": lambda z: z[1],
    "abs": lambda z: call("hypot", *z),
    "angle": lambda z: call("atan2", z[1], z[0]),
    "neg": lambda z: (call("neg", z[0]), call("neg", z[1])),
    **dict.fromkeys(("conj", "_conj", "conj_physical", "_conj_physical"), _conjugate),
    "square": lambda z: _times(z, z),
    "reciprocal": lambda z: _over((number(1, z[0]), number(0, z[0])), z),
    "exp": _exp,
    "mul": _times,
    **dict.fromkeys(("div", "true_divide"), _over),
    "eq": lambda a, b: both(equal(a[0], b[0]), equal(a[1], b[1])),
    "ne": lambda a, b: either(binary("!=", a[0], b[0]), binary("!=", a[1], b[1])),
    "complex": lambda a, b: (a[0], b[0]),
    "polar": lambda a, b: _polar(a[0], b[0]),
    "where": _where,
}


def _apply(function: Callable[..., Complex | Expr], g: Builder, result: Fake, *operands: Any) -> Value:
    return _elementwise(g, result, function, *operands)


def _add(sign: int, g: Builder, result: Fake, x: Any, other: Any, alpha: Any = 1) -> Value:
    def function(a: Complex, b: Complex, scale: Complex) -> Complex:
        b = b if alpha == 1 else _times(scale, b)
        return (a[0] + b[0], a[1] + b[1]) if sign > 0 else (a[0] - b[0], a[1] - b[1])

    return _elementwise(g, result, function, x, other, alpha)


def _convert(g: Builder, result: Fake, x: Any, *_options: Any, **_named: Any) -> Value:
    require(result.dtype.is_complex, "PyTorch warns that it drops an imaginary part")
    return _elementwise(g, result, lambda z: tuple(rounded(each, result.dtype.to_real()) for each in z), x)  # type: ignore[arg-type, return-value]


_LOWERINGS |= {name: partial(_apply, function) for name, function in _FUNCTIONS.items()}
_LOWERINGS |= dict.fromkeys(("to", "_to_copy", "type_as", "prims.convert_element_type"), _convert)
_LOWERINGS |= {
    "add": partial(_add, 1),
    "sub": partial(_add, -1),
    "rsub": lambda g, result, x, other, alpha=1: _add(-1, g, result, other, x, alpha),
    "copy": lambda g, result, _destination, source, non_blocking=False: _convert(g, result, source),
    "view_as_real": lambda g, result, x: g.pairs_of(x),
    "view_as_complex": lambda g, result, x: g.complex_of(x),
}
