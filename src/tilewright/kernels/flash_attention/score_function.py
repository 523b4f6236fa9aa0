"""The score functions and mask functions that attention evaluates inside its mainloop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.ir.size import Size, proves
from tilewright.kernels.core.access import Access, Space, misalignment
from tilewright.kernels.core.epilogue import Function, Point
from tilewright.kernels.core.launch import Params, Signature, SizeParam, Traced, value_of
from tilewright.kernels.core.view import View

BATCH, HEAD, ROW, COLUMN = range(4)
MOST_STAGED = 3  # So that some schedule always fits in shared memory.


@dataclass(frozen=True)
class ScoreFunction:
    """A function of a position in the (batch, heads, queries, keys) scores. A mask function gives a bool.

    Its point has the scaled score as its one value, unless it is a mask, and the position as its four counters, of
    which it reads those in `counted`. It takes some tensors: first `operands` views that are broadcast to the scores,
    and then `tables`, which it indexes for itself. `sizes` are scalars that it reads.
    """

    function: Function
    operands: int = 0
    tables: int = 0
    counted: tuple[int, ...] = ()
    sizes: tuple[Size, ...] = ()

    @property
    def arity(self) -> int:
        return self.operands + self.tables

    def declare(
        self, signature: Signature, tensors: Sequence[View], scores: Sequence[Size], staged: Sequence[int] = ()
    ) -> "DeclaredFunction":
        operands = tuple(declare_view(signature, each.expand(scores)) for each in tensors[: self.operands])
        tables, sizes = tuple(map(signature.tensor, tensors[self.operands :])), tuple(map(signature.factor, self.sizes))
        return DeclaredFunction(self.function, operands, tables, sizes, tuple(staged))

    def reads_by_key(self, tensors: Sequence[View]) -> int:
        """How many of its tensors may vary from key to key."""
        operands = tensors[: self.operands]
        return self.tables + sum(each.shape[COLUMN] != 1 and each.strides[COLUMN] != 0 for each in operands)

    def stageable(self, tensors: Sequence[View], scores: Sequence[Size]) -> dict[int, View]:
        """The operands whose tiles can be pipelined through shared memory, at sizes that align their rows."""
        views = enumerate(each.expand(scores) for each in tensors[: self.operands])
        rows = [(k, each) for k, each in views if scores[COLUMN] != 1 and each.strides[COLUMN] == 1]
        fit = [(k, each) for k, each in rows if each.dtype.is_floating_point and not proves(misalignment(each) > 0)]
        return dict(fit[:MOST_STAGED])


@dataclass(frozen=True)
class DeclaredFunction:
    """A `ScoreFunction` in terms of a kernel's parameters."""

    function: Function
    operands: tuple[Access, ...]
    tables: tuple[int, ...]
    sizes: tuple[SizeParam, ...]
    staged: tuple[int, ...]

    def on_tile(self, params: Params, corner: Sequence[Traced], sizes: tuple[int, int]) -> Callable[..., Traced]:
        """Fetches the staged operands, and gives the function of a row and a column of the tile, and of the score."""
        readers = [
            each.tile_reader(params, corner, sizes, staged=k in self.staged) for k, each in enumerate(self.operands)
        ]

        def at(i: Traced, j: Traced, *score: Traced) -> Traced:
            position = *corner[:ROW], corner[ROW] + i, corner[COLUMN] + j
            tables, scalars = [params[slot] for slot in self.tables], [value_of(params, each) for each in self.sizes]
            return self.function(Point(score, [read(i, j) for read in readers], tables, position, scalars))

        return at


def declare_view(signature: Signature, view: View, *, is_matrix: bool = False) -> Access:
    """Q, K and V keep their rows and columns. Other views may be broadcast along any axis."""
    return Space(signature, view.shape, view.shape).access(view, keep=(ROW, COLUMN) if is_matrix else ())
