"""The numbers that people turn like dials reach a trace inside tensors, so that turning one needs no new plan.

A strength is a tensor's element. A size is the extent of an empty tensor, and so a symbol like the others.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewright.torch_private import pytree

_STRENGTHS = ("timestep", "conditioning_scale")
_SIZES = re.compile(r"(.*_)?(height|width|frames|tokens|len|length)")
_CARRIER = torch.bool
_NAMELESS = ""  # An argument that only `*args` takes.


class Dials:
    """Wraps a function, whose arguments it takes as `lifted` gives them."""

    original: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters
        self.original = function
        self._names = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._sizes = {_NAMELESS, *filter(_SIZES.fullmatch, parameters)}

    def _mapped(self, function: Callable[[str, Any], Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        positional = tuple(map(function, chain(self._names, repeat(_NAMELESS)), args))
        return positional, {name: function(name, each) for name, each in kwargs.items()}

    def lifted(self, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device) -> Any:
        def strength(name: str, number: Any) -> Tensor:
            dtype = torch.int64 if name == "timestep" and isinstance(number, Integral) else torch.float32
            return torch.full((), number, dtype=dtype, device=device)

        def lift(name: str, given: Any) -> Any:
            if name in _STRENGTHS:
                return pytree.tree_map_only((int, float, np.number), lambda number: strength(name, number), given)
            is_size = name in self._sizes and type(given) is int and given > 1
            return torch.empty(given, 0, dtype=_CARRIER, device=device) if is_size else given

        return self._mapped(lift, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def lower(name: str, given: Any) -> Any:
            is_size = name in self._sizes and isinstance(given, Tensor) and given.dtype == _CARRIER
            return given.shape[0] if is_size and given.shape[1:] == (0,) else given

        args, kwargs = self._mapped(lower, args, kwargs)
        return self.original(*args, **kwargs)
