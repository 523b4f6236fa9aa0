"""Hands each group to the kernel library, and records the launches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, takewhile

from tilewright.backends.cuda.chips import Feature
from tilewright.executor.executable import Choice
from tilewright.executor.executable import View as BlockView
from tilewright.graph.codegen.epilogue import make_epilogue
from tilewright.graph.codegen.recorder import Recorder
from tilewright.graph.codegen.shares import shares_of_time
from tilewright.graph.codegen.steps import ExternStep, Launch, Step, Steps
from tilewright.graph.ir import indexing
from tilewright.graph.ir.expression import Expression, OfColumn
from tilewright.graph.ir.nodes import (
    Check,
    ExternCall,
    Graph,
    Joined,
    Map,
    Operator,
    Pairs,
    Scatter,
    TemplateCall,
    Value,
    overwritten,
)
from tilewright.graph.passes.groups import Group
from tilewright.graph.passes.inline import only_moves
from tilewright.graph.passes.layout import in_memory_order
from tilewright.graph.passes.multi_tensor import FEWEST_TENSORS
from tilewright.graph.passes.row_norms import row_element
from tilewright.ir.expr import Expr, const
from tilewright.ir.size import constant
from tilewright.kernels.core.combiners import CombinerName, Statistic
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.core.epilogue import Scatter as ScatterStore
from tilewright.kernels.core.partial_reductions import PartialReduction, PartialStates
from tilewright.kernels.core.row_norms import Rows
from tilewright.kernels.core.template import Arguments, Prologue
from tilewright.kernels.core.view import View
from tilewright.kernels.elementwise.assertions import Assertion, run_assertions
from tilewright.kernels.elementwise.multi_tensor import is_flat, run_multi_tensor
from tilewright.kernels.elementwise.pointwise import copying, run_copy, run_pointwise
from tilewright.kernels.reduction.column_sums import run_with_column_sums
from tilewright.kernels.reduction.rowwise import run_reduction, run_sibling_reductions

FEWEST_PRELOADING = 16  # Launches.


def lower(graph: Graph, groups: Sequence[Group], recorder: Recorder) -> Steps:
    """Work that depends only on constants goes to the setup. None that reads a weight or a size may."""
    return _Lowering(graph, groups, recorder).run()


def _rearranged_weights(graph: Graph) -> Iterator[Value]:
    """The weights that are copied into another layout, because a kernel cannot read them where they lie."""
    for node in graph.nodes:
        is_operand = isinstance(node, Map) and node.constraint in ("matrix", "rows") and only_moves(node.body)
        is_copy = is_operand or (isinstance(node, TemplateCall) and node.template.only_moves)
        if is_copy and graph.weights.keys() >= set(node.inputs):
            yield from node.inputs


def _has_symbols(step: Step | Choice[Step]) -> bool:
    if not isinstance(step, Launch):
        return True
    sizes = (size for view in step.views for size in (*view.shape, *view.strides, view.offset, view.block.bytes))
    return any(isinstance(each, Expr) for each in (*step.arguments, *sizes))


def _statistic(combiner: CombinerName, round: int, value: Expression, position: Expression | None = None) -> Statistic:
    statistic = Statistic(combiner, value, round, value.body.dtype.as_torch())
    return replace(statistic, position=position, index=position.body.dtype.as_torch()) if position else statistic


def _layer_of(group: Group) -> str:
    """That which holds all of its anchors' work, or else that of its last operator."""
    names = [value.name for anchor in group.anchors for value in anchor.outputs] or group.names[-1:]
    paths = [name.layer.split(".") for name in names if isinstance(name, Operator)]
    return ".".join(parts[0] for parts in takewhile(lambda parts: len({*parts}) == 1, zip(*paths, strict=False)))


class _Lowering:
    def __init__(self, graph: Graph, groups: Sequence[Group], recorder: Recorder) -> None:
        layouts = graph.layouts
        self.graph, self.layouts, self.queue = graph, layouts, recorder
        self.tensors: dict[Value, View] = {}
        self.fixed = set(graph.constants)
        # The last group to read each value. Going backwards, a member is stored only if something is known to read it.
        self.last_reader: dict[Value, Group | None] = dict.fromkeys(graph.wanted)
        self.groups: list[tuple[Group, set[Value]]] = []
        for group in reversed(groups):
            if (group.members or group.scatters) and self.last_reader.keys().isdisjoint(group.outputs):
                continue
            read = {layouts[value].owner for value in self._inputs(group)}.union(group.merges)
            self.groups.append((group, read))
            self.last_reader.update({value: group for value in read if value not in self.last_reader})
        self.groups.reverse()
        recorder.preloads = len(self.groups) >= FEWEST_PRELOADING and recorder.machine.has(Feature.DEPENDENT_LAUNCH)
        self.times = {group: time for time, (group, _) in enumerate(self.groups)}
        may_fail = (group for group in self.times if any(isinstance(x, Check | ExternCall) for x in group.anchors))
        self.last_failure = max(map(self.times.__getitem__, may_fail), default=-1)
        self.targets = {value: target for target, value in graph.updates.items()}
        self.readers: dict[Value, dict[Group, Group]] = {}  # Of what is updated: each group, or part of a batch.
        for group, read in self.groups if graph.updates else ():
            is_batch = group.further_epilogues and not group.anchors
            for each in group.epilogues if is_batch else [group]:
                own = {layouts[x].owner for x in each.reads(self.last_reader)} if is_batch else read
                for value in own & graph.updates.keys():
                    self.readers.setdefault(value, {})[each] = group
        self.shares = shares_of_time([group for group, _ in self.groups])
        self.reductions: dict[Value, PartialReduction] = {}
        # What is written into another value's memory, as a result is into the caller's, must be written by every call.
        self.outer = set(graph.wanted)
        # So must a fill that is then overwritten, which is quicker to repeat than to copy.
        olds = {layouts[old].owner for group, _ in self.groups for old in self._overwritten(group).values()}
        self.outer.update(x for group, read in self.groups if not read for x in olds.intersection(group.outputs))
        for node in graph.nodes:
            if isinstance(node, Joined):
                whole = self.tensor(node.output)
                whole = whole.view_as_real() if whole.dtype.is_complex else whole
                for part, offset in node.parts.items():
                    self.tensors[part] = whole.as_strided(part.sizes, layouts[part].strides, offset)
                self.outer.update(node.parts)
            elif isinstance(node, Pairs):
                self.tensors[node.output] = self.tensor(node.source).view_as_real()

    def _stores(self, group: Group) -> dict[Value, tuple[Sequence[Expr], Expr]]:
        return {value: (each.index, each.value) for value, each in group.members.items() if value in self.last_reader}

    def _scatters(self, group: Group) -> list[Scatter]:
        return [each for each in group.scatters if each.output in self.last_reader]

    def _overwritten(self, group: Group) -> dict[Value, Value]:
        """For each output that starts out as another value, that value."""
        nodes = *(x for each in group.epilogues for x in self._scatters(each)), *group.anchors
        return {new: old for node in nodes for new, old in overwritten(node).items() if old}

    def _inputs(self, group: Group) -> list[Value]:
        """A value that the kernel both overwrites and reads is there twice."""
        return [
            *(x for anchor in group.anchors for k, x in enumerate(anchor.inputs) if k not in group.prologues),
            *(value for each in group.prologues.values() for value in each.reads(each.members)),
            *(value for each in group.epilogues for value in each.reads(self.last_reader)),
            *(x.base for each in group.epilogues for x in self._scatters(each) if x.base),
        ]

    def tensor(self, value: Value) -> View:
        if value not in self.tensors:
            layout = self.layouts[value]
            if layout.owner is value:
                view = self.queue.allocate(value.name, value.sizes, layout.strides, value.stored)
                self.tensors[value] = replace(view, is_weight=self.graph.is_weight(value))
            else:
                owner = self.tensor(layout.owner)
                self.tensors[value] = owner.as_strided(value.sizes, layout.strides, owner.offset + layout.offset)
        return self.tensors[value]

    def _view(self, value: Value) -> BlockView:
        return self.queue.view(self.tensor(value))

    def run(self) -> Steps:
        graph, steps, view = self.graph, Steps(), self._view
        for group, read in self.groups:
            written = {value for value in group.outputs if value in self.last_reader}
            is_setup = not group.has_effects and written.isdisjoint(self.outer) and read <= self.fixed
            self.queue.steps, count = steps.setup if is_setup else steps.run, len(steps.setup)
            self.queue.operators, self.queue.layer = tuple(dict.fromkeys(map(str, group.names))), _layer_of(group)
            if not (outputs := group.outputs) or any(value.elements for value in outputs):
                self._emit(group)
            if any(map(_has_symbols, steps.setup[count:])):
                steps.run += steps.setup[count:]
                del steps.setup[count:]
            elif is_setup:
                self.fixed |= written
        self.queue.steps, self.queue.operators, self.queue.layer = steps.run, ("update",), ""
        copies = [(self.tensor(value), self.tensor(target)) for target, value in graph.updates.items()]
        copies = [(source, destination) for source, destination in copies if source is not destination]
        if len(copies) >= FEWEST_TENSORS:
            run_multi_tensor(self.queue, [copying(*each) for each in copies if each[0].numel() != 0])
        else:
            for source, destination in copies:
                run_copy(self.queue, source, destination)
        steps.inputs, steps.results = list(map(view, graph.inputs)), list(map(view, graph.results))
        state = graph.weights | graph.constants
        steps.given = {view(value).block: tensor for value, tensor in state.items() if value in self.tensors}
        steps.derived = [value.name for value in _rearranged_weights(graph)]
        steps.updated = {view(value).block for value in graph.updates}
        return steps

    def _epilogue(
        self, group: Group, element: Expr | None = None
    ) -> tuple[Epilogue, list[Statistic], list[Expression]]:
        """With the group's statistics, and any `element` as a function of the same point."""
        scatters = self._scatters(group)
        partials = {states: each for states, each in group.partials.items() if states in self.last_reader}
        others = [
            # A statistic whose states are merged has its terms evaluated elsewhere, so here only their types count.
            *(const(0, x.dtype) if group.merges else x for each in group.statistics for x in each.terms),
            *(x for each in partials.values() for x in each.terms),
            *(x for each in scatters for x in each.expressions),
        ]
        others += [row_element(group, group.sequel.source)] if group.sequel else []
        others += [] if element is None else [element]
        epilogue, found = make_epilogue(group.order, self._stores(group), others, self.layouts, self.tensor)
        functions = iter(found)
        statistics = [_statistic(x.combiner, x.round, *islice(functions, len(x.terms))) for x in group.statistics]
        for states, partial in partials.items():
            statistic = _statistic(partial.combiner, 0, *islice(functions, len(partial.terms)))
            self.reductions[states] = PartialReduction(statistic, partial.axis, partial.stored, partial.segments)
        reductions = tuple(self.reductions[states] for states in partials)
        stores = []
        for each in scatters:
            for index, _ in each.writes:
                value, *where = islice(functions, 1 + len(index))
                stores.append(ScatterStore(self.tensor(each.output), tuple(where), value))
        if sequel := group.sequel:
            later, of_rows, _ = self._epilogue(sequel.group)
            columns = tuple(map(OfColumn.of, sequel.columns))
            rows = Rows(constant(sequel.group.columns), next(functions), tuple(of_rows), columns)
            epilogue = replace(epilogue, sequel=(rows, later))
        return replace(epilogue, scatters=tuple(stores), reductions=reductions), statistics, list(functions)

    def _prologue(self, group: Group, operand: Value) -> Prologue:
        elementwise, statistics, [element] = self._epilogue(group, group.members[self.layouts[operand].owner].value)
        return Prologue(elementwise, tuple(statistics), element)

    def _emit(self, group: Group) -> None:
        queue, tensor = self.queue, self.tensor
        for new, old in self._overwritten(group).items():
            self._start_from(self.layouts[old].owner, new, group)
        match group.anchors:
            case [] if not self.last_reader.keys().isdisjoint(group.partials):
                run_with_column_sums(queue, *self._epilogue(group)[:2], constant(group.columns))
            case [] if group.statistics and group.further_epilogues:
                run_sibling_reductions(queue, [self._epilogue(each)[:2] for each in group.epilogues], group.columns)
            case [] if group.statistics:
                epilogue, statistics, _ = self._epilogue(group)
                rows = indexing.elements(group.order[: len(group.order) - len(group.column_axes)])
                run_reduction(
                    queue, epilogue, statistics, group.columns, [x.of_rows(rows) for x in self._merged(group)]
                )
            case [] if group.further_epilogues:
                run_multi_tensor(queue, [self._in_place(each, group) for each in group.epilogues if self._stores(each)])
            case []:
                run_pointwise(queue, self._epilogue(group)[0])
            case [TemplateCall() as call]:
                self._call(call, group)
            case [Check(), *_]:
                run_assertions(queue, [self._assertion(each) for each in group.anchors if isinstance(each, Check)])
            case [ExternCall() as extern]:
                inputs, outputs = (
                    tuple(queue.view(tensor(v)) for v in part) for part in (extern.inputs, extern.outputs)
                )
                queue.steps.append(ExternStep(extern, inputs, outputs))

    def _in_place(self, own: Group, batch: Group) -> Epilogue:
        """One epilogue of a batch. It writes an update over the old elements if nothing else will read those."""
        epilogue = self._epilogue(own)[0]
        if not is_flat(epilogue) or self.times[batch] < self.last_failure:
            return epilogue
        outputs = list(epilogue.outputs)
        for number, value in enumerate(self._stores(own)):
            if (target := self.targets.get(value)) is None:
                continue
            old, new, readers = self.tensor(target), outputs[number], self.readers.get(target, {})
            is_last = all(each is own or self.times[whole] < self.times[batch] for each, whole in readers.items())
            read = {(each.offset, each.strides) for each in epilogue.operands if each.buffer is old.buffer}
            if is_last and old.strides == self.tensor(value).strides and read <= {(old.offset, new.strides)}:
                outputs[number], self.tensors[value] = old.as_strided(new.shape, new.strides), old
                self.queue.forget(old)
        return replace(epilogue, outputs=tuple(outputs))

    def _assertion(self, node: Check) -> Assertion:
        order = in_memory_order(indexing.variables(indexing.axes(node.domain)), node.body, self.layouts)
        epilogue, (condition,) = make_epilogue(order, {}, (node.body,), self.layouts, self.tensor)
        return Assertion(epilogue, condition, node.message)

    def _call(self, node: TemplateCall, group: Group) -> None:
        mutated = iter(node.mutations)
        operands = [
            next(mutated) if needs.is_mutated else x for x, needs in zip(node.operands, node.needs, strict=True)
        ]
        arguments = Arguments(
            [self.tensor(each) for each in operands],
            [self._epilogue(each)[0] for each in group.epilogues if each.members],
            [self.tensor(value) for value, result in node.results.items() if result.epilogue is None],
            {number: self._prologue(each, operands[number]) for number, each in group.prologues.items()},
            self._merged(group),
            self.shares[group],
        )
        node.template.run(self.queue, arguments)

    def _merged(self, group: Group) -> list[PartialStates]:
        return [self.reductions[each].states for each in group.merges]

    def _start_from(self, old: Value, new: Value, group: Group) -> None:
        """Gives `new` the contents of `old`: its very memory, if nothing will miss them.

        The caller's tensors change only if the module changes them.
        """
        uses = sum(self.layouts[each].owner is old for each in self._inputs(group))
        is_finished = self.last_reader[old] is group and uses == 1 and old not in self.fixed
        if is_finished and (old in self.graph.updates or old not in self.graph.strides):
            self.tensors[new] = self.tensor(old)
            self.queue.forget(self.tensor(old))
        else:
            run_copy(self.queue, self.tensor(old), self.tensor(new))
