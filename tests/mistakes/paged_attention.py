"""Decoding attention over a paged KV cache. The tests plant mistakes in this text."""

import math  # noqa: F401

import torch

import tilewright.language as T

GROUP, DIM, PAGE = 16, 32, 16
batch, pages, width = T.dynamic("batch, pages, width")


@T.prim_func
def main(
    Q: T.Tensor((batch, GROUP, DIM), "float16"),
    K: T.Tensor((pages, PAGE, DIM), "float16"),
    V: T.Tensor((pages, PAGE, DIM), "float16"),
    Table: T.Tensor((batch, width), "int32"),
    Lengths: T.Tensor((batch,), "int32"),
    Out: T.Tensor((batch, GROUP, DIM), "float32"),
):
    with T.Kernel(batch, threads=32) as seq:
        q = T.alloc_shared((GROUP, DIM), "float16")
        k = T.alloc_shared((PAGE, DIM), "float16")
        v = T.alloc_shared((PAGE, DIM), "float16")
        scores = T.alloc_fragment((GROUP, PAGE), "float32")
        probs = T.alloc_fragment((GROUP, PAGE), "float16")
        acc = T.alloc_fragment((GROUP, DIM), "float32")
        row_max = T.alloc_fragment((GROUP,), "float32")
        old_max = T.alloc_fragment((GROUP,), "float32")
        scale = T.alloc_fragment((GROUP,), "float32")
        page_sum = T.alloc_fragment((GROUP,), "float32")
        row_sum = T.alloc_fragment((GROUP,), "float32")
        length = Lengths[seq]
        T.copy(Q[seq, :, :], q)
        T.clear(acc)
        T.clear(row_sum)
        T.fill(row_max, -T.infinity("float32"))
        for step in T.Pipelined(T.ceildiv(length, PAGE), num_stages=2):
            page = Table[seq, step]
            T.copy(K[page, :, :], k)
            T.copy(V[page, :, :], v)
            T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(GROUP, PAGE):
                scores[i, j] = T.if_then_else(step * PAGE + j < length, scores[i, j] * DIM**-0.5, -1e30)
            T.copy(row_max, old_max)
            T.reduce_max(scores, row_max, dim=1, clear=False)
            for i in T.Parallel(GROUP):
                scale[i] = T.exp(old_max[i] - row_max[i])
            for i, j in T.Parallel(GROUP, PAGE):
                scores[i, j] = T.exp(scores[i, j] - row_max[i])
            T.reduce_sum(scores, page_sum, dim=1)
            for i in T.Parallel(GROUP):
                row_sum[i] = row_sum[i] * scale[i] + page_sum[i]
            for i, d in T.Parallel(GROUP, DIM):
                acc[i, d] *= scale[i]
            T.copy(scores, probs)
            T.gemm(probs, v, acc)
        for h, d in T.Parallel(GROUP, DIM):
            Out[seq, h, d] = acc[h, d] / row_sum[h]


def inputs():
    q, k, v = torch.randn(2, GROUP, DIM), torch.randn(5, PAGE, DIM), torch.randn(5, PAGE, DIM)
    table, lengths = torch.tensor([[3, 0, 4], [1, 2, 0]]), torch.tensor([41, 20])
    return q.half(), k.half(), v.half(), table.int(), lengths.int()


def reference(q, k, v, table, lengths):
    rows = []
    for query, own, length in zip(q.float(), table, lengths, strict=True):
        keys, values = (each[own].flatten(0, 1)[:length].float() for each in (k, v))
        rows.append((query @ keys.T * DIM**-0.5).softmax(-1) @ values)
    return torch.stack(rows)
