"""Causal attention with an online softmax, so that the matrix of scores is never stored."""

import math

import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as T

FULL = {"batch": 4, "heads": 16, "length": 4096, "dim": 128}
SMALL = {"batch": 1, "heads": 2, "length": 200, "dim": 64}


@tw.jit(out_idx=[-1], pass_configs={tw.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def make(batch, heads, length, dim, block_Q=128, block_K=128, stages=2, threads=256):
    shape = (batch, heads, length, dim)
    scale = math.log2(math.e) / dim**0.5  # exp(x) is exp2(x * log2(e)).

    @T.prim_func
    def attention(
        Q: T.Tensor(shape, "float16"),
        K: T.Tensor(shape, "float16"),
        V: T.Tensor(shape, "float16"),
        Out: T.Tensor(shape, "float16"),
    ):
        with T.Kernel(T.ceildiv(length, block_Q), heads, batch, threads=threads) as (row, h, b):
            q = T.alloc_shared((block_Q, dim), "float16")
            k = T.alloc_shared((block_K, dim), "float16")
            v = T.alloc_shared((block_K, dim), "float16")
            scores = T.alloc_fragment((block_Q, block_K), "float32")
            weights = T.alloc_fragment((block_Q, block_K), "float16")
            total = T.alloc_fragment((block_Q, dim), "float32")
            row_max = T.alloc_fragment((block_Q,), "float32")  # Each row's greatest score so far.
            row_sum = T.alloc_fragment((block_Q,), "float32")  # The sum of its weights, relative to that.
            decay = T.alloc_fragment((block_Q,), "float32")

            T.copy(Q[b, h, row * block_Q, 0], q)
            T.clear(total)
            T.clear(row_sum)
            T.fill(row_max, -T.infinity("float32"))
            for step in T.Pipelined(T.ceildiv((row + 1) * block_Q, block_K), num_stages=stages):
                T.copy(K[b, h, step * block_K, 0], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block_Q, block_K):
                    visible = step * block_K + j <= row * block_Q + i
                    scores[i, j] = T.if_then_else(visible, scores[i, j], -T.infinity("float32"))

                T.copy(row_max, decay)
                T.reduce_max(scores, row_max, dim=1, clear=False)
                for i in T.Parallel(block_Q):
                    decay[i] = T.exp2((decay[i] - row_max[i]) * scale)
                    row_sum[i] *= decay[i]
                for i, j in T.Parallel(block_Q, block_K):
                    scores[i, j] = T.exp2(scores[i, j] * scale - row_max[i] * scale)
                T.reduce_sum(scores, row_sum, dim=1, clear=False)
                for i, j in T.Parallel(block_Q, dim):
                    total[i, j] *= decay[i]

                T.copy(scores, weights)
                T.copy(V[b, h, step * block_K, 0], v)
                T.gemm(weights, v, total)
            for i, j in T.Parallel(block_Q, dim):
                total[i, j] /= row_sum[i]
            T.copy(total, Out[b, h, row * block_Q, 0])

    return attention


def check(kernel, device, batch, heads, length, dim):
    q, k, v = (torch.randn(batch, heads, length, dim, dtype=torch.float16, device=device) for _ in range(3))
    wanted = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    torch.testing.assert_close(kernel(q, k, v).float(), wanted, rtol=2e-3, atol=2e-3)


if __name__ == "__main__":
    device, sizes = ("cuda", FULL) if torch.cuda.is_available() else ("cpu", SMALL)
    kernel = make(**sizes)
    check(kernel, device, **sizes)
    print(kernel.report())
    print(f"{sizes} matches PyTorch, and takes {kernel.get_profiler().do_bench():.3f} ms")
