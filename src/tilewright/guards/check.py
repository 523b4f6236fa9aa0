"""Checks, before each call, that all that a trace could have read is as it was.

A model has tens of thousands of such values. So their addresses are first compared in bulk, with no Python loop. Only
an object that fails that is matched against its part, where an equal value or a tensor of the same form will do.
"""

import copy
import heapq
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import Enum
from operator import itemgetter
from typing import Any, TypeAlias

from torch import Tensor, nn

from tilewright.guards.addresses import IMMUTABLE, Group
from tilewright.guards.objects import ABSENT, MEMOISED, cached_results, content_of, form_of, global_in, is_same
from tilewright.guards.reach import Change, Part, is_special_method
from tilewright.ir.locks import fork_safe
from tilewright.torch_private import TensorGuards

Probe: TypeAlias = tuple[Callable[[], object], object]
Binding: TypeAlias = Mapping[Part, Any]
"""The objects of one call that stand for the parts of the traced call's arguments."""

_ANYTHING: Any = object()


def _expected_values(part: Part) -> list[object]:
    """They may be equal to the expected leaves without being those objects, and their addresses must stay theirs."""
    attributes = part.value if part.kind is None else part.kind.attributes(part.value)
    named = [attributes.get(name) for name, expected in part.attributes.items() if expected is not _ANYTHING]
    return named + (part.kind.items(part.value) if part.kind and part.items else [])


def _is_at_rest(part: Part) -> bool:
    """A quick answer for a volatile part, which is no if in doubt."""
    kind, value = part.kind, part.value
    assert kind is not None
    expected = [each.value if type(each) is Part else each for each in part.items]
    is_same_inside = not kind.has_dict and (kind.state is None or kind.state(value) == part.state)
    return is_same_inside and is_same(tuple(expected), tuple(kind.items(value)))


def _has_form(tensor: Tensor, part: Part) -> bool:
    return part.form is not None and form_of(tensor)[: len(part.form)] == part.form


def _tells_modules_apart(part: Part) -> bool:
    """Whether it is a table with modules among its keys, which are not followed."""
    keys = cached_results(part.value, with_keys=True) if part.cls is MEMOISED else part.items
    found = (x for key in keys for x in (key if type(key) is tuple else [key() if type(key) is weakref.ref else key]))
    return any(isinstance(each, nn.Module) for each in found)


def _closure(roots: Iterable[Part]) -> dict[Part, None]:
    """Each part comes after one that refers to it."""
    found = dict.fromkeys(roots)
    pending = list(found)
    for part in pending:
        for child in part.children:
            if child not in found:
                found[child] = None
                pending.append(child)
    return found


class _Mismatch(Exception):
    def __init__(self, part: Part, key: object = None) -> None:
        self.part, self.key = part, key


class Guards:
    """Matching rebinds the parts, so callers take turns. `generation` counts the times that a tensor was replaced.

    With `by_identity`, the code asked for the `id` of something, so no instance may stand for another.
    """

    def __init__(
        self,
        roots: Sequence[Part],
        arguments: Sequence[Any],
        names: Collection[str],
        probes: Sequence[Probe],
        ignored: Iterable[Change] = (),
        *,
        by_identity: bool = False,
    ) -> None:
        self.generation, self._roots, self._arguments, self._by_identity = 0, roots, arguments, by_identity
        self.any_tensor: type | None = None  # A type that may stand for any tensor's, as a tracer's fakes do.
        self._lock = fork_safe(threading.RLock())
        self._names, self._probes = frozenset(names), probes
        self._any_items = {change.part for change in ignored if change.items is not None}
        for change in ignored:
            change.part.attributes.update(dict.fromkeys(change.attributes, _ANYTHING))
            change.part.items = [] if change.part in self._any_items else change.part.items
        self._order = {part: place for place, part in enumerate(_closure(roots))}
        self._passing = {part for part in _closure(x for x in arguments if type(x) is Part) if part not in self._order}
        self._volatile = [part for part in self._order if part.kind and part.kind.volatile]
        self.tensors = [part for part in self._order if issubclass(part.cls, Tensor)]
        self._formed = [part for part in self.tensors if part.form is not None]
        self._read = [part for part in self.tensors if part.content is not None]
        self._steady: Group | None = None
        self._restless = Group()  # Those that have been seen to change, and so probably will again.
        self._forms: Any = None
        self._mismatch: tuple[Part, object] | None = None
        self._by_id = {id(part.value): part for part in self._order}
        self._formed_values = [part.value for part in self._formed]

    @property
    def count(self) -> int:
        """How many objects it checks."""
        return len(self._order)

    def is_passing(self, part: Part) -> bool:
        """Whether it is inside an argument, and so is another object on each call."""
        return part in self._passing

    def find(self, value: object) -> Part | None:
        return self._by_id.get(id(value))

    @property
    def difference(self) -> str:
        """What the last match failed on."""
        return (
            "a global setting or an argument's layout"
            if self._mismatch is None
            else self._mismatch[0].describe(self._mismatch[1])
        )

    def forget_arguments(self) -> None:
        for part in self._passing:
            part.value = part.value if part.is_opaque else None

    def release(self) -> None:
        """Lets go of the objects, which may have been replaced for good. The next match starts from the roots."""
        roots = set(self._roots)
        for part in self._order:
            part.value, part.held = part.value if part in roots or self._is_fixed(part) else None, []
        self._steady, self._restless, self._forms, self._formed_values = None, Group(), None, []
        self._by_id = {id(part.value): part for part in self._order if part.value is not None}

    def twin(self, replaced: Mapping[int, object]) -> "tuple[Guards, dict[Part, Part]] | None":
        """Released guards that expect the same of other roots, and their part for each of these.

        `replaced` has the roots and leaves that differ, by the identity of ours.
        """
        if any(map(_tells_modules_apart, self._order)):
            return None
        twins = {part: copy.copy(part) for part in (*self._order, *self._passing)}

        def own(expected: Any) -> Any:
            return twins[expected] if type(expected) is Part else replaced.get(id(expected), expected)

        for part, twin in twins.items():
            twin.attributes = {name: own(expected) for name, expected in part.attributes.items()}
            twin.items, twin.referrers = [*map(own, part.items)], [twins[x] for x in part.referrers if x in twins]
            twin.value, twin.parent = own(part.value), part.parent and twins.get(part.parent)
        roots, arguments = [*map(own, self._roots)], [*map(own, self._arguments)]
        found = Guards(roots, arguments, self._names, self._probes, by_identity=self._by_identity)
        found.release()
        return found, twins

    def holds(self) -> bool:
        """For a trace that had no arguments. Any thread may ask."""
        with self._lock:
            return self.match(()) is not None

    def match(self, arguments: Sequence[Any]) -> Binding | None:
        self._mismatch = None
        for question, answer in self._probes:
            if question() != answer:
                return None
        try:
            binding = self._match_objects(arguments)
            self._match_tensors()
        except _Mismatch as mismatch:
            self._mismatch = mismatch.part, mismatch.key
            return None
        return binding

    def _match_objects(self, arguments: Sequence[Any]) -> Binding:
        restless = self._restless.changed()
        # A group is made before its parts are matched, so that no change can slip in between.
        steady = self._steady or self._first_group()
        stirred = steady.changed() if self._steady else list(self._order)
        if not (restless or stirred or arguments) and all(map(_is_at_rest, self._volatile)):
            return {}
        match = _Match(self, [*restless, *stirred, *self._volatile])
        for expected, argument in zip(self._arguments, arguments, strict=True):
            if not match.accepts(expected, argument):
                raise _Mismatch(expected if type(expected) is Part else self._roots[0])
        match.finish()
        rebound = [part for part in match.bound if part not in self._passing and part.value is not match.bound[part]]
        for part in rebound:
            self._by_id.pop(id(part.value), None)
        for part in rebound:
            part.value = match.bound[part]
            self._by_id[id(part.value)] = part
        if any(part.form is not None for part in rebound):
            self.generation += 1
            self._formed_values = [part.value for part in self._formed]
        for part in (*rebound, *restless, *stirred):
            part.held = _expected_values(part) if part.attributes or part.items else []
        if self._steady is None:
            self._steady = Group(self._order) if rebound else steady
        elif changed := [*rebound, *restless, *stirred]:
            known = dict.fromkeys(self._restless.parts)
            self._restless = Group(moving := known | dict.fromkeys(changed))
            if len(moving) > len(known):
                self._steady = Group(part for part in self._order if part not in moving)
        return match.bound

    def _first_group(self) -> Group:
        return Group(part for part in self._order if part.value is not None)

    def _match_tensors(self) -> None:
        # PyTorch's own check makes no Python objects. It also fails for what does not matter, such as a grad mode.
        if self._formed and (self._forms is None or not self._forms.check(*self._formed_values)):
            for part in self._formed:
                if not _has_form(part.value, part):
                    raise _Mismatch(part)
            self._forms = TensorGuards(*self._formed_values, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        for part in self._read:
            if content_of(part.value) != part.content:
                raise _Mismatch(part)

    def _is_fixed(self, part: Part) -> bool:
        """Whether no other object may stand for it. A tensor subclass has tensors inside it that are known apart."""
        if issubclass(part.cls, Tensor):
            return part.cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ and part.cls.__name__ != "FakeTensor"
        is_unique = issubclass(part.cls, type | MEMOISED | Enum) or part.is_opaque
        return is_unique or (self._by_identity and part.cls.__module__ != "builtins")


class _Match:
    """Matches some parts against their objects, and whatever those hold that is new. It changes no part."""

    def __init__(self, guards: Guards, suspects: Iterable[Part]) -> None:
        self.bound: dict[Part, Any] = {}
        self._guards, self._taken = guards, set[int]()
        self._suspects = sorted({(guards._order[part], part) for part in suspects}, key=itemgetter(0))
        self._new: list[Part] = []
        self._opened: set[Part] = set()

    def accepts(self, expected: Any, value: Any) -> bool:
        if type(expected) is not Part:
            return expected is _ANYTHING or is_same(expected, value)
        if expected in self.bound:
            return self.bound[expected] is value
        if not self._is_instance(value, expected):
            return False
        self.bound[expected] = value
        if expected.value is not value or expected in self._guards._passing:
            self._new.append(expected)
            if expected in self._guards._passing:
                return expected.value is value or not expected.is_opaque
            # Whatever else held the old object must now hold this one.
            for each in filter(self._guards._order.__contains__, expected.referrers):
                heapq.heappush(self._suspects, (self._guards._order[each], each))
            return not self._guards._is_fixed(expected)
        return True

    def _is_instance(self, value: object, part: Part) -> bool:
        return type(value) is part.cls or (type(value) is self._guards.any_tensor and issubclass(part.cls, Tensor))

    def finish(self) -> None:
        while self._new or self._suspects:
            part = self._new.pop() if self._new else heapq.heappop(self._suspects)[1]
            if part not in self._opened and (part in self.bound or part.value is not None):
                self._opened.add(part)
                self._open(part, self.bound.setdefault(part, part.value))
        # Objects that were distinct must still be: the code may compare them with `is`, or write one and read another.
        owners: dict[int, Part] = {}
        for part, value in self.bound.items():
            other = owners.setdefault(id(value), part)
            other = self._guards._by_id.get(id(value), part) if other is part else other
            is_shared = other is not part and self.bound.get(other, other.value) is value
            if is_shared and not issubclass(part.cls, IMMUTABLE) and not (part.is_namespace or other.is_namespace):
                raise _Mismatch(part)

    def _open(self, part: Part, value: Any) -> None:
        kind, guards = part.kind, self._guards
        if (part.cls is dict or part.cls is OrderedDict) and kind is not None and not (value or part.items):
            return
        attributes = value if kind is None else kind.attributes(value)
        for name, expected in part.attributes.items():
            if not self.accepts(
                expected, global_in(attributes, name) if kind is None else attributes.get(name, ABSENT)
            ):
                raise _Mismatch(part, name)
        if kind is None:
            for name in attributes.keys() - part.state if part.is_wide else ():
                if global_in(attributes, name) is not ABSENT and not str(name).startswith("__"):
                    raise _Mismatch(part, name)
            return
        is_class = issubclass(part.cls, type)
        for name in attributes.keys() - part.attributes.keys():
            is_special = is_class and is_special_method(name, attributes[name])
            is_read = (part.is_wide or name in guards._names) and not (is_class and str(name).startswith("__"))
            if is_special or is_read:
                raise _Mismatch(part, name)
        if not self._is_instance(value, part) or (
            kind.state and not kind.is_generator and kind.state(value) != part.state
        ):
            raise _Mismatch(part)
        if part in guards._passing and part.form is not None:
            if not _has_form(value, part) or (part.content is not None and content_of(value) != part.content):
                raise _Mismatch(part)
        elif part.cls is MEMOISED:
            self._open_cache(part, cached_results(value))
        elif part not in guards._any_items:
            items = kind.items(value)
            if len(items) != len(part.items):
                raise _Mismatch(part)
            for position, (expected, item) in enumerate(zip(part.items, items, strict=True)):
                if not self.accepts(expected, item):
                    raise _Mismatch(part, items[position - position % 2] if isinstance(value, dict) else None)

    def _open_cache(self, part: Part, results: Sequence[Any]) -> None:
        """It may have gained results, but must have lost none."""
        present = set(map(id, results))
        for expected in part.items:
            value = expected.value if type(expected) is Part else expected
            if id(value) not in present or not self.accepts(expected, value):
                raise _Mismatch(part)
