"""What a quantised layer gives out as its `weight`: a full-width copy, through which no write is lost."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from tilewright.errors import ArgumentError


class Unpacked:
    """One copy. `on_write` makes it the layer's weight, or refuses, as soon as any view of it has been changed."""

    def __init__(self, values: Tensor, on_write: Callable[["Unpacked"], None]) -> None:
        self.parameter, self.on_write = nn.Parameter(values, requires_grad=False), on_write
        self.is_written = False

    def state(self, view: Tensor) -> tuple[object, ...]:
        """`.data` has a version counter of its own, and assigning to it replaces the storage."""
        return view._version, _storage(self.parameter), self.parameter.requires_grad


class UnpackedWeight(Tensor):
    """Stands for `plain`, a view of `copy`. Every function gets `plain` in its place, and is watched."""

    plain: Tensor
    copy: Unpacked

    @staticmethod
    def of(plain: Tensor, copy: Unpacked) -> "UnpackedWeight":
        with torch._C._DisableTorchDispatch():  # A tracer's fake tensor cannot be given another class.
            is_real = type(plain) in (Tensor, nn.Parameter)
            watched = Tensor._make_subclass(UnpackedWeight, plain if is_real else torch.empty(0, device="meta"))
        watched.plain, watched.copy = plain, copy
        return watched

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        watched = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, cls)]
        if not watched:
            raise ArgumentError("a quantised layer's weight cannot be passed in this container", help="pass a list")
        before = [each.copy.state(each.plain) for each in watched]
        args, kwargs = pytree.tree_map_only(cls, lambda each: each.plain, (args, kwargs or {}))
        result = func(*args, **kwargs or {})
        for each, state in zip(watched, before, strict=True):
            if each.copy.state(each.plain) != state:
                each.copy.on_write(each.copy)
                each.copy.is_written = True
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


def _storage(tensor: Tensor) -> int:
    return int(torch._C._storage_id(tensor))  # type: ignore[attr-defined]
