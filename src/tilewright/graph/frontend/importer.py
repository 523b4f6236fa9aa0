"""Turns a trace into the graph IR.

Each operator is lowered if we know it, else broken into operators that we know, else left to PyTorch.
"""

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from tilewright.compiler.torch_op import NAMESPACE
from tilewright.errors import ProgramError
from tilewright.graph.frontend.decompositions import Decompositions
from tilewright.graph.frontend.functionalize import on_copies
from tilewright.graph.frontend.fx_graph import Trace, updated_placeholder, written_arguments
from tilewright.graph.frontend.layers import layer_of
from tilewright.graph.frontend.layouts import Form, owns_storage, padded_strides, strides_in_order
from tilewright.graph.frontend.tile_kernels import definition_of, lower_tile_kernel
from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, Invalid, Unsupported
from tilewright.graph.ir.nodes import (
    Effect,
    ExternCall,
    Fake,
    Graph,
    Map,
    Node,
    Operator,
    Value,
    is_supported,
    overwritten,
    source_of,
)
from tilewright.graph.ops import LOWERINGS, PRECONDITIONS
from tilewright.graph.ops.complexes import complex_lowering
from tilewright.graph.ops.overflow import expect_numbers_to_fit
from tilewright.ir.expr import ZERO, Load, const
from tilewright.ir.size import Size, SymbolicSize, example, resolved
from tilewright.torch_private import OpOverload, pytree

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# None of these rounds to fp8.
_TAKE_FP8 = ("_scaled_mm", "t", "transpose", "permute", "view", "reshape", "_unsafe_view", "detach")
_PLACEMENT = frozenset(("device", "layout", "pin_memory", "memory_format", "requires_grad"))
_SETTLED_BY_TRACING = frozenset(("_assert_tensor_metadata", "sym_constrain_range_for_size"))
_INDEX_ARGUMENTS = frozenset(("index", "indices", "target", "offsets"))
_LITERALS = (torch.ops.aten.lift_fresh_copy.default, torch.ops.aten.lift_fresh.default)
_DEEPEST_DECOMPOSITION = 8
MOST_OPERATORS = 200_000
_signature_of = cache(inspect.signature)


@dataclass(frozen=True)
class Imported:
    """`result_devices` are where the module leaves its results."""

    graph: Graph
    result_devices: tuple[torch.device, ...]


def import_program(trace: Trace, builder: Builder) -> Imported:
    graph, importer = builder.graph, _Importer(builder, trace)
    values = importer.values
    if (count := len(trace.graph.nodes)) > MOST_OPERATORS:
        raise ProgramError(
            f"the module's trace has {count:,} operators and tensors, and the limit is {MOST_OPERATORS:,}",
            help="loops are unrolled, so compile the body of a long one instead",
        )
    for number, node in enumerate(trace.inputs):
        values[node] = _declare(graph, f"tensors_{number}", node.meta["val"])
        graph.inputs.append(values[node])
    values |= {node: _state(builder, name, tensor, node) for node, (name, tensor) in trace.state.items()}
    importer.run(trace.graph, depth=0)
    updates = {values[node]: value for node, value in importer.updates.items()}
    updates |= {values[node]: values[new] for node, new in trace.updates.items()}
    graph.results += [importer.stored.get(node) or importer.result(node) for node in trace.results]
    for target, value in updates.items():
        in_place = _is_written_into(builder, value, target)
        form = Form(target.sizes, graph.strides[target], 0, target.stored)
        graph.updates[target] = value if in_place else builder.copy(value, _result_strides(form))
    return Imported(graph, tuple(node.meta["val"].device for node in trace.results))


def _declare(graph: Graph, name: str, tensor: Tensor) -> Value:
    form = Form.of(tensor)
    value = Value.new(name, form.shape, form.dtype)
    graph.strides[value] = form.strides
    return value


def is_literal(node: fx.Node) -> bool:
    return all(user.target in _LITERALS for user in node.users)


def _state(builder: Builder, name: str, tensor: Any, node: fx.Node) -> Value:
    """A weight, which is read where it lies on every call, or a literal, which `forward` makes of Python numbers."""
    if is_literal(node) and tensor.numel() == 1 and is_supported(tensor.dtype) and not tensor.is_meta:
        return builder.map(
            tensor.shape, tensor.dtype, lambda _: const(tensor.item(), Value.new("", (), tensor.dtype).dtype)
        )
    if is_literal(node):
        tensor = tensor.to(builder.machine.device)
    value = _declare(builder.graph, name, tensor)
    (builder.graph.constants if is_literal(node) else builder.graph.weights)[value] = tensor
    return value


def _result_order(form: Form) -> Sequence[int]:
    """The order that PyTorch would have left the axes in."""
    order = sorted(range(len(form.shape)), key=lambda axis: -example(form.strides[axis]))
    long = [axis for axis in order if form.shape[axis] != 1]
    is_contiguous = 0 in form.shape or (long == sorted(long) and form.is_dense)
    return range(len(order)) if is_contiguous or 0 in form.strides else order


def _result_strides(form: Form) -> tuple[Size, ...]:
    return strides_in_order(form.shape, _result_order(form))


def _described(fake: Tensor) -> Fake:
    form = Form.of(fake)
    return Fake(form.shape, form.dtype, form.strides, fake.device)


def _without_gaps(fake: Tensor) -> Fake:
    return replace(_described(fake), strides=_result_strides(Form.of(fake)))


def _is_written_into(builder: Builder, value: Value, target: Value) -> bool:
    """Whether `value` is `target` after one or more scatters, or kernels that mutate it."""
    index = indexing.axes(value.sizes)
    while (node := builder.definitions.get(value)) and (old := overwritten(node).get(value)):
        base = builder.opened(builder.read(old, index))
        if not (isinstance(base, Load) and (source_of(base).sizes, base.indices) == (value.sizes, index)):
            return False
        if (value := source_of(base)) is target:
            return True
    return False


class _Importer:
    def __init__(self, builder: Builder, trace: Trace) -> None:
        self.builder, self._trace, self._decompositions = builder, trace, Decompositions(trace.fakes)
        # A half of a training step stores each result as soon as it is computed, and reads it from there.
        self._stored_early = set(trace.results) if trace.saved or trace.recomputed else set()
        self.stored: dict[fx.Node, Value] = {}
        self.values: dict[fx.Node, Any] = {}
        self.updates: dict[fx.Node, Value] = {}

    def run(self, graph: fx.Graph, depth: int, arguments: Sequence[Any] | None = None) -> Any:
        """Imports a graph, and gives its results. At a `depth` above 0, it is one operator's decomposition."""
        if arguments is not None:
            self.values.update(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in graph.nodes:
            if node.op == "call_function":
                count = len(self.builder.graph.nodes)
                self.values[node] = self._call(node, depth)
                if node in self._trace.recomputed:
                    self._note_recomputed(self.builder.graph.nodes[count:])
                if node in self._stored_early:
                    self.stored[node] = self.result(node)
                    self.values[node] = self.values[node] if self._lies_freely(node) else self.stored[node]
                if arguments is None and written_arguments(node.target) and (target := updated_placeholder(node)):
                    self.updates[target] = self.values[node]
        return fx.node.map_arg(graph.output_node().args[0], self.values.__getitem__)

    def _note_recomputed(self, nodes: Sequence[Node | ExternCall]) -> None:
        known = self.builder.graph.recomputed
        for node in (each for each in nodes if isinstance(each, Map)):
            large = (each for each in node.inputs if each.elements == node.output.elements)
            known[node.output] = frozenset(value for each in large for value in known.get(each, (each,)))

    def _lies_freely(self, node: fx.Node) -> bool:
        """A saved tensor that is not row-major in PyTorch, such as attention's result, lies as its readers need it."""
        form = Form.of(node.meta["val"])
        return node in self._trace.saved and is_supported(form.dtype) and _result_order(form) == range(len(form.shape))

    def result(self, node: fx.Node) -> Value:
        value = self.values[node]
        if self._lies_freely(node):
            return self.builder.saved(value)
        form = Form.of(node.meta["val"])
        is_padded = self._trace.recomputed and len(form.shape) > 1 and form.strides == padded_strides(form.shape)
        return self.builder.copy(value, form.strides if is_padded else _result_strides(form))

    def _call(self, node: fx.Node, depth: int) -> Any:
        target: Any = node.target
        given: Any = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda each: self.values[each] if isinstance(each, fx.Node) else resolved(each)
        )
        args, kwargs = given
        if target is operator.getitem:
            return args[0][args[1]]
        name = _name(target)
        if name in _SETTLED_BY_TRACING:
            return None
        if depth == 0:
            self.builder.name = Operator(name, layer_of(node))
        try:
            with self.builder.attempt():
                return self._lower(node, args, kwargs)
        except Unsupported as verdict:
            try:
                if isinstance(verdict, Invalid):
                    raise
                with self.builder.attempt():
                    return self._decompose(node, args, kwargs, depth)
            except Unsupported:
                if depth:
                    raise
                return self._fall_back(node, args, kwargs, str(verdict))

    def _lower(self, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if definition := definition_of(node):
            traced = fx.node.map_arg(node.args, lambda each: each.meta.get("val")), node.meta.get("val")
            fakes, result = pytree.tree_map_only(Tensor, _without_gaps, traced)
            first = int(node.target is on_copies)
            return lower_tile_kernel(self.builder, definition, args[first:], fakes[first:], result)
        name = _name(node.target)
        lowering = LOWERINGS.get(f"{name}.{getattr(node.target, '_overloadname', '')}") or LOWERINGS.get(name)
        result = pytree.tree_map_only(Tensor, _described, node.meta.get("val"))
        if isinstance(result, Fake) and isinstance(node.target, OpOverload):
            names = (each.name for each in node.target._schema.arguments)
            expect_numbers_to_fit(name, dict(zip(names, args, strict=False)) | kwargs, result)
        if isinstance(result, Fake) and 0 in result.shape and is_supported(result.dtype) and not _effect(node.target):
            return self.builder.map(result.shape, result.dtype, lambda _: ZERO)
        leaves = pytree.tree_leaves((args, kwargs))
        dtypes = [each.stored for each in leaves if isinstance(each, Value)]
        dtypes += [each.dtype for each in pytree.tree_leaves(result) if isinstance(each, Fake)]
        if any(each.is_complex for each in dtypes) or any(isinstance(each, complex) for each in leaves):
            lowering, dtypes = complex_lowering(name, lowering), [each.to_real() for each in dtypes]
        if lowering is None:
            raise Unsupported("Tilewright has no kernel for it")
        if _reads_other_memory(node):
            raise Unsupported("its operand is not a whole, contiguous tensor")
        for dtype in dtypes:
            if not (is_supported(dtype) or (dtype in _FP8 and (name.startswith("tilewright.") or name in _TAKE_FP8))):
                raise Unsupported(f"its dtype is {dtype}")
        options = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
        try:
            _signature_of(lowering).bind(self.builder, result, *args, **options)
        except TypeError as error:
            raise Unsupported(f"of its arguments ({error})") from None
        found = lowering(self.builder, result, *args, **options)
        if isinstance(found, list) and any(each is None for each in pytree.tree_leaves(_used_results(node)(found))):
            raise Unsupported("a result that serves only its backward pass is read")
        return _as_traced(found, node)

    def _decompose(self, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any], depth: int) -> Any:
        if depth == _DEEPEST_DECOMPOSITION or (pieces := self._decompositions.of(node)) is None:
            raise Unsupported("it has no decomposition")
        values = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Value)]
        if (check := PRECONDITIONS.get(_name(node.target))) and all(is_supported(each.stored) for each in values):
            check(self.builder, *args, **kwargs)
        return _as_traced(self.run(pieces, depth + 1, values), node)

    def _fall_back(self, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any], reason: str) -> Any:
        name, result = _name(node.target), node.meta.get("val")
        fakes = pytree.tree_leaves(fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val")))
        leaves, structure = pytree.tree_flatten((args, kwargs))
        given = [(leaf, fake) for leaf, fake in zip(leaves, fakes, strict=True) if isinstance(leaf, Value)]
        if "batch_norm" in name or "instance_norm" in name:
            raise ProgramError(f"`{name}` cannot be compiled: {reason}", help="call .eval() on the module first")
        if _reads_other_memory(node):
            raise ProgramError("`as_strided` is supported only on a whole, contiguous tensor")
        inputs = tuple(
            self.builder.operand(value, "strided") if is_supported(value.stored) else value for value, _ in given
        )
        shaped = pytree.tree_map_only(Tensor, lambda fake: Value.new(name, Form.of(fake).shape, fake.dtype), result)
        used = _used_results(node)
        outputs = tuple(each for each in pytree.tree_leaves(used(shaped)) if isinstance(each, Value))
        function = _in_pytorch(node.target, leaves, structure, [fake for _, fake in given], used)
        called = node.args[0] if node.target is on_copies else node.target
        label = str(called).removesuffix(".default") if isinstance(called, OpOverload) else name
        is_a_tile_kernel = any(isinstance(x, OpOverload) and x.namespace == NAMESPACE for x in (node.target, *leaves))
        reason = "" if is_a_tile_kernel and name not in LOWERINGS else reason  # Our other operators run in PyTorch.
        sizes = tuple(each for each in leaves if isinstance(each, SymbolicSize))
        call = ExternCall(label, function, inputs, outputs, reason, _effect(node.target), sizes=sizes)
        self.builder.graph.nodes.append(call)
        return shaped


def _as_traced(found: Any, node: fx.Node) -> Any:
    """An operator's results, if they have the shapes and dtypes that the module saw."""
    for value, fake in zip(pytree.tree_leaves(found), pytree.tree_leaves(node.meta.get("val")), strict=False):
        if isinstance(value, Value) and (value.sizes, value.stored) != (shape := Form.of(fake).shape, fake.dtype):
            raise Unsupported(f"its result is a {fake.dtype} of shape {shape}")
    return found


def _reads_other_memory(node: fx.Node) -> bool:
    """Whether an operator's result depends on how its operand lies in memory, and that is not plainly in order."""
    if "as_strided" not in _name(node.target):
        return False
    fake = node.all_input_nodes[0].meta["val"]
    return not (fake.is_contiguous() and owns_storage(fake))


def _effect(target: Any) -> Effect | None:
    """What an operator does besides giving its results. One that takes indices checks them."""
    if not isinstance(target, OpOverload) or target.namespace not in ("aten", "prims"):
        return "other"
    if torch.Tag.nondeterministic_seeded in target.tags:
        return "draws"
    return "other" if any(each.name in _INDEX_ARGUMENTS for each in target._schema.arguments) else None


def _name(target: Any) -> str:
    """The name in the table of lowerings. An in-place operator has that of its plain form."""
    if not isinstance(target, OpOverload):
        return str(getattr(target, "__name__", target))
    name = target._opname if target._opname.endswith("__") else target._opname.removesuffix("_")
    return name if target.namespace == "aten" else f"{target.namespace}.{name}"


def _used_results(node: fx.Node) -> Callable[[Any], Any]:
    """Picks the results that are read. The others, which serve a backward pass, may not have their traced shapes."""
    numbers = [user.args[1] for user in node.users if user.target is operator.getitem and user.users]
    is_unpacked = numbers and all(user.target is operator.getitem for user in node.users)
    return operator.itemgetter(*dict.fromkeys(numbers)) if is_unpacked else lambda results: results


def _in_pytorch(
    target: Any, leaves: Sequence[Any], structure: pytree.TreeSpec, fakes: Sequence[Tensor], used: Callable[[Any], Any]
) -> Callable[..., list[Tensor]]:
    """Runs an operator on tensors that are laid out and placed as they were when it was traced.

    The values of its symbolic sizes follow the tensors.
    """
    layouts = [(_result_order(Form.of(fake)), fake.device) for fake in fakes]
    writes = bool(written_arguments(target))

    def prepared(tensor: Tensor, order: Sequence[int], device: torch.device) -> Tensor:
        strides: Any = strides_in_order(tensor.shape, order)
        if (tensor.stride(), tensor.device) == (strides, device) and not (writes or tensor.storage_offset()):
            return tensor
        return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device).copy_(tensor)

    def run(*given: Any) -> list[Tensor]:
        tensors = (prepared(tensor, *layout) for tensor, layout in zip(given, layouts, strict=False))
        sources: dict[type, Iterator[Any]] = {Value: tensors, SymbolicSize: iter(given[len(layouts) :])}
        filled = [next(sources[type(each)]) if type(each) in sources else each for each in leaves]
        args, kwargs = pytree.tree_unflatten(filled, structure)
        return [each for each in pytree.tree_leaves(used(target(*args, **kwargs))) if isinstance(each, Tensor)]

    return run
