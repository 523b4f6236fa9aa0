"""A matrix product with its roles and barriers written by hand. The compiler makes the like of this from gemm.py.

One warpgroup fills a ring of tiles by TMA, and two others multiply them. Each slot has two barriers: `full` says that
its tiles have landed, and `empty` that they have been read.
"""

from common import check_gemm as check
from common import gemm_operands, main

import tilewright as tw
import tilewright.language as T

FULL = {"M": 4096, "N": 4096, "K": 4096}
SMALL = {"M": 200, "N": 264, "K": 328}


@tw.jit(out_idx=[-1])
def make(M, N, K, block_M=128, block_N=256, block_K=64, slots=3):
    steps = T.ceildiv(K, block_K)

    @T.prim_func
    def specialised(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=384) as (column, row):
            a = T.alloc_shared((slots, block_M, block_K), "float16")
            b = T.alloc_shared((slots, block_K, block_N), "float16")
            c = T.alloc_fragment((block_M, block_N), "float32")
            full = T.alloc_barrier([128] * slots)  # Every thread of a role arrives.
            empty = T.alloc_barrier([256] * slots)

            with T.ws(2):
                for k in T.serial(steps):
                    slot, lap = k % slots, k // slots
                    T.barrier_wait(empty[slot], (lap + 1) % 2)  # On the first lap this passes at once.
                    T.tma_copy(A[row * block_M, k * block_K], a[slot, :, :], barrier=full[slot])
                    T.tma_copy(B[k * block_K, column * block_N], b[slot, :, :], barrier=full[slot])
                    T.barrier_arrive(full[slot])

            with T.ws(0, 1):
                T.clear(c)
                for k in T.serial(steps):
                    slot, lap = k % slots, k // slots
                    T.barrier_wait(full[slot], lap % 2)
                    T.gemm(a[slot, :, :], b[slot, :, :], c)
                    T.barrier_arrive(empty[slot])
                T.copy(c, C[row * block_M, column * block_N])

    return specialised


if __name__ == "__main__":
    main(make, gemm_operands, check, FULL, SMALL)
