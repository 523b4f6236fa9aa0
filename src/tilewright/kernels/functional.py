"""The library's kernels as functions of tensors.

An `epilogue` is a function of tile-language scalars. It is given the kernel's own float32 results, and then one element
of each of `operands`, which are broadcast to the result's shape. Batch sizes, lengths and image extents are passed at
launch, so new ones rarely build a kernel.
"""

import dis
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

import tilewright.language as T
from tilewright.backends.cuda.chips import Feature
from tilewright.errors import ArgumentError
from tilewright.ir.size import constant
from tilewright.kernels.conv.direct import DirectConv
from tilewright.kernels.conv.direct_heuristics import suits_direct
from tilewright.kernels.conv.patches import Patches
from tilewright.kernels.conv.template import Convolution
from tilewright.kernels.conv.window import Slide, Window
from tilewright.kernels.core.combiners import CombinerName, Statistic
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.direct import Shape, Varied, Vary, run_directly
from tilewright.kernels.core.epilogue import Epilogue, Function, Point, first_value
from tilewright.kernels.core.launch import Queue, Traced
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.core.view import View
from tilewright.kernels.elementwise.pointwise import run_pointwise
from tilewright.kernels.flash_attention.score_function import COLUMN, HEAD, ROW, ScoreFunction
from tilewright.kernels.flash_attention.scores import WIDEST_HEAD, Scoring
from tilewright.kernels.flash_attention.template import Attention
from tilewright.kernels.gemm.columns import Columns
from tilewright.kernels.gemm.dense import MOST_GEMMS, is_k_major
from tilewright.kernels.gemm.template import Gemm
from tilewright.kernels.reduction.moments import Moments
from tilewright.kernels.reduction.rowwise import run_reduction

EpilogueFunction = Callable[..., Traced]
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _check(condition: object, message: str) -> None:
    if not condition:
        raise ArgumentError(message)


def _queue(target: str, floats: Sequence[Tensor], *others: Tensor | None) -> Queue:
    """`floats` are the tensors that must share one of the floating dtypes."""
    tensors = [*floats, *(each for each in others if each is not None)]
    _check(all(isinstance(each, Tensor) for each in tensors), "the kernel library takes torch tensors")
    devices, dtypes = {str(each.device) for each in tensors}, {each.dtype for each in floats}
    _check(len(devices) == 1, f"the tensors are on different devices: {', '.join(sorted(devices))}")
    _check(
        len(dtypes) <= 1 and dtypes <= set(_FLOATS),
        f"the operands must all be float16, bfloat16 or float32, not {dtypes}",
    )
    _check(all(each.numel() for each in tensors), "the kernel library takes no empty tensors")
    _check(
        not (
            torch.is_grad_enabled() and any(x.requires_grad and not isinstance(x, torch.nn.Parameter) for x in tensors)
        ),
        "an operand requires gradients, which the kernel library does not compute",
    )
    return Queue(Machine.find(target, tensors[0].device))


def _broadcast(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    fits = tensor.dim() <= len(shape) and all(
        a in (1, b) for a, b in zip(tensor.shape[::-1], shape[::-1], strict=False)
    )
    _check(fits, f"a tensor of shape {tuple(tensor.shape)} cannot be broadcast to {tuple(shape)}")
    return tensor.detach().expand(tuple(shape))


def _common_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise ArgumentError(f"the shapes {', '.join(str(tuple(each)) for each in shapes)} do not broadcast") from None


def _with_rows(tensor: Tensor, *, or_columns: bool = False) -> Tensor:
    """`tensor`, copied if need be so that its last axis, or else the one before, is contiguous."""
    last = tensor.stride()[-2:]
    return tensor.detach() if 0 not in last and 1 in last[0 if or_columns else 1 :] else tensor.detach().contiguous()


def _widened(element: Traced) -> Traced:
    return T.cast(element, "float32") if element.dtype in ("float16", "bfloat16") else element


def _names_in(code: CodeType) -> list[str]:
    """The global names that a function may read, also in its comprehensions and inner functions."""
    return [
        *code.co_names,
        *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each)),
    ]


def _identity(function: Callable[..., object]) -> object:
    """What a function is looked up by. A lambda that is written anew on each call is still the same function."""
    code = getattr(function, "__code__", None)
    if code is None or hasattr(function, "__self__"):
        return object()
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    named = [function.__globals__.get(name) for name in _names_in(code)]
    captured = (*cells, *named, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    plain = all(each is None or each is T or isinstance(each, int | float | str) for each in captured)
    return (code, tuple(map(repr, captured))) if plain else object()


class _Users:
    """A caller's function of scalars. It is traced again unless all that it refers to is known not to have changed."""

    def __init__(self, function: EpilogueFunction) -> None:
        self.function, self._key = function, _identity(function)

    def __call__(self, point: Point) -> Traced:
        return self.function(*point.values, *map(_widened, point.operands))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Users) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)


def _empty(queue: Queue, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device=queue.machine.device)


def _storing(function: Function, out: Tensor, operands: Sequence[Tensor]) -> Epilogue:
    views = tuple(View.of(_broadcast(each, out.shape)) for each in operands)
    return Epilogue(tuple(out.shape), (function,), (View.of(out),), views)


def _epilogue(epilogue: EpilogueFunction | None, out: Tensor, operands: Sequence[Tensor]) -> Epilogue:
    _check(epilogue or not operands, "operands are only of use to an epilogue")
    return _storing(first_value if epilogue is None else _Users(epilogue), out, operands)


def _viewed(fused: Epilogue, view: Callable[[View], View]) -> Epilogue:
    outputs, operands = tuple(map(view, fused.outputs)), tuple(map(view, fused.operands))
    return replace(fused, shape=tuple(outputs[0].shape), outputs=outputs, operands=operands)


@dataclass(frozen=True)
class _Rowwise:
    """An epilogue with nothing before it, but any `statistics` of its last axis."""

    statistics: tuple[Statistic, ...] = ()

    def run(self, queue: Queue, arguments: Arguments) -> None:
        [epilogue] = arguments.epilogues
        if self.statistics:
            run_reduction(queue, epilogue, self.statistics, epilogue.shape[-1])
        else:
            run_pointwise(queue, epilogue)


def _run_rowwise(queue: Queue, fused: Epilogue, *statistics: Statistic) -> None:
    """Kernels are built for the length of a row."""
    work, shape = _Rowwise(statistics), tuple(map(constant, fused.shape))
    run_directly(queue, work, Arguments([], [fused]), lambda vary: (work, [(*map(vary, shape[:-1]), *shape[-1:])]))


def pointwise(
    function: EpilogueFunction, *operands: Tensor, dtype: torch.dtype | None = None, target: str = "auto"
) -> Tensor:
    """`function` of the broadcast operands' elements. The result has the first one's dtype, unless `dtype` is given."""
    _check(operands, "pointwise needs an operand")
    queue = _queue(target, (), *operands)
    out = _empty(queue, _common_shape(*(each.shape for each in operands)), dtype or operands[0].dtype)
    _run_rowwise(queue, _epilogue(function, out, operands))
    return out


def matmul(
    a: Tensor,
    b: Tensor | Sequence[Tensor],
    *,
    epilogue: EpilogueFunction | None = None,
    operands: Sequence[Tensor] = (),
    dtype: torch.dtype | None = None,
    target: str = "auto",
) -> Tensor:
    """`a @ b`, with leading axes broadcast. If `b` is several matrices of one shape, the epilogue gets each result."""
    rights = [b] if isinstance(b, Tensor) else list(b)
    queue = _queue(target, (a, *rights), *operands)
    _check(
        1 <= len(rights) <= (MOST_GEMMS if epilogue else 1),
        f"b is one matrix, or up to {MOST_GEMMS} with an epilogue",
    )
    shape = rights[0].shape
    fit = a.dim() >= 2 and len(shape) >= 2 and a.shape[-1] == shape[-2] and all(each.shape == shape for each in rights)
    _check(fit, f"cannot multiply shape {tuple(a.shape)} by {' and '.join(str(tuple(each.shape)) for each in rights)}")
    batch = _common_shape(a.shape[:-2], shape[:-2])
    out = _empty(queue, (*batch, a.shape[-2], shape[-1]), dtype or a.dtype)
    left, *others = (_with_rows(each, or_columns=True).expand(*batch, *each.shape[-2:]) for each in (a, *rights))
    if len({is_k_major(View.of(each).mT) for each in others}) > 1:
        others = [each.clone(memory_format=torch.contiguous_format) for each in others]
    matrices = [View.of(left), *(View.of(each).mT for each in others)]
    gemm = Gemm(a.dtype, segments=(tuple(Columns(number, 0, (shape[-1],)) for number in range(len(rights))),))

    def varied(vary: Vary) -> Varied:
        (k, n), (*batches, m) = shape[-2:], map(vary, out.shape[:-1])
        return gemm, [(*batches, m, k), *[(*batches, n, k)] * len(rights), (*batches, m, n)]

    run_directly(queue, gemm, Arguments(matrices, [_epilogue(epilogue, out, operands)]), varied)
    return out


def _pair(name: str, value: int | Sequence[int], least: int) -> tuple[int, int]:
    pair = (value, value) if isinstance(value, int) else tuple(value)
    _check(
        len(pair) == 2 and min(pair) >= least, f"{name} must be one or two integers of at least {least}, not {value}"
    )
    return pair[0], pair[1]


def conv2d(
    x: Tensor,
    weight: Tensor,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    epilogue: EpilogueFunction | None = None,
    operands: Sequence[Tensor] = (),
    target: str = "auto",
) -> Tensor:
    """As `torch.nn.functional.conv2d`. The result is channels-last, and tensors that are not are copied first."""
    queue = _queue(target, (x, weight), *operands)
    fit = (
        x.dim() == weight.dim() == 4
        and groups > 0
        and x.shape[1] == groups * weight.shape[1]
        and not len(weight) % groups
    )
    _check(fit, f"cannot convolve shape {tuple(x.shape)} with {tuple(weight.shape)} in {groups} group(s)")
    pads, steps, gaps = _pair("padding", padding, 0), _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    window = Window(tuple(map(Slide, weight.shape[2:], steps, gaps, pads, pads)))
    extents = [constant(each) for each in window.positions(x.shape[2:])]
    _check(min(extents) > 0, f"the window does not fit an image of {tuple(x.shape[2:])}")
    out = _empty(queue, (len(x), *extents, len(weight)), x.dtype).permute(0, 3, 1, 2)
    fused, inputs = _viewed(_epilogue(epilogue, out, operands), lambda v: v.permute((0, 2, 3, 1))), weight.shape[1]
    image, taps = (each.detach().permute(0, 2, 3, 1).contiguous() for each in (x, weight))
    work: DirectConv | Convolution
    if is_direct := suits_direct(window, groups, inputs, x.dtype, queue.machine):
        work, taps = DirectConv(window, is_planar=False), taps.flatten(1, 2)
    else:
        by_tap = queue.machine.has(Feature.TMA) and inputs % (8 if groups == 1 else 64) == 0
        taps = taps.view(groups, len(weight) // groups, window.taps if by_tap else 1, -1).transpose(1, 2)
        work = Convolution(x.dtype, Patches(window))
        fused = _viewed(fused, lambda v: v.unflatten(3, (groups, len(weight) // groups)).permute((3, 0, 1, 2, 4)))

    def varied(vary: Vary) -> Varied:
        images = vary(len(x))
        sides = [vary(side) if extent > 1 else side for side, extent in zip(x.shape[2:], extents, strict=True)]
        result = *[groups] * (not is_direct), images, *window.positions(sides), fused.shape[-1]
        return work, [(images, *sides, x.shape[1]), taps.shape, result]

    run_directly(queue, work, Arguments([View.of(image), View.of(taps)], [fused]), varied)
    return out


@dataclass(frozen=True)
class _Score:
    users: _Users | None
    has_bias: bool

    def __call__(self, point: Point) -> Traced:
        score = point.values[0]
        if self.users is not None:
            score = T.cast(self.users.function(score, *point.counters, *point.tables), "float32")
        return score + T.cast(point.operands[0], "float32") if self.has_bias else score


@dataclass(frozen=True)
class _Mask:
    """Its operands are a dense mask and the numbers of keys, as far as there are any."""

    users: _Users | None
    is_dense: bool
    has_lengths: bool

    def __call__(self, point: Point) -> Traced:
        conditions = [*point.operands[: self.is_dense]]
        if self.has_lengths:
            conditions.append(point.counters[COLUMN] < point.operands[-1])
        if self.users is not None:
            conditions.append(T.cast(self.users.function(*point.counters, *point.tables), "bool"))
        return functools.reduce(operator.and_, conditions)


def _indices_read(mask_mod: EpilogueFunction) -> list[int]:
    """Those of its four indices that it may read. Block sparsity is found only once for all the values of another."""
    if not isinstance(mask_mod, FunctionType) or mask_mod.__code__.co_argcount < 4:
        return list(range(4))
    arguments = [each.argval for each in dis.get_instructions(mask_mod)]
    named = [name for each in arguments for name in (each if isinstance(each, tuple) else [each])]
    return [axis for axis in range(4) if mask_mod.__code__.co_varnames[axis] in named]


def _heads_as_rows(view: View, group: int) -> View:
    return view.squeeze(ROW).unflatten(HEAD, (view.shape[HEAD] // group, group))


def _varied_attention(template: Attention, arguments: Any, causal: str | None, vary: Vary) -> Varied:
    """The batch and the lengths vary, and a band that is aligned with the last key moves with them."""
    (query, key, value, *others), scoring = arguments.operands, template.scoring
    batch, queries = vary(query.shape[0]), vary(query.shape[ROW])
    keys = queries if key.shape[ROW] == query.shape[ROW] else vary(key.shape[ROW])
    rows = batch, query.shape[HEAD], queries
    shapes: list[Shape] = [(*rows, query.shape[COLUMN])]
    shapes += [(batch, each.shape[HEAD], keys, each.shape[COLUMN]) for each in (key, value)]
    tensors = iter(others)
    for each in filter(None, (scoring.score, scoring.mask)):
        shapes += [(*rows, keys) for _ in islice(tensors, each.operands)]
        shapes += [tuple(map(vary, table.shape)) for table in islice(tensors, each.tables)]
    shapes += [*(seed.shape for seed in tensors), *[(*rows, 1)] * template.log_sum_exp, (*rows, value.shape[COLUMN])]
    if causal == "bottom_right":
        shift = keys - queries - constant(key.shape[ROW] - query.shape[ROW])
        earliest, latest = (None if each is None else each + shift for each in (scoring.earliest, scoring.latest))
        scoring = replace(scoring, earliest=earliest, latest=latest)
    return replace(template, scoring=scoring), shapes


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    causal: str | None = None,
    window: int | None = None,
    key_lengths: Tensor | None = None,
    dropout: float = 0.0,
    seed: int = 0,
    score_mod: EpilogueFunction | None = None,
    mask_mod: EpilogueFunction | None = None,
    tensors: Sequence[Tensor] = (),
    return_lse: bool = False,
    target: str = "auto",
) -> Any:
    """Attention over (batch, heads, length, width) tensors. Neighbouring query heads may share a head of keys.

    `causal` is "top_left", or "bottom_right" to align the last query with the last key; `window` then limits a query to
    that many keys, its own included. `key_lengths` gives the number of keys of each batch entry, or of each query.
    A query that sees no key gives zeros.

    `score_mod(score, batch, head, query, key, *tensors)` replaces each scaled score, before `bias` is added. A key is
    hidden unless `mask_mod(batch, head, query, key, *tensors)` holds. Both index the `tensors` for themselves.
    With `return_lse`, a second result is the float32 log-sum-exp of each query's scores.
    """
    queue = _queue(target, (query, key, value), bias, mask, key_lengths, *tensors)
    shapes = f"{tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
    _check(query.dim() == key.dim() == value.dim() == 4, f"attention takes (batch, heads, length, width), not {shapes}")
    (batch, heads, queries, width), keys = query.shape, key.shape[2]
    fit = key.shape[:3] == value.shape[:3] and (len(key), key.shape[3]) == (batch, width) and not heads % key.shape[1]
    _check(fit, f"the shapes {shapes} of query, key and value do not fit together")
    _check(
        max(width, value.shape[3]) <= WIDEST_HEAD, f"a head is at most {WIDEST_HEAD} wide, but the shapes are {shapes}"
    )
    _check(
        causal in (None, "top_left", "bottom_right"), f'causal is None, "top_left" or "bottom_right", not {causal!r}'
    )
    _check(window is None or (causal and window > 0), "a window must be positive, and needs a causal alignment")
    _check(0 <= dropout <= 1, f"dropout is a probability, not {dropout}")
    _check(mask is None or mask.dtype == torch.bool, "mask must be boolean; pass a float one as bias")
    _check(score_mod or mask_mod or not tensors, "tensors are only of use to a score_mod or a mask_mod")
    if key_lengths is not None:
        _check(key_lengths.shape in ((batch,), (batch, queries)), "key_lengths has shape (batch,) or (batch, queries)")
        key_lengths = key_lengths.reshape(batch, 1, -1, 1)
    latest = None if causal is None else 0 if causal == "top_left" else keys - queries
    earliest = None if latest is None or window is None else latest - window + 1
    out = _empty(queue, (batch, heads, queries, value.shape[3]), query.dtype)
    lse = [_empty(queue, (batch, heads, queries, 1), torch.float32)] if return_lse else []

    # Lone queries that share keys become the rows of one head, whose keys are read once. While each head has an SM of
    # its own, the L2 cache saves as much.
    group, counts_rows = heads // key.shape[1], causal or dropout or score_mod or mask_mod
    is_packed = group > 1 and queries == 1 and batch * heads > queue.machine.sms and not counts_rows

    def by_query(tensor: Tensor) -> View:
        return _heads_as_rows(View.of(tensor), group) if is_packed else View.of(tensor)

    of_score, of_mask = (
        [by_query(_broadcast(each, (batch, heads, queries, keys))) for each in given if each is not None]
        for given in ([bias], [mask, key_lengths])
    )
    tables = [View.of(each.reshape(1) if each.dim() == 0 else each) for each in tensors]
    scoring = Scoring(width**-0.5 if scale is None else scale, earliest, latest, dropout=dropout)
    operands = [by_query(_with_rows(query)), View.of(_with_rows(key)), View.of(_with_rows(value))]
    if score_mod or of_score:
        function, own = _Score(score_mod and _Users(score_mod), bias is not None), tables if score_mod else []
        scoring = replace(scoring, score=ScoreFunction(function, len(of_score), len(own), tuple(range(4))))
        operands += [*of_score, *own]
    if mask_mod or of_mask:
        shown = _Mask(mask_mod and _Users(mask_mod), mask is not None, key_lengths is not None)
        counted, own = (_indices_read(mask_mod), tables) if mask_mod else ([], [])
        scoring = replace(scoring, mask=ScoreFunction(shown, len(of_mask), len(own), (*counted, COLUMN)))
        operands += [*of_mask, *own]
    if dropout:
        operands.append(View.of(torch.full((1,), seed % 2**63, device=query.device)))
    template = Attention(replace(scoring, fast_math=not (score_mod or mask_mod)), return_lse)
    arguments = Arguments(operands, [Epilogue.storing(by_query(out))], list(map(by_query, lse)))
    run_directly(queue, template, arguments, functools.partial(_varied_attention, template, arguments, causal))
    return (out, lse[0].squeeze(COLUMN)) if return_lse else out


# ---- Reductions and norms ----


def _element(point: Point) -> Traced:
    return _widened(point.operands[0])


def _scaled(point: Point, standard: Traced, first: int, has_weight: bool, has_bias: bool) -> Traced:
    """`standard` times a weight, plus a bias. Those that there are start at operand `first`."""
    standard = standard * point.operands[first] if has_weight else standard
    return standard + point.operands[first + has_weight] if has_bias else standard


def _along(x: Tensor, dim: int) -> int:
    _check(-x.dim() <= dim < x.dim(), f"a tensor of shape {tuple(x.shape)} has no dimension {dim}")
    return dim


def reduce(x: Tensor, combiner: CombinerName, dim: int = -1, *, target: str = "auto") -> Tensor:
    """The "sum", "max" or "min" along `dim`, computed in float32. A maximum or minimum skips NaN."""
    queue = _queue(target, (x,))
    _check(combiner in ("sum", "max", "min"), f'the combiner is "sum", "max" or "min", not {combiner!r}')
    rows = x.detach().movedim(_along(x, dim), -1)
    out = _empty(queue, rows.shape[:-1], x.dtype)
    fused = _storing(first_value, out.unsqueeze(-1).expand(rows.shape), [rows])
    _run_rowwise(queue, fused, Statistic(combiner, _element))
    return out


def _normalise(
    queue: Queue, x: Tensor, dim: int, statistics: Sequence[Statistic], function: Function, *others: Tensor | None
) -> Tensor:
    out = _empty(queue, x.shape, x.dtype)
    operands = [_broadcast(each, x.shape).movedim(dim, -1) for each in (x, *others) if each is not None]
    fused = _storing(function, out.movedim(dim, -1), operands)
    _run_rowwise(queue, fused, *statistics)
    return out


def _weight(point: Point) -> Traced:
    return T.exp(_element(point) - point.values[0])


def _share(point: Point) -> Traced:
    return _weight(point) * (1.0 / point.values[1])


def softmax(x: Tensor, dim: int = -1, *, target: str = "auto") -> Tensor:
    statistics = Statistic("max", _element), Statistic("sum", _weight, round=1)
    return _normalise(_queue(target, (x,)), x, _along(x, dim), statistics, _share)


@dataclass(frozen=True)
class _Norm:
    """LayerNorm, or RMSNorm if it is not `centred`. The last statistic is the sum of squares."""

    columns: int
    centred: bool
    eps: float
    has_weight: bool
    has_bias: bool

    def distance(self, point: Point) -> Traced:
        return _element(point) - point.values[0] * (1 / self.columns) if self.centred else _element(point)

    def __call__(self, point: Point) -> Traced:
        standard = self.distance(point) * T.rsqrt(point.values[-1] * (1 / self.columns) + self.eps)
        return _scaled(point, standard, 1, self.has_weight, self.has_bias)


@dataclass(frozen=True)
class _Square:
    norm: _Norm

    def __call__(self, point: Point) -> Traced:
        return self.norm.distance(point) * self.norm.distance(point)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *, target: str = "auto"
) -> Tensor:
    """Normalises the last axis."""
    queue = _queue(target, (x,), weight, bias)
    norm = _Norm(x.shape[_along(x, -1)], True, eps, weight is not None, bias is not None)
    return _normalise(
        queue, x, -1, (Statistic("sum", _element), Statistic("sum", _Square(norm), 1)), norm, weight, bias
    )


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, target: str = "auto") -> Tensor:
    """Normalises the last axis."""
    queue = _queue(target, (x,), weight)
    norm = _Norm(x.shape[_along(x, -1)], False, eps, weight is not None, False)
    return _normalise(queue, x, -1, (Statistic("sum", _Square(norm)),), norm, weight)


@dataclass(frozen=True)
class _Standardise:
    has_weight: bool
    has_bias: bool
    activation: _Users | None

    def __call__(self, point: Point) -> Traced:
        standard = (_element(point) - point.operands[1]) * point.operands[2]
        found = _scaled(point, standard, 3, self.has_weight, self.has_bias)
        return found if self.activation is None else self.activation.function(found)


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: EpilogueFunction | None = None,
    target: str = "auto",
) -> Tensor:
    """GroupNorm of (batch, channels, ...), then `activation`. The result is channels-last."""
    queue = _queue(target, (x,), weight, bias)
    _check(
        x.dim() >= 2 and groups > 0 and not x.shape[1] % groups,
        f"cannot cut shape {tuple(x.shape)} into {groups} groups",
    )
    image = x.detach().movedim(1, -1).reshape(len(x), math.prod(x.shape[2:]), x.shape[1])
    moments, out = _empty(queue, (2, *x.shape[:2]), torch.float32), _empty(queue, image.shape, x.dtype)
    template, channels = Moments(groups, eps), x.shape[1]

    def varied(vary: Vary) -> Varied:
        images, pixels = map(vary, image.shape[:2])
        return template, [(images, pixels, channels), (2, images, channels)]

    run_directly(queue, template, Arguments([View.of(image)], outputs=[View.of(moments)]), varied)
    operands = (image, *moments.unsqueeze(2), *(each for each in (weight, bias) if each is not None))
    function = _Standardise(weight is not None, bias is not None, activation and _Users(activation))
    _run_rowwise(queue, _storing(function, out, operands))
    return out.view(len(x), *x.shape[2:], x.shape[1]).movedim(-1, 1)
