"""Causal attention over sequences of different lengths, packed end to end with no padding."""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from common import FAST_MATH, LOG2_E, advance_softmax, finish_softmax, halves, main, start_softmax

import tilewright as tw
import tilewright.language as T

FULL = {"heads": 16, "dim": 128}
SMALL = {"heads": 2, "dim": 64}
LENGTHS = {"cuda": (4096, 1, 2500, 0, 777, 3333, 128, 4000), "cpu": (150, 1, 0, 70)}


@tw.jit(out_idx=[-1], pass_configs=FAST_MATH)
def make(heads, dim, block_Q=128, block_K=128, stages=2, threads=256):
    tokens, bounds = T.dynamic("tokens, bounds")
    Packed = T.Tensor((tokens, heads, dim), "float16")
    scale = LOG2_E / dim**0.5

    @T.prim_func
    def attention_varlen(
        Q: Packed, K: Packed, V: Packed, Starts: T.Tensor((bounds,), "int32"), longest: T.int32, Out: Packed
    ):
        with T.Kernel(T.ceildiv(longest, block_Q), heads, bounds - 1, threads=threads) as (row, h, sequence):
            q = T.alloc_shared((block_Q, dim), "float16")
            k = T.alloc_shared((block_K, dim), "float16")
            v = T.alloc_shared((block_K, dim), "float16")
            scores = T.alloc_fragment((block_Q, block_K), "float32")
            weights = T.alloc_fragment((block_Q, block_K), "float16")
            start = Starts[sequence]
            first = start + row * block_Q
            end = T.min(first + block_Q, Starts[sequence + 1])

            if first < end:
                T.copy(Q[first : first + block_Q, h, :], q)
                total, row_max, row_sum = start_softmax(block_Q, dim)
                for step in T.Pipelined(T.ceildiv(end - start, block_K), num_stages=stages):
                    key = start + step * block_K
                    T.copy(K[key : key + block_K, h, :], k)
                    T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                    # The causal mask also hides the keys of the next sequence.
                    advance_softmax(scores, lambda i, j, key=key: key + j <= first + i, scale, total, row_max, row_sum)
                    T.copy(scores, weights)
                    T.copy(V[key : key + block_K, h, :], v)
                    T.gemm(weights, v, total)
                finish_softmax(total, row_sum)
                T.copy(total, Out[first:end, h, :])  # No write passes the end of a slice.

    return attention_varlen


def inputs(device, heads, dim):
    lengths = LENGTHS[device]
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    return *halves(device, *[(sum(lengths), heads, dim)] * 3), starts, max(lengths)


def check(kernel, device, **sizes):
    *qkv, starts, longest = inputs(device, **sizes)
    out = kernel(*qkv, starts, longest)
    for start, end in pairwise(starts.unique().tolist()):
        wanted = F.scaled_dot_product_attention(*(x[start:end].transpose(0, 1).float() for x in qkv), is_causal=True)
        torch.testing.assert_close(out[start:end].transpose(0, 1).float(), wanted, rtol=2e-3, atol=2e-3)


if __name__ == "__main__":
    main(make, inputs, check, FULL, SMALL)
