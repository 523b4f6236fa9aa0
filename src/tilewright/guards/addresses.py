"""Finds which of thousands of objects may have changed, with no Python loop unless one has."""

import ctypes
import gc
import sys
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from operator import attrgetter
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, MethodWrapperType
from typing import Any

import numpy as np
from torch import Tensor

from tilewright.guards.objects import ABSENT, MEMOISED, WORD, dict_of
from tilewright.guards.reach import Part

IMMUTABLE = (
    attrgetter,
    tuple,
    frozenset,
    slice,
    MethodType,
    MethodWrapperType,
    BuiltinFunctionType,
    property,
    staticmethod,
    classmethod,
)
# PEP 509: up to Python 3.12, each change of a dict gives it a new version, which follows its header and its length.
# Reading those is ten times as quick as going through the dicts, and a model has thousands.
HAS_DICT_VERSIONS = sys.version_info < (3, 13)
_HEADER = object.__basicsize__ // WORD
_FUNCTION_FIELDS = 8  # Its code and its defaults are among the first eight.
# All of memory as words, from the second on. Only words inside objects that a part keeps alive are read.
_MEMORY = np.ctypeslib.as_array((ctypes.c_uint64 * (sys.maxsize // WORD - 1)).from_address(WORD))


class _Contents:
    """What must be looked at to see one part change."""

    __slots__ = ("containers", "holders", "keyed", "names", "words")

    def __init__(self, part: Part) -> None:
        value, kind, cls = part.value, part.kind, part.cls
        self.holders: list[Any] = []  # Their referents count.
        self.containers: list[Any] = []  # Their referents and their lengths count.
        self.keyed: list[Any] = []  # Their keys count, in order.
        self.words: list[int] = []  # Positions in `_MEMORY`.
        self.names: list[tuple[dict[str, Any], str]] = []
        if kind is None and not part.is_wide:
            self.names = [(value, name) for name in part.attributes]
        elif cls is dict or cls is OrderedDict:
            self._add_dict(value)
            return
        elif cls is FunctionType or cls is CellType:
            first = id(value) // WORD + _HEADER - 1
            self.words += range(first, first + (_FUNCTION_FIELDS if cls is FunctionType else 1))
        elif cls is list or cls is set:
            self.containers.append(value)
        elif not issubclass(cls, (*IMMUTABLE, Tensor, type)):
            self.holders.append(value)
            self.keyed += [dict.keys(value)] if isinstance(value, dict) else []
        for each in gc.get_referents(value) if cls is MEMOISED else ():
            self._add_dict(each) if type(each) is dict else None
        if kind is not None and kind.has_dict:
            self._add_dict(dict_of(value))

    def _add_dict(self, value: dict[Any, Any]) -> None:
        if HAS_DICT_VERSIONS:
            self.words.append(id(value) // WORD + _HEADER)
        else:
            self.containers.append(value)
        if (value and not HAS_DICT_VERSIONS) or (type(value) is OrderedDict and len(value) > 1):  # It may be reordered.
            self.keyed.append(value)


class _Addresses:
    """The addresses of all that is directly inside some objects.

    They keep nothing alive. An address can be used again only if it was that of a value which no part expects.
    """

    def __init__(self, contents: Sequence[_Contents]) -> None:
        containers = [x for each in contents for x in each.containers]
        self._empty, self._filled = [each for each in containers if not each], [each for each in containers if each]
        self._holders = [x for each in contents for x in each.holders] + self._filled
        self._keyed = [x for each in contents for x in each.keyed]
        self._namespaces = [namespace for each in contents for namespace, _ in each.names]
        self._names = [name for each in contents for _, name in each.names]
        self._known = self._read()

    def _read(self) -> object:
        named = map(dict.get, self._namespaces, self._names, repeat(ABSENT))
        values = (*gc.get_referents(*self._holders), *chain.from_iterable(self._keyed), *named)
        addresses = ctypes.string_at(id(values) + tuple.__basicsize__, WORD * len(values))
        return addresses, any(self._empty), list(map(len, self._filled))

    def differ(self) -> bool:
        return self._read() != self._known


class Group:
    """Parts that are checked together, against what they hold when the group is made."""

    def __init__(self, parts: Iterable[Part] = ()) -> None:
        self.parts = list(parts)
        contents = [(part, _Contents(part)) for part in self.parts]
        self._owners = [part for part, inside in contents for _ in inside.words]
        self._words = np.array([each for _, inside in contents for each in inside.words], np.intp)
        self._versions = _MEMORY.take(self._words).tobytes()
        others = [(part, x) for part, x in contents if x.holders or x.containers or x.keyed or x.names]
        self._all = _Addresses([inside for _, inside in others])
        # To find what has changed, sixteen parts are matched for each that has.
        chunks = (others[start : start + 16] for start in range(0, len(others), 16))
        self._chunks = [([part for part, _ in chunk], _Addresses([x for _, x in chunk])) for chunk in chunks]

    def changed(self) -> list[Part]:
        """Those that may differ."""
        found: list[Part] = []
        if self._owners and (versions := _MEMORY.take(self._words)).tobytes() != self._versions:
            found += [self._owners[k] for k in np.flatnonzero(versions != np.frombuffer(self._versions, np.uint64))]
        if self._chunks and self._all.differ():
            found += [part for parts, addresses in self._chunks if addresses.differ() for part in parts]
        return found
