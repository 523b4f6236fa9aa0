"""The shapes of common operators' results, for symbolic sizes.

PyTorch's own code for that is slow, picks among its back ends by questions that would each become a guard, and leaves
some checks to its kernels. A rule is asked only once the operator has run on the traced call's sizes. It guards what
makes other sizes valid too.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import zip_longest
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tilewright.graph.frontend.layouts import Form
from tilewright.graph.frontend.symbols import scaled
from tilewright.ir.size import Size, Truth, ceil_div, constant, divides, equal, minimum, product, proves, resolved
from tilewright.torch_private import OpOverload

Shape: TypeAlias = Sequence[Size]
Rule: TypeAlias = Callable[..., Shape | Form]
_RULES: dict[str, Rule] = {}


class _NoRule(Exception):
    pass


def shape_by_rule(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Shape | Form | None:
    """That of each of its results. A view has a whole form."""
    if not isinstance(operation, OpOverload) or (rule := _rule_of(operation)) is None:
        return None
    given = [*args, *(kwargs.get(each.name, each.default_value) for each in operation._schema.arguments[len(args) :])]
    try:
        return rule(*(_as_shapes(each) for each in given))
    except _NoRule:
        return None


class _Shape(tuple[Size, ...]):
    """Stands for a tensor among a rule's arguments."""

    form: Form


def _as_shapes(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return list(map(_as_shapes, argument)) if isinstance(argument, list | tuple) else argument
    shape = _Shape((form := Form.of(argument)).shape)
    shape.form = form
    return shape


@cache
def _rule_of(operation: OpOverload) -> Rule | None:
    """An in-place operator has the rule of its plain form."""
    if operation.namespace != "aten":
        return None
    name = operation._opname if operation._opname.endswith("__") else operation._opname.removesuffix("_")
    rule = _RULES.get(f"{name}.{operation._overloadname}") or _RULES.get(name)
    rule = rule or (_pointwise if torch.Tag.pointwise in operation.tags else None)
    return _in_place if rule is _pointwise and operation._schema.is_mutable else rule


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


def _without(values: Shape, axis: int) -> Shape:
    return [each for k, each in enumerate(values) if k != axis % len(values)]


def _per_axis(values: Sequence[Size], count: int) -> list[int]:
    return [constant(each) for each in values] * (count if len(values) == 1 else 1)


# ---- Elementwise ----


@_rule("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar", "masked_fill", "__and__", "__or__")
@_rule("complex", "polar", "isclose")
def _pointwise(*arguments: Any) -> Shape:
    return _broadcast(*(each for each in arguments if isinstance(each, _Shape)))


@_rule("copy")
def _in_place(target: Shape, *arguments: Any) -> Shape:
    _same(target, _broadcast(target, *(each for each in arguments if isinstance(each, _Shape))))
    return target


@_rule("softmax.int", "log_softmax.int", "_softmax", "_log_softmax", "cumsum.default", "clone", "_to_copy")
@_rule("zeros_like", "ones_like", "empty_like", "full_like", "gelu", "silu", "tril", "triu")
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


def _windows(
    extents: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, *, rounds_up: bool = False
) -> Iterator[Size]:
    steps, pads, gaps = (_per_axis(each, len(extents)) for each in (stride, padding, dilation))
    for size, width, step, pad, gap in zip(extents, kernel, steps, pads, gaps, strict=True):
        _require((spare := size + 2 * pad - gap * (width - 1) - 1) >= 0)
        # A last window that hangs over the end must still start before the padding.
        yield (minimum(spare + step - 1, size + pad - 1) if rounds_up else spare) // step + 1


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


def _max_pool(
    rank: int, x: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, rounds_up: bool
) -> Shape:
    windows = _windows(x[-rank:], _per_axis(kernel, rank), stride or kernel, padding, dilation, rounds_up=rounds_up)
    return *x[:-rank], *windows


def _average_pool(rank: int, x: Shape, kernel: Shape, stride: Shape, padding: Shape, rounds_up: bool, *_: Any) -> Shape:
    _require(rank < 3 or all(size >= width for size, width in zip(x[-3:], _per_axis(kernel, 3), strict=True)))
    return _max_pool(rank, x, kernel, stride, padding, [1], rounds_up)


for _rank in (1, 2, 3):
    _rule(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    _rule(f"avg_pool{_rank}d")(partial(_average_pool, _rank))


@_rule("im2col")
def _im2col(x: Shape, kernel: Shape, dilation: Shape, padding: Shape, stride: Shape) -> Shape:
    kernel = _per_axis(kernel, 2)
    return *x[:-3], x[-3] * product(kernel), product(_windows(x[-2:], kernel, stride, padding, dilation))


@_rule("pixel_unshuffle")
def _pixel_unshuffle(x: Shape, factor: int) -> Shape:
    _require(all(equal(size % factor, 0) for size in x[-2:]))
    return *x[:-3], x[-3] * factor * factor, x[-2] // factor, x[-1] // factor


@_rule("adaptive_avg_pool2d")
def _adaptive_pool(x: Shape, extents: Shape) -> Shape:
    _require(len(extents) == 2 and all(each > 0 for each in extents))
    return *x[:-2], *extents


@_rule(*(f"upsample_{kind}.vec" for kind in ("nearest1d", "nearest2d", "nearest3d", "bilinear2d", "bicubic2d")))
def _upsample(x: Shape, extents: Shape | None, *arguments: Any) -> Shape:
    if extents is None:
        extents = [scaled(size, factor) for size, factor in zip(x[2:], arguments[-1], strict=True)]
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


@_rule("view.default", "reshape.default", "_unsafe_view.default")
def _view(x: _Shape, wanted: Shape) -> Form:
    """Only where that takes no question. PyTorch asks which axes divide which, even of a contiguous tensor."""
    known = product(each for each in wanted if each != -1)
    _require(all(each == -1 or proves(each > 0) for each in wanted) and 0 not in x and divides(known, product(x)))
    shape = [product(x) // known if each == -1 else each for each in wanted]
    runs: list[tuple[Size, Size]] = []  # The length and the stride of each run of axes that could be one, inner first.
    for size, stride in (pair for pair in reversed([*zip(x, x.form.strides, strict=True)]) if pair[0] != 1):
        is_joined = runs and stride == runs[-1][0] * runs[-1][1]
        runs.append((size * runs[-1][0], runs.pop()[1]) if is_joined else (size, stride))
    strides: list[Size] = []
    done: Size = 1
    for size in reversed(shape):
        if size != 1 and runs and done == runs[0][0]:
            runs, done = runs[1:], 1
        _require(bool(runs))
        strides.insert(0, done * runs[0][1])
        done *= size
    _require(len(runs) == 1 and done == runs[0][0])
    return Form(tuple(shape), tuple(strides), x.form.offset, x.form.dtype)


@_rule("select.int")
def _select(x: _Shape, axis: int, position: Size) -> Form:
    _require(-x[axis] <= position < x[axis])
    offset = x.form.offset + (position + x[axis] if position < 0 else position) * x.form.strides[axis]
    return Form(tuple(_without(x, axis)), tuple(_without(x.form.strides, axis)), offset, x.form.dtype)


@_rule("select_scatter")
def _select_scatter(x: _Shape, part: Shape, axis: int, position: Size) -> Shape:
    _require(-x[axis] <= position < x[axis])
    _same(part, _without(x, axis))
    return x


@_rule("index_copy.default", "index_add.default", "index_reduce.default")
def _index_copy(x: Shape, axis: int, indices: Shape, source: Shape, *_: Any) -> Shape:
    _require(bool(x) and len(source) == len(x))
    _same((product(indices), *_without(x, axis)), (source[axis], *_without(source, axis)))
    return x


def _indexed(x: Shape, indices: Sequence[_Shape | None]) -> Shape:
    """A mask picks any number of places, which counts as one."""
    chosen, blocks, axis = list[int](), list[Shape](), 0
    for index in indices:
        is_mask = index is not None and index.form.dtype in (torch.bool, torch.uint8)
        axes = range(axis, axis := axis + (len(index or ()) if is_mask else 1))
        if index is not None:
            _same(index, x[axes.start : axes.stop] if is_mask else index)
            chosen += axes
            blocks.append((1,) if is_mask else index)
    _require(bool(chosen))
    rest = [size for axis, size in enumerate(x) if axis not in chosen]
    start = chosen[0] if chosen[-1] - chosen[0] + 1 == len(chosen) else 0
    return *rest[:start], *_broadcast(*blocks), *rest[start:]


_rule("index.Tensor", "_unsafe_index.Tensor")(_indexed)  # With a mask, the operator has no fake result at all.


@_rule("index_put", "_unsafe_index_put")
def _index_put(x: Shape, indices: Sequence[_Shape | None], values: Shape, *_: Any) -> Shape:
    target = _indexed(x, indices)
    _same(target, _broadcast(target, values[max(len(values) - len(target), 0) :]))
    return x


@_rule("constant_pad_nd")
def _constant_pad(x: Shape, widths: Shape, *_: Any) -> Shape:
    found = list(x)
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        found[-axis] += before + after
        _require(all(x[-axis] + each >= 0 for each in (before, after, before + after)))
    return found


@_rule("pad")
def _pad(x: Shape, widths: Shape, mode: str, *_: Any) -> Shape | Form:
    _require(mode == "constant")
    return _constant_pad(x, widths)


@_rule("embedding")
def _embedding(weight: Shape, indices: Shape, *_: Any) -> Shape:
    return *indices, weight[1]


@_rule("cat.default", "concat.default", "concatenate.default")
def _cat(parts: Sequence[Shape], axis: int) -> Shape:
    parts = [each for each in parts if tuple(each) != (0,)]  # Those are skipped whatever the rank is.
    _require(bool(parts))
    first, axis = parts[0], axis % len(parts[0])
    for part in parts:
        _same(_without(first, axis), _without(part, axis))
    return *first[:axis], sum(part[axis] for part in parts), *first[axis + 1 :]
