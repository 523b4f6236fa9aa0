"""Writes down each operator that Python calls, and gives it fake results.

The module keeps its real tensors throughout: a fake takes one's place only inside an operator. So another thread can
run the module, or load a checkpoint into it, meanwhile. Composite operators are recorded whole.
"""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CellType, FunctionType
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, fx, nn

from tilewright.compiler.torch_op import opaque
from tilewright.graph.frontend.ambient import precision
from tilewright.graph.frontend.fakes import Fakes
from tilewright.graph.frontend.fx_graph import storages, written_arguments, written_nodes
from tilewright.graph.frontend.layers import Layers
from tilewright.graph.frontend.layouts import Form, as_extents, is_symbolic, view_of
from tilewright.graph.frontend.symbols import mapped, recorded, with_ratio_as_tensor
from tilewright.guards import Obstacle, Part, Watch, paused, resumed
from tilewright.guards.objects import content_of
from tilewright.ir.size import Size, constant
from tilewright.runtime.arguments import overlaps_itself
from tilewright.torch_private import (
    AutoDispatchBelowADInplaceOrView,
    DataDependentOutputException,
    DisableAutocast,
    DisableTorchDispatch,
    DisableTorchFunction,
    DispatchKey,
    DynamicOutputShapeException,
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    TorchDispatchMode,
    TorchDispatchModeKey,
    compiling_state_context,
    disable_current_modes,
    dispatch_has_kernel_for_dispatch_key,
    get_dispatch_mode,
    pytree,
)

aten = torch.ops.aten
MOST_FOLDED = 4096  # Elements. Each call compares the tensors that a Python number was computed from.
_FAKES_OWN = frozenset(("fake_device", "fake_mode", "constant", "real_tensor", *FakeTensor.__annotations__))
_FAKE = TorchDispatchModeKey.FAKE
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_WITHOUT_EFFECTS = ("aten", "prim", "profiler")  # Their operators that give and write no tensor only answer questions.
# These may give their operand, or a view of it, though their schemas do not say so.
_DROPOUTS = frozenset(("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"))
_HIDDEN_VIEWS = frozenset(
    [
        "atleast_1d",
        "atleast_2d",
        "atleast_3d",
        "broadcast_tensors",
        "cartesian_prod",
        "conj_physical",
        "data",
        "flatten_dense_tensors",
        "meshgrid",
        "sum_to_size",
        "to_dense",
        "type_as",
        "unflatten_dense_tensors",
        "unsafe_chunk",
    ]
)
ON_VALUES = "which depends on a tensor's values"


class NeedsGradients(Obstacle):
    """Autograd would record an operator."""


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """`state` has the placeholder of each tensor that was there before, and `literals` those made of Python numbers.

    With `sees_gradients`, an operator that autograd would record stops the trace.
    """

    supports_higher_order_operators = True
    watch: Watch

    def __init__(self, owner: object, *, sees_gradients: bool) -> None:
        super().__init__()
        self.fakes, self.graph, self._layers = Fakes(), fx.Graph(), Layers(owner)
        self.inputs: dict[fx.Node, Tensor] = {}
        self.state: dict[fx.Node, Part] = {}
        self._uses_gpu = False
        self._borrowed: set[int] = set()  # The storages of the fakes that `torch.from_numpy` gave.
        self.literals: dict[fx.Node, Tensor] = {}
        self.sees_gradients, self._precision, self._is_muted = sees_gradients, precision(), False
        # By the identity of the real tensor, which this keeps alive.
        self._fakes: dict[int, tuple[Tensor, Tensor]] = {}
        self._nodes: dict[int, tuple[fx.Node, tuple[int, Form]]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Below autograd, which would take composite operators apart, and count writes that do not happen."""
        was_caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # It would keep fakes, and give copies of weights.
        try:
            with self.fakes.mode, AutoDispatchBelowADInplaceOrView(), self:
                yield
        finally:
            torch.set_autocast_cache_enabled(was_caching)

    def surroundings(self) -> dict[Callable[..., Any], Callable[[], AbstractContextManager[Any]]]:
        """The contexts in which some of PyTorch's own functions must run during a trace."""
        # Libraries skip their checks of values if PyTorch says that it is compiling. Before torch 2.16 that flag is the
        # whole process's, so it is set only while this thread asks.
        questions = torch.compiler.is_compiling, torch.compiler.is_exporting
        found: dict[Any, Any] = dict.fromkeys(questions, compiling_state_context)
        if sharding := sys.modules.get("torch.distributed.tensor._sharding_prop"):
            # It finds a result's shape by running the operator on whole, empty tensors.
            found[sharding.ShardingPropagator._propagate_tensor_meta_non_cached] = self._muted
        return found

    @contextmanager
    def _muted(self) -> Iterator[None]:
        was_muted, self._is_muted = self._is_muted, True
        try:
            yield
        finally:
            self._is_muted = was_muted

    # ---- Tensors and their nodes ----

    def _placeholder(self, like: Tensor, form: Form | None = None) -> fx.Node:
        """Each has memory of its own. That the real ones do too is checked on each call that writes one."""
        with DisableTorchDispatch(), DisableTorchFunction(), torch.inference_mode(False):
            if like.layout != torch.strided or like.is_nested or like.is_quantized or like.is_conj() or like.is_neg():
                self.watch.stop("it uses a tensor that is not an ordinary dense one")
            fake = self.fakes.like(form or Form.of(like), like.device)
            self._uses_gpu |= like.is_cuda
        with self.graph.inserting_before():
            return self._holding(self.graph.placeholder("tensor"), fake)

    def input(self, real: Tensor, shape: tuple[Size, ...], *, is_state_too: bool) -> Tensor:
        """What the module is given for one of the call's tensors. One that it also holds must be that very object."""
        with disable_current_modes():
            like = real.detach().resolve_conj().resolve_neg()
            if overlaps_itself(real.shape, real.stride()):  # It is copied, as a plan cannot expect this.
                like = torch.empty(real.shape, dtype=real.dtype, device=real.device)
        form, shape = Form.of(like), tuple(map(constant, shape)) if is_state_too else as_extents(shape)
        if form.shape[:1] == (1,) != shape[:1]:  # A batch of one may have any stride. One that grows is outermost.
            form = form._replace(strides=(sys.maxsize, *form.strides[1:]))
        node = self._placeholder(like, form if shape == form.shape else form.dense(shape))
        self.inputs[node], fake = real, node.meta["val"]
        fake.requires_grad_(real.requires_grad)
        vars(fake)["_is_param"] = int(isinstance(real, nn.Parameter))  # `nn.Parameter` itself sets it to True.
        vars(fake).update({name: value for name, value in vars(real).items() if not name.startswith("_")})
        if is_state_too:
            self._fakes[id(real)] = fake, real
        return real if is_state_too else fake

    def lies_as_traced(self, node: fx.Node) -> bool:
        """Whether an input's own strides are those that the code saw. A symbolic one was seen with no gaps."""
        real, fake = self.inputs[node], node.meta["val"]
        if not is_symbolic(fake) and real.shape == fake.shape:
            return bool(real.stride() == fake.stride())
        return real.stride() == Form.of(real).dense().strides

    def fake(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return cast(Tensor, tensor)
        if id(tensor) not in self._fakes:
            if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                self.watch.stop(f"it returns or keeps a {type(tensor).__name__}, which is not a plain tensor")
            node = self._placeholder(tensor)
            self.state[node], self._fakes[id(tensor)] = self.watch.part_of(tensor), (node.meta["val"], tensor)
        return self._fakes[id(tensor)][0]

    def node(self, tensor: Tensor) -> fx.Node:
        """The node that has the present value of `tensor`."""
        fake = self.fake(tensor)
        if id(fake) not in self._nodes:
            self.watch.stop("it uses a fake tensor that is left from another trace")
        node, (memory, form) = self._nodes[id(fake)]
        if (view := view_of(fake)) != (memory, form) and view != (memory, form.resolved()):
            self.watch.stop("it gives a tensor other memory or another shape")
        return node

    def check_tags(self, tensors: Sequence[Tensor]) -> None:
        """A plan gives plain tensors, and sets no attribute on its inputs."""
        given = {id(node.meta["val"]): real for node, real in self.inputs.items()}
        for fake in (*(node.meta["val"] for node in self.inputs), *(x for x in tensors if isinstance(x, FakeTensor))):
            before = vars(given[id(fake)]) if id(fake) in given else {}
            for name, value in vars(fake).items():
                if not name.startswith("_") and name not in _FAKES_OWN and before.get(name, fake) is not value:
                    self.watch.stop(f"it sets the attribute `{name}` of a tensor that outlives the call")

    def is_outside(self, tensor: Tensor) -> bool:
        """Whether the caller or the module holds this very tensor."""
        return not isinstance(tensor, FakeTensor) or any(node.meta["val"] is tensor for node in self.inputs)

    def _holding(self, node: fx.Node, value: Any) -> fx.Node:
        node.meta["val"] = value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node, view_of(value)
        elif isinstance(value, tuple | list):
            for number, part in enumerate(value):
                self._holding(self.graph.call_function(operator.getitem, (node, number)), part)
        return node

    def value(self, tensor: Tensor) -> Tensor:
        """The real elements, for Python to read. They must follow from small tensors of the module's, or from none."""
        with (
            disable_current_modes(),
            DisableTorchFunction(),
            DisableAutocast(),
        ):
            wanted = self.node(tensor)
            needed = {wanted}
            for node in reversed(self.graph.nodes):
                needed.update(node.all_input_nodes if node in needed else ())
            written = {
                each for node in self.graph.nodes for x in written_nodes(node) for each in storages(x.meta["val"])
            }
            values: dict[fx.Node, Any] = {}
            for node in (node for node in self.graph.nodes if node in needed):
                if node in self.inputs or not (node.op == "placeholder" or _is_repeatable(node.target)):
                    self._stop_at_values()
                if not written.isdisjoint(storages(node.meta["val"])):
                    self.watch.stop("it both updates a tensor and reads it as Python numbers")
                if part := self.state.get(node):
                    if node is not wanted and part.value.numel() > MOST_FOLDED:
                        self._stop_at_values()
                    part.content, values[node] = content_of(part.value), part.value.detach()
                elif node in self.literals:
                    values[node] = self.literals[node]
                else:
                    given = mapped(constant, (node.args, node.kwargs))
                    args, kwargs = fx.node.map_arg(given, values.__getitem__)
                    values[node] = node.target(*args, **kwargs)
            return values[wanted]  # type: ignore[no-any-return]

    def _stop_at_values(self) -> NoReturn:
        self.watch.stop(
            f"Python reads a number or takes a branch, {ON_VALUES}",
            help="tw.accelerate compiles the submodules around such code",
        )

    # ---- Operators ----

    @opaque
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunction():  # What is done here is not the module's doing.
            return paused(self._dispatch, operation, types, args, kwargs or {})

    def _dispatch(self, operation: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(not issubclass(each, FakeTensor) and each not in (Tensor, nn.Parameter) for each in types):
            # A subclass, such as a distributed tensor, comes back with plain ones. It expects no composite operator.
            return self._take_apart(operation, args, kwargs) if _is_composite(operation) else NotImplemented
        # PyTorch's own bookkeeping, such as a device mesh's, puts our fakes aside.
        if operation.namespace == "prim" or self._is_muted or get_dispatch_mode(_FAKE) is not self.fakes.mode:
            return operation(*args, **kwargs)
        try:
            if isinstance(operation, HigherOrderOperator):
                if self.watch.is_symbolic:  # Its functions run on each call, and may hold sizes.
                    self.watch.needs_constants(f"it calls `{operation.name()}`")
                return resumed(self._record, *_with_closures_lifted(operation, args, kwargs))
            if _is_taken_apart(operation, args):
                return self._take_apart(operation, args, kwargs)
            return self._record(operation, with_ratio_as_tensor(operation, args, self), kwargs)
        except DataDependentOutputException:
            self._stop_at_values()
        except DynamicOutputShapeException:
            self.watch.stop(f"`{operation._opname}` gives a result whose shape {ON_VALUES.removeprefix('which ')}")
        except Exception as error:
            # The module may catch it, where a real tensor might not have raised it.
            self.watch.obstacle = self.watch.obstacle or error
            raise

    def _take_apart(self, operation: OpOverload, args: Any, kwargs: Any) -> Any:
        with torch.overrides.enable_reentrant_dispatch(), self:
            return resumed(operation._op_dk, _COMPOSITE, *args, **kwargs)

    def _record(self, operation: Any, args: Any, kwargs: Any) -> Any:
        if operation is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            # A literal is made anew on each call, so it may be written.
            self.literals[node := self._placeholder(args[0])] = args[0]
            copy = self._record(aten.lift_fresh_copy.default, (node.meta["val"],), {})
            with disable_current_modes():
                if not args[0].untyped_storage().resizable() and self.watch.shares_an_array(args[0]):
                    self._borrowed.update(storages(copy))
            return copy
        tags = getattr(operation, "tags", ())
        if torch.Tag.data_dependent_output in tags:
            args, kwargs = pytree.tree_map_only(Tensor, self.value, (args, kwargs))
            with disable_current_modes():
                return operation(*args, **kwargs)
        if torch.Tag.inplace_view in tags and operation is not aten.detach_.default and self.is_outside(args[0]):
            self.watch.stop(f"`{operation._opname}` changes the shape or the memory of a tensor that outlives the call")
        operands: list[Tensor] = []

        def node_of(argument: Any) -> Any:
            operands.extend([argument] if isinstance(argument, Tensor) else ())
            return self.node(argument) if isinstance(argument, Tensor) else recorded(argument)

        nodes: Any = fx.node.map_aggregate((args, kwargs), node_of)
        self._check_modes(operation, operands)
        args, kwargs = fx.node.map_arg(nodes, lambda node: node.meta["val"])
        with DisableAutocast() if isinstance(operation, OpOverload) else nullcontext():
            result = self.fakes.call(operation, args, kwargs)
        is_answer = getattr(operation, "namespace", "") in _WITHOUT_EFFECTS and not isinstance(
            result, Tensor | tuple | list
        )
        if written_arguments(operation) or not is_answer or "assert" in operation.__name__:
            node = self._holding(self.graph.call_function(operation, tuple(nodes[0]), dict(nodes[1])), result)
            node.meta["layer"] = self._layers.current()
            for written in (each.meta["val"] for each in written_nodes(node)):
                torch.autograd.graph.increment_version(written)
                if not self._borrowed.isdisjoint(storages(written)):
                    self.watch.stop("it writes an array, through a tensor that shares its memory")
        return result

    def _check_modes(self, operation: Any, operands: Sequence[Tensor]) -> None:
        if operation is not aten.detach.default:
            self.check_gradients(operands)
        if operands and operands[0].dtype is torch.float32 and self._uses_gpu and precision() != self._precision:
            self.watch.stop("it switches TF32 on or off")

    def check_gradients(self, tensors: Sequence[Tensor]) -> None:
        if self.sees_gradients and torch.is_grad_enabled():
            with DisableTorchFunction():
                if any(each.requires_grad for each in tensors):
                    self.watch.obstacle = self.watch.obstacle or NeedsGradients("gradients are needed")
                    raise self.watch.obstacle


def _is_repeatable(operation: Any) -> bool:
    if operation is operator.getitem:
        return True
    is_builtin = isinstance(operation, OpOverload) and operation.namespace == "aten"
    return is_builtin and torch.Tag.nondeterministic_seeded not in operation.tags and "empty" not in operation._opname


def _is_taken_apart(operation: OpOverload, args: Sequence[Any]) -> bool:
    """Whether a composite operator must be recorded as its pieces, since something that matters happens among them."""
    name = operation._opname
    if operation.namespace != "aten" or name in _HIDDEN_VIEWS:
        needs_it = True  # A user's own composite is Python, which may read anything.
    elif name.removesuffix("_") in _DROPOUTS or (name == "einsum" and len(args[1]) == 1):
        needs_it = True
    else:
        needs_it = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        needs_it = needs_it and not operation.is_view and not _has_autocast_rule(operation)
    return needs_it and _is_composite(operation)


def _is_composite(operation: Any) -> bool:
    is_dispatched = isinstance(operation, OpOverload) and operation.namespace != "prim"
    return is_dispatched and dispatch_has_kernel_for_dispatch_key(operation.name(), _COMPOSITE)


def _has_autocast_rule(operation: OpOverload) -> bool:
    keys = (DispatchKey.AutocastCUDA, DispatchKey.AutocastCPU)
    return any(dispatch_has_kernel_for_dispatch_key(operation.name(), key) for key in keys)


def _with_closures_lifted(operation: Any, args: Any, kwargs: Any) -> tuple[Callable[..., Any], Any, Any]:
    """PyTorch runs the functions of `torch.cond` and its like on each call. Fakes that they hold become operands."""

    def rebuilt(value: Any, replace: Callable[[Tensor], Tensor], depth: int = 0) -> Any:
        if isinstance(value, FakeTensor) and depth:
            return replace(value)
        if type(value) in (tuple, list):
            return type(value)(rebuilt(each, replace, depth) for each in value)
        if type(value) is not FunctionType or not value.__closure__ or depth > 4:
            return value
        cells = tuple(CellType(rebuilt(cell.cell_contents, replace, depth + 1)) for cell in value.__closure__)
        function = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
        function.__kwdefaults__ = value.__kwdefaults__
        return function

    def lifted(args: Any, kwargs: Any, closed: Sequence[Tensor]) -> Any:
        tensors = iter(closed)
        return operation(*rebuilt(tuple(args), lambda _: next(tensors)), **kwargs)

    held: list[Tensor] = []
    rebuilt(args, lambda fake: held.append(fake) or fake)  # type: ignore[func-returns-value]
    lifted.__name__ = operation.name()
    return lifted, (args, kwargs, held), {}
