"""An executable made ready for all its shapes: each size and block has a number, and each kernel is bound once.

A call has one list of operands: the address of each block, the value of each size, and from the end backwards the
addresses that lie inside a block. A launch only picks its arguments from that list.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import torch

from tilewright.executor.executable import Block, Choice, Executable, KernelLaunch, Size, Step, Unbuilt, View, leaves
from tilewright.executor.memory_plan import MemoryPlan, lifetimes, needs, room_for
from tilewright.executor.size_code import evaluator
from tilewright.ir.memo import memoised
from tilewright.runtime import driver
from tilewright.runtime.cpu import CpuKernel
from tilewright.runtime.cuda import GpuKernel

Picker: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


class Task(NamedTuple):
    """A step. Unless it takes tensors, it has the number of a bound function and what picks that one's arguments."""

    step: Step
    function: int = -1
    arguments: Picker | None = None


class _Branch(NamedTuple):
    selector: int
    cases: "list[list[Task | _Branch]]"


class Form(NamedTuple):
    """An input or a result. Its shape and strides are picked from the values, and its block has `values[bytes]`."""

    dtype: torch.dtype
    shape: Picker
    strides: Picker
    bytes: int


def _picker(positions: Sequence[int]) -> Picker:
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda operands: tuple(operands[position] for position in positions)


class _Functions(dict[int, Callable[..., None]]):
    """One thread's launch functions, each bound when it is first needed."""

    def __init__(self, kernels: Sequence[GpuKernel | CpuKernel]) -> None:
        self._kernels = kernels

    def __missing__(self, number: int) -> Callable[..., None]:
        kernel = self._kernels[number]
        self[number] = kernel.bind(driver.current_device()) if isinstance(kernel, GpuKernel) else kernel.run
        return self[number]


class Dispatcher:
    """Blocks are numbered in this order: the state, the `ends`, which are the inputs and the results, and the rest.

    Launches of one kernel with the same sizes share a parameter block, so its tensor maps are encoded once a shape.
    """

    def __init__(self, executable: Executable, device: torch.device, steady: Collection[Block] = ()) -> None:
        self.executable, self.device = executable, device
        self.in_place = {*executable.updated, *steady}  # The inputs that a CUDA graph uses where they lie.
        self.ends = [view.block for view in (*executable.inputs, *executable.results)]
        self._sizes: dict[tuple[type, Size], int] = {}
        outside = {*executable.state, *self.ends}
        room = {block: self._size(size) for block, size in needs(executable.steps).items() if block not in outside}
        self.memory_plan = MemoryPlan(lifetimes(executable.steps), room)
        blocks = [*executable.state, *self.ends, *room]
        self.numbers, self._first_size = {block: k for k, block in enumerate(blocks)}, len(blocks)
        self._inner: dict[tuple[int, int, int], int] = {}
        self._bindings: dict[tuple[Any, ...], int] = {}
        self._tasks = self._prepared(executable.steps)
        self.inputs, self.results = [*map(self._form, executable.inputs)], [*map(self._form, executable.results)]
        # Each is a block, where in the values its offset is, and an element's bytes.
        self.inner = [*reversed(self._inner)]
        self.evaluate = evaluator(size for _, size in self._sizes)
        self._kernels = [kernel for kernel, *_ in self._bindings]
        self._on_gpu = [kernel for kernel in dict.fromkeys(self._kernels) if isinstance(kernel, GpuKernel)]
        self.reads_ahead = any(launch.constants for kernel in self._on_gpu for launch in kernel.launches)
        self._per_thread = threading.local()

    def _size(self, size: Size) -> int:
        return self._sizes.setdefault((type(size), size), len(self._sizes))

    def _form(self, view: View) -> Form:
        shape, strides = (_picker([*map(self._size, sizes)]) for sizes in (view.shape, view.strides))
        return Form(view.dtype, shape, strides, self._size(room_for(view.block.bytes)))

    def _operand(self, argument: View | Size) -> int:
        if not isinstance(argument, View):
            return self._first_size + self._size(argument)
        if argument.offset == 0:
            return self.numbers[argument.block]
        inner = self.numbers[argument.block], self._size(argument.offset), argument.dtype.itemsize
        return ~self._inner.setdefault(inner, len(self._inner))

    def _prepared(self, steps: Iterable[Step | Choice[Step]]) -> list[Task | _Branch]:
        def prepared(step: Step | Choice[Step]) -> Task | _Branch:
            if isinstance(step, Choice):
                return _Branch(self._size(step.selector), [*map(self._prepared, step.cases)])
            if not (isinstance(step, KernelLaunch) and isinstance(step.kernel, GpuKernel | CpuKernel)):
                return Task(step)
            binding = step.kernel, *(each for each in step.arguments if not isinstance(each, View))
            function = self._bindings.setdefault(binding, len(self._bindings))
            return Task(step, function, _picker([*map(self._operand, step.arguments)]))

        return [*map(prepared, steps)]

    def tasks(self, values: Sequence[int]) -> list[Task] | None:
        """Those of the chosen cases, or None if one of them is not built."""
        found: list[Task] = []
        return found if _choose(self._tasks, values, found) else None

    @memoised
    def staged_plan(self) -> MemoryPlan:
        """The arena of a CUDA graph, which also has room for the inputs that are only read, and for the results."""
        executable, lives = self.executable, dict(self.memory_plan.lives)
        end = sum(1 for _ in leaves(executable.steps))
        lives |= {view.block: range(lives[view.block].stop) for view in executable.inputs if view.block in lives}
        lives |= {view.block: range(lives.get(view.block, range(end)).start, end) for view in executable.results}
        forms: dict[Block, Form] = dict(zip(self.ends, (*self.inputs, *self.results), strict=True))
        staged = {block: x.bytes for block, x in forms.items() if block in lives and block not in self.in_place}
        return MemoryPlan(lives, {**self.memory_plan.sizes, **staged})

    def functions(self) -> dict[int, Callable[..., None]]:
        """This thread's. The device must be current. All code is loaded at once, so that no later shape waits."""
        if not hasattr(self._per_thread, "functions"):
            for kernel in self._on_gpu:
                kernel.load(driver.current_device())
            self._per_thread.functions = _Functions(self._kernels)
        functions: _Functions = self._per_thread.functions
        return functions


def _choose(tasks: Iterable[Any], values: Sequence[int], found: list[Task]) -> bool:
    for task in tasks:
        if type(task) is _Branch:
            if not _choose(task.cases[values[task.selector]], values, found):
                return False
        elif task.function < 0 and isinstance(task.step, Unbuilt):
            return False
        else:
            found.append(task)
    return True
