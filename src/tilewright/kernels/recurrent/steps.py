"""All the steps of a recurrent layer in one launch, for a sequence of any length.

A block computes a few hidden units of one step for some rows of the batch. Blocks draw tickets, which go through the
steps in order, and each waits until the previous step of its *chain*, a direction and those rows, is complete. So a
block only ever waits for blocks that have started, and nothing depends on how many of them the GPU holds at once.
"""

from collections.abc import Sequence

import torch

import tilewright.language as T
from tilewright.ir.size import Size, ceil_div, constant, round_up
from tilewright.kernels.core.device import power_of_two
from tilewright.kernels.core.epilogue import Epilogue, Point
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.core.view import View
from tilewright.kernels.elementwise.pointwise import run_copy, run_pointwise
from tilewright.kernels.recurrent.cells import CELLS, Kind

THREADS, TILE_GATES, STAGES = 128, 64, 3
TILE_K_BYTES, WHOLE_K_BYTES = 256, 1024  # A row of the weights that is no longer than the last is fetched in one piece.


def recurrent_kernel(
    types: Params, kind: Kind, sizes: Sequence[SizeParam], rows: int, depth: int, is_cpu: bool
) -> Traced:
    """`sizes` are the numbers of blocks, and of tiles along the batch. `depth` is a tile's K.

    Tensor cores take the weights as their A, since a batch is short. A CPU takes them as B, and with K outermost.
    """
    gates, cell = CELLS[kind]
    units = TILE_GATES // power_of_two(gates)

    @T.macro
    def fetch_weights(weights: Traced, tile: Traced, direction: Traced, unit: Traced, k: Traced) -> None:
        if is_cpu:
            T.copy(weights[direction, unit // units, k * depth : (k + 1) * depth, :], tile)
        else:
            for i, j in T.Parallel(TILE_GATES, depth):
                tile[i, j] = weights[direction, i // units, unit + i % units, k * depth + j]

    @T.prim_func
    def recurrent(*params: list(types)) -> None:  # type: ignore[valid-type]
        inputs, weights, biases, states, carried, counters = params[:6]
        length, directions, width = inputs.shape[0], states.shape[0], states.shape[3]
        parts, row_tiles = T.ceildiv(width, units), extent_of(params, sizes[1])
        chains, is_whole = directions * row_tiles, depth >= int(width)
        with T.Kernel(extent_of(params, sizes[0]), threads=THREADS):
            drawn = T.alloc_shared((1,), "int32")
            products = T.alloc_shared((rows, TILE_GATES), "float32")
            w_tile = T.alloc_shared((depth, TILE_GATES) if is_cpu else (TILE_GATES, depth), weights.dtype)
            h_tile = T.alloc_shared((rows, depth), weights.dtype)
            totals = T.alloc_fragment((rows, TILE_GATES) if is_cpu else (TILE_GATES, rows), "float32")
            old, *given = (T.alloc_fragment((rows, units), "float32") for _ in range(1 + 2 * gates))
            for _ in T.Parallel(1):
                drawn[0] = T.atomic_add(counters[0], 1, return_prev=True)
            ticket = T.max(drawn[0], 0)
            unit, link = ticket % parts * units, ticket // parts
            step, direction, row = link // chains, link % directions, link % chains // directions * rows
            time = T.if_then_else(direction == 0, step, length - 1 - step)
            for i, j in T.Parallel(rows, units):
                for gate in range(gates):
                    given[gate][i, j] = inputs[time, row + i, direction, gate, unit + j]
                    given[gates + gate][i, j] = biases[direction, gate, unit + j]
            if is_whole:  # While the previous step runs.
                fetch_weights(weights, w_tile, direction, unit, 0)
            for _ in T.Parallel(1):
                while step > 0 and T.atomic_load(counters[1 + link - chains], memory_order="acquire") < parts:
                    pass
            T.sync_threads()
            T.clear(totals)
            for i, j in T.Parallel(rows, units):
                old[i, j] = carried[direction, row + i, unit + j]
            for k in T.Pipelined(T.ceildiv(width, depth), num_stages=0 if is_whole else STAGES):
                for i, j in T.Parallel(rows, depth):
                    h_tile[i, j] = states[direction, step, row + i, k * depth + j]
                if not is_whole:
                    fetch_weights(weights, w_tile, direction, unit, k)
                if is_cpu:
                    T.gemm(h_tile, w_tile, totals, exact=True)
                else:
                    T.gemm(w_tile, h_tile, totals, transpose_B=True, exact=True)
            for i, j in T.Parallel(rows, TILE_GATES):
                products[i, j] = totals[i, j] if is_cpu else totals[j, i]
            for i, j in T.Parallel(rows, units):
                hidden = [products[i, gate * units + j] + given[gates + gate][i, j] for gate in range(gates)]
                state, kept = cell([each[i, j] for each in given[:gates]], hidden, old[i, j])
                states[direction, step + 1, row + i, unit + j] = state
                carried[direction, row + i, unit + j] = kept
            T.sync_threads()
            for _ in T.Parallel(1):
                T.atomic_add(counters[1 + link], 1, memory_order="release")

    return recurrent


def _zero(point: Point) -> Traced:
    return 0


def _in_panels(queue: Queue, weights: View, units: int) -> View:
    """As (directions, blocks of a step, K, a tile's gates), so that each step reads them in order."""
    directions, gates, width, _ = map(constant, weights.shape)
    panels = queue.empty((directions, ceil_div(width, units), width, TILE_GATES), weights.dtype)
    by_gate, whole = panels.unflatten(3, (TILE_GATES // units, units)).narrow(3, 0, gates), width // units
    run_pointwise(queue, Epilogue((panels.numel(),), (_zero,), (panels.view((panels.numel(),)),)))
    for start, count, size in ((0, whole, units), (whole, 1, width % units)):
        source = weights.narrow(2, start * units, count * size).unflatten(2, (count, size)).permute((0, 2, 4, 1, 3))
        run_copy(queue, source, by_gate.narrow(1, start, count).narrow(4, 0, size))
    return panels


def emit_steps(queue: Queue, arguments: Arguments, kind: Kind, rows: int) -> None:
    (inputs, weights, biases, hidden, first), (states, carried) = arguments.operands, arguments.outputs
    length, (directions, batch, width), gates = inputs.shape[0], hidden.shape, CELLS[kind][0]
    inputs = inputs.unflatten(3, (gates, width))
    weights, biases = (each.unflatten(1, (gates, width)) for each in (weights, biases))
    links: Size = length * directions * ceil_div(batch, rows)
    counters = queue.empty((links + 1,), torch.int32)
    run_pointwise(queue, Epilogue(counters.shape, (_zero,), (counters,)))
    run_copy(queue, hidden, states.select(1, 0))
    run_copy(queue, first, carried)
    units = TILE_GATES // power_of_two(gates)
    weights = _in_panels(queue, weights, units) if queue.machine.is_cpu else weights
    signature = Signature(inputs, weights, biases, states, carried, counters)
    blocks = links * ceil_div(constant(width), units)
    sizes = signature.size(blocks), signature.size(ceil_div(batch, rows))
    whole = round_up(constant(width), 16)
    is_whole = whole * weights.itemsize <= WHOLE_K_BYTES and not queue.machine.is_cpu
    depth = whole if is_whole else min(whole, TILE_K_BYTES // weights.itemsize)
    queue.launch(recurrent_kernel, signature, kind, sizes, rows, depth, queue.machine.is_cpu)
