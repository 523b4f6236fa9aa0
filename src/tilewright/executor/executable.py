"""A compiled graph as plain data: symbols, guards, blocks of memory, and steps whose arguments are views of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tilewright.errors import ArgumentError
from tilewright.ir import host
from tilewright.ir.expr import Expr, Var
from tilewright.runtime.cpu import CpuKernel
from tilewright.runtime.cuda import GpuKernel

Size: TypeAlias = Any  # An int, or a host expression (`ir/host.py`) over the executable's symbols.
Kernel: TypeAlias = GpuKernel | CpuKernel | Callable[..., None]  # The last takes tensors, as the simulator must.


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

    def of(self, memory: Mapping[Block, Tensor]) -> Tensor:
        """`memory` has a tensor that starts where each block does: one of the view's dtype, or else of bytes."""
        base = memory[self.block].detach()
        base = base if base.dtype == self.dtype else base.view(self.dtype)
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


@dataclass(frozen=True, slots=True)
class KernelLaunch:
    """`arguments` are all that the kernel is given, in the order of `Program.arguments`. None is checked."""

    kernel: Kernel
    arguments: tuple[View | Size, ...]

    @property
    def views(self) -> list[View]:
        return [each for each in self.arguments if isinstance(each, View)]


@dataclass(frozen=True, slots=True)
class HostCall:
    """Work that PyTorch does: the results of `function(*inputs)` are copied to `outputs`."""

    name: str
    function: Callable[..., Sequence[Tensor]]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]

    @property
    def views(self) -> list[View]:
        return [*self.inputs, *self.outputs]


@dataclass(frozen=True)
class RangeCheck:
    """The function of a `HostCall` that refuses indices outside `range(low, end)`. It is the one that can be saved."""

    low: int
    end: int
    operator: str

    def __call__(self, indices: Tensor) -> list[Tensor]:
        if indices.numel():
            least, greatest = int(indices.min()), int(indices.max())
            if not self.low <= (worst := greatest if least >= self.low else least) < self.end:
                where = f" in `{self.operator}`, which" if self.operator else ", as it"
                raise ArgumentError(f"index {worst} is out of range{where} selects from {self.end} entries")
        return []


Step: TypeAlias = KernelLaunch | HostCall


@dataclass(frozen=True, eq=False)
class Executable:
    """A call is given `inputs`, runs `steps` in order, and returns `results`. Each of those starts a block of its own.

    The blocks in `state` belong to the executable's owner, and all others are intermediates. `updated` has the inputs
    and the state that a call changes. Each of `symbols` stands bare in an input's shape, and the executable serves
    only those values for which all `guards` hold.
    """

    steps: tuple[Step, ...]
    inputs: tuple[View, ...] = ()
    results: tuple[View, ...] = ()
    state: tuple[Block, ...] = ()
    updated: frozenset[Block] = frozenset()
    symbols: tuple[Var, ...] = ()
    guards: tuple[Expr, ...] = ()

    def sizes_for(self, tensors: Sequence[Tensor]) -> tuple[int, ...] | None:
        """The values of the symbols for inputs like these, or None if the executable does not serve them."""
        if [(view.dtype, len(view.shape)) for view in self.inputs] != [(x.dtype, x.dim()) for x in tensors]:
            return None
        pairs = zip(self.inputs, tensors, strict=True)
        extents = [pair for view, tensor in pairs for pair in zip(view.shape, tensor.shape, strict=True)]
        values = {size.name: extent for size, extent in extents if isinstance(size, Var)}
        holds = all(host.evaluate(guard, values) for guard in self.guards)
        if holds and all(_value(size, values) == extent for size, extent in extents):
            return tuple(values[symbol.name] for symbol in self.symbols)
        return None

    def at(self, sizes: Sequence[int]) -> "Executable":
        """The executable for these values of its symbols, in which every size is an int. Its state is the same."""
        if not self.symbols:
            return self
        values = {symbol.name: size for symbol, size in zip(self.symbols, sizes, strict=True)}

        @cache
        def block(old: Block) -> Block:
            return Block(old.name, _value(old.bytes, values)) if isinstance(old.bytes, Expr) else old

        def fixed(part: Any) -> Any:
            match part:
                case tuple():
                    return tuple(map(fixed, part))
                case View():
                    return View(block(part.block), part.dtype, *fixed((part.shape, part.strides, part.offset)))
                case KernelLaunch():
                    return KernelLaunch(part.kernel, fixed(part.arguments))
                case HostCall():
                    return replace(part, inputs=fixed(part.inputs), outputs=fixed(part.outputs))
            return _value(part, values)

        steps, inputs, results = fixed((self.steps, self.inputs, self.results))
        return Executable(steps, inputs, results, self.state, frozenset(map(block, self.updated)))


def _value(size: Size, values: Mapping[str, int]) -> Any:
    return host.evaluate(size, values) if isinstance(size, Expr) else size
