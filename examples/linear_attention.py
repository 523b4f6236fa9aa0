"""Gated linear attention: state = exp(gate) * state + outer(k, v), and out = q @ state, for each token in turn.

The kernel takes a chunk of tokens at a time. Within the chunk it is masked attention with no softmax, and all earlier
tokens contribute through the state. Gates are at most 0.
"""

import torch
from common import FAST_MATH, halves, main

import tilewright as tw
import tilewright.language as T

FULL = {"heads": 128, "length": 2048, "dim": 128}
SMALL = {"heads": 2, "length": 200, "dim": 64}


@tw.jit(out_idx=[-1], pass_configs=FAST_MATH)
def make(heads, length, dim, chunk=64, block_V=64, stages=2):
    Heads = T.Tensor((heads, length, dim), "float16")

    @T.prim_func
    def linear_attention(Q: Heads, K: Heads, V: Heads, Gates: T.Tensor((heads, length), "float32"), Out: Heads):
        with T.Kernel(T.ceildiv(dim, block_V), heads, threads=128) as (column, h):
            q, k = (T.alloc_shared((chunk, dim), "float16") for _ in range(2))
            v, v_faded = (T.alloc_shared((chunk, block_V), "float16") for _ in range(2))
            gates, fade = (T.alloc_shared((chunk,), "float32") for _ in range(2))
            scores = T.alloc_fragment((chunk, chunk), "float32")
            weights = T.alloc_fragment((chunk, chunk), "float16")
            out = T.alloc_fragment((chunk, block_V), "float32")
            state = T.alloc_fragment((dim, block_V), "float32")
            past = T.alloc_shared((dim, block_V), "float16")

            T.clear(state)
            for step in T.Pipelined(T.ceildiv(length, chunk), num_stages=stages):
                T.copy(Q[h, step * chunk, 0], q)
                T.copy(K[h, step * chunk, 0], k)
                T.copy(V[h, step * chunk, column * block_V], v)
                T.copy(Gates[h, step * chunk], gates)
                T.copy(state, past)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                T.gemm(q, past, out, clear_accum=True)
                T.cumsum(gates, fade)  # From token j to token i, the state shrinks by exp(fade[i] - fade[j]).

                for i, j in T.Parallel(chunk, block_V):
                    v_faded[i, j] = v[i, j] * T.exp(fade[chunk - 1] - fade[i])
                for i, j in T.Parallel(chunk, chunk):
                    gap = fade[i] - fade[j]
                    weights[i, j] = scores[i, j] * T.exp(T.if_then_else(j <= i, gap, -T.infinity("float32")))
                for i, j in T.Parallel(chunk, block_V):
                    out[i, j] *= T.exp(fade[i])
                for i, j in T.Parallel(dim, block_V):
                    state[i, j] *= T.exp(fade[chunk - 1])
                T.gemm(weights, v, out)
                T.gemm(k, v_faded, state, transpose_A=True)
                T.copy(out, Out[h, step * chunk, column * block_V])

    return linear_attention


def inputs(device, heads, length, dim):
    q, k, v = halves(device, *[(heads, length, dim)] * 3)
    return q / dim**0.5, k / 4, v, -torch.rand(heads, length, device=device) / 16


def check(kernel, device, heads, length, dim):
    q, k, v, gates = inputs(device, heads, length, dim)
    state, wanted = torch.zeros(heads, dim, dim, device=device), []
    for t in range(length):
        state = gates[:, t, None, None].exp() * state + k[:, t, :, None].float() * v[:, t, None].float()
        wanted.append(q[:, t, None].float() @ state)
    torch.testing.assert_close(kernel(q, k, v, gates).float(), torch.cat(wanted, dim=1), rtol=2e-3, atol=4e-3)


if __name__ == "__main__":
    main(make, inputs, check, FULL, SMALL)
