"""Folds nearest-neighbour upsampling into the convolution that follows it."""

from dataclasses import replace
from operator import add

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index, axes
from tilewright.graph.ir.nodes import Graph, TemplateCall, Value
from tilewright.graph.ops.movement import padded_read
from tilewright.graph.ops.scalars import tree
from tilewright.graph.passes.rewriting import rewrite_gemms, value_of, window_of
from tilewright.ir.expr import Expr
from tilewright.ir.size import divides, hint, lower_bound
from tilewright.kernels.conv.window import Window
from tilewright.kernels.core.device import Machine
from tilewright.kernels.gemm.template import Gemm

FEWEST_PIXELS = 1024  # Before upsampling. With fewer, summing the taps on each call costs more than it saves.
_SAME_3X3 = Window((3, 3), padding=((1, 1), (1, 1)))


def fold_upsampling_into_convs(graph: Graph, machine: Machine) -> Graph:
    """A 3x3 convolution of an image upsampled by 2 becomes four 2x2 sub-pixel convolutions of the small image.

    That takes 4/9 of the arithmetic, and the upsampled image is never stored.
    """
    return graph if machine.is_cpu else rewrite_gemms(graph, machine, _folded)


def _before_upsampling(g: Builder, operand: Value) -> Value | None:
    """The channels-last image of which `operand` repeats each pixel 2 x 2 times, if folding would pay."""
    images, height, width, channels = operand.sizes
    if not (divides(2, height) and divides(2, width) and divides(64, channels)):
        return None
    image = value_of(g, operand)
    small = g.view(image, (images, height // 2, width // 2, channels), lambda i: (i[0], i[1] * 2, i[2] * 2, i[3]))
    n, y, x, c = axes(image.sizes)
    repeats = g.read(small, (n, y // 2, x // 2, c)) is g.read(image, (n, y, x, c))
    return small if repeats and lower_bound(images) * hint(height * width) >= 4 * FEWEST_PIXELS else None


def _folded(g: Builder, node: TemplateCall) -> Value | None:
    image, weight = node.operands
    if window_of(node) != _SAME_3X3 or weight.sizes[0] != 1 or (small := _before_upsampling(g, image)) is None:
        return None
    (images, height, width, channels), outputs = small.sizes, weight.sizes[1]
    taps = g.reshape(value_of(g, weight), (outputs, 3, 3, channels))

    def summed(index: Index) -> Expr:
        down, across, o, u, v, c = index
        places = [(o, u * 2 + down - a, v * 2 + across - b, c) for a in range(2) for b in range(2)]
        return tree(add, [padded_read(g, taps, place, 0) for place in places])

    matrix = g.reshape(g.map((2, 2, outputs, 2, 2, channels), taps.stored, summed), (4, outputs, 4 * channels))
    [found] = g.call(Gemm(small.stored, replace(_SAME_3X3, doubling=True)), small, matrix)
    return g.permute(g.reshape(found, (2, 2, images, height, width, outputs)), (2, 3, 0, 4, 1, 5))
