"""A GEMM. The compiler adds the barriers, the layouts and the tensor-core instructions."""

import torch

import tilewright as tw
import tilewright.language as T

FULL = {"M": 4096, "N": 4096, "K": 4096}
SMALL = {"M": 200, "N": 264, "K": 136}


@tw.jit(out_idx=[-1])
def make(M, N, K, block_M=128, block_N=256, block_K=64, stages=3, threads=256):
    @T.prim_func
    def gemm(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (column, row):
            a = T.alloc_shared((block_M, block_K), "float16")
            b = T.alloc_shared((block_K, block_N), "float16")
            c = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[row * block_M, k * block_K], a)  # What lies past the edge of A reads as zero.
                T.copy(B[k * block_K, column * block_N], b)
                T.gemm(a, b, c)
            T.copy(c, C[row * block_M, column * block_N])

    return gemm


def check(kernel, device, M, N, K):
    a = torch.randn(M, K, dtype=torch.float16, device=device)
    b = torch.randn(K, N, dtype=torch.float16, device=device) / K**0.5
    torch.testing.assert_close(kernel(a, b).float(), a.float() @ b.float(), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    device, sizes = ("cuda", FULL) if torch.cuda.is_available() else ("cpu", SMALL)
    kernel = make(**sizes)
    check(kernel, device, **sizes)
    print(kernel.report())
    print(f"{sizes} matches PyTorch, and takes {kernel.get_profiler().do_bench():.3f} ms")
