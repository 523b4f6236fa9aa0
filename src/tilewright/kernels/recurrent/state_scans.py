"""Linear recurrences, token by token. A block keeps a slice of one head's state in registers.

So each reads and writes the state once, in place, which is all that a step of decoding has to do.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.ir.size import ceil_div, constant
from tilewright.kernels.core.device import Machine, power_of_two
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced
from tilewright.kernels.core.schedules import Schedules, up_to
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import View

THREADS = 128
SMALL_TILE, LARGE_TILE = 2048, 8192  # Elements of the state. Few heads take small tiles, to reach more SMs.
L2_NORM_EPSILON = 1e-6


def _slices(state: View, across: int, width: int, machine: Machine) -> Schedules[int]:
    """How much of a head's `across` a block takes, if it takes all of its `width`."""
    small, large = (min(max(x // power_of_two(width), 8), power_of_two(across)) for x in (SMALL_TILE, LARGE_TILE))
    if machine.is_cpu or small == large:
        return large
    return up_to(
        state.shape[0], 2 * machine.sms * LARGE_TILE // constant(state.numel() // state.shape[0]), small, large
    )


def delta_scan_kernel(types: Params, columns: int, normalizes: bool) -> Traced:
    @T.prim_func
    def delta_scan(*params: list(types)) -> None:  # type: ignore[valid-type]
        queries, keys, values, log_decays, betas, states, outputs = params
        (batch, length, heads, width), depth = values.shape, int(keys.shape[3])
        sharing = int(heads) // int(keys.shape[2])
        with T.Kernel(batch * heads * ceil_div(int(width), columns), threads=THREADS) as block:
            tile, slices = block // ceil_div(int(width), columns), ceil_div(int(width), columns)
            row, head, first = tile // heads, tile % heads, block % slices * columns
            state, terms = (T.alloc_fragment((depth, columns), "float32") for _ in range(2))
            query, key, decay = (T.alloc_fragment((depth,), "float32") for _ in range(3))
            value, recalled, read = (T.alloc_fragment((columns,), "float32") for _ in range(3))
            squares, norms = T.alloc_fragment((2, depth), "float32"), T.alloc_fragment((2,), "float32")
            T.copy(states[row, head, :, first : first + columns], state)
            for step in T.serial(length):
                for i in T.Parallel(depth):
                    query[i], key[i] = queries[row, step, head // sharing, i], keys[row, step, head // sharing, i]
                    decay[i] = T.exp(log_decays[row, step, head, i])
                for j in T.Parallel(columns):
                    value[j] = values[row, step, head, first + j]
                beta = T.cast(betas[row, step, head], "float32")
                if normalizes:
                    for which, i in T.Parallel(2, depth):
                        at = row, step, head // sharing, i
                        element = T.cast(T.if_then_else(which == 0, queries[at], keys[at]), "float32")
                        squares[which, i] = element * element
                    T.reduce_sum(squares, norms, dim=1)
                query_scale, key_scale = [T.rsqrt(norms[k] + L2_NORM_EPSILON) if normalizes else 1.0 for k in (0, 1)]
                for i, j in T.Parallel(depth, columns):
                    state[i, j] *= decay[i]
                    terms[i, j] = state[i, j] * key[i]
                T.reduce_sum(terms, recalled, dim=0)
                for j in T.Parallel(columns):
                    value[j] = (value[j] - recalled[j] * key_scale) * (beta * key_scale)
                for i, j in T.Parallel(depth, columns):
                    state[i, j] += key[i] * value[j]
                    terms[i, j] = state[i, j] * query[i]
                T.reduce_sum(terms, read, dim=0)
                for j in T.Parallel(columns):
                    outputs[row, step, head, first + j] = read[j] * (query_scale * depth**-0.5)
            T.copy(state, states[row, head, :, first : first + columns])

    return delta_scan


@dataclass(frozen=True)
class DeltaScan(Template[int]):
    """The gated delta rule: `S = decay * S; S += beta * k (v - S^T k)^T; o = S^T q / sqrt(K)`.

    The operands are q and k (batch, length, key heads, K), v (batch, length, heads, V), the decays' logarithms (batch,
    length, heads, K), beta (batch, length, heads) and S (batch, heads, K, V). If it `normalizes`, q and k are first
    scaled to unit length.
    """

    normalizes: bool

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [*[Operand("strided")] * 5, Operand("whole", is_mutated=True)]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        return [Result(*types[2])]

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[int]]:
        state = arguments.operands[5]
        return [_slices(state, constant(state.shape[3]), constant(state.shape[2]), machine)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: int) -> None:
        signature = Signature(*arguments.operands, *arguments.outputs)
        queue.launch(delta_scan_kernel, signature, schedule, self.normalizes)


def selective_scan_kernel(types: Params, rows: int) -> Traced:
    @T.prim_func
    def selective_scan(*params: list(types)) -> None:  # type: ignore[valid-type]
        inputs, time_steps, rates, writes, reads, states, outputs = params
        (batch, length, heads, width), size = inputs.shape, int(writes.shape[3])
        sharing, slices = int(heads) // int(writes.shape[2]), ceil_div(int(width), rows)
        with T.Kernel(batch * heads * slices, threads=THREADS) as block:
            row, head, first = block // slices // heads, block // slices % heads, block % slices * rows
            state, rate, terms = (T.alloc_fragment((rows, size), "float32") for _ in range(3))
            time_step, given, found = (T.alloc_fragment((rows,), "float32") for _ in range(3))
            T.copy(states[row, head, first : first + rows, :], state)
            for i, n in T.Parallel(rows, size):
                rate[i, n] = rates[head, first + i, n]
            for step in T.serial(length):
                for i in T.Parallel(rows):
                    time_step[i] = time_steps[row, step, head, first + i]
                    given[i] = time_step[i] * inputs[row, step, head, first + i]
                for i, n in T.Parallel(rows, size):
                    at = row, step, head // sharing, n
                    state[i, n] = state[i, n] * T.exp(time_step[i] * rate[i, n]) + given[i] * writes[at]
                    terms[i, n] = state[i, n] * reads[at]
                T.reduce_sum(terms, found, dim=1)
                for i in T.Parallel(rows):
                    outputs[row, step, head, first + i] = found[i]
            T.copy(state, states[row, head, first : first + rows, :])

    return selective_scan


@dataclass(frozen=True)
class SelectiveScan(Template[int]):
    """Mamba's recurrence: `S = exp(dt * A) * S + dt * x B^T; y = S C`.

    The operands are x and dt (batch, length, heads, P), A (heads, P, N), B and C (batch, length, groups, N), and S
    (batch, heads, P, N), which may leave out the axis of a single head. y is float32.
    """

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [*[Operand("strided")] * 5, Operand("whole", is_mutated=True)]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        return [Result(types[0].shape, torch.float32)]

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[int]]:
        state = arguments.operands[5]
        width, size = map(constant, state.shape[-2:])
        if arguments.operands[0].shape[1] != 1 and not machine.is_cpu:  # The steps' latency is all its time.
            return [min(max(THREADS * 4 // power_of_two(size), 1), power_of_two(width))]
        return [_slices(state, width, size, machine)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: int) -> None:
        *given, state = arguments.operands
        signature = Signature(*given, state if state.dim() == 4 else state.unsqueeze(1), *arguments.outputs)
        queue.launch(selective_scan_kernel, signature, schedule)


def convolution_step_kernel(types: Params, has_silu: bool, has_weights: bool) -> Traced:
    @T.prim_func
    def convolution_step(*params: list(types)) -> None:  # type: ignore[valid-type]
        inputs, weights, biases, windows, outputs = params
        batch, channels, kept = windows.shape[0], int(windows.shape[1]), int(windows.shape[2])
        taps, slices = int(weights.shape[1]), ceil_div(channels, THREADS)
        with T.Kernel(batch * slices, threads=THREADS) as block:
            row, first = block // slices, block % slices * THREADS
            if has_weights:
                T.annotate_constant_buffers(weights)
            factors = [T.alloc_fragment((THREADS,), "float32") for _ in range(taps)]
            for c in T.Parallel(THREADS):
                for k, factor in enumerate(factors):
                    factor[c] = weights[first + c, k]
            for c in T.Parallel(THREADS):
                window = [T.alloc_var(windows.dtype, windows[row, first + c, k]) for k in range(1, kept)]
                window.append(T.alloc_var(windows.dtype, inputs[row, first + c]))
                terms = [factor[c] * x for factor, x in zip(factors, window[-taps:], strict=True)]
                total = sum(terms, start=T.cast(biases[first + c], "float32"))
                outputs[row, first + c] = total * T.sigmoid(total) if has_silu else total
                for k, element in enumerate(window):
                    windows[row, first + c, k] = element

    return convolution_step


@dataclass(frozen=True)
class ConvolutionStep(Template[None]):
    """One token of a causal depthwise convolution, which also moves the window of its last inputs on.

    The operands are the token (batch, channels), the weights (channels, taps), the biases, and the window (batch,
    channels, at least taps).
    """

    has_silu: bool

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [*[Operand("strided")] * 3, Operand("whole", is_mutated=True)]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        return [Result(*types[0])]

    def emit(self, queue: Queue, arguments: Arguments, schedule: None) -> None:
        signature = Signature(*arguments.operands, *arguments.outputs)
        queue.launch(convolution_step_kernel, signature, self.has_silu, arguments.operands[1].is_weight)
