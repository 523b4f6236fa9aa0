"""What `bench` and `explain` look at: the kernels and engines of a script, which is watched while it runs."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import torch

from tilewright.cli.exports import engine_of_export
from tilewright.cli.scripts import run_script
from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.torch_op import dispatch_modes, is_dynamo_tracing
from tilewright.errors import ArgumentError
from tilewright.graph.engine.engine import Engine
from tilewright.runtime.arguments import as_tensor
from tilewright.torch_private import pytree

_OUR_OWN_CALLERS = ("tilewright.graph.", "tilewright.executor.", "tilewright.compiler.tuning.search")


@dataclass(frozen=True)
class Subject:
    """A kernel or an engine, and the arguments of its last call. `args` is None if it was only compiled."""

    function: JITKernel | Engine
    args: Sequence[Any] | None
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        function = self.function
        return function.program.name if isinstance(function, JITKernel) else type(function._module).__name__

    @property
    def inputs(self) -> str:
        tensors = (each for each in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(each, torch.Tensor))
        return ", ".join(f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)}" for each in tensors)

    def call(self) -> Any:
        with torch.inference_mode():  # It may write to tensors that were made in this mode.
            return self.function(*self.args or (), **self.kwargs)


def _is_the_scripts_own() -> bool:
    """The graph compiler and the autotuner also make and call kernels, partly on other threads."""
    if threading.current_thread() is not threading.main_thread() or dispatch_modes():
        return False
    frames = traceback.walk_stack(sys._getframe())
    return not any(str(frame.f_globals.get("__name__")).startswith(_OUR_OWN_CALLERS) for frame, _ in frames)


@contextmanager
def _watched(
    owner: type, method: str, note: Callable[[Any, Sequence[Any], Mapping[str, Any]], object]
) -> Iterator[None]:
    original = getattr(owner, method)

    @wraps(original)
    def watching(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if not is_dynamo_tracing() and _is_the_scripts_own():
            note(self, args, kwargs)
        return result

    setattr(owner, method, watching)
    try:
        yield
    finally:
        setattr(owner, method, original)


def subjects_of(script: str, arguments: Sequence[str], *, is_module: bool) -> list[Subject]:
    if script.endswith(".pt2") and not is_module:
        return [Subject(*engine_of_export(Path(script), keeps_ranges=False))]
    found: dict[JITKernel | Engine, Subject] = {}

    def note(function: JITKernel | Engine, args: Sequence[Any] | None, kwargs: Mapping[str, Any]) -> None:
        found[function] = Subject(function, args, kwargs)

    with (
        _watched(JITKernel, "__init__", lambda kernel, *_: note(kernel, None, {})),
        _watched(JITKernel, "__call__", lambda kernel, args, _: note(kernel, [*map(as_tensor, args)], {})),
        _watched(Engine, "__call__", note),
    ):
        run_script(script, arguments, is_module=is_module)
    if not found:
        raise ArgumentError(f"{script} compiled no kernel and called no engine")
    return list(found.values())
