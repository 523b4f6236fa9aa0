"""Runs a `forward` that needs gradients. Dynamo finds its graphs, since it sees what autograd does and our recorder
does not: a custom `Function`, a hook on a tensor, a checkpoint."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from tilewright.graph.pipeline import Settings
from tilewright.graph.training.halves import Half
from tilewright.integrations.module_guards import guard_modules
from tilewright.integrations.training import TrainedGraph
from tilewright.torch_private import dynamo_config

_SERIALS = itertools.count()


class Trainer:
    def __init__(self, forward: Callable[..., Any], target: str) -> None:
        graphs = self._graphs = list[TrainedGraph]()

        def backend(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
            """Dynamo keeps it for good, so it must not hold the module."""
            guard_modules()
            graphs.append(trained := TrainedGraph(graph, examples, Settings(target, door="drop-in")))
            return trained.run

        def run(*args: Any, **kwargs: Any) -> Any:
            return forward(*args, **kwargs)

        # Dynamo keeps graphs, and counts them, for each code object. It remembers which sizes have varied by its name.
        run.__code__ = run.__code__.replace(co_name=f"accelerated{next(_SERIALS)}")
        self._compiled = torch.compile(run, backend=backend)
        self._has_warned = False

    @property
    def halves(self) -> list[Half]:
        return [half for graph in self._graphs for half in graph.engines]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with dynamo_config.patch(suppress_errors=True):  # What Dynamo cannot trace runs in PyTorch.
            result = self._compiled(*args, **kwargs)
        if not (self._graphs or self._has_warned):
            self._has_warned = True
            warnings.warn("a module trains in PyTorch, because Dynamo found no graph in it", stacklevel=5)
        return result
