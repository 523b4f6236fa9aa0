"""Pointwise kernels whose tensors disagree about the contiguous axis, as in a transpose or a change of memory format.

A block takes a tile of *rows*, along which some tensors are contiguous, and *columns*, along which the others are.
The first kind go through shared memory, so that every access to global memory is coalesced. Either side may span
several short axes. A short axis that all tensors have innermost is the tile's *depth*.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import tilewright.language as T
from tilewright.ir.size import Size, ceil_div, hint, product
from tilewright.kernels.core.epilogue import Declared, Epilogue
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of, index_type, start_of
from tilewright.kernels.core.view import View

THREADS, TILE_ELEMENTS, SIDE, LAPS = 256, 4096, 64, 4
SECTOR_BYTES, BANKS_BYTES, MOST_STAGED_BYTES = 32, 128, 12  # The last is for each position of a tile.
LEAST_ELEMENTS = 2**15  # Fewer take no longer than a launch, in any order.
LEAST_MATRIX = 1024  # A smaller one would leave a block's threads idle, and its loads hit in L1 anyway.


@dataclass(frozen=True)
class Tile:
    """`operands` and `outputs` are the numbers of those that are contiguous along the rows.

    One that goes `in_pairs` is computed in `LAPS`, to spare registers, and a thread takes only two neighbours.
    """

    rows: int
    columns: int
    depth: int
    operands: tuple[int, ...]
    outputs: tuple[int, ...]
    in_pairs: bool = False

    @property
    def elements(self) -> int:
        return self.rows * self.columns * self.depth

    def along_rows(self, k: Traced) -> tuple[Traced, ...]:
        return k // self.depth % self.rows, k // (self.depth * self.rows), k % self.depth

    def along_columns(self, k: Traced) -> tuple[Traced, ...]:
        return k // (self.depth * self.columns), k // self.depth % self.columns, k % self.depth

    def slot(self, index: Sequence[Traced], dtype: str) -> Traced:
        """Where shared memory holds an element. A spare word after every 32 spreads each row over the banks."""
        (row, column, lane), size = index, T.dtype(dtype).bytes
        k = (column * self.rows + row) * self.depth + lane
        return k + k // (BANKS_BYTES // size) * max(4 // size, 1)

    def allocate(self, dtype: str) -> Traced:
        return T.alloc_shared((self.slot((0, self.columns, 0), dtype) + 1,), dtype)


def transpose_kernel(types: Params, epilogue: Declared, counts: Sequence[SizeParam], index: str, tile: Tile) -> Traced:
    """`counts` are the numbers of blocks, and of tiles along the rows and the columns."""
    operands, outputs = {k: epilogue.operands[k] for k in tile.operands}, {k: epilogue.outputs[k] for k in tile.outputs}

    def position(params: Params, block: Traced, within: Sequence[Traced]) -> tuple[Traced, ...]:
        down, across = (extent_of(params, each) for each in counts[1:])
        row = start_of(block // across % down, counts[1], tile.rows, index) + within[0]
        column = start_of(block % across, counts[2], tile.columns, index) + within[1]
        return T.cast(block // across // down, index), row, column, within[2]

    @T.macro
    def write(buffer: Traced, within: Sequence[Traced], value: Traced) -> None:
        buffer[tile.slot(within, str(buffer.dtype))] = value

    def read(buffer: Traced, within: Sequence[Traced]) -> Traced:
        return buffer[tile.slot(within, str(buffer.dtype))]

    def fetch(params: Params, block: Traced, within: Sequence[Traced], buffers: dict[int, Traced]) -> None:
        for k, operand in operands.items():
            write(buffers[k], within, operand.load(params, position(params, block, within)))

    def compute(params: Params, block: Traced, within: Sequence[Traced], *buffers: dict[int, Traced]) -> None:
        (loaded, to_store), here = buffers, position(params, block, within)
        given = [
            read(loaded[k], within) if k in loaded else x.load(params, here) for k, x in enumerate(epilogue.operands)
        ]
        point = epilogue.point(params, here, operands=given)
        for k, (output, function) in enumerate(zip(epilogue.outputs, epilogue.functions, strict=True)):
            if k in to_store:
                write(to_store[k], within, function(point))
            else:
                output.store(params, here, function(point))

    def flush(params: Params, block: Traced, within: Sequence[Traced], buffers: dict[int, Traced]) -> None:
        for k, output in outputs.items():
            output.store(params, position(params, block, within), read(buffers[k], within))

    @T.prim_func
    def transpose(*params: list(types)) -> None:  # type: ignore[valid-type]
        with T.Kernel(extent_of(params, counts[0]), threads=THREADS) as block:
            loaded, to_store = ({k: tile.allocate(x.dtype) for k, x in each.items()} for each in (operands, outputs))
            if loaded:
                for k in T.Parallel(tile.elements):
                    fetch(params, block, tile.along_rows(k), loaded)
            if tile.in_pairs:
                for lap in T.serial(LAPS):
                    for pair, lane in T.Parallel(tile.elements // (2 * LAPS), 2):
                        place = lap * (tile.elements // LAPS) + 2 * pair + lane
                        compute(params, block, tile.along_columns(place), loaded, to_store)
            else:
                for k in T.Parallel(tile.elements):
                    compute(params, block, tile.along_columns(k), loaded, to_store)
            if to_store:
                for k in T.Parallel(tile.elements):
                    flush(params, block, tile.along_rows(k), to_store)

    return transpose


def _outwards(view: View, axes: Sequence[int]) -> Iterator[int]:
    """The axes along which a view's elements follow each other with no gap, from the innermost."""
    stride: Size = 1
    while (axis := next((each for each in axes if view.strides[each] == stride), None)) is not None:
        yield axis
        stride *= view.shape[axis]


@dataclass(frozen=True)
class Transpose:
    """The axes of an epilogue that make up a tile's sides, from the outermost, and the tensors that it stages."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    depth: tuple[int, ...]
    operands: tuple[int, ...]
    outputs: tuple[int, ...]

    @staticmethod
    def find(epilogue: Epilogue) -> "Transpose | None":
        """If a large tensor would otherwise be accessed in pieces of less than a sector."""
        shape, elements = epilogue.shape, product(epilogue.shape)
        axes = [axis for axis, extent in enumerate(shape) if extent != 1]
        if epilogue.scatters or len(axes) < 2 or (isinstance(elements, int) and elements < LEAST_ELEMENTS):
            return None
        views = (*epilogue.operands, *epilogue.outputs)
        found = {k: sides for k, view in enumerate(views) if (sides := _disagreement(view, axes))}
        if not found:
            return None
        depth, crosswise = next(iter(found.values()))
        alike = [k for k, (own, outwards) in found.items() if (own, outwards[0]) == (depth, crosswise[0])]
        staged = alike[: max(MOST_STAGED_BYTES // max(views[k].itemsize for k in alike), 1)]
        rows, columns = _sides(shape, crosswise, [axis for axis in reversed(axes) if axis not in depth], depth)
        if math.prod(hint(shape[axis]) for axis in (*rows, *columns, *depth)) < LEAST_MATRIX:
            return None
        first = len(epilogue.operands)
        kinds = tuple(k for k in staged if k < first), tuple(k - first for k in staged if k >= first)
        return Transpose(rows, columns, depth, *kinds)

    def run(self, queue: Queue, epilogue: Epilogue) -> None:
        sides, signature = (self.rows, self.columns, self.depth), Signature()
        batch = [axis for axis in range(len(epilogue.shape)) if not any(axis in side for side in sides)]
        sizes = [product(epilogue.shape[axis] for axis in part) for part in (batch, *sides)]
        tile = Tile(*_tile_shape(sizes[1], sizes[2], hint(sizes[3])), hint(sizes[3]), self.operands, self.outputs)
        # A warp's strided load, as in pooling, touches a cache line for each lane that a thread has.
        last, direct = (*self.columns, *self.depth)[-1], set(range(len(epilogue.operands))) - set(self.operands)
        is_strided = any(epilogue.operands[k].strides[last] not in (0, 1) for k in direct)
        tile = replace(tile, in_pairs=is_strided and tile.elements % (2 * LAPS) == 0)
        down, across = ceil_div(sizes[1], tile.rows), ceil_div(sizes[2], tile.columns)
        declared = epilogue.permuted([*batch, *sum(sides, ())]).declare(signature, sizes, keep=())
        counts = tuple(map(signature.size, (sizes[0] * down * across, down, across)))
        queue.launch(transpose_kernel, signature, declared, counts, index_type(product(sizes)), tile)


def _disagreement(view: View, axes: Sequence[int]) -> tuple[tuple[int, ...], list[int]] | None:
    """The last axes, if it has them innermost too, and then its own next axes, from the innermost."""
    outwards = list(_outwards(view, axes))
    shared = next((k for k, pair in enumerate(zip(outwards, axes[::-1], strict=False)) if pair[0] != pair[1]), None)
    if shared is None or view.strides[axes[-1 - shared]] == 0:
        return None
    depth = product(view.shape[axis] for axis in outwards[:shared])
    is_large = 4 * math.prod(hint(view.shape[axis]) for axis in axes if view.strides[axis] != 0) >= hint(view.numel())
    if not (is_large and isinstance(depth, int) and depth * view.itemsize < SECTOR_BYTES):
        return None
    return tuple(outwards[:shared][::-1]), outwards[shared:]


def _sides(
    shape: Sequence[Size], crosswise: Sequence[int], lengthwise: Sequence[int], depth: Sequence[int]
) -> tuple[tuple[int, ...], ...]:
    """Each side takes its innermost axis, and the next ones while it is short, or while both orders agree."""
    sides, least = ([crosswise[0]], [lengthwise[0]]), SIDE // math.prod(hint(shape[axis]) for axis in depth)
    for side, own, other in zip(sides, (crosswise, lengthwise), (lengthwise, crosswise), strict=True):
        for axis in own[1:]:
            is_short = math.prod(hint(shape[each]) for each in side) < least
            follows = (side[-1], axis) in pairwise(other)
            if any(axis in each for each in sides) or not (is_short or follows):
                break
            side.append(axis)
    return tuple(tuple(side[::-1]) for side in sides)


def _tile_shape(rows: Size, columns: Size, depth: int) -> tuple[int, int]:
    """A short side is taken whole, and the other grows to make up for it."""

    def power(limit: int) -> int:
        return 1 << (limit.bit_length() - 1)

    def side(extent: Size, most: int) -> int:
        return extent if isinstance(extent, int) and extent < most + most // 4 else most

    area = TILE_ELEMENTS // depth
    width = side(columns, power(math.isqrt(area)))
    height = side(rows, power(area // min(width, power(math.isqrt(area)))))
    return height, side(columns, power(area // height)) if height < math.isqrt(area) else width
