"""Chooses the tiles of reductions and scans. The rules are fitted to timings on an H100, where:

- memory needs about 64 KiB of loads in flight on each SM, in runs of 128 bytes;
- a store that fills part of a sector costs as much as a whole one, while L1 makes up for such loads;
- starting a block takes as long as moving 4 KiB;
- an SM with only one block idles whenever that waits, so a row is held by few threads with many registers;
- a second launch costs 1.3 us, which is less than exchanging states within a cluster does.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.ir.size import Size, ceil_div, is_symbolic, round_up, upper_bound
from tilewright.kernels.core.device import Machine, power_of_two
from tilewright.kernels.core.schedules import Schedules, by_class, table, up_to
from tilewright.kernels.reduction.tiling import LONGEST_RESIDENT_ROW, SECTOR_BYTES, RowSchedule, Tile, Traffic

LENGTH_CLASSES = (32, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)  # A row whose length varies is masked to one.
COLUMN_CLASSES, SCAN_CLASSES = (64, 256, 1024), (32, 128, 1024)
WARP, MOST_THREADS, LINE_BYTES = 32, 512, 128
CACHED_BYTES = 24 * 2**20  # What L2 keeps for every SM.
FEW_ELEMENTS = 8192  # For each SM. So few take no longer than their latency, which more threads shorten.


@dataclass(frozen=True)
class Work:
    """What is done with the rows. It `transposes` if some output is contiguous the other way than what is read."""

    rounds: int
    writes_rows: bool
    transposes: bool = False

    @property
    def passes(self) -> int:
        """Over a row that is not resident."""
        return self.rounds + self.writes_rows


def _at_most(size: Size, limit: int = 2**30) -> int:
    return int(min(upper_bound(size), limit))


def _rounded_down(value: int) -> int:
    """To a power of two."""
    return 1 << max(value, 1).bit_length() - 1


def _evened(tile: Tile, length: Size) -> Tile:
    """With the fewest chunks that need no more steps. Two steps of few chunks become one."""
    most = _at_most(length)
    if most <= 2 * tile.step and tile.unroll * tile.vector <= 32 and tile.threads <= 256:
        return replace(tile, unroll=ceil_div(most, tile.columns))
    return replace(tile, unroll=ceil_div(most, tile.columns * ceil_div(most, tile.step)))


def _unroll(traffic: Traffic) -> int:
    """The chunks of a step that is one of many."""
    return min(max(64 // (traffic.vector * traffic.itemsize), 4), 16)


def _split(machine: Machine, traffic: Traffic, tile: Tile, short: Tile | None = None) -> Schedules[RowSchedule]:
    """Narrow loads need more threads, and a small tensor has work for the SMs only in short steps."""
    threads = machine.sms * (1024 if traffic.vector * traffic.itemsize >= 8 else 2048)
    short = replace(short or tile, unroll=ceil_div(tile.unroll, 4))
    small, large = (
        RowSchedule.split(each, traffic.rows, traffic.columns, threads // each.threads) for each in (short, tile)
    )
    if tile.transposed and is_symbolic(traffic.rows, traffic.columns):
        return large
    return up_to(traffic.rows * traffic.columns, machine.sms * tile.rows * tile.step >> tile.transposed, small, large)


def merging_tile(rows: Size, states: Size, transposed: bool) -> Tile:
    """For a launch that only merges stored states."""
    lanes = min(power_of_two(ceil_div(_at_most(states), 4)), 128 if transposed else 256)
    height = min(power_of_two(_at_most(rows)), max(128 // lanes, 8 if transposed else 1))
    return Tile(height, lanes, max(height * lanes, WARP), transposed)


# ---- Rows that are contiguous ----


def _folded_tile(traffic: Traffic, lanes: int) -> Tile:
    """Each of a row's parts has about that many threads."""
    fold, vector = traffic.fold, traffic.vector
    lanes = min(max(lanes, 8), MOST_THREADS // _rounded_down(fold))
    rows = max(_rounded_down(128 // (lanes * fold)), WARP // math.gcd(lanes * fold, WARP))
    rows = min(rows, _rounded_down(2 * MOST_THREADS // (lanes * fold)))
    return Tile(rows, lanes * vector * fold, rows * fold * lanes, False, _unroll(traffic), vector, fold)


def row_tile(traffic: Traffic, length: int, *, writes: bool, is_small: bool, least_rows: int = 1) -> Tile:
    """A tile that holds rows of `length`."""
    vector, operands = traffic.vector, max(traffic.read_bytes // traffic.itemsize, 1)
    if traffic.fold > 1:
        tile = _folded_tile(traffic, power_of_two(ceil_div(length, traffic.fold * (8 if is_small else 16))))
        return replace(tile, unroll=ceil_div(length, tile.columns))
    vectors, each = ceil_div(length, vector), 8 if is_small else 32 if vector > 2 and operands == 1 else 16
    fewest = min(LINE_BYTES // (vector * traffic.itemsize), 16, vectors) if writes else min(vectors // 4, 4)
    lanes = max(ceil_div(vectors, ceil_div(each, vector)), fewest)
    fits_fewer = vector > 2 and not is_small and length * operands * least_rows <= LONGEST_RESIDENT_ROW
    most = (MOST_THREADS // 2 if fits_fewer else MOST_THREADS) // least_rows
    lanes = min(power_of_two(lanes) if lanes <= WARP or least_rows > 1 else round_up(lanes, WARP), most)
    unroll = ceil_div(vectors, lanes)
    lanes = round_up(ceil_div(vectors, unroll), WARP) if lanes > WARP else lanes
    threads = 128 if is_small or unroll * vector > 16 else 256
    rows = max(threads // power_of_two(lanes), least_rows)
    repeats = 1 if is_small else _rounded_down(16 // (unroll * vector))  # A thread takes several very short rows.
    return Tile(rows * repeats, lanes * vector, rows * lanes, unroll=unroll, vector=vector)


def _resident_rows(machine: Machine, traffic: Traffic, length: int, writes: bool, rows: int) -> Schedules[RowSchedule]:
    small, large = (
        RowSchedule(row_tile(traffic, length, writes=writes, is_small=each, least_rows=rows)) for each in (True, False)
    )
    if not isinstance(traffic.columns, int):
        return large
    return up_to(traffic.rows * length, FEW_ELEMENTS * machine.sms, small, large)


def _streamed_rows(machine: Machine, traffic: Traffic, passes: int, rows: int) -> Schedules[RowSchedule]:
    """Rows that are read again go to large blocks, so that few are under way at once, and L2 still has them."""

    def tile(threads: int) -> Tile:
        if traffic.fold > 1:  # Threads that fill up the warps make longer runs, and not further rows.
            folded = _folded_tile(traffic, threads // power_of_two(traffic.fold))
            wider = min(folded.rows, max(WARP * folded.fold // folded.columns, 1))
            return replace(folded, rows=folded.rows // wider, columns=folded.columns * wider)
        return Tile(rows, threads // rows * traffic.vector, threads, unroll=_unroll(traffic), vector=traffic.vector)

    row_bytes = traffic.columns * traffic.read_bytes * rows if isinstance(traffic.columns, int) else 2**16 + 1
    if passes > 1 and row_bytes > 2**17 and _at_most(traffic.rows) * row_bytes > CACHED_BYTES * rows:
        chosen = replace(tile(2 * MOST_THREADS), unroll=min(_unroll(traffic), 8))
    else:
        is_busy = isinstance(traffic.rows, int) and traffic.rows >= 4 * machine.sms * rows and row_bytes <= 2**16
        chosen = tile(MOST_THREADS >> is_busy)
    whole = RowSchedule.whole(_evened(chosen, traffic.columns), traffic.columns)
    fewest = machine.sms * 3 // 4 if passes > 1 else 2 * machine.sms
    return up_to(traffic.rows, fewest * rows, _split(machine, traffic, tile(256), tile(128)), whole)


def _along(machine: Machine, traffic: Traffic, work: Work) -> Schedules[RowSchedule]:
    rows = SECTOR_BYTES // traffic.itemsize if work.transposes else 1
    longest = 2 * LONGEST_RESIDENT_ROW // max(traffic.read_bytes // traffic.itemsize, 2) // rows

    def resident(length: int) -> Schedules[RowSchedule]:
        return _resident_rows(machine, traffic, min(length, longest), work.writes_rows, rows)

    def of_range(is_long: int) -> Schedules[RowSchedule]:
        if is_long:
            return _streamed_rows(machine, traffic, work.passes, rows)
        return by_class(traffic.columns, LENGTH_CLASSES, resident)

    return table(traffic.columns, (longest,), of_range)


# ---- Rows whose neighbours are contiguous: column reductions ----


def _height(traffic: Traffic, run_bytes: int) -> int:
    """The rows that make a run of about that many bytes, of whole vectors, and at most one for each lane of a warp."""
    vector, fold = traffic.vector, traffic.fold
    rows = power_of_two(ceil_div(min(run_bytes // traffic.itemsize, WARP * vector), fold))
    run = _at_most(traffic.run)
    if run * traffic.itemsize >= LINE_BYTES // 2:  # Then a block gains nothing from a second run.
        rows = min(rows, power_of_two(ceil_div(run, fold)))
    return max(min(rows, power_of_two(_at_most(traffic.rows))), vector // math.gcd(vector, fold))


def _column_tile(traffic: Traffic, rows: int, depth: int, unroll: int) -> Tile:
    """`depth` threads share a row, as far as a block has them. It takes more `rows` if it would be small."""
    lanes = power_of_two(rows * traffic.fold // traffic.vector)
    depth = min(depth, MOST_THREADS // lanes)
    rows = min(rows * max(128 // (lanes * depth), 1), max(power_of_two(_at_most(traffic.rows)), rows))
    lanes = rows * traffic.fold // traffic.vector
    depth = max(depth, _rounded_down(WARP // lanes))
    return Tile(rows, depth * traffic.fold, lanes * depth, True, unroll, traffic.vector, traffic.fold)


def _by_rows(
    machine: Machine, traffic: Traffic, rule: Callable[[int], Schedules[RowSchedule]]
) -> Schedules[RowSchedule]:
    """`rule` of the number of rows, or of one that is typical of its class."""
    if isinstance(traffic.rows, int):
        return rule(traffic.rows)
    limits, typical = ([each * machine.sms for each in per_sm] for per_sm in ((24, 256), (2, 32, 512)))
    return table(traffic.rows * traffic.fold, limits, lambda k: rule(ceil_div(typical[k], traffic.fold)))


def _depth(machine: Machine, traffic: Traffic, rows: int) -> int:
    """The threads that should share a row, so that all fill the GPU and each has a few elements."""
    lanes = ceil_div(max(rows, 1) * traffic.fold, traffic.vector)
    wanted = machine.sms * 1536 // lanes
    return _rounded_down(min(wanted, _at_most(traffic.columns) // traffic.fold // 3))


def _repeated(machine: Machine, tile: Tile, rows: int) -> Tile:
    """A thread takes several rows if they are very short, and very many."""
    elements, blocks = tile.unroll * tile.vector, rows // tile.rows
    repeats = _rounded_down(min(16 // elements, blocks // (8 * machine.sms))) if tile.columns == 1 else 1
    return replace(tile, rows=tile.rows * repeats)


def _resident_columns(machine: Machine, traffic: Traffic, rows: int, heights: Sequence[int], length: int) -> Tile:
    """It takes the longest runs that fit, and leave two blocks for each SM."""
    fitting = (each for each in heights if each * length <= LONGEST_RESIDENT_ROW and rows >= 2 * machine.sms * each)
    is_small, pieces = rows * length <= 2 * FEW_ELEMENTS * machine.sms, ceil_div(length, traffic.fold)
    unroll = (4 if is_small else 8) * (1 if traffic.vector > 2 else 2)
    tile = _column_tile(traffic, next(fitting, heights[-1]), power_of_two(ceil_div(pieces, unroll)), 1)
    return _repeated(machine, replace(tile, unroll=ceil_div(length, tile.columns)), rows)


def _streamed_columns(
    machine: Machine, traffic: Traffic, rows: int, heights: Sequence[int], passes: int
) -> Schedules[RowSchedule]:
    columns, enough = traffic.columns, machine.sms * 2 // 3
    height = next((each for each in heights if rows >= enough * each * (3 if passes > 1 else 1)), heights[-1])
    depth = _depth(machine, traffic, rows // min(passes, 2))  # Rows that are read again should soon be finished.
    tile = _evened(_column_tile(traffic, height, depth, _unroll(traffic)), columns)
    whole = RowSchedule.whole(_repeated(machine, tile, rows), columns)
    if rows >= enough * height:
        return whole
    lanes = power_of_two(heights[0] * traffic.fold // traffic.vector)
    split = _split(
        machine,
        traffic,
        _column_tile(traffic, heights[0], max(256 // lanes, 16 if traffic.fold > 1 else 1), _unroll(traffic)),
    )
    return up_to(columns, tile.step * (1 if passes > 1 else 2), whole, split)


def _across(machine: Machine, traffic: Traffic, work: Work) -> Schedules[RowSchedule]:
    """Shorter runs give more blocks, and room for longer rows, which is better unless memory is the limit."""
    columns = traffic.columns

    def rule(rows: int) -> Schedules[RowSchedule]:
        total = rows * columns * traffic.read_bytes if isinstance(columns, int) else 0
        is_large = total > CACHED_BYTES
        heights = [_height(traffic, LINE_BYTES >> k) for k in range(2 if is_large else 3)]
        longest = LONGEST_RESIDENT_ROW // heights[-1] // max(traffic.read_bytes // traffic.itemsize - 1, 1)

        def resident(length: int) -> RowSchedule:
            return RowSchedule(_resident_columns(machine, traffic, rows, heights, min(length, longest)))

        def of_range(is_long: int) -> Schedules[RowSchedule]:
            if not is_long:
                return by_class(columns, [each * traffic.fold for each in COLUMN_CLASSES], resident)
            streamed = heights[: 1 if is_large else 2 if work.writes_rows or total > CACHED_BYTES * 2 // 3 else 3]
            return _streamed_columns(machine, traffic, rows, streamed, work.passes)

        return table(columns, (longest if work.passes > 1 else 0,), of_range)

    return _by_rows(machine, traffic, rule)


# ---- Whole schedules ----


def _on_cpu(traffic: Traffic, blocks: int) -> Schedules[RowSchedule]:
    """Each kernel is a second of the system's compiler, so lengths that vary have few classes."""
    rows, columns = traffic.rows, traffic.columns

    def resident(length: int) -> RowSchedule:
        return RowSchedule(Tile(min(ceil_div(2048, length), 64), length, 128))

    def streamed(tile: Tile, shortest: int) -> Schedules[RowSchedule]:
        whole, split = RowSchedule.whole(tile, columns), RowSchedule.split(tile, rows, columns, blocks)
        return up_to(columns, shortest, whole, up_to(rows, (blocks // 2 - 1) * tile.rows, split, whole))

    if traffic.transposed:
        height = power_of_two(_at_most(rows, 64))
        tile = Tile(height, power_of_two(_at_most(columns, 2048 // height)), 256, transposed=True)
        return streamed(tile, 31 * tile.step)
    if not isinstance(columns, int):
        return up_to(columns, 64, resident(_at_most(columns, 64)), RowSchedule.whole(Tile(4, 256, 128), columns))
    return resident(columns) if columns <= LONGEST_RESIDENT_ROW else streamed(Tile(1, 1024, 128, unroll=4), 0)


def schedules(machine: Machine, traffic: Traffic, work: Work) -> Schedules[RowSchedule]:
    if machine.is_cpu:
        return _on_cpu(traffic, 2 * machine.sms)
    return (_across if traffic.transposed else _along)(machine, traffic, work)


def scan_schedules(machine: Machine, traffic: Traffic) -> Schedules[RowSchedule]:
    rows, length, sms = traffic.rows, traffic.columns, machine.sms

    def streamed(tile: Tile) -> Schedules[RowSchedule]:
        whole, split = RowSchedule.whole(tile, length), RowSchedule.split(tile, rows, length, 4 * sms)
        return up_to(length, 3 * tile.step, whole, up_to(rows, (sms - 1) * tile.rows, split, whole))

    def across(count: int) -> Schedules[RowSchedule]:
        height = min(_height(traffic, LINE_BYTES), WARP)
        depth = min(_depth(machine, traffic, count), 256 * traffic.vector // height, WARP)
        tile = _evened(_column_tile(traffic, height, depth, 8 if traffic.vector > 2 else 16), length)
        return streamed(_repeated(machine, tile, count))

    def along(most: int) -> Schedules[RowSchedule]:
        is_open = not isinstance(length, int) and most > SCAN_CLASSES[-1]
        width = _at_most(length if is_open else most, 4096 if is_open or most > 8192 else most)
        tile = row_tile(replace(traffic, read_bytes=2 * traffic.itemsize), width, writes=True, is_small=False)
        tile = Tile(max(1024 // width, 1), width, 128) if machine.is_cpu else tile
        return streamed(tile) if is_open or most > width else RowSchedule(tile)

    if not traffic.transposed:
        return by_class(length, SCAN_CLASSES, along)
    if machine.is_cpu:
        return streamed(Tile(power_of_two(_at_most(rows, 64)), 1, 128, True, _at_most(length, 32)))
    return _by_rows(machine, traffic, across)
