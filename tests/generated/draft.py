"""A program being written: its text, and what is known about each tile.

Every value is a whole number with a known bound, and no sum is formed in a type that could round it.
So a program has one right answer, whatever the order of summation.
"""

import math
import random
from collections import Counter as PartialStatistics
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilewright.ir.dtypes import DType

SMALL = 3  # The bound of the inputs, and of any value that has been wrapped.
# Every whole number up to these is exact. The wide types keep a margin for tensor cores, which truncate.
EXACT = {
    "float8_e5m2": 8, "float8_e4m3fn": 16, "int8": 127, "bfloat16": 256, "float16": 2048, "int16": 2**15 - 1,
    **dict.fromkeys(("float32", "float64", "int32", "int64"), 2**21),
}  # fmt: skip
SHARED_BUDGET = 88 * 1024  # Leaves the compiler room for its own buffers on every chip but Turing.


class DoesNotFit(Exception):
    """The step that was drawn is too large, or has no suitable tile. Another is drawn."""


def require(condition):
    if not condition:
        raise DoesNotFit


def fits(bound, dtype):
    """Whether a conversion has one right result. Rounding to 16 bits does, and leaves a whole number."""
    return bound <= (30000 if dtype in ("float16", "bfloat16") else EXACT[dtype])


def after_rounding(bound, dtype):
    return bound if bound <= EXACT[dtype] else math.ceil(bound * 1.01)


def listed(items):
    return ", ".join(map(str, items))


def tupled(items):
    return f"({listed(items)}{',' * (len(items) == 1)})"


@dataclass(frozen=True)
class Counter:
    """A block index or a loop variable, which stays below `count`."""

    name: str
    count: int
    stages: int = 0


@dataclass
class Tile:
    """An initialised on-chip buffer. `depth` counts the loops around its allocation."""

    name: str
    shape: tuple
    dtype: str
    scope: str
    bound: int
    depth: int
    is_observed: bool = False
    read_in: frozenset = frozenset()


@dataclass
class Draft:
    rng: random.Random
    threads: int
    sizes: list
    dtypes: list
    is_aligned: bool
    blocks: list
    lines: list = field(default_factory=list)
    parameters: list = field(default_factory=list)
    symbols: list = field(default_factory=list)
    tiles: list = field(default_factory=list)
    loops: list = field(default_factory=list)
    names: PartialStatistics = field(default_factory=PartialStatistics)
    indent: int = 2
    shared_bytes: int = 0

    # ---- Chance ----

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *options):
        return self.rng.choice(options)

    def size(self):
        return self.pick(*self.sizes)

    def dtype(self, bound=SMALL):
        return self.pick(*[dtype for dtype in self.dtypes if fits(bound, dtype)] or ["float32"])

    def scope(self):
        return self.pick("fragment", "fragment", "shared")

    def shape(self):
        rank = self.pick(1, 2, 2, 2, 2, 3)
        return tuple(self.pick(2, 3, 4) if rank == 3 and axis == 0 else self.size() for axis in range(rank))

    def some_tile(self, suits=lambda tile: True):
        """A suitable tile, most likely a recent one, or None."""
        found = [tile for tile in self.tiles if suits(tile)]
        return found[max(self.rng.randrange(len(found)) for _ in range(2))] if found else None

    def counter(self):
        """A counter, most likely of the innermost loop."""
        return self.loops[-1] if self.loops and self.chance(0.6) else self.pick(*self.blocks, *self.loops)

    # ---- Text ----

    def name(self, stem):
        self.names[stem] += 1
        return f"{stem}{self.names[stem]}"

    def line(self, text):
        self.lines.append("    " * self.indent + text)

    @contextmanager
    def under(self, heading):
        self.line(heading + ":")
        self.indent += 1
        length = len(self.lines)
        yield
        if len(self.lines) == length:
            self.line("pass")
        self.indent -= 1

    def parallel(self, shape):
        return self.under(f"for {listed('ijl'[: len(shape)])} in T.Parallel({listed(shape)})")

    # ---- Arguments ----

    def symbol(self):
        self.symbols.append(self.name("n"))
        return self.symbols[-1]

    def tensor(self, stem, shape, dtype, low=-SMALL, high=SMALL, declared=None):
        """A new parameter that holds whole numbers. Some of its sizes may be dynamic, and its rows may be padded."""
        require(math.prod(shape) <= 2**20)
        name, data = self.name(stem), f'whole({tupled(shape)}, "{dtype}", {low}, {high})'
        sizes = declared or [self.symbol() if self.chance(0.1) else size for size in shape]
        annotation = f'T.Tensor({tupled(sizes)}, "{dtype}")'
        if len(shape) == 2 and self.chance(0.08):
            pitch = shape[1] + (16 if self.is_aligned else self.pick(1, 2, 8))
            data = f'whole({(shape[0], pitch)}, "{dtype}", {low}, {high})[:, :{shape[1]}]'
            strides = (self.symbol() if self.chance(0.5) else pitch, 1)
            annotation = f'T.StridedTensor({tupled(sizes)}, {tupled(strides)}, "{dtype}")'
        self.parameters.append((name, annotation, data))
        return name

    def scalar(self, value):
        name = self.name("count")
        self.parameters.append((name, "T.int32", str(value)))
        return name

    def ragged(self, extent, dtype, is_last):
        """An extent that may end inside its last tile. In an aligned program, rows stay multiples of 16 bytes."""
        unit = 16 // DType(dtype).bytes if is_last and self.is_aligned else 1
        if self.chance(0.35):
            extent -= self.rng.randrange(min(extent, 24))
        return -(-extent // unit) * unit

    # ---- Tiles ----

    def allocate(self, stem, shape, dtype, scope, bound=SMALL):
        """A new tile, which the caller must initialise and may then `publish`."""
        size = math.prod(shape) * DType(dtype).bytes
        if scope == "shared":
            self.shared_bytes += size * math.prod(max(loop.stages, 1) for loop in self.loops)
            require(self.shared_bytes <= SHARED_BUDGET)
        else:
            require(size <= 64 * 1024 and math.prod(shape) <= 128 * self.threads)
        tile = Tile(
            self.name(stem), tuple(shape), dtype, scope, max(after_rounding(bound, dtype), SMALL), len(self.loops)
        )
        self.line(f'{tile.name} = T.alloc_{scope}({tile.shape}, "{dtype}")')
        return tile

    def publish(self, tile):
        self.tiles.append(tile)
        return tile

    def read(self, tile):
        tile.is_observed, tile.read_in = True, tile.read_in | set(self.loops)
        return tile.name

    def grow(self, tile, amount, limit=None):
        """Accounts for adding up to `amount` to a tile in each iteration of the loops that it outlives."""
        carried = self.loops[tile.depth :]
        require(not tile.read_in & set(carried))  # An earlier read in the loop relied on the old bound.
        tile.bound += amount * math.prod(loop.count for loop in carried)
        tile.is_observed = False
        require(tile.bound <= (limit or EXACT[tile.dtype]))
