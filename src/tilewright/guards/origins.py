"""Whose code and objects a trace depends on, and what a piece of code can name."""

import dis
import enum
import re
import sys
import sysconfig
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

# The parts of PyTorch and NumPy that models are written in, and ours that stand for model code. The rest is machinery.
_MODEL_LEVEL = (
    "torch.nn.", "torch.ao.", "torch.distributions.", "torch.optim.", "torch.amp.grad_scaler.", "numpy.polynomial.",
    "tilewright.graph.frontend.experts.",
)  # fmt: skip
_STANDARD_FOLDER = sysconfig.get_path("stdlib")
_ITEM_STORES = frozenset(("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"))
_FIRST_IN_PLACE_OPERATOR = 13  # BINARY_OP's argument for `+=`.
_REFLECTION = frozenset(("__dict__", "__getattribute__", "__reduce_ex__", "attrgetter", "methodcaller"))
_TENSOR_CLASSES = frozenset(("Tensor", "Parameter"))
_NUMBER_CLASSES, _SYMBOLIC_CLASSES = frozenset(("int", "float")), frozenset(("SymInt", "SymFloat"))
_TESTS = frozenset(("IS_OP", "COMPARE_OP", "CONTAINS_OP"))


class Origin(enum.Enum):
    USER = enum.auto()  # Any other package too, such as transformers.
    STANDARD = enum.auto()  # It acts on the user's objects, but its own globals are not the user's concern.
    MACHINERY = enum.auto()  # Its state is caches, which change nothing that it computes.


@lru_cache(maxsize=4096)
def origin_of(module: str | None) -> Origin:
    package = str(module).partition(".")[0]
    if package in ("torch", "numpy", "sympy", "tilewright"):
        return Origin.USER if f"{module}.".startswith(_MODEL_LEVEL) else Origin.MACHINERY
    file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD_FOLDER
    is_standard = package in sys.stdlib_module_names and file.startswith(_STANDARD_FOLDER)
    return Origin.STANDARD if is_standard else Origin.USER


@dataclass(frozen=True)
class Names:
    """What one code object mentions.

    `attributes` include its string constants, which `getattr` may be given. `stored` are the attributes and globals
    that it assigns. `loose` are the names of code that `eval` runs, whose globals may be a copy of anyone's.
    """

    attributes: frozenset[str]
    constants: frozenset[str]
    globals: frozenset[str]
    imports: frozenset[str]
    loose: frozenset[str]
    stored: frozenset[str]
    stores_items: bool
    compares_identity: bool
    is_reflective: bool
    tests_tensor_class: bool
    tests_number_class: bool


def _strings(constants: tuple[object, ...] | frozenset[object]) -> Iterator[str]:
    for each in constants:
        if isinstance(each, str):
            yield from filter(str.isidentifier, re.split(r"[.}:!\[]", each))  # As in "a.b" and "{0.b}".
        elif isinstance(each, tuple | frozenset):
            yield from _strings(each)


def _instructions(code: CodeType) -> Iterator[tuple[str, int]]:
    """`dis.get_instructions` takes twenty times as long."""
    raw, high = code.co_code, 0
    for opcode, low in zip(raw[::2], raw[1::2], strict=True):
        if opcode:
            yield dis.opname[opcode], high | low
            high = (high | low) << 8 if opcode == dis.EXTENDED_ARG else 0


def _expressions(code: CodeType, operations: Collection[str]) -> Iterator[tuple[list[str], str]]:
    """The names in each expression that ends in one of the operations, and the operation after it."""
    instructions = list(dis.get_instructions(code))
    named = [each for each in instructions if each.opcode in dis.hasname]
    for last, following in (pair for pair in pairwise(instructions) if pair[0].opname in operations):
        start, end = _extent(last.positions)
        yield [each.argval for each in named if start <= _extent(each.positions)[0] < end], following.opname


def _tests_tensor_class(code: CodeType) -> bool:
    """Whether it compares something with such a class, as `type(x) is Tensor` and `kind in (Tensor, list)` do."""
    return any(_TENSOR_CLASSES.intersection(x) and "isinstance" not in x for x, _ in _expressions(code, _TESTS))


def _instance_tests(code: CodeType) -> list[list[str]]:
    calls = _expressions(code, ("CALL",)) if "isinstance" in code.co_names else ()
    return [names for names, _ in calls if names[:1] == ["isinstance"]]


def _tests_number_class(code: CodeType) -> bool:
    """Whether it has one of the tests that a symbolic size cannot answer as an int would."""
    names = set(code.co_names)
    if names & _SYMBOLIC_CLASSES and names & {"isinstance", "type"}:  # `isinstance(n, (int, SymInt))` holds for both.
        tests = (set(each) for each in _instance_tests(code))
        mentions = (x for x in dis.get_instructions(code) if x.opcode in dis.hasname and x.argval in _SYMBOLIC_CLASSES)
        if sum(len(each & _SYMBOLIC_CLASSES) for each in tests if each & _NUMBER_CLASSES) < len(list(mentions)):
            return True
    if "type" not in names:
        return False
    # A class that is only named in a message is tested for nothing.
    uses = (then for inside, then in _expressions(code, ("CALL",)) if inside[:1] == ["type"])
    if all(each.startswith(("LOAD_ATTR", "FORMAT_", "CONVERT_VALUE")) for each in uses):
        return False
    identities = (x.count("type") > 1 or _NUMBER_CLASSES.intersection(x) for x, _ in _expressions(code, ("IS_OP",)))
    return any(identities) or ("issubclass" in names and bool(names & _NUMBER_CLASSES))


@lru_cache(maxsize=8192)
def only_calls(code: CodeType, name: str) -> bool:
    """Whether it and the code inside it do nothing with a global but call it, or give it to `isinstance`."""
    if name in code.co_names:
        uncalled = sum(pair == ("LOAD_GLOBAL", code.co_names.index(name) << 1) for pair in _instructions(code))
        if uncalled and uncalled != sum(each.count(name) for each in _instance_tests(code)):
            return False
    return all(only_calls(each, name) for each in code.co_consts if isinstance(each, CodeType))


def codes_of(namespace: dict[str, Any]) -> Iterator[CodeType]:
    """Those of a module's functions and methods."""
    pending, seen = list(namespace.values()), set[int]()
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            if type(each) is FunctionType:
                pending.append(vars(each).get("__wrapped__"))
                yield from [each.__code__] * (each.__globals__ is namespace)
            elif type(each) in (staticmethod, classmethod, property):
                pending.append(each.fget if type(each) is property else each.__func__)
            elif issubclass(type(each), type) and vars(each).get("__module__") == namespace.get("__name__"):
                pending += vars(each).values()


def _extent(place: dis.Positions | None) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = place or dis.Positions()
    return (line or 0, column or 0), (end_line or 0, end_column or sys.maxsize)


@lru_cache(maxsize=8192)
def names_in(code: CodeType) -> Names:
    operands: dict[str, set[int]] = {}
    instructions = list(_instructions(code))
    for operation, operand in instructions:
        operands.setdefault(operation, set()).add(operand >> 1 if operation == "LOAD_GLOBAL" else operand)

    def named_by(*operations: str) -> frozenset[str]:
        return frozenset(code.co_names[index] for each in operations for index in operands.get(each, ()))

    constants, assigned = frozenset(_strings(code.co_consts)), named_by("STORE_GLOBAL", "DELETE_GLOBAL")
    gets_classes = "type" in named_by("LOAD_GLOBAL") or "__class__" in code.co_names
    return Names(
        attributes=constants | {*code.co_names, code.co_name},
        constants=constants,
        globals=named_by("LOAD_GLOBAL") | assigned,
        imports=named_by("IMPORT_NAME"),
        loose=named_by("LOAD_NAME"),
        stored=named_by("STORE_ATTR", "DELETE_ATTR") | assigned,
        stores_items=not _ITEM_STORES.isdisjoint(operands)
        or max(operands.get("BINARY_OP", {0})) >= _FIRST_IN_PLACE_OPERATOR,
        compares_identity=any(b == "IS_OP" and a != "LOAD_CONST" for (a, _), (b, _) in pairwise(instructions)),
        is_reflective=not _REFLECTION.isdisjoint(code.co_names),
        tests_tensor_class=gets_classes and not _TENSOR_CLASSES.isdisjoint(code.co_names) and _tests_tensor_class(code),
        tests_number_class=_tests_number_class(code),
    )


@lru_cache(maxsize=1024)
def asks_for_a_constant_name(code: CodeType, offset: int) -> bool:
    """Whether the call of `getattr` or `hasattr` at `offset` has a literal as its second argument."""
    earlier = [each for each in dis.get_instructions(code) if each.offset <= offset]
    call, pushes = earlier[-1], [each for each in earlier[:-1] if each.opname != "PRECALL"]
    if call.opname not in ("CALL", "PRECALL") or call.arg not in (2, 3):
        return False
    name, *default = pushes[1 - call.arg :]
    is_straight = not any(each.is_jump_target for each in earlier if each.offset >= name.offset)
    return is_straight and name.opname == "LOAD_CONST" and all(each.opname == "LOAD_CONST" for each in default)
