"""Hands each group to the kernel library, and records the launches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.executor.executable import View as BlockView
from tilewright.graph.codegen.epilogue import make_epilogue
from tilewright.graph.codegen.recorder import Recorder
from tilewright.graph.codegen.steps import ExternStep, Steps
from tilewright.graph.ir import indexing
from tilewright.graph.ir.expression import Expression
from tilewright.graph.ir.nodes import (
    Check,
    ExternCall,
    Graph,
    Joined,
    Map,
    Scatter,
    StridedLayouts,
    TemplateCall,
    Value,
    values_in,
)
from tilewright.graph.passes.groups import Group, RowStatistic
from tilewright.graph.passes.inline import only_moves
from tilewright.graph.passes.layout import in_memory_order
from tilewright.graph.passes.partial_statistics import values_with_statistics
from tilewright.graph.passes.skinny_gemm import SkinnyGemm
from tilewright.ir.expr import Expr
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.core.partial_statistics import PartialStatistics
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.core.view import View
from tilewright.kernels.elementwise.assertions import Assertion, run_assertions
from tilewright.kernels.elementwise.channels_last import ChannelsLast
from tilewright.kernels.elementwise.pointwise import run_copy, run_pointwise
from tilewright.kernels.reduction.rowwise import Statistic, run_reduction


def lower(graph: Graph, groups: Sequence[Group], layouts: StridedLayouts, recorder: Recorder) -> Steps:
    """Work that depends only on constants goes to the setup. None that reads a weight may, as it could go stale."""
    return _Lowering(graph, groups, layouts, recorder).run()


def _rearranged_weights(graph: Graph) -> Iterator[Value]:
    """The weights that are copied into another layout, because a kernel cannot read them where they lie."""
    for node in graph.nodes:
        is_operand = isinstance(node, Map) and node.constraint in ("matrix", "rows") and only_moves(node.body)
        if (isinstance(node, TemplateCall) and isinstance(node.template, ChannelsLast)) or (
            is_operand and graph.weights.keys() >= set(node.inputs)
        ):
            yield from node.inputs


def _statistic(found: RowStatistic, value: Expression, position: Expression | None = None) -> Statistic:
    statistic = Statistic(found.combiner, value, found.round, value.body.dtype.as_torch())
    return replace(statistic, position=position, index=position.body.dtype.as_torch()) if position else statistic


def _stored_by_anchors(group: Group) -> list[Value]:
    return [value for anchor in group.anchors for value in anchor.outputs if value not in group.members]


class _Lowering:
    def __init__(self, graph: Graph, groups: Sequence[Group], layouts: StridedLayouts, recorder: Recorder) -> None:
        self.graph, self.layouts, self.queue = graph, layouts, recorder
        self.tensors: dict[Value, View] = {}
        self.fixed = set(graph.constants)
        # The last group to read each value. Going backwards, a member is stored only if something is known to read it.
        self.last_reader: dict[Value, Group | None] = dict.fromkeys((*graph.results, *graph.updates.values()))
        self.groups: list[tuple[Group, set[Value]]] = []
        for group in reversed(groups):
            if group.members and self.last_reader.keys().isdisjoint([*group.members, *_stored_by_anchors(group)]):
                continue
            read = {layouts[value].owner for value in self._inputs(group)}
            self.groups.append((group, read))
            self.last_reader.update({value: group for value in read if value not in self.last_reader})
        self.groups.reverse()
        self.with_statistics = values_with_statistics([group for group, _ in self.groups], layouts)
        self.images = {
            value: node.operands[0].sizes[0] for node, values in self.with_statistics.items() for value in values
        }
        self.partials_of: dict[Value, PartialStatistics] = {}
        # What is written into another value's memory, as a result is into the caller's, must be written by every call.
        self.outer = {*graph.results, *graph.updates.values()}
        for node in graph.nodes:
            if isinstance(node, Joined):
                for part, offset in node.parts.items():
                    self.tensors[part] = self.tensor(node.output).as_strided(part.sizes, layouts[part].strides, offset)
                self.outer.update(node.parts)

    def _stores(self, group: Group) -> dict[Value, tuple[Sequence[Expr], Expr]]:
        return {value: (each.index, each.value) for value, each in group.members.items() if value in self.last_reader}

    def _inputs(self, group: Group) -> list[Value]:
        bodies = [*(body for _, body in self._stores(group).values()), *(each.terms[0] for each in group.statistics)]
        return [*(value for anchor in group.anchors for value in anchor.inputs), *values_in(*bodies)]

    def tensor(self, value: Value) -> View:
        if value not in self.tensors:
            layout = self.layouts[value]
            if layout.owner is value:
                self.tensors[value] = self.queue.allocate(value.name, value.sizes, layout.strides, value.stored)
            else:
                self.tensors[value] = self.tensor(layout.owner).as_strided(value.sizes, layout.strides, layout.offset)
        return self.tensors[value]

    def _view(self, value: Value) -> BlockView:
        return self.queue.view(self.tensor(value))

    def run(self) -> Steps:
        graph, steps, view = self.graph, Steps(), self._view
        for group, read in self.groups:
            written = {*self._stores(group), *_stored_by_anchors(group)}
            is_ours = not any(isinstance(anchor, ExternCall | Scatter | SkinnyGemm) for anchor in group.anchors)
            is_ours &= not any(isinstance(anchor, TemplateCall) and anchor.mutations for anchor in group.anchors)
            if is_setup := is_ours and written.isdisjoint(self.outer) and read <= self.fixed:
                self.fixed |= written
            self.queue.steps = steps.setup if is_setup else steps.run
            self.queue.operators = tuple(dict.fromkeys(group.names))
            if not written or any(value.elements for value in written):
                self._emit(group)
        self.queue.steps, self.queue.operators = steps.run, ("update",)
        for target, value in graph.updates.items():
            if self.tensor(value) is not self.tensor(target):
                run_copy(self.queue, self.tensor(value), self.tensor(target))
        steps.inputs, steps.results = list(map(view, graph.inputs)), list(map(view, graph.results))
        state = graph.weights | graph.constants
        steps.given = {view(value).block: tensor for value, tensor in state.items() if value in self.tensors}
        steps.derived = [value.name for value in _rearranged_weights(graph)]
        steps.updated = {view(value).block for value in graph.updates}
        return steps

    def _epilogue(self, group: Group, others: Sequence[Expr] = ()) -> tuple[Epilogue, list[Expression]]:
        return make_epilogue(group.order, self._stores(group), others, self.layouts, self.tensor)

    def _emit(self, group: Group) -> None:
        queue, tensor = self.queue, self.tensor
        match group.anchors:
            case [] if group.statistics:
                epilogue, functions = self._epilogue(group, [x for each in group.statistics for x in each.terms])
                terms = iter(functions)
                statistics = [_statistic(each, *(next(terms) for _ in each.terms)) for each in group.statistics]
                run_reduction(queue, epilogue, statistics, group.columns)
            case []:
                run_pointwise(queue, self._epilogue(group)[0])
            case [TemplateCall() as call, *_]:
                self._call(call, group)
            case [Scatter() as scatter]:
                self._scatter(scatter, group)
            case [SkinnyGemm() as skinny]:
                for scatter in skinny.scatters:
                    self._start_from_base(scatter, group)
                skinny.emit(queue, self.layouts, tensor, self.graph.weights.keys() - self.graph.updates.keys())
            case [Check(), *_]:
                run_assertions(queue, [self._assertion(each) for each in group.anchors if isinstance(each, Check)])
            case [ExternCall() as extern]:
                inputs, outputs = (
                    tuple(queue.view(tensor(v)) for v in part) for part in (extern.inputs, extern.outputs)
                )
                queue.steps.append(ExternStep(extern, inputs, outputs))

    def _assertion(self, node: Check) -> Assertion:
        order = in_memory_order(indexing.variables(indexing.axes(node.domain)), node.body, self.layouts)
        epilogue, (condition,) = make_epilogue(order, {}, (node.body,), self.layouts, self.tensor)
        return Assertion(epilogue, condition, node.message)

    def _call(self, node: TemplateCall, group: Group) -> None:
        operands = [*node.operands, *(each.inputs[1] for each in group.anchors[1:])]
        for output, old in node.mutations.items():
            others = [each for each in self._inputs(group) if self.layouts[each].owner is self.layouts[old].owner]
            self._start_from(old, output, group, is_read=len(others) > 1)
            operands[operands.index(old)] = output
        stored = list(self._stores(group))
        arguments = Arguments(
            [self.tensor(each) for each in operands],
            [self._epilogue(group)[0]] if group.members else [],
            [self.tensor(value) for value, result in node.results.items() if result.epilogue is None],
            with_statistics={k: self.images[value] for k, value in enumerate(stored) if value in self.images},
            partials=dict(enumerate(self.partials_of[value] for value in self.with_statistics.get(node, ()))),
        )
        node.template.run(self.queue, arguments)
        self.partials_of |= {stored[k]: arguments.partials[k] for k in arguments.with_statistics}

    def _start_from_base(self, node: Scatter, group: Group) -> None:
        is_read = self.layouts[node.base].owner in values_in(node.body, *node.index)
        self._start_from(node.base, node.output, group, is_read=is_read)

    def _start_from(self, old: Value, new: Value, group: Group, *, is_read: bool) -> None:
        """Gives `new` the contents of `old`. `is_read` says that the kernel also reads the old ones."""
        base = self.layouts[old].owner
        if not is_read and self._may_overwrite(base, group):
            self.tensors[new] = self.tensor(base)
            self.queue.forget(self.tensor(base))
        else:
            run_copy(self.queue, self.tensor(base), self.tensor(new))

    def _scatter(self, node: Scatter, group: Group) -> None:
        self._start_from_base(node, group)
        order = indexing.variables(indexing.axes(node.extents))
        epilogue, (value, *index) = make_epilogue(order, {}, (node.body, *node.index), self.layouts, self.tensor)
        run_pointwise(self.queue, epilogue, (self.tensor(node.output), index, value))

    def _may_overwrite(self, base: Value, group: Group) -> bool:
        """Whether nothing will miss the old contents. The caller's tensors change only if the module changes them."""
        if self.last_reader[base] is not group or base in self.fixed:
            return False
        return base in self.graph.updates or base not in self.graph.strides
