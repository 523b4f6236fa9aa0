"""A GEMM with its warp specialisation and barriers written by hand. The compiler makes the like from gemm.py.

A producer warpgroup fills a ring of stages by TMA, and two consumers multiply them. Each has two barriers: `full` says
that its tiles have landed, and `empty` that they have been read.
"""

from common import check_gemm as check
from common import gemm_operands, main

import tilewright as tw
import tilewright.language as T

FULL = {"M": 4096, "N": 4096, "K": 4096}
SMALL = {"M": 200, "N": 264, "K": 328}


@tw.jit(out_idx=[-1])
def make(M, N, K, block_M=128, block_N=256, block_K=64, stages=3):
    steps = T.ceildiv(K, block_K)

    @T.prim_func
    def specialised(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=384) as (column, row):
            a = T.alloc_shared((stages, block_M, block_K), "float16")
            b = T.alloc_shared((stages, block_K, block_N), "float16")
            c = T.alloc_fragment((block_M, block_N), "float32")
            full = T.alloc_barrier([128] * stages)  # Every thread of a role arrives.
            empty = T.alloc_barrier([256] * stages)

            with T.ws(2):
                for k in T.serial(steps):
                    stage, phase = k % stages, k // stages
                    T.barrier_wait(empty[stage], (phase + 1) % 2)  # In the first phase this passes at once.
                    T.tma_copy(A[row * block_M, k * block_K], a[stage, :, :], barrier=full[stage])
                    T.tma_copy(B[k * block_K, column * block_N], b[stage, :, :], barrier=full[stage])
                    T.barrier_arrive(full[stage])

            with T.ws(0, 1):
                T.clear(c)
                for k in T.serial(steps):
                    stage, phase = k % stages, k // stages
                    T.barrier_wait(full[stage], phase % 2)
                    T.gemm(a[stage, :, :], b[stage, :, :], c)
                    T.barrier_arrive(empty[stage])
                T.copy(c, C[row * block_M, column * block_N])

    return specialised


if __name__ == "__main__":
    main(make, gemm_operands, check, FULL, SMALL)
