"""A mixture of experts' grouped GEMM, in one launch. Tokens are sorted by expert, and only the GPU knows how many."""

import torch
from common import halves, main

import tilewright as tw
import tilewright.language as T

FULL = {"tokens": 16384, "experts": 8, "N": 4096, "K": 4096}
SMALL = {"tokens": 300, "experts": 4, "N": 264, "K": 136}


@tw.jit(out_idx=[-1])
def make(tokens, experts, N, K, block_M=128, block_N=256, block_K=64, stages=3, threads=256):
    most_rows = tokens // block_M + experts  # Each expert may end with a tile that is not full.

    @T.prim_func
    def gemm_grouped(
        X: T.Tensor((tokens, K), "float16"),
        W: T.Tensor((experts, N, K), "float16"),
        Counts: T.Tensor((experts,), "int32"),
        Y: T.Tensor((tokens, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), most_rows, threads=threads) as (column, row):
            x = T.alloc_shared((block_M, block_K), "float16")
            w = T.alloc_shared((block_N, block_K), "float16")
            y = T.alloc_fragment((block_M, block_N), "float32")

            # This row of tiles belongs to the last expert that starts at or before it.
            expert, first, end, rows_before, tokens_before = (T.alloc_var("int32", 0) for _ in range(5))
            for e in T.unroll(experts):
                count = Counts[e]
                if rows_before <= row:
                    expert, first, end = e, tokens_before + (row - rows_before) * block_M, tokens_before + count
                rows_before += T.ceildiv(count, block_M)
                tokens_before += count

            if first < end:
                T.clear(y)
                for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                    T.copy(X[first, k * block_K], x)
                    T.copy(W[expert, column * block_N, k * block_K], w)
                    T.gemm(x, w, y, transpose_B=True)
                # The slice stops the store at the next expert's rows.
                T.copy(y, Y[first:end, column * block_N : (column + 1) * block_N])

    return gemm_grouped


def inputs(device, tokens, experts, N, K):
    popularity = torch.arange(experts).roll(1).float()  # The second expert gets no tokens.
    counts = torch.multinomial(popularity, tokens, replacement=True).bincount(minlength=experts)
    x, w = halves(device, (tokens, K), (experts, N, K))
    return x, w / K**0.5, counts.int().to(device)


def check(kernel, device, **sizes):
    x, w, counts = inputs(device, **sizes)
    wanted = torch.cat([own.float() @ w[e].float().T for e, own in enumerate(x.split(counts.tolist()))])
    torch.testing.assert_close(kernel(x, w, counts).float(), wanted, rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    main(make, inputs, check, FULL, SMALL)
