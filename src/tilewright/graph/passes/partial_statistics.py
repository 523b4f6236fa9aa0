"""Finds the GroupNorms whose statistics the products that make their image can gather as they store it."""

from collections.abc import Sequence
from itertools import accumulate

from tilewright.graph.ir import indexing
from tilewright.graph.ir.nodes import Joined, StridedLayouts, TemplateCall, Value
from tilewright.graph.passes.groups import Group
from tilewright.ir.simplify import simplify
from tilewright.kernels.gemm.skinny_heuristics import LARGEST_SKINNY_M
from tilewright.kernels.gemm.template import Gemm
from tilewright.kernels.reduction.moments import Moments

# A tile is summed once for each image that it reaches into, so there must not be many small ones.
FEW_IMAGES, FEWEST_PIXELS = 4, 32
MOST_ROWS = 2**30


def values_with_statistics(groups: Sequence[Group], layouts: StridedLayouts) -> dict[TemplateCall, list[Value]]:
    """For each such node, the stored results of products that between them are its channels, in order."""
    homes = {value: group for group in groups for value in group.members}
    anchors = [anchor for group in groups for anchor in group.anchors]
    joined = {node.output: node.parts for node in anchors if isinstance(node, Joined)}
    found: dict[TemplateCall, list[Value]] = {}
    images: dict[Value, int] = {}  # A value has one tally, so all its readers must take its rows for as many images.
    for node in (each for each in anchors if isinstance(each, TemplateCall) and isinstance(each.template, Moments)):
        image, place = node.operands[0], layouts[node.operands[0]]
        parts = joined.get(place.owner, {place.owner: 0})
        widths = [_channels(homes.get(part), part, image, layouts) for part in parts]
        is_covered = all(widths) and [*accumulate(widths, initial=place.offset)] == [*parts.values(), image.sizes[2]]
        if is_covered and all(images.setdefault(part, image.sizes[0]) == image.sizes[0] for part in parts):
            found[node] = list(parts)
    return found


def _channels(group: Group | None, part: Value, image: Value, layouts: StridedLayouts) -> int:
    """The columns of the product that stores `part`, if they are channels of `image` and its rows run through whole
    images, one after another. Otherwise 0."""
    if group is None or not group.anchors or not isinstance(gemm := group.anchors[0], TemplateCall):
        return 0
    if not isinstance(gemm.template, Gemm) or len(group.epilogues) > 1:
        return 0
    if gemm.template.window is None and gemm.output.sizes[-2] <= LARGEST_SKINNY_M:
        return 0
    (images, pixels, channels), (rows, columns) = image.sizes, gemm.output.sizes[-2:]
    dense = indexing.dense_strides(image.sizes)
    is_dense = all(size == 1 or a == b for size, a, b in zip(image.sizes, layouts[image].strides, dense, strict=True))
    is_whole = part.elements == gemm.output.elements == images * pixels * columns and rows % images == 0
    if not (is_dense and is_whole and rows < MOST_ROWS and (images <= FEW_IMAGES or rows // images >= FEWEST_PIXELS)):
        return 0
    *_, row, column = group.members[gemm.output].index
    address = indexing.offset(group.members[part].index, part.sizes, layouts[part].strides)
    pairs = (address % channels, column), (address // dense[0], row // (rows // images))
    return columns if all(simplify(a) is simplify(b) for a, b in pairs) else 0
