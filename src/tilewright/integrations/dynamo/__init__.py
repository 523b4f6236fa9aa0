"""The back end of `torch.compile(model, backend="tilewright")`, which PyTorch finds through an entry point."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from tilewright.compiler.targets import Target
from tilewright.errors import ArgumentError
from tilewright.executor.arguments import Call
from tilewright.graph.engine.engine import Engine
from tilewright.graph.frontend import ambient
from tilewright.graph.pipeline import Settings
from tilewright.integrations.accelerate.drop_in import DropInEngine, InPyTorch, serve
from tilewright.integrations.accelerate.held import Held
from tilewright.integrations.dynamo.graphs import (
    carrier,
    placeholders,
    read_sizes_from_tensors,
    unwrap_numbers,
    use_real_autocast,
    varying_axes,
)
from tilewright.integrations.module_guards import guard_modules
from tilewright.integrations.training import TrainedGraph, needs_gradients

MOST_ENGINES = 32


class _Bound(nn.Module):
    """Dynamo passes a module's weights as arguments. This holds them again, so that they are read where they lie."""

    def __init__(self, graph: fx.GraphModule, weights: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.graph = graph
        self.names = [node.name if position in weights else None for position, node in enumerate(placeholders(graph))]
        for position, tensor in weights.items():
            hold: Any = self.register_parameter if isinstance(tensor, nn.Parameter) else self.register_buffer
            hold(self.names[position], tensor)

    def forward(self, *inputs: Any) -> Any:
        others = iter(inputs)
        return self.graph(*(next(others) if name is None else getattr(self, name) for name in self.names))


class _GraphEngine(DropInEngine):
    """`axes` says for each of the module's inputs which of its axes are symbolic."""

    def __init__(self, module: _Bound, settings: Settings, axes: Sequence[tuple[bool, ...]]) -> None:
        super().__init__(module, module, inspect.signature(module.forward), settings)
        self._axes = axes

    @property
    def name(self) -> str:
        return "a graph of torch.compile"

    def _varying(self, call: Call) -> list[tuple[bool, ...]]:
        return [axes for leaf, axes in zip(call.leaves, self._axes, strict=True) if isinstance(leaf, Tensor)]


class _Served(NamedTuple):
    """An engine, and the weights that it holds by their positions among the graph's inputs."""

    weights: dict[int, Tensor]
    engine: Engine

    @property
    def engines(self) -> list[Engine]:
        return [self.engine]


class _Runner:
    """Runs one graph, for every module that Dynamo finds it to fit."""

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any], settings: Settings) -> None:
        use_real_autocast(graph)
        self._is_number = unwrap_numbers(graph)
        self._unread, self._carried = read_sizes_from_tensors(graph)
        # Dynamo's graph writes its code on first use. In a trace, that would be a side effect for each call to repeat.
        graph.code  # noqa: B018
        self._axes = [
            (False, True) if k in self._carried else varying_axes(x) for k, x in enumerate(placeholders(graph))
        ]
        self._graph, self._settings, self._has_warned = graph, settings, False
        self._parameters = [k for k, each in enumerate(examples) if isinstance(each, nn.Parameter)]
        self._weights = [
            k
            for k, each in enumerate(examples)
            if (k in self._parameters or hasattr(each, "_dynamo_static_input_type")) and not self._is_number[k]
        ]

    def _engine_for(self, values: Sequence[Any]) -> tuple[dict[int, Tensor], Engine]:
        parameters = [values[k] for k in self._parameters]
        engines, key = Held.on(next(iter(parameters), self)), (self, *map(id, parameters))
        held, engine = engines.get(key) or ({k: values[k] for k in self._weights}, None)
        # A buffer that has been replaced may be replaced on every call, so from then on it is an input.
        weights = {k: tensor for k, tensor in held.items() if values[k] is tensor}
        if engine is None or len(weights) < len(held):
            axes = [each for k, each in enumerate(self._axes) if k not in weights]
            engine = _GraphEngine(_Bound(self._graph, weights), self._settings, axes)
            engines[key] = _Served(weights, engine)
            for oldest in list(engines)[:-MOST_ENGINES]:
                engines.pop(oldest, None)
        return weights, engine

    def _device_of(self, values: Sequence[Any]) -> torch.device:
        """Where the engine will run. A tensor with no axes may be on the CPU in any case."""
        devices = (each.device for each in values if isinstance(each, Tensor) and (each.dim() or not each.is_cpu))
        return next(devices, None) or torch.device(
            "cuda" if Target.parse(self._settings.target).kind == "cuda" else "cpu"
        )

    def run(self, *given: Any) -> Any:
        values = [each.item() if is_number else each for each, is_number in zip(given, self._is_number, strict=True)]
        for position in self._unread:
            values[position] = None
        for position in self._carried:
            values[position] = carrier(values[position], self._device_of(values))
        try:
            if observer := ambient.observer():
                raise InPyTorch(f"it is called under {observer}")
            weights, engine = self._engine_for(values)
            return serve(engine, *(each for k, each in enumerate(values) if k not in weights))
        except InPyTorch as verdict:
            if str(verdict) and not self._has_warned:
                self._has_warned = True
                warnings.warn(f"a graph of torch.compile runs in PyTorch, because {verdict}", stacklevel=2)
        return self._graph(*values)


def backend(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """`options` may hold "target" and "tune", as for `compile_model`. The mode "max-autotune" also tunes."""
    options = {"target": "auto", "tune": (mode or "").startswith("max-autotune"), **(options or {})}
    if unknown := options.keys() - {"target", "tune"}:
        raise ArgumentError(
            f"the tilewright back end has no option {unknown.pop()!r}", note='it has "target" and "tune"'
        )
    Target.parse(options["target"])
    settings = Settings(options["target"], options["tune"], door="drop-in")
    guard_modules()
    if not needs_gradients(graph):
        return _Runner(graph, examples, settings).run
    trained = TrainedGraph(graph, examples, settings)
    if (parameter := next((each for each in examples if isinstance(each, nn.Parameter)), None)) is not None:
        Held.on(parameter)[trained] = trained
    return trained.run
