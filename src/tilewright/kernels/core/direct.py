"""Runs a template at once, on real tensors. Working out its launches takes far longer than making them, so it is done
once for each form of the arguments."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tilewright.ir.size import Size
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import KernelSpec, Queue
from tilewright.kernels.core.template import Arguments, Template
from tilewright.kernels.core.view import View

MOST_FORMS = 256


class _Script(Queue):
    """Notes what is asked of it, over buffers that are numbers: the arguments' first, and then the scratch tensors'."""

    def __init__(self, machine: Machine, buffers: Sequence[Hashable]) -> None:
        super().__init__(machine, generic=True)
        self.scratch: list[View] = []
        self.launches: list[tuple[KernelSpec, list[View | Size]]] = []
        self.numbers = {id(buffer): number for number, buffer in enumerate(buffers)}
        self._given = len(buffers)

    def empty(self, shape: Sequence[Size], dtype: torch.dtype) -> View:
        self.scratch.append(view := View.of(torch.empty(tuple(shape), dtype=dtype, device="meta")))  # type: ignore[arg-type]
        self.numbers[id(view.buffer)] = self._given + len(self.scratch) - 1
        return view

    def run(self, spec: KernelSpec, arguments: Sequence[View | Size]) -> None:
        numbered = [replace(x, buffer=self.numbers[id(x.buffer)]) if isinstance(x, View) else x for x in arguments]
        self.launches.append((spec, numbered))


_scripts: OrderedDict[Hashable, _Script] = OrderedDict()


def run_directly(template: Template[Any], queue: Queue, arguments: Arguments) -> None:
    """For arguments with no prologue, scatter or reduction."""
    machine, epilogues = queue.machine, arguments.epilogues
    views = [*arguments.operands, *arguments.outputs]
    views += [view for each in epilogues for view in (*each.outputs, *each.operands, *each.tables)]
    buffers, first = [view.buffer for view in views], dict[int, int]()
    forms = [(x.dtype, x.shape, x.strides, x.offset, first.setdefault(id(x.buffer), k)) for k, x in enumerate(views)]
    fused = [(each.functions, each.shape, each.counted, len(each.operands), len(each.tables)) for each in epilogues]
    precision = machine.allows_tf32(), machine.allows_tf32(convolution=True)
    key = template, machine, precision, len(arguments.operands), *fused, *forms
    if (script := _scripts.get(key)) is None:
        template.run(script := _Script(machine, buffers), arguments)
        _scripts[key] = script
        if len(_scripts) > MOST_FORMS:
            _scripts.popitem(last=False)
    buffers += [queue.empty(each.shape, each.dtype).buffer for each in script.scratch]
    for spec, given in script.launches:
        queue.run(spec, [_over(buffers, each) if isinstance(each, View) else each for each in given])


def _over(buffers: Any, view: View) -> View:
    return View(buffers[view.buffer], view.dtype, view.shape, view.strides, view.offset)
