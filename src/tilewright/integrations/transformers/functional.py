"""Compiles any call that has a cache, as a function from the cache's tensors to its next ones.

The trace runs transformers' own cache classes, so whatever state a model keeps is served, and with PyTorch's very
semantics. A growing cache is copied by each call, as it is in PyTorch; `decoder.py` is the fast path that avoids that.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.executor.arguments import Call
from tilewright.graph.pipeline import Settings
from tilewright.integrations.accelerate.drop_in import DropInEngine, InPyTorch, serve
from tilewright.integrations.transformers.request import cache_in
from tilewright.integrations.transformers.rotary import Rescaling
from tilewright.integrations.transformers.stand_ins import RESCALING_CLASSES, standing_in

MOST_PLANS = 12  # For one text, or one form of call. A model that needs more has a plan for each length.
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, type)
_LENGTHS = ("cumulative_length", "cumulative_length_int")


def _is_part(value: object) -> bool:
    """Whether it is a cache or one of its layers."""
    return hasattr(value, "reorder_cache") and not isinstance(value, type)


def _taken_apart(value: Any, tensors: list[Tensor], device: torch.device, name: object = None) -> Any:
    """Appends the tensors, and gives all the rest. A length that grows becomes that of a blank tensor."""
    if isinstance(value, Tensor):
        tensors.append(value.contiguous() if value.dim() else value.to(device))
        return (Tensor,)
    if type(value) is int and name in _LENGTHS:
        tensors.append(torch.empty(value, dtype=torch.uint8, device=device))
        return (len,)
    if isinstance(value, _PLAIN):
        return type(value), value
    if type(value) in (list, tuple):
        return type(value), tuple(_taken_apart(each, tensors, device) for each in value)
    if type(value) is defaultdict:
        return defaultdict, _taken_apart(dict(value), tensors, device), value.default_factory
    if type(value) is dict or _is_part(value):
        items = value if type(value) is dict else vars(value)
        return type(value), tuple((key, _taken_apart(each, tensors, device, key)) for key, each in items.items())
    raise InPyTorch(f"its cache holds a {type(value).__name__}")


def _put_together(form: Any, tensors: Iterator[Tensor]) -> Any:
    kind = form[0]
    if len(form) == 1:
        return next(tensors) if kind is Tensor else next(tensors).shape[0]
    if issubclass(kind, _PLAIN):
        return form[1]
    if kind is defaultdict:
        return defaultdict(form[2], _put_together(form[1], tensors))
    if kind in (list, tuple):
        return kind(_put_together(each, tensors) for each in form[1])
    items = {key: _put_together(each, tensors) for key, each in form[1]}
    if kind is dict:
        return items
    made = object.__new__(kind)
    vars(made).update(items)
    return made


def _adopted(old: Any, new: Any) -> Any:
    """`new`, in the objects of `old`: the caller holds the cache, and may hold its layers."""
    if type(old) is list and type(new) is list:
        old[:] = [*map(_adopted, old, new), *new[len(old) :]]
    elif _is_part(old) and type(old) is type(new):
        vars(old).update({name: _adopted(vars(old).get(name), each) for name, each in vars(new).items()})
    else:
        return new
    return old


class _FunctionalEngine(DropInEngine):
    is_part = True  # Lengths that follow each other are no traffic to build ahead for.
    new_plans = 0

    def _admit(self, call: Call, key: Hashable) -> None:
        others = sum(each.key == key and each.sizes_for(call.tensors) is None for each in self._entries)
        if max(self.new_plans, others) >= MOST_PLANS:
            raise InPyTorch("it needs a new plan for each length of its text")
        self.new_plans += 1


class Functional:
    """Serves calls of `forward`, which is that of `module`. It raises `InPyTorch` if it cannot."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], target: str) -> None:
        self._module, self._forward = module, forward
        self._forms: dict[Hashable, int] = {}
        settings = Settings(target, door="drop-in")
        self.engine = _FunctionalEngine(module, self._traced, inspect.signature(self._traced), settings)

    def _traced(self, arguments: dict[str, Any], keyword: str, form: int, tensors: list[Tensor]) -> Any:
        cache = _put_together(list(self._forms)[form], iter(tensors))
        with standing_in(rescales=arguments.get("position_ids") is not None):
            return self._forward(**arguments, **({keyword: cache} if keyword else {})), cache

    def start_text(self) -> None:
        self.engine.new_plans = 0

    def __call__(self, given: Mapping[str, Any]) -> Any:
        (keyword, cache), tensors = cache_in(given), list[Tensor]()
        device = next(self._module.parameters()).device
        form = self._forms.setdefault(_taken_apart(cache, tensors, device), len(self._forms))
        if keyword and not any(each.dim() > 1 for each in tensors):
            self.start_text()
        if RESCALING_CLASSES and (positions := given.get("position_ids")) is not None:
            Rescaling(self._module.modules()).update(positions)
        arguments = {name: each for name, each in given.items() if name != keyword}
        with torch.no_grad():
            output, filled = serve(self.engine, arguments, keyword, form, tensors)
        if not keyword:
            return output
        _adopted(cache, filled)
        if isinstance(output, tuple):
            return tuple(cache if each is filled else each for each in output)
        for name in [name for name, each in output.items() if each is filled]:
            output[name] = cache
        return output
