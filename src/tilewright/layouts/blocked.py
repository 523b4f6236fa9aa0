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
        scatter = max(1, min(128, min(width, 32 * widest) * element_bytes) / (steps[0] * element_bytes))
        held = rounds * vector * threads // counts[-1]
        # On a tie: the least padding, then rows that lie within one warp, so that shuffles can reduce them,
        # and then threads along the inner axes, which are the longer ones as a rule.
        return rounds * (scatter + vector / 4), held, abs(math.log2(counts[0] / 32)), *(-count for count in counts)

    vectors = [n for n in (16, 8, 4, 2) if n <= min(widest, 16 // element_bytes) and width % n == 0] + [1]
    choices = ((vector, counts) for counts in factorisations(threads, len(order) + 1) for vector in vectors)
    return _blocked(shape, order, *min(choices, key=cost))


@lru_cache(maxsize=1024)
def for_outer_products(shape: tuple[int, int], threads: int, vectors: tuple[int, int] = (1, 4)) -> Layout:
    """An accumulator for FMAs, with runs of up to `vectors` elements along each axis.

    Each thread's part is near square, so that it loads few operands, and so is each warp's, whose lanes share them.
    """

    def cost(counts: tuple[int, ...]) -> tuple[int, int]:
        rows, columns = (-(-size // count) for size, count in zip(shape, counts, strict=False))
        return rows * columns + rows + columns, -counts[1]

    down, across, replicas = min(factorisations(threads, 3), key=cost)
    lanes_across = math.gcd(across, 32 // math.gcd(down, 4))
    thread_digits, register_digits = [], []
    for axis, count in ((1, across), (0, down)):
        own = -(-shape[axis] // count)
        vector = math.gcd(own, vectors[axis])
        thread_digits.append(Digit(count, axis, vector))
        register_digits += [Digit(vector, axis, 1), Digit(own // vector, axis, count * vector)]
    lanes, warps = thread_digits[0].split(lanes_across)
    return Layout(shape, (lanes, thread_digits[1], warps, Digit(replicas)), tuple(register_digits))
