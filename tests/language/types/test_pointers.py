"""Tensors that are made from addresses."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright as tw
import tilewright.language as T
from tests.language.helpers import check, whole


def addresses(tensors, device):
    return torch.tensor([0 if each is None else each.data_ptr() for each in tensors], device=device)


@T.prim_func
def matmul(a: T.ptr, b: T.ptr, c: T.ptr, m: T.int32, n: T.int32, k: T.int32):
    A, B = T.make_tensor(a, (m, k), T.float16), T.make_tensor(b, (k, n), T.float16, strides=(1, k))
    C = T.make_tensor(c, (m, n), T.float32)
    with T.Kernel(T.ceildiv(n, 32), T.ceildiv(m, 64)) as (x, y):
        left, right = T.alloc_shared((64, 32), T.float16), T.alloc_shared((32, 32), T.float16)
        total = T.alloc_fragment((64, 32), T.float32)
        T.clear(total)
        for step in T.Pipelined(T.ceildiv(k, 32), num_stages=3):
            T.copy(A[y * 64, step * 32], left)
            T.copy(B[step * 32, x * 32], right)
            T.gemm(left, right, total)
        T.copy(total, C[y * 64, x * 32])


@T.prim_func
def grouped(Table: T.Tensor((3, 4), T.ptr), Rows: T.Tensor(4, T.int32)):
    with T.Kernel(2, 4) as (tile, group):
        A = T.make_tensor(Table[0, group], (Rows[group], 40), T.float16)
        B = T.make_tensor(Table[1, group], (40, 24), T.float16)
        C = T.make_tensor(Table[2, group], (Rows[group], 24), T.float16)
        left, right = T.alloc_shared((64, 16), T.float16), T.alloc_shared((16, 32), T.float16)
        total = T.alloc_fragment((64, 32), T.float32)
        for step in T.Pipelined(3, num_stages=2):
            T.copy(A[tile * 64, step * 16], left)
            T.copy(B[step * 16, 0], right)
            T.gemm(left, right, total, clear_accum=step == 0)
        T.copy(total, C[tile * 64, 0])


def test_a_parameter_takes_a_tensor_or_its_address(target, device):
    a, b = (whole(rows * 45 + 1, dtype=torch.float16).to(device)[1:].view(rows, 45) for rows in (70, 37))
    c = torch.full((72, 37), 9.0, device=device)
    tw.compile(matmul, target=target)(a, b.data_ptr(), c[1:], 70, 37, 45)
    check(c[1:71], a.double() @ b.double().T)
    check(c[::71], torch.full((2, 37), 9))


def test_a_table_gives_each_group_its_own_tensors(target, device):
    rows = [70, 0, 1, 128]
    a = [whole(count, 40, dtype=torch.float16).to(device) for count in rows]
    b = [whole(40, 24, dtype=torch.float16).to(device) for _ in rows]
    c = [torch.full((count + 1, 24), 9, dtype=torch.float16, device=device) for count in rows]
    table = torch.stack([addresses(each, device) for each in (a, b, c)])
    tw.compile(grouped, target=target)(table, torch.tensor(rows, dtype=torch.int32, device=device))
    for left, right, result in zip(a, b, c, strict=True):
        check(result, torch.cat([left.double() @ right.double(), torch.full((1, 24), 9, device=device)]))


def test_made_tensors_have_views_packed_types_and_atomics_and_a_null_one_is_empty(target, device):
    @tw.jit(target=target)
    def count(Table, counts: T.ptr, missing: T.ptr):
        Table: T.Tensor[[2], T.ptr]
        Old = T.empty((3, 8), T.int32)
        codes = T.reshape(T.make_tensor(Table[1] + 1, (2, 4), T.uint4), (8,))
        with T.Kernel(1, threads=32):
            Counts, Missing = T.make_tensor(counts, 6, T.int32), T.make_tensor(missing, 8, T.int32)
            for i in T.Parallel(8):
                Old[0, i] = T.atomic_add(Counts[i], codes[i], return_prev=True)
                Old[1, i], Old[2, i] = T.atomic_add(Missing[i], 1, return_prev=True), Missing[i]
        return Old

    codes = torch.tensor([0xFF, 0x21, 0x43, 0x65, 0x87], dtype=torch.uint8, device=device)
    counts = torch.full((8,), 10, dtype=torch.int32, device=device)
    check(count(addresses([None, codes], device), counts, None), [[10] * 6 + [0] * 2, [0] * 8, [0] * 8])
    check(counts, [11, 12, 13, 14, 15, 16, 10, 10])


@pytest.mark.parametrize("by_address", [False, True])
def test_two_names_for_one_tensor_see_each_others_stores(target, device, by_address):
    @T.prim_func
    def main(X: T.Tensor(9, "int32"), other: T.ptr if by_address else T.Tensor(9, "int32")):
        Y = T.make_tensor(other, 9, "int32") if by_address else other
        with T.Kernel(1, threads=1):
            T.annotate_restrict_buffers(*[X, Y] * (not by_address))
            for i in T.serial(8):
                x = X[0]
                Y[0] = x + i

    x = torch.zeros(9, dtype=torch.int32, device=device)
    tw.compile(main, target=target)(x, x)
    check(x[0], 28)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_they_compile_for_the_gpu(arch):
    for program in (matmul, grouped):
        report = tw.compile(program, target=f"cuda -arch={arch}").report()
        assert ("wgmma" if arch == "sm_90a" else "mma.sync") in " ".join(report.instructions) and not report.serialised


def test_a_bad_address_is_reported():
    kernel, x = tw.compile(matmul, target="sim"), torch.zeros(8)
    with pytest.raises(tw.TilewrightError, match="`b` of `matmul` is on device meta"):
        kernel(x, x.to("meta"), x, 1, 1, 1)
    with pytest.raises(tw.TilewrightError, match=r"misaligned: .* writes 4 bytes"):
        kernel(x, x, x.data_ptr() + 2, 1, 1, 1)


def test_a_write_through_an_address_cannot_be_traced_by_pytorch():
    @T.prim_func
    def main(address: T.ptr):
        with T.Kernel(1):
            T.make_tensor(address, (1,), "float32")[0] = 1.0

    kernel = tw.compile(main, target="cpu")
    with pytest.raises(tw.TilewrightError, match="cannot follow"):
        make_fx(lambda x: kernel(x))(torch.zeros(1))
