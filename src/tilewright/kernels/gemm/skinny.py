"""Skinny GEMM and GEMV: a small M times large weights, which takes as long as reading the weights does.

Two blocks on each SM stream tiles of weights through its shared memory. As soon as one ends, a block of the next
kernel takes its place, and its first loads fill the gap between the two kernels. Each segment has its own N and
epilogue, so projections of unequal widths share a launch.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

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
from tilewright.kernels.gemm.skinny_mainloops import Gemv, Mainloop, Problem, SwappedMainloop, WgmmaGemv
from tilewright.language.core.formats import WeightFormat

MOST_EARLY_BYTES = 16 << 10  # Of a prologue's own weights, which take shared memory from the stages.


def _tile_n(segment: Segment, schedule: SkinnySchedule) -> int:
    return PARTS // len(segment) * schedule.part_n


def _tile_count(segment: Segment, schedule: SkinnySchedule) -> int:
    return int(ceil_div(segment[0].n, _tile_n(segment, schedule)))


def skinny_blocks(segments: Sequence[Segment], schedule: SkinnySchedule) -> int:
    return min(schedule.blocks, sum(_tile_count(segment, schedule) for segment in segments))


@T.macro
def _tile(mainloop: Mainloop, segment: Segment, epilogue: RunningEpilogue, tile: Traced) -> None:
    params, schedule = mainloop.params, mainloop.schedule
    tile_n = _tile_n(segment, schedule)
    parts = [(columns, start) for columns in segment for start in range(0, tile_n, schedule.part_n)]
    corner = tile * tile_n
    epilogue.prefetch(corner)
    mainloop.start()
    for step in T.Pipelined(mainloop.steps, num_stages=schedule.stages):
        for part, (columns, start) in enumerate(parts):
            mainloop.fetch(columns.weight, columns.at(corner + start), part, step)
        mainloop.multiply(step)
    mainloop.finish()
    sizes, starts = (extent_of(params, mainloop.problem.m), segment[0].n), range(0, len(segment) * tile_n, tile_n)
    epilogue.store(corner, sizes, lambda i, j: [mainloop.result(start + j, i) for start in starts])


def skinny_gemm_kernel(
    types: Params,
    problem: Problem,
    kind: Traced,
    a: Traced,
    segments: Sequence[tuple[Segment, Declared]],
    schedule: SkinnySchedule,
) -> Traced:
    """`kind` is a class of `Mainloop`, and `a` says where its A comes from."""
    counts = [_tile_count(segment, schedule) for segment, _ in segments]
    # The blocks already walk over the tiles. Stages that they would never fill are left to the next kernel.
    loads = ceil_div(sum(counts), schedule.blocks) * ceil_div(problem.k, schedule.tile_k)
    settings = {"persistent": 0, **dict(kind.settings)} | ({"stages": loads} if loads < MOST_STAGES else {})

    @T.prim_func
    def skinny_gemm(*params: types) -> None:  # type: ignore[valid-type]
        with T.Kernel(skinny_blocks([x for x, _ in segments], schedule), threads=schedule.threads) as block:
            T.annotate_min_blocks_per_sm(schedule.resident)
            T.annotate_pass_configs({"tw.schedule": settings})
            T.annotate_constant_buffers(*[params[slot] for slot in problem.constants])
            mainloop = kind(params, problem, schedule, a)
            m = mainloop.rows
            running = [
                (x, RunningEpilogue(each, params, (m, _tile_n(x, schedule)), schedule.threads)) for x, each in segments
            ]
            work = [tiles.Tiles(n, partial(_tile, mainloop, *each)) for n, each in zip(counts, running, strict=True)]
            tiles.round_robin(work, block, schedule.blocks)
            for _, epilogue in running:
                epilogue.finish(block)

    return skinny_gemm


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
    m, k = a.shape[0], constant(a.shape[1])
    used = sorted({columns.weight for segment in segments for columns in segment})
    weights = [as_words(*each) for each in weights] if packing and m == 1 and schedule.folds else weights
    slots = [tuple(map(signature.tensor, each)) if number in used else () for number, each in enumerate(weights)]
    constants = sum(slots, ()) if all(each.is_weight for number in used for each in weights[number]) else ()
    problem = Problem(signature.size(m), k, dtype_name(a.dtype), packing, tuple(slots), constants)
    kind: type[Mainloop]
    source: Traced
    if m == 1:
        prologue = arguments.prologues.get(0) or Prologue.loading(a)
        kind = ((Gemv, WgmmaGemv), (PackedGemv, FoldedGemv))[packing is not None][schedule.folds > 0]
        elementwise = prologue.elementwise.declare(signature, (1, k), keep=())
        source = elementwise, prologue.statistics, prologue.element
        pairs = zip(elementwise.operands, prologue.elementwise.operands, strict=True)
        early = [access.slot for access, view in pairs if view.is_weight and not queue.machine.is_cpu]
        if constants and len(early) * k * a.itemsize <= MOST_EARLY_BYTES:
            problem = replace(problem, constants=(*constants, *early))
    else:
        kind, source = FoldedGemm if packing else SwappedMainloop, (signature.tensor(a), schedule.m)
    declared = tuple(
        (segment, epilogue.declare(signature, (m, segment[0].n), keep=()))
        for segment, epilogue in zip(segments, arguments.epilogues, strict=True)
    )
    queue.launch(skinny_gemm_kernel, signature, problem, kind, source, declared, schedule)
