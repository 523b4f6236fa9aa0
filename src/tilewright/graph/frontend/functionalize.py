"""Rewrites a trace whose in-place operators show through other views, so that each makes a new value instead."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import reduce
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from tilewright.graph.frontend.fx_graph import Trace, has_plain_updates, written_arguments, written_nodes
from tilewright.graph.frontend.layers import layer_of
from tilewright.graph.frontend.layouts import Form, view_of
from tilewright.graph.frontend.symbols import replayed
from tilewright.graph.frontend.tape import Tape
from tilewright.ir.size import constant
from tilewright.torch_private import (
    DisableAutocast,
    DisableTorchFunction,
    OpOverload,
    from_functional_tensor,
    is_functional_tensor,
    python_dispatcher,
    pytree,
    reapply_views,
    sync_functional_tensor,
    to_functional_tensor,
)

aten = torch.ops.aten

# These give views, though their schemas do not say so. Each has a twin that does.
_DECLARED_VIEWS: dict[object, OpOverload] = {
    aten._unsafe_view.default: aten.view.default,
    aten.lift.default: aten.alias.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}


def functionalized(trace: Trace) -> Trace:
    """Ends the graph."""
    trace.graph.output([*trace.results, *trace.updates.values()])
    if has_plain_updates(trace.graph):
        return trace
    tape, placeholders = Tape(trace.fakes), trace.graph.find_nodes(op="placeholder")
    fakes = {node: tape.placeholder(Form.of(node.meta["val"]), node.meta["val"].device) for node in placeholders}
    moved: dict[fx.Node, fx.Node] = {node: tape.nodes(fake) for node, fake in fakes.items()}
    with (
        DisableTorchFunction(),
        DisableAutocast(),
        torch.inference_mode(False),
        tape.recording(),
        _keeping_views(),
        python_dispatcher() if trace.env else nullcontext(),
    ):
        values = {node: to_functional_tensor(fake) for node, fake in fakes.items()}
        for node in (node for node in trace.graph.nodes if node.op == "call_function"):
            tape.layer = layer_of(node)
            values[node] = _replay(node, values, tape)
        latest = {
            node: tape.nodes(_plain(values[node]))
            for node in (*placeholders, *trace.graph.output_node().all_input_nodes)
        }
    updates = {moved[node]: latest[node] for node in placeholders if latest[node] is not moved[node]}
    updates |= {moved[node]: latest[new] for node, new in trace.updates.items()}
    results = [latest[node] for node in trace.results]
    tape.graph.output([*results, *updates.values()])
    inputs, state = [moved[node] for node in trace.inputs], {moved[node]: x for node, x in trace.state.items()}
    return replace(trace, graph=tape.graph, inputs=inputs, state=state, results=results, updates=updates)


@contextmanager
def _keeping_views() -> Iterator[None]:
    """Views would otherwise become operators such as `view_copy`."""
    before = reapply_views(True)
    try:
        yield
    finally:
        reapply_views(before)


def _plain(value: Any) -> Any:
    """The fake that has a tensor's present value."""
    if not isinstance(value, Tensor):
        return value
    sync_functional_tensor(value)
    return from_functional_tensor(value)


def _functional(tensor: Tensor) -> Any:
    return tensor if is_functional_tensor(tensor) else to_functional_tensor(tensor)


def _replay(node: fx.Node, values: dict[fx.Node, Any], tape: Tape) -> Any:
    """PyTorch is shown only the views and the writes, since it would take every composite operator apart."""
    target: Any = _DECLARED_VIEWS.get(node.target, node.target)
    given: Any = fx.node.map_arg(fx.node.map_aggregate((node.args, node.kwargs), replayed), values.__getitem__)
    is_operator, written = isinstance(target, OpOverload), written_nodes(node)
    may_alias = is_operator and any(each.alias_info for each in target._schema.arguments)
    if target is operator.getitem or (may_alias and (target.namespace == "aten" or not written)):
        # A cast that copies gives a plain tensor.
        return pytree.tree_map_only(Tensor, _functional, target(*given[0], **given[1]))
    args, kwargs = fx.node.map_aggregate(given, _plain)
    if written:
        _refuse_overlap([each.meta["val"] for each in written])
        result, copies = tape.whole(on_copies, target, *args, **kwargs)
        for operand, copy in zip(written, copies, strict=True):
            values[operand].copy_(to_functional_tensor(copy))
    elif is_operator:
        result = target(*args, **kwargs)
    else:
        result = pytree.tree_map_only(Tensor, lambda x: tape.fakes.like(Form.of(x), x.device), node.meta["val"])
        tape.add(target, args, kwargs, result)
    return pytree.tree_map_only(Tensor, to_functional_tensor, result)


def on_copies(operation: OpOverload, *args: Any, **kwargs: Any) -> tuple[Any, list[Tensor]]:
    """Another library's in-place operator, as one that gives its result and then the tensors that it wrote."""
    names = [each.name for each in operation._schema.arguments]
    given, copies = dict(zip(names, args, strict=False)) | kwargs, list[Tensor]()
    for name in (names[position] for position in written_arguments(operation) if names[position] in given):
        given[name] = pytree.tree_map_only(Tensor, Tensor.clone, given[name])
        copies += [each for each in pytree.tree_leaves(given[name]) if isinstance(each, Tensor)]
    return operation(**given), copies


def _refuse_overlap(fakes: Sequence[Tensor]) -> None:
    """Each is written as a copy, so no element may be in two."""
    for (memory, a), (other, b) in combinations(map(view_of, fakes), 2):
        if memory == other and np.intersect1d(_byte_offsets(a), _byte_offsets(b)).size:
            raise NotImplementedError("an operator writes two tensors that overlap")


def _byte_offsets(form: Form) -> Any:
    steps = [
        np.arange(constant(size)) * constant(stride) for size, stride in zip(form.shape, form.strides, strict=True)
    ]
    elements = reduce(np.add.outer, steps, np.array(constant(form.offset)))
    return np.add.outer(elements * form.dtype.itemsize, np.arange(form.dtype.itemsize))
