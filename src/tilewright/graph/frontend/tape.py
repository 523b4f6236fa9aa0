"""Traces PyTorch's own rewritings of operators, which need none of the care that a user's code does."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from tilewright.graph.frontend.fakes import Fakes
from tilewright.graph.frontend.layouts import Form
from tilewright.graph.frontend.symbols import mapped, recorded, with_ratio_as_tensor
from tilewright.torch_private import AutoDispatchBelowADInplaceOrView, TorchDispatchMode


class Tape(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, fakes: Fakes) -> None:
        super().__init__()
        self.fakes, self.graph = fakes, fx.Graph()
        self._nodes: dict[int, fx.Node] = {}
        self._is_muted, self.layer = False, ""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Below autograd, which would take composite operators apart."""
        with torch.no_grad(), self.fakes.mode, AutoDispatchBelowADInplaceOrView(), self:
            yield

    def placeholder(self, form: Form, device: torch.device) -> Tensor:
        self._hold(self.graph.placeholder("tensor"), fake := self.fakes.like(form, device))
        return fake  # type: ignore[no-any-return]

    def nodes(self, arguments: Any) -> Any:
        """Raises `KeyError` for a tensor that no operator made."""
        return fx.node.map_aggregate(arguments, lambda x: self._nodes[id(x)] if isinstance(x, Tensor) else recorded(x))

    def add(self, target: Any, args: Any, kwargs: Any, result: Any) -> None:
        args, kwargs = self.nodes((args, kwargs))
        self._hold(self.graph.call_function(target, tuple(args), dict(kwargs)), result)

    def whole(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Records a call as one node."""
        self._is_muted = True
        result = function(*args, **kwargs)
        self._is_muted = False
        self.add(function, args, kwargs, result)
        return result

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation.namespace == "prim":
            return operation(*args, **kwargs or {})
        args = with_ratio_as_tensor(operation, args, self)
        result = self.fakes.call(operation, *mapped(recorded, (args, kwargs or {})))
        if not self._is_muted and (result is None or isinstance(result, Tensor | tuple | list)):
            self.add(operation, args, kwargs or {}, result)
        return result

    def _hold(self, node: fx.Node, value: Any) -> None:
        node.meta.update(val=value, layer=self.layer)
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
        for number, part in enumerate(value if isinstance(value, tuple | list) else ()):
            self._hold(self.graph.call_function(operator.getitem, (node, number)), part)
