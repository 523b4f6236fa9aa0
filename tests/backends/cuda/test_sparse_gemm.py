"""`T.gemm_sp` equals the dense product, exactly, by whichever instruction it takes."""

import math
from dataclasses import dataclass

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tilewright.errors import ProgramError


@dataclass(frozen=True)
class Case:
    """`transposed` and `in_registers` name operands by the letters a, e and b."""

    dtype: str = "float16"
    places: str = "int16"
    tile: tuple[int, int, int] = (64, 32, 64)
    transposed: str = ""
    in_registers: str = ""
    threads: int = 128
    b_dtype: str = ""
    on_hopper: str = "wgmma.sp"

    @property
    def covered(self):
        return getattr(torch, self.places).itemsize * (4 if self.dtype == "float32" else 8)

    @property
    def total(self):
        return "int32" if "int" in self.dtype else "float32"


CASES = {
    "float16": Case(tile=(128, 64, 128)),
    "bfloat16 transposed": Case("bfloat16", "int8", transposed="aeb"),
    "int8": Case("int8", "int32", (64, 32, 128), "b"),
    "float32": Case("float32", "int16", (64, 16, 32), "b"),
    "padded": Case(places="int8", tile=(24, 20, 40), threads=64, on_hopper="mma.sp"),
    "uint8": Case("uint8", "int16", (16, 8, 32), on_hopper=""),
}
WIDER_CASES = {
    "registers": Case(places="int32", in_registers="ae"),
    "b in registers": Case(in_registers="b", on_hopper="mma.sp"),
    "two warpgroups": Case(tile=(256, 128, 64), transposed="e", threads=256),
    "divided columns": Case(tile=(64, 128, 32), transposed="b", threads=256),
    "no swizzle": Case(tile=(64, 24, 32)),
    "narrow swizzle": Case(tile=(64, 16, 96)),
    "fp8": Case("float8_e4m3fn", "int8", (64, 32, 64), "b"),
    "mixed fp8 in registers": Case("float8_e5m2", "int16", (64, 32, 128), "b", "a", b_dtype="float8_e4m3fn"),
    "int8 by warps": Case("int8", "uint8", (32, 32, 64), "ae", on_hopper="mma.sp"),
    "fp8 by warps": Case("float8_e5m2", "int32", (32, 32, 64), on_hopper="mma.sp"),
    "float32 by warps": Case("float32", "int32", (32, 32, 32), on_hopper="mma.sp"),
    "float32 in registers": Case("float32", "int8", (64, 32, 16), "b", "a"),
}
EVERY_CASE = [
    *(pytest.param(case, id=name) for name, case in CASES.items()),
    *(pytest.param(case, id=name, marks=pytest.mark.slow) for name, case in WIDER_CASES.items()),
]


def build(case, target, m, n, k):
    (block_m, block_n, block_k), b_dtype = case.tile, case.b_dtype or case.dtype

    def turned(name, *pair):
        return pair[::-1] if name in case.transposed else pair

    def tile(name, dtype, *shape):
        return (T.alloc_fragment if name in case.in_registers else T.alloc_shared)(turned(name, *shape), dtype)

    @T.prim_func
    def sparse(
        A: T.Tensor(turned("a", m, k // 2), case.dtype),
        E: T.Tensor(turned("e", m, k // case.covered), case.places),
        B: T.Tensor(turned("b", k, n), b_dtype),
        C: T.Tensor((m, n), case.total),
    ):
        with T.Kernel(T.ceildiv(m, block_m), T.ceildiv(n, block_n), threads=case.threads) as (i, j):
            a = tile("a", case.dtype, block_m, block_k // 2)
            e = tile("e", case.places, block_m, block_k // case.covered)
            b = tile("b", b_dtype, block_k, block_n)
            c = T.alloc_fragment((block_m, block_n), case.total)
            for step in T.Pipelined(T.ceildiv(k, block_k), num_stages=2):
                T.copy(A[turned("a", i * block_m, step * (block_k // 2))], a)
                T.copy(E[turned("e", i * block_m, step * (block_k // case.covered))], e)
                T.copy(B[turned("b", step * block_k, j * block_n)], b)
                T.gemm_sp(a, e, b, c, *(name in case.transposed for name in "aeb"), clear_accum=step == 0)
            T.copy(c, C[i * block_m, j * block_n])

    return tw.compile(sparse, out_idx=[-1], target=target)


def dense_a(case, a, e):
    """A with zeros for the elements that are not kept. Its nibbles may fall, or name one place twice."""
    a, e = (x.T if name in case.transposed else x for name, x in (("a", a.float()), ("e", e)))
    e = e.contiguous().view(torch.uint8).long()
    nibbles = torch.stack((e % 16, e // 16), 2).flatten(1)
    first, second = nibbles % 4, nibbles // 4
    places = nibbles[..., None] // 8 if case.dtype == "float32" else torch.stack((first, second ^ (first == second)), 2)
    return torch.zeros(*nibbles.shape, 2 * places.shape[2]).scatter(2, places, a.reshape(places.shape)).flatten(1)


def operands(case, m, n, k):
    """Small integers, whose sums are exact, and their product."""
    low = 0 if case.dtype == "uint8" else -2
    kept, b = torch.randint(low, 3, (m, k // 2)).float(), torch.randint(low, 3, (k, n)).float()
    codes = 4 + 10 * torch.randint(2, (m, k // 2)) if case.dtype == "float32" else torch.randint(16, (m, k // 4))
    e = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(getattr(torch, case.places))
    tensors = kept.to(getattr(torch, case.dtype)), e, b.to(getattr(torch, case.b_dtype or case.dtype))
    stored = [x.T.contiguous() if name in case.transposed else x for name, x in zip("aeb", tensors, strict=True)]
    return stored, dense_a(case, *stored[:2]) @ b


def sparse_instruction(kernel):
    return "".join(name.split()[0] for name in kernel.report().instructions if ".sp" in name)


def ragged_sizes(case):
    block_m, block_n, block_k = case.tile
    return block_m + 16, block_n + 16, 3 * block_k - 32 * (block_k > 32)


@pytest.mark.parametrize("case", EVERY_CASE)
def test_a_sparse_gemm_equals_the_dense_one(case, target, device):
    sizes = ragged_sizes(case)
    tensors, expected = operands(case, *sizes)
    kernel = build(case, target, *sizes)
    assert kernel(*(x.to(device) for x in tensors)).float().cpu().equal(expected)
    if target == "sim":
        assert sparse_instruction(kernel) == case.on_hopper


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case("float8_e5m2", "int8", (64, 16, 64), "b"), id="fp8"),
        pytest.param(Case("float32", "int16", (16, 8, 16), in_registers="ab"), id="float32", marks=pytest.mark.slow),
        pytest.param(Case(transposed="aeb"), id="float16", marks=pytest.mark.slow),
    ],
)
def test_an_element_that_is_not_kept_ignores_infinities_and_nans(case, target, device):
    sizes = m, n, k = ragged_sizes(case)
    (a, e, _), _ = operands(case, m, n, k)
    b = torch.randint(-2, 3, (k, n)).float()
    b[1, 0], b[k - 1, 1], b[2, n - 1] = math.inf, math.nan, -math.inf
    kept = dense_a(case, torch.ones_like(a), e).bool()
    expected = torch.where(kept[..., None], dense_a(case, a, e)[..., None] * b, 0).sum(1)
    assert expected[:, 0].isfinite().any() and expected[:, 0].isinf().any()
    b = (b.T.contiguous() if "b" in case.transposed else b).to(a.dtype)
    got = build(case, target, *sizes)(*(x.to(device) for x in (a, e, b)))
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "arch", "is_sparse"),
    [("float16", "sm_75", False), ("float16", "sm_80", True), ("float8_e5m2", "sm_80", False)],
)
def test_a_chip_without_the_instruction_expands_a_and_says_so(dtype, arch, is_sparse):
    kernel = build(Case(dtype), f"cuda -arch={arch}", 64, 32, 128)
    assert sparse_instruction(kernel) == "mma.sp" * is_sparse
    assert any("expands A" in remark.message for remark in kernel.report().remarks) != is_sparse


@pytest.mark.parametrize(
    ("a", "e", "dtype", "places", "message"),
    [
        ((16, 32), (16, 2), "float16", "int16", "do not fit"),
        ((16, 16), (16, 1), "float16", "int16", "covers 16 columns"),
        ((16, 16), (16, 2), "float32", "int16", "covers 8 columns"),
        ((16, 16), (16, 2), "float16", "float16", "must hold integers"),
    ],
)
def test_operands_that_do_not_fit_are_refused(a, e, dtype, places, message):
    with pytest.raises(ProgramError, match=message):

        @T.prim_func
        def wrong(C: T.Tensor((16, 8), "float32")):
            with T.Kernel(1):
                c = T.alloc_fragment((16, 8), "float32")
                tiles = T.alloc_shared(a, dtype), T.alloc_shared(e, places), T.alloc_shared((32, 8), dtype)
                T.gemm_sp(*tiles, c, clear_accum=True)
                T.copy(c, C)


def test_metadata_that_nothing_wrote_is_a_mistake():
    @T.prim_func
    def forgetful(A: T.Tensor((16, 16), "float16"), B: T.Tensor((32, 8), "float16"), C: T.Tensor((16, 8), "float32")):
        with T.Kernel(1):
            a, b = T.alloc_shared((16, 16), "float16"), T.alloc_shared((32, 8), "float16")
            places, c = T.alloc_shared((16, 2), "int16"), T.alloc_fragment((16, 8), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm_sp(a, places, b, c, clear_accum=True)
            T.copy(c, C)

    with pytest.warns(UserWarning, match="`places`"):
        tw.compile(forgetful, target="cpu")


def test_a_store_that_keeps_an_element_past_a_local_array_is_harmless(target, device):
    """A kernel that compresses A lists the places of a group's nonzeros so, without a branch."""

    @T.prim_func
    def list_places(A: T.Tensor((32, 4), "float16"), Places: T.Tensor((32, 2), "uint8")):
        with T.Kernel(1, threads=32):
            row = T.get_thread_binding()
            places, count = T.alloc_local((2,), "uint8"), T.alloc_local((1,), "int32")
            T.clear(places)
            count[0] = 0
            for i in T.unroll(4):
                old = places[count[0]]
                places[count[0]] = T.if_then_else(A[row, i] != 0, i, old)
                count[0] = T.if_then_else(A[row, i] != 0, count[0] + 1, count[0])
            for i in T.unroll(2):
                Places[row, i] = places[i]

    places = torch.rand(32, 4).argsort()[:, :2].sort().values
    a = torch.zeros(32, 4).scatter(1, places, 1).half()
    assert tw.compile(list_places, out_idx=[-1], target=target)(a.to(device)).cpu().equal(places.byte())
