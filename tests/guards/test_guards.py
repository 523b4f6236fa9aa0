"""Guards fail when something that the code read has changed, and hold when nothing has. No compiler is involved."""

import contextvars
import cProfile
import ctypes
import datetime
import enum
import functools
import operator
import os
import sys
import threading
import types
import weakref
from collections import OrderedDict, UserDict, defaultdict, deque
from dataclasses import asdict, dataclass

import numpy as np
import pytest
import torch

from tilewright.guards import Obstacle, Watch, addresses

LEVEL = 1
VARIABLE = contextvars.ContextVar("variable", default=1)
SETTINGS = types.ModuleType("guarded_settings")


class Thing:
    shared = 1

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def method(self):
        return 1

    @property
    def derived(self):
        return self.hidden


class Child(Thing):
    pass


class Word(str):
    pass


class Count(int):
    pass


class Span(datetime.timedelta):
    pass


class Slotted:
    __slots__ = ("gain",)


@dataclass
class Record:
    gain: int = 1


@pytest.fixture(autouse=True, params=["dict versions", "addresses"])
def way(request, monkeypatch):
    """Later Pythons have no versions, so the other way is tested on all."""
    if request.param == "addresses":
        monkeypatch.setattr(addresses, "HAS_DICT_VERSIONS", False)


def guards_of(read, thing):
    watch = Watch([thing, read], strict=True)
    watch.run(lambda: read(thing))
    assert not watch.changes(lambda _: False)[0]
    guards = watch.guards()
    assert guards.holds() and guards.holds()
    return guards


def slotted():
    found = Slotted()
    found.gain = 1
    return found


def local():
    found = threading.local()
    found.gain = 1
    return found


def put(name, value):
    return lambda thing, patch: setattr(thing, name, value)


CASES = {
    "attribute": (lambda: Thing(a=Thing(b=1)), lambda t: t.a.b, lambda t, _: setattr(t.a, "b", 2)),
    "type of a number": (lambda: Thing(a=1), lambda t: t.a, put("a", 1.0)),
    "sign of zero": (lambda: Thing(a=0.0), lambda t: t.a, put("a", -0.0)),
    "absent attribute": (Thing, lambda t: getattr(t, "gain", 1), put("gain", 2)),
    "computed name": (lambda: Thing(gain_3=1), lambda t: getattr(t, f"gain_{1 + len('ab')}"), put("gain_3", 2)),
    "computed name of an item": (
        lambda: Thing(all=[Thing(gain_3=1)]),
        lambda t: getattr(t.all[0], f"gain_{len('abc')}"),
        lambda t, _: setattr(t.all[0], "gain_3", 2),
    ),
    "attrgetter": (lambda: Thing(a=Thing(b=1)), lambda t: operator.attrgetter("a.b")(t), put("a", Thing(b=2))),
    "stored attrgetter": (lambda: Thing(get=operator.attrgetter("far"), far=1), lambda t: t.get(t), put("far", 2)),
    "format field": (lambda: Thing(far=1), lambda t: "{0.far}".format(t), put("far", 2)),  # noqa: UP030, UP032
    "vars": (lambda: Thing(x=1), lambda t: sum(vars(t).values()), put("y", 2)),
    "asdict": (Record, lambda t: asdict(t), put("gain", 2)),
    "slot": (slotted, lambda t: t.gain, put("gain", 2)),
    "property": (lambda: Thing(hidden=1), lambda t: t.derived, put("hidden", 2)),
    "class attribute": (Child, lambda t: t.shared, lambda _, patch: patch.setattr(Thing, "shared", 2)),
    "override": (Child, lambda t: t.method(), lambda _, patch: patch.setattr(Child, "method", len, raising=False)),
    "class": (Thing, lambda t: t.shared, put("__class__", Child)),
    "code": (Thing, lambda t: t.method(), lambda _, patch: patch.setattr(Thing.method, "__code__", local.__code__)),
    "default": (lambda: lambda a=1: a, lambda t: t(), put("__defaults__", (2,))),
    "keyword default": (lambda: lambda *, a=1: a, lambda t: t(), put("__kwdefaults__", {"a": 2})),
    "closure": (
        lambda: (lambda a: lambda: a)(1),
        lambda t: t(),
        lambda t, _: setattr(t.__closure__[0], "cell_contents", 2),
    ),
    "all attributes": (lambda: Thing(a=1), lambda t: t.a, put("__dict__", {"a": 2})),
    "global": (Thing, lambda _: LEVEL, lambda _, patch: patch.setitem(globals(), "LEVEL", 2)),
    "eval": (Thing, lambda _: eval("LEVEL"), lambda _, patch: patch.setitem(globals(), "LEVEL", 2)),
    "module": (Thing, lambda _: getattr(SETTINGS, "a", 1), lambda _, p: p.setattr(SETTINGS, "a", 2, raising=False)),
    "library": (Thing, lambda _: torch.nn.functional.gelu, lambda _, p: p.setattr(torch.nn.functional, "gelu", len)),
    "environment": (Thing, lambda _: os.getenv("GUARDED"), lambda _, patch: patch.setenv("GUARDED", "1")),
    "whole environment": (Thing, lambda _: dict(os.environ), lambda _, patch: patch.setenv("GUARDED", "1")),
    "shadowed builtin": (Thing, lambda _: round(1.5), lambda _, patch: patch.setitem(globals(), "round", abs)),
    "patched builtin": (Thing, lambda _: ascii(1), lambda _, patch: patch.setitem(__builtins__, "ascii", str)),
    "computed name in a module": (
        Thing,
        lambda _: getattr(SETTINGS, f"gain_{len('abc')}", 1),
        lambda _, patch: patch.setattr(SETTINGS, "gain_3", 2, raising=False),
    ),
    "method of tensors": (Thing, lambda _: torch.Tensor.relu, lambda _, p: p.setattr(torch.Tensor, "relu", abs)),
    "subclass of str": (lambda: Thing(a=Word("a")), lambda t: t.a, put("a", Word("b"))),
    "subclass of int": (lambda: Thing(a=Count(1)), lambda t: t.a, put("a", Count(2))),
    "native fields": (lambda: Thing(a=Span(1)), lambda t: t.a.days, put("a", Span(2))),
    "view of a dict": (lambda: Thing(a=(a := {}), b=a.values()), lambda t: [*t.b], lambda t, _: t.a.update(a=1)),
    "bound slot": (lambda: Thing(a=(a := []), b=a.__len__), lambda t: t.b(), lambda t, _: t.a.append(1)),
    "record of an array": (lambda: np.zeros(1, [("a", int)])[0], lambda t: t["a"], lambda t, _: t.base.fill(1)),
    "bound of a deque": (lambda: Thing(a=deque(maxlen=1)), lambda t: t.a.maxlen, put("a", deque(maxlen=2))),
    "factory": (lambda: defaultdict(int), lambda t: t.default_factory(), put("default_factory", float)),
    "context variable": (Thing, lambda _: VARIABLE.get(), lambda *_: VARIABLE.set(VARIABLE.get() + 1)),
    "thread-local": (local, lambda t: t.gain, put("gain", 2)),
    "order of a dict": (lambda: {"a": 1, "b": 1}, lambda t: list(t), lambda t, _: t.update(a=t.pop("a"))),
    "moved key": (lambda: OrderedDict(a=1, b=1), lambda t: list(t), lambda t, _: t.move_to_end("a")),
    "renamed key": (lambda: {"a": 1}, lambda t: list(t), lambda t, _: t.update(b=t.pop("a"))),
    "moved item": (lambda: [[1, 2], [3]], lambda t: len(t[0]), lambda t, _: t[1].insert(0, t[0].pop())),
    "user dict": (lambda: UserDict(a=1), lambda t: t["a"], lambda t, _: t.update(a=2)),
    "set": (set, lambda t: 1 in t, lambda t, _: t.add(1)),
    "deque": (lambda: deque([1, 2]), lambda t: t[0], lambda t, _: t.rotate()),
    "array": (lambda: [np.zeros(2)], lambda t: t[0][0], lambda t, _: t[0].fill(1)),
    "array of objects": (lambda: np.array([Thing(a=1)]), lambda t: t[0].a, lambda t, _: setattr(t[0], "a", 2)),
    "shared value": (lambda: ctypes.c_float(1), lambda t: t.value, put("value", 2)),
    "enum": (
        lambda: enum.Enum("Sizes", {"A": [1]}, module=__name__),
        lambda t: t.A.value[0],
        lambda t, _: t.A.value.clear(),
    ),
    "partial": (lambda: functools.partial(dict, a=1), lambda t: t(), lambda t, _: t.keywords.update(a=2)),
    "weak reference": (
        lambda: [x := Thing(a=1), weakref.ref(x)],
        lambda t: t[1]().a,
        lambda t, _: setattr(t[0], "a", 2),
    ),
    "aliasing ends": (lambda: [[]] * 2, lambda t: t[0] is t[1], lambda t, _: operator.setitem(t, 0, [])),
    "aliasing starts": (lambda: [[], []], lambda t: t[0] is t[1], lambda t, _: operator.setitem(t, 0, t[1])),
    "switch": (
        Thing,
        lambda _: torch.backends.cudnn.benchmark,
        lambda _, patch: patch.setattr(torch.backends.cudnn, "benchmark", True),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_change_to_what_was_read_is_noticed(name, monkeypatch):
    make, read, change = CASES[name]
    guards = guards_of(read, thing := make())
    change(thing, monkeypatch)
    assert not guards.holds() and not guards.holds()


@pytest.mark.parametrize(("given", "other"), [(Word("a"), Word("b")), (Count(1), Count(2)), (Span(1), Span(2))])
def test_an_argument_whose_class_extends_a_builtin_counts_by_its_value(given, other):
    watch = Watch([], [given], strict=True)
    watch.run(lambda: None)
    (guards := watch.guards()).forget_arguments()
    assert guards.match([given]) is not None and guards.match([other]) is None


@pytest.mark.parametrize("size", [None, 4])
def test_an_object_that_a_memoised_function_gives_is_followed(size):
    settings = functools.lru_cache(size)(lambda: Thing(gain=1))
    guards_of(lambda _: settings(), None)
    guards = guards_of(lambda _: settings().gain, None)
    settings().gain = 2
    assert not guards.holds()


def test_what_was_not_read_and_equal_values_cost_nothing():
    thing = Thing(gains=[0.5, Thing(a="x")], log=[], count=0, optional=1)
    guards = guards_of(lambda t: (t.gains[1].a, getattr(t, "optional", None)), thing)
    for step in range(3):
        thing.log.append(step)
        thing.count += 1000
        thing.gains = [float("0.5"), Thing(a="x", other=step)]
        assert guards.holds()
    thing.gains[1].a = "y"
    assert not guards.holds()
    thing.gains[1].a = "x"
    assert guards.holds()


def test_a_store_that_python_has_specialised_is_noticed():
    def store(thing, value):
        thing.gain = value

    guards = guards_of(lambda t: t.gain, thing := Thing(gain=1))
    for _ in range(200):
        store(thing, 1)
    assert guards.holds()
    store(thing, 2)
    assert not guards.holds()


def test_a_new_number_at_the_address_of_a_freed_one_is_noticed():
    thing = Thing(gain=float("0.5"))
    guards = guards_of(lambda t: t.gain, thing)
    for _ in range(3):
        thing.gain = float("0.5")
        assert guards.holds()
        thing.gain = None
        thing.gain = float("0.7")
        assert not guards.holds()


def test_released_guards_keep_nothing_alive_and_match_again():
    thing = Thing(inner=Thing(gain=1))
    guards, old = guards_of(lambda t: t.inner.gain, thing), weakref.ref(thing.inner)
    thing.inner = Thing(gain=2)
    guards.release()
    assert old() is None and not guards.holds()
    thing.inner.gain = 1
    assert guards.holds()


def test_changes_can_be_undone_and_made_again():
    def change(thing):
        thing.items.append(3)
        thing.table.move_to_end("a")
        thing.new = thing.__dict__.pop("old")

    thing = Thing(items=[1], table=OrderedDict(a=1, b=2), old=5)
    watch, before = Watch([thing], strict=True), repr(vars(thing))
    watch.run(lambda: change(thing))
    changes, after = watch.changes(lambda _: False)[0], repr(vars(thing))
    for side, expected in ((1, before), (0, after)):
        for pair in changes:
            pair[side].apply(pair[side].part.value)
        assert repr(vars(thing)) == expected


def test_another_threads_change_is_not_taken_for_a_side_effect():
    thing, go, done = Thing(gain=1), threading.Lock(), threading.Lock()

    def other():
        with go:
            thing.gain = 2
        done.release()
        go.acquire()

    go.acquire(), done.acquire()
    (thread := threading.Thread(target=other, daemon=True)).start()
    watch = Watch([thing], strict=True)
    watch.run(lambda: (thing.gain, go.release(), done.acquire()))
    thread.join()
    assert watch.changes(lambda _: False) == ([], True)


def test_an_obstacle_cannot_be_caught():
    def catching():
        try:
            print("never")
        except BaseException:
            return 1

    with pytest.raises(Obstacle, match="print"):
        Watch([], strict=True).run(catching)


def test_a_profiler_is_put_back():
    with cProfile.Profile() as profiler:
        before = sys.getprofile()
        guards_of(lambda _: LEVEL, None)
        assert sys.getprofile() is before
        local()
    assert any(getattr(each.code, "co_name", "") == "local" for each in profiler.getstats())
