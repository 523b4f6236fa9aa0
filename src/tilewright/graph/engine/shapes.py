"""The shapes that an engine accepts, and the symbols that stand for them in a trace."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.export import Dim

from tilewright.errors import ArgumentError
from tilewright.executor.arguments import Call
from tilewright.executor.ranges import Declared, Rule, Varying, check_ranges
from tilewright.ir.shape_env import ShapeEnv
from tilewright.ir.size import Size, equal, guard, resolved

Extents = Sequence[Sequence[int]]  # A shape for each tensor of a call.


def symbolic_shapes(shapes: Extents, rules: Sequence[Sequence[Rule]]) -> list[tuple[Size, ...]]:
    """0 and 1 stay constants, since PyTorch treats them apart: one makes a tensor empty, and the other broadcasts."""
    env, roots = ShapeEnv(), dict[str, Size]()

    def size(place: tuple[int, int], extent: int, rule: Rule) -> Size:
        found: Size = extent
        if rule is not None and extent > 1 and rule.low < rule.high:
            found = env.symbol("s{}_{}".format(*place), extent, max(rule.low, 2), rule.high, place)
        if rule is not None and rule.root:
            root = roots.setdefault(rule.root, (found - rule.offset) // rule.scale)
            guard(equal(found, root * rule.scale + rule.offset))
        return found

    found = [
        [size((number, axis), *pair) for axis, pair in enumerate(zip(shape, own, strict=True))]
        for number, (shape, own) in enumerate(zip(shapes, rules, strict=True))
    ]
    # Leading axes are as a rule one batch, even if no operator says so. That makes `mask[arange(batch)]` a view.
    batches = [
        shape[0] for shape, own in zip(found, rules, strict=True) if len(shape) > 1 and own[0] and not own[0].root
    ]
    for batch in batches[1:]:
        guard(equal(batch, batches[0]))
    return [tuple(map(resolved, shape)) for shape in found]


class Shapes:
    """`dynamic_shapes` is as for `torch.export.export`: it mirrors the arguments, with `{axis: Dim}` for a tensor."""

    def __init__(self, example: Call, dynamic_shapes: Any) -> None:
        rules = {id(tensor): rule for tensor, rule in _pairs(*_by_name(example, dynamic_shapes))}
        named = zip(example.tensor_names, example.tensors, strict=True)
        self.declared = {
            name: Declared(x.dtype, tuple(x.shape), _by_axis(name, x, rules.get(id(x)))) for name, x in named
        }
        self.orders = example.orders
        self.check(example)

    def rules(self, call: Call) -> list[list[Rule]]:
        return [self.declared[name].rules for name in call.tensor_names]

    def check(self, call: Call) -> None:
        names = call.tensor_names
        if set(names) != self.declared.keys():
            raise ArgumentError(
                f"the engine was compiled for the tensors ({', '.join(self.declared)}), "
                f"but was given ({', '.join(names)})"
            )
        check_ranges(zip(names, call.tensors, map(self.declared.__getitem__, names), strict=True))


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
        rules[axis] = None if is_fixed or each is None else _varying(each)
    return rules


def _varying(rule: Any) -> Varying:
    """`rule` is a `Dim`, `Dim.AUTO` or `Dim.DYNAMIC`."""
    low, high = int(rule.min or 0), math.inf if rule.max is None or rule.max >= 2**62 else int(rule.max)
    if not isinstance(rule, Dim):
        return Varying(low, high)
    root, function = getattr(rule, "root", rule), getattr(rule, "fn", int)
    return Varying(low, high, rule.__name__, root.__name__, int(function(1) - function(0)), int(function(0)))
