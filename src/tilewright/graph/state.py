"""Notices when a module is no longer what a plan was made from. The checks run on every call, so work in bulk."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass
from inspect import isroutine
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards

_WATCHED_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_DEEPEST_NEST = 6


class _Identical:
    """Equal to one object only. Arrays would compare their elements."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __eq__(self, other: object) -> bool:
        return other is self.target

    __hash__ = None  # type: ignore[assignment]


def _is_unwatched(key: object) -> bool:
    return isinstance(key, str) and "_hooks" in key and key not in _WATCHED_HOOKS


def _watched_depth(value: object) -> int:
    """How far changes are followed into the attributes of an object that a module holds.

    Settings, such as a transformers `config`, are watched throughout. A callable, such as an attention processor, may
    keep caches, so its lists and dicts are not looked into. Anything else may change without bearing on the module.
    """
    if not hasattr(value, "__dict__") or isinstance(value, type | nn.Module) or isroutine(value):
        return 0
    if type(value).__module__.startswith("tilewright."):
        return 0
    return _DEEPEST_NEST if is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace) else callable(value)


class Snapshot:
    """A module's submodules, hooks, plain attributes and settings, and which tensors it holds.

    What is inside the `unwatched` attributes may change.
    """

    def __init__(self, module: nn.Module, unwatched: Iterable[object] = ()) -> None:
        self._opaque = set(map(id, unwatched))
        self._live: list[dict[str, Any]] = []
        self._frozen: list[dict[str, Any]] = []
        for each in module.modules():
            self._watch(each, _DEEPEST_NEST)

    def _watch(self, owner: object, depth: int) -> None:
        self._frozen.append(self._freeze(vars(owner), depth))
        self._live.append(vars(owner))

    def _freeze(self, value: Any, depth: int) -> Any:
        if id(value) not in self._opaque and (inner := _watched_depth(value)):
            self._opaque.add(id(value))
            self._watch(value, inner)
        if isinstance(value, Tensor | np.ndarray) or id(value) in self._opaque:
            return _Identical(value)
        if depth and isinstance(value, dict):
            return {key: x if _is_unwatched(key) else self._freeze(x, depth - 1) for key, x in value.items()}
        if depth and isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(self._freeze(each, depth - 1) for each in value)
        return set(value) if depth and isinstance(value, set) else value

    def is_current(self) -> bool:
        try:
            return self._frozen == self._live
        except (RuntimeError, ValueError):  # An attribute has become an array.
            return False


_FORM = attrgetter("shape", "dtype", "device")


def addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


class Forms:
    """The shapes, strides, dtypes and devices that some tensors had."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._known, self._guard = self._read(), self._new_guard()

    def _read(self) -> tuple[list[Any], list[Any]]:
        return list(map(_FORM, self._tensors)), list(map(Tensor.stride, self._tensors))

    def _new_guard(self) -> Any:
        """It makes no Python objects, and so is quick. It also fails for what does not matter, such as a grad mode."""
        return TensorGuards(*self._tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def are_current(self) -> bool:
        if not self._guard.check(*self._tensors):
            if self._read() != self._known:
                return False
            self._guard = self._new_guard()
        return True


def contents(tensors: Sequence[Tensor]) -> list[tuple[torch.Size, bytes]]:
    return [(x.shape, x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()) for x in tensors]


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """PyTorch counts the in-place changes that it knows of. Writes through `.data` are not among them."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def precision() -> tuple[object, ...]:
    """The global switches that decide how a module computes."""
    kinds = ("cuda", "cpu")
    autocast = tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds)
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision, autocast  # type: ignore[attr-defined]
