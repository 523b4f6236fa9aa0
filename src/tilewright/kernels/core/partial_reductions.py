"""Partial reductions: an epilogue reduces its own tile along M or N, and stores the combiner's state.

A later kernel merges the states in a fixed order, and so never reads what was reduced, which need not even be stored.
Along N that serves an argmax or a log-sum-exp of logits, and along M the statistics of a GroupNorm.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch

import tilewright.language as T
from tilewright.ir.size import Size, ceil_div, product, round_up
from tilewright.kernels.core.combiners import State, Statistic, assign, named
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, dtype_name, extent_of
from tilewright.kernels.core.view import View
from tilewright.layouts.shared import SWIZZLE_ROWS

Axis: TypeAlias = Literal["M", "N"]


@dataclass(frozen=True)
class Strips:
    """M is cut into strips of `height` rows. Segment `s`, such as an image, has the `length` rows from `s * pitch` on.

    State number `strip + s * gap` is for the rows that the two have in common. The others are never written.
    """

    height: Size
    length: Size
    pitch: Size
    gap: Size


@dataclass(frozen=True)
class PartialStates:
    """A tensor for each field. With `strips` it is (batch, states, N), and otherwise (..., M, states)."""

    fields: tuple[View, ...]
    strips: Strips | None = None

    @staticmethod
    def empty(
        queue: Queue, statistic: Statistic, shape: Sequence[Size], strips: Strips | None = None
    ) -> "PartialStates":
        return PartialStates(tuple(queue.empty(shape, getattr(torch, each)) for each in statistic.dtypes), strips)

    @property
    def by_row(self) -> tuple[View, ...]:
        """The fields with the states along their last axis. M must be one segment."""
        return self.fields if self.strips is None else tuple(each.mT for each in self.fields)

    def of_rows(self, rows: Size) -> "PartialStates":
        """For a reduction that has so many rows. If N alone counts them, the batch's states are all theirs."""
        if self.strips is None or self.fields[0].shape[-1] != rows:
            return self
        return PartialStates(tuple(x.view((product(x.shape[:-1]), rows)) for x in self.fields), self.strips)

    def declare(self, signature: Signature) -> tuple[int, ...]:
        return tuple(map(signature.tensor, self.fields))


@dataclass(eq=False)
class PartialReduction:
    """What an epilogue is asked to reduce. Its `states` exist once a kernel's tiles have shaped them: see `allocate`.

    Along M, each of `segments` equal ranges of rows is reduced apart, and the terms are first rounded to `stored`.
    """

    statistic: Statistic
    axis: Axis
    stored: torch.dtype
    segments: Size = 1
    states: PartialStates = field(init=False)

    def allocate(self, queue: Queue, sizes: Sequence[Size], tile_m: Size, parts: Size) -> None:
        """For a kernel that takes M in tiles of `tile_m`, and N in `parts`. `sizes` end with M and N."""
        *batch, m, n = sizes
        if self.axis == "N":
            self.states = PartialStates.empty(queue, self.statistic, (*batch, m, parts))
        else:
            length, count = m // self.segments, ceil_div(m, tile_m) + self.segments - 1
            strips = Strips(tile_m, length, pitch=length, gap=1)
            self.states = PartialStates.empty(queue, self.statistic, (*batch, count, n), strips)

    def declare(self, signature: Signature, m: Size, n: Size) -> "AlongM | AlongN":
        if self.states.strips is None:
            return AlongN(self.statistic, self.states.declare(signature), signature.size(n))
        extents = signature.size(m), signature.size(self.states.strips.length)
        return AlongM(self.statistic, self.states.declare(signature), dtype_name(self.stored), *extents)


@dataclass(frozen=True)
class AlongN:
    """A reduction along N, in terms of a kernel's parameters. It works on the accumulators, where they lie."""

    statistic: Statistic
    slots: tuple[int, ...]
    n: SizeParam

    def state(self, params: Params, point: Traced, column: Traced) -> State:
        return self.statistic.state(point, column < extent_of(params, self.n))

    @T.macro
    def store(self, params: Params, states: Sequence[Traced], dim: int, corner: Sequence[Traced], part: Traced) -> None:
        """Reduces fragments of states along `dim`. `corner` is the position of their first row, without its column."""
        rows = states[0].shape[1 - dim]
        results = self.statistic.fragments((rows,))
        self.statistic.combiner.reduce(states, results, dim)
        for i in T.Parallel(rows):
            index = (*corner[:-1], corner[-1] + i, part)
            assign([params[slot] for slot in self.slots], index, [each[i] for each in results])


class ColumnStates:
    """A running state for each of the `parts` of each of some `columns`. A column's parts are merged at the end.

    Its fragments have a row for each vector of `lanes` columns. Spare threads work on parts beyond the last, which are
    dropped, since a branch around them would keep the others' loads from overlapping.
    A combiner that can work about a pivot does, with one of the column's own elements.
    """

    def __init__(self, statistic: Statistic, parts: int, columns: int, lanes: int) -> None:
        self.parts, self.columns = parts, columns
        self.shape = round_up(parts * columns // lanes, T.get_thread_extent()), lanes
        self.pivoted = statistic.combiner.pivoted
        self.combiner = self.pivoted.sums if self.pivoted else statistic.combiner
        self.dtypes = self.combiner.dtypes(dtype_name(statistic.dtype), dtype_name(statistic.index))
        self.fields = [T.alloc_fragment(self.shape, each) for each in self.dtypes]
        self.pivots = T.alloc_fragment(self.shape, self.dtypes[0])

    def place(self, i: Traced, j: Traced) -> tuple[Traced, Traced]:
        """The part and the column at that index of the fragments."""
        part, vector = divmod(i, self.columns // self.shape[1])
        return part, vector * self.shape[1] + j

    @T.macro
    def start(self, element: Callable[[Traced], Traced]) -> None:
        """`element(column)` is any one of that column's."""
        if self.pivoted:
            for i, j in T.Parallel(*self.shape):
                self.pivots[i, j] = element(self.place(i, j)[1])
        self.combiner.clear(self.fields)

    @T.macro
    def add(self, i: Traced, j: Traced, exists: Traced, value: Traced, *position: Traced) -> None:
        if self.pivoted:
            distance = T.cast(value, self.dtypes[0]) - self.pivots[i, j]
            state = self.combiner.start(*named([T.if_then_else(exists, distance, 0.0)]))
        else:
            state = self.combiner.masked(exists, self.combiner.start(value, *position), self.dtypes)
        assign(self.fields, (i, j), self.combiner.merge([[each[i, j] for each in self.fields], state]))

    @T.macro
    def store(self, tensors: Sequence[Traced], corner: Sequence[Traced], count: Traced) -> None:
        """One thread merges each column, of `count` elements: `T.reduce` would leave a copy with every thread."""
        parts, columns, (batch, number, first) = self.parts, self.columns, corner
        shared = [T.alloc_shared((parts, columns), each) for each in self.dtypes]
        pivots = T.alloc_shared((columns,), self.pivots.dtype)
        for i, j in T.Parallel(*self.shape):
            part, column = self.place(i, j)
            if part < parts:
                assign(shared, (part, column), [each[i, j] for each in self.fields])
            if self.pivoted and part == 0:
                pivots[column] = self.pivots[i, j]
        for j in T.Parallel(columns):
            totals = [T.alloc_local((1,), each) for each in self.dtypes]
            assign(totals, 0, [each[0, j] for each in shared])
            for i in T.unroll(1, parts):
                assign(totals, 0, self.combiner.merge([[each[0] for each in totals], [each[i, j] for each in shared]]))
            state: State = [each[0] for each in totals]
            if self.pivoted:
                state = self.pivoted.restore(state, pivots[j], T.cast(count, self.dtypes[0]))
            assign(tensors, (batch, number, first + j), state)


@dataclass(frozen=True)
class AlongM:
    """A reduction along M, in terms of a kernel's parameters. Its terms go through shared memory as `dtype`."""

    statistic: Statistic
    slots: tuple[int, ...]
    dtype: str
    m: SizeParam
    length: SizeParam

    @T.macro
    def add(self, params: Params, corner: Sequence[Traced], subtile: Traced, point: Callable[..., Traced]) -> None:
        """`subtile` has the terms of some columns of the tile. A thread takes a few, over some of the rows."""
        (height, width), (batch, row, column), length = subtile.shape, corner, extent_of(params, self.length)
        lanes = math.gcd(width, 4 if width > 64 else 2)
        steps = ceil_div(height, max(lanes * T.get_thread_extent() // width, 1))
        steps = steps if steps < SWIZZLE_ROWS else min(round_up(steps, SWIZZLE_ROWS), height)  # Addresses then fold.
        states, position = ColumnStates(self.statistic, ceil_div(height, steps), width, lanes), self.statistic.position
        for segment in T.serial(row // length, T.ceildiv(T.min(row + height, extent_of(params, self.m)), length)):
            low = T.max(segment * length - row, 0)
            high = T.min((segment + 1) * length - row, height)
            states.start(lambda j: subtile[low, j])  # noqa: B023  (it is called at once)
            for step in T.unroll(steps):
                for vector, lane in T.Parallel(*states.shape):
                    part, j = states.place(vector, lane)
                    i = T.min(part * steps, height - steps) + step
                    indexed = [position(point(params, (batch, row + i, column + j)))] if position else []
                    states.add(vector, lane, (T.max(low, part * steps) <= i) & (i < high), subtile[i, j], *indexed)
            states.store([params[slot] for slot in self.slots], (batch, row // height + segment, column), high - low)
