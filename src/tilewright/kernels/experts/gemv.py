"""The experts' GEMV, for one token: the mainloops of `gemm/skinny.py`, on weights that each tile looks up.

A tile has a few columns of one slot. Or it has those of every slot in turn, so that its epilogue can sum them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import tilewright.language as T
from tilewright.ir.size import ceil_div, constant
from tilewright.kernels.core import tiles
from tilewright.kernels.core.epilogue import Declared, RunningEpilogue
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.core.view import View
from tilewright.kernels.experts.routing import clamped_expert
from tilewright.kernels.experts.weights import part_of
from tilewright.kernels.gemm.columns import Columns, Segment
from tilewright.kernels.gemm.skinny import configure, declare_gemv, sweep, tile_width
from tilewright.kernels.gemm.skinny_heuristics import SkinnySchedule
from tilewright.kernels.gemm.skinny_mainloops import DeclaredPrologue, Mainloop, Problem
from tilewright.language.core.formats import WeightFormat


@dataclass(frozen=True)
class ExpertGemv:
    """`experts` and `biases` are the positions of those parameters, with a bias for each accumulator.

    There are `count` experts, and each sweep of a tile takes one of the `slots`. The epilogue has one row, in which the
    slots of different tiles lie side by side.
    """

    experts: int
    biases: tuple[int, ...]
    segment: Segment
    epilogue: Declared
    count: int
    slots: int

    @property
    def n(self) -> int:
        return constant(self.segment[0].n)

    @T.macro
    def tile(self, mainloop: Mainloop, epilogue: RunningEpilogue, tile: Traced) -> None:
        params, sweeps, width = mainloop.params, mainloop.problem.sweeps, epilogue.shape[1]
        first, corner = tile // (self.n // width), tile % (self.n // width) * width
        epilogue.prefetch(tile * width)
        biases = [
            self.bias(params, each, first + turn, corner, width) for turn in range(sweeps) for each in self.biases
        ]
        for turn in T.serial(sweeps):
            first_step = 0 if mainloop.problem.m == 1 else (first + turn) * mainloop.steps
            sweep(mainloop, self.segment, corner, turn, (self.expert(params, first + turn),), first_step)

        def values(_: Traced, j: Traced) -> list[Traced]:
            found = [mainloop.result(start + j, 0) for start in range(0, mainloop.columns, width)]
            return [x + bias[j] for x, bias in zip(found, biases, strict=True)] if biases else found

        epilogue.store(tile * width, (1, self.slots // sweeps * self.n), values)

    def expert(self, params: Params, slot: Traced) -> Traced:
        return clamped_expert(params[self.experts][slot], self.count)

    @T.macro
    def bias(self, params: Params, position: int, slot: Traced, corner: Traced, width: int) -> Traced:
        held, expert = T.alloc_fragment((width,), params[position].dtype), self.expert(params, slot)
        for j in T.Parallel(width):
            held[j] = params[position][expert, corner + j]
        return held


def expert_gemv_kernel(
    types: Params, problem: Problem, kind: Traced, a: DeclaredPrologue, gemv: ExpertGemv, schedule: SkinnySchedule
) -> Traced:
    tile_n = tile_width(gemv.segment, schedule)
    count = gemv.slots // problem.sweeps * gemv.n // tile_n

    @T.prim_func
    def expert_gemv(*params: types) -> None:  # type: ignore[valid-type]
        with T.Kernel(min(schedule.blocks, count), threads=schedule.threads) as block:
            configure(params, problem, kind, schedule, ceil_div(count, schedule.blocks) * problem.sweeps)
            mainloop = kind(params, problem, schedule, a)
            mainloop.prologue()
            epilogue = RunningEpilogue(gemv.epilogue, params, (1, tile_n), schedule.threads)
            tiles.round_robin([tiles.Tiles(count, partial(gemv.tile, mainloop, epilogue))], block, schedule.blocks)

    return expert_gemv


def emit_expert_gemv(
    queue: Queue,
    arguments: Arguments,
    weight: Sequence[View],
    bias: View | None,
    segment: Segment,
    packing: WeightFormat | None,
    sweeps: int,
    schedule: SkinnySchedule,
) -> None:
    """The weight is an (experts, N, K) tensor, or those of its `packing`."""
    experts, [epilogue], signature = arguments.operands[1], arguments.epilogues, Signature()
    biases = tuple(signature.tensor(part_of(bias, each)) for each in segment if bias is not None)
    weights = [weight]
    if segment[0].strides != (1,):  # Alternate rows are a weight of their own.
        weights = [[part_of(matrix, each) for matrix in weight] for each in segment]
        segment = tuple(Columns(number, 0, each.extents) for number, each in enumerate(segment))
    problem, kind, a = declare_gemv(signature, arguments, weights, packing, schedule)
    slots = constant(experts.shape[0])
    declared = epilogue.declare(signature, (1, slots // sweeps * segment[0].n), keep=())
    gemv = ExpertGemv(signature.tensor(experts), biases, segment, declared, constant(weight[0].shape[0]), slots)
    queue.launch(expert_gemv_kernel, signature, replace(problem, sweeps=sweeps), kind, a, gemv, schedule)
