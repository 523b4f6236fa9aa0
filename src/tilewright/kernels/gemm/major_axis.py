"""Which way a GEMM's operands lie, and how one gets to lie the other way.

In TF32 wgmma takes only a K-major B, and `mma.sync` takes half as long again. A may lie either way, since threads can
load it. So an N-major B trades places with A, or is copied.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilewright.backends.cuda.chips import Feature
from tilewright.ir.size import hint, proves, round_up
from tilewright.kernels.core.launch import Queue
from tilewright.kernels.core.schedules import Schedules, mapped, up_to
from tilewright.kernels.core.view import View
from tilewright.kernels.elementwise.pointwise import run_copy
from tilewright.kernels.gemm.dense import DenseGemm, is_k_major
from tilewright.kernels.gemm.heuristics import gemm_schedules
from tilewright.kernels.gemm.schedule import LINE_BYTES, GemmSchedule

MOST_M_IN_PLACE = 512  # More rows repay a copy of B.
MOST_M_SWAPPED = 4096  # For more, that copy costs less than loading B through registers does.
LONG_ROW = 512  # One that is longer is padded to whole cache lines.


def with_other_major_axis(queue: Queue, operand: View) -> View:
    """A copy of one of (..., M or N, K), whose rows are aligned. Batches that are broadcast stay so."""
    batches = [1 if stride == 0 else size for size, stride in zip(operand.shape[:-2], operand.strides, strict=False)]
    source = operand.as_strided((*batches, *operand.shape[-2:]), operand.strides)
    *others, columns = (source.mT if is_k_major(operand) else source).shape
    unit = LINE_BYTES // operand.itemsize if hint(columns) > LONG_ROW else 8
    copy = queue.empty((*others, round_up(columns, unit)), operand.dtype).narrow(-1, 0, columns)
    run_copy(queue, source, copy := copy.mT if is_k_major(operand) else copy)
    return copy.expand(operand.shape)


def oriented_schedules(gemm: DenseGemm) -> Sequence[Schedules[GemmSchedule]]:
    """The GEMM's schedules, or where that pays those that are `swapped` or `transposes_b`."""
    problem = gemm.problem
    needs_k_major_b = problem.is_tf32 and gemm.machine.has(Feature.WGMMA) and not problem.converted_bytes
    if not needs_k_major_b or is_k_major(gemm.bs[0][0]):
        return gemm.schedules
    plain = _with_copies(gemm)
    if (swapped := gemm.swapped()) is None or (problem.is_m_major and not proves(problem.m < problem.n)):
        return plain
    others = _marked(_with_copies(swapped) if problem.is_m_major else swapped.schedules, swapped=True)
    return others if problem.is_m_major else [*map(partial(up_to, problem.m, MOST_M_SWAPPED), others, plain)]


def _with_copies(gemm: DenseGemm) -> Sequence[Schedules[GemmSchedule]]:
    problem = replace(gemm.problem, is_n_major=False, pitches=(gemm.problem.pitches[0], LINE_BYTES))
    copying = _marked(gemm_schedules(problem, gemm.machine), transposes_b=True)
    return [*map(partial(up_to, problem.m, MOST_M_IN_PLACE), gemm.schedules, copying)]


def _marked(closed_sets: Sequence[Schedules[GemmSchedule]], **marks: bool) -> list[Schedules[GemmSchedule]]:
    return [mapped(each, partial(replace, **marks)) for each in closed_sets]


def oriented_for(queue: Queue, gemm: DenseGemm, schedule: GemmSchedule) -> DenseGemm:
    """The same GEMM, with its operands as the schedule wants them."""
    found = gemm.swapped() if schedule.swapped else gemm
    assert found is not None
    if not schedule.transposes_b:
        return found
    return found.with_bs([[with_other_major_axis(queue, b) for b in each] for each in found.bs])
