"""What the forward and backward kernels both do with scores: skip, scale, modify and mask them, and drop weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.ir.size import Size
from tilewright.kernels.core.access import Access, fetch_tile
from tilewright.kernels.core.launch import Params, SizeParam, Traced, extent_of, value_of
from tilewright.kernels.flash_attention.key_ranges import CLEAR_END, CLEAR_START, END, START
from tilewright.kernels.flash_attention.score_function import COLUMN, ROW, DeclaredFunction, ScoreFunction

FLOAT = "float32"
LOG2_E = math.log2(math.e)
WIDEST_HEAD = 512


@dataclass(frozen=True)
class Scoring:
    """How scores become weights.

    A score is `scale` times a dot product, and then goes through the `score` function. Query `i` sees those of the
    keys from `i + earliest` to `i + latest` for which `mask` holds, where `None` sets no limit. A query that sees
    nothing gives zeros, or NaN as a plain softmax does if `empty_is_nan`.

    With `fast_math` and 16-bit operands, exp2 is one instruction, but division, tanh and their like are approximate
    too, in the score and mask functions and in the epilogue.
    """

    scale: float
    earliest: Size | None = None
    latest: Size | None = None
    score: ScoreFunction | None = None
    mask: ScoreFunction | None = None
    dropout: float = 0.0
    empty_is_nan: bool = False
    fast_math: bool = True

    @property
    def is_adjusted(self) -> bool:
        """Whether scores are scaled at once. Otherwise the exponent's multiply-add does that, which is cheaper."""
        return self.score is not None or not 0 < self.scale < 1e6

    @property
    def gain(self) -> float:
        """What turns a difference of scores into an exponent of 2."""
        return LOG2_E if self.is_adjusted else self.scale * LOG2_E

    @property
    def lowest(self) -> float:
        """Where a running maximum starts. It is finite, so that a hidden score's distance from it is no NaN."""
        return torch.finfo(torch.float32).min if self.is_adjusted else -1e30

    @property
    def kept_scale(self) -> float:
        """The factor of the weights that dropout keeps."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


@dataclass(frozen=True)
class Inputs:
    """The parameters of an attention kernel. Each access is over (batch, head, row, column)."""

    query: Access
    key: Access
    value: Access
    score: DeclaredFunction | None
    mask: DeclaredFunction | None
    ranges: tuple[Access, ...]
    seed: int | None
    earliest: SizeParam | None
    latest: SizeParam | None

    @property
    def is_banded(self) -> bool:
        return self.earliest is not None or self.latest is not None


@dataclass(frozen=True)
class Extents:
    batch: SizeParam
    heads: SizeParam
    queries: SizeParam
    keys: SizeParam
    group: int
    key_width: int
    value_width: int


@dataclass(frozen=True)
class Scores:
    """The scores of one block, while its kernel is traced. Its rows start at `row`, and it steps along the columns.

    Rows are queries and columns keys, or the other way round if it is `transposed`.
    """

    params: Params
    inputs: Inputs
    extents: Extents
    scoring: Scoring
    batch: Traced
    head: Traced
    row: Traced
    transposed: bool = False

    @property
    def columns(self) -> SizeParam:
        return self.extents.queries if self.transposed else self.extents.keys

    def _query_first(self, row: Traced, column: Traced) -> tuple[Traced, Traced]:
        return (column, row) if self.transposed else (row, column)

    def _band(self) -> tuple[Traced, Traced]:
        """The least and the greatest distance from a row to a column that it sees. `None` sets no limit."""
        band = self.inputs.earliest, self.inputs.latest
        least, most = (None if each is None else value_of(self.params, each) for each in band)
        if self.transposed:
            return None if most is None else -most, None if least is None else -least
        return least, most

    def _banded_columns(self, height: int) -> tuple[Traced, Traced]:
        (least, most), end = self._band(), extent_of(self.params, self.columns)
        start = 0 if least is None else T.max(self.row + least, 0)
        return start, end if most is None else T.min(self.row + height + most, end)

    @T.macro
    def visible(self, row_tile: Traced, height: int) -> Sequence[Traced]:
        """The start and end of the columns that any row may see, and then of those that the mask shows to all."""
        start, end = self._banded_columns(height)
        if not self.inputs.ranges:
            return start, end, start, end
        ranges = [each.load(self.params, (self.batch, self.head, row_tile, 0)) for each in self.inputs.ranges]
        # The clamps change nothing, but prove that the loop's indices do not wrap.
        start = T.min(T.max(start, ranges[START]), extent_of(self.params, self.columns))
        end = T.max(T.min(end, ranges[END]), 0)
        clear_start, clear_end = ranges[CLEAR_START], ranges[CLEAR_END]
        return start, end, clear_start, clear_end

    def _in_band(self, i: Traced, column: Traced, score: Traced) -> Traced:
        (least, most), row, hidden = self._band(), self.row + i, -T.infinity(FLOAT)
        if least is not None:
            score = T.if_then_else(column >= row + least, score, hidden)
        if most is not None:
            score = T.if_then_else(column <= row + most, score, hidden)
        return T.if_then_else(column < extent_of(self.params, self.columns), score, hidden)

    @T.macro
    def finish(self, logits: Traced, column: Traced, visible: Sequence[Traced]) -> None:
        """Turns a tile of dot products, from `column` on, into what `Scoring.gain` makes an exponent of."""
        params, inputs, scoring, (height, width) = self.params, self.inputs, self.scoring, logits.shape
        start, end, clear_start, clear_end = visible
        origin, sizes = (self.batch, self.head, *self._query_first(self.row, column)), self._query_first(height, width)
        if inputs.score is not None:
            modified = inputs.score.on_tile(params, origin, sizes)
            for i, j in T.Parallel(height, width):
                logits[i, j] = modified(*self._query_first(i, j), logits[i, j] * scoring.scale)
        elif scoring.is_adjusted:
            for i, j in T.Parallel(height, width):
                logits[i, j] *= scoring.scale
        if inputs.mask is not None:
            is_shown = inputs.mask.on_tile(params, origin, sizes)
            if (
                (T.max(column, start) < clear_start or T.min(column + width, end) > clear_end)
                if inputs.ranges
                else True
            ):
                for i, j in T.Parallel(height, width):
                    shown = is_shown(*self._query_first(i, j))
                    logits[i, j] = T.if_then_else(shown, logits[i, j], -T.infinity(FLOAT))
        if inputs.ranges:  # noqa: SIM102  (the outer condition is decided when compiling)
            if column < start or column + width > end:
                for i, j in T.Parallel(height, width):
                    is_within = (j >= start - column) & (j < end - column)
                    logits[i, j] = T.if_then_else(is_within, logits[i, j], -T.infinity(FLOAT))
        if inputs.is_banded or not isinstance(self.columns, int) or self.columns % width != 0:
            for i, j in T.Parallel(height, width):
                logits[i, j] = self._in_band(i, column + j, logits[i, j])

    def is_kept(self, i: Traced, column: Traced) -> Traced:
        """Dropout's verdict on one weight: a hash of the seed and the position, so it does not depend on the tiles."""
        assert self.inputs.seed is not None
        seed, (query, key) = self.params[self.inputs.seed][0], self._query_first(self.row + i, column)
        head = self.batch * extent_of(self.params, self.extents.heads) + self.head
        state = _mixed(T.cast(seed, "uint32") ^ _mixed(T.cast(head, "uint32")))
        state = _mixed(_mixed(state ^ T.cast(seed >> 32, "uint32")) + T.cast(query, "uint32"))
        state = _mixed(state ^ T.cast(key, "uint32") * T.uint32(0x9E3779B1))
        return (state >> 8) >= T.uint32(round(self.scoring.dropout * 2**24))


@T.macro
def _mixed(bits: Traced) -> Traced:
    """The finaliser of MurmurHash3: every bit of the result depends on every bit given."""
    given = bits
    once = (given ^ (given >> 16)) * T.uint32(0x85EBCA6B)
    twice = (once ^ (once >> 13)) * T.uint32(0xC2B2AE35)
    return twice ^ (twice >> 16)


def configure(inputs: Inputs, scoring: Scoring, *, is_persistent: bool = True, multicast: bool = False) -> None:
    """The compiler leaves tiles whose length depends on data to the hardware's scheduler. But starting a block costs
    more than a mask's ranges unbalance a persistent grid, in which a band's long tiles still pair with short ones."""
    settings = {"persistent": 1, "pair": int(inputs.is_banded)} if inputs.ranges and is_persistent else {}
    settings |= {"multicast": 2} if multicast else {}
    is_fast = scoring.fast_math and inputs.query.dtype != FLOAT
    T.annotate_pass_configs({"tl.enable_fast_math": is_fast} | ({"tw.schedule": settings} if settings else {}))


def first_columns(tile: Traced, count: int) -> Traced:
    return tile if tile.shape[1] == count else tile[:, :count]


def fetch(params: Params, source: Access, corner: Sequence[Traced], tile: Traced, is_streamed: bool = False) -> None:
    fetch_tile(
        source.region(params, corner, {ROW: tile.shape[0], COLUMN: tile.shape[1]}), tile, is_streamed=is_streamed
    )
