"""A stable sort along rows: each block sorts a tile, and merge passes join the sorted runs, four at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.ir.size import proves
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of
from tilewright.kernels.core.schedules import Schedules
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.sorting.entries import (
    LARGEST_TILE,
    SMALLEST_TILE,
    Elements,
    Order,
    Passes,
    Results,
    Scratch,
    capacities,
    fetched,
    precedes,
)
from tilewright.kernels.sorting.merge_sort import MergeSortTile, SortTiling

MERGE_THREADS = 256
LARGEST_SINGLE_PASS_BYTES = 2**16


def sort_kernel(
    types: Params,
    order: Order,
    source: Elements,
    destination: Scratch | Results,
    rows: SizeParam,
    length: SizeParam,
    tiling: SortTiling,
) -> Traced:
    @T.prim_func
    def sort(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid = T.ceildiv(extent_of(params, length), tiling.length), T.ceildiv(extent_of(params, rows), tiling.rows)
        with T.Kernel(*grid, threads=tiling.threads) as (chunk, group):
            tile = MergeSortTile(tiling, order.words)
            corner = group * tiling.rows, T.cast(chunk, order.index) * tiling.length
            tile.load(params, source, *corner)
            tile.sort()
            tile.store(params, destination, *corner)

    return sort


def merge_kernel(
    types: Params,
    order: Order,
    source: Scratch,
    destination: Scratch | Results,
    rows: SizeParam,
    length: SizeParam,
    run: int,
    ways: int,
) -> Traced:
    """An entry's new place is its place in its own run, plus the number that precede it in each of the others.

    Neighbours' binary searches take nearly the same path, so the L1 cache serves most of their loads.
    """

    @T.prim_func
    def merge_runs(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid = T.ceildiv(extent_of(params, length), MERGE_THREADS), extent_of(params, rows)
        with T.Kernel(*grid, threads=MERGE_THREADS) as (chunk, row):
            for thread in T.Parallel(MERGE_THREADS):
                column = T.cast(chunk, order.index) * MERGE_THREADS + thread
                if column < extent_of(params, length):
                    entry = fetched(source.load(params, row, column))
                    starts = [(column // run ^ other) * run for other in range(1, ways)]
                    found = T.alloc_local((ways - 1,), order.index)
                    T.clear(found)
                    for level in T.serial(run.bit_length()):
                        step = T.max(run // 2 >> level, 1)
                        places = (at + found[k] + step - 1 for k, at in enumerate(starts))
                        probes = [fetched(source.load(params, row, place)) for place in places]
                        for k, probe in enumerate(probes):
                            found[k] += T.if_then_else(precedes(probe, entry), step, 0)
                    place = column - column % (run * ways) + column % run + sum(found[k] for k in range(ways - 1))
                    destination.store(params, row, place, entry)

    return merge_runs


@dataclass(frozen=True)
class Sort(Template[int]):
    """Sorts the last axis, and gives the values and their int64 indices."""

    descending: bool

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("strided")]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        [(shape, dtype)] = types
        return [Result(shape, each, epilogue=0) for each in (dtype, torch.int64)]

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[int]]:
        return [capacities(arguments.operands[0].shape[-1])]

    def emit(self, queue: Queue, arguments: Arguments, schedule: int) -> None:
        passes = Passes.of(queue, arguments, schedule, self.descending)
        length, entry_bytes = passes.x.shape[-1], sum(T.dtype(word).bytes for word in passes.order.words)
        # Latency limits a small sort, and more blocks and threads shorten it.
        is_small = proves(passes.x.numel() <= 2**18)
        longest = 2 * SMALLEST_TILE if is_small else LARGEST_SINGLE_PASS_BYTES // max(entry_bytes, 8)
        chunk = SMALLEST_TILE if is_small and schedule <= 4 * LARGEST_TILE else LARGEST_TILE
        tiling = SortTiling.of(schedule if schedule <= longest else chunk, 9 if is_small else 17)

        def launch(kernel: Traced, reach: int, *options: Traced) -> None:
            signature = Signature()
            source = passes.source(signature)
            destination = passes.scratch(signature, length) if reach < schedule else passes.results(signature, length)
            sizes = map(signature.size, (passes.rows, length))
            queue.launch(kernel, signature, passes.order, source, destination, *sizes, *options)

        launch(sort_kernel, run := tiling.length, tiling)
        while run < schedule:
            ways = 4 if 2 * run < schedule else 2
            launch(merge_kernel, run * ways, run, ways)
            run *= ways
