"""Two GEMMs that share an operand, and their gate, in one kernel: tanh(X·W) * (cos or sin of X·V)."""

import torch

import tilewright as tw
import tilewright.language as T

FULL = {"M": 4096, "N": 1024, "K": 2048}
SMALL = {"M": 200, "N": 136, "K": 160}
BLOCK_N = 64


@tw.jit(out_idx=[-1])
def make(M, N, K, block_M=64, block_N=BLOCK_N, block_K=32, dtype="float16", accum_dtype="float"):
    @T.prim_func
    def gated(
        X: T.Tensor((M, K), dtype),
        W: T.Tensor((K, N), dtype),
        V: T.Tensor((K, N), dtype),
        Out: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=128) as (column, row):
            x = T.alloc_shared((block_M, block_K), dtype)
            w = T.alloc_shared((block_K, block_N), dtype)
            v = T.alloc_shared((block_K, block_N), dtype)
            xw = T.alloc_fragment((block_M, block_N), accum_dtype)
            xv = T.alloc_fragment((block_M, block_N), accum_dtype)
            T.clear(xw)
            T.clear(xv)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=3):
                T.copy(X[row * block_M, k * block_K], x)
                T.copy(W[k * block_K, column * block_N], w)
                T.copy(V[k * block_K, column * block_N], v)
                T.gemm(x, w, xw)
                T.gemm(x, v, xv)

            gate = T.alloc_fragment((block_M, block_N), dtype)
            wave = T.alloc_fragment((block_M, block_N), dtype)
            T.copy(xw, gate)
            T.copy(xv, wave)
            for i, j in T.Parallel(block_M, block_N):
                wave[i, j] = T.if_then_else(j < block_N // 2, T.cos(wave[i, j]), T.sin(wave[i, j]))
                gate[i, j] = T.tanh(gate[i, j]) * wave[i, j]
            T.copy(gate, Out[row * block_M, column * block_N])

    return gated


def reference(x, w, v):
    """The halves are those of each tile, and not of the whole row."""
    first_half = torch.arange(v.shape[1], device=v.device) % BLOCK_N < BLOCK_N // 2
    wave = x @ v
    return torch.tanh(x @ w) * torch.where(first_half, wave.cos(), wave.sin())


def inputs(device, M, N, K):
    x = torch.randn(M, K, dtype=torch.float16, device=device)
    w, v = (torch.randn(K, N, dtype=torch.float16, device=device) / K**0.5 for _ in range(2))
    return x, w, v


def check(kernel, device, **sizes):
    x, w, v = inputs(device, **sizes)
    wanted = reference(x.float(), w.float(), v.float())
    # An angle between 4 and 8 moves by up to 0.002 when it is rounded to float16.
    torch.testing.assert_close(kernel(x, w, v).float(), wanted, rtol=2e-3, atol=3e-3)


if __name__ == "__main__":
    device, sizes = ("cuda", FULL) if torch.cuda.is_available() else ("cpu", SMALL)
    kernel = make(**sizes)
    check(kernel, device, **sizes)
    print(kernel.report())
    profiler, (x, w, v) = kernel.get_profiler(), inputs(device, **sizes)
    ours, theirs = profiler.do_bench(), profiler.do_bench(lambda: reference(x, w, v))
    print(f"{sizes} matches PyTorch, and takes {ours:.3f} ms against its {theirs:.3f} ms")
