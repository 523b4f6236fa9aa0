"""Traces a module: by recording it if that is enough, and otherwise with `torch.export`."""

import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import _pytree as pytree

from tilewright.errors import ProgramError, Span, TilewrightError
from tilewright.graph.calls import Call, Outline
from tilewright.graph.recording import NotPlain, record
from tilewright.graph.traces import Trace, has_plain_updates
from tilewright.graph.untraced import Guard, Tensors, folding_guard

# While a module is traced, its parameters are replaced by fakes. Whoever reads a module's state holds this lock,
# and so does whoever traces, since PyTorch has one stack of tracing modes for the whole process.
MODULE_LOCK = threading.RLock()
_ROOT = "module"
_TORCH_FOLDER = torch.__path__[0]
log = logging.getLogger("tilewright")


@dataclass(frozen=True)
class Capture:
    """`trace` takes and returns flat tensors, of which `outline` makes the result.

    `spelled_out` are the tensors whose values Python read, and which the trace therefore holds as numbers.
    """

    trace: Trace
    outline: Outline
    spelled_out: Sequence[Tensor]


class _Flat(nn.Module):
    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.add_module(_ROOT, module)
        self.function = function

    def forward(self, *tensors: Tensor) -> Any:
        return self.function(*tensors)


def capture(module: nn.Module, function: Callable[..., Any], call: Call) -> Capture:
    """Traces `function`, which is the module or one of its methods. The call's tensors must be distinct."""
    outlines: list[Outline] = []
    guard = Guard()

    def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
        if (mode := get_proxy_mode()) is not None:
            mode.tracer.record_stack_traces = False  # They are slow to make, and nothing reads them.
        results: list[Tensor] = []
        before = [(each, dict(each._buffers)) for each in module.modules() if each._buffers]
        with guard:
            returned = call.with_tensors(tensors).apply(function)
        outlines.append(Outline(returned, results))
        if updates := _undo_assignments(before):
            results = [each.clone() for each in results]  # They may be views of what is about to be overwritten.
            for buffer, value in [(buffer, value.clone()) for buffer, value in updates]:
                buffer.copy_(value)
        return tuple(results)

    try:
        with MODULE_LOCK, torch.no_grad(), warnings.catch_warnings(), _frozen_if_made_for_inference(module):
            warnings.simplefilter("ignore", FutureWarning)
            trace = _recorded(module, flat, call.tensors) or _exported(module, flat, call.tensors, guard.spelled_out)
    except TilewrightError:
        raise
    except Exception as error:
        raise ProgramError(
            f"{type(module).__name__} cannot be exported: {type(error).__name__}: {_first_line(error)}",
            _users_line(error),
            help="torch.export must be able to trace it, so its control flow cannot depend on a tensor's values; "
            'torch.compile(module, backend="tilewright") compiles the parts between such branches',
        ) from error
    return Capture(trace, outlines[-1], list(guard.spelled_out.values()))


def _recorded(module: nn.Module, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Trace | None:
    try:
        return record(module, function, tensors)
    except (Exception, NotPlain) as obstacle:
        log.info("%s is traced by torch.export, which is slower: %r", type(module).__name__, obstacle)
        return None


def _exported(
    module: nn.Module, function: Callable[..., Any], tensors: Sequence[Tensor], spelled_out: Tensors
) -> Trace:
    def guarded(*fakes: Tensor) -> Any:
        with mode:
            return function(*fakes)

    holder = _Flat(module, guarded)
    # Writing the graph out as Python would take a fifth of the time.
    with folding_guard(spelled_out) as mode, _use_lazy_graph_module(True):
        program = torch.export.export(holder, tuple(tensors), strict=False)
    if not has_plain_updates(program.graph):
        program = program.run_decompositions({})
    trace, signature, named = Trace(program.graph, [], {}, [], {}), program.graph_signature, {}
    for node, given in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        name = given.target or node.name
        named[name] = node
        if given.kind == InputKind.USER_INPUT:
            trace.inputs.append(node)
        elif given.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            tensor = program.constants[name] if given.kind == InputKind.CONSTANT_TENSOR else attrgetter(name)(holder)
            trace.state[node] = name.removeprefix(f"{_ROOT}."), tensor
        else:
            raise ProgramError(f"the module's input `{name}` is a {given.kind.name.lower()}, which is not supported")
    returned: Any = program.graph.output_node().args[0]
    for node, taken in zip(returned, signature.output_specs, strict=True):
        if taken.kind == OutputKind.USER_OUTPUT:
            trace.results.append(node)
        else:
            trace.updates[named[str(taken.target)]] = node
    return trace


def _undo_assignments(before: Sequence[tuple[nn.Module, Mapping[str, Tensor | None]]]) -> list[tuple[Tensor, Tensor]]:
    """The buffers that `forward` has replaced, each with its new value. Export itself would forget those."""
    uses, updates = Counter(id(old) for _, buffers in before for old in buffers.values()), []
    for module, buffers in before:
        for name, old in buffers.items():
            if (new := module._buffers.get(name)) is old:
                continue
            module._buffers[name] = old
            if new is None or old is None or (new.shape, new.dtype) != (old.shape, old.dtype) or uses[id(old)] > 1:
                message = (
                    f"`{type(module).__name__}.{name}` is replaced by a tensor that cannot take its place in memory"
                )
                warnings.warn(f"{message}, so every call of the engine starts from its present value", stacklevel=1)
            else:
                updates.append((old, new))
    return updates


@contextmanager
def _frozen_if_made_for_inference(module: nn.Module) -> Iterator[None]:
    """Export cannot make stand-ins for parameters that were made in inference mode and yet require gradients."""
    parameters = [each for each in module.parameters() if each.requires_grad and each.is_inference()]
    try:
        for each in parameters:
            each.requires_grad_(False)
        yield
    finally:
        with torch.inference_mode():
            for each in parameters:
                each.requires_grad_(True)


def is_capturing(*arguments: Any) -> bool:
    """Whether a call with these arguments is being traced."""
    return torch._guards.active_fake_mode() is not None or any(map(is_fake, pytree.tree_leaves(arguments)))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def _users_line(error: Exception) -> Span | None:
    """The innermost line of the traceback that is not PyTorch's."""
    span, entry = None, error.__traceback__
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        if not file.startswith((_TORCH_FOLDER, "<")) and file != __file__:
            span = Span(file, entry.tb_lineno)
        entry = entry.tb_next
    return span
