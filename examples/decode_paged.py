"""Paged attention: split-KV decoding from a pool of small pages, which a block table deals out to the sequences.

A tile of keys is several pages, each fetched by a load of its own. The load that would pass a sequence's end is moved
back to stop there, since the rest of that page may hold NaNs, which a weight of 0 would not hide.
"""

from functools import partial

import torch
import torch.nn.functional as F
from common import FAST_MATH, LOG2_E, advance_softmax, halves, main, merge_splits, start_softmax

import tilewright as tw
import tilewright.language as T

FULL = {"batch": 32, "heads": 8, "group": 4, "capacity": 8192, "dim": 128, "page": 16, "splits": 4}
SMALL = {"batch": 3, "heads": 2, "group": 3, "capacity": 320, "dim": 64, "page": 32, "splits": 2}
ROWS = 64  # The fewest that wgmma takes.


@tw.jit(out_idx=[-1], pass_configs=FAST_MATH)
def make(batch, heads, group, capacity, dim, page, splits, block_K=64, stages=2):
    assert group <= ROWS and (block_K % page == 0 or page % block_K == 0)
    Tokens = T.Tensor((batch, heads, group, dim), "float16")
    Pool = T.Tensor((T.dynamic("pages"), page, heads, dim), "float16")
    Table = T.Tensor((batch, T.ceildiv(capacity, page)), "int32")
    scale, run = LOG2_E / dim**0.5, min(page, block_K)

    @T.prim_func
    def decode_paged(Q: Tokens, K: Pool, V: Pool, Pages: Table, Lengths: T.Tensor((batch,), "int32"), Out: Tokens):
        Totals = T.alloc_global((batch, heads, splits, group, dim), "float32")
        RowMaxima = T.alloc_global((batch, heads, splits, group), "float32")
        RowSums = T.alloc_global((batch, heads, splits, group), "float32")

        with T.Kernel(heads, splits, batch, threads=128) as (h, split, b):
            q = T.alloc_shared((ROWS, dim), "float16")
            k = T.alloc_shared((block_K, dim), "float16")
            v = T.alloc_shared((block_K, dim), "float16")
            scores = T.alloc_fragment((ROWS, block_K), "float32")
            weights = T.alloc_fragment((ROWS, block_K), "float16")
            length = Lengths[b]
            steps = T.ceildiv(length, block_K)

            def overhang(token):
                return T.max(token + run - length, 0)

            def is_visible(i, j, key):
                return j % run >= overhang(key + j // run * run)

            def fetch(pool, key, tile):
                for row in list(range(0, block_K, run)):  # A Python loop, since TMA fills fixed parts of a tile.
                    token = key + row
                    number = T.if_then_else(token < length, Pages[b, token // page], -1)  # Page -1 reads as zeros.
                    first = token % page - T.min(overhang(token), run)  # So do the rows before a page's first.
                    T.copy(pool[number, first : first + run, h, :], tile[row : row + run, :])

            T.copy(Q[b, h, 0, 0], q)
            total, row_max, row_sum = start_softmax(ROWS, dim)
            for step in T.Pipelined(split * steps // splits, (split + 1) * steps // splits, num_stages=stages):
                key = step * block_K
                fetch(K, key, k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                advance_softmax(scores, partial(is_visible, key=key), scale, total, row_max, row_sum)
                T.copy(scores, weights)
                fetch(V, key, v)
                T.gemm(weights, v, total)
            T.copy(total, Totals[b, h, split, 0, 0])
            T.copy(row_max, RowMaxima[b, h, split, 0])
            T.copy(row_sum, RowSums[b, h, split, 0])

        merge_splits(Totals, RowMaxima, RowSums, scale, Out)

    return decode_paged


def inputs(device, batch, heads, group, capacity, dim, page, splits):
    pages = batch * -(-capacity // page)
    table = torch.randperm(pages, dtype=torch.int32, device=device).view(batch, -1)
    lengths = torch.linspace(capacity, 5, batch, device=device).int()
    return *halves(device, (batch, heads, group, dim), *[(pages, page, heads, dim)] * 2), table, lengths


def check(kernel, device, **sizes):
    q, k, v, table, lengths = inputs(device, **sizes)
    slots = (table[:, :, None] * sizes["page"] + torch.arange(sizes["page"], device=device)).flatten(1)
    unused = slots[torch.arange(slots.shape[1], device=device) >= lengths[:, None]]
    k.flatten(0, 1)[unused] = v.flatten(0, 1)[unused] = torch.nan
    out = kernel(q, k, v, table, lengths)
    for b, length in enumerate(lengths.tolist()):
        keys, values = (pool[table[b]].flatten(0, 1)[:length].transpose(0, 1).float() for pool in (k, v))
        wanted = F.scaled_dot_product_attention(q[b].float(), keys, values)
        torch.testing.assert_close(out[b].float(), wanted, rtol=2e-3, atol=2e-3 * wanted.std().item())


if __name__ == "__main__":
    main(make, inputs, check, FULL, SMALL)
