"""Layouts for tiles that no tensor-core instruction constrains. One exists for every shape and thread count."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

from tilewright.layouts.registers import Digit, Layout


def factorisations(number: int, parts: int) -> Iterator[tuple[int, ...]]:
    """Every way to write `number` as an ordered product of `parts` factors."""
    if parts == 1:
        yield (number,)
        return
    for factor in range(1, number + 1):
        if number % factor == 0:
            yield from ((factor, *rest) for rest in factorisations(number // factor, parts - 1))


def _blocked(shape: tuple[int, ...], order: Sequence[int], vector: int, threads: Sequence[int]) -> Layout:
    """`threads[n]` threads lie along axis `order[n]`, and `threads[-1]` are replicas."""
    thread_digits, register_digits = [], [Digit(vector, order[0], 1)]
    for axis, count in zip(order, threads, strict=False):
        stride = vector if axis == order[0] else 1
        thread_digits.append(Digit(count, axis, stride))
        register_digits.append(Digit(-(-shape[axis] // (count * stride)), axis, count * stride))
    return Layout(shape, (*thread_digits, Digit(threads[-1])), tuple(register_digits))


@lru_cache(maxsize=1024)
def coalesced(
    shape: tuple[int, ...], threads: int, fast_axis: int = -1, element_bytes: int = 4, widest: int = 16
) -> Layout:
    """The layout that is cheapest to move to and from memory that is contiguous along `fast_axis`.

    One access moves at most `widest` elements.
    """
    if not shape:
        return Layout((), (Digit(threads),), ())
    fast_axis %= len(shape)
    order = [fast_axis, *(axis for axis in reversed(range(len(shape))) if axis != fast_axis and shape[axis] > 1)]
    width = shape[fast_axis]

    def cost(choice: tuple[int, tuple[int, ...]]) -> tuple[float, ...]:
        vector, counts = choice
        steps = (counts[0] * vector, *counts[1:])
        rounds = math.prod(-(-shape[axis] // step) for axis, step in zip(order, steps, strict=False))
        scatter = max(1, min(128, width * element_bytes) / (steps[0] * element_bytes))
        held = rounds * vector * threads // counts[-1]
        # On a tie: the least padding, then rows that lie within one warp, so that shuffles can reduce them,
        # and then threads along the inner axes, which are the longer ones as a rule.
        return rounds * (scatter + vector / 4), held, abs(math.log2(counts[0] / 32)), *(-count for count in counts)

    vectors = [n for n in (16, 8, 4, 2) if n <= min(widest, 16 // element_bytes) and width % n == 0] + [1]
    choices = ((vector, counts) for counts in factorisations(threads, len(order) + 1) for vector in vectors)
    return _blocked(shape, order, *min(choices, key=cost))


@lru_cache(maxsize=1024)
def for_outer_products(shape: tuple[int, int], threads: int) -> Layout:
    """An accumulator for scalar FMAs: each thread's part is near square, so that it loads few operands."""

    def cost(choice: tuple[int, tuple[int, ...]]) -> tuple[int, int]:
        vector, (across, down, _) = choice
        rows, chunks = -(-shape[0] // down), -(-shape[1] // (across * vector))
        return rows * chunks * vector + 2 * (rows + chunks), -across

    vectors = [vector for vector in (4, 2, 1) if shape[1] % vector == 0]
    choices = ((vector, counts) for counts in factorisations(threads, 3) for vector in vectors)
    return _blocked(shape, (1, 0), *min(choices, key=cost))
