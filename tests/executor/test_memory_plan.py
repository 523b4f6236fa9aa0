"""Blocks that live together never overlap, at any sizes."""

import random
from itertools import pairwise

import pytest

from tilewright.executor.executable import Block
from tilewright.executor.memory_plan import MemoryPlan, pack


@pytest.mark.parametrize("seed", range(3))
def test_stacks_hold_at_any_sizes_and_are_tight_at_their_own(seed):
    draw = random.Random(seed)
    lives = {Block("", 0): range(start := draw.randrange(400), start + draw.randint(1, 150)) for _ in range(300)}
    sizes = {block: draw.randrange(12) for block in lives}
    plan = MemoryPlan(lives, sizes)
    for number, most in enumerate((5000, 5000, 50, 500_000, 5000)):
        values = [draw.randint(1, most) * (number == 0 or draw.random() < 0.8) for _ in range(12)]
        offsets, total = plan.at(values)
        room = {block: values[size] for block, size in sizes.items()}
        for time in range(0, 550, 3):
            live = sorted((offset, room[x]) for x, offset in zip(sizes, offsets, strict=True) if time in lives[x])
            assert all(a + size <= b for (a, size), (b, _) in pairwise([*live, (total, 0)]))
        assert number not in (0, 3) or total == pack(lives, room).bytes < sum(room.values()) / 2
