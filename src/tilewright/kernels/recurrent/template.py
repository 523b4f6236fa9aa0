"""A recurrent layer as a template."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Queue
from tilewright.kernels.core.schedules import Schedules, up_to
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.recurrent.cells import Kind
from tilewright.kernels.recurrent.resident import emit_resident, is_resident
from tilewright.kernels.recurrent.steps import emit_steps

RESIDENT, MOST_RESIDENT_WAVES = 1, 3


@dataclass(frozen=True)
class Recurrence(Template[int]):
    """One layer, in one or two directions, of which the second reads its inputs backwards.

    The operands are the inputs' parts of the gates (length, batch, directions, gates * H), the weights (directions,
    gates * H, H), their biases (directions, gates * H), and the first hidden and carried states (directions, batch, H).
    The results are the hidden states before and after each step (directions, length + 1, batch, H), and what the last
    step carries, in float32. A schedule is the rows of the batch that a block takes.
    """

    kind: Kind

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("rows"), Operand("rows"), Operand("strided"), Operand("strided"), Operand("strided")]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        length, (directions, batch, width) = types[0].shape[0], types[3].shape
        states = Result((directions, length + 1, batch, width), types[1].dtype)
        return [states, Result((directions, batch, width), torch.float32)]

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[int]]:
        length, batch, directions, _ = arguments.operands[0].shape
        tiled = up_to(batch, 4, 4, 32) if machine.is_cpu else up_to(batch, 64, 16, 32)
        if length == 1 or not is_resident(arguments.operands[1], machine):
            return [tiled]
        return [up_to(batch * directions, MOST_RESIDENT_WAVES * machine.sms, RESIDENT, 32)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: int) -> None:
        if schedule == RESIDENT:
            emit_resident(queue, arguments, self.kind)
        else:
            emit_steps(queue, arguments, self.kind, schedule)
