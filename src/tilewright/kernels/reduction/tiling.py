"""How reductions and scans deal out rows, and the columns of a row, to blocks and threads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import tilewright.language as T
from tilewright.ir.size import Size, ceil_div, constant, content, hint, maximum, minimum, product, proves
from tilewright.kernels.core.access import contiguous_runs
from tilewright.kernels.core.device import power_of_two_up_to
from tilewright.kernels.core.launch import Params, Signature, SizeParam, Traced, extent_of, index_type, start_of
from tilewright.kernels.core.view import View

LONGEST_RESIDENT_ROW, LONGEST_RESIDENT_COLUMN = 16384, 512
MOST_SPLITS = 1024
VECTOR_BYTES, SECTOR_BYTES = 16, 32
SHORTEST_RUN = 5  # Across fewer contiguous rows, strided accesses along each row are better.
LONGEST_FOLD = 64
SHORTEST_REALIGNED_ROW = 4096


@dataclass(frozen=True)
class Tile:
    """A block takes a *step* of `unroll` chunks at a time, each `rows` by `columns`, and loads them all together.

    On a GPU a chunk is one `vector` wide for each thread along it, which settles its layout. If `transposed`, it is
    neighbouring rows that are contiguous in memory, and so in the fragments. With a `fold`, the fragments have that
    many interleaved parts of each row as rows of their own. Those are the channels of a GroupNorm's group.
    """

    rows: int
    columns: int
    threads: int
    transposed: bool = False
    unroll: int = 1
    vector: int = 1
    fold: int = 1

    def order(self, row: Traced, column: Traced) -> tuple[Traced, Traced]:
        return (column, row) if self.transposed else (row, column)

    @property
    def axis(self) -> int:
        """The axis of the fragments that runs along a row."""
        return 0 if self.transposed else 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.order(self.rows * self.fold, self.columns // self.fold)

    def place(self, i: Traced, j: Traced) -> tuple[Traced, Traced]:
        """The row and the column of an index of a chunk."""
        row, column = self.order(i, j)
        return row // self.fold, column * self.fold + row % self.fold

    @property
    def step(self) -> int:
        return self.unroll * self.columns

    def chunks(self, dtype: str) -> Traced:
        """A fragment for a whole step."""
        return T.alloc_fragment((self.unroll, *self.shape), dtype)


@dataclass(frozen=True)
class RowSchedule:
    """A block takes `steps` steps, and `splits` blocks share a row. One kernel serves all values of a symbolic one."""

    tile: Tile
    steps: Size = 1
    splits: Size = 1

    @staticmethod
    def whole(tile: Tile, columns: Size) -> "RowSchedule":
        return RowSchedule(tile, ceil_div(columns, tile.step))

    @staticmethod
    def split(tile: Tile, rows: Size, columns: Size, blocks: int) -> "RowSchedule":
        """Rows are split so that there are about that many `blocks`."""
        wanted, total = maximum(blocks // ceil_div(rows, tile.rows), 1), ceil_div(columns, tile.step)
        splits = min(wanted, MOST_SPLITS) if isinstance(wanted, int) else power_of_two_up_to(wanted, MOST_SPLITS)
        steps = ceil_div(total, splits)
        return RowSchedule(tile, steps, minimum(ceil_div(total, steps), MOST_SPLITS))

    def declare(self, signature: Signature, traffic: "Traffic") -> "Tiling":
        sizes = map(signature.size, (traffic.rows, traffic.columns, self.steps, self.splits))
        return Tiling(self.tile, traffic.matrices, traffic.skew, index_type(traffic.rows, traffic.columns), *sizes)


@dataclass(frozen=True)
class Tiling:
    """A `RowSchedule` in terms of a kernel's parameters. It counts as `index`. See `Traffic` for the others."""

    tile: Tile
    matrices: tuple[int, ...]
    skew: int
    index: str
    rows: SizeParam
    columns: SizeParam
    steps: SizeParam
    splits: SizeParam

    def grid(self, params: Params) -> tuple[Traced, Traced]:
        """Neighbouring blocks take neighbouring memory. `tile.order` of a block's indices is its split and row tile."""
        return self.tile.order(extent_of(params, self.splits), T.ceildiv(extent_of(params, self.rows), self.tile.rows))

    def corner(self, params: Params, block: Sequence[Traced], step: Traced = 0) -> tuple[Traced, Traced]:
        """The first row and column of one of a block's steps."""
        split, row_tile = self.tile.order(*block)
        number = T.cast(split, self.index) * extent_of(params, self.steps) + step
        varies = self.splits if isinstance(self.steps, int) else self.steps
        first_row = start_of(row_tile, self.rows, self.tile.rows, self.index)
        return first_row, start_of(T.max(number, 0), varies, self.tile.step, self.index)


@dataclass(frozen=True)
class Traffic:
    """How the tensors that have an element at every position lie in memory. The first of them leads.

    It is contiguous for a `run` of elements along the `fast` axes, and a thread can move `vector` neighbours at once.
    `itemsize` is the leader's. `matrices` number the tensors that are read and vary both ways, which have `read_bytes`
    at each position. `transposed` and `fold` are as in a `Tile`, and `skew` is as in `realigned`.
    """

    rows: Size
    columns: Size
    fast: tuple[int, ...]
    slow: tuple[int, ...]
    transposed: bool = False
    fold: int = 1
    vector: int = 1
    itemsize: int = 4
    read_bytes: int = 0
    matrices: tuple[int, ...] = ()
    skew: int = 0
    run: Size = 1

    @staticmethod
    def of(
        shape: Sequence[Size], first: int, read: Sequence[View], written: Sequence[View], *, folds: bool = False
    ) -> "Traffic":
        """The axes of `shape` before `first` number the rows."""
        axes = [axis for axis, extent in enumerate(shape) if extent != 1]
        rows, columns = tuple(axis for axis in axes if axis < first), tuple(axis for axis in axes if axis >= first)

        def are_full(views: Sequence[View]) -> list[View]:
            reach = {view: sum(view.strides[axis] != 0 for axis in axes) for view in views}
            largest = (view for view in views if reach[view] == max(reach.values()))
            return [view for view in largest if _varies(view, columns)]

        found = Traffic(product(shape[:first]), product(shape[first:]), columns, rows)
        if not (full := [*are_full(read), *are_full(written)]):
            return found
        leader, run, across = full[0], _run(full[0], columns), _run(full[0], rows)
        is_broken = across != found.rows and proves(across < SHORTEST_RUN) and hint(found.columns) >= 32
        if across != 1 and not is_broken and (hint(found.rows) >= 8 or run == 1):
            found = replace(found, fast=rows, slow=columns, transposed=True)
        elif folds and len(columns) > 1 and _is_foldable(shape[columns[-1]]):
            found = found._folded(leader, full)
        vector = min((_widest(view, found.fast) for view in full if _run(view, found.fast) != 1), default=1)
        for view in (each for each in read if each.strides[found.fast[-1]] == 0 and _varies(each, found.fast)):
            same = content(product(shape[k] for k in contiguous_runs(found.fast, shape, view.strides)[-1]))
            vector = math.gcd(vector, same) if same % 4 == 0 else vector  # It then has one value for each vector.
        matrices = tuple(number for number, view in enumerate(read) if found._is_matrix(view))
        read_bytes = sum(read[number].itemsize for number in matrices)
        return replace(
            found,
            vector=vector,
            itemsize=leader.itemsize,
            read_bytes=read_bytes,
            matrices=matrices,
            run=_run(leader, found.fast),
        )

    def _folded(self, leader: View, views: Sequence[View]) -> "Traffic":
        """With the last axis as a fold, unless a short row is as well read in runs of that."""
        across, along, fold = (*self.slow, self.fast[-1]), self.fast[:-1], constant(leader.shape[self.fast[-1]])
        if _run(leader, across) not in (1, fold):
            is_plain = fold * leader.itemsize >= SECTOR_BYTES and all(_run(view, along) == 1 for view in views)
            if not (is_plain and proves(self.columns <= LONGEST_RESIDENT_ROW)):
                return replace(self, fast=across, slow=along, transposed=True, fold=fold)
        elif _run(leader, along) != 1:
            return replace(self, fast=along, slow=across, fold=fold)
        return self

    def realigned(self, views: Sequence[View]) -> "Traffic":
        """For long rows that start between two vectors, each by `skew` elements more than the last in all `views`.

        Their tiles then start at the vector before, so only a row's ends take narrower accesses.
        """
        wide = [view for view in views if _varies(view, self.fast)]
        is_long = isinstance(self.columns, int) and self.columns >= SHORTEST_REALIGNED_ROW
        if not (is_long and wide and self.slow) or self.transposed or self.fold > 1:
            return self
        vector = min(min(VECTOR_BYTES // view.itemsize for view in wide), 8)
        is_plain = all(
            _run(view, self.fast) == self.columns
            and len(contiguous_runs(self.slow, view.shape, view.strides)) == 1
            and content(view.offset) % vector == 0
            for view in wide
        )
        skew, *others = {view.strides[self.slow[-1]] % vector for view in wide}
        if not is_plain or others or not isinstance(skew, int) or 2 * self.vector >= vector:
            return self
        return replace(self, vector=vector, skew=skew)

    @property
    def padded(self) -> "Traffic":
        """With the columns that the tiles must cover."""
        return replace(self, columns=self.columns + self.vector - 1) if self.skew else self

    def _is_matrix(self, view: View) -> bool:
        return view.strides[self.fast[-1]] != 0 and (_varies(view, self.slow) or not self.slow)

    def is_crossed(self, view: View) -> bool:
        """Whether a tensor is contiguous the other way, so that it is best moved through a transpose."""
        return not proves(_run(view, self.slow) < SHORTEST_RUN) and _varies(view, self.fast)


def _varies(view: View, axes: Sequence[int]) -> bool:
    return any(view.strides[axis] != 0 for axis in axes)


def _is_foldable(extent: Size) -> bool:
    return isinstance(extent, int) and extent <= LONGEST_FOLD


def folding_order(shape: Sequence[Size], first: int, read: Sequence[View]) -> Sequence[int]:
    """Moves a row's outermost axis last if an operand varies along it alone, and finding it would take a division for
    every element and not for every vector."""
    outer, *inner = [axis for axis in range(first, len(shape)) if shape[axis] != 1] or [first]
    length = product(shape[outer + 1 :])
    alone = (view.strides[outer] != 0 and all(view.strides[axis] == 0 for axis in inner) for view in read)
    moves = inner and (not isinstance(length, int) or length % 4) and _is_foldable(shape[outer]) and any(alone)
    return sorted(range(len(shape)), key=lambda axis: bool(moves) and axis == outer)


def _run(view: View, axes: Sequence[int]) -> Size:
    """How many elements are contiguous along the part that has these axes."""
    if not axes or view.strides[axes[-1]] != 1:
        return 1
    return product(view.shape[axis] for axis in contiguous_runs(axes, view.shape, view.strides)[-1])


def _widest(view: View, axes: Sequence[int]) -> int:
    """The longest vector along `axes` that is always aligned. A kernel's regular variant may assume that of symbolic
    strides, if the tensor's last axis is the contiguous one."""
    *outer, run = contiguous_runs(axes, view.shape, view.strides)
    others = [axis for axis, extent in enumerate(view.shape) if extent != 1 and axis not in run]
    is_last = all(axis < run[-1] for axis in others)
    steps = (view.offset, *(view.strides[axis] for axis in others))
    known = [content(each) for each in steps if isinstance(each, int) or not is_last]
    return math.gcd(min(VECTOR_BYTES // view.itemsize, 8), *known, content(_run(view, axes)) if outer else 0)
