"""One of AOTAutograd's graphs as a trace. Its fakes are translated and not run again, and sympy's sizes become ours."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx

from tilewright.errors import ProgramError
from tilewright.graph.frontend.fakes import Fakes
from tilewright.graph.frontend.fx_graph import Trace, storages
from tilewright.graph.frontend.layers import layer_of
from tilewright.graph.frontend.layouts import Form, padded_strides
from tilewright.graph.frontend.outline import HostSize, Source
from tilewright.graph.frontend.symbols import SYMBOLIC
from tilewright.graph.training.aten_graphs import (
    is_mutation,
    is_number,
    is_ordered_effect,
    is_tangent,
    is_view,
    name_of,
    results_of,
)
from tilewright.graph.training.changing_inputs import is_alias
from tilewright.graph.training.padded_rows import gains_from_padding, is_padded
from tilewright.ir.shape_env import ShapeEnv
from tilewright.ir.size import Size, constant, host_expr, maximum, minimum, product, resolved
from tilewright.runtime.arguments import overlaps_itself
from tilewright.torch_private import pytree

aten = torch.ops.aten
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv,
    "Mod": operator.mod, "PythonMod": operator.mod, "Max": maximum, "Min": minimum,
}  # fmt: skip


@dataclass(frozen=True)
class Inputs:
    """Which of a graph's inputs a plan is given: `tensors`, and then a carrier of each of `carried`, which are the
    ints that no tensor has as an extent. The plan is for one value of each number that is `fixed`."""

    tensors: list[int]
    carried: list[int]
    fixed: dict[int, Any]


class Alias(Source):
    """An input, as a tensor of its own over the same memory."""

    def of(self, results: Sequence[Tensor], inputs: Sequence[Tensor], resolve: Any, symbols: Any = None) -> Tensor:
        return inputs[self.base[1]].detach()  # type: ignore[index]


@dataclass(frozen=True)
class Translated:
    """Each of `outputs` is a tensor's source, a size, or any other value as it is.

    `shown_and_saved` are the trace's results that both the user and the backward get.
    """

    trace: Trace
    inputs: Inputs
    outputs: list[Source | HostSize | Any]
    shown_and_saved: set[int]


def can_carry(number: object) -> bool:
    return type(number) is int and 1 < number < 2**30


def _symbol_of(size: object) -> Any:
    return size.node.expr if isinstance(size, SYMBOLIC) and size.node.expr.is_Symbol else None


class _Sizes:
    """Our symbols for sympy's. Each is the extent of one of the plan's inputs."""

    def __init__(self) -> None:
        self.env, self._known = ShapeEnv(), dict[Any, Any]()

    def learn(self, size: object, value: Any, place: tuple[int, int]) -> bool:
        """Whether it is a new symbol."""
        if (symbol := _symbol_of(size)) is None or symbol in self._known:
            return False
        name = "s{}_{}".format(*place)
        self._known[symbol] = self.env.symbol(name, value, source=place) if can_carry(value) else value
        return True

    def of(self, number: Any) -> Any:
        """Anything but a symbolic number is returned as it is."""
        if not isinstance(number, SYMBOLIC):
            return number
        found = self._of(number.node.expr)
        return resolved(found) if isinstance(number, torch.SymInt) else number.node.pytype(found)

    def _of(self, expr: Any) -> Any:
        if expr not in self._known:
            self._known[expr] = self._translated(expr)
        return self._known[expr]

    def _translated(self, expr: Any) -> Any:
        if expr.is_Symbol:
            raise ProgramError("a size depends on a tensor's values")
        if expr.is_Integer:
            return int(expr)
        if expr.is_integer and all(each.is_integer for each in expr.args):
            if (operation := _OPERATIONS.get(type(expr).__name__)) is not None:
                return reduce(operation, map(self._of, expr.args))
            if type(expr).__name__ in ("Pow", "PowByNatural") and expr.args[1].is_Integer:
                return product([self._of(expr.args[0])] * int(expr.args[1]))
        value = expr.subs({each: constant(self._of(each)) for each in expr.free_symbols})
        return int(value) if value.is_Integer else float(value) if value.is_number else bool(value)

    def form(self, fake: Tensor) -> Form:
        shape, strides = (tuple(map(self.of, each)) for each in (fake.shape, fake.stride()))
        return Form(shape, strides, self.of(fake.storage_offset()), fake.dtype)


def translate(
    module: fx.GraphModule,
    graph: fx.Graph,
    calls: Sequence[fx.Node],
    arguments: Sequence[Any],
    *,
    visible: int | None = None,
    recomputed: frozenset[fx.Node] = frozenset(),
) -> Translated:
    """For a call with these `arguments`, of the graph's `calls` in that order. `module` has its constants.

    The first `visible` results reach the user, so they lie and share memory as in PyTorch. The rest are saved for the
    backward, and lie as suits their kernels. With None, all are gradients, which only need their strides.
    """
    return _Translator(module, graph, arguments).run(calls, visible, recomputed)


class _Translator:
    def __init__(self, module: fx.GraphModule, graph: fx.Graph, arguments: Sequence[Any]) -> None:
        self.module, self.original, self.arguments = module, graph, arguments
        self.positions = {node: k for k, node in enumerate(graph.find_nodes(op="placeholder"))}
        self.graph, self.fakes, self.sizes = fx.Graph(), Fakes(), _Sizes()
        self.nodes: dict[fx.Node, fx.Node] = {}
        self.state: dict[fx.Node, tuple[str, Any]] = {}
        self.updates: dict[fx.Node, fx.Node] = {}
        self.results: dict[fx.Node, int] = {}

    def run(self, calls: Sequence[fx.Node], visible: int | None, recomputed: frozenset[fx.Node]) -> Translated:
        inputs = self._inputs({each for node in calls for each in node.all_input_nodes})
        placeholders = list(self.graph.nodes)
        for node in (node for node in calls if not is_number(node)):
            self._call(node)
        results = results_of(self.original)
        for node in (x for x in results if visible is None and isinstance(x, fx.Node) and x in self.nodes):
            self._pad(node)
        shown = list(self._shown(results[: visible or 0]))
        outputs = [*shown, *map(self._output, results[len(shown) :])]
        first_saved = len(self.results) if visible is None else 1 + max(map(_result_number, shown), default=-1)
        self.graph.output([*self.results, *self.updates.values()])
        env = self.sizes.env if self.sizes.env.sources else None
        saved = frozenset(list(self.results)[first_saved:])
        again = frozenset(self.nodes[node] for node in recomputed if node in self.nodes)
        trace = Trace(
            self.graph, placeholders, self.state, [*self.results], self.updates, self.fakes, env, saved, again
        )
        both = {*map(_result_number, shown)} & {*map(_result_number, outputs[len(shown) :])}
        return Translated(trace, inputs, outputs, both - {-1})

    def _inputs(self, read: set[fx.Node]) -> Inputs:
        given = {node: self.arguments[position] for node, position in self.positions.items()}
        tensors = [node for node, each in given.items() if isinstance(each, Tensor) and node in read]
        for number, node in enumerate(tensors):
            for axis, pair in enumerate(zip(node.meta["val"].shape, given[node].shape, strict=True)):
                self.sizes.learn(*pair, (number, axis))
        carried, fixed = list[fx.Node](), dict[int, Any]()
        for node in filter(is_number, given):
            is_new = self.sizes.learn(node.meta["val"], given[node], (len(tensors) + len(carried), 1))
            if is_new and can_carry(given[node]):
                carried.append(node)
            elif is_new:
                fixed[self.positions[node]] = given[node]
        for node in tensors:
            real, shape = given[node], tuple(map(self.sizes.of, node.meta["val"].shape))
            lies = node.meta["val"] if overlaps_itself(real.shape, real.stride()) else real
            form = self.sizes.form(lies).dense(shape) if lies is real else _row_major(shape, real.dtype)
            form = form._replace(strides=padded_strides(shape)) if is_tangent(node) and is_padded(real) else form
            self.nodes[node] = self._placeholder(form, real.device)
        for node in carried:
            self._placeholder(_row_major((0, self.sizes.of(node.meta["val"])), torch.float32), torch.device("meta"))
        return Inputs([self.positions[x] for x in tensors], [self.positions[x] for x in carried], fixed)

    def _placeholder(self, form: Form, device: torch.device) -> fx.Node:
        node = self.graph.placeholder("tensor")
        node.meta["val"] = self.fakes.like(form, device)
        return node

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return self.sizes.of(argument.meta["val"]) if is_number(argument) else self.nodes[argument]
        return self.sizes.of(argument)

    def _call(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            held = operator.attrgetter(str(node.target))(self.module)
            if not isinstance(held, Tensor):
                raise ProgramError(f"it calls `{next(iter(node.users)).target}`, which holds graphs of its own")
            self.nodes[node] = self._placeholder(Form.of(held), held.device)
            self.state[self.nodes[node]] = node.name, held
            return
        if is_ordered_effect(node):
            raise ProgramError(f"`{node.args[1]}` has an effect that must be kept in order")
        given: Any = fx.node.map_aggregate((node.args, node.kwargs), self._argument)
        args, kwargs = given
        if node.target is aten.copy_.default and args[0].op == "placeholder":
            new = self.nodes[node] = self.updates[args[0]] = self.graph.call_function(aten.copy.default, tuple(args))
        elif is_mutation(node):
            raise ProgramError(f"`{node.target}` writes in place")
        else:
            new = self.nodes[node] = self.graph.call_function(node.target, tuple(args), dict(kwargs))  # type: ignore[arg-type]
        if "as_strided" in name_of(node) and not self._owns_memory(node.all_input_nodes[0], in_order=True):
            raise ProgramError("`as_strided` is supported only on a whole, contiguous tensor")
        new.meta.update(val=pytree.tree_map(self._fake, node.meta.get("val")), layer=layer_of(node))

    def _fake(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        if value.layout != torch.strided or value.is_conj() or value.is_neg():
            raise ProgramError("it uses a tensor that is not an ordinary dense one")
        return self.fakes.like(self.sizes.form(value), value.device)

    def _owns_memory(self, node: fx.Node, *, in_order: bool = False) -> bool:
        """Whether it shows all of its storage, each element once."""
        fake = node.meta["val"]
        form, size = self.sizes.form(fake), self.sizes.of(fake.untyped_storage().nbytes())
        is_dense = form.is_dense and not (in_order and not self.fakes.like(form, fake.device).is_contiguous())
        return is_dense and form.offset == 0 and size == resolved(product(form.shape) * fake.itemsize)

    # ---- Results ----

    def _pad(self, gradient: fx.Node) -> None:
        """If it is that of the logits, in a graph that is only their loss."""
        new, source = self.nodes[gradient], gradient
        while is_view(source) or name_of(source) == "_to_copy":
            source = source.all_input_nodes[0]
        form, count = Form.of(new.meta["val"]), sum(each is not None for each in results_of(self.original))
        if (
            count == 1
            and name_of(source) == "_log_softmax_backward_data"
            and gains_from_padding(form.shape, form.dtype)
        ):
            new.meta["val"] = self.fakes.like(form._replace(strides=padded_strides(form.shape)), new.meta["val"].device)

    def _output(self, node: Any) -> Any:
        if not isinstance(node, fx.Node):
            return node
        if node in self.positions:
            return Source(("input", self.positions[node]))
        if is_alias(node):
            return Alias(("input", self.positions[node.all_input_nodes[0]]))
        if is_number(node):
            number = self.sizes.of(node.meta["val"])
            return number if isinstance(number, bool | float) else host_expr(number)
        return Source(("result", self.results.setdefault(self.nodes[node], len(self.results))))

    def _shown(self, results: Sequence[Any]) -> Iterator[Any]:
        tensors = [x for x in results if isinstance(x, fx.Node) and isinstance(x.meta.get("val"), Tensor)]
        bases: dict[int, fx.Node] = {}
        for node in (node for node in self.original.nodes if isinstance(node.meta.get("val"), Tensor)):
            bases.setdefault(storages(node.meta["val"])[0], node)
        holders = [bases[storages(node.meta["val"])[0]] for node in dict.fromkeys(tensors)]
        for node in results:
            base = bases[storages(node.meta["val"])[0]] if node in tensors else node
            is_alone = base is not node and base not in self.positions and holders.count(base) == 1
            if base is node or (is_alone and self._owns_memory(node)):
                yield self._output(node)
                continue
            view, whole = self.sizes.form(node.meta["val"]), self.sizes.form(base.meta["val"])
            if view.dtype != whole.dtype or not (base in self.positions or self._owns_memory(base)):
                raise ProgramError("a result shares memory with another tensor, in a way that a plan cannot repeat")
            shape, strides = (tuple(map(host_expr, each)) for each in (view.shape, view.strides))
            yield Source(self._output(base).base, (shape, strides, host_expr(view.offset - whole.offset)))


def _result_number(output: object) -> int:
    base = output.base if isinstance(output, Source) else None
    return base[1] if isinstance(base, tuple) and base[0] == "result" else -1


def _row_major(shape: Sequence[Size], dtype: torch.dtype) -> Form:
    return Form(tuple(shape), tuple(range(len(shape), 0, -1)), 0, dtype).dense()
