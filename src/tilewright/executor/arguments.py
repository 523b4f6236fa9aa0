"""The arguments of a call as a flat list, and what the call does to their lists and dicts."""

import enum
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewright.errors import ArgumentError
from tilewright.guards import Change, Obstacle
from tilewright.guards.objects import is_same
from tilewright.runtime.arguments import overlaps_itself
from tilewright.torch_private import pytree

_PLAIN = frozenset((type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device))
_MUTABLE = (list, dict, OrderedDict, defaultdict)


def _is_plain(leaf: object) -> bool:
    return type(leaf) in _PLAIN or isinstance(leaf, np.number | np.bool_)


def tags_of(tensor: Tensor) -> dict[str, Any]:
    """The attributes that somebody has set on a tensor."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_")}


def axis_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes from the outermost, as a trace takes them to lie. It is empty if they are in their own order."""
    # Where an axis of 1 lies matters only to an image's memory format.
    axes = [axis for axis, size in enumerate(shape) if size != 1 or len(shape) in (4, 5)]
    order = sorted(axes, key=lambda axis: (-strides[axis], shape[axis] == 1))
    return () if order == axes or overlaps_itself(shape, strides) else tuple(order)


@dataclass(frozen=True)
class Call:
    """Arguments by their parameters' names. `leaves` are the tensors, plain values and other objects inside them.

    The first `positional` were given without a name. `given` has the caller's own lists and dicts, where `arguments`
    makes new ones.
    """

    signature: inspect.Signature
    structure: pytree.TreeSpec
    leaves: list[Any]
    positional: int
    given: dict[str, Any] | None = None

    @staticmethod
    def of(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        try:
            given = dict(signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise ArgumentError(f"the arguments do not fit the module's forward: {error}") from None
        leaves, structure = pytree.tree_flatten(given)
        return Call(signature, structure, leaves, len(args), given)

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple([leaf.shape for leaf in self.leaves if isinstance(leaf, Tensor)])

    @property
    def orders(self) -> tuple[tuple[int, ...], ...]:
        """The `axis_order` of each tensor. It decides the results' strides, and the order of sums."""
        return tuple(
            [() if x.dim() < 4 and x.is_contiguous() else axis_order(x.shape, x.stride()) for x in self.tensors]
        )

    @property
    def objects(self) -> list[Any]:
        """Guards see to these."""
        return [leaf for leaf in self.leaves if not (isinstance(leaf, Tensor | enum.Enum) or _is_plain(leaf))]

    @property
    def containers(self) -> list[Any]:
        return [part for part in parts_of(self.given) if type(part) in _MUTABLE]

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(pytree.tree_unflatten(self.leaves, self.structure))

    @property
    def names(self) -> list[str]:
        """What to call each leaf in a message."""
        paths, _ = pytree.tree_flatten_with_path(self.arguments)
        return [f"{path[0].key}{pytree.keystr(path[1:])}" for path, _ in paths]

    @property
    def tensor_names(self) -> list[str]:
        return [name for name, leaf in zip(self.names, self.leaves, strict=True) if isinstance(leaf, Tensor)]

    @property
    def traits(self) -> tuple[Any, ...]:
        """With the structure and the objects, all of the arguments that a trace depends on, but shapes and layouts."""
        first: dict[int, int] = {}
        traits: list[Any] = [self.positional]
        for position, leaf in enumerate(self.leaves):
            if not isinstance(leaf, Tensor):  # `repr` tells 0.0 from -0.0, and NaN equals NaN.
                traits.append(repr(leaf) if _is_plain(leaf) else leaf if isinstance(leaf, enum.Enum) else type(leaf))
            elif leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized:
                raise ArgumentError(f"input `{self.names[position]}` is not an ordinary dense tensor")
            else:
                form = leaf.dim(), leaf.dtype, leaf.device, leaf.requires_grad, type(leaf)
                traits.append((form, first.setdefault(id(leaf), position), self._tags(position) if vars(leaf) else ""))
        return tuple(traits)

    def _tags(self, position: int) -> str:
        tags = tags_of(self.leaves[position])
        if not all(map(_is_plain, pytree.tree_leaves(tags))):
            raise ArgumentError(f"input `{self.names[position]}` has attributes that are not numbers or strings")
        return repr(tags) if tags else ""

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Call":
        others = iter(tensors)
        leaves = [next(others) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        return Call(self.signature, self.structure, leaves, self.positional)

    def apply(self, function: Callable[..., Any]) -> Any:
        """The result, or a `Returned` if `function` changes the lists and dicts that it is given."""
        bound = inspect.BoundArguments(self.signature, self.arguments)
        parts = parts_of(bound.arguments)
        known = {id(part): Argument(k) for k, part in enumerate(parts) if not _is_plain(part)}

        def contents(container: Any) -> list[tuple[Any, Any]]:
            if type(container) in _MUTABLE:
                items = enumerate(container) if isinstance(container, list) else container.items()
            else:
                items = enumerate(pytree.tree_leaves(container, is_leaf=lambda part: part is not container))
            return [(key, known.get(id(each), each)) for key, each in items]

        before = {k: contents(part) for k, part in enumerate(parts) if not pytree.tree_is_leaf(part)}
        # Hooks and decorators can tell a keyword from a positional argument.
        named = dict([*zip(self.signature.parameters, bound.args, strict=False)][self.positional :])
        result = function(*bound.args[: self.positional], **named, **bound.kwargs)
        changes = {k: now for k, old in before.items() if not is_same(tuple(now := contents(parts[k])), tuple(old))}
        for position in (position for position in changes if type(parts[position]) not in _MUTABLE):
            raise Obstacle(f"it changes an argument that is a {type(parts[position]).__name__}")
        return Returned(result, changes) if changes else result


def parts_of(arguments: Any) -> list[Any]:
    """Every container and leaf, in an order that depends only on the structure."""
    parts: list[Any] = []
    pytree.tree_leaves(arguments, is_leaf=lambda part: bool(parts.append(part)))  # type: ignore[func-returns-value]
    return parts


@dataclass(frozen=True)
class Argument:
    """One of `parts_of` the arguments."""

    position: int


@dataclass(frozen=True)
class Returned:
    """A result, with the call's side effects. `changes` has the new keys and values of some of the arguments' parts."""

    result: Any
    changes: dict[int, list[tuple[Any, Any]]] = field(default_factory=dict)
    effects: Sequence[Change] = ()

    @staticmethod
    def of(returned: Any, effects: Sequence[Change]) -> Any:
        if not effects:
            return returned
        return replace(returned if isinstance(returned, Returned) else Returned(returned), effects=effects)

    def make_changes(self, arguments: Any) -> None:
        parts = parts_of(arguments) if self.changes else []
        for position, items in self.changes.items():
            container = parts[position]
            contents = {key: parts[each.position] if isinstance(each, Argument) else each for key, each in items}
            container.clear()
            if isinstance(container, list):
                container.extend(contents.values())
            else:
                container.update(contents)
