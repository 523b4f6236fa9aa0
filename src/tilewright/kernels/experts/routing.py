"""Routing: a counting sort of rows by their experts, in one launch, with no block waiting for another.

The sorted rows are *slots*. Each expert's slots are padded to whole tiles, so a tile of a GEMM has one expert, and is
loaded and stored like a dense one. Each block counts all the rows for itself, and then places its own share of them.
Atomics decide the order within an expert, on which no result depends.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.ir.size import Size, ceil_div, minimum, product
from tilewright.kernels.core.device import Machine, power_of_two
from tilewright.kernels.core.epilogue import Declared
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of
from tilewright.kernels.core.schedules import Schedules, up_to
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type

MOST_EXPERTS = 4096  # Their counts lie in shared memory.
MOST_BLOCKS = 128
FEW_ROWS = 256


@dataclass(frozen=True)
class RoutingTile:
    """A thread has `unroll` loads in flight while it counts."""

    threads: int
    unroll: int


def clamped_expert(expert: Traced, experts: int) -> Traced:
    return T.cast(T.clamp(expert, 0, experts - 1), "int32")


def _bin_of(expert: Traced, bins: int) -> Traced:
    """A rare expert's tiles wait for memory, and a popular one's for the tensor cores, so a wave should have both.

    Neighbours may be alike in that, as where groups of experts are chosen together. So bins step by the golden ratio.
    """
    return expert * pow(round(0.382 * bins) | 1, -1, bins) % bins


def routing_kernel(
    types: Params, epilogue: Declared, sizes: Sequence[SizeParam], experts: int, tile: RoutingTile
) -> Traced:
    threads, bins = tile.threads, power_of_two(experts)

    @T.prim_func
    def route(*params: list(types)) -> None:  # type: ignore[valid-type]
        (chosen, slots), (blocks, rows, capacity, height) = params[:2], (extent_of(params, each) for each in sizes)
        with T.Kernel(blocks, threads=threads) as block:
            counts = T.alloc_shared((2, bins), "int32")  # Of the rows before this block's share, and of the others.
            ends, cursors, filled = (T.alloc_shared((bins,), "int32") for _ in range(3))
            padded, loaded = T.alloc_fragment((bins,), "int32"), T.alloc_fragment((tile.unroll, threads), "int32")
            rounds = T.ceildiv(rows, blocks * threads)
            first = block * rounds * threads
            T.clear(counts)
            for step in T.serial(T.ceildiv(rows, tile.unroll * threads)):
                for n, i in T.Parallel(tile.unroll, threads):
                    loaded[n, i] = clamped_expert(chosen[(step * tile.unroll + n) * threads + i], experts)
                for n, i in T.Parallel(tile.unroll, threads):
                    row = (step * tile.unroll + n) * threads + i
                    if row < rows:
                        T.atomic_add(counts[T.cast(row >= first, "int32"), _bin_of(loaded[n, i], bins)], 1)
            for e in T.Parallel(bins):
                padded[e] = T.ceildiv(counts[0, e] + counts[1, e], height) * height
            T.cumsum(padded)
            for e in T.Parallel(bins):
                count = counts[0, e] + counts[1, e]
                start = padded[e] - T.ceildiv(count, height) * height
                ends[e], cursors[e], filled[e] = padded[e], start + counts[0, e], start + count
            for step in T.serial(rounds):
                for i in T.Parallel(threads):
                    row = first + step * threads + i
                    if row < rows:
                        expert = clamped_expert(chosen[row], experts)
                        slot = T.atomic_add(cursors[_bin_of(expert, bins)], 1, return_prev=True)
                        slots[row] = slot
                        epilogue.store(params, (slot,), [row, expert])
            for step in T.serial(T.ceildiv(capacity, blocks * threads)):
                for i in T.Parallel(threads):
                    slot = (step * blocks + block) * threads + i
                    owner = T.alloc_var("int32", 0)
                    for level in T.unroll(bins.bit_length() - 1):
                        above = owner + (bins // 2 >> level)
                        owner = T.if_then_else(ends[above - 1] <= slot, above, owner)
                    if filled[owner] <= slot < capacity:
                        epilogue.store(params, (slot,), [-1, -1])

    return route


@dataclass(frozen=True)
class Routing(Template[RoutingTile]):
    """Takes each row's expert, which it clamps to those that exist. A tile has `height` slots.

    Gives each slot's row and expert, and each row's slot. A slot that pads a tile, or lies past the last, has -1 for
    both.
    """

    experts: int
    height: Size

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("strided")]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        [rows] = types[0].shape
        capacity = rows + minimum(rows, self.experts) * (self.height - 1)
        return [*[Result((capacity,), torch.int32, epilogue=0)] * 2, Result((rows,), torch.int32)]

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[RoutingTile]]:
        few = RoutingTile(FEW_ROWS, 1)
        return [few if machine.is_cpu else up_to(arguments.operands[0].shape[0], FEW_ROWS, few, RoutingTile(1024, 16))]

    def emit(self, queue: Queue, arguments: Arguments, schedule: RoutingTile) -> None:
        [chosen], [slots], [epilogue] = arguments.operands, arguments.outputs, arguments.epilogues
        rows, capacity = chosen.shape[0], product(epilogue.shape)
        blocks = 1 if queue.machine.is_cpu else minimum(ceil_div(capacity, 2 * schedule.threads), MOST_BLOCKS)
        signature = Signature(chosen, slots)
        sizes = tuple(map(signature.size, (blocks, rows, capacity, self.height)))
        declared = epilogue.declare(signature, (capacity,), keep=(0,))
        queue.launch(routing_kernel, signature, declared, sizes, self.experts, schedule)
