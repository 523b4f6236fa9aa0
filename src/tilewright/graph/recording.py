"""Traces a module by running it on fakes and writing down each operator.

That gives the graph that `torch.export` would, in a third of the time, and each new shape needs a trace. It
serves only the plain case. At anything else it gives up, with the module as it was, and leaves the work to export.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright.graph.traces import Trace, form_of, has_plain_updates, updated_placeholder, written_arguments

aten = torch.ops.aten
_WITHOUT_EFFECTS = ("aten", "prim", "profiler")  # Their operators that give and write no tensor only answer questions.


class NotPlain(BaseException):
    """The module does something that only export can follow. Its own handlers must not catch this."""


class _WithoutAutocast(TorchFunctionMode):
    """Autocast would also act inside the composite operators, which are recorded whole."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._C._is_any_autocast_enabled():
            raise NotPlain("autocast is on")
        return function(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    """`obstacle` stays set even if the module catches the error."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fakes, self.graph = FakeTensorMode(allow_non_fake_inputs=True), fx.Graph()
        self.state: dict[fx.Node, tuple[str, Any]] = {}
        self.obstacle: BaseException | None = None
        self._names = names
        self._reals: dict[int, tuple[Tensor, Tensor]] = {}  # By the identity of the fake, which this keeps alive.
        self._nodes: dict[int, tuple[fx.Node, tuple[object, ...]]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def fake(self, real: Tensor) -> Tensor:
        if type(real) not in (Tensor, nn.Parameter) or real.layout != torch.strided or real.is_quantized:
            raise NotPlain("a tensor is not a plain one")
        fake: Tensor = self.fakes.from_tensor(real, static_shapes=True)
        self._reals[id(fake)] = fake, real
        return fake

    def placeholder(self, fake: Tensor) -> fx.Node:
        with self.graph.inserting_before():
            return self._holding(self.graph.placeholder("tensor"), fake)

    def node(self, tensor: Tensor) -> fx.Node:
        """The node that has the present value of `tensor`."""
        fake = tensor if isinstance(tensor, FakeTensor) else self.fake(tensor)
        if id(fake) not in self._nodes:
            if id(fake) not in self._reals:
                raise NotPlain("a fake is left from another trace")
            real = self._reals[id(fake)][1]
            self.state[self.placeholder(fake)] = self._names.get(id(real), f"constant{len(self.state)}"), real
        node, form = self._nodes[id(fake)]
        if form != form_of(fake):
            raise NotPlain("a tensor was given other memory or another shape")
        return node

    def _holding(self, node: fx.Node, value: Any) -> fx.Node:
        node.meta["val"] = value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node, form_of(value)
        elif isinstance(value, tuple | list):
            for number, part in enumerate(value):
                self._holding(self.graph.call_function(operator.getitem, (node, number)), part)
        return node

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._record(operation, args, kwargs or {})
        except (Exception, NotPlain) as error:
            self.obstacle = error
            raise

    def _record(self, operation: Any, args: Any, kwargs: Any) -> Any:
        if operation.namespace == "prim":
            return operation(*args, **kwargs)
        nodes: Any = fx.node.map_aggregate((args, kwargs), lambda x: self.node(x) if isinstance(x, Tensor) else x)
        if operation is aten.lift_fresh.default:  # A literal is made anew on each call, so it may be written.
            operation = aten.lift_fresh_copy.default
        else:
            args, kwargs = fx.node.map_arg(nodes, lambda node: node.meta["val"])
        result = operation(*args, **kwargs)
        is_answer = operation.namespace in _WITHOUT_EFFECTS and not isinstance(result, Tensor | tuple | list)
        if written_arguments(operation) or not is_answer:
            self._holding(self.graph.call_function(operation, tuple(nodes[0]), dict(nodes[1])), result)
        return result


def _containers(value: Any, found: dict[int, Any]) -> None:
    if isinstance(value, dict | list | tuple) and id(value) not in found:
        found[id(value)] = value
        for each in value.values() if isinstance(value, dict) else value:
            _containers(each, found)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


@contextmanager
def _unchanged(module: nn.Module) -> Iterator[None]:
    """Puts back the attributes of the modules, and of their lists and dicts. That any had changed is an obstacle."""
    found: dict[int, Any] = {}
    for each in module.modules():
        _containers(vars(each), found)
    before, is_changed = [(container, _contents(container)) for container in found.values()], False
    try:
        yield
    finally:
        for container, old in before:
            if len(now := _contents(container)) != len(old) or not all(map(operator.is_, now, old)):
                is_changed, half = True, len(old) // 2
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(old[:half], old[half:], strict=True))
                else:
                    container.extend(old)
    if is_changed:
        raise NotPlain("the module changes its own attributes")


def record(module: nn.Module, function: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor]) -> Trace:
    """Traces `function`, which uses `module`. Any error means no more than that export must try."""
    state = dict(chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)))
    attributes = {
        f"{path}.{name}".lstrip("."): value
        for path, each in module.named_modules()
        for name, value in vars(each).items()
        if isinstance(value, Tensor)
    }
    recorder = _Recorder({id(tensor): name for name, tensor in reversed((state | attributes).items())})
    fakes, given = {name: recorder.fake(each) for name, each in state.items()}, list(map(recorder.fake, tensors))
    inputs = list(map(recorder.placeholder, given))
    with ExitStack() as stack:
        stack.enter_context(_reparametrize_module(module, fakes, tie_weights=True))
        for context in (_unchanged(module), _compiling_state_context(), recorder.fakes):
            stack.enter_context(context)
        # Below autograd, which is where PyTorch would take its composite operators apart.
        with torch._C._AutoDispatchBelowAutograd(), _WithoutAutocast(), recorder:
            returned = function(*given)
    results, graph = list(map(recorder.node, returned)), recorder.graph
    graph.output(results)
    updated = {updated_placeholder(node) for node in graph.nodes if written_arguments(node.target)}
    own = set(map(id, state.values()))
    if any(id(real) not in own for node, (_, real) in recorder.state.items() if node in updated):
        raise NotPlain("it writes to a tensor that is neither an input nor a buffer")
    if recorder.obstacle or not has_plain_updates(graph):
        raise NotPlain("an operator failed, or a view shows what another has written") from recorder.obstacle
    return Trace(graph, inputs, recorder.state, results, {})
