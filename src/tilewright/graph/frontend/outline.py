"""What a call leaves behind, with its tensors left out, so that each later call can fill in its own."""

import io
import pickle
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from tilewright.executor.arguments import Returned
from tilewright.graph.frontend.symbols import SYMBOLIC, recorded
from tilewright.guards import Part, Watch
from tilewright.guards.objects import kind_of
from tilewright.ir import host
from tilewright.ir.expr import Expr
from tilewright.ir.size import host_expr
from tilewright.torch_private import FakeTensor

_KEPT = (nn.Module, type, types.FunctionType, types.ModuleType, Part)
TRACED = (FakeTensor, *SYMBOLIC)
_PLAIN = frozenset((type(None), bool, int, float, str))

HostSize: TypeAlias = int | Expr
Symbols: TypeAlias = Mapping[str, int]
NO_SYMBOLS: Symbols = types.MappingProxyType({})


def values_at(sizes: Sequence[HostSize], symbols: Symbols) -> tuple[int, ...]:
    return tuple([each if isinstance(each, int) else host.evaluate(each, symbols) for each in sizes])


def holds(classes: type | tuple[type, ...], value: object, watch: Watch) -> bool:
    """Whether one of their instances is in `value`, or in anything inside it that the trace has made."""
    pending: list[Any] = [value]
    seen = {}
    while pending:
        if isinstance(each := pending.pop(), classes):
            return True
        pending += each if type(each) in (tuple, torch.Size) and not kind_of(each) else ()  # Sizes pass for ints.
        if id(each) not in seen and not watch.find(each) and not isinstance(each, type) and (kind := kind_of(each)):
            seen[id(each)] = each
            pending += [*kind.attributes(each).values(), *kind.items(each)]
    return False


class Outline:
    """Any object can be outlined, such as a key-value cache or a distribution.

    Pickling is the one protocol that all of them follow for taking themselves apart. The bytes never leave memory.
    An object that was there before the call is not copied: it is one of the watch's parts or leaves.
    `sizes` are the symbolic ones among its numbers.
    """

    def __init__(
        self, value: Any, tensors: list[Tensor], watch: Watch, given: Mapping[int, object] | None = None
    ) -> None:
        """Appends the distinct tensors to `tensors`. `given` names the lists and dicts among the arguments."""
        self.has_arguments, self.has_changes = False, isinstance(value, Returned)
        self.sizes: list[HostSize] = []
        self._kept: list[Any] = []
        self._is_tensor = isinstance(value, Tensor)
        names: dict[int, tuple[str, int]] = {}

        def name(each: Any) -> tuple[str, int] | None:
            if (type(each) in _PLAIN and not isinstance(each, SYMBOLIC)) or id(each) in names:
                return names.get(id(each))
            kept: object
            if isinstance(each, Tensor):
                if isinstance(each, FakeTensor) and vars(each).get("_is_param") is True:
                    watch.stop("it makes a parameter", help="call the module once in PyTorch first")
                table, kept = "tensor", each
            elif isinstance(each, SYMBOLIC):
                kept = host_expr(recorded(each))
                table = "size" if isinstance(kept, Expr) else "kept"
            elif given and id(each) in given:
                table, kept, self.has_arguments = "part", given[id(each)], True
            elif part := watch.find(each):
                table, kept = "part", part
            elif isinstance(each, _KEPT) or watch.has_leaf(each):
                if watch.is_symbolic and holds(SYMBOLIC, each, watch):
                    watch.needs_constants(f"it returns or keeps a new {type(each).__name__} that holds a size")
                if holds(FakeTensor, each, watch):
                    watch.stop(f"it returns or keeps a new {type(each).__name__} that holds a tensor")
                table, kept = "kept", each
            else:
                return None
            collected: list[Any] = tensors if table == "tensor" else self.sizes if table == "size" else self._kept
            names[id(each)] = table, len(collected)
            collected.append(kept)
            return names[id(each)]

        class Writer(pickle.Pickler):
            persistent_id = staticmethod(name)

        stream = io.BytesIO()
        Writer(stream).dump(value)
        self._bytes = stream.getvalue()

    @property
    def has_parts(self) -> bool:
        return any(type(each) is Part for each in self._kept)

    def filled(
        self,
        tensors: Sequence[Tensor],
        resolve: Callable[[Part], Any] = lambda part: part.value,
        symbols: Symbols = NO_SYMBOLS,
    ) -> Any:
        if self._is_tensor:
            return tensors[0]
        tables = {"tensor": tensors, "size": values_at(self.sizes, symbols), "kept": self._kept, "part": self._kept}
        return _Reader(self._bytes, tables, resolve).load()


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, tables: Mapping[str, Sequence[Any]], resolve: Callable[[Part], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._tables, self._resolve = tables, resolve

    def persistent_load(self, name: tuple[str, int]) -> Any:
        found = self._tables[name[0]][name[1]]
        return self._resolve(found) if name[0] == "part" else found


@dataclass(frozen=True)
class Source:
    """Where one of an outline's tensors comes from: a result of the plan, an input, or a tensor that is a `Part`.

    With a `view`, it is not that tensor but has these sizes, strides and offset in its memory.
    """

    base: tuple[str, int] | Part
    view: tuple[Sequence[HostSize], Sequence[HostSize], HostSize] | None = None

    def of(
        self,
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        resolve: Callable[[Part], Any],
        symbols: Symbols = NO_SYMBOLS,
    ) -> Tensor:
        if isinstance(self.base, Part):
            base: Tensor = resolve(self.base)
        else:
            base = (results if self.base[0] == "result" else inputs)[self.base[1]]
        if self.view is None:
            return base
        shape, strides, (offset,) = (values_at(each, symbols) for each in (*self.view[:2], self.view[2:]))
        return base.detach().as_strided(shape, strides, int(base.storage_offset()) + offset)
