"""The objects that a trace could have read, as they were before it could have changed them.

Code reaches an attribute only by naming it. So an attribute is followed when some code that names it starts to run,
and what a model merely holds, such as a tokenizer or a trainer, is never walked or guarded.
"""

import pickle
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from io import IOBase
from operator import attrgetter, is_
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch.jit import ScriptModule

from tilewright.errors import ProgramError
from tilewright.guards.objects import ABSENT, MEMOISED, Kind, cached_results, global_in, is_same, kind_of, set_entry
from tilewright.guards.origins import Origin, origin_of

MOST_VALUES = 2_000_000
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


class Part:
    """One object that has contents. `value` is the live object, which another with equal contents may replace.

    `attributes` and `items` are what is expected inside it: parts, and leaves. A *wide* part has had attributes asked
    for by computed names, so all of them count. A *namespace* is a module's globals, where only the listed names do;
    the `state` of a wide one has all its names.
    A tensor has a `form` if the trace looked at it, and `content` if Python read its elements.
    """

    __slots__ = (
        "attributes", "cls", "content", "form", "held", "is_wide", "items", "key", "kind", "parent",
        "referrers", "state", "value",
    )  # fmt: skip

    def __init__(self, value: Any, kind: Kind | None, parent: "Part | None", key: object) -> None:
        self.value, self.cls, self.kind, self.parent, self.key = value, type(value), kind, parent, key
        self.attributes: dict[str, Any] = {}
        self.items: list[Any] = []
        self.referrers: list[Part] = []
        self.is_wide = False
        self.state: Any = kind.state(value) if kind and kind.state else None
        self.form: tuple[object, ...] | None = None
        self.content: bytes | None = None
        self.held: list[object] = []

    @property
    def is_namespace(self) -> bool:
        return self.kind is None

    @property
    def is_opaque(self) -> bool:
        return self.kind is not None and self.kind.is_opaque

    @property
    def children(self) -> Iterator["Part"]:
        return (each for each in (*self.attributes.values(), *self.items) if type(each) is Part)

    def describe(self, key: object = None) -> str:
        """What the user calls this object, or its entry `key`."""
        if isinstance(key, str) and key not in _MODULE_TABLES:
            if self.is_namespace:
                return f"the global `{key}`"
            if self.cls is FunctionType:
                return f"the variable `{key}` of `{self.value.__qualname__}`"
            if self.key in _MODULE_TABLES and self.parent is not None:
                return self.parent.describe(key)
            if not issubclass(self.cls, dict):
                return f"the attribute `{(self.value if issubclass(self.cls, type) else self.cls).__name__}.{key}`"
        return self.parent.describe(self.key) if self.parent else f"a {self.cls.__name__}"

    @property
    def path(self) -> str:
        """A name like those of `state_dict`."""
        keys, part = [], self
        while part.parent is not None:
            keys += [part.key] if isinstance(part.key, str | int) and part.key not in _MODULE_TABLES else []
            part = part.parent
        return ".".join(map(str, reversed(keys)))


@dataclass(frozen=True)
class Change:
    """New values for some attributes of a part, which are `ABSENT` to delete them, and its new items if they differ."""

    part: Part
    attributes: Mapping[str, Any]
    items: list[Any] | None

    def apply(self, target: Any) -> None:
        kind = self.part.kind
        for name, value in self.attributes.items():
            set_entry(target, name, value) if kind is None else kind.set_attribute(target, name, value)
        if self.items is not None and kind is not None and kind.write is not None:
            kind.write(target, self.items)

    def describe(self) -> str:
        return self.part.describe(next(iter(self.attributes), None))


def _are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and (all(map(is_, old, new)) or all(map(is_same, old, new)))


def is_special_method(name: object, value: object) -> bool:
    """Python calls these without any code naming them."""
    return type(value) is FunctionType and str(name).startswith("__")


class Reach:
    """The objects in `opaque` are known only by their identity. `unwatchable` describes those whose state is hidden."""

    def __init__(self, opaque: Iterable[object] = ()) -> None:
        self.parts: dict[int, Part] = {}
        self.namespaces: dict[int, Part] = {}
        self.leaves: dict[int, object] = {id(each): each for each in opaque}
        self.names = {*_MODULE_TABLES, "forward"}
        self.unwatchable: list[str] = []
        self.before: dict[Part, tuple[dict[str, Any], list[Any]]] = {}
        self._waiting: dict[str, list[Part]] = {}
        self._unopened: list[Part] = []
        self._size = 0

    def root(self, value: object) -> Any:
        found = self._expect(value, None, None)
        self._open_all()
        return found

    def add_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.names:
                self.names.add(name)
                for part in self._waiting.pop(name, ()):
                    self._follow(part, name)
        self._open_all()

    def widen(self, part: Part) -> None:
        if not part.is_wide:
            part.is_wide = True
            if part.is_namespace:
                self._note_all(part)
            for name in self.before[part][0]:
                self._follow(part, name)
            self._open_all()

    def namespace(self, names: dict[str, Any]) -> Part:
        if id(names) not in self.namespaces:
            self.namespaces[id(names)] = Part(names, None, None, None)
            self.before[self.namespaces[id(names)]] = {}, []
        return self.namespaces[id(names)]

    def add_global(self, namespace: Part, name: str) -> Any:
        """Follows a name, which may be absent, and gives its value."""
        value = self.before[namespace][0].setdefault(name, global_in(namespace.value, name))
        self._follow(namespace, name)
        self._open_all()
        return value

    def _note_all(self, namespace: Part) -> None:
        for name in list(namespace.value):
            self.before[namespace][0].setdefault(name, global_in(namespace.value, name))

    def _follow(self, part: Part, name: str) -> None:
        if name not in part.attributes:
            part.attributes[name] = self._expect(self.before[part][0][name], part, name)

    def _expect(self, value: Any, parent: Part | None, key: object) -> Any:
        part = self.parts.get(id(value))
        if part is None:
            if id(value) in self.leaves:
                return value
            if (kind := kind_of(value)) is None:
                self._add_leaf(value, parent, key)
                return value
            part = self.parts[id(value)] = Part(value, kind, parent, key)
            self._unopened.append(part)
        if parent is not None:
            part.referrers.append(parent)
        return part

    def _add_leaf(self, value: Any, parent: Part | None, key: object) -> None:
        self.leaves[id(value)] = value
        if issubclass(type(value), ModuleType) and origin_of(vars(value).get("__name__")) is Origin.USER:
            namespace = self.namespace(vars(value))
            self._note_all(namespace)
            self._follow_named(namespace)
        elif hasattr(type(value), "__next__") and not isinstance(value, IOBase):
            is_named = parent is None or not parent.is_wide or key in self.names
            self.unwatchable += [f"{parent.describe(key) if parent else 'an argument'}, an iterator"] * is_named

    def _follow_named(self, part: Part) -> None:
        is_class = issubclass(part.cls, type)
        for name, value in list(self.before[part][0].items()):
            if name in self.names or (is_class and is_special_method(name, value)):
                self._follow(part, name)
            else:
                self._waiting.setdefault(name, []).append(part)

    def _open_all(self) -> None:
        while self._unopened:
            self._open(self._unopened.pop())

    def _open(self, part: Part) -> None:
        value, kind = part.value, part.kind
        assert kind is not None
        if (part.cls is dict or part.cls is OrderedDict) and not value:  # Most are a module's tables of hooks.
            self.before[part] = {}, []
            return
        attributes, items = self.before[part] = dict(kind.attributes(value)), kind.items(value)
        self._size += len(attributes) + len(items)
        if self._size > MOST_VALUES:
            raise ProgramError(
                f"the code can read more than {MOST_VALUES} Python values, such as those in {part.describe()}",
                help="each call would have to check them all; keep data of that size in a tensor or an array",
            )
        if issubclass(part.cls, ScriptModule):
            self.unwatchable.append(f"{part.describe()}, a TorchScript module")
        if part.cls is MEMOISED:
            items = cached_results(value)
        part.items = [self._item(part, position, each, items) for position, each in enumerate(items)]
        self._expect(part.cls, None, None)
        if part.cls is attrgetter:
            self.add_names(name for path in items for name in path.split("."))
        self._follow_named(part)

    def _item(self, part: Part, position: int, value: Any, items: list[Any]) -> Any:
        key: object = position
        if issubclass(part.cls, dict):
            if position % 2 == 0 and isinstance(value, weakref.ref):  # Following it would keep its target alive.
                return value
            key = items[position - position % 2]
        elif part.cls is FunctionType:
            key = part.value.__code__.co_freevars[position - 3] if type(value) is CellType else None
        elif not issubclass(part.cls, list | tuple):
            key = None
        return self._expect(value, part, key)

    # ---- Afterwards ----

    def changes(self) -> list[tuple[Change, Change]]:
        """What differs now, each with the change that would undo it."""
        found = []
        for part, (attributes, items) in self.before.items():
            if (part.cls is dict or part.cls is OrderedDict) and not (part.value or items or attributes):
                continue
            if part.kind is None:
                now: Mapping[str, Any] = {name: global_in(part.value, name) for name in part.attributes}
                names, new_items = list(now), items
            else:
                now, new_items = part.kind.attributes(part.value), part.kind.items(part.value)
                is_as_before = _are_same([*attributes, *attributes.values()], [*now, *now.values()])
                names = [] if is_as_before else [name for name in {**attributes, **now} if _is_users(part, name)]
            names = [name for name in names if not is_same(attributes.get(name, ABSENT), now.get(name, ABSENT))]
            differ = not _are_same(items, new_items)
            if names or differ:
                found.append(
                    (
                        Change(part, {name: now.get(name, ABSENT) for name in names}, new_items if differ else None),
                        Change(part, {name: attributes.get(name, ABSENT) for name in names}, items if differ else None),
                    )
                )
        return found

    def changed_states(self) -> list[Part]:
        """The arrays that were written, and the generators that were drawn from."""
        stateful = ((part, part.kind.state) for part in self.parts.values() if part.kind and part.kind.state)
        return [part for part, state in stateful if pickle.dumps(state(part.value)) != pickle.dumps(part.state)]


def _is_users(part: Part, name: object) -> bool:
    """Python itself keeps caches on classes, such as `__slotnames__`."""
    return not (issubclass(part.cls, type) and str(name).startswith("__"))
