"""A random generator for each thread: Philox4x32-10, with a state that its draws advance."""

import math
from typing import Any, NamedTuple

from tilewright.ir.dtypes import FLOAT32, FLOAT64, UINT64
from tilewright.ir.expr import const
from tilewright.language.core.trace import current, error, launch
from tilewright.language.ops.scalars import philox
from tilewright.language.ops.thread_index import get_block_binding, get_thread_binding, get_thread_extent
from tilewright.language.types.declarations import alloc_var
from tilewright.language.types.tiles import Variable, snapshot
from tilewright.language.types.values import Value, call, integer

_GENERATORS = ("curandStatePhilox4_32_10_t", "curandStateMRG32k3a_t", "curandStateXORWOW_t")


class _State(NamedTuple):
    seed: Variable
    subsequence: Variable
    draws: Variable


def rng_init(seed: Any, seq: Any = None, off: Any = 0, generator: str = _GENERATORS[0]) -> None:
    """Starts the thread at draw `off` of subsequence `seq`, by default its index along x. Every generator is Philox."""
    kernel = launch("T.rng_init")
    if generator not in _GENERATORS:
        raise error(f"there is no generator {generator!r}", note=f"the generators are {', '.join(_GENERATORS)}")
    if kernel.generator is None:
        kernel.generator = _State(*(alloc_var(UINT64) for _ in _State._fields))
        for name, variable in kernel.generator._asdict().items():
            current().christen(variable.buffer, f"rng_{name}")
    if seq is None:
        seq = get_block_binding().astype(UINT64) * get_thread_extent() + get_thread_binding().astype(UINT64)
    for variable, value in zip(kernel.generator, (seed, seq, off), strict=True):
        variable.store(Value(integer(value, "an argument of T.rng_init")))


def rng_rand() -> Value:
    """The thread's next uint32."""
    state: _State | None = launch("T.rng_rand").generator
    if state is None:
        raise error("a random number is drawn before T.rng_init")
    seed, subsequence, draws = (Value(each.expr) for each in state)
    word: Value = snapshot(philox(seed, draws >> 2, subsequence, draws & 3))
    state.draws.store(draws + 1)
    return word


def _uniform(bit: int) -> Value:
    """In (0, 1]."""
    bits = rng_rand() if bit == 32 else rng_rand().astype(UINT64) ^ rng_rand().astype(UINT64) << 21
    found: Value = (bits.astype(f"float{bit}") + 0.5) * (2.0**-32 if bit == 32 else 2.0**-53)
    return found


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Value:
    """A float of so many bits: "uniform" in (0, 1], or standard "normal", by Box and Muller's method."""
    if bit not in (32, 64) or dist not in ("uniform", "normal"):
        raise error(f'T.rng_rand_float takes 32 or 64 bits, and "uniform" or "normal", not {bit!r} and {dist!r}')
    if dist == "uniform":
        return _uniform(bit)
    radius, turn = call("sqrt", call("log", _uniform(bit)) * -2.0), const(math.tau, FLOAT32 if bit == 32 else FLOAT64)
    return radius * call("cos", _uniform(bit) * Value(turn))


GENERATOR = {each.__name__: each for each in (rng_init, rng_rand, rng_rand_float)}
