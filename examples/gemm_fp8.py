"""A @ B.T in 8-bit floats. A has a scale for each 1x128 block, and B for each 128x128 block.

The tensor cores multiply one block at a time, and its product is scaled and added in float32. That also stops their
short accumulator for 8-bit products from losing bits over a long K.
"""

import torch
from common import main

import tilewright as tw
import tilewright.language as T

FULL = {"M": 4096, "N": 8192, "K": 8192}
SMALL = {"M": 200, "N": 328, "K": 400}
BLOCK = 128


@tw.jit(out_idx=[-1])
def make(M, N, K, block_M=128, across=2, stages=3, threads=256):
    steps, block_N = T.ceildiv(K, BLOCK), across * BLOCK

    @T.prim_func
    def gemm_fp8(
        A: T.Tensor((M, K), "float8_e4m3fn"),
        B: T.Tensor((N, K), "float8_e4m3fn"),
        ScalesA: T.Tensor((steps, M), "float32"),
        ScalesB: T.Tensor((T.ceildiv(N, BLOCK), steps), "float32"),
        C: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (column, row):
            a = T.alloc_shared((block_M, BLOCK), "float8_e4m3fn")
            b = T.alloc_shared((block_N, BLOCK), "float8_e4m3fn")
            scales_a = T.alloc_shared((block_M,), "float32")
            scales_b = T.alloc_shared((across, steps), "float32")
            part = T.alloc_fragment((block_M, BLOCK), "float32")  # There are registers for only one.
            total = T.alloc_fragment((block_M, block_N), "float32")
            scales = [T.alloc_fragment((block_M,), "float32") for _ in range(across)]

            T.copy(ScalesB[column * across, 0], scales_b)
            T.clear(total)
            for k in T.Pipelined(steps, num_stages=stages):
                T.copy(A[row * block_M, k * BLOCK], a)
                T.copy(B[column * block_N, k * BLOCK], b)
                T.copy(ScalesA[k, row * block_M], scales_a)
                for n, scale in enumerate(scales):
                    for i in T.Parallel(block_M):
                        scale[i] = scales_a[i] * scales_b[n, k]
                for n, scale in enumerate(scales):
                    T.gemm(a, b[n * BLOCK : (n + 1) * BLOCK, :], part, transpose_B=True, clear_accum=True)
                    for i, j in T.Parallel(block_M, BLOCK):
                        total[i, n * BLOCK + j] += part[i, j] * scale[i]
            T.copy(total, C[row * block_M, column * block_N])

    return gemm_fp8


def inputs(device, M, N, K):
    a, b = (torch.randn(rows, K, device=device).to(torch.float8_e4m3fn) for rows in (M, N))
    scales_a = torch.rand(tw.cdiv(K, BLOCK), M, device=device) + 0.5
    scales_b = (torch.rand(tw.cdiv(N, BLOCK), tw.cdiv(K, BLOCK), device=device) + 0.5) / K**0.5
    return a, b, scales_a, scales_b


def dequantised(a, b, scales_a, scales_b):
    n, k = (torch.arange(size, device=a.device) // BLOCK for size in b.shape)
    return a.float() * scales_a.T[:, k], b.float() * scales_b[n[:, None], k]


def check(kernel, device, **sizes):
    arguments = inputs(device, **sizes)
    a, b = dequantised(*arguments)
    # The result is rounded to 8 bits, and Hopper sums a block's products with about 14.
    torch.testing.assert_close(kernel(*arguments).float(), a @ b.T, rtol=5e-3, atol=1e-2)


if __name__ == "__main__":
    main(make, inputs, check, FULL, SMALL)
