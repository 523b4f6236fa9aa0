"""Reads and writes what is directly inside a Python object, without running any of the object's own code.

An object has *attributes*, which code reaches by name, and *items*: all else that it refers to, in order.
"""

import array
import ctypes
import enum
import functools
import gc
import io
import operator
import random
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from inspect import get_annotations
from itertools import chain
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tilewright.guards.origins import Origin, origin_of
from tilewright.torch_private import DisableTorchFunction


class _Absent(enum.Enum):
    ABSENT = enum.auto()


ABSENT = _Absent.ABSENT
MEMOISED: Any = type(functools.cache(len))
_EXACT = (type(None), bool, int, str, bytes, range, torch.Size, torch.device, torch.dtype)
_INEXACT = (float, complex, np.generic)  # `repr` tells 0.0 from -0.0, and NaN equals NaN.
_INERT_PACKAGES = frozenset(("abc", "dataclasses", "inspect", "logging", "os", "re", "typing", "_io", "_thread"))
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
WORD = ctypes.sizeof(ctypes.py_object)

stand_ins: dict[int, object] = {}  # What traces put among a module's globals for a while, in place of builtins.


def is_same(a: object, b: object) -> bool:
    """Whether they are one object, or plain values that no computation can tell apart."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple) and type(a) in (tuple, torch.Size):
        return len(a) == len(b) and all(map(is_same, a, b))  # type: ignore[arg-type,call-overload]
    return a == b if type(a) in _EXACT else isinstance(a, _INEXACT) and repr(a) == repr(b)


@dataclass(frozen=True)
class Kind:
    """How the instances of one type are read. One that has no `write` cannot have its items changed.

    A `volatile` object can change while it still refers to the same objects. `state` is what is inside it that is no
    Python object. A generator of random numbers has a state that matters only to whoever draws from it. An `opaque`
    one has native fields that cannot be read, so no other object may stand for it.
    """

    items: Callable[[Any], list[Any]] = lambda _: []
    write: Callable[[Any, list[Any]], object] | None = None
    volatile: bool = False
    state: Callable[[Any], object] | None = None
    restore: Callable[[Any, Any], object] | None = None
    is_generator: bool = False
    is_opaque: bool = False
    has_dict: bool = False
    slots: tuple[Any, ...] = ()

    def attributes(self, value: Any) -> Mapping[str, Any]:
        found = dict_of(value) if self.has_dict else {}
        if not self.slots:
            return found
        return {**found, **{slot.__name__: x for slot in self.slots if (x := _read_slot(slot, value)) is not ABSENT}}

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if slot := next((each for each in self.slots if each.__name__ == name), None):
            slot.__delete__(owner) if value is ABSENT else slot.__set__(owner, value)
        elif isinstance(owner, type):
            type.__delattr__(owner, name) if value is ABSENT else type.__setattr__(owner, name, value)
        else:
            set_entry(dict_of(owner), name, value)


def dict_of(value: Any) -> dict[str, Any]:
    """The dict that holds the attributes, and no copy or proxy of it."""
    if isinstance(value, type):
        found: dict[str, Any] = gc.get_referents(vars(value))[0]
    else:
        base = threading.local if issubclass(type(value), threading.local) else object
        found = base.__getattribute__(value, "__dict__")
    return found


def global_in(namespace: Mapping[str, Any], name: str) -> Any:
    value = namespace.get(name, ABSENT)
    return ABSENT if id(value) in stand_ins else value


def set_entry(names: dict[str, Any], name: str, value: Any) -> None:
    if value is ABSENT:
        names.pop(name, None)
    else:
        names[name] = value


def _read_slot(slot: Any, value: object) -> object:
    try:
        return slot.__get__(value)
    except AttributeError:
        return ABSENT


def _read_cell(cell: CellType) -> list[Any]:
    return gc.get_referents(cell) or [ABSENT]


def _write_cell(cell: CellType, items: list[Any]) -> None:
    if items[0] is ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = items[0]


def _dict_kind(base: Any) -> Kind:
    def write(target: Any, items: list[Any]) -> None:
        """Another thread may be reading it, so only what has to go is removed."""
        keys = items[::2]
        kept = [key for key in base.keys(target) if key in keys]
        for key in [key for key in base.keys(target) if key not in kept or kept != keys[: len(kept)]]:
            base.__delitem__(target, key)
        for key, value in zip(keys, items[1::2], strict=True):
            base.__setitem__(target, key, value)

    return Kind(lambda value: list(chain.from_iterable(base.items(value))), write)


def _collection_kind(base: Any, fill: Callable[[Any, list[Any]], object]) -> Kind:
    return Kind(lambda value: list(base.__iter__(value)), lambda x, items: (base.clear(x), fill(x, items)))


def cached_results(function: Any, *, with_keys: bool = False) -> list[Any]:
    """What a function under `functools.lru_cache` remembers. A bounded one gives its keys in any case."""
    referents = gc.get_referents(function)  # The keys and results of a bounded one, then its table, then its function.
    end = next((k for k, each in enumerate(referents) if each is function.__wrapped__), 1) - 1
    is_unbounded = function.cache_parameters()["maxsize"] is None and type(referents[end]) is dict
    return [*referents[end].values(), *(referents[end] if with_keys else ())] if is_unbounded else referents[:end]


def _restore_array(target: Any, state: Any) -> None:
    dtype, shape, content = state
    target[...] = np.frombuffer(content, dtype).reshape(shape)


def _restore_buffer(target: Any, content: bytes) -> None:
    target[:] = content if isinstance(target, bytearray) else array.array(target.typecode, content)


def _plain_value(base: Any, value: Any) -> list[Any]:
    return list(base.__getnewargs__(value))


def _function_items(function: FunctionType) -> list[Any]:
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *(function.__closure__ or ())]


def _generator_kind(state: Callable[[Any], object], restore: Callable[[Any, Any], object]) -> Kind:
    return Kind(state=state, restore=restore, is_generator=True)


def _stream_kind(base: Any) -> Kind:
    def restore(stream: Any, state: Any) -> None:
        stream.seek(0), stream.truncate(), stream.write(state[0]), stream.seek(state[1])

    def state(stream: Any) -> object:
        return None if stream.closed else (base.getvalue(stream), base.tell(stream))

    return Kind(volatile=True, state=state, restore=restore)


_C_DATA = ctypes.Structure.__base__
_KINDS: dict[Any, Kind] = {
    OrderedDict: _dict_kind(OrderedDict),
    defaultdict: replace(_dict_kind(dict), slots=(vars(defaultdict)["default_factory"],)),
    dict: _dict_kind(dict),
    **dict.fromkeys(map(type, (globals().keys(), globals().values(), globals().items())), Kind(gc.get_referents)),
    **{base: Kind(functools.partial(_plain_value, base)) for base in (int, str, bytes)},  # For their subclasses.
    list: Kind(list.copy, lambda target, items: list.__setitem__(target, slice(None), items)),
    set: _collection_kind(set, set.update),
    deque: replace(_collection_kind(deque, deque.extend), state=lambda value: value.maxlen),
    tuple: Kind(lambda value: list(tuple.__iter__(value))),
    frozenset: Kind(list),
    slice: Kind(lambda value: [value.start, value.stop, value.step]),
    MappingProxyType: Kind(gc.get_referents),
    CellType: Kind(_read_cell, _write_cell),
    FunctionType: Kind(_function_items),
    MethodType: Kind(lambda value: [value.__func__, value.__self__]),
    **dict.fromkeys((BuiltinFunctionType, MethodWrapperType), Kind(lambda value: [value.__name__, value.__self__])),
    functools.partial: Kind(lambda value: [value.func, value.args, value.keywords]),
    property: Kind(lambda value: [value.fget, value.fset]),
    staticmethod: Kind(lambda value: [value.__func__]),
    classmethod: Kind(lambda value: [value.__func__]),
    type: Kind(lambda value: list(value.__bases__)),
    weakref.ref: Kind(lambda value: [weakref.ref.__call__(value)], volatile=True),
    ContextVar: Kind(lambda value: [value.get(ABSENT)], lambda target, items: target.set(items[0]), volatile=True),
    threading.local: Kind(volatile=True, has_dict=True),
    operator.attrgetter: Kind(lambda value: list(value.__reduce__()[1])),
    np.ndarray: Kind(
        lambda x: list(x.flat) if x.dtype == object else [],
        volatile=True,
        state=lambda x: (x.dtype, x.shape, x.tobytes()),
        restore=_restore_array,
    ),
    np.void: Kind(lambda value: [value.base], volatile=True, state=np.void.tobytes, restore=lambda *_: None),
    np.poly1d: Kind(lambda value: [value.coeffs]),
    bytearray: Kind(volatile=True, state=bytes, restore=_restore_buffer),
    array.array: Kind(volatile=True, state=bytes, restore=_restore_buffer),
    _C_DATA: Kind(
        volatile=True, state=bytes, restore=lambda x, old: ctypes.memmove(ctypes.addressof(x), old, len(old))
    ),
    memoryview: Kind(volatile=True, state=bytes, restore=lambda x, old: x.cast("B").__setitem__(slice(None), old)),
    io.StringIO: _stream_kind(io.StringIO),
    io.BytesIO: _stream_kind(io.BytesIO),
    enum.Enum: Kind(),
    random.Random: _generator_kind(random.Random.getstate, random.Random.setstate),
    np.random.RandomState: _generator_kind(np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: _generator_kind(
        lambda value: value.bit_generator.state, lambda target, state: setattr(target.bit_generator, "state", state)
    ),
    Tensor: Kind(),
    nn.Module: Kind(),
    MEMOISED: Kind(),
}
_WRAPPER = Kind(lambda value: [value.original])  # Of our own objects, only the user's function in them is followed.


@functools.lru_cache(maxsize=4096)
def _kind_of_instances(cls: type) -> Kind | None:
    if cls in _EXACT or (issubclass(cls, (*_INEXACT, ModuleType)) and not issubclass(cls, np.void)):
        return None
    if issubclass(cls, enum.Enum) and origin_of(cls.__module__) is not Origin.USER:
        return None
    known, module = next((_KINDS[base] for base in cls.__mro__ if base in _KINDS), None), str(cls.__module__)
    if known is None and (origin_of(module) is Origin.MACHINERY or module.partition(".")[0] in _INERT_PACKAGES):
        is_wrapper = module.startswith("tilewright.") and any("original" in get_annotations(x) for x in cls.__mro__)
        return _WRAPPER if is_wrapper else None
    mutable = [base for base in cls.__mro__ if not base.__flags__ & _IMMUTABLE_TYPE and "__slots__" in vars(base)]
    slots = tuple(each for base in mutable for each in vars(base).values() if type(each) is MemberDescriptorType)
    has_dict = (cls.__dictoffset__ != 0 and cls is not OrderedDict) or issubclass(cls, threading.local)
    if known is None:
        seen = object.__basicsize__ + WORD * (len(slots) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0))
        return Kind(is_opaque=cls.__basicsize__ > seen, has_dict=has_dict, slots=slots) if has_dict or slots else None
    return replace(known, has_dict=has_dict, slots=known.slots + slots)


def kind_of(value: Any) -> Kind | None:
    """`None` for a leaf: a plain value, or an object that is known only by its identity."""
    cls: Any = type(value)
    if issubclass(cls, type):
        is_mutable = value.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        is_leaf = not is_mutable or origin_of(value.__module__) is not Origin.USER
        return None if is_leaf else _kind_of_instances(type)
    if cls is FunctionType:
        is_leaf = not value.__closure__ and origin_of(value.__module__) is not Origin.USER
    elif cls in (BuiltinFunctionType, MethodWrapperType):
        is_leaf = kind_of(value.__self__) is None
    elif cls is tuple:
        is_leaf = all(type(each) in _EXACT or type(each) is float for each in value)
    else:
        is_leaf = value is sys.modules
    return None if is_leaf else _kind_of_instances(cls)


def form_of(tensor: Tensor) -> tuple[object, ...]:
    """All that Python can learn of a tensor but for its elements. The last item is dropped where it does not count."""
    with DisableTorchFunction():
        if tensor.layout != torch.strided or tensor.is_nested:
            return tensor.layout, tensor.dtype, tensor.device, tensor.requires_grad
        flags = tensor.is_conj(), tensor.is_neg(), tensor.requires_grad
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, *flags


def content_of(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
