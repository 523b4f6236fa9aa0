"""What a call does to the lists and dicts among its arguments, as JSON."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright.executor.arguments import Argument, Call, Returned, parts_of
from tilewright.executor.executable import Sizes
from tilewright.executor.saved import trees
from tilewright.executor.saved.file import Json


def encode(returned: Any, example: Call, results: Sequence[Tensor]) -> Json:
    """Each change names a container by its path in the arguments, and gives all its new items."""
    if not isinstance(returned, Returned):
        return []
    arguments = example.arguments
    parts, paths = parts_of(arguments), {id(part): path for path, part in trees.walk(arguments)}

    def path(position: int) -> Json:
        return trees.encode(paths[id(parts[position])], ())

    def item(value: Any) -> Json:
        is_given = isinstance(value, Argument)
        return {"argument": path(value.position)} if is_given else {"new": trees.encode(value, results)}

    return [
        {"path": path(position), "items": [[trees.encode(key, ()), item(value)] for key, value in items]}
        for position, items in returned.changes.items()
    ]


def apply(changes: Json, arguments: Any, results: Sequence[Tensor], sizes: Sizes) -> None:
    """Paths are those from before the call."""
    parts = dict(trees.walk(arguments)) if changes else {}

    def item(value: Json) -> Any:
        if "argument" in value:
            return parts[trees.decode(value["argument"], ())]
        return trees.decode(value["new"], results, sizes)

    for change in changes:
        container = parts[trees.decode(change["path"], ())]
        items = {trees.decode(key, (), sizes): item(value) for key, value in change["items"]}
        container.clear()
        if isinstance(container, list):
            container.extend(items.values())
        else:
            container.update(items)
