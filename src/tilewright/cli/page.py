"""The content of `explain`'s page. `page.html` lays it out, and escapes every name."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, product
from pathlib import Path

import jinja2
import torch

import tilewright as tw
from tilewright.backends.cuda import pipeline
from tilewright.backends.cuda.chips import CHIPS
from tilewright.cli.bench import BUDGET, times_of
from tilewright.cli.roofline import Cost, cost_of
from tilewright.cli.runs import Row, Run, runs_of
from tilewright.cli.subjects import Subject
from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.report import Report
from tilewright.errors import Span
from tilewright.executor.executable import value_of
from tilewright.executor.instance import Instance
from tilewright.executor.memory_plan import lifetimes
from tilewright.ir.expr import Buffer
from tilewright.layouts.registers import Layout
from tilewright.runtime.launcher import always_irregular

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
class Placed:
    """An intermediate in the arena, from the first row that touches it to the last."""

    name: str
    offset: int
    bytes: int
    life: range


@dataclass(frozen=True)
class PlanPart:
    run: Run
    rows: list[Row]
    placed: list[Placed]

    @property
    def slowest_first(self) -> list[Row]:
        return sorted(self.rows, key=lambda row: -(row.time or 0))


@dataclass
class Section:
    """A kernel has a `cost`. Anything else has `plans` and times; its kernels have `shares` of the time `launched`."""

    subject: Subject
    kernels: list[KernelPart]
    cost: Cost | None = None
    plans: list[PlanPart] = field(default_factory=list)
    time: float | None = None
    in_pytorch: float | None = None
    launched: float = 0
    shares: dict[int, float] = field(default_factory=dict)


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
    pictures = [Picture([*dict.fromkeys(each)], layout, _corner(layout)) for layout, each in names.items()]
    runs = groupby(zip(module.spans, module.source.splitlines(), strict=False), key=lambda pair: pair[0])
    listing = [(span, "\n".join(line for _, line in run)) for span, run in runs]
    return KernelPart(number, kernel.report(), pictures, listing)


def _placed(instance: Instance) -> list[Placed]:
    lives = lifetimes(task.step for task in instance.tasks)
    offsets = zip(instance.dispatcher.memory_plan.sizes, instance.offsets, strict=True)
    return [Placed(x.name, offset, value_of(x.bytes, instance.sizes), lives[x]) for x, offset in offsets if x in lives]


def _section(subject: Subject, parts: dict[JITKernel, KernelPart]) -> Section:
    def described(kernels: Sequence[JITKernel]) -> list[KernelPart]:
        """Each kernel is described once, where it first appears."""
        new = [kernel for kernel in dict.fromkeys(kernels) if kernel not in parts]
        return [parts.setdefault(kernel, _kernel_part(kernel, len(parts))) for kernel in new]

    if (kernel := subject.kernel) is not None:
        return Section(subject, described([kernel]), subject.call and cost_of(kernel, subject.arguments, budget=BUDGET))
    assert subject.call is not None
    plans = []
    for run in runs_of(subject.call):
        with torch.inference_mode(), torch.cuda.device_of(torch.empty(0, device=run.plan.machine.device)):
            plans.append(PlanPart(run, list(run.rows()), _placed(run.instance)))
    kernels = described([row.kernel for plan in plans for row in plan.rows if row.kernel])
    if subject.target == "sim":
        return Section(subject, kernels, None, plans)
    spent: dict[int | None, float] = defaultdict(float)
    for row, count in ((row, plan.run.count) for plan in plans for row in plan.rows):
        spent[parts[row.kernel].number if row.kernel else None] += (row.time or 0) * count
    launched = sum(spent.values())
    shares = {part.number: spent[part.number] / launched for part in kernels}
    kernels.sort(key=lambda part: -shares[part.number])
    return Section(subject, kernels, None, plans, *times_of(subject), launched, shares)


def page(title: str, subjects: Sequence[Subject], *, slowest_first: bool = False) -> str:
    parts: dict[JITKernel, KernelPart] = {}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    sections = [_section(subject, parts) for subject in subjects]
    content = {"sections": sections, "parts": parts, "slowest_first": slowest_first}
    return environment.get_template("page.html").render(title=title, version=tw.__version__, **content)
