"""What a call leaves behind, with its tensors left out, so that each later call can fill in its own."""

import io
import pickle
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tilewright.executor.arguments import Returned
from tilewright.guards import Part, Watch
from tilewright.guards.objects import kind_of
from tilewright.torch_private import FakeTensor

_KEPT = (nn.Module, type, types.FunctionType, types.ModuleType, Part)
_PLAIN = frozenset((type(None), bool, int, float, str))


def holds_fakes(value: object, watch: Watch) -> bool:
    """Whether a fake is in `value`, or in anything inside it that the trace has made."""
    pending, seen = [value], {}
    while pending:
        if isinstance(each := pending.pop(), FakeTensor):
            return True
        if id(each) not in seen and not watch.find(each) and not isinstance(each, type) and (kind := kind_of(each)):
            seen[id(each)] = each
            pending += [*kind.attributes(each).values(), *kind.items(each)]
    return False


class Outline:
    """Any object can be outlined, such as a key-value cache or a distribution.

    Pickling is the one protocol that all of them follow for taking themselves apart. The bytes never leave memory.
    An object that was there before the call is not copied: it is one of the watch's parts or leaves.
    """

    def __init__(
        self, value: Any, tensors: list[Tensor], watch: Watch, given: Mapping[int, object] | None = None
    ) -> None:
        """Appends the distinct tensors to `tensors`. `given` names the lists and dicts among the arguments."""
        self.has_arguments, self.has_changes = False, isinstance(value, Returned)
        self._kept: list[Any] = []
        self._is_tensor = isinstance(value, Tensor)
        names: dict[int, tuple[str, int]] = {}

        def name(each: Any) -> tuple[str, int] | None:
            if type(each) in _PLAIN or id(each) in names:
                return names.get(id(each))
            kept: object
            if isinstance(each, Tensor):
                if isinstance(each, FakeTensor) and vars(each).get("_is_param") is True:
                    watch.stop("it makes a parameter", help="call the module once in PyTorch first")
                table, kept = "tensor", each
            elif given and id(each) in given:
                table, kept, self.has_arguments = "part", given[id(each)], True
            elif part := watch.find(each):
                table, kept = "part", part
            elif isinstance(each, _KEPT) or watch.has_leaf(each):
                if holds_fakes(each, watch):
                    watch.stop(f"it returns or keeps a new {type(each).__name__} that holds a tensor")
                table, kept = "kept", each
            else:
                return None
            collected: list[Any] = tensors if table == "tensor" else self._kept
            names[id(each)] = table, len(collected)
            collected.append(kept)
            return names[id(each)]

        class Writer(pickle.Pickler):
            persistent_id = staticmethod(name)

        stream = io.BytesIO()
        Writer(stream).dump(value)
        self._bytes = stream.getvalue()

    def filled(self, tensors: Sequence[Tensor], resolve: Callable[[Part], Any] = lambda part: part.value) -> Any:
        return tensors[0] if self._is_tensor else _Reader(self._bytes, tensors, self._kept, resolve).load()


class _Reader(pickle.Unpickler):
    def __init__(
        self, data: bytes, tensors: Sequence[Tensor], kept: Sequence[Any], resolve: Callable[[Part], Any]
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors, self._kept, self._resolve = tensors, kept, resolve

    def persistent_load(self, name: tuple[str, int]) -> Any:
        table, position = name
        if table == "tensor":
            return self._tensors[position]
        return self._resolve(self._kept[position]) if table == "part" else self._kept[position]


@dataclass(frozen=True)
class Source:
    """Where one of an outline's tensors comes from: a result of the plan, an input, or a tensor that is a `Part`.

    With a `view`, it is not that tensor but has these sizes, strides and offset in its memory.
    """

    base: tuple[str, int] | Part
    view: tuple[Sequence[int], Sequence[int], int] | None = None

    def of(self, results: Sequence[Tensor], inputs: Sequence[Tensor], resolve: Callable[[Part], Any]) -> Tensor:
        if isinstance(self.base, Part):
            base: Tensor = resolve(self.base)
        else:
            base = (results if self.base[0] == "result" else inputs)[self.base[1]]
        if self.view is None:
            return base
        shape, strides, offset = self.view
        return base.detach().as_strided(shape, strides, int(base.storage_offset()) + offset)
