"""Shared-memory layouts (PTX ISA, "Shared Memory Matrix Layout" and "Swizzling Modes")."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir.expr import ZERO, Buffer, Expr, binary

CHUNK_BYTES = 16
SWIZZLE_ROWS = 8


@dataclass(frozen=True, slots=True)
class SharedLayout:
    """The last two axes form a matrix, cut into panels of `width` columns that are stored one after the other.

    A panel is row-major. If `swizzled`, its rows are 32, 64 or 128 bytes long, and the number of each 16-byte chunk
    of a row is XORed with the number of the 128-byte line that it lies in. TMA writes that form and wgmma reads it,
    and it spreads a column over all banks.
    """

    shape: tuple[int, ...]
    element_bytes: int
    width: int
    swizzled: bool = False

    @property
    def rows(self) -> int:
        return self.shape[-2] if len(self.shape) > 1 else 1

    @property
    def row_bytes(self) -> int:
        return self.width * self.element_bytes

    @property
    def span(self) -> int:
        """The swizzle span in bytes, which is 16 for none."""
        return self.row_bytes if self.swizzled else CHUNK_BYTES

    @property
    def alignment(self) -> int:
        return SWIZZLE_ROWS * self.span

    @property
    def bytes(self) -> int:
        """The distance from one pipeline stage of the buffer to the next."""
        return -(-math.prod(self.shape) * self.element_bytes // self.alignment) * self.alignment

    def origin(self, indices: Sequence[Expr]) -> Expr:
        """An element's offset before the swizzle, which is how TMA and wgmma are told where to start."""
        *leading, row, column = (ZERO, ZERO, *indices)
        matrix: Expr = ZERO
        for index, size in zip(leading[2:], self.shape, strict=False):
            matrix = matrix * size + index
        columns = self.shape[-1] if self.shape else 1
        if self.width < columns:
            column = column // self.width * (self.rows * self.width) + column % self.width
        return matrix * (self.rows * columns) + row * self.width + column

    def offset(self, indices: Sequence[Expr]) -> Expr:
        """Where an element lies, in elements."""
        if not self.swizzled:
            return self.origin(indices)
        *leading, row, column = indices
        chunk, chunks = CHUNK_BYTES // self.element_bytes, self.span // CHUNK_BYTES
        swizzled = binary("^", column // chunk % chunks, row // (128 // self.span) % chunks)
        start = self.origin((*leading, row, column // self.width * self.width))
        return start + swizzled * chunk + column % chunk


def shared_layout(buffer: Buffer, *, for_wgmma: bool = False) -> SharedLayout:
    """The widest swizzle that the shape allows. Without one, a wgmma operand is cut into panels of 16 bytes."""
    shape, size = buffer.sizes, buffer.dtype.bytes
    if len(shape) > 1 and not buffer.row_major and shape[-2] % SWIZZLE_ROWS == 0:
        span = math.gcd(shape[-1] * size, 128)
        if span > CHUNK_BYTES or (span == CHUNK_BYTES and for_wgmma):
            return SharedLayout(shape, size, span // size, swizzled=span > CHUNK_BYTES)
    return SharedLayout(shape, size, shape[-1] if shape else 1)
