"""The arithmetic of one step of a recurrent layer."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import tilewright.language as T
from tilewright.kernels.core.launch import Params, Traced

Kind: TypeAlias = Literal["lstm", "gru", "tanh", "relu"]
# A cell is given each gate's part from the input and its part from the hidden state, and the state that it carries.
# It gives the new hidden state, and what to carry.
Cell: TypeAlias = Callable[[Params, Params, Traced], tuple[Traced, Traced]]


def _lstm(inputs: Params, hidden: Params, cell: Traced) -> tuple[Traced, Traced]:
    admit, keep, candidate, emit = (x + h for x, h in zip(inputs, hidden, strict=True))
    cell = T.sigmoid(keep) * cell + T.sigmoid(admit) * T.tanh(candidate)
    return T.sigmoid(emit) * T.tanh(cell), cell


def _gru(inputs: Params, hidden: Params, state: Traced) -> tuple[Traced, Traced]:
    reset, keep = (T.sigmoid(inputs[k] + hidden[k]) for k in (0, 1))
    candidate = T.tanh(inputs[2] + reset * hidden[2])
    return (candidate + keep * (state - candidate),) * 2


CELLS: dict[Kind, tuple[int, Cell]] = {
    "lstm": (4, _lstm),
    "gru": (3, _gru),
    "tanh": (1, lambda x, h, _: (T.tanh(x[0] + h[0]),) * 2),
    "relu": (1, lambda x, h, _: (T.if_then_else(x[0] + h[0] < 0, 0, x[0] + h[0]),) * 2),
}
