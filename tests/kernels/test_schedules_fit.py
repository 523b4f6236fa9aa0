"""The cost model must know what the tile compiler can fit, or a kernel quietly loses its split and its bulk copies."""

import math

import pytest
import torch

from tilewright.backends.cuda.module import CudaOptions
from tilewright.backends.cuda.pipeline import lower_kernels
from tilewright.graph.codegen.recorder import Recorder
from tilewright.kernels.core.combiners import Statistic
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.core.partial_reductions import PartialReduction
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.gemm.columns import Columns
from tilewright.kernels.gemm.template import Gemm

HOPPER = Machine.find("cuda -arch=sm_90a", torch.device("meta"))


class LargestSplits(Recorder):
    def choose(self, schedules, issue):
        for schedule in sorted((x for x in schedules if x.split > 1), key=lambda x: -x.tile_m * x.tile_n)[:8]:
            issue(self, schedule)


def with_residual(point):
    return point.values[0] + point.operands[0]


@pytest.mark.parametrize("residual", [torch.float16, torch.float32])
@pytest.mark.slow
def test_a_split_k_gemm_has_room_for_its_partial_sums_and_its_residual(residual):
    queue = LargestSplits(HOPPER)
    left, right, out = (queue.empty(shape, torch.float16) for shape in ((480, 8192), (1280, 8192), (480, 1280)))
    welford = PartialReduction(Statistic("welford", with_residual), "M", out.dtype, segments=2)
    epilogue = Epilogue(out.shape, (with_residual,), (out,), (queue.empty(out.shape, residual),), reductions=(welford,))
    Gemm(torch.float16).run(queue, Arguments([left, right], [epilogue]))
    assert len(queue.steps) == 8
    for step in queue.steps:
        _, [kernel] = lower_kernels(step.spec.program().program, CudaOptions(HOPPER.target.chip))
        assert kernel.schedule.scheduler.cluster > 1 and not kernel.remarks, kernel.remarks


@pytest.mark.parametrize(("arch", "dtype"), [("sm_100", torch.float16), ("sm_90a", torch.float32)])
@pytest.mark.slow
def test_a_split_k_gemm_on_mma_sync_keeps_its_split(arch, dtype, monkeypatch):
    monkeypatch.setattr(Machine, "allows_tf32", lambda *_, **__: True)
    queue = LargestSplits(machine := Machine.find(f"cuda -arch={arch}", torch.device("meta")))
    left, right, out = (queue.empty(shape, dtype) for shape in ((8192, 512), (8192, 512), (512, 512)))
    Gemm(dtype).run(queue, Arguments([left.mT, right.mT], [Epilogue.storing(out)]))
    assert queue.steps
    for step in queue.steps:
        _, [kernel] = lower_kernels(step.spec.program().program, CudaOptions(machine.target.chip))
        assert kernel.schedule.scheduler.cluster > 1, kernel.remarks


def test_a_grouped_gemm_that_is_planned_as_one_wave_is_one():
    queue = Recorder(HOPPER)
    widths = 4096, 1024, 1024
    a, *bs = (queue.empty((n, 4096), torch.float16) for n in (512, *widths))
    halves = [tuple(Columns(k, first, (n // 128, 64), (128, 1)) for first in (0, 64)) for k, n in enumerate(widths)]
    epilogues = [Epilogue.storing(queue.empty((512, n // 2), torch.float16)) for n in widths]
    gemm, arguments = Gemm(torch.float16, segments=tuple(halves)), Arguments([a, *bs], epilogues)
    schedules = [each for each in gemm.schedules(arguments, HOPPER) if getattr(each, "one_wave", False)]
    for each in schedules:
        assert math.ceil(512 / each.tile_m) * sum(math.ceil(n / 2 / each.tile_n) for n in widths) <= HOPPER.sms
    assert schedules
