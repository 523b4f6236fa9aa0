"""The elementwise work that a kernel is given as callables: a whole pointwise kernel, or the epilogue of another."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import and_
from typing import Any, NamedTuple, TypeAlias

import tilewright.language as T
from tilewright.ir.size import Size
from tilewright.kernels.core.access import Access, Digit, Space, is_aligned
from tilewright.kernels.core.combiners import assign
from tilewright.kernels.core.launch import Params, Signature, SizeParam, Slot, Traced, dtype_name, extent_of, value_of
from tilewright.kernels.core.partial_reductions import AlongM, AlongN, PartialReduction
from tilewright.kernels.core.row_norms import Rows, RowsOfTile
from tilewright.kernels.core.view import View

SUBTILE_COLUMNS, TMA_ROWS = 32, 16
LARGEST_WIDE_SUBTILE = 8192
ODD_UNIT = 2
LEAST_STAGED_ROWS = 48  # A transposed tile of so many goes through shared memory, to be stored in vectors.
MOST_HELD_OUTPUTS = 2  # With more, the registers spill.
MOST_STAGED = 4096  # Accumulators at a time. With more, the epilogue of a 128 x 256 tile spills registers.


class Point(NamedTuple):
    """What a function is given at one position.

    `values` are the kernel's own results there, such as its accumulators. The rest are as in `Epilogue`.
    """

    values: Sequence[Traced]
    operands: Sequence[Traced]
    tables: Sequence[Traced]
    counters: Sequence[Traced]
    sizes: Sequence[Traced] = ()


Function: TypeAlias = Callable[[Point], Traced]


def first_value(point: Point) -> Traced:
    return point.values[0]


def first_operand(point: Point) -> Traced:
    return point.operands[0]


@dataclass(frozen=True)
class _OfLastOperands:
    """`function` of a point whose one value is computed from its last `count` operands."""

    function: Function
    value: Callable[..., Traced]
    count: int

    def __call__(self, point: Point) -> Traced:
        return self.function(point._replace(values=[self.value(*point.operands[-self.count :])]))


@dataclass(frozen=True)
class Scatter:
    """Stores `value` in `destination`, at an `index` that is computed too. The index reads none of a point's values."""

    destination: View
    index: tuple[Function, ...]
    value: Function


@dataclass(frozen=True)
class Epilogue:
    """Sets `outputs[k]` to `functions[k](point)` all over `shape`, and does the `scatters` and `reductions`.

    `outputs` and `operands` are views of that shape, with stride 0 where they are broadcast. `tables` are tensors that
    the functions index for themselves, `counted` the axes whose index they are told, and `sizes` scalars they read.
    They index the tables at `gathers` places, and take about so many `instructions` for a position's values. Kernels
    are looked up by their functions, so equal functions should compare equal. A `sequel` reduces rows of its values,
    and has an epilogue of its own for those.
    """

    shape: tuple[Size, ...]
    functions: tuple[Function, ...]
    outputs: tuple[View, ...]
    operands: tuple[View, ...] = ()
    tables: tuple[View, ...] = ()
    counted: tuple[int, ...] = ()
    scatters: tuple[Scatter, ...] = ()
    reductions: tuple[PartialReduction, ...] = ()
    sizes: tuple[Size, ...] = ()
    gathers: int = 0
    instructions: int = 0
    sequel: "tuple[Rows, Epilogue] | None" = None

    @staticmethod
    def storing(output: View) -> "Epilogue":
        """The epilogue that does nothing."""
        return Epilogue(tuple(output.shape), (first_value,), (output,))

    @property
    def is_empty(self) -> bool:
        return not (self.outputs or self.scatters or self.reductions or self.sequel)

    @property
    def row_length(self) -> int:
        """What a tile's width must be a multiple of, if it has a sequel. Nor is it transposed or split."""
        return self.sequel[0].length if self.sequel else 0

    @property
    def matrices(self) -> tuple[View, ...]:
        """The outputs that have an element for each position, the sequel's too."""
        return *self.outputs, *(
            each for each in (self.sequel[1].outputs if self.sequel else ()) if each.strides[-1] != 0
        )

    def given(self, value: Callable[..., Traced], operands: Sequence[View]) -> "Epilogue":
        """The same work as a pointwise kernel, in which the one value is a function of some further operands."""
        assert not (self.reductions or self.sequel)
        composed = partial(_OfLastOperands, value=value, count=len(operands))
        return replace(
            self,
            functions=tuple(map(composed, self.functions)),
            operands=(*self.operands, *operands),
            scatters=tuple(replace(each, value=composed(each.value)) for each in self.scatters),
        )

    def permuted(self, order: Sequence[int]) -> "Epilogue":
        """The same work, counted through its axes in another order."""
        assert not (self.reductions or self.sequel)
        return replace(
            self,
            shape=tuple(self.shape[axis] for axis in order),
            outputs=tuple(view.permute(order) for view in self.outputs),
            operands=tuple(view.permute(order) for view in self.operands),
            counted=tuple(order.index(axis) for axis in self.counted),
        )

    def declare(
        self, signature: Signature, sizes: Sequence[Size], *, keep: Collection[int], staged: Collection[int] = ()
    ) -> "Declared":
        """Adds the tensors to a kernel that counts through parts of these `sizes`.

        The outputs get an axis for each part in `keep`. The operands in `staged` are to go through shared memory.
        """
        space = Space(signature, self.shape, sizes)
        declared = Declared(
            self.functions,
            tuple(space.access(view, keep=keep, written=True) for view in self.outputs),
            tuple(space.access(view) for view in self.operands),
            tuple(map(signature.tensor, self.tables)),
            tuple(space.digit(axis) for axis in self.counted),
            tuple(map(signature.factor, self.sizes)),
            frozenset(staged),
            tuple(each.declare(signature, *sizes[-2:]) for each in self.reductions),
            sequel=self.sequel and (self.sequel[0], self.sequel[1].declare(signature, sizes, keep=keep)),
        )
        if not self.scatters:
            return declared
        slots = {each: signature.tensor(each) for each in dict.fromkeys(each.destination for each in self.scatters)}
        extents = tuple(map(signature.size, sizes))
        scatters = (
            ScatterAccess(slots[each.destination], dtype_name(each.destination.dtype), each.index, declared, extents)
            for each in self.scatters
        )
        functions = (*self.functions, *(each.value for each in self.scatters))
        return replace(declared, functions=functions, outputs=(*declared.outputs, *scatters))

    def boxes(self, sizes: Sequence[Size]) -> dict[int, bool]:
        """The operands whose tiles, in the last two parts, a bulk copy can fetch; and whether each has rows."""
        space, rows = Space(Signature(), self.shape, sizes), len(sizes) - 2
        accesses = {k: space.access(view) for k, view in enumerate(self.operands) if is_aligned(view)}
        fit = {k: each for k, each in accesses.items() if each.is_box(rows, rows + 1) and len(each.digits) <= 5}
        return {k: bool(each.axes_in(rows)) for k, each in fit.items() if each.dtype != "bool"}


@dataclass(frozen=True)
class ScatterAccess:
    """A scatter in terms of a kernel's parameters. A kernel stores through it as through an `Access`."""

    slot: int
    dtype: str
    index: tuple[Function, ...]
    reads: "Declared"
    extents: tuple[SizeParam, ...]

    def axes_in(self, part: int) -> int:
        return 1

    def _exists(self, params: Params, position: Sequence[Traced]) -> Traced:
        """A position past the end of a ragged tile may well compute an index that is inside the destination."""
        return reduce(and_, (i < extent_of(params, n) for i, n in zip(position, self.extents, strict=True)))

    def _index(self, params: Params, position: Params, operands: Params | None) -> tuple[Traced, ...]:
        point = self.reads.point(params, position, operands=operands)
        return tuple(each(point) for each in self.index)

    @T.macro
    def store(self, params: Params, position: Params, value: Traced, operands: Params | None = None) -> None:
        if self._exists(params, position):
            params[self.slot][self._index(params, position, operands)] = value


def _is_scattered(output: Access | ScatterAccess, rows: int, height: int, width: int) -> bool:
    """Whether a large tile's rows are scattered, by data or by launch-time sizes, so that TMA cannot store it.

    Straight from the accumulators, that is many small stores with a division each, which take NVRTC minutes.
    If columns are not contiguous either, each element is such a store.
    """
    if isinstance(output, ScatterAccess):
        return height * width > 64 * 32
    is_scattered = any(digit.part == rows and isinstance(digit.unit, Slot) for digit in output.digits)
    return is_scattered and height * width > (128 * 64 if output.is_box(rows + 1) else 64 * 32)


def _has_odd_runs(output: Access | ScatterAccess, rows: int) -> bool:
    """Whether its rows come in runs that TMA's subtiles straddle. Registers would fill half a sector at a time."""
    digits = output.digits if isinstance(output, Access) and output.has_unit_stride else ()
    units, is_batched = [x.unit for x in digits if x.part == rows], any(x.part < rows for x in digits)
    return any(is_batched if isinstance(unit, Slot) else unit > 1 and unit % TMA_ROWS for unit in units)


def _has_odd_rows(params: Params, output: Access | ScatterAccess) -> bool:
    """Whether not even the pairs of columns that a thread holds can be stored together."""
    pitches = params[output.slot].strides[-2:-1] if isinstance(output, Access) and output.has_unit_stride else ()
    return any(isinstance(pitch, int) and pitch % ODD_UNIT for pitch in pitches)


def _is_column_major(output: Access | ScatterAccess, rows: int) -> bool:
    return (
        isinstance(output, Access)
        and output.contiguous_part == rows
        and output.dtype in ("float16", "bfloat16", "float32")
    )


def _value_at(function: Function, point: Callable[..., Point], i: Traced, j: Traced) -> Traced:
    return function(point(i, j))


def _subtile_columns(height: int, width: int) -> int:
    """How many columns of a tile go through shared memory at a time."""
    return math.gcd(
        width, 2 * SUBTILE_COLUMNS if 2 * SUBTILE_COLUMNS * height <= LARGEST_WIDE_SUBTILE else SUBTILE_COLUMNS
    )


@T.macro
def _fill(subtile: Traced, piece: Traced, pieces: range, function: Function, point: Callable[..., Point]) -> None:
    """Each subtile has a branch of its own, because registers cannot be chosen at run time."""
    if len(pieces) == 1 or piece == pieces[0]:
        for i, j in T.Parallel(*subtile.shape):
            subtile[i, j] = function(point(i, pieces[0] * subtile.shape[1] + j))
    else:
        _fill(subtile, piece, pieces[1:], function, point)


@T.macro
def _fill_transposed(subtile: Traced, piece: Traced, pieces: range, width: int, value: Callable[..., Traced]) -> None:
    """As `_fill`, with each column of the tile as a row."""
    if len(pieces) == 1 or piece == pieces[0]:
        for i, j in T.Parallel(subtile.shape[1], width):
            subtile[j, i] = value(i, pieces[0] * width + j)
    else:
        _fill_transposed(subtile, piece, pieces[1:], width, value)


@T.macro
def _stage(subtiles: Params, piece: Traced, pieces: range, totals: Params) -> None:
    """As `_fill`, with the accumulators as they are."""
    if len(pieces) == 1 or piece == pieces[0]:
        for subtile, total in zip(subtiles, totals, strict=True):
            for i, j in T.Parallel(*subtile.shape):
                subtile[i, j] = total[i, pieces[0] * subtile.shape[1] + j]
    else:
        _stage(subtiles, piece, pieces[1:], totals)


@dataclass(frozen=True)
class Declared:
    """An epilogue in terms of a kernel's parameters. Its scatters are its last outputs."""

    functions: tuple[Function, ...]
    outputs: tuple[Access | ScatterAccess, ...]
    operands: tuple[Access, ...]
    tables: tuple[int, ...]
    counters: tuple[Digit | None, ...]
    sizes: tuple[SizeParam, ...]
    staged: frozenset[int]
    reductions: tuple[AlongM | AlongN, ...] = ()
    coalesces: bool = True  # Whether a tile's stores are worth reordering in shared memory, as they are on a GPU.
    sequel: "tuple[Rows, Declared] | None" = None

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
            [value_of(params, size) for size in self.sizes],
        )

    def store(
        self,
        params: Params,
        position: Sequence[Traced],
        values: Sequence[Traced] = (),
        operands: Sequence[Traced] | None = None,
        holds_indices: bool = False,
    ) -> None:
        """If `operands` `holds_indices`, scatters use those too. Otherwise they load them again."""
        point = self.point(params, position, values, operands)
        for output, function in zip(self.outputs, self.functions, strict=True):
            if isinstance(output, ScatterAccess):
                output.store(params, position, function(point), operands if holds_indices else None)
            else:
                output.store(params, position, function(point))

    @T.macro
    def store_tile(
        self,
        params: Params,
        corner: Sequence[Traced],
        totals: Sequence[Traced],
        transposed: bool = False,
        rolled: bool = False,
        free_bytes: int = 0,
    ) -> None:
        """Applies the epilogue to fragments that hold the tile at `corner` of the last two parts, or its transpose.

        If it is `rolled`, its code stands once, in a loop over subtiles. `free_bytes` of shared memory are idle by now.
        """
        height, width = totals[0].shape[:: -1 if transposed else 1]
        readers = [
            operand.tile_reader(params, corner, (height, width), staged=k in self.staged)
            for k, operand in enumerate(self.operands)
        ]
        if not (transposed or self.sequel) and (rolled or self._gains_from_staging(len(corner) - 2, height, width)):
            self._store_staged(params, corner, totals, readers)
            return

        def place(i: Traced, j: Traced) -> tuple[Traced, ...]:
            return *corner[:-2], corner[-2] + i, corner[-1] + j

        def point(i: Traced, j: Traced) -> Point:
            values = [each[j, i] if transposed else each[i, j] for each in totals]
            return self.point(params, place(i, j), values, [read(i, j) for read in readers])

        if self.sequel:
            self._store_with_sequel(params, corner, totals[0], point)
            return
        if not transposed and self._gains_from_one_pass(len(corner) - 2, totals):
            self._store_after_one_pass(params, corner, totals[0], point)
            return
        for (function, dtype), (outputs, reductions) in self._alike().items():
            rows = len(corner) - 2
            are_odd = self.coalesces and any(_has_odd_rows(params, x) or _has_odd_runs(x, rows) for x in outputs)
            are_scattered = are_odd or any(_is_scattered(x, rows, height, width) for x in outputs)
            if self.coalesces and not (reductions or transposed) and all(_is_column_major(x, rows) for x in outputs):
                self._store_by_columns(params, corner, (height, width), outputs, partial(_value_at, function, point))
            elif reductions and not transposed and height * width * T.dtype(dtype).bytes <= free_bytes:
                values, whole = T.alloc_fragment((height, width), dtype), T.alloc_shared((height, width), dtype)
                for i, j in T.Parallel(height, width):
                    values[i, j] = function(point(i, j))
                _storing(outputs).store_tile(params, corner, [values])
                T.copy(values, whole)
                for reduction in reductions:
                    reduction.add(params, corner, whole, self.point)
            elif reductions or (height >= LEAST_STAGED_ROWS if transposed else are_scattered):
                columns = width if transposed else _subtile_columns(height, width)
                subtile = T.alloc_shared((height, columns), dtype)
                for piece in T.serial(width // columns):
                    _fill(subtile, piece, range(width // columns), function, point)
                    if outputs:
                        for i, j in T.Parallel(height, columns):
                            for output in outputs:
                                output.store(params, place(i, piece * columns + j), subtile[i, j])
                    for reduction in reductions:
                        reduction.add(params, place(0, piece * columns), subtile, self.point)
            else:
                for output in outputs:
                    for a, b in T.Parallel(*totals[0].shape):
                        i, j = (b, a) if transposed else (a, b)
                        output.store(params, place(i, j), function(point(i, j)))
        for along_n in self.along_n:
            states = along_n.statistic.fragments(totals[0].shape)
            for a, b in T.Parallel(*totals[0].shape):
                i, j = (b, a) if transposed else (a, b)
                assign(states, (a, b), along_n.state(params, point(i, j), corner[-1] + j))
            along_n.store(params, states, 0 if transposed else 1, corner[:-1], corner[-1] // width)

    @T.macro
    def _store_by_columns(
        self, params: Params, corner: Params, shape: Sequence[int], outputs: Params, value: Callable[..., Traced]
    ) -> None:
        """For outputs that are contiguous along M, as NCHW is for a convolution. Shared memory transposes the tile."""
        (height, width), columns = shape, _subtile_columns(*shape)
        subtile = T.alloc_shared((columns, height), outputs[0].dtype)
        for piece in T.serial(width // columns):
            _fill_transposed(subtile, piece, range(width // columns), columns, value)
            for k in T.Parallel(columns * height):
                position = (*corner[:-2], corner[-2] + k % height, corner[-1] + piece * columns + k // height)
                for output in outputs:
                    output.store(params, position, subtile[k // height, k % height])

    def _gains_from_one_pass(self, rows: int, totals: Params) -> bool:
        """Whether several outputs read the same matrix, as those of an activation's backward do. Each output has a
        loop of its own, which would load it, and do the arithmetic that they share, again."""
        reads_matrices = any(each.axes_in(rows) and each.axes_in(rows + 1) for each in self.operands)
        are_plain = all(isinstance(x, Access) and x.dtype in ("float16", "bfloat16") for x in self.outputs)
        are_stored = all(outputs for outputs, _ in self._alike().values()) and not self.along_n
        is_few = len(totals) == 1 and 1 < len(self._alike()) <= MOST_HELD_OUTPUTS
        return reads_matrices and are_plain and are_stored and is_few and totals[0].dtype == "float32"

    @T.macro
    def _store_after_one_pass(self, params: Params, corner: Params, total: Traced, point: Callable[..., Point]) -> None:
        """The first output's values take the accumulator's place."""
        kinds = list(self._alike())
        held = [total, *(T.alloc_fragment(total.shape, dtype) for _, dtype in kinds[1:])]
        for i, j in T.Parallel(*total.shape):
            given = point(i, j)
            assign(held[::-1], (i, j), [T.cast(function(given), dtype) for function, dtype in kinds[::-1]])
        for fragment, (outputs, reductions) in zip(held, self._alike().values(), strict=True):
            sums = tuple(replace(x, statistic=replace(x.statistic, function=first_value)) for x in reductions)
            _storing(outputs, sums).store_tile(params, corner, [fragment])

    @T.macro
    def _store_with_sequel(self, params: Params, corner: Params, total: Traced, point: Callable[..., Point]) -> None:
        """The rows' elements take the first accumulator's place."""
        assert self.sequel is not None
        (rows, later), kinds = self.sequel, self._alike()
        held = {kind: total if kind[0] == rows.source else T.alloc_fragment(total.shape, kind[1]) for kind in kinds}
        others = {kind: each for kind, each in held.items() if each is not total}
        for i, j in T.Parallel(*total.shape):
            given = point(i, j)
            assign(
                [*others.values(), total], (i, j), [*(function(given) for function, _ in others), rows.source(given)]
            )
        for kind, (outputs, _) in kinds.items():
            _storing(outputs).store_tile(params, corner, [held[kind]])
        tile, matrices = RowsOfTile(rows, params, corner, total, later), dict[Any, list[Any]]()
        tile.reduce()
        for output, function in zip(later.outputs, later.functions, strict=True):
            if isinstance(output, Access) and any(x.unit == 1 and x.part == len(corner) - 1 for x in output.repeats):
                tile.store_for_each_row(output, function)
            else:
                matrices.setdefault((function, output.dtype), []).append(output)
        fragments = [T.alloc_fragment(total.shape, dtype) for _, dtype in matrices]
        if fragments:
            tile.fill(fragments, [function for function, _ in matrices])
        for fragment, outputs in zip(fragments, matrices.values(), strict=True):
            _storing(outputs).store_tile(params, corner, [fragment])

    def _gains_from_staging(self, rows: int, height: int, width: int) -> bool:
        """Whether all outputs go through shared memory anyway, and matrices are read, as RoPE reads its angles."""
        reads_matrices = any(each.axes_in(rows) and each.axes_in(rows + 1) for each in self.operands)
        are_scatters = all(isinstance(x, ScatterAccess) and _is_scattered(x, rows, height, width) for x in self.outputs)
        return reads_matrices and are_scatters and not self.reductions

    @T.macro
    def _store_staged(self, params: Params, corner: Sequence[Traced], totals: Params, readers: Params) -> None:
        """Passes the accumulators themselves through shared memory. The epilogue's loads are then as coalesced as its
        stores, and its code stands once and not once for each subtile."""
        height, width = totals[0].shape
        columns = math.gcd(width, 16 if SUBTILE_COLUMNS * height * len(totals) > MOST_STAGED else SUBTILE_COLUMNS)
        subtiles = [T.alloc_shared((height, columns), each.dtype) for each in totals]
        for piece in T.serial(width // columns):
            _stage(subtiles, piece, range(width // columns), totals)
            for i, j in T.Parallel(height, columns):
                position = (*corner[:-2], corner[-2] + i, corner[-1] + piece * columns + j)
                operands = [read(i, piece * columns + j) for read in readers]
                self.store(params, position, [each[i, j] for each in subtiles], operands)

    @property
    def along_n(self) -> list[AlongN]:
        return [each for each in self.reductions if isinstance(each, AlongN)]

    def _alike(self) -> dict[tuple[Function, str], tuple[list[Access | ScatterAccess], list[AlongM]]]:
        """The outputs and reductions that get the same values, as a result and its place in a concatenation do."""
        found: dict[tuple[Function, str], tuple[list[Access | ScatterAccess], list[AlongM]]] = {}
        for output, function in zip(self.outputs, self.functions, strict=True):
            found.setdefault((function, output.dtype), ([], []))[0].append(output)
        for each in self.reductions:
            if isinstance(each, AlongM):
                found.setdefault((each.statistic.function, each.dtype), ([], []))[1].append(each)
        return found


def _storing(outputs: Sequence[Access | ScatterAccess], reductions: tuple[AlongM, ...] = ()) -> Declared:
    return Declared((first_value,) * len(outputs), tuple(outputs), (), (), (), (), frozenset(), reductions)


class RunningEpilogue:
    """The epilogue of a block that has all of M, and walks over tiles of `shape` along N.

    Its reductions run on from tile to tile, so each block is one part of N, and threads exchange states only once.
    """

    def __init__(self, epilogue: Declared, params: Params, shape: tuple[int, int], threads: int) -> None:
        self.epilogue, self.params, self.shape = epilogue, params, shape
        self.operands = [self._room_for(each) for each in epilogue.operands]
        self.strips = math.gcd(shape[1], 1 << max(threads // shape[0], 1).bit_length() - 1)  # A thread has one state.
        self.states = [(each, each.statistic.fragments((shape[0], self.strips))) for each in epilogue.along_n]
        for reduction, states in self.states:
            reduction.statistic.combiner.clear(states)

    def _room_for(self, operand: Access) -> Traced:
        """One that does not vary along N has one value a row, which proves that a scatter's stores are contiguous."""
        return T.alloc_fragment(self.shape if operand.axes_in(1) else self.shape[:1], operand.dtype)

    @T.macro
    def prefetch(self, corner: Traced) -> None:
        """Loads the operands of the tile at that column, so that its mainloop hides their latency."""
        for operand, held in zip(self.epilogue.operands, self.operands, strict=True):
            if operand.axes_in(1):
                for i, j in T.Parallel(*self.shape):
                    held[i, j] = operand.load(self.params, (i, corner + j))
            else:
                for i in T.Parallel(self.shape[0]):
                    held[i] = operand.load(self.params, (i, 0))

    @T.macro
    def store(self, corner: Traced, sizes: Params, values: Callable[..., Sequence[Traced]]) -> None:
        """`values(i, j)` are the results at an index of the tile, and `sizes` are M and N."""
        (rows, width), (m, n) = self.shape, sizes
        if self.epilogue.outputs:
            for i, j in T.Parallel(rows, width):
                if i < m and corner + j < n:
                    operands = [each[i, j] if len(each.shape) == 2 else each[i] for each in self.operands]
                    self.epilogue.store(self.params, (i, corner + j), values(i, j), operands, holds_indices=True)
        for reduction, states in self.states:
            for step in T.unroll(width // self.strips):
                for i, strip in T.Parallel(rows, self.strips):
                    j = step * self.strips + strip
                    point = self.epilogue.point(self.params, (i, corner + j), values(i, j))
                    state = reduction.statistic.state(point, exists=corner + j < n)
                    merged = reduction.statistic.combiner.merge([[each[i, strip] for each in states], state])
                    assign(states, (i, strip), merged)

    def finish(self, part: Traced) -> None:
        for reduction, states in self.states:
            reduction.store(self.params, states, 1, (0, 0), part)
