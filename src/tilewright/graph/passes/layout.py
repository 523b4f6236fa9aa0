"""Chooses how each stored value lies in memory, and finds the operands that are only views of other values."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import is_view
from tilewright.graph.ir.indexing import axes, dense_strides
from tilewright.graph.ir.nodes import (
    Foreign,
    Graph,
    Map,
    Node,
    Place,
    Places,
    Product,
    Reduce,
    Scatter,
    Value,
    loads_of,
    source_of,
)
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Cast, Expr, Load, Var
from tilewright.ir.simplify import simplify
from tilewright.ir.visit import substitute
from tilewright.kernels.core.device import round_up
from tilewright.kernels.gemm.dense import MOST_PRODUCTS

MOST_CONVERTED_AGAIN = 512  # A product converts an operand itself if the other one has no more rows than this.


def position(load: Load, places: Places) -> Expr:
    """How far an element is from the first of its value."""
    value = source_of(load)
    return indexing.offset(load.indices, value.sizes, places[value].strides)


def in_memory_order(order: Sequence[Var], body: Expr, places: Places) -> list[Var]:
    """The axes from outermost to innermost, as they are in the largest tensor that `body` reads."""
    loads = [load for load in loads_of(body) if is_view(load) and load.variables & set(order)]
    if not loads:
        return list(order)
    age = {value: k for k, value in enumerate(source_of(load) for load in loads)}
    leader = max(
        loads, key=lambda load: (indexing.elements(load.variables), source_of(load).elements, -age[source_of(load)])
    )
    try:
        slope = dict(zip(order, indexing.slopes(position(leader, places), order), strict=True))
    except LookupError:
        return list(order)
    moving = iter(sorted((var for var in order if slope[var]), key=lambda var: -slope[var]))
    return [next(moving) if slope[var] else var for var in order]


def _following(node: Map | Reduce, places: Places) -> tuple[int, ...]:
    """The strides that let a kernel write in the order that it reads."""
    index = axes(node.output.sizes)
    order = [index.index(var) for var in in_memory_order(indexing.variables(index), node.body, places)]
    return dense_strides(node.output.sizes, [*(axis for axis in range(len(index)) if axis not in order), *order])


def _suits(node: Map, place: Place) -> bool:
    sizes, strides = node.output.sizes, place.strides
    if node.role == "whole":
        is_whole = place.owner.sizes == sizes and isinstance(node.body, Load) and node.body.indices == axes(sizes)
        return is_whole and all(size == 1 or stride for size, stride in zip(sizes, strides, strict=True))
    if node.role == "strided":
        return True
    if any(size > 1 and not stride for size, stride in zip(sizes[-2:], strides[-2:], strict=True)):
        return False
    contiguous = [size == 1 or stride == 1 for size, stride in zip(sizes, strides, strict=True)]
    return contiguous[-1] or (node.role != "rows" and contiguous[-2])


def _as_view(node: Map, places: Places, may_convert: bool) -> Place | None:
    body, stored = node.body, node.output.stored
    if may_convert:
        # Loading a tile converts it to the operand's dtype, which is all that these casts may amount to.
        while isinstance(body, Cast) and (body.dtype == FLOAT32 or body.dtype.as_torch() == stored):
            body = body.value
    if not (isinstance(body, Load) and is_view(body) and indexing.is_inside(body.indices, source_of(body).sizes)):
        return None
    source = source_of(body)
    converts = source.stored != stored
    if (converts and not (may_convert and source.stored.itemsize <= 4)) or (body is not node.body and not converts):
        return None
    found = indexing.as_strides(position(body, places), axes(node.output.sizes))
    place = found and Place(source, found[1], found[0])
    return place if place and _suits(node, place) else None


def _own_strides(node: Map, places: Places) -> tuple[int, ...]:
    sizes, following = node.output.sizes, _following(node, places)
    if node.role in (None, "strided", "whole"):
        return following
    is_aligned = all(stride == 1 or stride * node.output.stored.itemsize % 16 == 0 for stride in following)
    if is_aligned and _suits(node, Place(node.output, following)):
        return following
    # Bulk copies need rows that start at multiples of 16 bytes.
    row = round_up(sizes[-1], 16 // node.output.stored.itemsize) if sizes[-1] > 4 else sizes[-1]
    return dense_strides((*sizes[:-1], row))


def place_values(graph: Graph) -> Graph:
    """Afterwards the graph has its `places`, and no operand that is a view has a node."""
    places = {value: Place(value, strides) for value, strides in graph.strides.items()}
    convertible: dict[Value, bool] = {}
    for node in graph.nodes:
        if isinstance(node, Product):
            for operand, other in ((node.left, node.right), (node.right, node.left)):
                few = node.window is None and other.sizes[-2] <= MOST_CONVERTED_AGAIN
                convertible[operand] = convertible.get(operand, True) and few
    nodes: list[Node | Foreign] = []
    for node in graph.nodes:
        if isinstance(node, Map) and node.role not in (None, "copy"):  # noqa: SIM102
            if view := _as_view(node, places, convertible.get(node.output, False)):
                places[node.output] = view
                continue
        nodes.append(node)
        for output in node.outputs:
            places.setdefault(output, Place(output, _strides(node, output, places)))
    return replace(graph, nodes=nodes, places=places)


def _strides(node: Node | Foreign, output: Value, places: Places) -> tuple[int, ...]:
    if output in places:
        return places[output].strides
    if isinstance(node, Map):
        return _own_strides(node, places)
    if isinstance(node, Reduce):
        return _following(node, places)
    if isinstance(node, Scatter):
        return places[places[node.base].owner].strides
    if isinstance(node, Product) and node.window is not None:
        return dense_strides(output.sizes, (1, 0, 2))
    return dense_strides(output.sizes)


def split_products(graph: Graph, places: Places) -> Graph:
    """Cuts a product into several if one map combines equal ranges of its columns, as GEGLU does with the halves.

    Those then run as one kernel whose accumulators line up, so the map can be its epilogue.
    """
    readers: dict[Value, list[Node | Foreign]] = {}
    for node in graph.nodes:
        for value in node.inputs:
            readers.setdefault(places[value].owner, []).append(node)
    nodes: list[Node | Foreign] = []
    for node in graph.nodes:
        users = readers.get(node.outputs[0], []) if node.outputs else []
        if isinstance(node, Product) and node.window is None and len(users) == 1 and isinstance(users[0], Map):
            nodes += _split(node, users[0], places)
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes)


def _split(node: Product, reader: Map, places: Places) -> list[Product]:
    loads = [load for load in loads_of(reader.body) if load.buffer is node.output]
    width, rest = divmod(node.output.sizes[-1], len(loads))
    pieces = {load: simplify(load.indices[-1] // width) for load in loads} if width and not rest else {}
    numbers = [indexing.as_strides(piece, ()) for piece in pieces.values()]
    if not 1 < len(loads) <= MOST_PRODUCTS or set(numbers) != {(k, ()) for k in range(len(loads))}:
        return [node]
    whole, parts, moved = places[node.right], [], {}
    for load, number in zip(loads, numbers, strict=True):
        assert number is not None
        right = Value.new(node.right.name, (*node.right.sizes[:-2], width, node.right.sizes[-1]), node.right.stored)
        output = Value.new(node.output.name, (*node.output.sizes[:-1], width), node.output.stored)
        places[right] = replace(whole, offset=whole.offset + number[0] * width * whole.strides[-2])
        places[output] = Place(output, dense_strides(output.sizes))
        parts.append(Product(output, node.left, right))
        moved[load] = Load(output, (*load.indices[:-1], simplify(load.indices[-1] % width)))
    reader.body = substitute(reader.body, moved)
    return parts
