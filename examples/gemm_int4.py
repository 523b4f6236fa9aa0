"""A skinny GEMM, X @ W.T, where W has 4-bit codes, and a scale for each group of 128 along a row.

The kernel computes the transpose, W @ X.T. As the A operand, W goes from its codes to the tensor cores in registers.
"""

import torch
from common import halves, main

import tilewright as tw
import tilewright.language as T

FULL = {"M": 16, "N": 28672, "K": 8192}
SMALL = {"M": 5, "N": 200, "K": 384}
GROUP = 128


def place(j):
    """The word of a group that holds code `j`, and its lowest bit there. Any order would be right.

    In this one, the 32 codes that the tensor cores want from a thread are one 16-byte load. And neighbours lie 16 bits
    apart, so the compiler converts two at a time.
    """
    return j // 2 % 4 * 4 + j // 32, j % 2 * 16 + j // 8 % 4 * 4


# The compiler would add stages, but with more loads in flight an H100 streams these weights 10% more slowly.
@tw.jit(out_idx=[-1], pass_configs={"tw.schedule": {"stages": 4}})
def make(M, N, K, block_M=16, block_N=128, stages=4, threads=128):
    assert K % GROUP == 0
    groups = K // GROUP

    @T.prim_func
    def gemm_int4(
        X: T.Tensor((M, K), "float16"),
        Words: T.Tensor((groups, N, GROUP // 8), "int32"),
        Scales: T.Tensor((groups, N), "float16"),
        Y: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(M, block_M), T.ceildiv(N, block_N), threads=threads) as (m, n):
            x = T.alloc_shared((block_M, GROUP), "float16")
            words = T.alloc_shared((block_N, GROUP // 8), "int32")
            scales = T.alloc_shared((block_N,), "float16")
            w = T.alloc_fragment((block_N, GROUP), "float16")
            part = T.alloc_fragment((block_N, block_M), "float32")
            total = T.alloc_fragment((block_N, block_M), "float32")
            T.clear(total)
            for group in T.Pipelined(groups, num_stages=stages):
                T.copy(Words[group, n * block_N, 0], words)
                T.copy(X[m * block_M, group * GROUP], x)
                T.copy(Scales[group, n * block_N], scales)
                for i, j in T.Parallel(block_N, GROUP):
                    word, bit = place(j)
                    w[i, j] = (words[i, word] >> bit & 15) - 8
                T.gemm(w, x, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block_N, block_M):
                    total[i, j] += part[i, j] * scales[i]  # There are fewer sums to scale than weights.
            for i, j in T.Parallel(block_N, block_M):
                Y[m * block_M + j, n * block_N + i] = total[i, j]

    return gemm_int4


def inputs(device, M, N, K):
    words = torch.randint(-(2**31), 2**31, (K // GROUP, N, GROUP // 8), dtype=torch.int32, device=device)
    scales = (torch.rand(K // GROUP, N, device=device) + 0.5) / (4 * K**0.5)
    return *halves(device, (M, K)), words, scales.half()


def codes_of(words):
    """The codes of W, from 0 to 15, as (N, K)."""
    word, bit = place(torch.arange(GROUP, dtype=torch.int32, device=words.device))
    return (words[..., word] >> bit & 15).transpose(0, 1).flatten(1)


def dequantised(words, scales):
    return (codes_of(words) - 8) * scales.T.float().repeat_interleave(GROUP, dim=1)


def check(kernel, device, **sizes):
    x, words, scales = inputs(device, **sizes)
    wanted = x.float() @ dequantised(words, scales).T
    torch.testing.assert_close(kernel(x, words, scales).float(), wanted, rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    main(make, inputs, check, FULL, SMALL)
