"""A LoRA's strength reaches the kernels as a tensor, so that changing it needs no new plan."""

import threading
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from diffusers.utils.peft_utils import scale_lora_layers, unscale_lora_layers
from torch import Tensor, nn


class _TracedTable(MutableMapping[str, Any]):
    """Stands for a layer's strengths during a trace. Only the tracing thread finds tensors in it."""

    def __init__(self, table: dict[str, float], tensor: Tensor, first: int) -> None:
        self.table, self._tensor, self._thread = table, tensor, threading.get_ident()
        self._positions = {name: first + number for number, name in enumerate(table)}

    def __getitem__(self, name: str) -> Any:
        return self._tensor[self._positions[name]] if threading.get_ident() == self._thread else self.table[name]

    def __setitem__(self, name: str, value: float) -> None:
        if threading.get_ident() == self._thread:
            raise NotImplementedError("it changes the strength of a LoRA")
        self.table[name] = value

    def __delitem__(self, name: str) -> None:
        del self.table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.table)

    def __len__(self) -> int:
        return len(self.table)


class Strengths:
    """The strength of each LoRA in each layer. peft keeps them as Python numbers, which a trace would build in."""

    original: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        self.original = function
        self.tables: list[dict[str, float]] = []
        self._layers: list[Any] = []
        self._names: list[object] = []
        self.tensor = torch.empty(0)
        self._sent: list[float] | None = []

    def find(self, module: nn.Module, device: torch.device) -> bool:
        """Gets ready for a trace, and says whether that took a new tensor, which earlier plans do not read."""
        self._layers = [x for x in module.modules() if hasattr(x, "lora_A") and type(vars(x).get("scaling")) is dict]
        self.tables = [layer.scaling for layer in self._layers]
        names: list[object] = [(id(table), name, device) for table in self.tables for name in table]
        if is_new := names != self._names:
            self._names, self._sent = names, None
            with torch.inference_mode(False):
                self.tensor = torch.empty(len(names), dtype=torch.float32, device=device)
        for layer in self._layers:
            if layer.disable_adapters and layer.merged:
                layer.unmerge()  # Its forward would, and a plan for doing that once is not worth building.
        return is_new

    @property
    def unread(self) -> list[object]:
        """What a trace must not look into: the tables, and each layer's record of how it was made, with its name."""
        return [*self.tables, *(vars(layer)["kwargs"] for layer in self._layers if "kwargs" in vars(layer))]

    def send(self) -> None:
        values = [value for table in self.tables for value in table.values()]
        if any(isinstance(each, Tensor) for each in values):  # For hot swapping, which writes them in place.
            found = (torch.as_tensor(each, dtype=torch.float32, device=self.tensor.device) for each in values)
            self.tensor.copy_(torch.stack([each.detach().view(()) for each in found]))
            self._sent = None
        elif values != self._sent:
            self.tensor.copy_(torch.tensor(values, dtype=torch.float32))
            self._sent = values

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            for layer, table, first in zip(
                self._layers, self.tables, accumulate(map(len, self.tables), initial=0), strict=False
            ):
                vars(layer)["scaling"] = _TracedTable(table, self.tensor, first)
            return self.original(*args, **kwargs)
        finally:
            for layer, table in zip(self._layers, self.tables, strict=True):
                vars(layer)["scaling"] = table


@contextmanager
def scaled(module: nn.Module, kwargs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Applies the scale that a network would take from its options, and so inside the trace. Gives the rest."""
    name = next((name for name in kwargs if name.endswith("attention_kwargs") and kwargs[name] is not None), None)
    code = getattr(type(module).forward, "__code__", None)
    if name is None or code is None or scale_lora_layers.__name__ not in code.co_names:
        yield kwargs
        return
    options = dict(kwargs[name])
    scale = options.pop("scale", 1.0)
    scale_lora_layers(module, scale)
    try:
        yield kwargs | {name: options or None}
    finally:
        unscale_lora_layers(module, scale)
