"""Chooses how each stored value lies in memory, and finds the operands that are only views of other values."""

from collections.abc import Sequence, Set
from dataclasses import replace

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import is_view
from tilewright.graph.ir.indexing import axes, dense_strides
from tilewright.graph.ir.nodes import (
    ExternCall,
    Graph,
    Map,
    Node,
    Reduce,
    Scatter,
    StridedLayout,
    StridedLayouts,
    TemplateCall,
    Value,
    epilogue_results,
    loads_of,
    overwritten,
    source_of,
)
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Cast, Expr, Load, Var
from tilewright.ir.size import Size, divides, hint, round_up
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.view import memory_order, same_strides

LONGEST_UNPADDED_ROW = 4


def position(load: Load, layouts: StridedLayouts) -> Expr:
    """How far an element is from the first of its value."""
    value = source_of(load)
    return indexing.offset(load.indices, value.sizes, layouts[value].strides)


def in_memory_order(order: Sequence[Var], body: Expr, layouts: StridedLayouts) -> list[Var]:
    """The axes from outermost to innermost, as they are in the largest tensor that `body` reads."""
    loads = [load for load in loads_of(body) if is_view(load) and load.variables & set(order)]
    if not loads:
        return list(order)
    age = {value: k for k, value in enumerate(source_of(load) for load in loads)}

    def weight(load: Load) -> tuple[int, ...]:
        return hint(indexing.elements(load.variables)), hint(source_of(load).elements), -age[source_of(load)]

    leader = max(loads, key=weight)
    try:
        slope = dict(zip(order, indexing.slopes(position(leader, layouts), order), strict=True))
    except LookupError:
        return list(order)
    moving = iter(sorted((var for var in order if slope[var]), key=lambda var: -slope[var]))
    return [next(moving) if slope[var] else var for var in order]


def _following(node: Map | Reduce, layouts: StridedLayouts) -> tuple[Size, ...]:
    """The strides that let a kernel write in the order that it reads."""
    index = axes(node.output.sizes)
    order = [index.index(var) for var in in_memory_order(indexing.variables(index), node.body, layouts)]
    return dense_strides(node.output.sizes, [*(axis for axis in range(len(index)) if axis not in order), *order])


def _suits(node: Map, layout: StridedLayout) -> bool:
    sizes, strides = node.output.sizes, layout.strides
    if node.constraint == "whole":
        is_whole = layout.owner.sizes == sizes and isinstance(node.body, Load) and node.body.indices == axes(sizes)
        return is_whole and all(size == 1 or stride != 0 for size, stride in zip(sizes, strides, strict=True))
    if node.constraint in ("saved", "copy"):
        order = memory_order(strides)
        is_dense = same_strides(sizes, strides, dense_strides(sizes, order))
        return is_dense and layout.offset == 0 and layout.owner.elements == node.output.elements
    if node.constraint == "strided":
        return True
    if any(size not in (0, 1) and stride == 0 for size, stride in zip(sizes[-2:], strides[-2:], strict=True)):
        return False
    contiguous = [size == 1 or stride == 1 for size, stride in zip(sizes, strides, strict=True)]
    return contiguous[-1] or (node.constraint != "rows" and contiguous[-2])


def _as_view(node: Map, layouts: StridedLayouts, may_convert: bool) -> StridedLayout | None:
    body, stored = node.body, node.output.stored
    if may_convert:
        # Loading a tile converts it to the operand's dtype, which is all that these casts may amount to.
        while isinstance(body, Cast) and (body.dtype == FLOAT32 or body.dtype.as_torch() == stored):
            body = body.value
    if not (isinstance(body, Load) and is_view(body) and indexing.is_inside(body.indices, source_of(body).sizes)):
        return None
    source = source_of(body)
    converts = source.stored != stored
    if (converts and not (may_convert and source.stored.itemsize <= 4)) or (body is not node.body and not converts):
        return None
    found = indexing.as_strides(position(body, layouts), axes(node.output.sizes))
    layout = found and StridedLayout(layouts[source].owner, found[1], layouts[source].offset + found[0])
    return layout if layout and _suits(node, layout) else None


def _is_misaligned(layout: StridedLayout, sizes: Sequence[Size]) -> bool:
    """Whether the rows are known not to start at multiples of 16 bytes, and long enough that padding adds little."""
    pairs = [(size, stride) for size, stride in zip(sizes, layout.strides, strict=True) if size != 1]
    steps = (layout.offset, *(stride for _, stride in pairs if stride != 1))
    is_long = any(stride == 1 and hint(size) > LONGEST_UNPADDED_ROW for size, stride in pairs)
    return is_long and any(isinstance(step, int) and step * layout.owner.stored.itemsize % 16 for step in steps)


def _own_strides(node: Map, layouts: StridedLayouts) -> tuple[Size, ...]:
    sizes, following = node.output.sizes, _following(node, layouts)
    if node.constraint in (None, "strided", "whole", "saved"):
        return following
    suits = _suits(node, StridedLayout(node.output, following))
    if suits and all(stride == 1 or divides(16, stride * node.output.stored.itemsize) for stride in following):
        return following
    # Bulk copies need rows that start at multiples of 16 bytes.
    *order, last = range(len(sizes))
    if suits and order and following[last] != 1 and hint(sizes[order[-1]]) > LONGEST_UNPADDED_ROW and sizes[last] != 1:
        order[-1], last = last, order[-1]
    unit = 16 // node.output.stored.itemsize if hint(sizes[last]) > LONGEST_UNPADDED_ROW else 1
    unit *= 8 if unit > 1 and not divides(unit, sizes[last]) and hint(sizes[last]) > 64 * unit else 1  # Whole lines.
    padded = [round_up(size, unit) if axis == last else size for axis, size in enumerate(sizes)]
    return dense_strides(padded, (*order, last))


def _in_place(result: Map, layouts: StridedLayouts, free: Set[Value]) -> StridedLayout | None:
    """If a result would only copy one of the `free` values, whose kernel can as well write the result's memory."""
    view, wanted = _as_view(result, layouts, may_convert=False), layouts[result.output].strides
    if view is None or view.owner not in free:
        return None
    return replace(view, strides=wanted) if same_strides(result.output.sizes, view.strides, wanted) else None


def choose_layouts(graph: Graph, machine: Machine) -> Graph:
    """Afterwards the graph has its `layouts`, and no operand that is a view has a node."""
    layouts = {value: StridedLayout(value, strides) for value, strides in graph.strides.items()}
    convertible: dict[Value, bool] = {}
    worth_aligning: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node, TemplateCall):
            for operand, needs in zip(node.operands, node.needs, strict=True):
                convertible[operand] = convertible.get(operand, True) and needs.converts
                worth_aligning.update([operand] * (needs.worth_aligning and not machine.is_cpu))
    nodes: list[Node | ExternCall] = []
    taken = {*graph.strides, *graph.updates.values()}  # Memory that may be the caller's, or is another result's.
    updated = set(graph.updates)  # With the values that may be computed in their memory.
    results, finished = set(graph.results), set[Value]()  # No epilogue could store a finished value again.
    for node in graph.nodes:
        heirs = [new for new, old in overwritten(node).items() if old and layouts[old].owner in updated]
        updated.update(heirs)
        taken.update(heirs)
        finished.update(set(node.outputs).difference(epilogue_results(node)) if isinstance(node, TemplateCall) else ())
        is_result = isinstance(node, Map) and node.constraint == "copy" and node.output in results
        if isinstance(node, Map) and is_result and (view := _in_place(node, layouts, finished - taken)):
            layouts[node.output] = view
            taken.add(view.owner)
            continue
        if isinstance(node, Map) and node.constraint not in (None, "copy"):
            view, is_saved = _as_view(node, layouts, convertible.get(node.output, False)), node.constraint == "saved"
            is_padded = view and node.output in worth_aligning and _is_misaligned(view, node.output.sizes)
            if view and not is_padded and not (is_saved and view.owner in taken):
                layouts[node.output] = view
                taken.update([view.owner] * is_saved)
                continue
        nodes.append(node)
        for output in node.outputs:
            layouts.setdefault(output, StridedLayout(output, _strides(node, output, layouts)))
    return replace(graph, nodes=nodes, layouts=layouts)


def _strides(node: Node | ExternCall, output: Value, layouts: StridedLayouts) -> tuple[Size, ...]:
    if output in layouts:
        return layouts[output].strides
    if isinstance(node, Map):
        return _own_strides(node, layouts)
    if isinstance(node, Reduce):
        return _following(node, layouts)
    if isinstance(node, Scatter) and node.base is not None:
        return layouts[layouts[node.base].owner].strides
    if isinstance(node, TemplateCall):
        if output in node.mutations:
            return layouts[layouts[node.mutations[output]].owner].strides
        return dense_strides(output.sizes, node.results[output].order)
    return dense_strides(output.sizes)
