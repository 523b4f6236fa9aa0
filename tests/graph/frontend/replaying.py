"""Runs symbolic traces in PyTorch, so that tracing is tested without the compiler."""

import inspect

import torch
from torch import fx
from torch.utils import _pytree as pytree

from tests.graph.helpers import Function
from tilewright.executor.arguments import Call, Returned
from tilewright.graph.frontend.capture import capture
from tilewright.graph.frontend.layouts import Form
from tilewright.ir import host
from tilewright.ir.shape_env import ShapeEnv
from tilewright.ir.size import value_at


def traced(module, args):
    """Every extent above 1 is a symbol."""
    env, call = ShapeEnv(), Call.of(inspect.signature(module.forward), args, {})
    shapes = [
        [env.symbol(f"s{k}_{axis}", n, source=(k, axis)) if n > 1 else n for axis, n in enumerate(x.shape)]
        for k, x in enumerate(call.tensors)
    ]
    with torch.no_grad():
        return capture(module, module, call, torch.device("cpu"), "drop-in", (), shapes)


def symbols_for(captured, tensors):
    """`None` if the trace is not for these shapes."""
    env = captured.trace.env
    symbols = {name: tensors[k].shape[axis] for name, (k, axis) in env.sources.items()} if env else {}
    if not all(host.evaluate(guard, symbols) for guard in (env.guards if env else ())):
        return None
    shapes = [tuple(value_at(n, symbols) for n in Form.of(x.meta["val"]).shape) for x in captured.trace.inputs]
    fits = shapes[: len(tensors)] == [x.shape for x in tensors] and captured.contract.fits_layouts(tensors, symbols)
    return symbols if fits else None


def replay(captured, tensors, symbols):
    """Each operator must also give the shape and the dtype that were traced."""
    trace, contract = captured.trace, captured.contract
    tensors = [*tensors, *(part.value for part in contract.carried)]
    values = dict(zip(trace.inputs, tensors, strict=True)) | {node: x for node, (_, x) in trace.state.items()}
    for node in (node for node in trace.graph.nodes if node.op == "call_function"):
        args, kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: values[x] if isinstance(x, fx.Node) else value_at(x, symbols)
        )
        values[node] = node.target(*args, **kwargs)
        if isinstance(fake := node.meta["val"], torch.Tensor):
            form = Form.of(fake)
            assert (*(value_at(n, symbols) for n in form.shape), form.dtype) == (
                *values[node].shape,
                values[node].dtype,
            )
    results = [values[node].clone() if trace.updates else values[node] for node in trace.results]
    for node, new in [(node, values[new].clone()) for node, new in trace.updates.items()]:
        values[node].copy_(new)
    if contract.sources is not None:
        results = [source.of(results, tensors, lambda part: part.value, symbols) for source in contract.sources]
    returned = contract.outline.filled(results, symbols=symbols)
    if isinstance(returned, Returned):
        for change in returned.effects:
            change.apply(change.part.value)
        return returned.result
    return returned


class Replayer:
    """Calls a module through the first of its traces that serves the call."""

    def __init__(self, function):
        self.module = function if isinstance(function, torch.nn.Module) else Function(function)
        self.captures = []

    def __call__(self, *args):
        tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
        serving = (x for x in self.captures if x.contract.guards.holds() and symbols_for(x, tensors) is not None)
        if (captured := next(serving, None)) is None:
            self.captures.append(captured := traced(self.module, args))
        with torch.no_grad():
            return replay(captured, tensors, symbols_for(captured, tensors))


def assert_identical(got, want):
    """Numbers must have eager's types too."""
    (got, got_structure), (want, structure) = pytree.tree_flatten(got), pytree.tree_flatten(want)
    assert got_structure == structure
    for a, b in zip(got, want, strict=True):
        assert type(a) is type(b)
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(a, b, equal_nan=True)
        else:
            assert repr(a) == repr(b)
