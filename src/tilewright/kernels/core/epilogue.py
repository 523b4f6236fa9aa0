"""The elementwise work that a kernel is given as callables: a whole pointwise kernel, or the epilogue of another."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import tilewright.language as T
from tilewright.kernels.core.access import Access, Digit, Space, is_aligned
from tilewright.kernels.core.launch import Params, Signature, Slot, Traced
from tilewright.kernels.core.partial_statistics import TileStatistics
from tilewright.kernels.core.view import View

SUBTILE_COLUMNS = 32
LARGEST_WIDE_SUBTILE = 8192


class Point(NamedTuple):
    """What a function is given at one position.

    `values` are the kernel's own results there, such as its accumulators. The rest are as in `Epilogue`.
    """

    values: Sequence[Traced]
    operands: Sequence[Traced]
    tables: Sequence[Traced]
    counters: Sequence[Traced]


Function: TypeAlias = Callable[[Point], Traced]


def first_value(point: Point) -> Traced:
    return point.values[0]


@dataclass(frozen=True)
class Epilogue:
    """Sets `outputs[k]` to `functions[k](point)` at every position of `shape`.

    `outputs` and `operands` are views of that shape, with stride 0 where they are broadcast. `tables` are tensors that
    the functions index for themselves, and `counted` the axes whose index they are told. Kernels are looked up by their
    functions, so equal functions should compare equal.
    """

    shape: tuple[int, ...]
    functions: tuple[Function, ...]
    outputs: tuple[View, ...]
    operands: tuple[View, ...] = ()
    tables: tuple[View, ...] = ()
    counted: tuple[int, ...] = ()

    @staticmethod
    def storing(output: View) -> "Epilogue":
        """The epilogue that does nothing."""
        return Epilogue(tuple(output.shape), (first_value,), (output,))

    def declare(
        self, signature: Signature, sizes: Sequence[int], *, keep: Collection[int], staged: Collection[int] = ()
    ) -> "Declared":
        """Adds the tensors to a kernel that counts through parts of these `sizes`, the last of which is fixed.

        The outputs get an axis for each part in `keep`. The operands in `staged` are to go through shared memory.
        """
        space = Space(signature, self.shape, sizes, fixed={len(sizes) - 1})
        return Declared(
            self.functions,
            tuple(space.access(view, keep=keep, written=True) for view in self.outputs),
            tuple(space.access(view) for view in self.operands),
            tuple(signature.tensor(table, _outer_axes(table)) for table in self.tables),
            tuple(space.digit(axis) for axis in self.counted),
            frozenset(staged),
        )

    def boxes(self, sizes: Sequence[int]) -> dict[int, bool]:
        """The operands whose tiles, in the last two parts, a bulk copy can fetch; and whether each has rows."""
        space, rows = Space(Signature(generic=False), self.shape, sizes, ()), len(sizes) - 2
        accesses = {k: space.access(view) for k, view in enumerate(self.operands) if is_aligned(view)}
        fit = {k: each for k, each in accesses.items() if each.is_box(rows, rows + 1) and len(each.digits) <= 5}
        return {k: bool(each.axes_in(rows)) for k, each in fit.items() if each.dtype != "bool"}


def _is_scattered(output: Access, rows: int, height: int, width: int) -> bool:
    """Whether a large tile's rows are scattered by sizes that come at launch, so that no bulk copy can store it.

    Straight from the accumulators, that is many small stores with a division each, which take NVRTC minutes.
    If columns are not contiguous either, each element is such a store.
    """
    is_scattered = any(digit.part == rows and isinstance(digit.unit, Slot) for digit in output.digits)
    return is_scattered and height * width > (128 * 64 if output.is_box(rows + 1) else 64 * 32)


def _subtile_columns(height: int, width: int) -> int:
    """How many columns of a tile go through shared memory at a time."""
    return math.gcd(
        width, 2 * SUBTILE_COLUMNS if 2 * SUBTILE_COLUMNS * height <= LARGEST_WIDE_SUBTILE else SUBTILE_COLUMNS
    )


@T.macro
def _fill(subtile: Traced, piece: Traced, pieces: range, function: Function, point: Callable[..., Point]) -> None:
    """Each turn has a branch of its own, because registers cannot be chosen at run time."""
    if len(pieces) == 1 or piece == pieces[0]:
        for i, j in T.Parallel(*subtile.shape):
            subtile[i, j] = function(point(i, pieces[0] * subtile.shape[1] + j))
    else:
        _fill(subtile, piece, pieces[1:], function, point)


def _outer_axes(table: View) -> list[bool]:
    return [stride > 1 for stride in table.strides]


@dataclass(frozen=True)
class Declared:
    """A formula in terms of a kernel's parameters."""

    functions: tuple[Function, ...]
    outputs: tuple[Access, ...]
    operands: tuple[Access, ...]
    tables: tuple[int, ...]
    counters: tuple[Digit | None, ...]
    staged: frozenset[int]

    def point(
        self,
        params: Params,
        position: Sequence[Traced],
        values: Sequence[Traced] = (),
        operands: Sequence[Traced] | None = None,
    ) -> Point:
        """Pass `operands` if they have been fetched already."""
        return Point(
            values,
            [each.load(params, position) for each in self.operands] if operands is None else operands,
            [params[slot] for slot in self.tables],
            [0 if digit is None else digit.of(params, position) for digit in self.counters],
        )

    def store(self, params: Params, position: Sequence[Traced], values: Sequence[Traced] = ()) -> None:
        point = self.point(params, position, values)
        for output, function in zip(self.outputs, self.functions, strict=True):
            output.store(params, position, function(point))

    @T.macro
    def store_tile(
        self,
        params: Params,
        corner: Sequence[Traced],
        totals: Sequence[Traced],
        transposed: bool = False,
        partials_of: Mapping[int, TileStatistics] | None = None,
    ) -> None:
        """Applies the formula to fragments that hold the tile at `corner` of the last two parts, or its transpose.

        The outputs that `partials_of` has the numbers of are also added to those.
        """
        height, width = totals[0].shape[:: -1 if transposed else 1]
        readers = [
            operand.tile_reader(params, corner, (height, width), staged=k in self.staged)
            for k, operand in enumerate(self.operands)
        ]

        partials_of = partials_of or {}

        def place(i: Traced, j: Traced) -> tuple[Traced, ...]:
            return *corner[:-2], corner[-2] + i, corner[-1] + j

        def point(i: Traced, j: Traced) -> Point:
            values = [each[j, i] if transposed else each[i, j] for each in totals]
            return self.point(params, place(i, j), values, [read(i, j) for read in readers])

        for (function, dtype), numbers in self._alike().items():
            outputs, taken = [self.outputs[k] for k in numbers], [partials_of[k] for k in numbers if k in partials_of]
            if taken or (not transposed and any(_is_scattered(x, len(corner) - 2, height, width) for x in outputs)):
                columns = width if transposed else _subtile_columns(height, width)
                subtile = T.alloc_shared((height, columns), dtype)
                for piece in T.serial(width // columns):
                    _fill(subtile, piece, range(width // columns), function, point)
                    for i, j in T.Parallel(height, columns):
                        for output in outputs:
                            output.store(params, place(i, piece * columns + j), subtile[i, j])
                    for partials in dict.fromkeys(taken):
                        partials.add(params, place(0, piece * columns), subtile)
            else:
                for output in outputs:
                    for a, b in T.Parallel(*totals[0].shape):
                        i, j = (b, a) if transposed else (a, b)
                        output.store(params, place(i, j), function(point(i, j)))

    def _alike(self) -> dict[tuple[Function, str], list[int]]:
        """The numbers of the outputs that get the same values, as a result and its place in a concatenation do."""
        found: dict[tuple[Function, str], list[int]] = {}
        for number, (output, function) in enumerate(zip(self.outputs, self.functions, strict=True)):
            found.setdefault((function, output.dtype), []).append(number)
        return found
