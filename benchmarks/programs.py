"""Plain tile programs, as a user writes them: no barriers, no warp roles, no layouts.

They are valid TileLang too, so the yardstick can compile the same text with both compilers.
"""

import tilewright as tw
import tilewright.language as T

HALF, FLOAT = "float16", "float32"


@tw.jit(out_idx=[-1])
def gemm(m, n, k, tile_m, tile_n, tile_k, stages, threads):
    @T.prim_func
    def main(a: T.Tensor((m, k), HALF), b: T.Tensor((k, n), HALF), out: T.Tensor((m, n), HALF)):
        with T.Kernel(T.ceildiv(n, tile_n), T.ceildiv(m, tile_m), threads=threads) as (col, row):
            a_tile = T.alloc_shared((tile_m, tile_k), HALF)
            b_tile = T.alloc_shared((tile_k, tile_n), HALF)
            staged = T.alloc_shared((tile_m, tile_n), HALF)
            total = T.alloc_fragment((tile_m, tile_n), FLOAT)
            T.use_swizzle(8)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, tile_k), num_stages=stages):
                T.copy(a[row * tile_m, step * tile_k], a_tile)
                T.copy(b[step * tile_k, col * tile_n], b_tile)
                T.gemm(a_tile, b_tile, total)
            T.copy(total, staged)
            T.copy(staged, out[row * tile_m, col * tile_n])

    return main


@tw.jit(out_idx=[-1])
def gated_trig(m, n, k, tile_m, tile_n, tile_k, stages, threads):
    @T.prim_func
    def main(
        x: T.Tensor((m, k), HALF),
        w: T.Tensor((k, n), HALF),
        v: T.Tensor((k, n), HALF),
        out: T.Tensor((m, n), HALF),
    ):
        with T.Kernel(T.ceildiv(n, tile_n), T.ceildiv(m, tile_m), threads=threads) as (col, row):
            x_tile = T.alloc_shared((tile_m, tile_k), HALF)
            w_tile = T.alloc_shared((tile_k, tile_n), HALF)
            v_tile = T.alloc_shared((tile_k, tile_n), HALF)
            gate = T.alloc_fragment((tile_m, tile_n), FLOAT)
            up = T.alloc_fragment((tile_m, tile_n), FLOAT)
            T.clear(gate)
            T.clear(up)
            for step in T.Pipelined(T.ceildiv(k, tile_k), num_stages=stages):
                T.copy(x[row * tile_m, step * tile_k], x_tile)
                T.copy(w[step * tile_k, col * tile_n], w_tile)
                T.copy(v[step * tile_k, col * tile_n], v_tile)
                T.gemm(x_tile, w_tile, gate)
                T.gemm(x_tile, v_tile, up)
            for i, j in T.Parallel(tile_m, tile_n):
                wave = T.if_then_else(j % 64 < 32, T.cos(up[i, j]), T.sin(up[i, j]))
                gate[i, j] = T.tanh(gate[i, j]) * wave
            T.copy(gate, out[row * tile_m, col * tile_n])

    return main


@tw.jit(out_idx=[-1], pass_configs={tw.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def attention(batch, heads, length, dim, causal, tile_q, tile_k, stages, threads):
    shape = (batch, heads, length, dim)
    scale = 1.4426950408889634 / dim**0.5
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        q: T.Tensor(shape, HALF),
        k: T.Tensor(shape, HALF),
        v: T.Tensor(shape, HALF),
        out: T.Tensor(shape, HALF),
    ):
        with T.Kernel(T.ceildiv(length, tile_q), heads, batch, threads=threads) as (row, h, b):
            q_tile = T.alloc_shared((tile_q, dim), HALF)
            k_tile = T.alloc_shared((tile_k, dim), HALF)
            v_tile = T.alloc_shared((tile_k, dim), HALF)
            staged = T.alloc_shared((tile_q, dim), HALF)
            logits = T.alloc_fragment((tile_q, tile_k), FLOAT)
            weights = T.alloc_fragment((tile_q, tile_k), HALF)
            total = T.alloc_fragment((tile_q, dim), FLOAT)
            row_max = T.alloc_fragment((tile_q,), FLOAT)
            decay = T.alloc_fragment((tile_q,), FLOAT)
            row_sum = T.alloc_fragment((tile_q,), FLOAT)
            new_row_sum = T.alloc_fragment((tile_q,), FLOAT)
            T.copy(q[b, h, row * tile_q : (row + 1) * tile_q, :], q_tile)
            T.clear(total)
            T.clear(row_sum)
            T.fill(row_max, -T.infinity(FLOAT))
            steps = T.ceildiv((row + 1) * tile_q, tile_k) if causal else T.ceildiv(length, tile_k)
            for step in T.Pipelined(steps, num_stages=stages):
                T.copy(k[b, h, step * tile_k : (step + 1) * tile_k, :], k_tile)
                T.gemm(q_tile, k_tile, logits, transpose_B=True, policy=by_rows, clear_accum=True)
                if causal:
                    for i, j in T.Parallel(tile_q, tile_k):
                        visible = step * tile_k + j <= row * tile_q + i
                        logits[i, j] = T.if_then_else(visible, logits[i, j], -T.infinity(FLOAT))
                T.copy(row_max, decay)
                T.reduce_max(logits, row_max, dim=1, clear=False)
                for i in T.Parallel(tile_q):
                    decay[i] = T.exp2((decay[i] - row_max[i]) * scale)
                for i, j in T.Parallel(tile_q, tile_k):
                    logits[i, j] = T.exp2(logits[i, j] * scale - row_max[i] * scale)
                T.reduce_sum(logits, new_row_sum, dim=1)
                for i in T.Parallel(tile_q):
                    row_sum[i] = row_sum[i] * decay[i] + new_row_sum[i]
                for i, j in T.Parallel(tile_q, dim):
                    total[i, j] *= decay[i]
                T.copy(logits, weights)
                T.copy(v[b, h, step * tile_k : (step + 1) * tile_k, :], v_tile)
                T.gemm(weights, v_tile, total, policy=by_rows)
            for i, j in T.Parallel(tile_q, dim):
                total[i, j] /= row_sum[i]
            T.copy(total, staged)
            T.copy(staged, out[b, h, row * tile_q : (row + 1) * tile_q, :])

    return main


@tw.jit(out_idx=[-1])
def rms_norm(m, n, rows, threads):
    @T.prim_func
    def main(x: T.Tensor((m, n), HALF), gain: T.Tensor((n,), HALF), out: T.Tensor((m, n), HALF)):
        with T.Kernel(T.ceildiv(m, rows), threads=threads) as block:
            values = T.alloc_fragment((rows, n), FLOAT)
            squares = T.alloc_fragment((rows, n), FLOAT)
            energy = T.alloc_fragment((rows,), FLOAT)
            T.copy(x[block * rows, 0], values)
            for i, j in T.Parallel(rows, n):
                squares[i, j] = values[i, j] * values[i, j]
            T.reduce_sum(squares, energy, dim=1)
            for i, j in T.Parallel(rows, n):
                values[i, j] = values[i, j] * T.rsqrt(energy[i] / n + 1e-6) * gain[j]
            T.copy(values, out[block * rows, 0])

    return main


# Workload name -> a kernel that takes the workload's inputs, then its weights.
PROGRAMS = {
    "gemm_4096": lambda: gemm(4096, 4096, 4096, 128, 256, 64, 3, 256),
    "gemm_8192": lambda: gemm(8192, 8192, 8192, 128, 256, 64, 3, 256),
    "gemm_ragged": lambda: gemm(3000, 1112, 2056, 128, 256, 64, 3, 256),
    "gated_trig": lambda: gated_trig(4096, 1024, 2048, 128, 128, 64, 4, 256),
    "attention_d64": lambda: attention(4, 32, 4096, 64, False, 128, 128, 2, 256),
    "attention_d128": lambda: attention(4, 16, 4096, 128, False, 128, 128, 2, 256),
    "attention_causal": lambda: attention(2, 16, 8192, 128, True, 128, 128, 2, 256),
    "rms_norm": lambda: rms_norm(16384, 4096, 1, 256),
}
