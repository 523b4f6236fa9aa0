"""A GEMM whose A is 2:4 sparse: of every four elements of a row, two are zero. The sparse tensor cores skip those."""

import torch
from common import gemm_operands, main

import tilewright as tw
import tilewright.language as T

FULL = {"M": 4096, "N": 4096, "K": 4096}
SMALL = {"M": 200, "N": 136, "K": 208}
COVERED = 16  # The columns of A whose places one int16 holds.


@tw.jit(out_idx=[-1])
def make(M, N, K, block_M=128, block_N=256, block_K=64, stages=3, threads=256):
    @T.prim_func
    def gemm_sparse(
        Kept: T.Tensor((M, K // 2), "float16"),
        Places: T.Tensor((K // COVERED, M), "int16"),  # Transposed, since a tile's rows would be too short for TMA.
        B: T.Tensor((K, N), "float16"),
        C: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (column, row):
            kept = T.alloc_shared((block_M, block_K // 2), "float16")
            places = T.alloc_shared((block_K // COVERED, block_M), "int16")
            b = T.alloc_shared((block_K, block_N), "float16")
            c = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(Kept[row * block_M, k * block_K // 2], kept)
                T.copy(Places[k * block_K // COVERED, row * block_M], places)
                T.copy(B[k * block_K, column * block_N], b)
                T.gemm_sp(kept, places, b, c, transpose_E=True)
            T.copy(c, C[row * block_M, column * block_N])

    return gemm_sparse


def prune(a):
    """Keeps the two largest of every four. Returns their values, and their places at two bits each, lowest first."""
    groups = a.unflatten(1, (-1, 4))
    places = groups.abs().topk(2).indices.sort().values
    packed = places.view(len(a), -1, 8) << torch.arange(0, 16, 2, device=a.device)
    return groups.gather(2, places).flatten(1), packed.sum(2).short().T.contiguous()


def inputs(device, M, N, K):
    a, b = gemm_operands(device, M, N, K)
    return *prune(a), b


def check(kernel, device, M, N, K):
    a, b = gemm_operands(device, M, N, K)
    groups = a.unflatten(1, (-1, 4))
    largest = groups.abs().topk(2).indices
    pruned = torch.zeros_like(groups).scatter(2, largest, groups.gather(2, largest)).flatten(1)
    torch.testing.assert_close(kernel(*prune(a), b).float(), pruned.float() @ b.float(), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    main(make, inputs, check, FULL, SMALL)
