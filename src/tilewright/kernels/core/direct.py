"""Runs a template at once, on real tensors.

The caller names the extents that vary. They become symbols, so that other sizes share the kernels. Working out the
launches takes far longer than making them. So they are recorded once for each symbolic form of the arguments, and
evaluated once for each concrete form.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from tilewright.ir import host
from tilewright.ir.shape_env import ShapeEnv
from tilewright.ir.size import Size, value_at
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


class _Launch(NamedTuple):
    spec: KernelSpec
    arguments: Sequence[View | Size]


class _Choice(NamedTuple):
    selector: Size
    cases: Sequence[Sequence["_Step"]]


_Step: TypeAlias = View | _Launch | _Choice  # A view is scratch to allocate.


class _Script(Queue):
    """Notes what is asked of it. A buffer is the position of its first view among the arguments, or else scratch."""

    def __init__(self, machine: Machine, env: ShapeEnv, work: Work, arguments: Arguments) -> None:
        super().__init__(machine)
        self.steps: list[_Step] = []
        work.run(self, arguments)
        self.guards = env.guards

    def empty(self, shape: Shape, dtype: torch.dtype) -> View:
        self.steps.append(view := View(object(), dtype, tuple(shape), contiguous_strides(shape)))
        return view

    def run(self, spec: KernelSpec, arguments: Sequence[View | Size]) -> None:
        self.steps.append(_Launch(spec, arguments))

    def switch(self, selector: Size, cases: Sequence[Callable[[Queue], None]]) -> None:
        outer, recorded = self.steps, [list[_Step]() for _ in cases]
        for case, self.steps in zip(cases, recorded, strict=True):
            case(self)
        self.steps = [*outer, _Choice(selector, recorded)]


def _evaluated(steps: Sequence[_Step], value: Callable[[Size], int]) -> Iterator[View | _Launch]:
    def concrete(x: Any) -> Any:
        if not isinstance(x, View):
            return value(x)
        return View(x.buffer, x.dtype, tuple(map(value, x.shape)), tuple(map(value, x.strides)), value(x.offset))

    for step in steps:
        if isinstance(step, _Choice):
            yield from _evaluated(step.cases[value(step.selector)], value)
        else:
            yield concrete(step) if isinstance(step, View) else _Launch(step.spec, list(map(concrete, step.arguments)))


def _as_aligned(number: Any, vary: Vary) -> Size:
    unit = math.gcd(number, 16)
    return vary(number // unit) * unit


def _strides(view: Any, shape: Shape, vary: Vary) -> tuple[Size, ...]:
    """A stride varies if an axis that it steps over does. It stays dense if it is, and else keeps its alignment."""
    strides, inner = list(view.strides), dict[int, int]()
    for axis in sorted(range(view.dim()), key=view.strides.__getitem__):
        step = view.strides[axis]
        if inner:
            strides[axis] = strides[inner[step]] * shape[inner[step]] if step in inner else _as_aligned(step, vary)
        if step and (inner or not isinstance(shape[axis], int)):
            inner[step * view.shape[axis]] = axis
    return tuple(strides)


def _views(arguments: Arguments) -> list[View]:
    fused = (view for each in arguments.epilogues for view in (*each.outputs, *each.operands))
    return [*arguments.operands, *arguments.outputs, *fused]


def _numbers(views: Sequence[View]) -> dict[int, int]:
    return {id(view.buffer): k for k, view in reversed(list(enumerate(views)))}


def _symbolic(
    arguments: Arguments, varied: Callable[[Vary], Varied], symbol: Callable[[str, int], Size]
) -> tuple[Work, Arguments, Mapping[str, int]]:
    """With the symbols' values."""
    values, numbers = dict[str, int](), _numbers(_views(arguments))

    def vary(extent: int) -> Size:
        return symbol(name := f"s{len(values)}", values.setdefault(name, extent)) if extent > 1 else extent

    def view(given: View, shape: Shape) -> View:
        strides, offset = _strides(given, shape, vary), _as_aligned(given.offset, vary)
        return View(numbers[id(given.buffer)], given.dtype, tuple(shape), strides, offset)

    def epilogue(given: Epilogue, shape: Shape) -> Epilogue:
        outputs, operands = (tuple(view(x, shape) for x in views) for views in (given.outputs, given.operands))
        return replace(given, shape=tuple(shape), outputs=outputs, operands=operands)

    work, shapes = varied(vary)
    each = iter(shapes)
    operands, outputs = ([view(x, next(each)) for x in views] for views in (arguments.operands, arguments.outputs))
    return work, Arguments(operands, [epilogue(x, next(each)) for x in arguments.epilogues], outputs), values


def _form(machine: Machine, work: Work, arguments: Arguments, numbers: Callable[[Any], int]) -> Hashable:
    views = ((x.dtype, x.shape, x.strides, x.offset, numbers(x.buffer)) for x in _views(arguments))
    fused = ((each.functions, each.shape, each.counted, len(each.operands)) for each in arguments.epilogues)
    precision = machine.allows_tf32(), machine.allows_tf32(convolution=True)
    return work, machine, precision, len(arguments.operands), *fused, *views


_scripts: OrderedDict[Hashable, list[_Script]] = OrderedDict()  # Each for the sizes that its guards admit.
_launches: OrderedDict[Hashable, list[View | _Launch]] = OrderedDict()
_names = cache(partial(ShapeEnv().symbol, example=2))  # Symbols that only serve as keys. Nothing is asked of them.


def _remembered(known: OrderedDict[Hashable, Any], key: Hashable, make: Callable[[], Any]) -> Any:
    if (found := known.get(key)) is None:
        found = known[key] = make()
        if len(known) > MOST_FORMS:
            known.popitem(last=False)
    return found


def _worked_out(machine: Machine, arguments: Arguments, varied: Callable[[Vary], Varied]) -> list[View | _Launch]:
    work, named, values = _symbolic(arguments, varied, lambda name, _: _names(name))
    scripts = _remembered(_scripts, _form(machine, work, named, int), list)
    script = next((x for x in scripts if all(host.evaluate(guard, values) for guard in x.guards)), None)
    if script is None:
        env = ShapeEnv()
        scripts.append(script := _Script(machine, env, *_symbolic(arguments, varied, env.symbol)[:2]))
    return list(_evaluated(script.steps, cache(lambda size: value_at(size, values))))


def run_directly(queue: Queue, work: Work, arguments: Arguments, varied: Callable[[Vary], Varied]) -> None:
    """For arguments with no prologue, table, scatter or reduction. `varied` calls its argument on each free extent."""
    views = _views(arguments)
    numbers, buffers = _numbers(views), dict[Hashable, Hashable](enumerate(view.buffer for view in views))
    form = _form(queue.machine, work, arguments, lambda buffer: numbers[id(buffer)])
    for step in _remembered(_launches, form, partial(_worked_out, queue.machine, arguments, varied)):
        if isinstance(step, View):
            buffers[step.buffer] = queue.empty(step.shape, step.dtype).buffer
        else:
            queue.run(step.spec, [_over(buffers, each) if isinstance(each, View) else each for each in step.arguments])


def _over(buffers: Mapping[Hashable, Hashable], view: View) -> View:
    return View(buffers[view.buffer], view.dtype, view.shape, view.strides, view.offset)
