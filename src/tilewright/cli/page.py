"""The content of `explain`'s page. `page.html` lays it out, and escapes every name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, product
from pathlib import Path

import jinja2
import torch

import tilewright as tw
from tilewright.backends.cuda import pipeline
from tilewright.backends.cuda.chips import CHIPS
from tilewright.cli.bench import BUDGET
from tilewright.cli.roofline import Cost, cost_of, time_of
from tilewright.cli.subjects import Subject
from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.report import Report
from tilewright.errors import Span
from tilewright.executor.arguments import Call
from tilewright.executor.executable import Block, View, leaves, value_of
from tilewright.executor.instance import Instance
from tilewright.executor.memory_plan import lifetimes
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.codegen.steps import Launch, Step
from tilewright.graph.engine.engine import Engine
from tilewright.ir.expr import Buffer
from tilewright.layouts.registers import Layout
from tilewright.runtime.launcher import always_irregular, written_by

_STEP_BUDGET = 5  # Milliseconds of timing for each launch of an engine.
_CORNER = 16, 16  # The rows and columns of a fragment that are drawn.


@dataclass(frozen=True)
class Picture:
    """A corner of the fragments `names`: the first thread that holds each element, and in which register."""

    names: list[str]
    layout: Layout
    cells: list[list[tuple[int, int]]]


@dataclass(frozen=True)
class KernelPart:
    """`listing` pairs each stretch of the generated code with the line that it came from."""

    number: int
    report: Report
    pictures: list[Picture]
    listing: list[tuple[Span | None, str]]


@dataclass(frozen=True)
class Row:
    """A step of an engine. `sources` are the rows whose results it reads. Work left to PyTorch has no `kernel`."""

    label: str
    sources: list[int]
    kernel: KernelPart | None = None
    cost: Cost | None = None


@dataclass(frozen=True)
class Placed:
    """An intermediate in the arena, from the first row that touches it to the last."""

    name: str
    offset: int
    bytes: int
    life: range


@dataclass
class Section:
    subject: Subject
    kernels: list[KernelPart] = field(default_factory=list)
    cost: Cost | None = None
    plan: Plan | None = None
    rows: list[Row] = field(default_factory=list)
    time: float | None = None
    placed: list[Placed] = field(default_factory=list)


def _corner(layout: Layout) -> list[list[tuple[int, int]]]:
    holders: dict[tuple[int, ...], tuple[int, int]] = {}
    for thread, register in product(range(layout.thread_count), range(layout.register_count)):
        holders.setdefault((0, 0, *layout.element(thread, register)), (thread, register))
    *leading, rows, columns = (1, 1, *layout.shape)
    return [
        [holders[(*[0] * len(leading), row, column)] for column in range(min(columns, _CORNER[1]))]
        for row in range(min(rows, _CORNER[0]))
    ]


def _kernel_part(kernel: JITKernel, number: int) -> KernelPart:
    module = kernel._builds.module(kernel._target)
    if module is None:
        return KernelPart(number, kernel.report(), [], [(None, kernel.get_kernel_source())])
    names: dict[Layout, list[str]] = {}
    options = kernel._builds.options.for_cuda(CHIPS[module.arch], always_irregular(kernel.program))
    for lowered in pipeline.lower_kernels(kernel.program, options)[1]:
        for buffer, layout in ((each, layout) for each, layout in lowered.layouts.items() if isinstance(each, Buffer)):
            names.setdefault(layout, []).append(buffer.name)
    pictures = [Picture(each, layout, _corner(layout)) for layout, each in names.items()]
    runs = groupby(zip(module.spans, module.source.splitlines(), strict=False), key=lambda pair: pair[0])
    listing = [(span, "\n".join(line for _, line in run)) for span, run in runs]
    return KernelPart(number, kernel.report(), pictures, listing)


def _rows(plan: Plan, inputs: Sequence[torch.Tensor], parts: dict[JITKernel, KernelPart]) -> Iterator[Row]:
    """Runs the steps in order, so that each is timed on what it really gets."""
    instance = plan.instance
    memory = instance.memory([*inputs, *instance.new_results()], plan.residents())
    writers: dict[Block, set[int]] = {}
    steps: Iterator[Step] = leaves(plan.steps.run, plan.sizes)
    for number, (step, action) in enumerate(zip(steps, instance.actions(memory), strict=True)):
        action()
        if isinstance(step, Launch):
            kernel = plan.kernels[step.spec]
            pairs = zip(kernel.program.params, step.arguments, strict=True)
            written = [view for param, view in pairs if isinstance(view, View) and param in written_by(kernel.program)]
            arguments = [*map(memory.argument, step.arguments)]
            label, part = ", ".join(step.operators), parts[kernel]
            cost = cost_of(kernel, arguments, budget=_STEP_BUDGET)
        else:
            written, label, part, cost = list(step.outputs), f"{step.node.name} {step.node.reason}", None, None
        sources = {row for view in step.views if view not in written for row in writers.get(view.block, ())}
        yield Row(label, sorted(sources), part, cost)
        for view in written:
            writers.setdefault(view.block, set()).add(number)


def _placed(instance: Instance) -> list[Placed]:
    lives = lifetimes(task.step for task in instance.tasks)
    offsets = zip(instance.dispatcher.memory_plan.sizes, instance.offsets, strict=True)
    return [Placed(x.name, offset, value_of(x.bytes, instance.sizes), lives[x]) for x, offset in offsets if x in lives]


def _section(subject: Subject, parts: dict[JITKernel, KernelPart]) -> Section:
    def described(kernels: Sequence[JITKernel]) -> list[KernelPart]:
        """Each kernel is described once, where it first appears."""
        new = [kernel for kernel in dict.fromkeys(kernels) if kernel not in parts]
        return [parts.setdefault(kernel, _kernel_part(kernel, len(parts))) for kernel in new]

    function = subject.function
    if not isinstance(function, Engine):
        cost = None if subject.args is None else cost_of(function, subject.args, budget=BUDGET)
        return Section(subject, described([function]), cost)
    call = Call.of(function._signature, subject.args or (), subject.kwargs)
    with torch.inference_mode():
        bound = function._prepare(call)
        plan = bound.entry.plan
        kernels = described([plan.kernels[step.spec] for step in plan.launches])
        with torch.cuda.device_of(torch.empty(0, device=plan.machine.device)):
            rows = list(_rows(plan, plan.executor.conformed(bound.tensors), parts))
    kind = plan.machine.target.kind
    time = None if kind == "sim" else time_of(subject.call, kind, BUDGET)
    return Section(subject, kernels, None, plan, rows, time, _placed(plan.instance))


def page(title: str, subjects: Sequence[Subject]) -> str:
    parts: dict[JITKernel, KernelPart] = {}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    sections = [_section(subject, parts) for subject in subjects]
    return environment.get_template("page.html").render(title=title, version=tw.__version__, sections=sections)
