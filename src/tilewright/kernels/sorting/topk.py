"""The first k entries of each row, in order. Each block selects them from a chunk, until a row is one chunk."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import torch

import tilewright.language as T
from tilewright.ir.size import ceil_div, product, proves
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of
from tilewright.kernels.core.schedules import Schedules, up_to
from tilewright.kernels.core.template import Arguments, Operand, Prologue, Result, Template, Type
from tilewright.kernels.core.view import View
from tilewright.kernels.elementwise.pointwise import run_pointwise
from tilewright.kernels.reduction.heuristics import row_tile
from tilewright.kernels.reduction.rowwise import run_reduction
from tilewright.kernels.reduction.tiling import Tile, Traffic
from tilewright.kernels.sorting.bitonic import BitonicTile, Tiling
from tilewright.kernels.sorting.entries import (
    LARGEST_TILE,
    Elements,
    Order,
    Passes,
    Results,
    Scratch,
    capacities,
    precedes,
)
from tilewright.kernels.sorting.ranking import MOST_RANKED_ROWS, emit_ranking, may_be_ranked

LARGEST_K = LARGEST_TILE // 4  # With more, a pass would discard too little to beat a sort.
RANKED = 0  # The schedule of `ranking.py`. Any other is the most that a row holds.
LARGEST_SELECTED_K, LONGEST_SELECTION = 16, 8192


def topk_kernel(
    types: Params,
    order: Order,
    source: Elements | Scratch,
    destination: Scratch | Results,
    rows: SizeParam,
    chunks: SizeParam,
    tiling: Tiling,
) -> Traced:
    """Given one sorted run and one sorted backwards, the better entry of each pair makes up the better half of both.

    That half is bitonic, so one merge sorts it. Each such level halves the tile, until every row has one run left.
    """
    levels = (tiling.width // tiling.run).bit_length() - 1

    @T.prim_func
    def topk(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid = extent_of(params, chunks), T.ceildiv(extent_of(params, rows), tiling.rows)
        with T.Kernel(*grid, threads=tiling.threads) as (chunk, group):
            tile = BitonicTile(tiling, order.words)
            tile.load(params, source, group * tiling.rows, T.cast(chunk, order.index) * tiling.width)
            tile.sort_runs(turn=tiling.entries // 2 if levels else 0)
            for level in T.serial(levels):
                half = tiling.entries // 2 >> level
                for i in T.Parallel(tiling.entries // 2):
                    if i < half:
                        own, other = tile[i], tile[i + half]
                        if precedes(other, own):
                            tile.put(i, other)
                tile.merge(tiling.run.bit_length() - 1, T.if_then_else(level < levels - 1, half // 2, 0), half)
            tile.store(params, destination, group * tiling.rows, T.cast(chunk, order.index) * tiling.run)

    return topk


def selection_kernel(
    types: Params,
    order: Order,
    source: Elements | Scratch,
    destination: Scratch | Results,
    rows: SizeParam,
    chunks: SizeParam,
    tile: Tile,
    k: int,
) -> Traced:
    """For a small k: a chunk stays in registers, and each of k rounds finds the greatest entry below the last winner.

    Unsigned differences wrap, so that is the entry whose difference from the last winner is the greatest.
    """
    [word] = order.words

    @T.prim_func
    def topk(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid = extent_of(params, chunks), T.ceildiv(extent_of(params, rows), tile.rows)
        with T.Kernel(*grid, threads=tile.threads) as (chunk, group):
            entries, greatest = tile.chunks(word), T.alloc_fragment(tile.shape, word)
            last, gap = (T.alloc_fragment((tile.rows,), word) for _ in range(2))
            winners, first = T.alloc_shared((tile.rows, k), word), group * tile.rows
            for n in T.unroll(tile.unroll):
                for i, j in T.Parallel(*tile.shape):
                    column = T.cast(chunk, order.index) * tile.step + n * tile.columns + j
                    entries[n, i, j] = source.load(params, first + i, column)[0]
            T.clear(last)
            for place in T.serial(k):
                T.clear(greatest)
                for n in T.unroll(tile.unroll):
                    for i, j in T.Parallel(*tile.shape):
                        greatest[i, j] = T.max(greatest[i, j], entries[n, i, j] - last[i])
                T.reduce(greatest, gap, "max", 1)
                for i in T.Parallel(tile.rows):
                    last[i] = T.if_then_else((place > 0) & (last[i] == 0), last[i], last[i] + gap[i])  # Or padding.
                    winners[i, place] = last[i]
            for i, j in T.Parallel(tile.rows, k):
                winner = winners[i, j]
                destination.store(params, first + i, T.cast(chunk, order.index) * k + j, [winner])

    return topk


def _selection_tile(passes: Passes, most: int) -> Tile:
    [x, *_], most = passes.latest or [passes.x], min(most, LONGEST_SELECTION)
    if passes.queue.machine.is_cpu:
        return Tile(ceil_div(256, most), most, 128)
    traffic = Traffic.of(x.shape, x.dim() - 1, [x], ())
    traffic = replace(traffic, transposed=False, vector=1 if traffic.transposed else traffic.vector)
    return row_tile(traffic, most, writes=False, is_small=proves(x.numel() <= 2**19))


def _computed(queue: Queue, x: View, prologue: Prologue) -> View:
    """The operand in memory, for the kernels that take no prologue."""
    out = queue.empty(prologue.elementwise.shape, x.dtype)
    storing = replace(prologue.elementwise, functions=(prologue.element,), outputs=(out,))
    if prologue.statistics:
        run_reduction(queue, storing, prologue.statistics, x.shape[-1])
    else:
        run_pointwise(queue, storing)
    return out.view(x.shape)


@dataclass(frozen=True)
class TopK(Template[int]):
    """The `k` largest or smallest along the last axis, and their int64 indices. Of equal elements, the first win."""

    k: int
    largest: bool

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("strided")]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        [(shape, dtype)] = types
        return [Result((*shape[:-1], self.k), each, epilogue=0) for each in (dtype, torch.int64)]

    def takes_prologue(self, number: int, operands: Sequence[View], machine: Machine) -> bool:
        return may_be_ranked(operands[0])

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[int]]:
        [x] = arguments.operands
        general = capacities(x.shape[-1])
        return [up_to(product(x.shape[:-1]), MOST_RANKED_ROWS, RANKED, general) if may_be_ranked(x) else general]

    def emit(self, queue: Queue, arguments: Arguments, schedule: int) -> None:
        if schedule == RANKED:
            emit_ranking(queue, arguments, self.k, self.largest)
            return
        if arguments.prologues:
            arguments = replace(arguments, operands=[_computed(queue, arguments.operands[0], arguments.prologues[0])])
        passes, most, is_last = Passes.of(queue, arguments, schedule, self.largest), schedule, False
        length = passes.x.shape[-1]
        kernel: Callable[..., Traced]
        options: tuple[Hashable, ...]
        while not is_last:
            if self.k <= LARGEST_SELECTED_K and len(passes.order.words) == 1:
                tile = _selection_tile(passes, most)
                kernel, width, run, options = selection_kernel, tile.step, self.k, (tile, self.k)
            else:
                tiling = Tiling.of(most, self.k)
                kernel, width, run, options = topk_kernel, tiling.width, tiling.run, (tiling,)
            signature = Signature()
            is_last, source = most <= width, passes.source(signature)
            chunks = 1 if is_last else ceil_div(length, width)
            length, most = chunks * run, ceil_div(most, width) * run
            destination = passes.results(signature, self.k) if is_last else passes.scratch(signature, length)
            sizes = map(signature.size, (passes.rows, chunks))
            queue.launch(kernel, signature, passes.order, source, destination, *sizes, *options)
