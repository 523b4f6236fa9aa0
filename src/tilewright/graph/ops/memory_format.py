"""Where an image's channels lie, for lowerings that must know before layouts are chosen."""

from typing import NamedTuple

from tilewright.graph.ir.builder import Builder, is_view
from tilewright.graph.ir.indexing import at, axes, dense_strides, offset, slopes, variables
from tilewright.graph.ir.nodes import Map, Reduce, TemplateCall, Value, loads_of, source_of
from tilewright.ir.expr import ZERO
from tilewright.ir.size import hint


def channels_last(g: Builder, x: Value) -> Value:
    return g.permute(x, (0, *range(2, len(x.sizes)), 1))


def channels_first(g: Builder, x: Value) -> Value:
    return g.permute(x, (0, len(x.sizes) - 1, *range(1, len(x.sizes) - 1)))


class MemoryFormat(NamedTuple):
    """If it `is_planar`, each channel's pixels lie together, as in NCHW. If it `is_given`, it is an input's."""

    is_planar: bool = False
    is_given: bool = False


def guess_format(g: Builder, image: Value) -> MemoryFormat:
    """For an image of (N, ..., C). A wrong guess costs only time.

    Layouts are chosen later, but each value follows the largest one that it reads, so this walks back along those.
    """
    index = axes(image.sizes)
    pair, body = [*variables(index[1:-1])[-1:], *variables(index[-1:])], g.read(image, index)
    while len(pair) == 2 and (loads := [x for x in loads_of(body) if is_view(x) and x.variables >= set(pair)]):
        load = max(loads, key=lambda each: hint(source_of(each).elements))
        source = source_of(load)
        node = None if source in g.graph.strides else g.definitions.get(source)
        if isinstance(node, Map | Reduce):
            body = at(node.body, node.domain, (*load.indices, *(ZERO for _ in node.domain[len(load.indices) :])))
            continue
        result = node.results.get(source) if isinstance(node, TemplateCall) else None
        strides = g.graph.strides.get(source) or dense_strides(source.sizes, result.order if result else None)
        try:
            pixel, channel = slopes(offset(load.indices, source.sizes, strides), pair)
        except LookupError:
            break
        return MemoryFormat(pixel < channel, source not in g.definitions)
    return MemoryFormat()


def lies_in_planes(g: Builder, image: Value) -> bool:
    return guess_format(g, image).is_planar
