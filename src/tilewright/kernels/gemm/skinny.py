"""Skinny GEMM and GEMV: a small M times large weights, which takes as long as reading the weights does.

Two blocks on each SM stream tiles of weights through its shared memory. As soon as one ends, a block of the next
kernel takes its place, and its first loads fill the gap between the two kernels. Each segment has its own N and
epilogue, so projections of unequal widths share a launch.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import tilewright.language as T
from tilewright.backends.cuda.resources import MOST_STAGES
from tilewright.ir.size import ceil_div, constant
from tilewright.kernels.core import tiles
from tilewright.kernels.core.epilogue import Declared, RunningEpilogue
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced, dtype_name, extent_of
from tilewright.kernels.core.template import Arguments, Prologue
from tilewright.kernels.core.view import View
from tilewright.kernels.gemm.columns import Segment
from tilewright.kernels.gemm.dequant import FoldedGemm, FoldedGemv, PackedGemv, as_words
from tilewright.kernels.gemm.skinny_heuristics import PARTS, SkinnySchedule
from tilewright.kernels.gemm.skinny_mainloops import (
    DeclaredPrologue,
    Gemv,
    Mainloop,
    Problem,
    SwappedMainloop,
    WgmmaGemv,
)
from tilewright.language.core.formats import WeightFormat

MOST_EARLY_BYTES = 16 << 10  # Of a prologue's own weights, which take shared memory from the stages.


def tile_width(segment: Segment, schedule: SkinnySchedule) -> int:
    """Of each accumulator, in one sweep."""
    return PARTS // len(segment) * schedule.part_n


def _tile_counts(segments: Sequence[Segment], schedule: SkinnySchedule) -> list[int]:
    return [int(ceil_div(each[0].n, tile_width(each, schedule))) for each in segments]


def skinny_blocks(segments: Sequence[Segment], schedule: SkinnySchedule) -> int:
    return min(schedule.blocks, sum(_tile_counts(segments, schedule)))


def configure(params: Params, problem: Problem, kind: type[Mainloop], schedule: SkinnySchedule, sweeps: int) -> None:
    """For a kernel in which a block makes so many `sweeps` along K.

    The blocks already walk over the tiles. Stages that they would never fill are left to the next kernel.
    """
    loads = sweeps * ceil_div(problem.k, schedule.tile_k)
    settings = {"persistent": 0, **dict(kind.settings)} | ({"stages": loads} if loads < MOST_STAGES else {})
    T.annotate_min_blocks_per_sm(schedule.resident)
    T.annotate_pass_configs({"tw.schedule": settings})
    T.annotate_constant_buffers(*[params[slot] for slot in problem.constants])


@T.macro
def sweep(
    mainloop: Mainloop, segment: Segment, corner: Traced, turn: Traced, outer: Params = (), first_step: Traced = 0
) -> None:
    """A tile's pass along K of that `turn`, from that column of the matrices at `outer`, and from that step of A."""
    schedule = mainloop.schedule
    starts = range(0, tile_width(segment, schedule), schedule.part_n)
    mainloop.start()
    for step in T.Pipelined(mainloop.steps, num_stages=schedule.stages):
        for part, (columns, start) in enumerate(product(segment, starts)):
            mainloop.fetch(columns.weight, (*outer, columns.at(corner + start)), part, step)
        mainloop.multiply(first_step + step)
    mainloop.finish(turn * mainloop.tile_n)


@T.macro
def _tile(mainloop: Mainloop, segment: Segment, epilogue: RunningEpilogue, tile: Traced) -> None:
    problem, width = mainloop.problem, tile_width(segment, mainloop.schedule)
    corner, starts = tile * width, range(0, mainloop.tile_n, width)
    if problem.m != 1 or tile >= mainloop.schedule.blocks:
        epilogue.prefetch(corner)
    sweep(mainloop, segment, corner, 0)

    def values(i: Traced, j: Traced) -> list[Traced]:
        return [mainloop.result(start + j, i) for start in starts]

    epilogue.store(corner, (extent_of(mainloop.params, problem.m), segment[0].n), values)


def skinny_gemm_kernel(
    types: Params,
    problem: Problem,
    kind: Traced,
    a: Traced,
    segments: Sequence[tuple[Segment, Declared]],
    schedule: SkinnySchedule,
) -> Traced:
    """`kind` is a class of `Mainloop`, and `a` says where its A comes from."""
    counts = _tile_counts([segment for segment, _ in segments], schedule)

    @T.prim_func
    def skinny_gemm(*params: types) -> None:  # type: ignore[valid-type]
        with T.Kernel(min(schedule.blocks, sum(counts)), threads=schedule.threads) as block:
            configure(params, problem, kind, schedule, ceil_div(sum(counts), schedule.blocks))
            mainloop = kind(params, problem, schedule, a)
            running = [
                (x, RunningEpilogue(each, params, (mainloop.rows, tile_width(x, schedule)), schedule.threads))
                for x, each in segments
            ]
            work = [tiles.Tiles(n, partial(_tile, mainloop, *each)) for n, each in zip(counts, running, strict=True)]
            # A GEMV's first weights are there already, so only its prologue can hide the epilogues' loads.
            for number, (_, epilogue) in enumerate(running if problem.m == 1 else ()):
                epilogue.prefetch(tiles.first_tile(work, number, block, schedule.blocks) * epilogue.shape[1])
            mainloop.prologue()
            tiles.round_robin(work, block, schedule.blocks)
            for _, epilogue in running:
                epilogue.finish(block)

    return skinny_gemm


def declare_gemv(
    signature: Signature,
    arguments: Arguments,
    weights: Sequence[Sequence[View]],
    packing: WeightFormat | None,
    schedule: SkinnySchedule,
) -> tuple[Problem, Traced, DeclaredPrologue]:
    """The problem, its kind of mainloop, and where A comes from. A weight that is not used has no matrices."""
    a, prologue = arguments.operands[0], arguments.prologues.get(0) or Prologue.loading(arguments.operands[0])
    weights = [each and as_words(*each) for each in weights] if packing and schedule.folds else weights
    problem = _declare(signature, a, weights, packing)
    elementwise = prologue.elementwise.declare(signature, a.shape, keep=())
    pairs = zip(elementwise.operands, prologue.elementwise.operands, strict=True)
    early = [access.slot for access, view in pairs if view.is_weight and schedule.on_gpu and problem.m == 1]
    if problem.constants and len(early) * problem.k * a.itemsize <= MOST_EARLY_BYTES:
        problem = replace(problem, constants=(*problem.constants, *early))
    kind = ((Gemv, WgmmaGemv), (PackedGemv, FoldedGemv))[packing is not None][schedule.folds > 0]
    return problem, kind, (elementwise, prologue.statistics, prologue.element)


def _declare(signature: Signature, a: View, weights: Sequence[Sequence[View]], packing: WeightFormat | None) -> Problem:
    slots = tuple(tuple(map(signature.tensor, each)) for each in weights)
    constants = sum(slots, ()) if all(each.is_weight for matrices in weights for each in matrices) else ()
    return Problem(signature.size(a.shape[0]), constant(a.shape[1]), dtype_name(a.dtype), packing, slots, constants)


def emit_skinny_gemm(
    queue: Queue,
    arguments: Arguments,
    weights: Sequence[Sequence[View]],
    segments: Sequence[Segment],
    packing: WeightFormat | None,
    schedule: SkinnySchedule,
) -> None:
    """Each weight is an (N, K) matrix, or the matrices of its `packing`. A segment has one accumulator or two."""
    a, signature = arguments.operands[0], Signature()
    used = {columns.weight for segment in segments for columns in segment}
    weights = [each if number in used else () for number, each in enumerate(weights)]
    source: Traced
    if a.shape[0] == 1:
        problem, kind, source = declare_gemv(signature, arguments, weights, packing, schedule)
    else:
        problem, kind = _declare(signature, a, weights, packing), FoldedGemm if packing else SwappedMainloop
        source = signature.tensor(a), schedule.m
    declared = tuple(
        (segment, epilogue.declare(signature, (a.shape[0], segment[0].n), keep=()))
        for segment, epilogue in zip(segments, arguments.epilogues, strict=True)
    )
    queue.launch(skinny_gemm_kernel, signature, problem, kind, source, declared, schedule)
