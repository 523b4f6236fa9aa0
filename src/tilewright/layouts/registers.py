"""Register layouts: mixed-radix maps from (thread, register) to the elements of a tile.

The thread number and the register number are each written in digits, least significant first. A digit moves
the element along one axis by its value times its stride. Radices are arbitrary, so 128x160 or a width of 40 is no
special case. The methods that map numbers take ints, NumPy arrays and IR expressions alike.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, slots=True)
class Digit:
    """A thread digit with no axis replicates: threads that differ only there hold the same elements."""

    extent: int
    axis: int | None = None
    stride: int = 0

    @property
    def reach(self) -> int:
        return self.extent * self.stride

    def split(self, low_extent: int) -> tuple[Digit, Digit]:
        return replace(self, extent=low_extent), Digit(self.extent // low_extent, self.axis, self.stride * low_extent)


@dataclass(frozen=True, slots=True)
class Move:
    """Sends `index // low % (high // low)` of axis `source`, times `scale`, to axis `target`. `high` may be absent."""

    source: int
    target: int
    low: int = 1
    high: int | None = None
    scale: int = 1


def weighted(digits: Iterable[Digit]) -> Iterator[tuple[Digit, int]]:
    """Each digit with its place value."""
    weight = 1
    for digit in digits:
        yield digit, weight
        weight *= digit.extent


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    result: list[Digit] = []
    for digit in digits:
        if digit.extent == 1:
            continue
        if result and result[-1].axis == digit.axis and result[-1].reach == digit.stride:
            result[-1] = replace(result[-1], extent=result[-1].extent * digit.extent)
        else:
            result.append(digit)
    return tuple(result)


def _along(digits: Iterable[Digit], axis: int) -> list[Digit]:
    return sorted((digit for digit in digits if digit.axis == axis and digit.extent > 1), key=lambda d: d.stride)


@dataclass(frozen=True)
class Layout:
    """The digits of each axis count through it exactly once. They may count past its end: that is padding."""

    shape: tuple[int, ...]
    threads: tuple[Digit, ...]
    registers: tuple[Digit, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "threads", _merged(self.threads))
        object.__setattr__(self, "registers", _merged(self.registers))
        for axis, size in enumerate(self.shape):
            reach = 1
            for digit in _along((*self.threads, *self.registers), axis):
                assert digit.stride == reach, f"axis {axis} of {self} has a gap or an overlap"
                reach = digit.reach
            assert reach >= size, f"{self} does not cover axis {axis}"

    @property
    def thread_count(self) -> int:
        return math.prod(digit.extent for digit in self.threads)

    @property
    def register_count(self) -> int:
        return math.prod(digit.extent for digit in self.registers)

    def words(self, element_bytes: int) -> int:
        """The 32-bit registers that each thread's elements fill."""
        return self.register_count * element_bytes // 4

    @property
    def replicas(self) -> int:
        """How many threads hold each element."""
        return math.prod(digit.extent for digit in self.threads if digit.axis is None)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        digits = (*self.threads, *self.registers)
        return tuple(math.prod(digit.extent for digit in _along(digits, axis)) for axis in range(len(self.shape)))

    def in_ascending_order(self) -> Layout:
        """The same elements on each thread, with the registers numbered in row-major order."""
        axes = reversed(range(len(self.shape)))
        return replace(self, registers=tuple(digit for axis in axes for digit in _along(self.registers, axis)))

    def element(self, thread: Any, register: Any) -> tuple[Any, ...]:
        position = [thread * 0 + register * 0] * len(self.shape)
        for number, digits in ((thread, self.threads), (register, self.registers)):
            for digit, weight in weighted(digits):
                if digit.axis is not None:
                    position[digit.axis] = position[digit.axis] + number // weight % digit.extent * digit.stride
        return tuple(position)

    def register(self, element: Sequence[Any]) -> Any:
        """The register in which its holders keep `element`."""
        return sum(
            element[digit.axis] // digit.stride % digit.extent * weight
            for digit, weight in weighted(self.registers)
            if digit.axis is not None
        )

    def replica(self, thread: Any) -> Any:
        """A number that is 0 for exactly one of the holders of each element."""
        return sum(thread // weight % d.extent * weight for d, weight in weighted(self.threads) if d.axis is None)

    def without_replicas(self) -> Layout:
        """The layout in which all holders of an element but the first hold padding."""
        reach, threads = self.padded_shape[0], []
        for digit in self.threads:
            threads.append(Digit(digit.extent, 0, reach) if digit.axis is None else digit)
            reach *= digit.extent if digit.axis is None else 1
        return Layout(self.shape, tuple(threads), self.registers)

    def without_axis(self, axis: int) -> Layout:
        """The layout of a reduction's result: each thread holds every element that it held a part of."""
        kept = [source for source in range(len(self.shape)) if source != axis]
        moves = [Move(source, target) for target, source in enumerate(kept)]
        layout = self.moved(moves, tuple(self.shape[source] for source in kept))
        assert layout is not None
        return layout

    def moved(self, moves: Sequence[Move], shape: tuple[int, ...]) -> Layout | None:
        """The layout of another tile, whose indices are made of parts of this one's, or None if the digits do not fit.

        A thread digit that no move takes replicates. Registers are added or dropped to cover `shape`.
        """
        threads, registers = _apply(moves, self.threads), _apply(moves, self.registers)
        if threads is None or registers is None:
            return None
        registers = [digit for digit in registers if digit.axis is not None]
        for axis, size in enumerate(shape):
            digits = _along((*threads, *registers), axis)
            while digits and digits[-1] in registers and digits[-1].reach > size:
                top = digits.pop()
                registers[registers.index(top)] = replace(top, extent=-(-size // top.stride))
                if top.stride < size:
                    break
            reach = 1
            for digit in _along((*threads, *registers), axis):
                if digit.stride % reach:
                    return None
                registers.insert(
                    0 if reach == 1 and digit.stride > 1 else len(registers), Digit(digit.stride // reach, axis, reach)
                )
                reach = digit.reach
            registers.append(Digit(-(-size // reach), axis, reach))
        return Layout(shape, tuple(threads), tuple(registers))


def _apply(moves: Sequence[Move], digits: Sequence[Digit]) -> list[Digit] | None:
    pending, result = list(reversed(digits)), []
    while pending:
        digit = pending.pop()
        own = [move for move in moves if move.source == digit.axis]
        cuts = [cut for move in own for cut in (move.low, move.high) if cut and digit.stride < cut < digit.reach]
        if cuts:
            if cuts[0] % digit.stride or digit.reach % cuts[0]:
                return None
            pending += reversed(digit.split(cuts[0] // digit.stride))
            continue
        move = next((move for move in own if move.low <= digit.stride < (move.high or math.inf)), None)
        if move is None:
            result.append(Digit(digit.extent))
        elif digit.stride % move.low:
            return None
        else:
            result.append(Digit(digit.extent, move.target, digit.stride // move.low * move.scale))
    return result


def replicated(shape: tuple[int, ...], threads: int) -> Layout:
    """Every thread holds the whole tile, in row-major order."""
    return Layout(shape, (Digit(threads),), tuple(Digit(shape[axis], axis, 1) for axis in reversed(range(len(shape)))))
