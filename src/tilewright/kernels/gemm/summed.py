"""A sum of GEMMs as one, with a mainloop for each pair of operands, so that no term is stored.

That serves a layer with its LoRA, and the gradient of an input that several layers read.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilewright.ir.size import round_up
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Queue
from tilewright.kernels.core.partial_reductions import Axis
from tilewright.kernels.core.schedules import Schedules
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import View
from tilewright.kernels.gemm.dense import DenseGemm, GemmTiles, Matrix, gemm_kernel, is_k_major
from tilewright.kernels.gemm.major_axis import with_other_major_axis
from tilewright.kernels.gemm.schedule import GemmSchedule
from tilewright.kernels.gemm.template import Gemm


@dataclass(frozen=True)
class SummedGemm(Template[GemmSchedule]):
    """The operands are pairs of an A, of (M, K), and a B, of (N, K), all in `dtype`. Each pair has a K of its own."""

    dtype: torch.dtype

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("matrix") for _ in types]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        return [Result((types[0].shape[0], types[1].shape[0]), self.dtype, epilogue=0)]

    def takes_partial_reductions(self, axis: Axis, operands: Sequence[View], machine: Machine) -> bool:
        return True

    def run(self, queue: Queue, arguments: Arguments) -> None:
        """All the As fill one tile in turn, and so need the major axis of the first. So do the Bs."""
        given = arguments.operands
        operands = [
            x if is_k_major(x) == is_k_major(given[k % 2]) else with_other_major_axis(queue, x)
            for k, x in enumerate(given)
        ]
        super().run(queue, replace(arguments, operands=operands))

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[GemmSchedule]]:
        dense = self._first(arguments, machine)
        k = sum(round_up(each.shape[1], 64) for each in arguments.operands[::2])
        dense.problem = replace(dense.problem, k=k, has_one_mainloop=False)
        return dense.schedules

    def _first(self, arguments: Arguments, machine: Machine) -> DenseGemm:
        pair = arguments.operands[:2]
        return DenseGemm(
            replace(arguments, operands=pair), Gemm(self.dtype).segments_of(pair), self.dtype, None, machine
        )

    def prepare(self, queue: Queue, arguments: Arguments, schedules: Schedules[Any]) -> None:
        first = Gemm(self.dtype)
        replace(first, segments=first.segments_of(arguments.operands[:2])).prepare(queue, arguments, schedules)

    def emit(self, queue: Queue, arguments: Arguments, schedule: GemmSchedule) -> None:
        signature, first = self._first(arguments, queue.machine).declared(schedule)

        def like(model: Any, view: View) -> Matrix:
            """One TMA pipeline serves all the mainloops only if they cut a tile into the same boxes."""
            return replace(Matrix.declare(signature, view), trims=model.trims)

        def further(a: View, b: View) -> GemmTiles:
            segment = replace(first.segments[0], bs=(like(first.segments[0].bs[0], b),))
            extents = replace(first.extents, k=signature.size(a.shape[1]))
            return replace(first, a=like(first.a, a), segments=(segment,), extents=extents)

        others = tuple(map(further, arguments.operands[2::2], arguments.operands[3::2]))
        queue.launch(gemm_kernel, signature, replace(first, further=others))
