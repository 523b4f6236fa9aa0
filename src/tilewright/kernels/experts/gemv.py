"""The experts' GEMV, for one token: the mainloops of `gemm/skinny.py`, on weights that each tile looks up.

A tile has a few columns of one slot. Or it has those of every slot in turn, so that its epilogue can sum them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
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
from tilewright.kernels.gemm.skinny_mainloops import FLOAT, DeclaredPrologue, Mainloop, Problem
from tilewright.language.core.formats import WeightFormat


@dataclass(frozen=True)
class ExpertGemv:
    """`experts` and `biases` are the positions of those parameters, with a bias for each accumulator.

    There are `count` experts, and a tile takes `depth` of the `slots`. The epilogue has one row, in which the slots
    of different tiles lie side by side.
    """

    experts: int
    biases: tuple[int, ...]
    segment: Segment
    epilogue: Declared
    count: int
    slots: int
    depth: int

    @property
    def n(self) -> int:
        return constant(self.segment[0].n)

    @T.macro
    def tile(self, mainloop: Mainloop, epilogue: RunningEpilogue, tile: Traced) -> None:
        params, tile_n = mainloop.params, epilogue.shape[1]
        first, corner = tile // (self.n // tile_n), tile % (self.n // tile_n) * tile_n
        results = [T.alloc_shared((self.depth, tile_n), FLOAT) for _ in self.segment]
        biases = [T.alloc_fragment((tile_n,), params[each].dtype) for each in self.biases]
        epilogue.prefetch(tile * tile_n)
        for turn in T.serial(self.depth):
            slot = first + turn
            expert = clamped_expert(params[self.experts][slot], self.count)
            for bias, source in zip(biases, self.biases, strict=True):
                for j in T.Parallel(tile_n):
                    bias[j] = params[source][expert, corner + j]
            sweep(mainloop, self.segment, corner, (expert,), 0 if mainloop.problem.m == 1 else slot * mainloop.steps)
            for j in T.Parallel(tile_n):
                for number, each in enumerate(results):
                    found = mainloop.result(number * tile_n + j, 0)
                    each[turn, j] = found + biases[number][j] if biases else found
        sizes = 1, self.slots // self.depth * self.n
        epilogue.store(tile * tile_n, sizes, lambda _, j: [x[turn, j] for turn in range(self.depth) for x in results])


def expert_gemv_kernel(
    types: Params, problem: Problem, kind: Traced, a: DeclaredPrologue, gemv: ExpertGemv, schedule: SkinnySchedule
) -> Traced:
    tile_n = tile_width(gemv.segment, schedule)
    count = gemv.slots // gemv.depth * gemv.n // tile_n

    @T.prim_func
    def expert_gemv(*params: types) -> None:  # type: ignore[valid-type]
        with T.Kernel(min(schedule.blocks, count), threads=schedule.threads) as block:
            configure(params, problem, kind, schedule, ceil_div(count, schedule.blocks) * gemv.depth)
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
    depth: int,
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
    declared = epilogue.declare(signature, (1, slots // depth * segment[0].n), keep=())
    gemv = ExpertGemv(signature.tensor(experts), biases, segment, declared, constant(weight[0].shape[0]), slots, depth)
    queue.launch(expert_gemv_kernel, signature, problem, kind, a, gemv, schedule)
