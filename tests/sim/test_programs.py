"""The simulator as users meet it: through tile programs, with their own names and lines in the reports."""

import re
from dataclasses import replace

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tilewright.backends.cuda.chips import CHIPS
from tilewright.backends.cuda.module import CudaOptions
from tilewright.backends.cuda.pipeline import lower_for_cuda
from tilewright.errors import KernelFault, Span
from tilewright.runtime.simulated import SimExecutable


@T.prim_func
def transpose(x: T.Tensor((32, 32), "float32"), out: T.Tensor((32, 32), "float32")):
    with T.Kernel(1, threads=128):
        tile = T.alloc_shared((32, 32), "float32")
        for i, j in T.Parallel(32, 32):
            tile[i, j] = x[i, j] + 1
        for i, j in T.Parallel(32, 32):
            out[i, j] = tile[j, i]


@T.prim_func
def count(bins: T.Tensor((8,), "int32"), out: T.Tensor((8,), "int32"), clear: T.int32):
    with T.Kernel(1, threads=32):
        largest = T.alloc_shared((8,), "int32")
        if clear > 0:
            T.clear(largest)
        for i in T.Parallel(8):
            T.atomic_max(largest[bins[i]], i)
        T.copy(largest, out)


@T.prim_func
def matmul(a: T.Tensor((200, 328), "float16"), b: T.Tensor((328, 136), "float16"), c: T.Tensor((200, 136), "float16")):
    with T.Kernel(3, 2, threads=128) as (column, row):
        a_tile = T.alloc_shared((128, 64), "float16")
        b_tile = T.alloc_shared((64, 64), "float16")
        total = T.alloc_fragment((128, 64), "float32")
        T.clear(total)
        for step in T.Pipelined(6, num_stages=2):
            T.copy(a[row * 128, step * 64], a_tile)
            T.copy(b[step * 64, column * 64], b_tile)
            T.gemm(a_tile, b_tile, total)
        T.copy(total, c[row * 128, column * 64])


def test_a_missing_barrier_is_reported_in_the_users_terms():
    x, out = torch.randn(32, 32), torch.empty(32, 32)
    tw.compile(transpose, target="sim")(x, out)
    assert out.equal(x.T + 1)
    unsynchronised = tw.compile(transpose, target="sim", pass_configs={"tl.disable_thread_storage_sync": True})
    with pytest.raises(KernelFault, match=r"^race: a store .* of `tile` at the same time as a load") as raised:
        unsynchronised(x, out)
    reader = Span(__file__, int(re.search(r"test_programs\.py:(\d+)", raised.value.note)[1]))
    assert reader.text == "out[i, j] = tile[j, i]"
    assert reader.line - raised.value.span.line in (2, 3)  # The store, or its loop once that is vectorised.


def test_a_fault_inside_a_library_function_has_the_callers_line():
    kernel = SimExecutable(count.program, lower_for_cuda(count.program, CudaOptions(CHIPS["sm_90a"])))
    bins, out = torch.arange(8).int() // 2, torch.empty(8).int()
    kernel(bins, out, 1)
    assert out.tolist() == [1, 3, 5, 7, 0, 0, 0, 0]
    with pytest.raises(KernelFault, match=r"uninitialised: an atomic .* of `largest`") as raised:
        kernel(bins, out, 0)
    assert raised.value.span.text.startswith("T.atomic_max")


@pytest.mark.parametrize(
    ("arch", "dropped"),
    [
        ("sm_90a", ("barrier_wait", "wgmma_wait", "wgmma_fence", "fence_async_proxy", "tma_store_wait")),
        ("sm_80", ("copy_async_wait", "sync_block")),
    ],
)
def test_generated_code_fails_without_its_synchronisation(arch, dropped):
    module = lower_for_cuda(matmul.program, CudaOptions(CHIPS[arch]))
    a, b, c = (torch.randint(-2, 3, shape).half() for shape in ((200, 328), (328, 136), (200, 136)))
    SimExecutable(matmul.program, module)(a, b, c)
    assert c.equal((a.float() @ b.float()).half())
    for wrapper in dropped:
        source, calls = re.subn(rf"tw::{wrapper}\b.*;", ";", module.source)
        assert calls, wrapper
        with pytest.raises(KernelFault, match=r"^(race|missing|uninitialised|illegal instruction: one arrival)"):
            SimExecutable(matmul.program, replace(module, source=source))(a, b, c)


@T.prim_func
def column_sums(x: T.Tensor((160, 64), "float32"), out: T.Tensor((16, 64), "float32")):
    with T.Kernel(1, threads=64):
        tile, total = T.alloc_shared((16, 64), "float32"), T.alloc_fragment((16, 64), "float32")
        T.clear(total)
        for step in T.Pipelined(10, num_stages=2):
            T.copy(x[step * 16, 0], tile)
            for i, j in T.Parallel(16, 64):
                total[i, j] += tile[i, j]
        T.copy(total, out)


def test_a_stage_that_threads_have_read_is_fenced_before_tma_refills_it():
    module = lower_for_cuda(column_sums.program, CudaOptions(CHIPS["sm_90a"]))
    x, out = torch.randint(9, (160, 64)).float(), torch.zeros(16, 64)
    SimExecutable(column_sums.program, module)(x, out)
    assert torch.equal(out, x.view(10, 16, 64).sum(0))
    unfenced = replace(module, source=module.source.replace("tw::fence_async_proxy();", ""))
    with pytest.raises(KernelFault, match=r"missing proxy fence: a TMA load .* overwrites .* of `tile`"):
        SimExecutable(column_sums.program, unfenced)(x, out)
