"""Kernels, and the programs that launch them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tilewright.errors import Span
from tilewright.ir.dtypes import INT32, INT64
from tilewright.ir.expr import AddressParameter, Buffer, Expr, Var, const, maximum
from tilewright.ir.memo import memoised
from tilewright.ir.stmt import Block
from tilewright.ir.symbols import readings
from tilewright.ir.visit import buffers_in, relocate, substitute, substitute_in

WARP, WARPGROUP, MOST_THREADS, MOST_IN_CLUSTER = 32, 128, 1024, 16
MOST_RESIDENT = 1 << 14  # Far more blocks than any GPU holds at once.


def ordinary_range(argument: Var) -> tuple[int, int] | None:
    """The values that a kernel is first compiled for, if not all: those that leave room to add and scale them."""
    if argument.dtype not in (INT32, INT64) or isinstance(argument, AddressParameter):
        return None
    most = 2**28 if argument.dtype == INT32 else 2**48
    return int(max(argument.low, -most)), int(min(argument.high, most))


@dataclass(frozen=True)
class TileOrder:
    """A hint: rasterise the first two grid axes in groups of `raster_group` rows (y) or columns (x), for L2 reuse."""

    raster_group: int
    along: Literal["row", "column"] = "row"


@dataclass(frozen=True, eq=False)
class Kernel:
    """A grid of independent blocks. `blocks` names a block's position, and `thread` a thread's, from 0 to `threads`.

    No kernel that is still running writes the tensors in `constants`. Tensors are disjoint unless they `may_overlap`.
    A kernel that is only one role of a block knows that block's `all_threads`.

    Blocks depend on each other in two kinds of kernel. In one, they form clusters with the extents `cluster`. In the
    other, they meet at a `SyncGrid`. Its grid has one axis and is only an upper limit: the blocks share the work out
    among themselves, and `workers` is how many were started.
    """

    name: str
    grid: tuple[Expr, ...]
    blocks: tuple[Var, ...]
    threads: int
    thread: Var
    body: Block
    order: TileOrder | None = None
    min_blocks: int | None = None
    span: Span | None = None
    constants: tuple[Buffer, ...] = ()
    may_overlap: bool = False
    all_threads: int = 0
    cluster: tuple[int, ...] = ()
    workers: Var | None = None

    @property
    def binds(self) -> tuple[Var, ...]:
        return *self.blocks, self.thread, *([] if self.workers is None else [self.workers])

    @memoised
    def buffers(self) -> tuple[Buffer, ...]:
        """Every buffer that the body touches, in order of first use. On-chip ones live as long as the block."""
        return buffers_in(self.body)


@dataclass(frozen=True, eq=False)
class Program:
    """Kernels that run in order.

    `params` are the tensors and scalars that a caller passes. `results` are tensors that each call allocates and
    returns, and `scratch` tensors that it allocates for itself. `sources` are the user's own C++.
    """

    name: str
    params: tuple[Buffer | Var, ...]
    kernels: tuple[Kernel, ...]
    results: tuple[Buffer, ...] = ()
    scratch: tuple[Buffer, ...] = ()
    span: Span | None = None
    sources: tuple[str, ...] = ()

    @memoised
    def tensors(self) -> tuple[Buffer, ...]:
        return (*(param for param in self.params if isinstance(param, Buffer)), *self.results, *self.scratch)

    @memoised
    def symbols(self) -> tuple[Var, ...]:
        """The run-time sizes that are no parameters. Each can be read from some parameter's shape or strides."""
        found = (each.symbol for param in self.params if isinstance(param, Buffer) for each in readings(param))
        return tuple(symbol for symbol in dict.fromkeys(found) if symbol not in self.params)

    @memoised
    def arguments(self) -> tuple[Buffer | Var, ...]:
        """All that a compiled program is given, in the order that every back end uses."""
        return (*self.params, *self.results, *self.scratch, *self.symbols)

    @memoised
    def on_chip_sizes(self) -> tuple[Var, ...]:
        """The arguments that shared buffers' shapes depend on. A back end needs `with_sizes` to have fixed them."""
        shapes = (buffer.shape for kernel in self.kernels for buffer in kernel.buffers if buffer.scope != "global")
        used = frozenset().union(*(extent.variables for shape in shapes for extent in shape))
        return tuple(each for each in self.arguments if isinstance(each, Var) and each in used)

    def with_sizes(self, sizes: Sequence[int]) -> "Program":
        """The program for these values of `on_chip_sizes`. It takes the same arguments."""
        values = {var: const(size, var.dtype) for var, size in zip(self.on_chip_sizes, sizes, strict=True)}

        def fixed(kernel: Kernel) -> Kernel:
            body = substitute_in(kernel.body, values)
            for buffer in kernel.buffers:
                if buffer.scope != "global" and any(extent.variables for extent in buffer.shape):
                    shape = tuple(maximum(substitute(extent, values), 1) for extent in buffer.shape)
                    body = relocate(body, buffer, replace(buffer, shape=shape))
            return replace(kernel, body=body)

        return replace(self, kernels=tuple(map(fixed, self.kernels)))
