"""Folds nearest-neighbour upsampling into the convolution that follows it."""

from operator import add

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index, axes
from tilewright.graph.ir.nodes import Graph, TemplateCall, Value
from tilewright.graph.ops.conv import convolve
from tilewright.graph.ops.movement import padded_read
from tilewright.graph.ops.scalars import tree
from tilewright.graph.passes.rewriting import rewrite_gemms, value_of, window_of
from tilewright.ir.expr import Expr
from tilewright.ir.size import divides, lower_bound
from tilewright.kernels.conv.patches import Patches
from tilewright.kernels.conv.window import Slide, Window
from tilewright.kernels.core.device import Machine
from tilewright.kernels.reduction.moments import likely_pixels

FEWEST_PIXELS = 448  # Before upsampling. With fewer, summing the taps on each call costs more than it saves.
_SAME_3X3 = Patches(Window((Slide(3, before=1, after=1),) * 2))
_DOUBLING = Window((Slide(4, 2, before=1, after=1, transposed=True),) * 2)


def fold_upsampling_into_convs(graph: Graph, machine: Machine) -> Graph:
    """A 3x3 convolution of an image upsampled by 2 becomes a transposed 4x4 one of the small image, with summed taps.

    Its four phases are 2x2 convolutions. That takes 4/9 of the arithmetic, and the upsampled image is never stored.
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
    return small if repeats and lower_bound(images) * likely_pixels(height * width) >= 4 * FEWEST_PIXELS else None


def _folded(g: Builder, node: TemplateCall) -> Value | None:
    image, weight = node.operands
    if window_of(node) != _SAME_3X3 or weight.sizes[0] != 1 or (small := _before_upsampling(g, image)) is None:
        return None
    outputs, channels = weight.sizes[2], small.sizes[3]
    taps = g.reshape(g.permute(value_of(g, weight), (0, 2, 1, 3)), (outputs, 3, 3, channels))

    def summed(index: Index) -> Expr:
        o, u, v, c = index
        return tree(add, [padded_read(g, taps, (o, a - u, b - v, c), 0) for a in (2, 3) for b in (2, 3)])

    return convolve(g, small, g.map((outputs, 4, 4, channels), taps.stored, summed), _DOUBLING)
