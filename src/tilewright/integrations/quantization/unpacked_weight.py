"""What a quantised layer gives out as its `weight`: a full-width copy, through which no write is lost."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.errors import ArgumentError
from tilewright.torch_private import DisableTorchDispatch, pytree, storage_id


class Unpacked:
    """One copy. `on_write` makes it the layer's weight, or refuses, as soon as any view of it has been changed."""

    def __init__(self, values: Tensor, on_write: Callable[["Unpacked"], None]) -> None:
        self.parameter, self.on_write = nn.Parameter(values, requires_grad=False), on_write
        self.is_written = False


class UnpackedWeight(Tensor):
    """Stands for `plain`, a view of `copy`. Every function gets `plain` in its place, and is watched."""

    plain: Tensor
    copy: Unpacked
    _seen: tuple[object, ...]

    @staticmethod
    def of(plain: Tensor, copy: Unpacked) -> "UnpackedWeight":
        with DisableTorchDispatch():  # A tracer's fake tensor cannot be given another class.
            is_real = type(plain) in (Tensor, nn.Parameter)
            watched = Tensor._make_subclass(UnpackedWeight, plain if is_real else torch.empty(0, device="meta"))
        watched.plain, watched.copy = plain, copy
        watched._seen = watched._state()
        return watched

    def _state(self) -> tuple[object, ...]:
        """`.data` has a version counter of its own, and assigning to it replaces the storage."""
        return self.plain._version, _storage(self.copy.parameter), self.copy.parameter.requires_grad

    def _report_writes(self) -> None:
        seen, self._seen = self._seen, self._state()
        if seen != self._seen and not self.copy.is_written:
            self.copy.on_write(self.copy)
            self.copy.is_written = True

    def __del__(self) -> None:
        """A tile kernel writes through the address, and only advances the version counter."""
        self._report_writes()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        watched = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, cls)]
        if not watched:
            raise ArgumentError("a quantised layer's weight cannot be passed in this container", help="pass a list")
        args, kwargs = pytree.tree_map_only(cls, lambda each: each.plain, (args, kwargs or {}))
        result = func(*args, **kwargs or {})
        for each in watched:
            each._report_writes()
        watched = [each for each in watched if not each.copy.is_written]  # The others are ordinary weights now.
        if watched and func in (Tensor.numpy, Tensor.__array__):
            result.flags.writeable = False  # NumPy's writes could not be seen.
        if func is Tensor.__reduce_ex__:  # A checkpoint holds an ordinary tensor.
            return result

        def watch(tensor: Tensor) -> Tensor:
            for each in watched:
                if tensor.layout == torch.strided and _storage(tensor) == _storage(each.copy.parameter):
                    return each if tensor is each.plain else cls.of(tensor, each.copy)
            return tensor

        return pytree.tree_map_only(Tensor, watch, result)


class DeferredWeight(Tensor):
    """Stands for a weight that is unpacked only when some function is given it. Its own memory is one NaN."""

    make: Callable[[], Tensor]

    @staticmethod
    def of(make: Callable[[], Tensor], shape: Sequence[int], like: Tensor) -> "DeferredWeight":
        deferred = Tensor._make_subclass(DeferredWeight, like.new_full((), torch.nan).expand(shape))
        deferred.make = cache(make)
        return deferred

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = pytree.tree_map_only(cls, lambda each: each.make(), (args, kwargs or {}))
        return func(*args, **kwargs or {})


def _storage(tensor: Tensor) -> int:
    return int(storage_id(tensor))
