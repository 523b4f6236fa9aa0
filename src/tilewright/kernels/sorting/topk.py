"""The first k entries of each row, in order. Each block selects them from a chunk, until a row is one chunk."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.ir.size import ceil_div, constant
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.sorting.bitonic import LARGEST_TILE, BitonicTile, Tiling
from tilewright.kernels.sorting.entries import Elements, Order, Passes, Results, Scratch, precedes

LARGEST_K = LARGEST_TILE // 4  # With more, a pass would discard too little to beat a sort.


def topk_kernel(
    types: Params,
    order: Order,
    source: Elements | Scratch,
    destination: Scratch | Results,
    rows: SizeParam,
    chunks: int,
    tiling: Tiling,
) -> Traced:
    """Given one sorted run and one sorted backwards, the better entry of each pair makes up the better half of both.

    That half is bitonic, so one merge sorts it. Each such level halves the tile, until every row has one run left.
    """
    levels = (tiling.width // tiling.run).bit_length() - 1

    @T.prim_func
    def topk(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid = chunks, T.ceildiv(extent_of(params, rows), tiling.rows)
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
class TopK(Template[None]):
    """The `k` largest or smallest along the last axis, and their int64 indices. Of equal elements, the first win."""

    k: int
    largest: bool

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("strided")]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        [(shape, dtype)] = types
        return [Result((*shape[:-1], self.k), each, epilogue=0) for each in (dtype, torch.int64)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: None) -> None:
        [x], [epilogue] = arguments.operands, arguments.epilogues
        order = Order(x.dtype, length := constant(x.shape[-1]), self.largest)
        passes, chunks = Passes(queue, order, x, epilogue), 0
        while chunks != 1:
            tiling, signature = Tiling.of(length, self.k), Signature()
            chunks, source = ceil_div(length, tiling.width), passes.source(signature)
            length = chunks * tiling.run
            destination = passes.scratch(signature, length) if chunks > 1 else passes.results(signature, self.k)
            queue.launch(
                topk_kernel, signature, order, source, destination, signature.size(passes.rows), chunks, tiling
            )
