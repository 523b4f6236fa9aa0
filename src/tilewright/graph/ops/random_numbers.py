"""Random numbers as maps: an element is a function of its position and of a state that PyTorch's generator gives.

Positions are dealt out to Philox's counters as PyTorch's CUDA kernels do it, so a GPU gives their very numbers.
"""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, Operand, rounded
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import ExternCall, Fake, Value
from tilewright.graph.ops.registry import expect, expect_shape, lowers, require
from tilewright.ir.dtypes import FLOAT32, INT64, UINT32, UINT64
from tilewright.ir.expr import ZERO, Expr, all_of, as_expr, call, cast, const, equal, select
from tilewright.ir.locks import fork_safe
from tilewright.ir.size import Size, ceil_div
from tilewright.kernels.core.view import memory_order

WORDS = 4  # Of 32 bits, for each counter. The generator's offset counts them.
KEY, COUNTER, STATE_WIDTH = 0, 2, 4  # The places in a state, each of which starts at a multiple of 16 bytes.
WIDE_RANGE = 2**28  # An integer of this range or more is made from two words.
_GENERATOR_LOCK = fork_safe(threading.Lock())


@dataclass(frozen=True)
class Reservation:
    """Advances the device's default generator by so many counters for each draw, and gives the draws' states.

    The CPU's generator is no Philox, and during a capture only PyTorch's own kernels can read a GPU's. There the
    states are themselves drawn.
    """

    device: torch.device

    def __call__(self, *counters: int) -> list[Tensor]:
        if self.device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return [torch.randint(2**62, (len(counters), STATE_WIDTH), device=self.device)]
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        with _GENERATOR_LOCK:
            *starts, end = accumulate(counters, initial=generator.get_offset() // WORDS)
            generator.set_offset(end * WORDS)
        key = (generator.initial_seed() + 2**63) % 2**64 - 2**63
        states = torch.tensor([(key, 0, start, 0) for start in starts], device="cpu", pin_memory=True)
        return [states.to(self.device, non_blocking=True)]


def reserve(device: torch.device, counters: Sequence[Size]) -> ExternCall:
    states = Value.new("random state", (len(counters), STATE_WIDTH), torch.int64)
    return ExternCall("random state", Reservation(device), (), (states,), effect="draws", sizes=tuple(counters))


class _Draw:
    """The words for the elements of `result`, which count in the order of its memory.

    Each thread of a full GPU has a subsequence of its own. A counter serves `per_counter` elements, which are a whole
    grid of threads apart, or else are `neighbours`. A kernel then runs Philox once for all of those.
    """

    def __init__(
        self, g: Builder, result: Fake, generator: object, per_counter: int = WORDS, *, neighbours: bool = False
    ) -> None:
        machine = g.machine
        require(generator is None, "it has a generator of its own")
        require(result.device.type == machine.device.type, "it draws from another device's generator")
        require(result.dtype != torch.float64, "its dtype is torch.float64")
        self.g, self.shape, self.per_counter, self.neighbours = g, result.shape, per_counter, neighbours
        self.order = memory_order(result.strides)
        threads = 1 if machine.is_cpu else machine.sms * machine.chip.threads_per_sm
        self.threads: int | None = threads
        self.counters: Size = ceil_div(result.numel(), threads * per_counter)

    def map(self, dtype: torch.dtype, element: Callable[[Index], Expr]) -> Value:
        g = self.g
        g.graph.nodes.append(node := reserve(g.machine.device, [self.counters]))
        [self.state] = node.outputs
        return g.map(self.shape, dtype, element)

    def place(self, index: Index) -> tuple[Expr, Expr, Expr]:
        """An element's counter, its subsequence, and which of that counter's elements it is."""
        position = indexing.offset([index[axis] for axis in self.order], [self.shape[axis] for axis in self.order])
        if self.threads is None:
            return ZERO, position // self.per_counter, position % self.per_counter
        thread, member = (
            (position // self.per_counter, position) if self.neighbours else (position, position // self.threads)
        )
        return position // (self.threads * self.per_counter), thread % self.threads, member % self.per_counter

    def word(self, counter: Expr, subsequence: Expr, word: Expr) -> Expr:
        key, start = (self.g.read(self.state, (ZERO, as_expr(field))) for field in (KEY, COUNTER))
        operands = key, start + cast(counter, INT64), subsequence, word
        return cast(call("philox", *(cast(each, UINT64) for each in operands)), UINT32)

    def uniform(self, *place: Expr) -> Expr:
        """Above 0, and up to 1."""
        return cast(self.word(*place), FLOAT32) * 2.0**-32 + 2.0**-33

    def is_under(self, index: Index, probability: float) -> Expr:
        return const(True) if probability == 1 else self.uniform(*self.place(index)) < probability

    def normal(self, index: Index) -> Expr:
        """By the Box-Muller transform, which makes two numbers of two words."""
        counter, subsequence, member = self.place(index)
        radius, turn = (self.uniform(counter, subsequence, member // 2 * 2 + k) for k in range(2))
        # The second takes the cosine, which is the sine a quarter of a turn on.
        return call("sqrt", call("log", radius) * -2.0) * _sine(turn + cast(member % 2, FLOAT32) * 0.25)


def _sine(turn: Expr) -> Expr:
    """Of 0 to 1.25 turns, by its Taylor series. Unlike `sin` it vectorises, and needs no path for large angles."""
    angle = (call("abs", call("abs", turn - 0.25) - 0.5) - 0.25) * (2 * math.pi)  # Within a right angle of 0.
    series: Expr = const(0.0)
    for power in range(11, 0, -2):
        series = const(1 / math.factorial(power)) - series * (angle * angle)
    return series * angle


def _dropout_draw(g: Builder, result: Fake, generator: object) -> _Draw:
    """Its mask ignores strides, which may differ under `no_grad`, where a checkpoint first runs its layer."""
    return _Draw(g, replace(result, strides=indexing.dense_strides(result.shape)), generator, neighbours=True)


# ---- Distributions ----


@lowers("uniform")
def uniform(
    g: Builder, result: Fake, x: Value | None, low: float = 0, high: float = 1, generator: object = None
) -> Value:
    largest = torch.finfo(result.dtype).max if result.is_floating_point() else -1
    expect(-largest <= low <= high <= largest and high - low <= largest)
    draw, ends = _Draw(g, result, generator), torch.tensor([low, high], dtype=result.dtype, device="cpu")
    (start, end), span = ends.tolist(), ends.diff().item()

    def element(index: Index) -> Expr:
        value = rounded(draw.uniform(*draw.place(index)) * span + start, result.dtype)
        return select(equal(value, const(end, FLOAT32)), start, value)

    return draw.map(result.dtype, element)


@lowers("rand", "rand_like")
def rand(
    g: Builder, result: Fake, like: Value | Sequence[Size], generator: object = None, dtype: object = None
) -> Value:
    return uniform(g, result, None, generator=generator)


@lowers("normal.default", "normal_functional")
def normal(g: Builder, result: Fake, x: object, mean: Operand = 0, std: Operand = 1, generator: object = None) -> Value:
    expect(result.is_floating_point() and (isinstance(std, Value) or std >= 0))
    draw = _Draw(g, result, generator)
    if isinstance(std, Value):
        g.check(std.sizes, lambda i: g.element(std, i, FLOAT32) >= 0, "`normal` needs a std of at least 0")
    return draw.map(result.dtype, lambda i: draw.normal(i) * g.element(std, i, FLOAT32) + g.element(mean, i, FLOAT32))


@lowers("normal")
def new_normal(
    g: Builder,
    result: Fake,
    mean: Operand,
    std: Operand = 1,
    size: Sequence[Size] = (),
    generator: object = None,
    dtype: object = None,
) -> Value:
    return normal(g, result, None, mean, std, generator)


@lowers("randn", "randn_like")
def randn(
    g: Builder, result: Fake, like: Value | Sequence[Size], generator: object = None, dtype: object = None
) -> Value:
    return normal(g, result, None, generator=generator)


def integers(g: Builder, result: Fake, low: object, high: object, generator: object = None) -> Value:
    """From `low`, and under `high`."""
    require(isinstance(low, int) and isinstance(high, int), "its range is no constant")
    assert isinstance(low, int) and isinstance(high, int)
    if result.is_floating_point():
        most = round(2 / torch.finfo(result.dtype).eps)
        least = -most
    else:
        least, most = (
            (0, 1) if result.dtype == torch.bool else (torch.iinfo(result.dtype).min, torch.iinfo(result.dtype).max)
        )
    expect(least <= low < high <= most + 1)
    is_wide = high - low >= WIDE_RANGE
    draw = _Draw(g, result, generator, WORDS // 2 if is_wide else WORDS)

    def element(index: Index) -> Expr:
        counter, subsequence, member = draw.place(index)
        if is_wide:
            upper, lower = (cast(draw.word(counter, subsequence, member * 2 + k), UINT64) for k in range(2))
            bits = upper * const(2**32, UINT64) + lower
        else:
            bits = draw.word(counter, subsequence, member)
        return cast(bits % const(high - low, bits.dtype), INT64) + const(low, INT64)

    return draw.map(result.dtype, element)


@lowers("randint")
def randint(g: Builder, result: Fake, *given: Any, generator: object = None, dtype: object = None) -> Value:
    *_, low, high, _size = 0, *given
    return integers(g, result, low, high, generator)


@lowers("randint_like", "random.from", "random.to")
def randint_like(
    g: Builder, result: Fake, like: Value, *given: Any, generator: object = None, dtype: object = None
) -> Value:
    *_, low, high = 0, *given
    return integers(g, result, low, high, generator)


@lowers("bernoulli.p", "bernoulli.float")
def bernoulli(g: Builder, result: Fake, x: Value, p: float = 0.5, generator: object = None) -> Value:
    expect(0 <= p <= 1)
    # PyTorch writes a CPU tensor's dropout with this operator under `no_grad`, and else with `native_dropout`.
    draw = _Draw(g, result, generator) if result.device.type == "cuda" else _dropout_draw(g, result, generator)
    return draw.map(result.dtype, lambda index: draw.is_under(index, p))


@lowers("bernoulli.default", "bernoulli.Tensor")
def bernoulli_of_each(g: Builder, result: Fake, x: Value, p: Value | None = None, generator: object = None) -> Value:
    chances = x if p is None else p
    expect(chances.stored.is_floating_point)
    expect_shape(chances.sizes, result.shape, broadcasts=True)
    draw = _Draw(g, result, generator, neighbours=True)
    draw.threads, draw.counters = None, 3  # PyTorch's kernel has a thread for every four elements.

    def chance(index: Index) -> Expr:
        return cast(g.exact(chances, index), FLOAT32)

    g.check(chances.sizes, lambda i: all_of([chance(i) >= 0, chance(i) <= 1]), "`bernoulli` needs a probability")
    return draw.map(result.dtype, lambda index: draw.uniform(*draw.place(index)) <= chance(index))


# ---- Dropout. Its other forms are composites of this one and of `bernoulli`. ----


@lowers("native_dropout")
def native_dropout(g: Builder, results: Sequence[Fake], x: Value, p: float, train: bool | None) -> list[Value]:
    expect(0 <= p <= 1 and x.stored.is_floating_point)
    if train is False or p == 1 or not x.elements:
        mask = g.map(x.sizes, torch.bool, lambda _: const(train is False))
        return [x if train is False else g.map(x.sizes, x.stored, lambda _: ZERO), mask]
    draw = _dropout_draw(g, results[0], None)
    mask = draw.map(torch.bool, lambda index: draw.is_under(index, 1 - p))
    return [native_dropout_backward(g, results[0], x, mask, 1 / (1 - p)), mask]


@lowers("native_dropout_backward")
def native_dropout_backward(g: Builder, result: Fake, x: Value, mask: Value, scale: float) -> Value:
    """It multiplies, so a NaN that is dropped stays a NaN, as in PyTorch."""
    return g.map(result.shape, result.dtype, lambda i: g.element(x, i) * (g.element(mask, i, x.dtype) * scale))
