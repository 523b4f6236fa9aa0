"""A compiled graph as plain data: launches whose arguments are views of numbered blocks of memory."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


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
