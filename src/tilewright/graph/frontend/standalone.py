"""A saved engine has no Python objects. So it can repeat a call's side effects only as in-place updates of tensors."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor, fx

from tilewright.graph.frontend.recorder import Recorder
from tilewright.guards import Change

Changes: TypeAlias = Sequence[tuple[Change, Change]]


def replacements(changes: Changes) -> Iterator[tuple[Any, Any]]:
    """What each place in the changed objects held before, and holds now."""
    for new, old in changes:
        yield from ((old.attributes[name], value) for name, value in new.attributes.items())
        yield from zip(old.items or (), new.items or (), strict=False)


def as_updates(
    recorder: Recorder,
    after: Mapping[fx.Node, fx.Node],
    first: tuple[Sequence[fx.Node], Sequence[fx.Node], Changes],
    second: tuple[Sequence[fx.Node], Sequence[Tensor], Changes],
) -> dict[fx.Node, fx.Node]:
    """The new value of each placeholder whose tensor the call replaces.

    Each run is its inputs, results and changes. `after` has the state's values between the two. Every other side effect
    is dropped, which is right only if the second run computes from its state what the first did.
    """
    placeholders = {id(recorder.state[node].value): node for node in after}
    updates: dict[fx.Node, fx.Node] = {}
    current: dict[int, fx.Node] = {}
    for old, new in replacements(first[2]):
        is_replaced = old is not new and id(old) in placeholders and isinstance(new, Tensor)
        if is_replaced and (old.shape, old.dtype) == (new.shape, new.dtype):
            node = current[id(new)] = placeholders[id(old)]
            value = after[placeholders[id(new)]] if id(new) in placeholders else recorder.node(new)
            if updates.setdefault(node, value) is not value:
                recorder.watch.stop("it replaces one tensor that two attributes hold by two different ones")
    later = {current[id(old)]: new for old, new in replacements(second[2]) if id(old) in current and old is not new}
    table: dict[Hashable, int] = {}

    def numbered(roles: Mapping[fx.Node, Hashable]) -> dict[fx.Node, Hashable]:
        """Two nodes get one number if they are the same function of the roles."""
        numbers: dict[fx.Node, Hashable] = {}
        for node in recorder.graph.nodes:
            operands = fx.node.map_arg((node.args, node.kwargs), lambda each: ("node", numbers[each]))  # type: ignore[arg-type,return-value]
            key = node.name if node.op == "placeholder" else (node.target, repr(operands))
            if node in recorder.literals:
                key = repr((recorder.literals[node].tolist(), recorder.literals[node].dtype))
            numbers[node] = roles.get(node, table.setdefault(key, len(table)))
        return numbers

    state = {value: node.name for node, value in {**after, **updates}.items()}
    before = numbered({node: node.name for node in after} | {node: f"input {k}" for k, node in enumerate(first[0])})
    again = numbered(state | {node: f"input {k}" for k, node in enumerate(second[0])})
    wanted = [before[node] for node in (*first[1], *updates.values())]
    found = [again[recorder.node(each)] for each in (*second[1], *(later[node] for node in updates if node in later))]
    if found != wanted:
        recorder.watch.stop(f"its next call would differ from this one, which changes {first[2][0][0].describe()}")
    return updates
