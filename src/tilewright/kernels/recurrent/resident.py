"""A small recurrent layer, whose weights fit in one SM. A block takes one row of the batch through all the steps.

No block waits for another, which makes a step several times quicker. A thread has one row of the weights, in registers
if they hold it.
"""

from collections.abc import Sequence

import tilewright.language as T
from tilewright.ir.size import constant, round_up
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.core.view import View
from tilewright.kernels.recurrent.cells import CELLS, Kind

MOST_THREADS, SPARE_BYTES = 768, 32 << 10
MOST_IN_REGISTERS, LONGEST_IN_REGISTERS = 32 << 10, 160  # Weights: of a block, and of a thread.
STEPS_AHEAD, PARTIAL_SUMS = 4, 4


def resident_kernel(types: Params, kind: Kind) -> Traced:
    gates, cell = CELLS[kind]

    @T.prim_func
    def resident_recurrent(*params: list(types)) -> None:  # type: ignore[valid-type]
        inputs, weights, biases, hidden, first, states, carried = params
        (length, batch, directions, rows), width = inputs.shape, int(states.shape[3])
        lanes = 16 // T.dtype(weights.dtype).bytes
        chunks, in_registers = (
            -(-width // lanes),
            gates * width * width <= MOST_IN_REGISTERS and width <= LONGEST_IN_REGISTERS,
        )
        with T.Kernel(batch, directions, threads=round_up(gates * width, 32)) as (row, direction):
            if in_registers:
                own = T.alloc_fragment((chunks, rows, lanes), "float32")
            else:
                own = T.alloc_shared((chunks, rows, lanes), weights.dtype)
            state, kept = T.alloc_shared((chunks * lanes,), "float32"), T.alloc_shared((width,), "float32")
            given, products = T.alloc_shared((rows,), inputs.dtype), T.alloc_shared((rows,), "float32")
            bias = T.alloc_fragment((rows,), "float32")
            for i in T.Parallel(rows):
                bias[i] = biases[direction, i]
                for chunk in T.unroll(chunks):
                    for lane in T.unroll(lanes):
                        own[chunk, i, lane] = weights[direction, i, chunk * lanes + lane]
            for j in T.Parallel(chunks * lanes):
                state[j] = hidden[direction, row, j]
            for j in T.Parallel(width):
                kept[j] = first[direction, row, j]
                states[direction, 0, row, j] = hidden[direction, row, j]
            for step in T.Pipelined(length, num_stages=STEPS_AHEAD):
                T.copy(inputs[step + direction * (length - 1 - 2 * step), row, direction, :], given)
                for i in T.Parallel(rows):
                    products[i] = bias[i] + _dot([own[k // lanes, i, k % lanes] for k in range(width)], state)
                for j in T.Parallel(width):
                    from_inputs = [T.cast(given[gate * width + j], "float32") for gate in range(gates)]
                    state[j], kept[j] = cell(
                        from_inputs, [products[gate * width + j] for gate in range(gates)], kept[j]
                    )
                    states[direction, step + 1, row, j] = state[j]
            for j in T.Parallel(width):
                carried[direction, row, j] = kept[j]

    return resident_recurrent


def _dot(weights: Sequence[Traced], state: Traced) -> Traced:
    terms = [T.cast(weight, "float32") * state[k] for k, weight in enumerate(weights)]
    return sum(sum(terms[k + PARTIAL_SUMS :: PARTIAL_SUMS], terms[k]) for k in range(min(PARTIAL_SUMS, len(terms))))


def is_resident(weights: View, machine: Machine) -> bool:
    _, rows, width = map(constant, weights.shape)
    fits = rows * round_up(width * weights.itemsize, 16) <= machine.shared_bytes - SPARE_BYTES
    return fits and rows <= MOST_THREADS and not machine.is_cpu


def emit_resident(queue: Queue, arguments: Arguments, kind: Kind) -> None:
    signature = Signature()
    for each in (*arguments.operands, *arguments.outputs):
        signature.tensor(each)
    queue.launch(resident_kernel, signature, kind)
