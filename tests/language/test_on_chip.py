"""Indices at the edges of buffers, first values of accumulators, and atomics on whole tiles."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as T
from tilewright.mistakes import Checker


def check_call(body):
    @T.prim_func
    def main(A: T.Tensor((16, 16), "float32")):
        with T.Kernel(1, threads=32):
            tile, staged = T.alloc_fragment((16, 16), "float32"), T.alloc_shared((16, 16), "float32")
            T.copy(A, staged)
            body(A, tile, staged)

    Checker(main.program).check_call([torch.ones(16, 16)])


@T.macro
def overruns_a_store(A, tile, staged):
    for i, j in T.Parallel(16, 64):
        tile[i, j] = 1


@T.macro
def overruns_a_load_by_one(A, tile, staged):
    for i, j in T.Parallel(16, 16):
        if i > 3:
            A[i, j] = staged[i, j + 1]


@T.macro
def adds_to_nothing(A, tile, staged):
    for k in T.serial(4):
        for i, j in T.Parallel(16, 16):
            tile[i, j] = T.max(tile[i, j], A[k, j])
    T.copy(tile, A)


@T.macro
def multiplies_into_nothing(A, tile, staged):
    if A[0, 0] > 0:
        T.gemm(staged, staged, tile)


@T.macro
def stays_inside(A, tile, staged):
    for i, j in T.Parallel(16, 64):
        if j < 16:
            tile[i, j] = staged[i, j + 1] if j < 15 else 0
        A[i, j] = staged[i, j]  # The store is skipped wherever the load would be outside.


@T.macro
def starts_in_the_first_round(A, tile, staged):
    for k in T.serial(4):
        if k > 0:
            T.gemm(staged, staged, tile)
        else:
            T.gemm(staged, staged, tile, clear_accum=True)


@pytest.mark.parametrize(
    "body, message",
    [
        (overruns_a_store, r"writes `tile\[0, 16\]`, outside"),
        (overruns_a_load_by_one, r"reads `staged\[4, 16\]`, outside"),
        (adds_to_nothing, r"reads `tile\[0, 0\]`, which nothing has written"),
        (multiplies_into_nothing, "`tile`, which has not been given a first value"),
    ],
)
def test_a_mistake_is_reported(body, message):
    with pytest.raises(tw.TilewrightError, match=message):
        check_call(body)


@pytest.mark.parametrize("body", [stays_inside, starts_in_the_first_round])
def test_a_guarded_use_is_accepted(body):
    check_call(body)


@pytest.mark.parametrize("length", [1, 2, 8])
def test_only_an_index_that_is_negative_by_its_form_counts_from_the_end(target, device, length):
    @T.prim_func
    def main(A: T.Tensor((length,), "float32"), B: T.Tensor((length,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(length):
                B[i] = A[i - 2] + A[-i - 1] + A[-1]

    x = torch.randn(length, device=device)
    assert torch.equal(tw.compile(main, 1, target=target)(x), F.pad(x, (2, 0))[:length] + x.flip(0) + x[-1])


def test_an_atomic_on_a_tile_runs_once_a_block_unless_each_thread_names_its_own(target, device):
    @T.prim_func
    def main(Whole: T.Tensor((4,), "float32"), Rows: T.Tensor((3, 4), "float32")):
        with T.Kernel(3, threads=64):
            own, thread = T.alloc_local((4,), "float32"), T.get_thread_binding()
            for k in T.serial(4):
                own[k] = k + 1
            T.atomic_add(Whole, own)
            T.atomic_add(Whole, T.alloc_var("float32", 10))
            T.atomic_add(Rows[thread % 2, :], own)
            T.atomic_add(Rows[thread % 2, :], 1.0)
            if thread == 5:
                T.atomic_add(Rows[2, :], own)

    whole, rows = torch.zeros(4, device=device), torch.zeros(3, 4, device=device)
    tw.compile(main, target=target)(whole, rows)
    assert whole.tolist() == [33, 36, 39, 42]
    assert rows.tolist() == [[192, 288, 384, 480]] * 2 + [[3, 6, 9, 12]]


def test_a_run_time_extent_that_overruns_a_fragment_is_a_fault(target, device):
    @T.prim_func
    def main(A: T.Tensor((16,), "float32"), count: T.int32):
        with T.Kernel(1, threads=32):
            tile = T.alloc_fragment((16,), "float32")
            T.copy(A, tile)
            for i in T.Parallel(count):
                tile[i] += 1
            T.copy(tile, A)

    kernel, a = tw.compile(main, target=target), torch.zeros(16, device=device)
    kernel(a, 16)
    assert a.sum() == 16
    if device == "cpu":
        with pytest.raises(tw.TilewrightError, match="outside `tile`"):
            kernel(a, 17)
