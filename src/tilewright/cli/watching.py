"""Runs a script, and notes the last call of each kernel, engine, `generate()` and training graph that it makes."""

import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any

from tilewright.cli import subjects
from tilewright.cli.exports import engine_of_export, is_export
from tilewright.cli.scripts import run_script
from tilewright.cli.subjects import Subject, replaced
from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.torch_op import dispatch_modes, is_dynamo_tracing
from tilewright.errors import ArgumentError
from tilewright.executor.saved.engine import LoadedEngine
from tilewright.executor.saved.file import is_container
from tilewright.graph.engine.engine import Engine
from tilewright.integrations.accelerate.drop_in import Forward
from tilewright.integrations.accelerate.modules import engines
from tilewright.integrations.training import TrainedGraph
from tilewright.runtime.arguments import as_tensor

_OUR_OWN_CALLERS = ("tilewright.graph.", "tilewright.executor.", "tilewright.compiler.tuning.search")
Describe = Callable[[Any, Sequence[Any], dict[str, Any]], Subject | None]


def _is_the_scripts_own() -> bool:
    """The graph compiler and the autotuner also make and call kernels, partly on other threads."""
    if threading.current_thread() is not threading.main_thread() or dispatch_modes():
        return False
    frames = traceback.walk_stack(sys._getframe())
    return not any(str(frame.f_globals.get("__name__")).startswith(_OUR_OWN_CALLERS) for frame, _ in frames)


def _generation(generate: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Subject | None:
    used = engines(generate._model)
    return subjects.of_generation(generate, args, kwargs, used[0].report().target) if used else None


def _training(graph: TrainedGraph, args: Sequence[Any], _: object) -> Subject | None:
    return subjects.of_training(graph, args) if graph.engines and graph.engines[0].has_run else None


class _Watcher(ExitStack):
    """It pauses within `generate()`, whose calls are a part of it, and after the script, as bound methods remain."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[object, Subject] = {}
        self._is_paused, self._watches_generate = False, False
        self.callback(setattr, self, "_is_paused", True)

    def watch(self, owner: type, method: str, describe: Describe) -> None:
        original = vars(owner)[method]

        @wraps(original)
        def watching(called: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_tracing() or self._is_paused:
                return original(called, *args, **kwargs)
            self._is_paused = describe is _generation
            try:
                result = original(called, *args, **kwargs)
            finally:
                self._is_paused = False
            if _is_the_scripts_own() and (subject := describe(called, args, kwargs)):
                self.found[called] = subject
            return result

        self.enter_context(replaced(owner, method, watching))

    def watch_generate(self, *_: Any) -> None:
        """Only once the script has accelerated such a model, since transformers takes seconds to import."""
        models = sys.modules.get("tilewright.integrations.transformers.models")
        if models is not None and not self._watches_generate:
            self._watches_generate = True
            self.watch(models._Generate, "__call__", _generation)


def subjects_of(script: str, arguments: Sequence[str], *, is_module: bool) -> list[Subject]:
    """A file is known by its content, or if that is damaged, by its suffix."""
    path = Path(script)
    if not is_module and (is_container(path) or path.suffix == ".engine"):
        return subjects.of_saved_engine(path)
    if not is_module and (is_export(path) or path.suffix == ".pt2"):
        return [subjects.of_engine(*engine_of_export(path, keeps_ranges=False))]
    with _Watcher() as watcher:
        watcher.watch(JITKernel, "__init__", lambda kernel, *_: subjects.of_kernel(kernel, None))
        watcher.watch(
            JITKernel, "__call__", lambda kernel, args, _: subjects.of_kernel(kernel, [*map(as_tensor, args)])
        )
        watcher.watch(Engine, "__call__", subjects.of_engine)
        watcher.watch(LoadedEngine, "__call__", subjects.of_loaded_engine)
        watcher.watch(Forward, "__init__", watcher.watch_generate)
        watcher.watch(TrainedGraph, "run", _training)
        run_script(script, arguments, is_module=is_module)
    if not watcher.found:
        raise ArgumentError(f"{script} compiled no kernel and called no engine")
    return list(watcher.found.values())
