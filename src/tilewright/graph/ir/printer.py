"""The graph IR, and what later passes make of it, as text.

A node is printed from its fields, so a new kind needs no case.
"""

from collections.abc import Iterator, Mapping, Set
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

from torch import Tensor

from tilewright.graph.ir.nodes import ExternCall, Graph, Node, Value
from tilewright.ir.expr import Buffer, Expr
from tilewright.ir.printer import Printer
from tilewright.kernels.core.launch import dtype_name


def _is_default(field: Field[Any], value: object) -> bool:
    default = field.default if field.default_factory is MISSING else field.default_factory()
    return type(value) is type(default) and value == default


class _GraphPrinter(Printer):
    """Prints no address and no tensor's contents, so that equal graphs give equal text."""

    def __init__(self, graph: Graph | None = None) -> None:
        super().__init__()
        self._graph = graph or Graph()

    def value(self, value: Any) -> str:
        match value:
            case Expr() | Buffer():
                return super().value(value)
            case Node() | ExternCall():
                return self.node(value)
            case Tensor():
                return f"tensor({dtype_name(value.dtype)}{list(value.shape)})"
            case Mapping():
                return "{" + ", ".join(f"{self.value(key)}: {self.value(each)}" for key, each in value.items()) + "}"
            case Set():
                return "{" + ", ".join(sorted(map(self.value, value))) + "}"
            case tuple() | list():
                return f"({self.values(value)})"
            case _ if is_dataclass(value) and not isinstance(value, type):
                return self.record(value)
            case _ if callable(value):
                return str(getattr(value, "__name__", type(value).__name__))
        return repr(value)

    def record(self, record: Any, hidden: tuple[str, ...] = ()) -> str:
        shown = (each for each in fields(record) if each.name not in hidden)
        pairs = ((each, getattr(record, each.name)) for each in shown)
        settings = (f"{each.name}={self.value(value)}" for each, value in pairs if not _is_default(each, value))
        return f"{type(record).__name__}({', '.join(settings)})"

    def definition(self, value: Value) -> str:
        layout = self._graph.layouts.get(value)
        strides = layout.strides if layout else self._graph.strides.get(value)
        typed = f"{self.name(value)}: {dtype_name(value.stored)}[{self.values(value.shape)}]"
        return typed if strides is None else f"{typed} strides {self.value(strides)}"

    def node(self, node: Node | ExternCall) -> str:
        outputs = ", ".join(map(self.definition, node.outputs))
        return (
            f"{outputs} = {self.record(node, ('output', 'outputs', 'further_outputs'))}"
            if outputs
            else self.record(node)
        )

    def graph(self, graph: Graph) -> Iterator[str]:
        for role, values in (("input", graph.inputs), ("weight", graph.weights), ("constant", graph.constants)):
            yield from (f"{role} {self.definition(value)}" for value in values)
        views = {value: layout for value, layout in graph.layouts.items() if layout.owner is not value}
        for node in graph.nodes:
            for value in node.inputs:
                if layout := views.pop(value, None):
                    yield f"{self.definition(value)} = view({self.name(layout.owner)}, offset={layout.offset})"
            yield self.node(node)
        yield from (f"update {self.name(old)} = {self.name(new)}" for old, new in graph.updates.items())
        yield f"return {self.values(graph.results)}".rstrip()

    def lines(self, item: Any) -> Iterator[str]:
        """A line for each element of a list, such as of fusion groups, or of the lists in a dataclass."""
        if isinstance(item, list):
            yield from map(self.value, item)
        elif isinstance(item, Node | ExternCall) or not is_dataclass(item):
            yield self.value(item)
        else:
            for each in fields(item):
                yield f"{each.name}:"
                yield from (f"    {line}" for line in self.lines(getattr(item, each.name)))


def text(item: object) -> str:
    return "\n".join(_GraphPrinter(item).graph(item) if isinstance(item, Graph) else _GraphPrinter().lines(item))
