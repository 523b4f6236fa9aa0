"""Dynamo keeps its graphs for good. So their engines are kept on a parameter, and are collected with the module."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

_ATTRIBUTE = "_tilewright_engines"


class Held(dict[Hashable, Any]):
    """Each value has a list of `engines`."""

    @staticmethod
    def on(owner: object) -> "Held":
        held = vars(owner).get(_ATTRIBUTE)
        if not isinstance(held, Held):
            held = vars(owner)[_ATTRIBUTE] = Held()
        return held

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A weight that is copied or saved takes none along, nor any class that `torch.load` would refuse."""
        return OrderedDict, ()


def engines_on(owner: object) -> list[Any]:
    return [engine for each in vars(owner).get(_ATTRIBUTE, {}).values() for engine in each.engines]
