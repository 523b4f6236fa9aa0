"""A kernel as a PyTorch operator, which is what it becomes when it is called while PyTorch traces."""

import hashlib
import itertools
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch

from tilewright.compiler.targets import Target
from tilewright.errors import ProgramError
from tilewright.ir.expr import Buffer, Var
from tilewright.ir.locks import fork_safe
from tilewright.ir.printer import Names, text
from tilewright.ir.program import Program
from tilewright.language import PrimFunc
from tilewright.runtime.launcher import Launcher, describer, used_by, written_by
from tilewright.torch_private import eval_frame, is_jit_tracing, len_torch_dispatch_stack

Function = TypeVar("Function", bound=Callable[..., Any])
NAMESPACE = "tilewright"
# Apart from Dynamo and TorchScript, every tracer is a dispatch mode. Each call of a kernel asks, so these are bare.
is_dynamo_tracing = torch.compiler.is_dynamo_compiling
is_script_tracing = is_jit_tracing
dispatch_modes = len_torch_dispatch_stack

_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")
_DEFINING = fork_safe(threading.Lock())
_SERIALS = itertools.count()
ENROLLED: WeakValueDictionary[str, Callable[..., Any]] = WeakValueDictionary()


class Definition(NamedTuple):
    """A kernel's program with all its options, the parameters that it returns, and the target that was asked for."""

    function: PrimFunc
    outputs: Sequence[int]
    target: Target


DEFINITIONS: dict[str, Definition] = {}  # By the operator's name.


def enrol(function: Callable[..., Any]) -> str:
    """A name for a kernel or a `tw.jit` function, since Dynamo's graphs hold strings but no objects."""
    handle = f"handle{next(_SERIALS)}"
    ENROLLED[handle] = function
    return handle


def opaque(function: Function) -> Function:
    """After a graph break, Dynamo compiles each function that is called. This keeps it out of one and all below it.

    `torch.compiler.disable` does the same, but imports Dynamo and slows every call.
    """
    frames: Any = eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def specialised(value: Any) -> Any:
    """A symbolic number as a plain one. PyTorch traces again when it changes."""
    if isinstance(value, tuple | list) and any(isinstance(each, torch.SymInt) for each in value):
        return type(value)(map(specialised, value))
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    return value


def as_operator(definition: Definition, launcher: Launcher) -> Callable[..., Any]:
    """PyTorch's caches know an operator only by its name, so that follows from the definition."""
    function, outputs, target = definition
    program = function.program
    if any(buffer.absolute for buffer in written_by(program)):
        message = f"`{program.name}` writes through T.make_tensor, which PyTorch cannot follow while it traces"
        raise ProgramError(message, program.span, help="take the tensors that it writes as T.Tensor parameters")
    identity = repr((text(program), program.sources, outputs, function.pass_configs, function.compile_flags, target))
    name = f"{Names().fresh(program.name)}_{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    with _DEFINING:
        if not hasattr(getattr(torch.ops, NAMESPACE), name):
            _define(name, program, outputs, launcher)
            DEFINITIONS[f"{NAMESPACE}::{name}"] = definition
    operator = getattr(getattr(torch.ops, NAMESPACE), name).default

    def call(*arguments: Any) -> Any:
        if len(arguments) != len(launcher.inputs):
            raise launcher.arguments.wrong_count(arguments)
        results = operator(*arguments)
        return list(results) if len(outputs) > 1 else results

    return call


def _define(name: str, program: Program, outputs: Sequence[int], launcher: Launcher) -> None:
    describe = describer(program, outputs)
    returned = [*outputs, *map(program.arguments.index, program.results)]

    def type_of(position: int, param: Buffer | Var) -> str:
        if isinstance(param, Var):
            return "float" if param.dtype.is_float else "SymInt" if param.dtype.is_integer else "bool"
        return (
            f"Tensor(a{position}!)"
            if param in written_by(program)
            else "Tensor" + "?" * (param not in used_by(program))
        )

    def shapes_only(*arguments: Any) -> Any:
        device = next((each.device for each in arguments if isinstance(each, torch.Tensor)), launcher.kind)
        values = describe(partial(_empty, device), *arguments)
        results = tuple(values[index] for index in returned)
        return results[0] if len(results) == 1 else results or None

    params = ", ".join(f"{type_of(position, param)} a{position}" for position, param in enumerate(launcher.inputs))
    results = "Tensor" if len(returned) == 1 else f"({', '.join(['Tensor'] * len(returned))})"
    _LIBRARY.define(f"{name}({params}) -> {results}", tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, launcher.call, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # As in a plain call, results have no history.
    torch.library.register_fake(f"{NAMESPACE}::{name}", shapes_only, lib=_LIBRARY)


def _empty(device: torch.device | str, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Any:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
