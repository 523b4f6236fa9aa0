"""Split-KV decoding. One new token per sequence gives too few blocks to fill a GPU, so the keys are split too.

One kernel attends to each split, and a second merges the results. A group of query heads shares each head of keys.
The last tile is moved back to end with its sequence, since a weight of 0 would not hide a NaN in the cache's rest.
"""

import torch
import torch.nn.functional as F
from common import FAST_MATH, LOG2_E, advance_softmax, halves, main, merge_splits, start_softmax

import tilewright as tw
import tilewright.language as T

FULL = {"batch": 4, "heads": 8, "group": 8, "capacity": 16384, "dim": 128, "splits": 4}
SMALL = {"batch": 2, "heads": 2, "group": 3, "capacity": 300, "dim": 64, "splits": 3}
ROWS = 64  # The fewest that wgmma takes. The padding costs little, because loading the keys takes longer.


@tw.jit(out_idx=[-1], pass_configs=FAST_MATH)
def make(batch, heads, group, capacity, dim, splits, block_K=128, stages=2):
    assert group <= ROWS
    Tokens = T.Tensor((batch, heads, group, dim), "float16")
    Cache = T.Tensor((batch, heads, capacity, dim), "float16")
    scale = LOG2_E / dim**0.5

    @T.prim_func
    def decode_split(Q: Tokens, K: Cache, V: Cache, Lengths: T.Tensor((batch,), "int32"), Out: Tokens):
        Totals = T.alloc_global((batch, heads, splits, group, dim), "float32")
        RowMaxima = T.alloc_global((batch, heads, splits, group), "float32")
        RowSums = T.alloc_global((batch, heads, splits, group), "float32")

        with T.Kernel(splits, heads, batch, threads=128) as (split, h, b):
            q = T.alloc_shared((ROWS, dim), "float16")
            k = T.alloc_shared((block_K, dim), "float16")
            v = T.alloc_shared((block_K, dim), "float16")
            scores = T.alloc_fragment((ROWS, block_K), "float32")
            weights = T.alloc_fragment((ROWS, block_K), "float16")
            length = Lengths[b]
            steps = T.ceildiv(length, block_K)

            T.copy(Q[b, h, 0, 0], q)
            total, row_max, row_sum = start_softmax(ROWS, dim)
            for step in T.Pipelined(split * steps // splits, (split + 1) * steps // splits, num_stages=stages):
                overhang = T.max((step + 1) * block_K - length, 0)
                key = step * block_K - overhang  # Rows before the first read as zeros.
                T.copy(K[b, h, key, 0], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                advance_softmax(scores, lambda i, j, seen=overhang: j >= seen, scale, total, row_max, row_sum)
                T.copy(scores, weights)
                T.copy(V[b, h, key, 0], v)
                T.gemm(weights, v, total)
            T.copy(total, Totals[b, h, split, 0, 0])
            T.copy(row_max, RowMaxima[b, h, split, 0])
            T.copy(row_sum, RowSums[b, h, split, 0])

        merge_splits(Totals, RowMaxima, RowSums, scale, Out)

    return decode_split


def inputs(device, batch, heads, group, capacity, dim, splits):
    lengths = torch.linspace(capacity, 5, batch, device=device).int()
    return *halves(device, (batch, heads, group, dim), *[(batch, heads, capacity, dim)] * 2), lengths


def check(kernel, device, **sizes):
    q, k, v, lengths = inputs(device, **sizes)
    for b, length in enumerate(lengths.tolist()):
        k[b, :, length:] = v[b, :, length:] = torch.nan
    out = kernel(q, k, v, lengths)
    for b, length in enumerate(lengths.tolist()):
        wanted = F.scaled_dot_product_attention(q[b].float(), k[b, :, :length].float(), v[b, :, :length].float())
        torch.testing.assert_close(out[b].float(), wanted, rtol=2e-3, atol=2e-3 * wanted.std().item())


if __name__ == "__main__":
    main(make, inputs, check, FULL, SMALL)
