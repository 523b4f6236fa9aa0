"""Copies of a GEMM's operands that are contiguous along their other axis.

In TF32 wgmma takes only a K-major B, and `mma.sync` is over half as slow again. So enough rows repay such a copy.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.backends.cuda.chips import Feature
from tilewright.ir.size import hint, round_up
from tilewright.kernels.core.launch import Queue
from tilewright.kernels.core.schedules import Schedules, mapped, up_to
from tilewright.kernels.core.view import View
from tilewright.kernels.elementwise.pointwise import run_copy
from tilewright.kernels.gemm.dense import DenseGemm, is_k_major
from tilewright.kernels.gemm.heuristics import gemm_schedules
from tilewright.kernels.gemm.schedule import LINE_BYTES, GemmSchedule

MOST_M_IN_PLACE = 1000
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


def schedules_with_copies(gemm: DenseGemm) -> Sequence[Schedules[GemmSchedule]]:
    """The GEMM's schedules, or one that `transposes_b` where that pays."""
    problem, machine = gemm.problem, gemm.machine
    is_tf32 = problem.element_bytes == 4 and not (problem.exact or problem.converted_bytes)
    if not (is_tf32 and machine.has(Feature.WGMMA)) or is_k_major(gemm.bs[0][0]):
        return gemm.schedules
    copying = gemm_schedules(replace(problem, is_n_major=False, pitches=(problem.pitches[0], LINE_BYTES)), machine)
    return [
        up_to(problem.m, MOST_M_IN_PLACE, in_place, mapped(copied, lambda each: replace(each, transposes_b=True)))
        for in_place, copied in zip(gemm.schedules, copying, strict=False)
    ]


def laid_out_for(queue: Queue, gemm: DenseGemm, schedule: GemmSchedule) -> DenseGemm:
    """The same GEMM, on copies of its Bs if the schedule asks for those."""
    if not schedule.transposes_b:
        return gemm
    return gemm.with_bs([[with_other_major_axis(queue, b) for b in each] for each in gemm.bs])
