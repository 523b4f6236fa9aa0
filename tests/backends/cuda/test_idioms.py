"""Kernels as their users write them, at the tile sizes that they use. Each is right, and is built well for Hopper."""

import math

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as T

HALF, FLOAT, INT = "float16", "float32", "int32"
LOG2_E = 1.44269504


def halves(*shape, scale=1.0):
    return (torch.randn(shape) * scale).half()


def attend(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask)


class Softmax:
    """Online softmax: the running row max and row sum."""

    def __init__(self, rows, head_dim):
        self.row_max, self.total = T.alloc_fragment(rows, FLOAT), T.alloc_fragment(rows, FLOAT)
        self.scale = LOG2_E / math.sqrt(head_dim)
        T.fill(self.row_max, -T.infinity(FLOAT))
        T.clear(self.total)


@T.macro
def weigh(state, score, weight, out):
    rows, row_max, total, scale = score.shape[0], state.row_max, state.total, state.scale
    before, shrink, added = (T.alloc_fragment(rows, FLOAT) for _ in range(3))
    T.copy(row_max, before)
    T.reduce_max(score, row_max, dim=1, clear=False)
    for i in T.Parallel(rows):
        shrink[i] = T.exp2(before[i] * scale - row_max[i] * scale)
    for i, j in T.Parallel(*score.shape):
        score[i, j] = T.exp2(score[i, j] * scale - row_max[i] * scale)
    T.reduce_sum(score, added, dim=1)
    for i in T.Parallel(rows):
        total[i] = total[i] * shrink[i] + added[i]
    T.copy(score, weight)
    for i, j in T.Parallel(*out.shape):
        out[i, j] *= shrink[i]


@T.macro
def normalise(state, out):
    for i, j in T.Parallel(*out.shape):
        out[i, j] /= state.total[i]


def causal_attention(length=300, head_dim=128, tile=128, threads=256, sparse=False):
    """The mask is the accumulator's first value. A sparse kernel keeps its row of the block mask in a fragment."""
    shape, tiles = (length, 2, head_dim), tw.cdiv(length, tile)

    @T.prim_func
    def main(
        Q: T.Tensor(shape, HALF),
        K: T.Tensor(shape, HALF),
        V: T.Tensor(shape, HALF),
        Blocks: T.Tensor((tiles, tiles), "bool"),
        Y: T.Tensor(shape, HALF),
    ):
        with T.Kernel(tiles, 2, threads=threads) as (row, head):
            q, k, v, staged = (T.alloc_shared((tile, head_dim), HALF) for _ in range(4))
            score, weight = T.alloc_fragment((tile, tile), FLOAT), T.alloc_fragment((tile, tile), HALF)
            out, wanted = T.alloc_fragment((tile, head_dim), FLOAT), T.alloc_fragment(tiles, "bool")
            state = Softmax(tile, head_dim)
            T.copy(Q[row * tile : (row + 1) * tile, head, :], q)
            T.copy(Blocks[row, :], wanted)
            T.clear(out)
            for step in T.Pipelined(row + 1, num_stages=2):
                if not sparse or wanted[step]:
                    T.copy(K[step * tile : (step + 1) * tile, head, :], k)
                    for i, j in T.Parallel(tile, tile):
                        score[i, j] = T.if_then_else(row * tile + i >= step * tile + j, 0, -T.infinity(FLOAT))
                    T.gemm(q, k, score, transpose_B=True)
                    weigh(state, score, weight, out)
                    T.copy(V[step * tile : (step + 1) * tile, head, :], v)
                    T.gemm(weight, v, out)
            normalise(state, out)
            T.copy(out, staged)
            T.copy(staged, Y[row * tile : (row + 1) * tile, head, :])

    q, k, v = halves(3, *shape)
    blocks = (torch.rand(tiles, tiles) > 0.5 * sparse).fill_diagonal_(True)
    mask = blocks.repeat_interleave(tile, 0).repeat_interleave(tile, 1)[:length, :length].tril()
    return main, (q, k, v, blocks), attend(*(x.transpose(0, 1) for x in (q, k, v)), mask).transpose(0, 1)


def block_sparse_attention():
    return causal_attention(head_dim=64, tile=64, threads=128, sparse=True)


def latent_decode(length=192, head_dim=256, rotary=64, heads=64, tile=64):
    """Two warpgroups share each row, and one tile is both the keys and the values."""

    @T.prim_func
    def main(
        Q: T.Tensor((heads, head_dim + rotary), HALF),
        Cache: T.Tensor((length, head_dim + rotary), HALF),
        Y: T.Tensor((heads, head_dim), HALF),
    ):
        with T.Kernel(1, threads=256):
            q, q_rotary = T.alloc_shared((heads, head_dim), HALF), T.alloc_shared((heads, rotary), HALF)
            latent, k_rotary = T.alloc_shared((tile, head_dim), HALF), T.alloc_shared((tile, rotary), HALF)
            score, weight = T.alloc_fragment((heads, tile), FLOAT), T.alloc_shared((heads, tile), HALF)
            out, state = T.alloc_fragment((heads, head_dim), FLOAT), Softmax(heads, head_dim + rotary)
            T.copy(Q[0, 0], q)
            T.copy(Q[0, head_dim], q_rotary)
            T.clear(out)
            for step in T.Pipelined(length // tile, num_stages=2):
                T.copy(Cache[step * tile, 0], latent)
                T.copy(Cache[step * tile, head_dim], k_rotary)
                T.gemm(q, latent, score, transpose_B=True, clear_accum=True)
                T.gemm(q_rotary, k_rotary, score, transpose_B=True)
                weigh(state, score, weight, out)
                T.gemm(weight, latent, out)
            normalise(state, out)
            T.copy(out, Y)

    q, cache = halves(heads, head_dim + rotary), halves(length, head_dim + rotary)
    return main, (q, cache), attend(q, cache, cache[:, :head_dim])


def split_decode(length=768, head_dim=128, heads=8, splits=3, tile=64):
    """Fewer heads than rows, a range of keys for each block, and a second kernel that merges the ranges."""

    @T.prim_func
    def main(
        Q: T.Tensor((heads, head_dim), HALF),
        K: T.Tensor((length, head_dim), HALF),
        V: T.Tensor((length, head_dim), HALF),
        Y: T.Tensor((heads, head_dim), HALF),
    ):
        Logs, Parts = T.alloc_global((heads, splits), FLOAT), T.alloc_global((heads, splits, head_dim), HALF)
        with T.Kernel(splits, threads=128) as split:
            q, k, v = (T.alloc_shared((tile, head_dim), HALF) for _ in range(3))
            score, weight = T.alloc_fragment((tile, tile), FLOAT), T.alloc_fragment((tile, tile), HALF)
            out, state = T.alloc_fragment((tile, head_dim), FLOAT), Softmax(tile, head_dim)
            T.copy(Q[0, 0], q)
            T.clear(out)
            for step in T.Pipelined(length // splits // tile, num_stages=2):
                first = length // splits * split + step * tile
                T.copy(K[first, 0], k)
                T.clear(score)
                T.gemm(q, k, score, transpose_B=True)
                weigh(state, score, weight, out)
                T.copy(V[first, 0], v)
                T.gemm(weight, v, out)
            normalise(state, out)
            for i in T.Parallel(heads):
                Logs[i, split] = T.log2(state.total[i]) + state.row_max[i] * state.scale
            T.copy(out[:heads, :], Parts[:, split, :])
        with T.Kernel(heads, threads=128) as head:
            logs = T.alloc_fragment((splits, head_dim), FLOAT)
            row_max, total, merged = (T.alloc_fragment(head_dim, FLOAT) for _ in range(3))
            for s, j in T.Parallel(splits, head_dim):
                logs[s, j] = Logs[head, s]
            T.reduce_max(logs, row_max, dim=0)
            T.clear(total)
            T.clear(merged)
            for s in T.serial(splits):
                for j in T.Parallel(head_dim):
                    share = T.exp2(logs[s, j] - row_max[j])
                    total[j] += share
                    merged[j] += Parts[head, s, j] * share
            for j in T.Parallel(head_dim):
                Y[head, j] = merged[j] / total[j]

    q, k, v = halves(heads, head_dim), halves(length, head_dim), halves(length, head_dim)
    return main, (q, k, v), attend(q, k, v)


def stream_k(size=256, k=320, workers=3):
    """Each block takes an equal share of all the tiles' steps, and adds the tiles that it shares atomically."""
    steps, across = k // 32, size // 128
    share = tw.cdiv(across * across * steps, workers)

    @T.prim_func
    def main(X: T.Tensor((size, k), HALF), W: T.Tensor((size, k), HALF), Y: T.Tensor((size, size), FLOAT)):
        with T.Kernel(workers, threads=256) as worker:
            x, w = T.alloc_shared((128, 32), HALF), T.alloc_shared((128, 32), HALF)
            total, start = T.alloc_fragment((128, 128), FLOAT), T.alloc_var(INT, worker * share)
            last = T.min((worker + 1) * share, across * across * steps)
            while start < last:
                count = T.min(steps - start % steps, last - start)
                row, column = start // steps // across * 128, start // steps % across * 128
                T.clear(total)
                for step in T.Pipelined(count, num_stages=3):
                    T.copy(X[row, (start % steps + step) * 32], x)
                    T.copy(W[column, (start % steps + step) * 32], w)
                    T.gemm(x, w, total, transpose_B=True)
                if count == steps:
                    T.copy(total, Y[row, column])
                else:
                    T.atomic_add(Y[row, column], total)
                start += count

    x, w = halves(2, size, k, scale=0.25)
    return main, (x, w), x.float() @ w.float().T


def four_bit_weights(m=128, n=256, k=384, tile=128, group=32):
    """Weights are unpacked in registers, and are the first operand."""

    @T.prim_func
    def main(
        X: T.Tensor((m, k), HALF),
        W: T.Tensor((n, k // 2), "uint8"),
        Scales: T.Tensor((n, k // group), HALF),
        Y: T.Tensor((n, m), HALF),
    ):
        with T.Kernel(n // tile, threads=256) as row:
            x, w = T.alloc_shared((m, tile), HALF), T.alloc_shared((tile, tile // 2), "uint8")
            packed, plain = T.alloc_fragment((tile, tile // 2), "uint8"), T.alloc_fragment((tile, tile), HALF)
            total = T.alloc_fragment((tile, m), FLOAT)
            T.clear(total)
            for step in T.Pipelined(k // tile, num_stages=2):
                T.copy(X[0, step * tile], x)
                T.copy(W[row * tile, step * tile // 2], w)
                T.copy(w, packed)
                for i, j in T.Parallel(tile, tile):
                    level = ((packed[i, j // 2] >> (j % 2 * 4)) & 15).astype(HALF) - 8
                    plain[i, j] = level * Scales[row * tile + i, (step * tile + j) // group]
                T.gemm(plain, x, total, transpose_B=True)
            T.copy(total, Y[row * tile, 0])

    x, w, scales = halves(m, k, scale=0.1), torch.randint(256, (n, k // 2)).byte(), halves(n, k // group, scale=0.1)
    plain = (torch.stack([w & 15, w >> 4], -1).view(n, k).half() - 8) * scales.repeat_interleave(group, 1)
    return main, (x, w, scales), plain.float() @ x.float().T


def linear_attention(length=192, keys=128, values=64, chunk=64):
    """Four GEMMs in each step, and a state that is an accumulator and an operand in turn."""

    @T.prim_func
    def main(
        Q: T.Tensor((length, keys), HALF),
        K: T.Tensor((length, keys), HALF),
        V: T.Tensor((length, values), HALF),
        Y: T.Tensor((length, values), FLOAT),
    ):
        with T.Kernel(1, threads=128):
            q, k, v = (T.alloc_shared((chunk, width), HALF) for width in (keys, keys, values))
            state, past = T.alloc_fragment((keys, values), FLOAT), T.alloc_shared((keys, values), HALF)
            score, weight = T.alloc_fragment((chunk, chunk), FLOAT), T.alloc_shared((chunk, chunk), HALF)
            out = T.alloc_fragment((chunk, values), FLOAT)
            T.clear(state)
            for step in T.Pipelined(length // chunk, num_stages=2):
                for i, j in T.Parallel(chunk, keys):
                    q[i, j] = Q[step * chunk + i, j] * 0.125
                T.copy(K[step * chunk, 0], k)
                T.copy(V[step * chunk, 0], v)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(chunk, chunk):
                    weight[i, j] = T.if_then_else(i >= j, score[i, j], 0)
                T.gemm(weight, v, out, clear_accum=True)
                T.copy(state, past)
                T.gemm(k, v, state, transpose_A=True)
                T.gemm(q, past, out)
                T.copy(out, Y[step * chunk, 0])

    q, k, v = (halves(length, width, scale=0.5) for width in (keys, keys, values))
    return main, (q, k, v), (q.float() / 8 @ k.float().T).tril() @ v.float()


def wide_layer_norm(m=5, n=5120, rows=2):
    @T.prim_func
    def main(X: T.Tensor((m, n), HALF), Gain: T.Tensor(n, HALF), Y: T.Tensor((m, n), HALF)):
        with T.Kernel(T.ceildiv(m, rows), threads=256) as block:
            x, squares = T.alloc_fragment((rows, n), FLOAT), T.alloc_fragment((rows, n), FLOAT)
            gain, sums = T.alloc_fragment(n, HALF), T.alloc_fragment(rows, FLOAT)
            T.copy(X[block * rows, 0], x)
            T.copy(Gain, gain)
            T.reduce_sum(x, sums, dim=1)
            for i, j in T.Parallel(rows, n):
                x[i, j] -= sums[i] / n
                squares[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(squares, sums, dim=1)
            for i, j in T.Parallel(rows, n):
                Y[block * rows + i, j] = x[i, j] * T.rsqrt(sums[i] / n + 1e-5) * gain[j]

    x, gain = halves(m, n), halves(n)
    return main, (x, gain), F.layer_norm(x.float(), (n,), gain.float())


def top_k(m=100, n=128, k=6, rows=64):
    @T.prim_func
    def main(X: T.Tensor((m, n), FLOAT), Y: T.Tensor((m, k), INT)):
        with T.Kernel(T.ceildiv(m, rows), threads=128) as block:
            x, row_max = T.alloc_fragment((rows, n), FLOAT), T.alloc_fragment(rows, FLOAT)
            places, best = T.alloc_fragment((rows, n), INT), T.alloc_fragment(rows, INT)
            T.copy(X[block * rows, 0], x)
            for rank in T.serial(k):
                T.reduce_max(x, row_max, dim=1)
                for i, j in T.Parallel(rows, n):
                    places[i, j] = T.if_then_else(x[i, j] == row_max[i], j, -1)
                T.reduce_max(places, best, dim=1)
                for i, j in T.Parallel(rows, n):
                    x[i, j] = T.if_then_else(best[i] == j, -T.infinity(FLOAT), x[i, j])
                for i in T.Parallel(rows):
                    Y[block * rows + i, rank] = best[i]

    x = torch.randn(m, n)
    return main, (x,), x.topk(k).indices


# Each idiom, and what its report must mention.
IDIOMS = {
    causal_attention: ("A in registers", "overlaps the arithmetic", "ping-pong", "TMA store"),
    block_sparse_attention: ("A in registers", "TMA load"),
    latent_decode: ("computes `score` alone", "TMA load"),
    split_decode: ("A in registers", "overlaps the arithmetic"),
    stream_k: ("TMA load", "overlaps the next step"),
    four_bit_weights: ("A in registers", "TMA load"),
    linear_attention: ("wgmma", "TMA load"),
    wide_layer_norm: ("vector load", "vector store"),
    top_k: ("shuffle",),
}


@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_idiom_is_right(idiom, target, device):
    program, inputs, want = idiom()
    got = torch.zeros(want.shape, dtype=program.program.params[-1].dtype.as_torch(), device=device)
    tw.compile(program, target=target)(*(x.to(device) for x in inputs), got)
    tolerance = 2e-3 * got.is_floating_point()
    torch.testing.assert_close(got.cpu().float(), want.float(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_idiom_misses_no_fast_path_on_hopper(idiom):
    report = tw.compile(idiom()[0], target="cuda -arch=sm_90a").report()
    assert all(words in str(report) for words in IDIOMS[idiom]), report
    assert not report.stack_bytes and not report.serialised, report
    assert all("is not stored by TMA" in remark.message for remark in report.kernels[0].remarks), report
