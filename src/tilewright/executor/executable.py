"""A compiled graph as plain data: symbols, guards, blocks of memory, and steps whose arguments are views of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

import torch
from torch import Tensor

from tilewright.errors import ArgumentError
from tilewright.ir import host
from tilewright.ir.expr import Expr
from tilewright.runtime.cpu import CpuKernel
from tilewright.runtime.cuda import GpuKernel

Size: TypeAlias = Any  # An int, or a host expression (`ir/host.py`) over the executable's symbols.
Sizes: TypeAlias = Mapping[str, int]  # The value of each symbol.
Kernel: TypeAlias = GpuKernel | CpuKernel | Callable[..., None]  # The last takes tensors, as the simulator must.
Leaf = TypeVar("Leaf")


def value_of(size: Size, sizes: Sizes) -> Any:
    return host.evaluate(size, sizes) if isinstance(size, Expr) else size


@dataclass(frozen=True, eq=False, slots=True)
class Block:
    """A stretch of memory."""

    name: str
    bytes: Size


@dataclass(frozen=True, slots=True)
class View:
    """Strides and the offset count elements."""

    block: Block
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size

    def at(self, sizes: Sizes) -> "View":
        if not sizes:
            return self
        shape, strides = (tuple(value_of(size, sizes) for size in each) for each in (self.shape, self.strides))
        return View(self.block, self.dtype, shape, strides, value_of(self.offset, sizes))

    def of(self, memory: Mapping[Block, Tensor]) -> Tensor:
        """`memory` has a tensor that starts where each block does: one of the view's dtype, or else of bytes."""
        base = memory[self.block].detach()
        base = base if base.dtype == self.dtype else base.view(self.dtype)
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


@dataclass(frozen=True, slots=True)
class KernelLaunch:
    """`arguments` are all that the kernel is given, in the order of `Program.arguments`. None is checked.

    PyTorch's profiler shows its `label`.
    """

    kernel: Kernel
    arguments: tuple[View | Size, ...]
    label: str = field(default="", compare=False)

    @property
    def views(self) -> list[View]:
        return [each for each in self.arguments if isinstance(each, View)]


@dataclass(frozen=True, slots=True)
class HostCall:
    """Work that PyTorch does: the results of `function(*inputs, *sizes)` are copied to `outputs`."""

    name: str
    function: Callable[..., Sequence[Tensor]]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    sizes: tuple[Size, ...] = ()

    @property
    def views(self) -> list[View]:
        return [*self.inputs, *self.outputs]


@dataclass(frozen=True)
class RangeCheck:
    """The function of a `HostCall` that refuses indices outside `range(low, end)`. It is the one that can be saved."""

    operator: str

    def __call__(self, indices: Tensor, low: int, end: int) -> list[Tensor]:
        if indices.numel():
            least, greatest = int(indices.min()), int(indices.max())
            if not low <= (worst := greatest if least >= low else least) < end:
                where = f" in `{self.operator}`, which" if self.operator else ", as it"
                raise ArgumentError(f"index {worst} is out of range{where} selects from {end} entries")
        return []


@dataclass(frozen=True)
class Unbuilt:
    """Stands for a launch whose kernel does not exist. Sizes that would reach it are refused before any step runs."""

    @property
    def views(self) -> list[View]:
        return []


@dataclass(frozen=True)
class Choice(Generic[Leaf]):
    """Does the steps of `cases[selector]`. A block that only one case touches takes no memory under the others."""

    selector: Expr
    cases: "tuple[tuple[Leaf | Choice[Leaf], ...], ...]"


Step: TypeAlias = KernelLaunch | HostCall | Unbuilt


def leaves(steps: Iterable[Leaf | Choice[Leaf]], sizes: Sizes | None = None) -> Iterator[Leaf]:
    """The steps that a call with these sizes takes, or without sizes those of every case."""
    for step in steps:
        if isinstance(step, Choice):
            cases: Any = step.cases if sizes is None else [step.cases[value_of(step.selector, sizes)]]
            for case in cases:
                yield from leaves(case, sizes)
        else:
            yield step


@dataclass(frozen=True, eq=False)
class Executable:
    """A call is given `inputs`, runs `steps` in order, and returns `results`. Each of those starts a block of its own.

    The blocks in `state` belong to the executable's owner, and all others are intermediates. `updated` has the inputs
    and the state that a call changes. `symbols` has the input and the axis whose extent each stands for, and the
    executable serves only those values for which all `guards` hold.
    """

    steps: tuple[Step | Choice[Step], ...]
    inputs: tuple[View, ...] = ()
    results: tuple[View, ...] = ()
    state: tuple[Block, ...] = ()
    updated: frozenset[Block] = frozenset()
    symbols: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    guards: tuple[Expr, ...] = ()
