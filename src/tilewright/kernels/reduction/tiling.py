"""How reductions and scans deal out rows, and the columns of a row, to blocks."""

from dataclasses import dataclass

import tilewright.language as T
from tilewright.ir.size import Size, ceil_div, minimum, round_up
from tilewright.kernels.core.device import power_of_two_up_to
from tilewright.kernels.core.launch import Params, Signature, SizeParam, Traced, extent_of, index_type

MOST_SPLITS = 256


@dataclass(frozen=True)
class Tile:
    """A block takes `rows` by `columns` at a time, and a thread merges the elements of `unroll` such steps at once.

    If `transposed`, it is neighbouring rows that are contiguous in memory, and so in the fragments.
    """

    rows: int
    columns: int
    threads: int
    transposed: bool = False
    unroll: int = 1

    def order(self, row: Traced, column: Traced) -> tuple[Traced, Traced]:
        return (column, row) if self.transposed else (row, column)

    @property
    def axis(self) -> int:
        """The axis of the fragments that runs along a row."""
        return 0 if self.transposed else 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.order(self.rows, self.columns)

    def steps_each(self, rows: Size, columns: Size, blocks: int) -> Size:
        """The steps that a block takes, if rows are split so that there are about that many `blocks`."""
        splits = power_of_two_up_to(ceil_div(blocks, ceil_div(rows, self.rows)), MOST_SPLITS)
        found: Size = ceil_div(ceil_div(columns, self.columns), splits)
        return found


@dataclass(frozen=True)
class RowSchedule:
    """A block takes `steps` steps, and `splits` blocks share a row. One kernel serves all values of a symbolic one."""

    tile: Tile
    steps: Size = 1
    splits: Size = 1

    @staticmethod
    def whole(tile: Tile, columns: Size) -> "RowSchedule":
        return RowSchedule(tile, round_up(ceil_div(columns, tile.columns), tile.unroll))

    @staticmethod
    def split(tile: Tile, columns: Size, steps: Size) -> "RowSchedule":
        steps = round_up(steps, tile.unroll)
        return RowSchedule(tile, steps, minimum(ceil_div(ceil_div(columns, tile.columns), steps), MOST_SPLITS))

    def declare(self, signature: Signature, rows: Size, columns: Size) -> "Tiling":
        sizes = map(signature.size, (rows, columns, self.steps * self.tile.columns, self.splits))
        return Tiling(self.tile, index_type(rows, columns), *sizes)


@dataclass(frozen=True)
class Tiling:
    """A `RowSchedule` in terms of a kernel's parameters. A block takes `span` columns, and counts as `index`."""

    tile: Tile
    index: str
    rows: SizeParam
    columns: SizeParam
    span: SizeParam
    splits: SizeParam

    @property
    def is_one_step(self) -> bool:
        return self.span == self.tile.columns

    def steps(self, params: Params) -> Traced:
        return extent_of(params, self.span) // self.tile.columns

    def row_tiles(self, params: Params) -> Traced:
        return T.ceildiv(extent_of(params, self.rows), self.tile.rows)
