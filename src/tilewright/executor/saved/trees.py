"""Nested arguments and results as JSON. No class is stored, so a result comes back in plain containers."""

import dataclasses
from collections import OrderedDict, namedtuple
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from tilewright.errors import ArgumentError
from tilewright.executor.executable import Sizes
from tilewright.executor.saved.file import Json
from tilewright.ir import host
from tilewright.ir.expr import Expr


class Record(OrderedDict[str, Any]):
    """Stands for a dataclass or a library's output class. A field is read as an attribute, by name or by position."""

    def __getattribute__(self, name: str) -> Any:
        """A field comes before a dict's method of that name, such as `values`."""
        return self[name] if name in self else super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the result has no field `{name}`; it has {', '.join(self)}")

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(super().values())[key]

    # OrderedDict's own two call `self.items`, which may be a field.
    def __reduce__(self) -> tuple[Any, ...]:
        return Record, (list(super().items()),)

    def __repr__(self) -> str:
        return f"Record({dict(super().items())})"


class SymbolicInt(int):
    """Stands for a size that is known only in a call. It is an int, so that a `torch.Size` can hold it."""

    size: Expr

    @staticmethod
    def of(size: Expr) -> "SymbolicInt":
        found = SymbolicInt()
        found.size = size
        return found


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | dict):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return value if isinstance(value, dict) else {}


def walk(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each container and leaf, with the keys and positions that lead to it."""
    yield path, value
    for key, child in _children(value).items():
        yield from walk(child, (*path, key))


def encode(value: Any, tensors: Sequence[Tensor]) -> Json:
    """Each tensor in `value` is one of `tensors`, which are distinct objects, and is named by its position."""
    return _encode(value, {id(tensor): position for position, tensor in enumerate(tensors)})


def _encode(value: Any, positions: Mapping[int, int]) -> Json:
    def pairs(items: Mapping[Any, Any]) -> Json:
        return [[_encode(key, positions), _encode(each, positions)] for key, each in items.items()]

    if isinstance(value, Tensor):
        return {"tensor": positions[id(value)]}
    if isinstance(value, SymbolicInt):
        return {"size": host.to_tree(value.size)}
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return {"float": repr(value)}
    if isinstance(value, tuple) and hasattr(value, "__match_args__"):
        return {"named_tuple": pairs(dict(zip(value.__match_args__, value, strict=True)))}
    if isinstance(value, tuple | list):
        return {"tuple" if isinstance(value, tuple) else "list": [_encode(each, positions) for each in value]}
    if isinstance(value, dict):
        return {"dict" if type(value) in (dict, OrderedDict) else "record": pairs(value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {"record": pairs(_children(value))}
    raise ArgumentError(
        f"a saved engine cannot take or return a {type(value).__name__}",
        help="wrap the module in one that deals only in tensors, numbers and strings, in tuples, lists and dicts",
    )


@lru_cache(maxsize=1024)
def _named_tuple(*names: str) -> Any:
    return namedtuple("Result", names)


def decode(tree: Json, tensors: Sequence[Any], sizes: Sizes | None = None) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "size":
        return host.evaluate(host.from_tree(content), sizes or {})
    if kind == "float":
        return float(content)
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(decode(each, tensors, sizes) for each in content)
    items = {decode(key, tensors, sizes): decode(each, tensors, sizes) for key, each in content}
    return items if kind == "dict" else Record(items) if kind == "record" else _named_tuple(*items)(**items)
