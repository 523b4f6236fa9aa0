"""Runs a template at once, on real tensors.

The caller names the extents that vary. They become symbols, so that other sizes share the kernels. Working out the
launches takes far longer than making them, so it is done once for each form of the arguments.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

import torch

from tilewright.ir.shape_env import ShapeEnv
from tilewright.ir.size import Size, example
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.core.launch import KernelSpec, Queue
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.core.view import View, contiguous_strides

MOST_FORMS = 256


class Work(Protocol):
    """A template, or anything else that is hashable and runs like one."""

    def run(self, queue: Queue, arguments: Arguments) -> None: ...


Shape: TypeAlias = Sequence[Size]
Vary: TypeAlias = Callable[[int], Size]
Varied: TypeAlias = tuple[Work, Sequence[Shape]]
"""The work, and the shapes of the arguments' operands, then of their outputs, and then of their epilogues."""


class _Script(Queue):
    """Notes what is asked of it, over buffers that are numbers: the arguments' first, and then the scratch tensors'."""

    def __init__(self, machine: Machine, buffers: Sequence[Hashable]) -> None:
        super().__init__(machine)
        self.scratch: list[tuple[Shape, torch.dtype]] = []
        self.launches: list[tuple[KernelSpec, list[View | Size]]] = []
        self._numbers = {id(buffer): number for number, buffer in enumerate(buffers)}
        self._given = len(buffers)

    def empty(self, shape: Shape, dtype: torch.dtype) -> View:
        self.scratch.append((tuple(map(example, shape)), dtype))
        return View(self._given + len(self.scratch) - 1, dtype, tuple(shape), contiguous_strides(shape))

    def run(self, spec: KernelSpec, arguments: Sequence[View | Size]) -> None:
        self.launches.append((spec, [_concrete(x) if isinstance(x, View) else example(x) for x in arguments]))

    def switch(self, selector: Size, cases: Sequence[Callable[[Queue], None]]) -> None:
        cases[example(selector)](self)

    def record(self, arguments: Arguments, varied: Callable[[Vary], Varied]) -> None:
        env = ShapeEnv()

        def vary(extent: int) -> Size:
            return env.symbol(f"s{len(env.atoms)}", extent) if extent > 1 else extent

        def view(given: View, shape: Shape) -> View:
            strides = _strides(_concrete(given), shape, vary)
            return View(self._numbers[id(given.buffer)], given.dtype, tuple(shape), strides, given.offset)

        def epilogue(given: Epilogue, shape: Shape) -> Epilogue:
            outputs, operands = (tuple(view(x, shape) for x in views) for views in (given.outputs, given.operands))
            return replace(given, shape=tuple(shape), outputs=outputs, operands=operands)

        work, shapes = varied(vary)
        each = iter(shapes)
        operands, outputs = ([view(x, next(each)) for x in views] for views in (arguments.operands, arguments.outputs))
        work.run(self, Arguments(operands, [epilogue(x, next(each)) for x in arguments.epilogues], outputs))


def _concrete(view: View) -> View:
    shape, strides = (tuple(map(example, sizes)) for sizes in (view.shape, view.strides))
    return View(view.buffer, view.dtype, shape, strides, example(view.offset))


def _strides(view: Any, shape: Shape, vary: Vary) -> tuple[Size, ...]:
    """A stride varies if an axis that it steps over does. It stays dense if it is, and else keeps its alignment."""
    strides, spans = list(view.strides), dict[int, Size]()
    for axis in sorted(range(view.dim()), key=view.strides.__getitem__):
        step, unit = view.strides[axis], math.gcd(view.strides[axis], 16)
        if spans:
            strides[axis] = spans[step] if step in spans else vary(step // unit) * unit
        if step and (spans or not isinstance(shape[axis], int)):
            spans[step * view.shape[axis]] = strides[axis] * shape[axis]
    return tuple(strides)


_scripts: OrderedDict[Hashable, _Script] = OrderedDict()


def run_directly(queue: Queue, work: Work, arguments: Arguments, varied: Callable[[Vary], Varied]) -> None:
    """For arguments with no prologue, table, scatter or reduction. `varied` calls its argument on each free extent."""
    machine, epilogues = queue.machine, arguments.epilogues
    views = [*arguments.operands, *arguments.outputs]
    views += [view for each in epilogues for view in (*each.outputs, *each.operands)]
    buffers, first = [view.buffer for view in views], dict[int, int]()
    forms = [(x.dtype, x.shape, x.strides, x.offset, first.setdefault(id(x.buffer), k)) for k, x in enumerate(views)]
    fused = [(each.functions, each.shape, each.counted, len(each.operands)) for each in epilogues]
    precision = machine.allows_tf32(), machine.allows_tf32(convolution=True)
    key = work, machine, precision, len(arguments.operands), *fused, *forms
    if (script := _scripts.get(key)) is None:
        (script := _Script(machine, buffers)).record(arguments, varied)
        _scripts[key] = script
        if len(_scripts) > MOST_FORMS:
            _scripts.popitem(last=False)
    buffers += [queue.empty(*each).buffer for each in script.scratch]
    for spec, given in script.launches:
        queue.run(spec, [_over(buffers, each) if isinstance(each, View) else each for each in given])


def _over(buffers: Any, view: View) -> View:
    return View(buffers[view.buffer], view.dtype, view.shape, view.strides, view.offset)
