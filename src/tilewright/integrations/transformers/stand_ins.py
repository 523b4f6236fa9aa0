"""Functions of transformers that a trace must not look inside, and what it runs in their place.

transformers has no registry for these, as it has for attention. So each is wrapped where it is defined, and the
wrapper calls the original unless one of our own traces is running on its thread.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import nn

from tilewright.integrations.transformers.recurrences import RECURRENCES
from tilewright.integrations.transformers.rotary import rescaled_kinds
from tilewright.integrations.transformers.towers import attends_by_image, deepstack, with_one_attention

Function = Callable[..., Any]
FUNCTIONS: dict[str, Function] = {**RECURRENCES, "_deepstack_process": deepstack}
RESCALING_CLASSES: set[type] = set()  # Those that have a stand-in.
_seen: set[type] = set()


class _Active(threading.local):
    functions = rescales = False


_active = _Active()


@contextmanager
def standing_in(*, rescales: bool) -> Iterator[None]:
    """`rescales` says that a `Rescaling` is updated before each run of the trace. No stand-in has a gradient."""
    _active.functions, _active.rescales = not torch.is_grad_enabled(), rescales
    try:
        yield
    finally:
        _active.functions = _active.rescales = False


def _home_of(function: Any) -> str:
    """The module whose code it is, whatever it wraps. With the `kernels` package, a function may be an object."""
    return str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))


def _wrap(owner: Any, name: str, stand_in: Function, switch: str) -> None:
    """What a user or another library has put there stays."""
    original = vars(owner).get(name)
    if not _home_of(original).startswith(("transformers.", "torch.")):
        return

    @wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        is_active = not torch.compiler.is_dynamo_compiling() and getattr(_active, switch)
        return (stand_in if is_active else original)(*args, **kwargs)

    setattr(owner, name, wrapper)


def _without_rescaling(forward: Any) -> Function | None:
    """What is inside transformers' `dynamic_rope_update`, which may itself be inside `torch.no_grad`."""
    while forward is not None and _home_of(forward) != __name__:
        home, forward = _home_of(forward), getattr(forward, "__wrapped__", None)
        if home == "transformers.modeling_rope_utils":
            return forward  # type: ignore[no-any-return]
    return None


def install_stand_ins(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        kind = type(module)
        if "rope_type" in vars(module) and rescaled_kinds(module) and (plain := _without_rescaling(kind.forward)):
            _wrap(kind, "forward", plain, "rescales")
            RESCALING_CLASSES.add(kind)
        if kind not in _seen and kind.__module__.startswith("transformers."):
            _seen.add(kind)
            if attends_by_image(kind.forward):
                _wrap(kind, "forward", with_one_attention(kind.forward), "functions")
            for owner in (kind, sys.modules[kind.__module__]):
                for name in FUNCTIONS.keys() & vars(owner).keys():
                    _wrap(owner, name, FUNCTIONS[name], "functions")
