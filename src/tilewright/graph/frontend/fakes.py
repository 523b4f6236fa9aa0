"""Gives operators fake results. A model repeats its layers, so most operators have been answered before."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.torch_private import DisableTorchDispatch, FakeTensor, FakeTensorMode, OpOverload

_PLAIN = (type(None), bool, int, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Result(NamedTuple):
    """`base` is the operand whose memory it is a view of. With no `shape`, it is that operand itself."""

    base: int | None
    shape: Any = None
    strides: Any = None
    offset: Any = 0
    dtype: Any = None
    device: Any = None


class Fakes:
    """`FakeTensorMode` has a cache too, which takes ten times as long, and has composite operators run as pieces."""

    def __init__(self) -> None:
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._known: dict[Hashable, tuple[type | None, list[_Result]]] = {}

    def like(self, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> FakeTensor:
        with DisableTorchDispatch():
            return FakeTensor(self.mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), device)

    def call(self, operation: Any, args: Any, kwargs: Any) -> Any:
        operands: list[Tensor] = []
        is_cached = isinstance(operation, OpOverload) and operation.namespace == "aten"
        if not is_cached or (key := _key((*args, *kwargs.items()), operands)) is None:
            return operation(*args, **kwargs)
        key = operation, key, torch.get_default_dtype()
        if known := self._known.get(key):
            results = [self._rebuilt(each, operands) for each in known[1]]
            return results[0] if known[0] is None else known[0](results)
        found = operation(*args, **kwargs)
        tensors = found if type(found) in (tuple, list) else [found]
        described = [_described(each, operands) for each in tensors]
        fresh = [_storage(x) for x, each in zip(tensors, described, strict=True) if each and each.base is None]
        if all(described) and len(set(fresh)) == len(fresh) and torch.Tag.inplace_view not in operation.tags:
            self._known[key] = type(found) if tensors is found else None, described  # type: ignore[assignment]
        return found

    def _rebuilt(self, result: _Result, operands: list[Tensor]) -> FakeTensor:
        if result.base is None:
            return self.like(result.shape, result.strides, result.dtype, result.device)
        if result.shape is None:
            return operands[result.base]
        with DisableTorchDispatch():
            meta = torch.empty(0, dtype=result.dtype, device="meta")
            meta.set_(operands[result.base].untyped_storage(), result.offset, result.shape, result.strides)
            return FakeTensor(self.mode, meta, result.device)


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_ordinary(value: Any) -> bool:
    """A fake that knows its value may give a shape by it, and a complex one may be lazily conjugated."""
    return type(value) is FakeTensor and value.constant is None and not (value.dtype.is_complex or value.is_sparse)


def _key(values: Any, operands: list[Tensor]) -> Hashable | None:
    """`None` if one of the values cannot be told apart by it."""
    key: list[Any] = []
    for value in values:
        if type(value) in _PLAIN:
            key.append((type(value), value))
        elif type(value) is float:
            key.append(value.hex())
        elif isinstance(value, tuple | list):
            if (inner := _key(value, operands)) is None:
                return None
            key.append(inner)
        elif _is_ordinary(value):
            form = value.shape, value.stride(), value.storage_offset(), value.dtype, value.fake_device
            key.append((form, next((k for k, each in enumerate(operands[:8]) if each is value), None)))
            operands.append(value)
        else:
            return None
    return tuple(key)


def _described(result: Any, operands: list[Tensor]) -> _Result | None:
    if not _is_ordinary(result) or result.is_neg():
        return None
    bases = [k for k, each in enumerate(operands) if _storage(each) == _storage(result)]
    if len({id(operands[k]) for k in bases}) > 1 or (not bases and result.storage_offset()):
        return None
    if bases and result is operands[bases[0]]:
        return _Result(bases[0])
    form = result.shape, result.stride(), result.storage_offset(), result.dtype, result.fake_device
    return _Result(bases[0] if bases else None, *form)
