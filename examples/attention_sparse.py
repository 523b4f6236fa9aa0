"""Block-sparse attention. Each block of queries has a list of the blocks of keys that it sees, and loads no others."""

import torch
import torch.nn.functional as F
from common import FAST_MATH, LOG2_E, advance_softmax, finish_softmax, halves, main, start_softmax

import tilewright as tw
import tilewright.language as T

FULL = {"heads": 16, "length": 8192, "dim": 128, "block": 128}
SMALL = {"heads": 2, "length": 300, "dim": 64, "block": 64}


@tw.jit(out_idx=[-1], pass_configs=FAST_MATH)
def make(heads, length, dim, block, stages=2):
    Heads = T.Tensor((heads, length, dim), "float16")
    blocks, scale = T.ceildiv(length, block), LOG2_E / dim**0.5

    @T.prim_func
    def attention_sparse(
        Q: Heads,
        K: Heads,
        V: Heads,
        Counts: T.Tensor((heads, blocks), "int32"),  # How long each list is: at least 1.
        Lists: T.Tensor((heads, blocks, blocks), "int32"),
        Out: Heads,
    ):
        with T.Kernel(blocks, heads, threads=2 * block) as (row, h):
            q, k, v = (T.alloc_shared((block, dim), "float16") for _ in range(3))
            scores = T.alloc_fragment((block, block), "float32")
            weights = T.alloc_fragment((block, block), "float16")

            T.copy(Q[h, row * block, 0], q)
            total, row_max, row_sum = start_softmax(block, dim)
            for step in T.Pipelined(Counts[h, row], num_stages=stages):
                key = Lists[h, row, step] * block  # Loads still run ahead, though their addresses are data.
                T.copy(K[h, key, 0], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                advance_softmax(scores, lambda i, j, key=key: key + j < length, scale, total, row_max, row_sum)
                T.copy(scores, weights)
                T.copy(V[h, key, 0], v)
                T.gemm(weights, v, total)
            finish_softmax(total, row_sum)
            T.copy(total, Out[h, row * block, 0])

    return attention_sparse


def inputs(device, heads, length, dim, block):
    """Each block sees itself, and a quarter of the others."""
    blocks = tw.cdiv(length, block)
    seen = (torch.rand(heads, blocks, blocks) + torch.eye(blocks) > 0.75).int().to(device)
    lists = seen.argsort(dim=-1, descending=True, stable=True)
    return *halves(device, *[(heads, length, dim)] * 3), seen.sum(-1).int(), lists.int()


def check(kernel, device, heads, length, dim, block):
    *qkv, counts, lists = inputs(device, heads, length, dim, block)
    out = kernel(*qkv, counts, lists)
    seen = lists.argsort(-1) < counts[..., None]
    owner = torch.arange(length, device=device) // block
    for h in range(heads):
        wanted = F.scaled_dot_product_attention(*(x[h].float() for x in qkv), seen[h, owner[:, None], owner])
        torch.testing.assert_close(out[h].float(), wanted, rtol=2e-3, atol=1e-3)


if __name__ == "__main__":
    main(make, inputs, check, FULL, SMALL)
