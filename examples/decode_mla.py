"""Decoding with multi-head latent attention (MLA). All heads share one cached vector per token.

That vector is a latent part, which serves as both key and value, and then a rotary part, which is only in the key.
"""

import torch
from common import FAST_MATH, LOG2_E, advance_softmax, finish_softmax, halves, main, start_softmax

import tilewright as tw
import tilewright.language as T

FULL = {"batch": 64, "heads": 128, "capacity": 4096, "latent": 512, "rotary": 64}
SMALL = {"batch": 2, "heads": 24, "capacity": 200, "latent": 128, "rotary": 64}


@tw.jit(out_idx=[-1], pass_configs=FAST_MATH)
def make(batch, heads, capacity, latent, rotary, block_H=64, block_K=64, stages=2, threads=256):
    width = latent + rotary
    scale = LOG2_E / width**0.5

    @T.prim_func
    def decode_mla(
        Q: T.Tensor((batch, heads, width), "float16"),
        Cache: T.Tensor((batch, capacity, width), "float16"),
        Lengths: T.Tensor((batch,), "int32"),
        Out: T.Tensor((batch, heads, latent), "float16"),
    ):
        with T.Kernel(T.ceildiv(heads, block_H), batch, threads=threads) as (h, b):
            q = T.alloc_shared((block_H, width), "float16")
            cached = T.alloc_shared((block_K, width), "float16")
            scores = T.alloc_fragment((block_H, block_K), "float32")
            # Two warpgroups share the columns of the wide result, so both need all the weights.
            weights = T.alloc_shared((block_H, block_K), "float16")
            length = Lengths[b]

            T.copy(Q[b, h * block_H, 0], q)
            total, row_max, row_sum = start_softmax(block_H, latent)
            for step in T.Pipelined(T.ceildiv(length, block_K), num_stages=stages):
                key = step * block_K
                T.copy(Cache[b, key, 0], cached)
                T.gemm(q, cached, scores, transpose_B=True, clear_accum=True)
                advance_softmax(scores, lambda i, j, key=key: key + j < length, scale, total, row_max, row_sum, lag=8)
                T.copy(scores, weights)
                T.gemm(weights, cached[:, :latent], total)
            finish_softmax(total, row_sum)
            T.copy(total, Out[b, h * block_H, 0])

    return decode_mla


def inputs(device, batch, heads, capacity, latent, rotary):
    lengths = capacity - torch.arange(batch, dtype=torch.int32, device=device)
    return *halves(device, (batch, heads, latent + rotary), (batch, capacity, latent + rotary)), lengths


def reference(q, cache, lengths, latent):
    unused = torch.arange(cache.shape[1], device=q.device) >= lengths[:, None, None]
    scores = (q * q.shape[-1] ** -0.5) @ cache.mT
    return scores.masked_fill_(unused, -torch.inf).softmax(-1) @ cache[..., :latent]


def check(kernel, device, **sizes):
    q, cache, lengths = inputs(device, **sizes)
    wanted = reference(q.float(), cache.float(), lengths, sizes["latent"])
    torch.testing.assert_close(kernel(q, cache, lengths).float(), wanted, rtol=2e-3, atol=5e-4)


if __name__ == "__main__":
    main(make, inputs, check, FULL, SMALL)
