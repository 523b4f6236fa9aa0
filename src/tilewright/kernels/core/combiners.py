"""Combiners: what a reduction computes, as data.

The state of a reduction is a tuple of fields. Each field of a merged state is a plain sum, product, max or min of what
the parts contribute, given the merged fields before it. That one rule says how a thread merges a few states, how a
block reduces a tile with the language's scalar reductions, and how a later kernel finishes an earlier one's states.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

import tilewright.language as T
from tilewright.kernels.core.launch import Traced, dtype_name

State: TypeAlias = Sequence[Traced]
CombinerName: TypeAlias = Literal[
    "sum", "prod", "max", "min", "amax", "amin", "argmax", "argmin", "welford", "online_softmax"
]


@dataclass(frozen=True)
class Field:
    """`finish(op over the parts of contribution(part, merged), merged)`, where `merged` holds the earlier fields.

    Without a `contribution`, a part contributes its own field. A NaN loses in "max" and "min" unless it `propagates`.
    """

    name: str
    op: Literal["sum", "prod", "max", "min"]
    contribution: Callable[[State, State], Traced] | None = None
    finish: Callable[[Traced, State], Traced] | None = None
    propagates: bool = False

    def identity(self, dtype: str) -> Traced:
        if self.op in ("sum", "prod"):
            return T.dtype(dtype)(int(self.op == "prod"))
        if "float" in dtype:
            return T.dtype(dtype)(math.inf if self.op == "min" else -math.inf)
        return T.max_value(dtype) if self.op == "min" else T.min_value(dtype)

    def combine(self, a: Traced, b: Traced) -> Traced:
        if self.propagates and "float" in b.dtype:
            return T.if_then_else((a > b if self.op == "max" else a < b) | T.isnan(a), a, b)
        return {"sum": operator.add, "prod": operator.mul, "max": T.max, "min": T.min}[self.op](a, b)


@dataclass(frozen=True)
class Combiner:
    """`start(*terms)` is the state of one element. The terms are its value and, if `is_indexed`, its position."""

    fields: tuple[Field, ...]
    start: Callable[..., State] = lambda *terms: terms
    is_indexed: bool = False
    pivoted: "Pivoted | None" = None

    def dtypes(self, value: str, position: str = "int32") -> tuple[str, ...]:
        return tuple(position if field.name == "index" else value for field in self.fields)

    def identity(self, dtypes: Sequence[str]) -> State:
        """The state of no elements."""
        return [field.identity(dtype) for field, dtype in zip(self.fields, dtypes, strict=True)]

    def masked(self, exists: Traced, state: State, dtypes: Sequence[str]) -> State:
        pairs = zip(state, self.identity(dtypes), dtypes, strict=True)
        return [T.if_then_else(exists, T.cast(own, dtype), nothing) for own, nothing, dtype in pairs]

    def clear(self, fragments: Sequence[Traced]) -> None:
        for field, fragment in zip(self.fields, fragments, strict=True):
            T.fill(fragment, field.identity(fragment.dtype))

    @T.macro
    def merge(self, parts: Sequence[State]) -> State:
        """Merging several parts at once saves work: online softmax then rescales its sum once for all of them."""
        merged: list[Traced] = []
        parts = [named(part) for part in parts] if any(field.contribution for field in self.fields) else parts
        for k, field in enumerate(self.fields):
            terms = [field.contribution(part, merged) if field.contribution else part[k] for part in parts]
            total = terms[0]
            for term in terms[1:]:
                total = field.combine(total, term)
            value = field.finish(total, merged) if field.finish else total
            merged.append(value)
        return merged

    def extended(self, state: State, elements: Sequence[tuple[Traced, State]], dtypes: Sequence[str]) -> State:
        """`state` with some more elements, each given as whether it exists, and its terms."""
        if self.pivoted:
            return self.pivoted.extend(state, [(exists, value) for exists, [value] in elements])
        return self.merge([state, *(self.masked(exists, self.start(*terms), dtypes) for exists, terms in elements)])

    @T.macro
    def reduce(self, states: Sequence[Traced], into: Sequence[Traced], dim: int, known: int = 0) -> None:
        """Merges the states in 2-D fragments along `dim`. The first `known` fields of the result are set already."""
        for k, field in list(enumerate(self.fields))[known:]:
            terms = T.alloc_fragment(states[k].shape, states[k].dtype) if field.contribution else states[k]
            if field.contribution:
                for i, j in T.Parallel(*terms.shape):
                    merged = [each[i if dim else j] for each in into[:k]]
                    terms[i, j] = field.contribution([each[i, j] for each in states], merged)
            T.reduce(terms, into[k], field.op, dim, nan_propagate=field.propagates)
            if field.finish:
                for i in T.Parallel(*into[k].shape):
                    into[k][i] = field.finish(into[k][i], [each[i] for each in into[:k]])


@dataclass(frozen=True)
class Pivoted:
    """A cheaper way to take in many single elements: plain `sums` over their distances from any one of them.

    A distance of 0 adds nothing. `restore(sums, pivot, count)` is the combiner's own state. `extend(state, elements)`
    takes the pivot from a state that it adds to.
    """

    sums: Combiner
    restore: Callable[[State, Traced, Traced], State]
    extend: Callable[[State, Sequence[tuple[Traced, Traced]]], State]


@T.macro
def named(state: State) -> State:
    """A state that is evaluated here, and not again for each field that reads it."""
    values = []
    for value in state:
        values.append(value)
    return values


def assign(fields: Sequence[Traced], index: Traced, state: State) -> None:
    """Stores a state in buffers that each hold one field."""
    for field, value in zip(fields, state, strict=True):
        field[index] = value


def _is_nan(value: Traced) -> Traced:
    return T.isnan(value) if "float" in value.dtype else T.cast(False, "bool")


def _index_if_best(part: State, merged: State) -> Traced:
    """As in PyTorch, the first NaN wins, or else the first extreme."""
    (value, index), best = part, merged[0]
    return T.if_then_else((value == best) | _is_nan(value), index, T.max_value(index.dtype))


def _squares_about_the_mean(part: State, merged: State) -> Traced:
    count, mean, m2 = part
    distance = mean - merged[1]
    return m2 + count * distance * distance


def _welford_from_distances(sums: State, pivot: Traced, count: Traced) -> State:
    """Distances from an element are small if the variance is, so their squares do not cancel.

    Nor does it take a division to find so small a correction, and `rsqrt` is one instruction.
    """
    offset = sums[0] * T.rsqrt(count * count)
    m2 = sums[1] - offset * sums[0]
    return count, pivot + offset, T.if_then_else(m2 < 0.0, 0.0, m2)


@T.macro
def _welford_extended(state: State, elements: Sequence[tuple[Traced, Traced]]) -> State:
    """The pivot is the mean so far, from which the earlier elements' distances add up to nothing."""
    count, mean, m2 = state
    (has_first, first), (has_second, second) = elements[0], elements[:2][-1]  # A row may start after the first.
    pivot = T.if_then_else((count == 0.0) & (has_first | has_second), T.if_then_else(has_first, first, second), mean)
    distances = named([T.if_then_else(exists, value - pivot, 0.0) for exists, value in elements])
    total = count + sum(T.cast(exists, count.dtype) for exists, _ in elements)
    sums = named([sum(distances[1:], distances[0]), sum((each * each for each in distances), 0.0)])
    _, new_mean, added = named(_welford_from_distances(sums, pivot, T.max(total, 1.0)))
    return named([total, new_mean, m2 + added])


def _rescaled_sum(part: State, merged: State) -> Traced:
    """While a row has only -inf, its sum is 0 and not NaN."""
    (own_max, own_sum), row_max = part, merged[0]
    return own_sum * T.fast_exp(own_max - T.if_then_else(row_max == -math.inf, 0.0, row_max))


_GREATEST, _LEAST = Field("value", "max", propagates=True), Field("value", "min", propagates=True)
_FIRST_INDEX = Field("index", "min", _index_if_best)

# Chan's parallel form of Welford's algorithm. `m2` is the sum of the squared distances from the mean.
WELFORD = Combiner(
    (
        Field("count", "sum"),
        Field("mean", "sum", lambda part, _: part[0] * part[1], lambda total, merged: total / T.max(merged[0], 1.0)),
        Field("m2", "sum", _squares_about_the_mean),
    ),
    start=lambda value: (1.0, value, 0.0),
    pivoted=Pivoted(
        Combiner(
            (Field("distances", "sum"), Field("squares", "sum")), lambda distance: (distance, distance * distance)
        ),
        _welford_from_distances,
        _welford_extended,
    ),
)

COMBINERS: dict[CombinerName, Combiner] = {
    "sum": Combiner((Field("value", "sum"),)),
    "prod": Combiner((Field("value", "prod"),)),
    "max": Combiner((Field("value", "max"),)),
    "min": Combiner((Field("value", "min"),)),
    "amax": Combiner((_GREATEST,)),
    "amin": Combiner((_LEAST,)),
    "argmax": Combiner((_GREATEST, _FIRST_INDEX), is_indexed=True),
    "argmin": Combiner((_LEAST, _FIRST_INDEX), is_indexed=True),
    "welford": WELFORD,
    "online_softmax": Combiner(
        (Field("row_max", "max"), Field("row_sum", "sum", _rescaled_sum)), start=lambda value: (value, 1.0)
    ),
}


@dataclass(frozen=True)
class Statistic:
    """`function` of a point, reduced over a row. An indexed combiner also needs its `position`, of type `index`.

    A point's `values` are the fields of all the row's statistics, of which these may read those of a lower `round`.
    """

    name: CombinerName
    function: Callable[[Traced], Traced]
    round: int = 0
    dtype: torch.dtype = torch.float32
    position: Callable[[Traced], Traced] | None = None
    index: torch.dtype = torch.int32

    @property
    def combiner(self) -> Combiner:
        return COMBINERS[self.name]

    @property
    def dtypes(self) -> tuple[str, ...]:
        return self.combiner.dtypes(dtype_name(self.dtype), dtype_name(self.index))

    def state(self, point: Traced, exists: Traced) -> State:
        """That of the element at `point`, or of no element."""
        return self.combiner.masked(exists, self.combiner.start(*self.terms(point)), self.dtypes)

    def terms(self, point: Traced) -> State:
        """They are evaluated before any mask, so that what a row's elements share is computed once."""
        return named([term(point) for term in (self.function, self.position) if term])

    def fragments(self, shape: Sequence[int]) -> list[Traced]:
        return [T.alloc_fragment(shape, dtype) for dtype in self.dtypes]
