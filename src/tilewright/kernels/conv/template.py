"""The template of a convolution on the tensor cores: a dense implicit GEMM, or the halo kernel where that is faster."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tilewright.language as T
from tilewright.backends.cuda.chips import Feature
from tilewright.ir.size import is_narrow
from tilewright.kernels.conv.halo import HaloSchedule, emit_halo_conv, reuses_pixels
from tilewright.kernels.conv.halo_heuristics import halo_or_dense
from tilewright.kernels.conv.patches import Patches
from tilewright.kernels.conv.window import Window
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.core.launch import Queue, Traced
from tilewright.kernels.core.schedules import Schedules, cases, mapped
from tilewright.kernels.core.selection import Grid, keyed
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.core.view import memory_order
from tilewright.kernels.elementwise.pointwise import run_pointwise
from tilewright.kernels.gemm.heuristics import ROWS
from tilewright.kernels.gemm.template import Gemm


def _widened(element: Traced) -> Traced:
    return T.cast(element, T.dtype(element.dtype).wide)


@dataclass(frozen=True)
class Convolution(Gemm):
    """Its `window` is `Patches`."""

    @property
    def _window(self) -> Window:
        assert isinstance(self.window, Patches)
        return self.window.window

    def _may_use_halo(self, arguments: Arguments, machine: Machine) -> bool:
        if arguments.operands[1].shape[1] != self._window.taps:
            return False
        problem, has_reductions = self._dense(arguments, machine).problem, bool(arguments.epilogues[0].reductions)
        is_plain = problem.aligned and not (problem.exact or has_reductions) and is_narrow(problem.m)
        return (
            is_plain
            and problem.element_bytes < 8
            and machine.has(Feature.WGMMA | Feature.TMA)
            and reuses_pixels(self._window)
        )

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[Any]]:
        dense = super().schedules(arguments, machine)
        if not self._may_use_halo(arguments, machine):
            return dense
        problem = self._dense(arguments, machine).problem
        family, grid = problem.at(problem.batches, 0, problem.n, problem.k), Grid.of([problem.m], [ROWS], problem.share)
        found = halo_or_dense(family, self._window.size[-1], tuple(cases(dense[0])), grid, machine)
        return [*(mapped(keyed(each, [problem.m]), lambda x: x or dense[0]) for each in found), *dense[1:]]

    def run(self, queue: Queue, arguments: Arguments) -> None:
        """The phases of a planar result would each write parts of the same sectors, at a quarter of the speed. So they
        are stored channels-last, and the epilogue runs in the kernel that transposes them."""
        [epilogue] = arguments.epilogues
        is_planar = any(x.dim() and x.strides[-1] != 1 for x in epilogue.outputs) and not queue.machine.is_cpu
        if not is_planar or self._window.phases[-1] == 1 or epilogue.reductions or epilogue.scatters:
            return super().run(queue, arguments)
        axes = range(len(epilogue.shape))
        order = memory_order(epilogue.outputs[0].strides)
        stored = [*(axis for axis in order if axis != axes[-1]), axes[-1]]
        sums = queue.empty([epilogue.shape[axis] for axis in stored], self.dtype).permute(list(map(stored.index, axes)))
        super().run(queue, replace(arguments, epilogues=[Epilogue.storing(sums)]))
        return run_pointwise(queue, epilogue.given(_widened, [sums]).permuted(order))

    def emit(self, queue: Queue, arguments: Arguments, schedule: Any) -> None:
        if isinstance(schedule, HaloSchedule):
            assert isinstance(self.window, Patches)
            emit_halo_conv(queue, arguments, self._window, self.window.merged, schedule)
        else:
            super().emit(queue, arguments, schedule)
