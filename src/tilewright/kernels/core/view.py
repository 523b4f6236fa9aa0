"""Tensors as kernels see them: strides over a buffer, with no data. The methods have PyTorch's names and meanings."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.ir.size import Size, constant, hint, product


def contiguous_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(product(1 if size == 0 else size for size in shape[axis + 1 :]) for axis in range(len(shape)))


def same_strides(shape: Sequence[Size], a: Sequence[Size], b: Sequence[Size]) -> bool:
    """A stride means nothing along an extent of 1."""
    return all(size == 1 or x == y for size, x, y in zip(shape, a, b, strict=True))


class Shaped:
    """What stands for a tensor has its methods, with their names and meanings."""

    dtype: torch.dtype
    shape: tuple[Size, ...]

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> Size:
        return product(self.shape)


@dataclass(frozen=True, eq=False)
class View(Shaped):
    """`buffer` belongs to the queue: a real tensor, or a block of a plan's memory. Strides and `offset` count elements.

    No kernel writes a view that `is_weight`, so it may be read before the previous kernel has finished.
    """

    buffer: Hashable
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0
    is_weight: bool = False

    @staticmethod
    def of(tensor: Tensor) -> View:
        return View(tensor.detach(), tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def as_strided(self, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None = None) -> View:
        start = self.offset if offset is None else offset
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), start, self.is_weight)

    def permute(self, order: Sequence[int]) -> View:
        return self.as_strided([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    @property
    def mT(self) -> View:
        return self.permute((*range(self.dim() - 2), -1, -2))

    def expand(self, shape: Sequence[Size]) -> View:
        added = len(shape) - self.dim()
        pairs = zip(self.shape, shape[added:], self.strides, strict=True)
        assert all(old in (1, new) for old, new in zip(self.shape, shape[added:], strict=True))
        return self.as_strided(shape, (*(0,) * added, *(stride if old == new else 0 for old, new, stride in pairs)))

    def narrow(self, axis: int, start: Size, length: Size) -> View:
        return self._with_axes(axis, [length], [self.strides[axis]], start)

    def select(self, axis: int, index: Size) -> View:
        return self._with_axes(axis, (), (), index)

    def squeeze(self, axis: int) -> View:
        assert self.shape[axis] == 1
        return self.select(axis, 0)

    def unsqueeze(self, axis: int) -> View:
        axis %= self.dim() + 1
        stride = self.shape[axis] * self.strides[axis] if axis < self.dim() else 1
        shape, strides = self.shape, self.strides
        return self.as_strided((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], stride, *strides[axis:]))

    def unflatten(self, axis: int, sizes: Sequence[Size]) -> View:
        assert product(sizes) == self.shape[axis]
        return self._with_axes(axis, sizes, [stride * self.strides[axis] for stride in contiguous_strides(sizes)], 0)

    def view(self, shape: Sequence[Size]) -> View:
        """Another shape for a view that is contiguous."""
        assert product(shape) == self.numel() and same_strides(self.shape, self.strides, contiguous_strides(self.shape))
        return self.as_strided(shape, contiguous_strides(shape))

    def view_as_real(self) -> View:
        strides = (*(2 * stride for stride in self.strides), 1)
        return View(self.buffer, self.dtype.to_real(), (*self.shape, 2), strides, 2 * self.offset, self.is_weight)

    def __iter__(self) -> Iterator[View]:
        return (self.select(0, index) for index in range(constant(self.shape[0])))

    def _with_axes(self, axis: int, shape: Sequence[Size], strides: Sequence[Size], start: Size) -> View:
        """Some axes in place of `axis`, from its element `start` on."""
        axis %= self.dim()
        return self.as_strided(
            (*self.shape[:axis], *shape, *self.shape[axis + 1 :]),
            (*self.strides[:axis], *strides, *self.strides[axis + 1 :]),
            self.offset + start * self.strides[axis],
        )


def memory_order(strides: Sequence[Size]) -> list[int]:
    """The axes, from the outermost in memory."""
    return sorted(range(len(strides)), key=lambda axis: -hint(strides[axis]))
