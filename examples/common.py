"""What several examples share: the online softmax that attention.py spells out, inputs, and a script's last lines."""

import torch
from tilewright.profiler import do_bench

import tilewright.language as T

LOG2_E = 1.4426950408889634  # exp(x) is exp2(x * LOG2_E).
FAST_MATH = {"tl.enable_fast_math": True}


@T.macro
def start_softmax(rows, dim):
    """Each row's weighted sum of values, its greatest score, and the sum of its weights relative to that."""
    total = T.alloc_fragment((rows, dim), "float32")
    row_max = T.alloc_fragment((rows,), "float32")
    row_sum = T.alloc_fragment((rows,), "float32")
    T.clear(total)
    T.clear(row_sum)
    T.fill(row_max, -T.infinity("float32"))
    return total, row_max, row_sum


@T.macro
def advance_softmax(scores, visible, scale, total, row_max, row_sum, lag=0):
    """Turns the scores where `visible(i, j)` into weights, and the rest into 0. A row's first tile must show a key.

    With a `lag`, a row keeps its old maximum until a weight would pass 2^lag, so `total` is seldom rescaled.
    """
    decay = T.alloc_fragment(row_max.shape, "float32")
    for i, j in T.Parallel(*scores.shape):
        scores[i, j] = T.if_then_else(visible(i, j), scores[i, j], -T.infinity("float32"))
    T.copy(row_max, decay)
    T.reduce_max(scores, row_max, dim=1, clear=False)
    for i in T.Parallel(*row_max.shape):
        if lag:
            row_max[i] = T.if_then_else((row_max[i] - decay[i]) * scale > lag, row_max[i], decay[i])
        decay[i] = T.exp2((decay[i] - row_max[i]) * scale)
        row_sum[i] *= decay[i]
    for i, j in T.Parallel(*scores.shape):
        scores[i, j] = T.exp2(scores[i, j] * scale - row_max[i] * scale)
    T.reduce_sum(scores, row_sum, dim=1, clear=False)
    for i, j in T.Parallel(*total.shape):
        if not lag or decay[i] != 1:
            total[i, j] *= decay[i]


@T.macro
def finish_softmax(total, row_sum):
    for i, j in T.Parallel(*total.shape):
        total[i, j] /= row_sum[i]


@T.macro
def merge_splits(Totals, RowMaxima, RowSums, scale, Out):
    """A kernel that joins the softmaxes of a sequence's splits. A split with no keys gets a share of 0."""
    batch, heads, splits, group, dim = Totals.shape
    with T.Kernel(group, heads, batch, threads=dim) as (g, h, b):
        row_maxima = [RowMaxima[b, h, split, g] for split in range(splits)]
        shares = [T.exp2((row_max - max(row_maxima)) * scale) for row_max in row_maxima]
        whole = sum(share * RowSums[b, h, split, g] for split, share in enumerate(shares))
        for j in T.Parallel(dim):
            Out[b, h, g, j] = sum(share * Totals[b, h, split, g, j] for split, share in enumerate(shares)) / whole


def halves(device, *shapes):
    return [torch.randn(shape, dtype=torch.float16, device=device) for shape in shapes]


def gemm_operands(device, M, N, K, **_):
    a, b = halves(device, (M, K), (K, N))
    return a, b / K**0.5


def check_gemm(kernel, device, **sizes):
    a, b = gemm_operands(device, **sizes)
    torch.testing.assert_close(kernel(a, b).float(), a.float() @ b.float(), rtol=1e-3, atol=1e-3)


def main(make, inputs, check, full, small):
    """Checks and times an example: at its full size on a GPU, and otherwise at its small size on the CPU."""
    device, sizes = ("cuda", full) if torch.cuda.is_available() else ("cpu", small)
    kernel, arguments = make(**sizes), inputs(device, **sizes)
    check(kernel, device, **sizes)
    print(kernel.report())
    print(f"{sizes} matches PyTorch, and takes {do_bench(lambda: kernel(*arguments), device=device):.3f} ms")
