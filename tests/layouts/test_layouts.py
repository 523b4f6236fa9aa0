"""Layouts, against enumeration and against the formulas of the PTX ISA."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tilewright.ir.dtypes import FLOAT16
from tilewright.ir.expr import exprs, on_chip
from tilewright.ir.simplify import evaluate
from tilewright.layouts.blocked import coalesced, for_outer_products
from tilewright.layouts.registers import Move
from tilewright.layouts.shared import shared_layout
from tilewright.layouts.tensor_core import WarpGrid, grid_of


def held(layout):
    """For each thread, its elements by register, with None for padding."""
    threads, registers = np.ix_(range(layout.thread_count), range(layout.register_count))
    points = np.stack(layout.element(threads, registers), -1).tolist()
    return [[tuple(at) if all(np.less(at, layout.shape)) else None for at in row] for row in points]


def check_covers(layout):
    rows = held(layout)
    counts = Counter(element for row in rows for element in row if element is not None)
    assert counts == dict.fromkeys(product(*map(range, layout.shape)), layout.replicas)
    assert all(layout.register(at) == n for row in rows for n, at in enumerate(row) if at is not None)
    firsts = [at for thread, row in enumerate(rows) if layout.replica(thread) == 0 for at in row if at is not None]
    assert sorted(firsts) == sorted(counts)


@seed(2)
@settings(max_examples=60, deadline=None, database=None)
@given(st.lists(st.integers(1, 13), min_size=2, max_size=3).map(tuple), st.integers(1, 130), st.sampled_from([1, 2, 8]))
def test_every_shape_and_thread_count_has_a_layout_that_can_be_reduced(shape, threads, element_bytes):
    layout = coalesced(shape, threads, -1, element_bytes)
    assert layout.thread_count == threads
    for each in (layout, layout.without_replicas(), for_outer_products(shape[:2], threads)):
        check_covers(each)
    reduced = layout.without_axis(0)
    check_covers(reduced)
    for whole, rest in zip(held(layout), held(reduced), strict=True):
        assert {at[1:] for at in whole if at} <= set(rest)


@pytest.mark.parametrize("n", [8, 40, 176])
def test_the_accumulator_is_the_one_that_wgmma_writes(n):
    grid = WarpGrid(64, n, 4, 1)
    assert held(grid.accumulator()) == [
        [(t // 32 * 16 + t % 32 // 4 + i // 2 % 2 * 8, i // 4 * 8 + t % 4 * 2 + i % 2) for i in range(n // 2)]
        for t in range(128)
    ]
    assert grid_of(grid.accumulator()) == grid


def test_an_accumulator_is_a_16_bit_a_operand_as_it_stands():
    grid = WarpGrid(256, 80, 8, 1)
    assert grid.a_operand(80, 2) == grid.accumulator() != grid.a_operand(80, 4)


def test_halving_an_index_keeps_each_element_with_its_users():
    layout = WarpGrid(48, 48, 2, 2).accumulator()
    halved = layout.moved([Move(0, 0), Move(1, 1, low=2)], (48, 24))
    check_covers(halved)
    for wide, narrow in zip(held(layout), held(halved), strict=True):
        assert {(at[0], at[1] // 2) for at in wide if at} == set(narrow) - {None}


@pytest.mark.parametrize("columns, span", [(128, 128), (96, 64), (48, 32), (40, 16)])
def test_shared_tiles_are_swizzled_panels(columns, span):
    layout = shared_layout(on_chip("tile", (2, 24, columns), FLOAT16, "shared"), for_wgmma=True)
    for stage, row, column in product(range(2), (0, 1, 7, 13, 23), range(0, columns, 3)):
        plain = (stage * columns * 2 + column * 2 // span * span) * 24 + row * span + column * 2 % span
        assert 2 * evaluate(layout.offset(exprs((stage, row, column))), {}) == plain ^ (plain >> 3 & span - 16)
