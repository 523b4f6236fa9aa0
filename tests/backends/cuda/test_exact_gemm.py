"""Exact float32 GEMMs, as BF16x6 on the tensor cores and by FMAs."""

from functools import cache

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tests.kernels.gemm.extremes import assert_like_fmas, extreme_operands, one_by_one
from tests.language.helpers import run

M, N, K = 64, 48, 128


def product(flipped=False, tile_k=32, m=M, n=N, dtype="float32", **settings):
    """`flipped` operands are MN-major."""

    @T.prim_func
    def main(A: T.Tensor((m, K), dtype), B: T.Tensor((n, K), dtype), C: T.Tensor((m, n), dtype)):
        with T.Kernel(1, threads=128):
            T.annotate_pass_configs({"tw.schedule": settings})
            a, b = (T.alloc_shared((tile_k, each) if flipped else (each, tile_k), dtype) for each in (m, n))
            total = T.alloc_fragment((m, n), dtype)
            for step in T.Pipelined(K // tile_k, num_stages=2):
                for source, tile in ((A, a), (B, b)):
                    (T.transpose if flipped else T.copy)(source[:, step * tile_k : (step + 1) * tile_k], tile)
                T.gemm(a, b, total, flipped, not flipped, clear_accum=step == 0, exact=True)
            T.copy(total, C)

    return main


usual = cache(product)


def error(found, a, b):
    want = a.double() @ b.double().T
    return (found.double() - want).norm() / want.norm()


@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_the_error_is_no_larger_than_that_of_fmas(target, draw):
    a, b = draw(M, K), draw(N, K)
    allowed = 1.05 * error(one_by_one(a, b), a, b)
    assert error(run(usual(), target, a, b)["C"], a, b) <= allowed


def test_a_permutation_keeps_every_bit_from_denormals_to_the_largest_float(target):
    a = torch.randn(M, K) * 2.0 ** torch.randint(-100, 125, (M, K))
    a[0], a[1, ::2], a[1, 1::2] = torch.randn(K) * 1e-40, torch.finfo().max, torch.finfo().min
    picked = torch.randperm(K)[:N]
    assert torch.equal(run(usual(), target, a, torch.eye(K)[picked])["C"], a[:, picked])
    picked = torch.randperm(K)[:M]
    assert torch.equal(run(usual(), target, torch.eye(K)[picked], a[:N])["C"], a[:N, picked].T)


def test_denormals_times_large_numbers_are_right_to_half_of_their_last_place(target):
    a, b = torch.randn(M, K) * 1e-41, torch.randn(N, K) * 1e30
    assert error(run(usual(), target, a, b)["C"], a, b) < 2**-150 / 1e-41


def test_infinities_and_nans_spread_as_in_ieee_arithmetic(target):
    a, b = torch.randn(M, K), torch.randn(N, K) * 1e6
    a[0, 3], a[1, 70], a[2, 5], a[2, 100], b[4, 3], b[5, 3], b[6, 9] = (
        torch.inf, -torch.inf, torch.inf, torch.inf, 0, -torch.inf, torch.nan,
    )  # fmt: skip
    a.view(torch.int32)[3, 8] = 0x7F800001  # A NaN whose upper half is an infinity.
    found, want = run(usual(), target, a, b)["C"], one_by_one(a, b)
    torch.testing.assert_close(found, want, equal_nan=True, rtol=0, atol=50)


@pytest.mark.parametrize("options", [{}, {"m": 21}, {"bf16x6": 2, "tile_k": 64}], ids=str)
def test_extreme_operands_give_what_fmas_do(target, options):
    a, b = extreme_operands(options.get("m", M), N, K)
    assert_like_fmas(run(usual(**options), target, a, b)["C"], a, b)


@pytest.mark.parametrize(
    "options",
    [{"flipped": True, "tile_k": 128}, {"bf16x6": 0}, {"bf16x6": 0, "flipped": True}, {"tile_k": 2, "m": 21, "n": 10}],
    ids=str,
)
def test_either_major_axis_and_any_depth(target, options):
    a, b = torch.randn(options.get("m", M), K), torch.randn(options.get("n", N), K)
    assert error(run(product(**options), target, a, b)["C"], a, b) < 3e-7


@pytest.mark.parametrize(("arch", "splits"), [("sm_90a", True), ("sm_80", True), ("sm_89", False)])
def test_only_chips_with_fast_tensor_cores_split(arch, splits):
    assert ("bf16" in tw.compile(usual(), target=f"cuda -arch={arch}").get_kernel_source()) == splits
