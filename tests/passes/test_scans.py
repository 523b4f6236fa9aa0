"""Scans, in layouts whose digits lie in registers, lanes and warps in every order."""

import pytest
import torch

import tilewright as tw
import tilewright.language as T


def expected(x, dim, reverse, name="cumsum"):
    found = getattr(x.flip(dim) if reverse else x, name)(dim)
    found = found.values if name == "cummax" else found.to(x.dtype)
    return found.flip(dim) if reverse else found


@pytest.mark.parametrize(
    ("shape", "dim", "threads", "dtype"),
    [
        ((4096,), 0, 256, "float32"),
        ((1001,), 0, 96, "int64"),
        ((7, 50), 1, 20, "int32"),
        ((70, 24), 0, 128, "float16"),
        ((3, 5, 6), 1, 128, "int8"),
        ((9, 1), 1, 64, "float32"),
    ],
)
def test_any_tile_is_scanned_in_both_directions(target, device, shape, dim, threads, dtype):
    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Sums: T.Tensor(shape, dtype), Maxima: T.Tensor(shape, dtype)):
        with T.Kernel(1, threads=threads):
            x, sums = T.alloc_fragment(shape, dtype), T.alloc_fragment(shape, dtype)
            T.copy(X, x)
            T.cumsum(x, sums, dim)
            T.cummax(x, dim=dim, reverse=True)
            T.copy(sums, Sums)
            T.copy(x, Maxima)

    x = torch.randint(-20, 20, shape).to(getattr(torch, dtype))
    sums, maxima = tw.compile(main, out_idx=[1, 2], target=target)(x.to(device))
    assert sums.cpu().equal(expected(x, dim, False)) and maxima.cpu().equal(expected(x, dim, True, "cummax"))


@pytest.mark.parametrize(("dim", "reverse"), [(0, True), (1, False)])
def test_an_accumulator_is_scanned_where_it_lies(target, device, dim, reverse):
    @T.prim_func
    def main(A: T.Tensor((64, 16), "float16"), B: T.Tensor((16, 40), "float16"), C: T.Tensor((64, 40))):
        with T.Kernel(1):
            a, b = T.alloc_shared(A.shape, "float16"), T.alloc_shared(B.shape, "float16")
            total = T.alloc_fragment(C.shape, "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, total, clear_accum=True)
            T.cumsum(total, dim=dim, reverse=reverse)
            T.copy(total, C)

    a, b = torch.randint(-3, 4, (64, 16)).half(), torch.randint(-3, 4, (16, 40)).half()
    kernel = tw.compile(main, out_idx=[2], target=target)
    assert kernel(a.to(device), b.to(device)).cpu().equal(expected(a.float() @ b.float(), dim, reverse))
    assert "through shared memory" not in str(kernel.report())
