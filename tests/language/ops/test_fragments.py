"""The ways in which programs use fragments. None says which thread holds an element, and all must work."""

import pytest
import torch

import tilewright.language as T
from tests.language.helpers import check, run, whole

OPERAND = T.Tensor((64, 32), "float16")


@T.macro
def gram(X):
    """`X @ X.T`, in the layout that the tensor cores dictate."""
    x, matmul = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
    T.copy(X, x)
    T.gemm(x, x, matmul, transpose_B=True, clear_accum=True)
    return x, matmul


@pytest.mark.parametrize("threads", [128, 256])
def test_vectors_meet_accumulators_and_take_effect_once(target, threads):
    @T.prim_func
    def main(X: OPERAND, Keep: T.Tensor((64,)), Maxima: T.Tensor((64,)), Out: T.Tensor((64, 32))):
        with T.Kernel(1, threads=threads):
            x, score = gram(X)
            maximum, keep = T.alloc_fragment(64, "float32"), T.alloc_fragment(64, "float32")
            weight, total = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 32), "float32")
            T.copy(Keep, keep)
            T.reduce_max(score, maximum, dim=1)
            for r in T.Parallel(64):
                maximum[r] += 1
                T.atomic_add(Maxima[r], maximum[r])
            for r, c in T.Parallel(64, 64):
                weight[r, c] = T.if_then_else(c <= r, (score[r, c] - maximum[r]) * keep[c], 0)
            T.gemm(weight, x, total, clear_accum=True)
            for r, c in T.Parallel(64, 32):
                total[r, c] += maximum[r]
            T.copy(total, Out)

    x, keep = whole(64, 32), whole(64)
    got, maximum = run(main, target, x.half(), keep), (x @ x.T).amax(1, keepdim=True) + 1
    check(got["Maxima"], maximum[:, 0])
    check(got["Out"], ((x @ x.T - maximum) * keep).tril() @ x + maximum)


def test_constant_and_run_time_indices_outside_parallel_loops(target):
    @T.prim_func
    def main(X: OPERAND, Mask: T.Tensor((5,), "int32"), Out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            x, total = gram(X)
            mask, scale = T.alloc_fragment(5, "int32"), T.alloc_fragment(2, "float32")
            T.copy(Mask, mask)
            scale[0] = 2
            scale[1] = mask[3] + 3
            for k in T.Pipelined(5, num_stages=2):
                if mask[k]:
                    T.gemm(x, x, total, transpose_B=True)
            for i, j in T.Parallel(64, 64):
                Out[i, j] = total[i, j] * scale[0] + scale[1]

    x = whole(64, 32)
    check(run(main, target, x.half(), torch.tensor([1, 0, 0, 7, 1], dtype=torch.int32))["Out"], x @ x.T * 8 + 10)


def test_a_fragment_serves_as_a_private_array(target):
    @T.prim_func
    def main(X: T.Tensor((64, 3)), Out: T.Tensor((64,))):
        with T.Kernel(1, threads=64):
            me, own = T.get_thread_binding(), T.alloc_fragment(3, "float32")
            for k in T.serial(3):
                own[k] = X[me, k]
            Out[me] = own[0] + 10 * own[1] + 100 * own[2]

    x = whole(64, 3)
    check(run(main, target, x)["Out"], x @ torch.tensor([1.0, 10, 100]))


def test_a_sequential_index_beside_a_parallel_one(target):
    @T.prim_func
    def main(X: T.Tensor((6, 229)), splits: T.int32, Out: T.Tensor((3, 229)), Top: T.Tensor((6, 229))):
        with T.Kernel(1, threads=128):
            part, row = T.alloc_fragment((6, 229), "float32"), T.alloc_fragment(229, "float32")
            sums = [T.alloc_fragment(229, "float32") for _ in range(3)]
            T.copy(X, part)
            for each in sums:
                T.clear(each)
            for k in T.serial(splits):
                T.copy(part[k, :], row)
                for i in T.Parallel(229):
                    sums[0][i] += part[k, i]
                for _, i in T.Parallel(1, 229):
                    sums[1][i] += row[i]
            for i in T.Parallel(229):
                for k in T.serial(splits):
                    sums[2][i] += part[k, i]
            for index, each in enumerate(sums):
                T.copy(each, Out[index, :])
            T.copy(part[:splits, :], Top[:splits, :])

    x = whole(6, 229)
    got = run(main, target, x, 4)
    check(got["Out"], x[:4].sum(0).expand(3, 229))
    check(got["Top"], x * (torch.arange(6) < 4)[:, None])


def test_any_index_may_reach_any_element(target):
    @T.prim_func
    def main(X: OPERAND, Y: T.Tensor((64, 32)), Picks: T.Tensor((64,), "int32"), Out: T.Tensor((6, 64, 64))):
        with T.Kernel(1, threads=128):
            _, acc = gram(X)
            packed, picks = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment(64, "int32")
            mixed, swapped = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            groups, maxima = T.alloc_fragment((64, 16, 4), "float32"), T.alloc_fragment((64, 16), "float32")
            T.copy(Y, packed)
            T.copy(Picks, picks)
            for i, j in T.Parallel(64, 64):
                mixed[i, j] = acc[i, j] + packed[i, j // 2]
            T.copy(mixed, Out[0, :, :])
            for a, b in T.Parallel(64, 64):
                swapped[b, a] = mixed[a, b]
            T.copy(swapped, Out[1, :, :])
            for s in T.serial(2):
                for i, j in T.Parallel(32, 64):
                    Out[2, i + (1 - s) * 32, j] = mixed[i + s * 32, j]
            for i, t, j in T.Parallel(64, 16, 4):
                groups[i, t, j] = mixed[i, t * 4 + j]
            T.reduce_max(groups, maxima, dim=2)
            T.copy(maxima, Out[3, 0, 0])
            for i, j in T.Parallel(64, 64):
                Out[4, i, j] = picks[i] - picks[j]
                Out[5, i, j] = mixed[picks[i], j]

    x, y, picks = whole(64, 32), whole(64, 32), torch.randperm(64)
    mixed = x @ x.T + y.repeat_interleave(2, dim=1)
    maxima = torch.cat([mixed.view(64, 16, 4).amax(2), torch.zeros(64, 48)], dim=1)
    want = torch.stack([mixed, mixed.T, mixed.roll(32, 0), maxima, picks[:, None] - picks, mixed[picks]])
    check(run(main, target, x.half(), y, picks.int())["Out"], want)
