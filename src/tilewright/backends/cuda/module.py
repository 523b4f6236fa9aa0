"""What the CUDA back end produces: source text, and plain data that says how to launch it.

An argument is a position in `Program.arguments`. The only IR here is host expressions (`ir/host.py`), in which `a3`
stands for the value of argument 3, so a module can be stored as JSON.
"""

from dataclasses import dataclass
from pathlib import Path

from tilewright.backends.cuda.chips import Chip
from tilewright.errors import ArgumentError, Remark, Span
from tilewright.ir.expr import Expr

CHOICES = (
    "raster_group", "interleave", "join", "multicast", "pair", "partial_sums", "persistent", "rotate", "subtiles",
    "stages", "consumers", "tiles", "ping_pong", "bf16x6", "gather", "wgmma", "merge", "spread", "pace",
)  # fmt: skip
INCLUDE = Path(__file__).parent / "include"


@dataclass(frozen=True)
class CudaOptions:
    """How to compile a program.

    A tensor is *regular* if it is not empty, starts at a multiple of 16 bytes, and so is each of its run-time strides
    other than the last. An integer is if it lies in its `ordinary_range`. Fast paths rely on that, so the launcher
    checks it, and asks for a module in which `irregular` lists the arguments that are not.
    """

    chip: Chip
    irregular: frozenset[int] = frozenset()
    fast_math: bool = False
    insert_barriers: bool = True
    schedule: tuple[tuple[str, int], ...] = ()  # Overrides of the compiler's choices, named as in `CHOICES`.

    def choice(self, name: str, default: int = True) -> int:
        chosen = dict(self.schedule)
        if unknown := sorted(set(chosen) - set(CHOICES)):
            raise ArgumentError(f"`tw.schedule` has no setting {unknown[0]!r}; it has {', '.join(CHOICES)}")
        return chosen.get(name, default)


@dataclass(frozen=True)
class Im2colMode:
    """The arguments of `cuTensorMapEncodeIm2col`. Corners go from W outwards; `steps` are its element strides."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor of a tensor argument, passed to the kernel by value.

    Dimensions go innermost first. `strides` are in bytes and omit the innermost. `swizzle` is the span in bytes:
    128, 64 or 32, or 16 for none. In im2col mode `box` is (channels, pixels). With `tf32`, a load rounds float32
    to the nearest TF32 value, with ties to even.
    """

    argument: int
    element_bytes: int
    sizes: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    box: tuple[int, ...]
    swizzle: int
    im2col: Im2colMode | None = None
    tf32: bool = False


@dataclass(frozen=True)
class Allocation:
    """Where a buffer lies in shared memory. `name` is the user's, and `identifier` the one in the CUDA text."""

    name: str
    identifier: str
    offset: int
    bytes: int


@dataclass(frozen=True)
class Launch:
    """One `extern "C"` kernel of the module, on a 1-D grid of 1-D blocks.

    Each of `parameters` is a tensor map, or an argument: a tensor's address, or a scalar of its own type.
    `blocks` is a multiple of `cluster`; nothing is launched if it is 0 or less. A `persistent` kernel loops over
    its tiles, so any smaller multiple does the same work, and the best is as many as are resident at once.
    A `dependent` kernel waits for its predecessor by itself, so it may use programmatic dependent launch.
    Before that wait it reads only the arguments in `constants`. The blocks of a `cooperative` kernel wait for each
    other, so the driver must start them all together. Such a kernel is persistent, and not dependent.
    """

    name: str
    parameters: tuple[int | TensorMap, ...]
    blocks: Expr
    threads: int
    shared_bytes: int
    cluster: int = 1
    persistent: bool = False
    dependent: bool = False
    allocations: tuple[Allocation, ...] = ()
    instructions: tuple[str, ...] = ()  # For the report, such as "wgmma m64n256k16" and "TMA load".
    schedule: tuple[str, ...] = ()  # For the report: the roles, stages and tile order, in words.
    remarks: tuple[Remark, ...] = ()
    constants: tuple[int, ...] = ()
    may_halve: bool = False  # It does the same work in clusters of half the size.
    cooperative: bool = False
    lone_bytes: int = 0  # If there is an SM for each block, it takes this much shared memory, so that none gets two.


@dataclass(frozen=True)
class CudaModule:
    """`source` includes "tile.cuh", which includes "ptx.cuh": the one header that the simulator replaces.

    `wgmma_header` is the text of "wgmma.cuh", which the GPU's "ptx.cuh" includes.
    `spans[n]` is the user's line for line `n + 1` of `source`.
    """

    arch: str
    source: str
    wgmma_header: str
    launches: tuple[Launch, ...]
    spans: tuple[Span | None, ...] = ()
