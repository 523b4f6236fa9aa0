"""What Dynamo sees in place of a kernel or a `tw.jit` function, so that it never traces the compiler itself.

Importing this imports Dynamo, which takes a second. So only code that Dynamo is already tracing does.
"""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from tilewright.compiler.torch_op import ENROLLED
from tilewright.guards import dependencies
from tilewright.language.types.values import dtype
from tilewright.torch_private import GlobalStateSource, Guard, TracingContext


class _Built:
    """The kernels that factories gave. Dynamo reads an attribute when it is asked for, but copies a dict only once."""


def _guarded(handle: str, args: Any, kwargs: Any) -> Any:
    """The graph will hold the kernel that this call finds. So Dynamo must check the guards of that kernel's trace."""
    with dependencies() as used:
        result = ENROLLED[handle](*args, **kwargs)

    def install(builder: Any, _: object) -> None:
        for guards in used:
            builder.guard_manager.root.add_lambda_guard(lambda _, each=guards: each.holds(), ["tw.jit's guards"], None)

    if used and (context := TracingContext.try_get()):
        context.guards_context.dynamo_guards.add(Guard(GlobalStateSource(), install))
    return result


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _launch(handle: str, /, *args: Any, **kwargs: Any) -> Any:
    """One node of Dynamo's graph. The tracer that comes next runs it, and finds the kernel's operator."""
    return _guarded(handle, args, kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _kernel_from(handle: str, /, *args: Any, **kwargs: Any) -> str:
    """The kernel's name in `_Built`, or "" if the function is no factory, but an eager one that takes no tensor."""
    result = _guarded(handle, args, kwargs)
    if not callable(result):
        return ""
    setattr(_Built, result._handle, result)
    return str(result._handle)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_the_graph(handle: str, /, *args: Any, **kwargs: Any) -> Any:
    return ENROLLED[handle](*args, **kwargs)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, torch.Tensor | int | float | str | torch.dtype)


def _plain(value: Any, *, fixed: bool) -> Any:
    """`T.float16` becomes its name. A `fixed` number is one that the graph is specialised to."""
    if isinstance(value, tuple | list):
        return type(value)([_plain(each, fixed=fixed) for each in value])
    if isinstance(value, dtype):
        return value.name
    return guard_scalar(value) if fixed and isinstance(value, int | float) else value


def call(handle: str, args: tuple[Any, ...], kwargs: dict[str, Any], *, may_be_a_factory: bool) -> Any:
    values = (*args, *kwargs.values())
    if not _is_plain(values):
        return _outside_the_graph(handle, *args, **kwargs)
    fixed = may_be_a_factory and not any(isinstance(each, torch.Tensor) for each in values)
    args, kwargs = _plain(args, fixed=fixed), {name: _plain(each, fixed=fixed) for name, each in kwargs.items()}
    kernel = _kernel_from(handle, *args, **kwargs) if fixed else ""
    return getattr(_Built, kernel) if kernel else _launch(handle, *args, **kwargs)
