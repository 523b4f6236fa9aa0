"""How a fake's elements lie in memory, in sizes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.graph.frontend.symbols import size_of, sizes_of
from tilewright.ir.size import Size, constant, example, maximum, resolved, round_up


class Form(NamedTuple):
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Form":
        if not is_symbolic(tensor):
            return Form(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)  # type: ignore[arg-type]
        return Form(sizes_of(tensor.shape), sizes_of(tensor.stride()), size_of(tensor.storage_offset()), tensor.dtype)

    def resolved(self) -> "Form":
        shape, strides = tuple(map(resolved, self.shape)), tuple(map(resolved, self.strides))
        return Form(shape, strides, resolved(self.offset), self.dtype)

    def example(self) -> "Form":
        return Form(
            tuple(map(example, self.shape)), tuple(map(example, self.strides)), example(self.offset), self.dtype
        )

    @property
    def sizes(self) -> tuple[Size, ...]:
        return *self.shape, *self.strides

    @property
    def order(self) -> list[int]:
        """The axes, outermost first. That is the same for all of a trace's shapes, since none has a symbolic 0 or 1."""
        return sorted(range(len(self.shape)), key=lambda axis: (-example(self.strides[axis]), self.shape[axis] == 1))

    def dense(self, shape: Sequence[Size] | None = None) -> "Form":
        """With no gaps, and the axes in this order."""
        shape = self.shape if shape is None else tuple(shape)
        return Form(shape, strides_in_order(shape, self.order), 0, self.dtype)

    @property
    def is_dense(self) -> bool:
        pairs = zip(self.shape, self.strides, self.dense().strides, strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in pairs)


def as_extents(shape: Sequence[Size]) -> tuple[Size, ...]:
    """An axis of 0 or 1 broadcasts, or has any stride. So it is a constant, in a region of its own."""
    return tuple(map(resolved, [size if size > 1 else constant(size) for size in shape]))


def strides_in_order(shape: Sequence[Size], order: Sequence[int]) -> tuple[Size, ...]:
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(order):
        strides[axis], step = step, step * maximum(shape[axis], 1)
    return tuple(strides)


def padded_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    """Row-major, with rows that start at multiples of 8 elements."""
    return strides_in_order((*shape[:-1], round_up(shape[-1], 8)), range(len(shape)))


def view_of(fake: Tensor) -> tuple[int, Form]:
    """Which memory a tensor shows, and how."""
    return fake.untyped_storage()._cdata, Form.of(fake)


def owns_storage(fake: Tensor) -> bool:
    return bool(fake.untyped_storage().nbytes() == fake.numel() * fake.itemsize)


def is_symbolic(tensor: Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides
