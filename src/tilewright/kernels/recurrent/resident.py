"""A recurrent layer whose weights fit in an SM's registers. A block takes one row of the batch through all steps.

No block waits for another, which makes a step several times quicker. The weights stay in registers: as an operand of
the tensor cores, or in float32 as one row for each thread.
"""

import math
from functools import reduce
from operator import add

import tilewright.language as T
from tilewright.ir.size import ceil_div, constant, round_up
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.core.view import View
from tilewright.kernels.recurrent.cells import CELLS, Kind

MOST_BYTES, LONGEST_FLOAT32_ROW = 128 << 10, 128  # Of weights.
STEPS_AHEAD, PARTIAL_SUMS = 4, 4
MMA_M, MMA_N, MMA_K, WARPGROUPS = 64, 8, 16, 2


class _OnTensorCores:
    """The hidden state is the first row of B."""

    def __init__(self, rows: int, width: int, dtype: str) -> None:
        height, depth = self.shape(rows, width)
        self.weights, self.state = T.alloc_fragment((height, depth), dtype), T.alloc_shared((MMA_N, depth), dtype)
        self.totals = T.alloc_fragment((height, MMA_N), "float32")

    @staticmethod
    def shape(rows: int, width: int) -> tuple[int, int]:
        return round_up(rows, MMA_M * min(ceil_div(rows, MMA_M), WARPGROUPS)), round_up(width, MMA_K)

    @staticmethod
    def threads(rows: int) -> int:
        return 128 * min(ceil_div(rows, MMA_M), WARPGROUPS)

    @T.macro
    def load(self, weights: Traced, direction: Traced) -> None:
        for i, k in T.Parallel(*self.weights.shape):
            self.weights[i, k] = weights[direction, i, k]

    @T.macro
    def multiply(self, products: Traced) -> None:
        T.gemm(
            self.weights, self.state, self.totals, transpose_B=True, policy=T.GemmWarpPolicy.FullRow, clear_accum=True
        )
        for i, j in T.Parallel(*self.totals.shape):
            if j == 0 and i < products.shape[0]:
                products[i] = self.totals[i, j]


class _ByThreads:
    def __init__(self, rows: int, width: int, dtype: str) -> None:
        self.weights, self.state = T.alloc_fragment((rows, width), dtype), T.alloc_shared((1, width), dtype)
        self.width = width

    @staticmethod
    def shape(rows: int, width: int) -> tuple[int, int]:
        return rows, width

    @staticmethod
    def threads(rows: int) -> int:
        found: int = round_up(rows, 32)
        return found

    @T.macro
    def load(self, weights: Traced, direction: Traced) -> None:
        for i in T.Parallel(self.weights.shape[0]):
            for k in T.unroll(self.width):
                self.weights[i, k] = weights[direction, i, k]

    @T.macro
    def multiply(self, products: Traced) -> None:
        for i in T.Parallel(self.weights.shape[0]):
            terms = [self.weights[i, k] * self.state[0, k] for k in range(self.width)]
            products[i] = reduce(
                add, (reduce(add, terms[k::PARTIAL_SUMS]) for k in range(min(PARTIAL_SUMS, self.width)))
            )


def _multiplier(itemsize: int) -> type[_OnTensorCores | _ByThreads]:
    return _OnTensorCores if itemsize == 2 else _ByThreads


def resident_kernel(types: Params, kind: Kind) -> Traced:
    gates, cell = CELLS[kind]

    @T.prim_func
    def resident_recurrent(*params: list(types)) -> None:  # type: ignore[valid-type]
        inputs, weights, biases, hidden, first, states, carried = params
        (length, batch, directions, _), (_, rows, width) = inputs.shape, map(int, weights.shape)
        multiplier = _multiplier(T.dtype(weights.dtype).bytes)
        with T.Kernel(batch, directions, threads=multiplier.threads(rows)) as (row, direction):
            gemv = multiplier(rows, width, weights.dtype)
            given, products = T.alloc_shared((rows,), inputs.dtype), T.alloc_shared((rows,), "float32")
            kept, *bias = (T.alloc_fragment((width,), "float32") for _ in range(1 + gates))
            gemv.load(weights, direction)
            for i, j in T.Parallel(*gemv.state.shape):
                gemv.state[i, j] = T.if_then_else(i == 0, hidden[direction, row, j], 0)
            for j in T.Parallel(width):
                kept[j], states[direction, 0, row, j] = first[direction, row, j], hidden[direction, row, j]
                for gate in range(gates):
                    bias[gate][j] = biases[direction, gate * width + j]
            for step in T.Pipelined(length, num_stages=STEPS_AHEAD):
                T.copy(inputs[step + direction * (length - 1 - 2 * step), row, direction, :], given)
                gemv.multiply(products)
                for j in T.Parallel(width):
                    from_inputs = [T.cast(given[gate * width + j], "float32") for gate in range(gates)]
                    from_hidden = [products[gate * width + j] + bias[gate][j] for gate in range(gates)]
                    state, kept[j] = cell(from_inputs, from_hidden, kept[j])
                    gemv.state[0, j], states[direction, step + 1, row, j] = state, state
            for j in T.Parallel(width):
                carried[direction, row, j] = kept[j]

    return resident_recurrent


def is_resident(weights: View, machine: Machine) -> bool:
    _, rows, width = map(constant, weights.shape)
    fits = math.prod(_multiplier(weights.itemsize).shape(rows, width)) * weights.itemsize <= MOST_BYTES
    return fits and (weights.itemsize == 2 or width <= LONGEST_FLOAT32_ROW) and not machine.is_cpu


def emit_resident(queue: Queue, arguments: Arguments, kind: Kind) -> None:
    queue.launch(resident_kernel, Signature(*arguments.operands, *arguments.outputs), kind)
