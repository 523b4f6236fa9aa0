"""The one interface between the graph compiler and a kernel that is not elementwise.

A template is a frozen dataclass beside its kernel, whose fields are the operator's settings. An `@lowers` function
calls it with `Builder.call`. Passes never test its class: they ask what its operands need, and what may be fused.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeAlias

import torch

from tilewright.ir.size import Size
from tilewright.kernels.core.combiners import CombinerName, Statistic
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Epilogue, Function, first_operand
from tilewright.kernels.core.launch import Queue, Schedule
from tilewright.kernels.core.partial_reductions import Axis, PartialStates
from tilewright.kernels.core.schedules import Schedules, switch
from tilewright.kernels.core.view import View

LayoutConstraint: TypeAlias = Literal["strided", "matrix", "rows", "whole", "copy", "saved"]
"""What a kernel needs of an operand's strides. The operand is copied only if no view of a stored value will do.

- strided: any strides.
- matrix: one of the last two axes is contiguous.
- rows: the last axis is contiguous.
- whole: all of a stored value, as it is.
- copy: memory of its own, as a graph's result must have.
- saved: all of some memory that is no input's or other result's, with any strides, as what a backward is handed.
"""


class Type(NamedTuple):
    """What is known of an operand before layouts are chosen."""

    shape: tuple[Size, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Operand:
    """If the kernel `converts` elements as it loads them, the operand may be a view of a tensor of another dtype.

    One that is `worth_aligning` is copied for a GPU if its rows are known not to start at multiples of 16 bytes.

    One that `is_mutated` must be "whole". The graph stays functional: the operand's new contents are a further output
    of the call, and the kernel gets a copy if the old contents are still needed.

    A first operand that is `reduced_by` a combiner is (segments, M, N), and the kernel needs only its states along M.
    If the kernels that compute it can leave those, they are the call's `partials`, each for some of its columns.
    """

    constraint: LayoutConstraint = "strided"
    converts: bool = False
    is_mutated: bool = False
    reduced_by: CombinerName | None = None
    worth_aligning: bool = False


@dataclass(frozen=True)
class Result:
    """`order` lists the axes from outermost to innermost in memory, and is row-major by default.

    `epilogue` numbers the epilogue that the kernel hands the result to. Results that share one have the same shape, and
    are its point's `values`, in order. With `None`, the kernel stores the result itself.
    """

    shape: tuple[Size, ...]
    dtype: torch.dtype
    order: tuple[int, ...] | None = None
    epilogue: int | None = None


@dataclass(frozen=True)
class Prologue:
    """An operand that is computed, not loaded: `element` at each point of `elementwise`, which has no outputs.

    The points run through the operand in row-major order. Their values are `statistics` of the operand's last axis.
    """

    elementwise: Epilogue
    statistics: tuple[Statistic, ...]
    element: Function

    @staticmethod
    def loading(operand: View) -> "Prologue":
        """The prologue that does nothing."""
        return Prologue(Epilogue(operand.shape, (), (), (operand,)), (), first_operand)


@dataclass(frozen=True)
class Arguments:
    """One call's tensors. `outputs` are the results that take no epilogue, in order.

    An operand that has a prologue is not in memory, so its view gives only its shape and dtype. `share` is the fraction
    of its plan's time that calls like this one may take, which says how many kernels it is worth for symbolic sizes.
    """

    operands: Sequence[View]
    epilogues: Sequence[Epilogue] = ()
    outputs: Sequence[View] = ()
    prologues: Mapping[int, Prologue] = field(default_factory=dict)
    partials: Sequence[PartialStates] = ()
    share: float = 1 / 16
    # What the template works out once for all the questions about this call.
    memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)


class Template(ABC, Generic[Schedule]):
    """A kernel with nothing to choose is a `Template[None]`, and defines only the abstract methods."""

    fast_math: ClassVar[bool] = False  # It would reach the epilogue too, so only plain arithmetic is fused.
    only_moves: ClassVar[bool] = False  # Its results are its operands in another layout.

    @abstractmethod
    def operands(self, types: Sequence[Type]) -> Sequence[Operand]: ...

    @abstractmethod
    def results(self, types: Sequence[Type]) -> Sequence[Result]: ...

    def multiply_adds(self, types: Sequence[Type]) -> Size:
        """Roughly. A call that has more than the others of its plan is worth more kernels."""
        return 0

    def takes_prologue(self, number: int, operands: Sequence[View], machine: Machine) -> bool:
        """Whether the kernel should compute that operand itself. It is asked once layouts are chosen."""
        return False

    def takes_partial_reductions(self, axis: Axis, operands: Sequence[View], machine: Machine) -> bool:
        """Whether every schedule can do an epilogue's `reductions` along that one of its results' last two axes."""
        return False

    def takes_row_norms(self, length: int, operands: Sequence[Type | View], machine: Machine) -> bool:
        """Whether an epilogue may have a `sequel` for rows of that length."""
        return False

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[Schedule]]:
        """The schedules that fit, best first. All give the same result, up to rounding.

        For symbolic sizes, one entry is a closed set of them, from which each launch picks.
        """
        return (None,)  # type: ignore[return-value]

    def prepare(self, queue: Queue, arguments: Arguments, schedules: Schedules[Schedule]) -> None:
        """Does what a set's schedules share, and what outlives them, such as allocating partial states."""

    @abstractmethod
    def emit(self, queue: Queue, arguments: Arguments, schedule: Schedule) -> None:
        """Launches the kernel, or several."""

    def run(self, queue: Queue, arguments: Arguments) -> None:
        """Emits the call under the schedule, or the set of them, that the queue picks."""

        def issue(queue: Queue, schedules: Schedules[Schedule]) -> None:
            self.prepare(queue, arguments, schedules)
            switch(queue, schedules, lambda queue, schedule: self.emit(queue, arguments, schedule))

        queue.choose(self.schedules(arguments, queue.machine), issue)
