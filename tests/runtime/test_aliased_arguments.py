"""Calls whose arguments share memory, and what PyTorch learns of a kernel's writes."""

import pytest
import torch

import tilewright as tw
import tilewright.language as T

ROWS = T.StridedTensor((96, 32), (T.dynamic("pitch"), 1))


@T.prim_func
def double(A: ROWS, B: ROWS):
    with T.Kernel(3, threads=32) as block:
        tile = T.alloc_fragment((32, 32), "float32")
        T.copy(A[block * 32, 0], tile)
        for i, j in T.Parallel(32, 32):
            B[block * 32 + i, j] = tile[i, j] * 2


def test_a_pipelined_load_sees_the_store_of_the_step_before(target, device):
    @T.prim_func
    def main(A: T.Tensor((384, 64), "float16"), W: T.Tensor((64, 64), "float16"), B: T.Tensor((384, 64), "float16")):
        with T.Kernel(1, threads=128):
            a, w = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.copy(W, w)
            for step in T.Pipelined(5, num_stages=3):
                T.copy(A[step * 64, 0], a)
                T.fill(acc, 1)
                T.gemm(a, w, acc)
                T.copy(acc, B[(step + 1) * 64, 0])

    x = torch.zeros(384, 64, device=device).half()
    tw.compile(main, target=target)(x, torch.eye(64, device=device).half(), x)
    assert x[::64, 0].tolist() == list(range(6))


def test_in_place_and_interleaved_calls_work_and_a_shifted_one_is_refused(target, device):
    kernel, x = tw.compile(double, target=target), torch.randn(97, 64, device=device)
    left, right, before = x[:96, :32], x[:96, 32:], x.clone()
    kernel(left, left)
    kernel(left, right)
    assert torch.equal(x[:96], torch.cat([before[:96, :32] * 2, before[:96, :32] * 4], 1))
    for shifted in (x[1:, :32], x[:96, 16:48]):
        with pytest.raises(tw.TilewrightError, match="`A` of `double` overlaps `B`"):
            kernel(left, shifted)


def test_a_value_that_a_helper_holds_is_loaded_before_a_store_to_its_alias(target, device):
    def exchange(A, B, C, i):
        old = A[i]
        B[i] = 0
        C[i] = old

    @T.prim_func
    def main(A: T.Tensor((8,), "float32"), B: T.Tensor((8,), "int32"), C: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                exchange(A, B, C, i)

    x = torch.arange(8.0, device=device)
    assert tw.compile(main, 2, target=target)(x, x.view(torch.int32)).tolist() == list(range(8)) and not x.any()


@pytest.mark.parametrize("blocks, reason", [(1, "parallel loop"), (2, "one block")])
def test_a_transposition_in_place_is_refused(blocks, reason):
    @T.prim_func
    def main(A: T.Tensor((16, 16)), B: T.Tensor((16, 16))):
        with T.Kernel(blocks, threads=32) as block:
            if blocks == 1:
                for i, j in T.Parallel(16, 16):
                    B[i, j] = A[j, i]
            else:
                tile = T.alloc_shared((16, 8), "float32")
                T.copy(A[0, block * 8], tile)
                T.transpose(tile, B[block * 8 : block * 8 + 8, :])

    x = torch.randn(16, 16)
    with pytest.raises(tw.TilewrightError, match=reason):
        tw.compile(main, target="cpu")(x, x)


def test_autograd_notices_a_write():
    kernel, x, y = tw.compile(double, target="cpu"), torch.ones(96, 32), torch.ones(96, 32)
    loss = (torch.ones((), requires_grad=True) * y).sum()
    kernel(x, y)
    assert (x._version, y._version) == (0, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        kernel(x, torch.ones(96, 32))


def test_a_write_through_an_address_advances_the_version():
    @T.prim_func
    def main(source: T.ptr, destination: T.ptr):
        with T.Kernel(1, threads=32):
            T.copy(T.make_tensor(source, (8,), "float32"), T.make_tensor(destination, (8,), "float32"))

    x, y = torch.ones(8), torch.zeros(8)
    tw.compile(main, target="cpu")(x, y)
    assert (x._version, y._version) == (0, 1) and torch.equal(x, y)


def test_a_residual_may_be_the_output_and_a_factor_may_not(target, device):
    rows = T.Tensor((T.dynamic("m"), 64), "float16")

    @T.prim_func
    def main(A: rows, W: T.Tensor((64, 64), "float16"), Residual: rows, Out: rows):
        with T.Kernel(2, T.ceildiv(A.shape[0], 64), threads=128) as (x, y):
            a, w = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            acc = T.alloc_fragment((64, 32), "float32")
            T.copy(Residual[y * 64, x * 32], acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[y * 64, k * 32], a)
                T.copy(W[k * 32, x * 32], w)
                T.gemm(a, w, acc)
            T.copy(acc, Out[y * 64, x * 32])

    kernel = tw.compile(main, target=target)
    a, w, out = (torch.randint(-2, 3, (n, 64), device=device).half() for n in (100, 64, 100))
    wanted = a.float() @ w.float() + out
    kernel(a, w, out, out)
    assert torch.equal(out.float(), wanted)
    with pytest.raises(tw.TilewrightError, match="overlaps"):
        kernel(a, w, out, a)


@pytest.mark.parametrize("kind", ["halo", "interleaved", "first block", "atomics", "masked", "strided"])
def test_in_place_is_refused_unless_each_block_keeps_to_its_own_elements(kind):
    @T.prim_func
    def main(A: T.Tensor((512,), "float32"), B: T.Tensor((512,), "float32")):
        with T.Kernel(2, threads=128) as b:
            tile = T.alloc_shared((130,), "float32")
            if kind == "halo":
                T.copy(A[b * 128 - 1], tile)
                for i in T.Parallel(130):
                    if 0 < i < 129:
                        B[b * 128 + i - 1] = tile[i - 1] + tile[i + 1]
            elif kind == "interleaved":
                T.copy(A[b], tile)
                for i in T.Parallel(130):
                    B[2 * i + b] = tile[i]
            elif kind == "first block":
                T.copy(A[0], tile)
                if b == 0:
                    T.copy(tile, B[0])
            elif kind == "atomics":
                T.copy(A[0], tile)
                T.atomic_add(B[0], tile)
            elif kind == "masked":
                T.copy(A[b * 130], tile)
                for i in T.Parallel(130):
                    if tile[i] > 0:
                        B[b * 130 + i] = -tile[129 - i]
            else:
                for wave in T.serial(2):
                    if wave * 2 + b < 3:
                        T.copy(A[(wave * 2 + b) * 130], tile)
                        for i in T.Parallel(130):
                            B[(wave * 2 + b) * 130 + i] = tile[129 - i]

    kernel, x = tw.compile(main, target="cpu"), torch.randn(512)
    if kind in ("masked", "strided"):
        kernel(x, wanted := x.clone())
        kernel(x, x)
        assert torch.equal(x, wanted)
    else:
        with pytest.raises(tw.TilewrightError, match="one block may touch what another writes"):
            kernel(x, x)
