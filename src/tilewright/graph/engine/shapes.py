"""The shapes that an engine accepts: those of its example, apart from what `dynamic_shapes` lets vary."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.export import Dim

from tilewright.errors import ArgumentError
from tilewright.executor.arguments import Call

Rule = Any  # None or an int for a fixed size, a `Dim`, or one of `Dim.AUTO`, `Dim.DYNAMIC` and `Dim.STATIC`.


class Shapes:
    """`dynamic_shapes` is as for `torch.export.export`: it mirrors the arguments, with `{axis: Dim}` for a tensor."""

    def __init__(self, example: Call, dynamic_shapes: Any) -> None:
        rules = {id(tensor): rule for tensor, rule in _pairs(*_by_name(example, dynamic_shapes))}
        named = zip(example.tensor_names, example.tensors, strict=True)
        self._declared = {name: (x.dtype, tuple(x.shape), _by_axis(name, x, rules.get(id(x)))) for name, x in named}
        self.check(example)

    def check(self, call: Call) -> None:
        names, roots = call.tensor_names, dict[str, tuple[int, str]]()
        if set(names) != self._declared.keys():
            raise ArgumentError(
                f"the engine was compiled for the tensors ({', '.join(self._declared)}), "
                f"but was given ({', '.join(names)})"
            )
        for name, tensor in zip(names, call.tensors, strict=True):
            dtype, shape, rules = self._declared[name]
            if tensor.dtype != dtype:
                raise ArgumentError(f"input `{name}` has dtype {tensor.dtype}, but the engine was compiled for {dtype}")
            given = tuple(tensor.shape)
            if len(given) != len(shape) or any(
                a != b and r is None for a, b, r in zip(given, shape, rules, strict=True)
            ):
                sizes = ", ".join(
                    str(n) if r is None else getattr(r, "__name__", "any") for n, r in zip(shape, rules, strict=True)
                )
                raise ArgumentError(
                    f"input `{name}` has shape {given}, but the engine was compiled for ({sizes})",
                    help="name the sizes that vary in dynamic_shapes, or use tw.accelerate, which takes any shape",
                )
            for axis, (size, rule) in enumerate(zip(given, rules, strict=True)):
                if rule is not None:
                    _check_size(f"dimension {axis} of input `{name}`", size, rule, roots)


def _by_name(example: Call, dynamic_shapes: Any) -> tuple[Any, Any]:
    arguments = example.arguments
    for name, parameter in example.signature.parameters.items():
        if parameter.kind is inspect.Parameter.VAR_KEYWORD and name not in (dynamic_shapes or ()):
            arguments |= arguments.pop(name, {})
    if isinstance(dynamic_shapes, Mapping) or dynamic_shapes is None:
        return arguments, dynamic_shapes
    return list(arguments.values()), dynamic_shapes


def _pairs(value: Any, rule: Any) -> Iterator[tuple[Tensor, Any]]:
    if rule is None:
        return
    if isinstance(value, Tensor):
        yield value, rule
    elif isinstance(value, Mapping) and isinstance(rule, Mapping) and rule.keys() <= value.keys():
        for key, each in rule.items():
            yield from _pairs(value[key], each)
    elif isinstance(value, list | tuple) and isinstance(rule, list | tuple) and len(value) == len(rule):
        for pair in zip(value, rule, strict=True):
            yield from _pairs(*pair)
    else:
        raise ArgumentError(
            f"dynamic_shapes does not mirror the arguments: {rule!r:.80} stands for {type(value).__name__}",
            help='it has an entry for each argument, such as ({0: Dim("batch")}, None) or {"x": {0: Dim("batch")}}',
        )


def _by_axis(name: str, tensor: Tensor, rule: Any) -> list[Rule]:
    """A rule for each axis, which is `None` if the size is fixed."""
    entries = (
        dict(enumerate(rule) if isinstance(rule, Sequence) else rule) if isinstance(rule, Sequence | Mapping) else {}
    )
    rules: list[Rule] = [None] * tensor.dim()
    if rule is not None and not isinstance(rule, Sequence | Mapping):
        raise ArgumentError(f"dynamic_shapes gives {rule!r} for `{name}`, but must give a rule for each axis")
    for axis, each in entries.items():
        is_rule = each is None or isinstance(each, (Dim, type(Dim.AUTO), int))
        if not (isinstance(axis, int) and -tensor.dim() <= axis < tensor.dim() and is_rule):
            raise ArgumentError(
                f"dynamic_shapes gives {{{axis!r}: {each!r}}} for `{name}`, which has {tensor.dim()} axes"
            )
        is_fixed = isinstance(each, int) or getattr(each, "type", None) == Dim.STATIC.type
        rules[axis] = None if is_fixed else each
    return rules


def _check_size(what: str, size: int, rule: Rule, roots: dict[str, tuple[int, str]]) -> None:
    """`roots` has the value of each named size so far, and where it came from."""
    label = f"{what} (`{rule.__name__}`)" if isinstance(rule, Dim) else what
    low, high = rule.min or 0, float("inf") if rule.max is None else rule.max
    if not low <= size <= high:
        raise ArgumentError(f"{label} is {size}, outside its declared range [{low}, {high}]")
    if isinstance(rule, Dim):
        root, function = getattr(rule, "root", rule), getattr(rule, "fn", int)
        value, rest = divmod(size - function(0), function(1) - function(0))
        if rest:
            raise ArgumentError(f"{label} is {size}, which no whole `{root.__name__}` gives")
        earlier, origin = roots.setdefault(root.__name__, (value, what))
        if earlier != value:
            raise ArgumentError(f"{label} is {size}, but `{root.__name__}` is {earlier} in {origin}")
