"""The shapes of common operators' results, for symbolic sizes.

PyTorch's own code for that is slow, and picks among its back ends by questions that would each become a guard. A rule
is asked only once the operator has run on the traced call's sizes. It guards what makes other sizes valid too.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tilewright.graph.frontend.layouts import Form
from tilewright.graph.frontend.symbols import node_of
from tilewright.ir.size import Size, Truth, ceil_div, constant, equal, resolved
from tilewright.torch_private import OpOverload

Shape: TypeAlias = Sequence[Size]
Rule: TypeAlias = Callable[..., Shape]
_RULES: dict[str, Rule] = {}


class _NoRule(Exception):
    pass


def shape_by_rule(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Shape | None:
    """For an operator whose one result is a new tensor, or is an operand whatever the sizes are."""
    if not isinstance(operation, OpOverload) or (rule := _rule_of(operation)) is None:
        return None
    given = [*args, *(kwargs.get(each.name, each.default_value) for each in operation._schema.arguments[len(args) :])]
    try:
        return rule(*(_as_shapes(each) for each in given))
    except _NoRule:
        return None


class _Shape(tuple[Size, ...]):
    """Stands for a tensor among a rule's arguments."""


def _as_shapes(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return list(map(_as_shapes, argument))
    return _Shape(Form.of(argument).shape) if isinstance(argument, Tensor) else argument


@cache
def _rule_of(operation: OpOverload) -> Rule | None:
    if operation.namespace != "aten" or len(operation._schema.returns) != 1:
        return None
    if rule := _RULES.get(operation.__name__) or _RULES.get(operation._opname):
        return rule
    if torch.Tag.pointwise not in operation.tags:
        return None
    return _in_place if operation._schema.is_mutable else _pointwise


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _require(truth: Truth) -> None:
    if not truth:
        raise _NoRule


def _same(a: Shape, b: Shape) -> None:
    _require(len(a) == len(b) and all(equal(x, y) for x, y in zip(a, b, strict=True)))


def _broadcast(*shapes: Shape) -> Shape:
    found = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [each for each in sizes if resolved(each) != 1] or [1]
        _same([first] * len(others), others)
        found.append(first)
    return found[::-1]


def _per_axis(values: Sequence[Size], count: int) -> list[int]:
    return [constant(each) for each in values] * (count if len(values) == 1 else 1)


# ---- Elementwise ----


@_rule("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar", "masked_fill", "__and__", "__or__")
def _pointwise(*arguments: Any) -> Shape:
    return _broadcast(*(each for each in arguments if isinstance(each, _Shape)))


@_rule("copy", "copy_", "masked_fill_")
def _in_place(target: Shape, *arguments: Any) -> Shape:
    _same(target, _pointwise(target, *arguments))
    return target


@_rule("softmax.int", "log_softmax.int", "_softmax", "_log_softmax", "cumsum.default", "clone", "_to_copy")
@_rule("zeros_like", "ones_like", "empty_like", "full_like", "gelu", "silu", "silu_", "relu_", "tril", "triu")
def _unchanged(x: Shape, *_: Any) -> Shape:
    return x


@_rule("to")
def _converted(x: Shape, *arguments: Any) -> Shape:
    _require(arguments[-1] in (None, torch.preserve_format))  # Otherwise strides decide whether it copies.
    return x


# ---- Norms ----


@_rule("layer_norm", "rms_norm")
def _layer_norm(x: Shape, normalised: Shape, *arguments: Any) -> Shape:
    for shape in (normalised, *(each for each in arguments if isinstance(each, _Shape))):
        _same(x[len(x) - len(normalised) :], shape)
    return x


@_rule("group_norm")
def _group_norm(x: Shape, groups: int, weight: Shape | None, bias: Shape | None, *_: Any) -> Shape:
    _require(equal(x[1] % groups, 0))
    for shape in filter(None, (weight, bias)):
        _same(x[1:2], shape)
    return x


@_rule("batch_norm")
def _batch_norm(x: Shape, *arguments: Any) -> Shape:
    for shape in (each for each in arguments if isinstance(each, _Shape)):
        _same(x[1:2], shape)
    return x


# ---- GEMMs, convolutions and attention ----


@_rule("linear")
def _linear(x: Shape, weight: Shape, bias: Shape | None) -> Shape:
    _require(len(weight) == 2 and (bias is None or len(bias) == 1))
    _same(x[-1:], weight[1:])
    _same(weight[:1], bias or weight[:1])
    return *x[:-1], weight[0]


@_rule("matmul")
def _matmul(a: Shape, b: Shape) -> Shape:
    _require(len(a) > 1 and len(b) > 1)
    _same(a[-1:], b[-2:-1])
    return *_broadcast(a[:-2], b[:-2]), a[-2], b[-1]


def _windows(extents: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape) -> list[Size]:
    steps, pads, gaps = (_per_axis(each, len(extents)) for each in (stride, padding, dilation))
    spare = [n + 2 * pad - gap * (k - 1) - 1 for n, k, pad, gap in zip(extents, kernel, pads, gaps, strict=True)]
    _require(all(each >= 0 for each in spare))
    return [each // step + 1 for each, step in zip(spare, steps, strict=True)]


@_rule("conv1d.default", "conv2d.default", "conv3d.default")
def _conv(
    x: Shape, weight: Shape, bias: Shape | None, stride: Shape, padding: Shape, dilation: Shape, groups: Size
) -> Shape:
    _require(len(x) == len(weight) and equal(weight[0] % constant(groups), 0))
    _same(x[1:2], [weight[1] * constant(groups)])
    _same(weight[:1], bias or weight[:1])
    return x[0], weight[0], *_windows(x[2:], weight[2:], stride, padding, dilation)


@_rule("scaled_dot_product_attention")
def _attention(q: Shape, k: Shape, v: Shape, mask: Shape | None, *arguments: Any) -> Shape:
    _require(len(q) == len(k) == len(v))
    _same((q[-1], k[-2]), (k[-1], v[-2]))
    if arguments[-1]:  # Grouped queries.
        _require(len(q) > 2 and all(equal(q[-3] % constant(each[-3]), 0) for each in (k, v)))
        k, v = ((*each[:-3], q[-3], *each[-2:]) for each in (k, v))
    scores = *_broadcast(q[:-2], k[:-2]), q[-2], k[-2]
    _same(scores, _broadcast(scores, mask or ()))
    return *_broadcast(scores[:-2], v[:-2]), q[-2], v[-1]


# ---- Images ----


@_rule("max_pool2d")
def _max_pool(x: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, rounds_up: bool) -> Shape:
    _require(not rounds_up)
    return *x[:-2], *_windows(x[-2:], _per_axis(kernel, 2), stride or kernel, padding, dilation)


@_rule("adaptive_avg_pool2d")
def _adaptive_pool(x: Shape, extents: Shape) -> Shape:
    _require(len(extents) == 2 and all(each > 0 for each in extents))
    return *x[:-2], *extents


@_rule(*(f"upsample_{kind}.vec" for kind in ("nearest1d", "nearest2d", "nearest3d", "bilinear2d", "bicubic2d")))
def _upsample(x: Shape, extents: Shape | None, *arguments: Any) -> Shape:
    if extents is None:
        extents = [
            node_of(size).sym_float().mul(node_of(float(factor))).trunc().size
            for size, factor in zip(x[2:], arguments[-1], strict=True)
        ]
    _require(all(each > 0 for each in extents))
    return *x[:2], *extents


# ---- Movement ----


@_rule("slice_scatter")
def _slice_scatter(x: Shape, part: Shape, axis: int, start: Size | None, end: Size | None, step: Size) -> Shape:
    def clamped(position: Size) -> Size:
        position = position + x[axis] if position < 0 else position
        return 0 if position < 0 else position if position <= x[axis] else x[axis]

    axis, last = axis % len(x), x[axis] if end is None or end == sys.maxsize else clamped(end)
    _same(part, (*x[:axis], ceil_div(last - clamped(0 if start is None else start), constant(step)), *x[axis + 1 :]))
    return x


@_rule("embedding")
def _embedding(weight: Shape, indices: Shape, *_: Any) -> Shape:
    return *indices, weight[1]


@_rule("cat.default", "concat.default", "concatenate.default")
def _cat(parts: Sequence[Shape], axis: int) -> Shape:
    parts = [each for each in parts if tuple(each) != (0,)]  # Those are skipped whatever the rank is.
    _require(bool(parts))
    first, axis = parts[0], axis % len(parts[0])
    for part in parts:
        _same((*first[:axis], *first[axis + 1 :]), (*part[:axis], *part[axis + 1 :]))
    return *first[:axis], sum(part[axis] for part in parts), *first[axis + 1 :]
