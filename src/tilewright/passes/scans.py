"""Splits each scan by the digits of its layout: within a thread, across lanes by shuffles, then through shared memory.

Each digit along the axis, least significant first, is one level. A level gives every element the combination of those
before it in its group, and the group's total, which is an element of the next level. The result is the element combined
with its prefix from every level. So any layout can be scanned where it lies.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

from tilewright.ir.expr import Buffer, Expr, all_of, binary, const, on_chip, select
from tilewright.ir.loops import identity
from tilewright.ir.program import WARP, Kernel
from tilewright.ir.simplify import counter, simplify
from tilewright.ir.stmt import Block, For, Region, Scan, Stmt, Store
from tilewright.ir.visit import rewrite
from tilewright.layouts.registers import Digit, Layout, weighted
from tilewright.passes.layout_conversion import spread_over
from tilewright.passes.layout_inference import Layouts
from tilewright.passes.machine import LaneScan, ThreadScan


def _lowest(digits: Sequence[Digit], axis: int) -> tuple[Digit, int] | None:
    """The digit that steps from one element to the next along `axis`, with its place value."""
    return next(((d, weight) for d, weight in weighted(digits) if d.axis == axis and d.stride == 1), None)


def _of_totals(layout: Layout, axis: int, extent: int) -> Layout:
    """The layout of the totals of groups of `extent`. Each thread that held part of a group holds its total."""

    def coarser(digits: Sequence[Digit]) -> Iterator[Digit]:
        for digit in digits:
            if digit.axis == axis and digit.stride == 1:
                yield from (Digit(extent), Digit(digit.extent // extent, axis, 1))
            else:
                yield replace(digit, stride=digit.stride // extent) if digit.axis == axis else digit

    shape = tuple(size // extent if k == axis else size for k, size in enumerate(layout.shape))
    registers = tuple(digit for digit in coarser(layout.registers) if digit.axis is not None)
    return Layout(shape, tuple(coarser(layout.threads)), registers)


class _Levels:
    def __init__(self, op: Scan, layouts: Layouts) -> None:
        self.op, self.layouts, self.tile = op, layouts, op.dst.buffer
        self.nothing = identity(op.op, self.tile.dtype)

    def fragment(self, suffix: str, layout: Layout) -> Buffer:
        buffer = on_chip(f"{self.tile.name}_{suffix}", layout.shape, self.tile.dtype, "fragment", self.op.span)
        self.layouts[buffer] = layout
        return buffer

    def at(self, position: Sequence[Expr], index: Expr) -> tuple[Expr, ...]:
        return tuple(simplify(index) if axis == self.op.axis else each for axis, each in enumerate(position))

    def level(self, terms: Buffer) -> tuple[Block, Buffer, Buffer]:
        """One level's statements, its exclusive prefixes, and its totals."""
        op, layout = self.op, self.layouts[terms]
        in_registers = _lowest(layout.registers, op.axis)
        lowest = in_registers or _lowest(layout.threads, op.axis)
        assert lowest is not None
        digit, weight = lowest
        in_warp = WARP % weight == 0 and layout.thread_count % WARP == 0
        lanes = math.gcd(digit.extent, WARP // weight) if in_warp and not in_registers else 1
        extent = lanes if lanes > 1 else digit.extent
        prefixes, totals = self.fragment("before", layout), self.fragment("totals", _of_totals(layout, op.axis, extent))
        if not in_registers and lanes == 1:
            return self.through_shared_memory(terms, prefixes, totals, extent), prefixes, totals
        kind, regions = ThreadScan if in_registers else LaneScan, (Region.whole(prefixes), Region.whole(terms))
        step = kind(*regions, op.axis, op.op, op.reverse, totals=totals, weight=weight, extent=extent, span=op.span)
        return (step,), prefixes, totals

    def through_shared_memory(self, terms: Buffer, prefixes: Buffer, totals: Buffer, extent: int) -> Block:
        op, other = self.op, counter("other", extent)
        shared = replace(terms, name=f"{self.tile.name}_shared", scope="shared")

        def combining(into: Buffer, term: Callable[[Sequence[Expr]], Expr]) -> Stmt:
            def body(position: Sequence[Expr]) -> Block:
                step = Store(into, tuple(position), binary(op.op, into[position], term(position)))
                return Store(into, tuple(position), self.nothing), For(other, const(extent), (step,), extent <= WARP)

            return spread_over(self.layouts[into], body, op.span)

        def member(position: Sequence[Expr], group: Expr) -> Expr:
            return shared[self.at(position, group * extent + other)]

        def earlier(position: Sequence[Expr]) -> Expr:
            group, own = position[op.axis] // extent, position[op.axis] % extent
            return select(other > own if op.reverse else other < own, member(position, group), self.nothing)

        publish = spread_over(self.layouts[terms], lambda at: (Store(shared, tuple(at), terms[at]),), op.span)
        is_last = totals.sizes[op.axis] == 1  # Nothing reads the last level's totals.
        sums = () if is_last else (combining(totals, lambda at: member(at, at[op.axis])),)
        return publish, combining(prefixes, earlier), *sums

    def run(self) -> Block:
        op, tile, home = self.op, self.tile, self.layouts[self.tile]
        padded = replace(home, shape=home.padded_shape)
        terms = self.fragment("terms", padded)

        def pad(position: Sequence[Expr]) -> Block:
            exists = simplify(all_of(index < size for index, size in zip(position, home.shape, strict=True)))
            return (Store(terms, tuple(position), select(exists, tile[position], self.nothing)),)

        block: list[Stmt] = [spread_over(padded, pad, op.span)]
        levels = []
        while terms.sizes[op.axis] > 1:
            statements, prefixes, terms = self.level(terms)
            block += statements
            levels.append(prefixes)

        def finish(position: Sequence[Expr]) -> Block:
            units = ((each, padded.shape[op.axis] // each.sizes[op.axis]) for each in reversed(levels))
            parts: list[Expr] = [each[self.at(position, position[op.axis] // unit)] for each, unit in units]
            return (Store(tile, tuple(position), reduce(partial(binary, op.op), [*parts, tile[position]])),)

        return *block, spread_over(home, finish, op.span)


def split_scans(kernel: Kernel, layouts: Layouts) -> Kernel:
    """Needs scans of whole fragments, in place. Every holder of an element combines in the same order."""

    def split(op: Stmt) -> Stmt | Block:
        return _Levels(op, layouts).run() if isinstance(op, Scan) else op

    return replace(kernel, body=rewrite(kernel.body, split))
