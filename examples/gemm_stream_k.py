"""Stream-K: a GEMM whose tiles do not divide evenly among the SMs, so that their steps are divided instead.

The K steps of all tiles form one sequence, and each worker takes an equal range. A second kernel adds up the tiles
that several workers shared, in a fixed order.
"""

from common import check_gemm as check
from common import gemm_operands, main

import tilewright as tw
import tilewright.language as T

FULL = {"M": 2304, "N": 2048, "K": 16384, "workers": 132}
SMALL = {"M": 200, "N": 264, "K": 300, "workers": 3}


@tw.jit(out_idx=[-1])
def make(M, N, K, workers, block_M=128, block_N=256, block_K=64, stages=3, threads=256, strip=16):
    columns, steps = T.ceildiv(N, block_N), T.ceildiv(K, block_K)
    tiles = T.ceildiv(M, block_M) * columns
    stretch = T.ceildiv(tiles * steps, workers)

    @T.prim_func
    def gemm_stream_k(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float16")):
        # Along that sequence neither the worker nor the tile decreases, so their sum numbers a part.
        Parts = T.alloc_global((workers + tiles, block_M, block_N), "float32")

        with T.Kernel(T.ceildiv(tiles * steps, stretch), threads=threads) as worker:
            a = T.alloc_shared((block_M, block_K), "float16")
            b = T.alloc_shared((block_K, block_N), "float16")
            c = T.alloc_fragment((block_M, block_N), "float32")
            start, end = worker * stretch, T.min((worker + 1) * stretch, tiles * steps)
            for tile in T.serial(start // steps, T.ceildiv(end, steps)):
                top, left = tile // columns * block_M, tile % columns * block_N
                first, last = T.max(start - tile * steps, 0), T.min(end - tile * steps, steps)
                T.clear(c)
                for k in T.Pipelined(first, last, num_stages=stages):
                    T.copy(A[top, k * block_K], a)
                    T.copy(B[k * block_K, left], b)
                    T.gemm(a, b, c)
                if last - first == steps:
                    T.copy(c, C[top, left])
                else:
                    T.copy(c, Parts[worker + tile, 0, 0])

        with T.Kernel(T.ceildiv(block_M, strip), tiles, threads=threads) as (row, tile):
            total = T.alloc_fragment((strip, block_N), "float32")
            first, last = tile * steps // stretch, ((tile + 1) * steps - 1) // stretch
            if first < last:
                T.clear(total)
                for worker in T.serial(first, last + 1):
                    for i, j in T.Parallel(strip, block_N):
                        total[i, j] += Parts[worker + tile, row * strip + i, j]
                T.copy(total, C[tile // columns * block_M + row * strip, tile % columns * block_N])

    return gemm_stream_k


if __name__ == "__main__":
    main(make, gemm_operands, check, FULL, SMALL)
