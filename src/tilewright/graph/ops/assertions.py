"""Operators that fail on some values. A `Check` stands for each condition, apart from the operator's result."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.graph.ir.builder import Builder, converted
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.factories import full
from tilewright.graph.ops.gathers import check_indices
from tilewright.graph.ops.registry import expect_shape, lowers, precondition, require
from tilewright.graph.ops.scalars import both, number
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Expr, cast, const, equal


@lowers("_assert_async", "_assert_scalar")
def assertion(g: Builder, result: None, condition: Value | bool, assert_msg: str = "") -> None:
    message = assert_msg or f"the value given to `{g.name}` is zero"
    if isinstance(condition, Value):
        require(condition.elements == 1, "its tensor does not have one element")
        g.check(condition.sizes, lambda i: converted(g.exact(condition, i), BOOL), message)
    else:
        g.check((), lambda _: const(bool(condition)), message)


@lowers("_functional_assert_async.msg", "_functional_assert_scalar")
def functional_assertion(g: Builder, result: Fake, condition: Value | bool, assert_msg: str, dep_token: Any) -> Value:
    assertion(g, None, condition, assert_msg)
    return full(g, result, result.shape, 0)


@lowers("one_hot")
def one_hot(g: Builder, result: Fake, x: Value, num_classes: int) -> Value:
    check_indices(g, x, 0, num_classes)
    return g.map(result.shape, result.dtype, lambda i: equal(g.read(x, i[:-1]), cast(i[-1], x.dtype)))


@precondition("max_unpool2d", "max_unpool3d")
def are_pixels(g: Builder, x: Value, indices: Value, output_size: Sequence[int], *_options: Any) -> None:
    check_indices(g, indices, 0, math.prod(output_size))


@precondition("nll_loss", "nll_loss_nd", "nll_loss2d", "nll_loss_forward", "nll_loss2d_forward", "cross_entropy_loss")
def has_a_label_for_each_row(
    g: Builder, x: Value, target: Value, weight: Value | None = None, *_options: Any, **_named: Any
) -> None:
    classes = min(len(x.sizes) - 1, 1)
    if classes and not target.dtype.is_float:
        expect_shape(target.sizes, (x.sizes[0], *x.sizes[2:]))
    if weight is not None:
        expect_shape((weight.elements,), (x.sizes[classes],))


@precondition("binary_cross_entropy")
def are_probabilities(g: Builder, x: Value, target: Value, *_options: Any, **_named: Any) -> None:
    for name, value in (("input", x), ("target", target)):

        def is_inside(index: Index, value: Value = value) -> Expr:
            element = g.exact(value, index)
            return both(element >= number(0, element), element <= number(1, element))

        g.check(value.sizes, is_inside, f"the {name} of `{g.name}` is out of range: it must be between 0 and 1")
