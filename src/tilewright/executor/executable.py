"""A compiled graph as plain data: launches whose arguments are views of numbered blocks of memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor

from tilewright.graph.ir.nodes import ExternCall
from tilewright.kernels.core.launch import KernelSpec


@dataclass(frozen=True, eq=False)
class Block:
    """A stretch of memory."""

    name: str
    bytes: int


@dataclass(frozen=True)
class View:
    block: Block
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, memory: Mapping[Block, Tensor]) -> Tensor:
        """`memory` has a tensor that starts where each block does: one of the view's dtype, or else of bytes."""
        base = memory[self.block].detach()
        base = base if base.dtype == self.dtype else base.view(self.dtype)
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


@dataclass(frozen=True)
class Launch:
    """`operators` names the work of the module that the kernel does."""

    spec: KernelSpec
    arguments: tuple[View | int, ...]
    operators: tuple[str, ...] = ()

    @property
    def views(self) -> list[View]:
        return [each for each in self.arguments if isinstance(each, View)]


@dataclass(frozen=True)
class ExternStep:
    node: ExternCall
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]

    @property
    def views(self) -> list[View]:
        return [*self.inputs, *self.outputs]


Step: TypeAlias = Launch | ExternStep


@dataclass
class Steps:
    """`setup` runs once, and reads only constants; `run` is a call. `given` are the blocks that the module holds.

    `derived` names the weights that each call rearranges, and `updated` what a call changes.
    """

    setup: list[Step] = field(default_factory=list)
    run: list[Step] = field(default_factory=list)
    inputs: list[View] = field(default_factory=list)
    results: list[View] = field(default_factory=list)
    given: dict[Block, Tensor] = field(default_factory=dict)
    derived: list[str] = field(default_factory=list)
    updated: set[Block] = field(default_factory=set)
