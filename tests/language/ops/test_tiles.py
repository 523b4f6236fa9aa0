"""Copies, GEMMs, reductions, atomics and thread-level code."""

import math

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tests.language.helpers import check, run, whole


def test_copy_regions(target):
    @T.prim_func
    def main(
        Q: T.Tensor((2, 12, 10, 8)), Starts: T.Tensor((1,), "int32"), n: T.int32, Out: T.Tensor((9, 6, 8), "float16")
    ):
        with T.Kernel(1, threads=64) as block:
            tile, column = T.alloc_shared((6, 8), "float32"), T.alloc_fragment((6, 1), "float32")
            T.copy(Q[1, 2, 7, 0], tile)  # A point spans the last dimensions, and reads 0 past their end.
            T.copy(tile, Out[0, 0, 0])
            low = Starts[0] * 2
            high = Starts[0] * 2 + 6
            rows = Q[0, low:high, 3, :]
            assert rows.shape == (6, 8)
            T.copy(rows, Out[1, :, :])
            T.copy(Q[0, 0, 2, 5], column)
            T.copy(column, Out[2, :, 4])
            T.copy(Q[-1, -1, -1, -1], Out[3, 1, 1])
            T.copy(Q[0, 0, 0:n, :], Out[4, 0:n, :])
            T.copy(Q[0, 1, 0:2, :], tile)  # A shorter source is not a mask.
            T.copy(tile, Out[5, :, :])
            T.copy(tile, Out[6, 0:n, :])
            T.copy(Q[0, 0, block * 6 - 2, 0], tile)  # A halo does not count from the end.
            T.fill(tile[3:5, 1], 9)
            T.copy(tile, Out[7, :, :])
            T.transpose(tile[0:4, 0:6], Out[8, :, 0:4])

    q, want = whole(2, 12, 10, 8, lo=1, hi=99), torch.zeros(9, 6, 8)
    want[0, :3], want[1], want[2, :, 4] = q[1, 2, 7:], q[0, 4:10, 3], q[0, 0, 2:8, 5]
    want[3, 1, 1], want[4, :3], want[5], want[6, :3] = q[-1, -1, -1, -1], q[0, 0, :3], q[0, 1, :6], q[0, 1, :3]
    want[7, 2:] = q[0, 0, :4]
    want[7, 3:5, 1] = 9
    want[8, :, :4] = want[7, :4, :6].T
    check(run(main, target, q, torch.tensor([2], dtype=torch.int32), 3)["Out"], want)


def test_a_copy_within_one_buffer_reads_before_it_writes(target):
    @T.prim_func
    def main(X: T.Tensor((20, 20))):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((20, 20), "float32")
            T.copy(X[0:19, :], X[1:20, :])
            T.sync_threads()
            T.copy(X, tile)
            T.transpose(tile, tile)
            T.copy(tile[:, 0:17], tile[:, 3:20])
            T.sync_threads()
            T.copy(tile, X)

    x = torch.arange(400.0).view(20, 20)
    turned = torch.cat([x[:1], x[:19]]).T
    check(run(main, target, x)["X"], torch.cat([turned[:, :3], turned[:, :17]], dim=1))


def test_a_write_is_clipped_to_its_slice_with_a_warning():
    with pytest.warns(UserWarning, match="clipped") as caught:

        @T.prim_func
        def main(Out: T.Tensor((8, 4))):
            with T.Kernel(1):
                tile = T.alloc_fragment((6, 4), "float32")
                T.fill(tile, 1)
                T.copy(tile, Out[1:3, :])

    assert caught[0].filename == __file__
    check(run(main, "cpu")["Out"][:, 0], [0, 1, 1, 0, 0, 0, 0, 0])


def test_gemm_operands(target):
    @T.prim_func
    def main(A: T.Tensor((2, 32, 64), "float16"), F: T.Tensor((16, 16)), Out: T.Tensor((3, 64, 64))):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((2, 32, 64), "float16")
            gram, part = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((32, 32), "float32")
            T.copy(A, a)
            T.fill(gram, 77)
            for stage in T.serial(2):
                T.gemm(a[stage, :, :], a[stage, :, :], gram, transpose_A=True, clear_accum=stage == 0)
            T.copy(gram, Out[0, :, :])
            T.gemm(a[0, :, 16:48], a[1, :, 32:], part, transpose_B=True, clear_accum=True)
            T.copy(part, Out[1, 0, 0])
            f, square = T.alloc_shared((16, 16), "float32"), T.alloc_fragment((16, 16), "float32")
            T.copy(F, f)
            T.gemm(f, f, square, clear_accum=True, exact=True)
            T.copy(square, Out[2, 0, 0])

    a, f = whole(2, 32, 64), torch.eye(16) * 2049 + whole(16, 16)  # TF32 cannot hold 2049.
    want = torch.zeros(3, 64, 64)
    want[0], want[1, :32, :32], want[2, :16, :16] = (a.mT @ a).sum(0), a[0, :, 16:48] @ a[1, :, 32:].T, f @ f
    check(run(main, target, a.half(), f)["Out"], want)


def test_im2col_matches_unfold(target):
    @T.prim_func
    def main(Image: T.Tensor((2, 7, 6, 8), "float16"), Out: T.Tensor((48, 48), "float16")):
        with T.Kernel(2, 3, threads=64) as (row, column):
            tile = T.alloc_shared((32, 16), "float16")
            T.im2col(Image, tile, row, column, (3, 2), (2, 1), (1, 2), (1, (2, 0)))
            T.copy(tile, Out[row * 32, column * 16])

    image = whole(2, 7, 6, 8, lo=1, hi=99)
    padded = torch.nn.functional.pad(image.permute(0, 3, 1, 2), (2, 0, 1, 1))
    patches = torch.nn.functional.unfold(padded, (3, 2), dilation=(1, 2), stride=(2, 1))
    check(run(main, target, image.half())["Out"], patches.view(2, 8, 6, 24).permute(0, 3, 2, 1).reshape(48, 48))


def test_reductions(target):
    kinds = {
        "sum": lambda x: x.sum(1), "max": lambda x: x.amax(1), "min": lambda x: x.amin(1),
        "absmax": lambda x: x.abs().amax(1), "abssum": lambda x: x.abs().sum(1),
        "bitand": lambda x: x[:, 0] & x[:, 1] & x[:, 2], "bitor": lambda x: x[:, 0] | x[:, 1] | x[:, 2],
        "bitxor": lambda x: x[:, 0] ^ x[:, 1] ^ x[:, 2],
    }  # fmt: skip

    @T.prim_func
    def main(
        X: T.Tensor((5, 3, 12), "int32"),
        Row: T.Tensor((40,), "float16"),
        Out: T.Tensor((len(kinds), 5, 12), "int32"),
        Maxima: T.Tensor((2,), "float16"),
    ):
        with T.Kernel(1, threads=64):
            x, kept = T.alloc_fragment((5, 3, 12), "int32"), T.alloc_fragment((5, 1, 12), "int32")
            T.copy(X, x)
            for index, kind in enumerate(kinds):
                getattr(T, f"reduce_{kind}")(x, kept, dim=-2)
                T.copy(kept, Out[index, :, :])
            row, maximum = T.alloc_shared(40, "float16"), T.alloc_fragment(1, "float16")
            T.copy(Row, row)
            for index, propagate in enumerate((False, True)):
                T.reduce_max(row, maximum, nan_propagate=propagate)
                T.copy(maximum, Maxima[index])

    x, row = whole(5, 3, 12, dtype=torch.int32, lo=-99, hi=99), torch.arange(40.0).half()
    row[7] = math.nan
    got = run(main, target, x, row)
    check(got["Out"], torch.stack([reference(x).int() for reference in kinds.values()]))
    assert got["Maxima"][0] == 39 and got["Maxima"][1].isnan()


def test_atomics(target):
    dtypes = ["int32", "int64", "float16", "bfloat16", "float32", "float64"]

    @T.prim_func
    def main(
        X: T.Tensor((3, 10), "int32"),
        Tickets: T.Tensor((31,), "int32"),
        Flags: T.Tensor((1,), "int32"),
        *Out: [T.Tensor((4, 9), dtype) for dtype in dtypes],
    ):
        with T.Kernel(3, threads=32) as block:
            x = T.alloc_fragment(10, "int32")
            T.copy(X[block, :], x)
            for out in Out:
                T.atomic_add(out[0, 0], x)
                T.atomic_max(out[1, 0], x)
                for i in T.Parallel(10):
                    T.atomic_min(out[2, i], x[i], memory_order="acq_rel")
                for i in T.Parallel(2):
                    T.atomic_addx4(out[3, 4 * i], X[block, 4 * i + 1])
            for i in T.Parallel(10):
                ticket = T.atomic_add(Tickets[30], 1, return_prev=True)
                Tickets[ticket] = block * 10 + i
                T.atomic_or(Flags[0], 1 << (block * 10 + i))

    x = whole(3, 10, dtype=torch.int32)
    got, shifted = run(main, target, x), torch.cat([x.sum(0)[1:9], torch.zeros(2)])
    for index in range(len(dtypes)):
        check(got[f"Out{index}"], torch.stack([x.sum(0), x.amax(0).relu(), x.amin(0).clamp(max=0), shifted])[:, :9])
    assert sorted(got["Tickets"].tolist()) == list(range(31)) and got["Flags"] == 2**30 - 1


def test_each_thread_runs_what_stands_outside_a_parallel_loop(target):
    @T.prim_func
    def main(X: T.Tensor((3, 16, 4)), Count: T.Tensor((1,), "int32"), Out: T.Tensor((3, 3, 16))):
        with T.Kernel(1, threads=(16, 3)):
            x, y = T.get_thread_binding(0), T.get_thread_binding(1)
            own, total = T.alloc_local(4, "float32"), T.alloc_local(1, "float32")
            T.atomic_add(Count[0], 1)
            T.copy(X[y, x, :], own)
            T.fill(total, 100)
            T.reduce_sum(own, total, clear=False)
            Out[0, y, x] = total[0]
            Out[1, y, x] = T.get_warp_idx() * 100 + T.get_lane_idx() + T.get_thread_extent(1)
            T.sync_threads()
            Out[2, y, x] = Out[0, 2 - y, 15 - x]

    x, thread = whole(3, 16, 4), torch.arange(48).view(3, 16)
    got, sums = run(main, target, x), x.sum(2) + 100
    check(got["Out"], torch.stack([sums, thread // 32 * 100 + thread % 32 + 3, sums.flip(0, 1)]))
    assert got["Count"] == 48


def test_kernels_of_one_function_run_in_order(target, device):
    @tw.jit(target=target)
    def centre(X):
        n = T.dynamic("n")
        X: T.Tensor[[n, 8], T.float32]
        blocks = T.ceildiv(n, 4)
        Partial = T.alloc_global((blocks, 8), "float32")
        Y, Total = T.empty(n, 8), T.empty((8,), T.float32)
        with T.Kernel(blocks, threads=32) as block:
            tile, sums = T.alloc_fragment((4, 8), "float32"), T.alloc_fragment(8, "float32")
            T.copy(X[block * 4, 0], tile)
            T.reduce_sum(tile, sums, dim=0)
            T.copy(sums, Partial[block, :])
        with T.Kernel(n, threads=32) as row:
            for j in T.Parallel(8):
                total = T.alloc_var("float32", 0)
                for block in range(blocks):
                    total += Partial[block, j]
                Y[row, j] = X[row, j] - total
                if row == 0:
                    Total[j] = total
        return Total, Y

    for n in (1, 11):
        x = whole(n, 8)
        total, y = centre(x.to(device))
        check(total, x.sum(0))
        check(y, x - x.sum(0))


def test_print_and_assert(target, device, capfd):
    @T.prim_func
    def main(X: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared(2, "int32")
            T.copy(X, tile)
            T.device_assert(X[0] < 10, "too large")
            T.print(tile, msg="seen")
            T.print(X[1] + 1, "next")

    run(main, target, torch.tensor([4, 7], dtype=torch.int32))
    assert sorted(capfd.readouterr().out.splitlines()) == ["next 8", "seen tile[0] = 4", "seen tile[1] = 7"]
    if device == "cpu":  # On a GPU, a failed assertion ends the process's use of the device.
        with pytest.raises(tw.TilewrightError, match=r"(?s)too large.*T\.device_assert"):
            run(main, target, torch.tensor([10, 0], dtype=torch.int32))
