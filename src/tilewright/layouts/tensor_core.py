"""The register layouts of the tensor cores (PTX ISA, "Matrix Fragments for mma.m16n8k*" and "Register Fragments").

A warp's part of a wgmma is laid out as in mma.sync, so one set of layouts serves both. Consecutive warps take
consecutive 16-row tiles along M, and then N is divided into equal ranges.
"""

from dataclasses import dataclass, field

from tilewright.layouts.registers import Digit, Layout

K_BYTES = 32  # One instruction's extent along K, for every type.


@dataclass(frozen=True, slots=True)
class WarpGrid:
    """How the warps of a block divide an (M, N) accumulator.

    If it `is_lone`, the first warps along N take all the columns, and the others hold only padding.
    """

    m: int
    n: int
    warps_m: int
    warps_n: int
    is_lone: bool = field(default=False, kw_only=True)

    @property
    def m_tiles(self) -> int:
        """The 16-row tiles of each warp."""
        return -(-self.m // (16 * self.warps_m))

    @property
    def warp_n(self) -> int:
        """The columns of each warp, padding included."""
        return -(-self.n // (8 if self.is_lone else 8 * self.warps_n)) * 8

    def accumulator(self) -> Layout:
        threads = Digit(4, 1, 2), Digit(8, 0, 1), Digit(self.warps_m, 0, 16), Digit(self.warps_n, 1, self.warp_n)
        registers = Digit(2, 1, 1), Digit(2, 0, 8), Digit(self.warp_n // 8, 1, 8), self._m_digit
        return Layout((self.m, self.n), threads, registers)

    def a_operand(self, k: int, element_bytes: int) -> Layout:
        """An (M, K) operand. For 16-bit types and undivided columns, it is the layout of an accumulator."""
        packed = max(4 // element_bytes, 1)
        threads = Digit(4, 1, packed), Digit(8, 0, 1), Digit(self.warps_m, 0, 16), Digit(self.warps_n)
        registers = Digit(packed, 1, 1), Digit(2, 0, 8), Digit(k // (4 * packed), 1, 4 * packed), self._m_digit
        return Layout((self.m, k), threads, registers)

    def b_operand(self, k: int, element_bytes: int) -> Layout:
        """A (K, N) operand of mma.sync."""
        packed = max(4 // element_bytes, 1)
        threads = Digit(4, 0, packed), Digit(8, 1, 1), Digit(self.warps_m), Digit(self.warps_n, 1, self.warp_n)
        registers = Digit(packed, 0, 1), Digit(k // (4 * packed), 0, 4 * packed), Digit(self.warp_n // 8, 1, 8)
        return Layout((k, self.n), threads, registers)

    def metadata(self, steps: int, lanes: int) -> Layout:
        """The words of a sparse GEMM's metadata. A row serves two rows of A, 8 apart, with `lanes` words a step."""
        quad = Digit(lanes, 1, 1), Digit(4 // lanes)
        threads = *quad, Digit(8, 0, 1), Digit(self.warps_m, 0, 8), Digit(self.warps_n)
        registers = Digit(steps, 1, lanes), Digit(self.m_tiles, 0, 8 * self.warps_m)
        return Layout((8 * self.warps_m * self.m_tiles, steps * lanes), threads, registers)

    @property
    def _m_digit(self) -> Digit:
        return Digit(self.m_tiles, 0, 16 * self.warps_m)


def grid_of(layout: Layout) -> WarpGrid | None:
    """The grid whose accumulator has this layout, if there is one."""
    warps = layout.thread_count // 32
    if len(layout.shape) != 2 or layout.thread_count % 32:
        return None
    grids = (WarpGrid(*layout.shape, each, warps // each) for each in range(1, warps + 1) if warps % each == 0)
    return next((grid for grid in grids if grid.accumulator() == layout), None)
