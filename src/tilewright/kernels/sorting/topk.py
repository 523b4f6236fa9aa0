"""The first k entries of each row, in order. Each block selects them from a chunk, until a row is one chunk."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.ir.size import ceil_div
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of
from tilewright.kernels.core.schedules import Schedules
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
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

LARGEST_K = LARGEST_TILE // 4  # With more, a pass would discard too little to beat a sort.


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

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[int]]:
        return [capacities(arguments.operands[0].shape[-1])]

    def emit(self, queue: Queue, arguments: Arguments, schedule: int) -> None:
        passes, most, is_last = Passes.of(queue, arguments, schedule, self.largest), schedule, False
        length = passes.x.shape[-1]
        while not is_last:
            tiling, signature = Tiling.of(most, self.k), Signature()
            is_last, source = most <= tiling.width, passes.source(signature)
            chunks = 1 if is_last else ceil_div(length, tiling.width)
            length, most = chunks * tiling.run, ceil_div(most, tiling.width) * tiling.run
            destination = passes.results(signature, self.k) if is_last else passes.scratch(signature, length)
            sizes = map(signature.size, (passes.rows, chunks))
            queue.launch(topk_kernel, signature, passes.order, source, destination, *sizes, tiling)
