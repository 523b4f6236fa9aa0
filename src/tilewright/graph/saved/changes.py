"""What a call does to the lists and dicts among its arguments, as JSON. Any other side effect is refused."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright.errors import ArgumentError
from tilewright.graph import calls
from tilewright.graph.calls import Call, Outline
from tilewright.graph.saved import trees
from tilewright.graph.saved.file import Json


def encode(outline: Outline, example: Call, results: Sequence[Tensor]) -> Json:
    """Each change names a container by its path in the arguments, and gives all its new items."""
    found = calls._Reader(outline._bytes, results, outline._kept).load()
    if not isinstance(found, calls._WithChanges):
        return []
    arguments = example.arguments
    parts, paths = calls._parts(arguments), {id(part): path for path, part in trees.walk(arguments)}
    others = (each.name for each in dataclasses.fields(found) if each.name not in ("result", "changes"))
    if any(getattr(found, name) for name in others) or any(
        not isinstance(parts[k], list | dict) for k in found.changes
    ):
        raise ArgumentError(
            "the engine cannot be saved, because the module assigns to attributes or changes other Python objects",
            note="a saved engine can update only tensors in place, and the lists and dicts that it is given",
            help="update the state in place, as with `self.state.copy_(new)`, or pass it in and return it",
        )

    def path(position: int) -> Json:
        return trees.encode(paths[id(parts[position])], ())

    def item(value: Any) -> Json:
        is_given = isinstance(value, calls._Part)
        return {"argument": path(value.position)} if is_given else {"new": trees.encode(value, results)}

    return [
        {"path": path(position), "items": [[trees.encode(key, ()), item(value)] for key, value in items]}
        for position, items in found.changes.items()
    ]


def apply(changes: Json, arguments: Any, results: Sequence[Tensor]) -> None:
    """Paths are those from before the call."""
    parts = dict(trees.walk(arguments)) if changes else {}

    def item(value: Json) -> Any:
        return (
            parts[trees.decode(value["argument"], ())] if "argument" in value else trees.decode(value["new"], results)
        )

    for change in changes:
        container = parts[trees.decode(change["path"], ())]
        items = {trees.decode(key, ()): item(value) for key, value in change["items"]}
        container.clear()
        if isinstance(container, list):
            container.extend(items.values())
        else:
            container.update(items)
