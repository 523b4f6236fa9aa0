"""Attention with an online softmax, so that the scores never reach memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

import tilewright.language as T
from tilewright.kernels.core.access import Access, Space, is_aligned
from tilewright.kernels.core.device import Machine, ceil_div, round_up
from tilewright.kernels.core.epilogue import Declared, Epilogue
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of, value_of
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import View
from tilewright.kernels.flash_attention.heuristics import (
    AttentionProblem,
    AttentionSchedule,
    attention_schedules,
    cycles,
    padded,
)
from tilewright.kernels.flash_attention.key_ranges import CLEAR_END, CLEAR_START, END, START, key_ranges

FLOAT = "float32"
LOG2_E = math.log2(math.e)
BATCH, HEAD, ROW, COLUMN = range(4)
WIDEST_HEAD = 512


@dataclass(frozen=True)
class Scoring:
    """How scores become weights.

    Query `i` sees the keys from `i + earliest` to `i + latest`, where `None` sets no limit. A score that a mask hides
    is replaced by `fill`. A query that sees nothing gives zeros, or NaN as a plain softmax does if `empty_is_nan`.
    """

    scale: float
    earliest: int | None = None
    latest: int | None = None
    fill: float = -math.inf
    dropout: float = 0.0
    empty_is_nan: bool = False


@dataclass(frozen=True)
class Inputs:
    """The parameters of an attention kernel. Each access is over (batch, head, row, column)."""

    query: Access
    key: Access
    value: Access
    bias: Access | None
    bias_is_staged: bool
    mask: Access | None
    ranges: tuple[Access, ...]
    seed: int | None
    earliest: SizeParam | None
    latest: SizeParam | None


@dataclass(frozen=True)
class Extents:
    batch: SizeParam
    heads: int
    queries: SizeParam
    keys: SizeParam
    group: int
    key_width: int
    value_width: int


class _Scores:
    """What one block does to its scores, while its kernel is traced."""

    def __init__(
        self, params: Params, inputs: Inputs, extents: Extents, scoring: Scoring, corner: Sequence[Traced]
    ) -> None:
        self.params, self.inputs, self.extents, self.scoring, self.corner = params, inputs, extents, scoring, corner
        self.keys = extent_of(params, extents.keys)

    def visible_keys(self, height: int) -> tuple[Traced, Traced]:
        """The first key that any of the block's queries may see, and the end of those keys."""
        inputs, start, end = self.inputs, 0, self.keys
        if inputs.earliest is not None:
            start = T.max(self.corner[ROW] + value_of(self.params, inputs.earliest), 0)
        if inputs.latest is not None:
            end = T.min(self.corner[ROW] + height + value_of(self.params, inputs.latest), end)
        return start, end

    def in_raster_group(self, i: Traced, key: Traced, score: Traced) -> Traced:
        inputs, query, hidden = self.inputs, self.corner[ROW] + i, -T.infinity(FLOAT)
        if inputs.earliest is not None:
            score = T.if_then_else(key >= query + value_of(self.params, inputs.earliest), score, hidden)
        if inputs.latest is not None:
            score = T.if_then_else(key <= query + value_of(self.params, inputs.latest), score, hidden)
        return T.if_then_else(key < self.keys, score, hidden)

    def is_kept(self, i: Traced, key: Traced) -> Traced:
        """Dropout's verdict on one weight: a hash of the seed and the position, so it does not depend on the tiles."""
        assert self.inputs.seed is not None
        seed = self.params[self.inputs.seed][0]
        head = self.corner[BATCH] * self.extents.heads + self.corner[HEAD]
        state = _mixed(T.cast(seed, "uint32") ^ _mixed(T.cast(head, "uint32")))
        state = _mixed(_mixed(state ^ T.cast(seed >> 32, "uint32")) + T.cast(self.corner[ROW] + i, "uint32"))
        state = _mixed(state ^ T.cast(key, "uint32") * T.uint32(0x9E3779B1))
        return (state >> 8) >= T.uint32(round(self.scoring.dropout * 2**24))


@T.macro
def _mixed(bits: Traced) -> Traced:
    """The finaliser of MurmurHash3: every bit of the result depends on every bit given."""
    given = bits
    once = (given ^ (given >> 16)) * T.uint32(0x85EBCA6B)
    twice = (once ^ (once >> 13)) * T.uint32(0xC2B2AE35)
    return twice ^ (twice >> 16)


def _is_adjusted(inputs: Inputs, scoring: Scoring) -> bool:
    """Whether scores are scaled at once. Otherwise that is left to the exponent's multiply-add, which is cheaper."""
    return inputs.bias is not None or scoring.fill > -math.inf or not 0 < scoring.scale < 1e6


def _gain(inputs: Inputs, scoring: Scoring) -> float:
    """What turns a difference of scores into an exponent of 2."""
    return LOG2_E if _is_adjusted(inputs, scoring) else scoring.scale * LOG2_E


def _inverse_row_sum(scoring: Scoring, row_sum: Traced) -> Traced:
    share = (1 / (1 - scoring.dropout) if scoring.dropout < 1 else 0.0) / row_sum
    return share if scoring.empty_is_nan else T.if_then_else(row_sum == 0, 0.0, share)


def _first_columns(tile: Traced, count: int) -> Traced:
    return tile if tile.shape[1] == count else tile[:, :count]


def attention_kernel(
    types: Params,
    inputs: Inputs,
    extents: Extents,
    scoring: Scoring,
    exact: bool,
    schedule: AttentionSchedule,
    result: Declared | tuple[int, int],
) -> Traced:
    """`result` is the epilogue, or the slots of the partial sums and their statistics if the keys are split."""
    height, width, splits, dtype = schedule.queries, schedule.keys, schedule.splits, inputs.query.dtype
    depth, columns = round_up(extents.key_width, 16), schedule.columns
    column_tiles, by_rows = ceil_div(extents.value_width, columns), T.GemmWarpPolicy.FullRow
    adjusted, gain = _is_adjusted(inputs, scoring), _gain(inputs, scoring)
    lowest = torch.finfo(torch.float32).min if adjusted else -1e30

    @T.prim_func
    def attention(*params: list(types)) -> None:  # type: ignore[valid-type]
        T.annotate_pass_configs({"tl.enable_fast_math": dtype != FLOAT})  # Makes exp2 one instruction.
        row_tiles = T.ceildiv(extent_of(params, extents.queries), height)
        grid = row_tiles * column_tiles * splits, extents.heads, extent_of(params, extents.batch)
        with T.Kernel(*grid, threads=schedule.threads) as (tile, head, batch):
            if splits > 1 and inputs.mask is not None:
                T.annotate_min_blocks_per_sm(2)  # See `_leaves_room`.
            query_tile = T.alloc_shared((height, padded(depth)), dtype)
            key_tile = T.alloc_shared((width, padded(depth)), dtype)
            value_tile = T.alloc_shared((width, padded(columns)), dtype)
            logits, weights = T.alloc_fragment((height, width), FLOAT), T.alloc_fragment((height, width), dtype)
            total = T.alloc_fragment((height, columns), FLOAT)
            row_max, decay, row_sum, new_row_sum = (T.alloc_fragment((height,), FLOAT) for _ in range(4))

            # The last queries see the most keys under a causal mask, so they start first. A bulk store needs the bound.
            row_tile = T.max(row_tiles - 1 - tile // (column_tiles * splits), 0)
            split, corner = tile % splits, (batch, head, row_tile * height, tile // splits % column_tiles * columns)
            scores = _Scores(params, inputs, extents, scoring, corner)
            start, end = scores.visible_keys(height)
            if inputs.ranges:
                ranges = [each.load(params, (batch, head, row_tile, 0)) for each in inputs.ranges]
                start, end = T.max(start, ranges[START]), T.min(end, ranges[END])
                clear_start, clear_end = ranges[CLEAR_START], ranges[CLEAR_END]
            first = start // width
            steps = T.ceildiv(end, width) - first
            if splits > 1:
                share = T.ceildiv(steps, splits)
                first, steps = first + split * share, T.min(share, steps - split * share)

            _fetch(params, inputs.query, (batch, head, corner[ROW], 0), query_tile)
            T.clear(total)
            T.clear(row_sum)
            T.fill(row_max, lowest)
            for step in T.Pipelined(steps, num_stages=schedule.stages):
                key = (first + step) * width
                _fetch(params, inputs.key, (batch, head // extents.group, key, 0), key_tile)
                operands = _first_columns(query_tile, depth), _first_columns(key_tile, depth)
                T.gemm(*operands, logits, transpose_B=True, policy=by_rows, clear_accum=True, exact=exact)
                if inputs.bias is not None:
                    origin = (*corner[:COLUMN], key)
                    bias = inputs.bias.tile_reader(params, origin, (height, width), staged=inputs.bias_is_staged)
                    for i, j in T.Parallel(height, width):
                        logits[i, j] = logits[i, j] * scoring.scale + T.cast(bias(i, j), FLOAT)
                elif adjusted:
                    for i, j in T.Parallel(height, width):
                        logits[i, j] *= scoring.scale
                if inputs.mask is not None:  # noqa: SIM102  (the outer condition is decided when compiling)
                    if (
                        (T.max(key, start) < clear_start or T.min(key + width, end) > clear_end)
                        if inputs.ranges
                        else True
                    ):
                        for i, j in T.Parallel(height, width):
                            shown = inputs.mask.load(params, (batch, head, corner[ROW] + i, key + j))
                            logits[i, j] = T.if_then_else(shown, logits[i, j], scoring.fill)
                if inputs.ranges:  # noqa: SIM102
                    if key < start or key + width > end:
                        for i, j in T.Parallel(height, width):
                            logits[i, j] = T.if_then_else(
                                (j >= start - key) & (j < end - key), logits[i, j], -T.infinity(FLOAT)
                            )
                if schedule.has_edges:
                    for i, j in T.Parallel(height, width):
                        logits[i, j] = scores.in_raster_group(i, key + j, logits[i, j])
                T.copy(row_max, decay)
                T.reduce_max(logits, row_max, dim=1, clear=False)
                for i in T.Parallel(height):
                    decay[i] = T.exp2((decay[i] - row_max[i]) * gain)
                for i, j in T.Parallel(height, width):
                    logits[i, j] = T.exp2(
                        (logits[i, j] - row_max[i]) * gain
                        if adjusted or exact
                        else logits[i, j] * gain - row_max[i] * gain
                    )
                T.reduce_sum(logits, new_row_sum, dim=1)
                for i in T.Parallel(height):
                    row_sum[i] = row_sum[i] * decay[i] + new_row_sum[i]
                for i, j in T.Parallel(height, columns):
                    total[i, j] *= decay[i]
                if scoring.dropout:
                    for i, j in T.Parallel(height, width):
                        kept = scores.is_kept(i, key + j)
                        logits[i, j] = T.if_then_else(kept, logits[i, j], 0.0)
                T.copy(logits, weights)
                _fetch(params, inputs.value, (batch, head // extents.group, key, corner[COLUMN]), value_tile)
                T.gemm(weights, _first_columns(value_tile, columns), total, policy=by_rows, exact=exact)

            if isinstance(result, Declared):
                for i in T.Parallel(height):
                    row_sum[i] = _inverse_row_sum(scoring, row_sum[i])
                for i, j in T.Parallel(height, columns):
                    total[i, j] *= row_sum[i]
                result.store_tile(params, corner, [total])
            else:
                sums, statistics = params[result[0]], params[result[1]]
                for i, j in T.Parallel(height, columns):
                    sums[batch, head, split, corner[ROW] + i, corner[COLUMN] + j] = total[i, j]
                if corner[COLUMN] == 0:
                    for i in T.Parallel(height):
                        statistics[batch, head, split, corner[ROW] + i, 0] = row_max[i]
                        statistics[batch, head, split, corner[ROW] + i, 1] = row_sum[i]

    return attention


def _fetch(params: Params, source: Access, corner: Sequence[Traced], tile: Traced) -> None:
    T.copy(source.region(params, corner, {ROW: tile.shape[0], COLUMN: tile.shape[1]}), tile)


def merge_kernel(
    types: Params, partials: tuple[int, int], epilogue: Declared, extents: Extents, scoring: Scoring, gain: float
) -> Traced:
    """Joins the results of blocks that each took a share of the keys."""

    @T.prim_func
    def merge_attention(*params: list(types)) -> None:  # type: ignore[valid-type]
        sums, statistics = params[partials[0]], params[partials[1]]
        grid = extent_of(params, extents.queries), extents.heads, extent_of(params, extents.batch)
        with T.Kernel(*grid, threads=128) as (row, head, batch):
            for j in T.Parallel(extents.value_width):
                row_max = T.alloc_var(FLOAT, -T.infinity(FLOAT))
                row_sum = T.alloc_var(FLOAT, 0.0)
                total = T.alloc_var(FLOAT, 0.0)
                for split in T.unroll(sums.shape[2]):
                    row_max = T.max(row_max, statistics[batch, head, split, row, 0])
                for split in T.unroll(sums.shape[2]):
                    weight = T.exp2((statistics[batch, head, split, row, 0] - row_max) * gain)
                    row_sum += weight * statistics[batch, head, split, row, 1]
                    total += weight * sums[batch, head, split, row, j]
                epilogue.store(params, (batch, head, row, j), [total * _inverse_row_sum(scoring, row_sum)])

    return merge_attention


def _declare(signature: Signature, view: View, *, is_matrix: bool) -> Access:
    """A matrix keeps its rows and columns, and has a fixed width. Masks and biases may be broadcast along either."""
    space = Space(signature, view.shape, view.shape, fixed={HEAD, COLUMN} if is_matrix else {HEAD})
    return space.access(view, keep=(ROW, COLUMN) if is_matrix else ())


def _shares_keys(query: View, group: int, scoring: Scoring, machine: Machine) -> bool:
    """Whether the lone queries of a group of heads are best taken as the rows of one head, whose keys are read once.

    While each has a processor of its own, the L2 cache saves as much.
    """
    counts_rows = scoring.earliest is not None or scoring.latest is not None or scoring.dropout > 0
    is_crowded = query.shape[BATCH] * query.shape[HEAD] > machine.sms
    return group > 1 and query.shape[ROW] == 1 and is_crowded and not counts_rows


def _as_rows(view: View, group: int) -> View:
    return view.squeeze(ROW).unflatten(HEAD, (view.shape[HEAD] // group, group))


def run_attention(
    queue: Queue,
    query: View,
    key: View,
    value: View,
    scoring: Scoring,
    epilogue: Epilogue,
    *,
    bias: View | None = None,
    mask: View | None = None,
    seed: View | None = None,
) -> None:
    """Evaluates `epilogue` over (batch, heads, queries, value width), on the attention's result.

    The operands are (batch, heads, length, width), and neighbouring query heads may share one head of keys and values.
    `bias` and `mask` are views of (batch, heads, queries, keys). Dropout needs a `seed` of one int64.
    With 16-bit operands the kernel uses fast math, so the epilogue should be plain arithmetic.
    """
    group = query.shape[HEAD] // key.shape[HEAD]
    if _shares_keys(query, group, scoring, queue.machine) and (by_group := epilogue.cut(group * value.shape[COLUMN])):
        query, epilogue = _as_rows(query, group), by_group
        bias, mask = (None if each is None else _as_rows(each, group) for each in (bias, mask))
    batch, heads, queries, key_width = query.shape
    keys, value_width, machine = key.shape[2], value.shape[3], queue.machine
    exact = query.dtype == torch.float32 and not machine.allows_tf32()
    stage_bias = bias is not None and not machine.is_cpu and keys > 1 and bias.strides[3] == 1 and is_aligned(bias)
    problem = AttentionProblem(
        batch * heads,
        queries,
        keys,
        key_width,
        value_width,
        query.itemsize,
        bias.itemsize if bias is not None and stage_bias and bias.strides[2] else 0,
        has_mask=mask is not None,
        has_edges=queue.generic or scoring.earliest is not None or scoring.latest is not None,
    )
    # The band is a parameter, since it moves with the lengths.
    fixed_scoring = replace(scoring, earliest=None, latest=None)

    def extents(signature: Signature) -> Extents:
        lengths = signature.size(queries), signature.size(keys)
        return Extents(signature.size(batch), heads, *lengths, heads // key.shape[1], key_width, value_width)

    def declare_epilogue(signature: Signature) -> Declared:
        return epilogue.declare(signature, (batch, heads, queries, value_width), keep=(ROW, COLUMN))

    def issue(queue: Queue, schedule: AttentionSchedule) -> None:
        signature = queue.signature()
        ranges: tuple[Access, ...] = ()
        if mask is not None and scoring.fill == -math.inf and keys > schedule.keys:
            found = queue.shared(key_ranges, mask, schedule.queries)
            ranges = tuple(_declare(signature, each.unsqueeze(3), is_matrix=False) for each in found)
        inputs = Inputs(
            _declare(signature, query, is_matrix=True),
            _declare(signature, key, is_matrix=True),
            _declare(signature, value, is_matrix=True),
            None if bias is None else _declare(signature, bias, is_matrix=False),
            stage_bias,
            None if mask is None else _declare(signature, mask, is_matrix=False),
            ranges,
            None if seed is None else signature.tensor(seed.view((1,)), (False,)),
            None if scoring.earliest is None else signature.size(scoring.earliest),
            None if scoring.latest is None else signature.size(scoring.latest),
        )
        options = inputs, extents(signature), fixed_scoring, exact, schedule
        if schedule.splits == 1:
            queue.launch(attention_kernel, signature, *options, declare_epilogue(signature))
            return
        scratch = [queue.empty((batch, heads, schedule.splits, queries, n), torch.float32) for n in (value_width, 2)]

        def declare_partials(signature: Signature) -> tuple[int, ...]:
            return tuple(signature.tensor(each, (True, False, False, True, False)) for each in scratch)

        queue.launch(attention_kernel, signature, *options, declare_partials(signature))
        signature, gain = queue.signature(), _gain(inputs, scoring)
        merge = declare_partials(signature), declare_epilogue(signature), extents(signature), fixed_scoring, gain
        queue.launch(merge_kernel, signature, *merge)

    family, schedules = replace(problem, heads=0, queries=0, keys=0), attention_schedules(problem, machine)
    queue.choose(queue.familiar(family, schedules, partial(cycles, problem, machine)), issue)


@dataclass(frozen=True)
class Attention(Template[None]):
    """See `run_attention`. The operands are the query, key and value, and then any bias, mask and dropout seed."""

    scoring: Scoring
    has_bias: bool = False
    has_mask: bool = False
    fast_math = True

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("rows" if number < 3 else "strided") for number in range(len(types))]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        query, _, value = types[:3]
        return [Result((*query.shape[:3], value.shape[3]), query.dtype, epilogue=0)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: None) -> None:
        query, key, value, *rest = arguments.operands
        scores = (*query.shape[:3], key.shape[2])
        bias, mask = (rest.pop(0).expand(scores) if has else None for has in (self.has_bias, self.has_mask))
        seed = rest[0] if rest else None
        run_attention(queue, query, key, value, self.scoring, arguments.epilogues[0], bias=bias, mask=mask, seed=seed)
