"""Hands each group to the kernel library, and records the launches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tilewright.executor.executable import View
from tilewright.graph.codegen.epilogue import Expression, make_epilogue
from tilewright.graph.codegen.recorder import Recorder
from tilewright.graph.codegen.steps import ExternStep, Steps
from tilewright.graph.ir import indexing
from tilewright.graph.ir.nodes import (
    Attention,
    Check,
    ExternCall,
    Graph,
    Joined,
    Map,
    Matmul,
    Moments,
    Scatter,
    StridedLayouts,
    Value,
    values_in,
)
from tilewright.graph.passes.groups import Group, RowStatistic
from tilewright.graph.passes.horizontal_fusion import GroupedGemm
from tilewright.graph.passes.inline import only_moves
from tilewright.graph.passes.layout import in_memory_order
from tilewright.graph.passes.partial_statistics import values_with_statistics
from tilewright.graph.passes.skinny_gemm import SkinnyGemm
from tilewright.graph.passes.weight_layout import ChannelsLast
from tilewright.ir.expr import Expr
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.core.partial_statistics import PartialStatistics
from tilewright.kernels.elementwise.assertions import Assertion, run_assertions
from tilewright.kernels.elementwise.pointwise import run_copy, run_pointwise
from tilewright.kernels.flash_attention.forward import run_attention
from tilewright.kernels.gemm.dense import run_gemm
from tilewright.kernels.gemm.grouped import run_grouped_gemm
from tilewright.kernels.reduction.moments import run_moments
from tilewright.kernels.reduction.rowwise import Statistic, run_reduction


def lower(graph: Graph, groups: Sequence[Group], layouts: StridedLayouts, recorder: Recorder) -> Steps:
    """Work that depends only on constants goes to the setup. None that reads a weight may, as it could go stale."""
    return _Lowering(graph, groups, layouts, recorder).run()


def _rearranged_weights(graph: Graph) -> Iterator[Value]:
    """The weights that are copied into another layout, because a kernel cannot read them where they lie."""
    for node in graph.nodes:
        is_operand = isinstance(node, Map) and node.constraint in ("matrix", "rows") and only_moves(node.body)
        if isinstance(node, ChannelsLast) or (is_operand and graph.weights.keys() >= set(node.inputs)):
            yield from node.inputs


def _statistic(found: RowStatistic, value: Expression, position: Expression | None = None) -> Statistic:
    statistic = Statistic(found.combiner, value, found.round, value.body.dtype.as_torch())
    return replace(statistic, position=position, index=position.body.dtype.as_torch()) if position else statistic


class _Lowering:
    def __init__(self, graph: Graph, groups: Sequence[Group], layouts: StridedLayouts, recorder: Recorder) -> None:
        self.graph, self.layouts, self.queue = graph, layouts, recorder
        self.tensors: dict[Value, Tensor] = {}
        self.fixed = set(graph.constants)
        # The last group to read each value. Going backwards, a member is stored only if something is known to read it.
        self.last_reader: dict[Value, Group | None] = dict.fromkeys((*graph.results, *graph.updates.values()))
        self.groups: list[tuple[Group, set[Value]]] = []
        for group in reversed(groups):
            if group.members and self.last_reader.keys().isdisjoint(group.members):
                continue
            read = {layouts[value].owner for value in self._inputs(group)}
            self.groups.append((group, read))
            self.last_reader.update({value: group for value in read if value not in self.last_reader})
        self.groups.reverse()
        self.with_statistics = values_with_statistics([group for group, _ in self.groups], layouts)
        self.images = {value: node.image.sizes[0] for node, values in self.with_statistics.items() for value in values}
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

    def tensor(self, value: Value) -> Tensor:
        if value not in self.tensors:
            layout = self.layouts[value]
            if layout.owner is value:
                self.tensors[value] = self.queue.allocate(value.name, value.sizes, layout.strides, value.stored)
            else:
                self.tensors[value] = self.tensor(layout.owner).as_strided(value.sizes, layout.strides, layout.offset)
        return self.tensors[value]

    def _view(self, value: Value) -> View:
        return self.queue.view(self.tensor(value))

    def run(self) -> Steps:
        graph, steps, view = self.graph, Steps(), self._view
        for group, read in self.groups:
            written = set(self._stores(group)) if group.members else set(group.anchors[0].outputs)
            is_ours = not any(isinstance(anchor, ExternCall | Scatter | SkinnyGemm) for anchor in group.anchors)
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
            case [Matmul() as first, *_]:
                self._multiply(first, group)
            case [Attention() as node]:
                scores = (*node.query.sizes[:3], node.key.sizes[2])
                bias, mask = (tensor(each).expand(scores) if each else None for each in (node.bias, node.mask))
                operands = tensor(node.query), tensor(node.key), tensor(node.value)
                seed = tensor(node.seed) if node.seed else None
                run_attention(queue, *operands, node.scoring, self._epilogue(group)[0], bias=bias, mask=mask, seed=seed)
            case [Moments() as moments]:
                partials_of = [self.partials_of[value] for value in self.with_statistics.get(moments, ())]
                run_moments(
                    queue, tensor(moments.image), moments.groups, moments.eps, tensor(moments.output), partials_of
                )
            case [GroupedGemm() as grouped]:
                run_grouped_gemm(
                    queue, tensor(grouped.left), list(map(tensor, grouped.weights)), tensor(grouped.output)
                )
            case [ChannelsLast() as copies]:
                copies.emit(queue, tensor)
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

    def _multiply(self, first: Matmul, group: Group) -> None:
        left = self.tensor(first.left)
        rights = [self.tensor(each.right).mT for each in group.anchors if isinstance(each, Matmul)]
        # Two 16-bit operands that were both widened multiply exactly as they are.
        are_narrow = left.dtype.is_floating_point and left.itemsize == 2 and left.dtype == rights[0].dtype
        dtype = left.dtype if are_narrow and first.left.stored == torch.float32 else first.left.stored
        stored = list(self._stores(group))
        with_statistics = {k: self.images[value] for k, value in enumerate(stored) if value in self.images}
        partials_of = run_gemm(self.queue, left, rights, self._epilogue(group)[0], dtype, first.window, with_statistics)
        self.partials_of |= {stored[k]: partials for k, partials in partials_of.items()}

    def _start_from_base(self, node: Scatter, group: Group) -> None:
        base = self.layouts[node.base].owner
        if self._may_overwrite(base, node, group):
            self.tensors[node.output] = self.tensor(base)
            self.queue.forget(self.tensor(base))
        else:
            run_copy(self.queue, self.tensor(base), self.tensor(node.output))

    def _scatter(self, node: Scatter, group: Group) -> None:
        self._start_from_base(node, group)
        order = indexing.variables(indexing.axes(node.extents))
        epilogue, (value, *index) = make_epilogue(order, {}, (node.body, *node.index), self.layouts, self.tensor)
        run_pointwise(self.queue, epilogue, (self.tensor(node.output), index, value))

    def _may_overwrite(self, base: Value, node: Scatter, group: Group) -> bool:
        """Whether nothing will miss the old contents. The caller's tensors change only if the module changes them."""
        is_finished = self.last_reader[base] is group and base not in values_in(node.body, *node.index)
        if not is_finished or base in self.fixed:
            return False
        return base in self.graph.updates or base not in self.graph.strides
