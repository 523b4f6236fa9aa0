"""Kinds of fault that users of tile languages meet. Each name starts with its kind.

Most inputs are small whole numbers, so the right answer is exact in any summation order.
"""

import re

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tests.language.helpers import check, whole

FENCE = 256


def fenced(values, device):
    """A copy of `values` with NaN on both sides, which exposes stray reads and writes."""
    store = torch.full((values.numel() + 2 * FENCE,), float("nan"), dtype=values.dtype, device=device)
    return store[FENCE:-FENCE].view(values.shape).copy_(values)


def check_fence(view):
    store = view._base
    assert store[:FENCE].isnan().all() and store[-FENCE:].isnan().all(), "wrote outside the tensor"


def right_or_refused(run, want, cause):
    """Either the exact answer or an error that names the cause; never a wrong answer."""
    try:
        got = run()
    except tw.TilewrightError as error:
        assert re.search(cause, str(error), re.IGNORECASE), f"the message should match {cause!r}: {error}"
    else:
        check(got, want)


@pytest.mark.parametrize("bm, bn, bk", [(64, 64, 32), (16, 16, 16), (48, 24, 16)])
def test_size_gemm_with_any_tile_on_ragged_matrices(target, device, bm, bn, bk):
    """No matrix side divides by its tile, and two of the tiles do not split evenly over four warps."""
    m, n, k = 75, 53, 41

    @tw.jit(target=target)
    def make():
        @T.prim_func
        def main(A: T.Tensor((m, k), "float16"), B: T.Tensor((k, n), "float16"), C: T.Tensor((m, n), "float32")):
            with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm), threads=128) as (col, row):
                a = T.alloc_shared((bm, bk), "float16")
                b = T.alloc_shared((bk, bn), "float16")
                acc = T.alloc_fragment((bm, bn), "float32")
                T.clear(acc)
                for step in T.Pipelined(T.ceildiv(k, bk), num_stages=2):
                    T.copy(A[row * bm, step * bk], a)
                    T.copy(B[step * bk, col * bn], b)
                    T.gemm(a, b, acc)
                T.copy(acc, C[row * bm, col * bn])

        return main

    a, b = whole(m, k, dtype=torch.float16), whole(k, n, dtype=torch.float16)
    c = fenced(torch.full((m, n), 0.5), device)
    make()(fenced(a, device), fenced(b, device), c)
    check(c, a.double() @ b.double())
    check_fence(c)


@pytest.mark.parametrize("threads", [128, 256])
def test_layout_gemm_result_feeds_another_gemm(target, device, threads):
    """The two GEMMs prefer different register layouts; the compiler converts, the user need not."""

    @tw.jit(out_idx=[-1], target=target)
    def make():
        @T.prim_func
        def main(
            X: T.Tensor((64, 32), "float16"),
            Up: T.Tensor((128, 32), "float16"),
            Down: T.Tensor((128, 64), "float16"),
            Y: T.Tensor((64, 64), "float32"),
        ):
            with T.Kernel(1, threads=threads):
                x = T.alloc_shared((64, 32), "float16")
                up = T.alloc_shared((128, 32), "float16")
                down = T.alloc_shared((128, 64), "float16")
                hidden = T.alloc_fragment((64, 128), "float32")
                active = T.alloc_fragment((64, 128), "float16")
                y = T.alloc_fragment((64, 64), "float32")
                T.copy(X, x)
                T.copy(Up, up)
                T.copy(Down, down)
                T.clear(hidden)
                T.gemm(x, up, hidden, transpose_B=True)
                for i, j in T.Parallel(64, 128):
                    active[i, j] = T.max(hidden[i, j], 0.0)
                T.clear(y)
                T.gemm(active, down, y)
                T.copy(y, Y)

        return main

    x, up, down = (whole(*shape, dtype=torch.float16) for shape in [(64, 32), (128, 32), (128, 64)])
    got = make()(x.to(device), up.to(device), down.to(device))
    check(got, (x.double() @ up.double().T).relu() @ down.double())


@pytest.mark.parametrize("width, threads", [(256, 128), (576, 128), (200, 64), (7, 32)])
def test_layout_row_norm_of_any_width(target, device, width, threads):
    """A fragment's shape need not be a power of two or a multiple of the thread count."""

    @tw.jit(out_idx=[-1], target=target)
    def make():
        @T.prim_func
        def main(X: T.Tensor((8, width), "float32"), Y: T.Tensor((8, width), "float32")):
            with T.Kernel(3, threads=threads) as block:
                x = T.alloc_fragment((3, width), "float32")
                squares = T.alloc_fragment((3, width), "float32")
                total = T.alloc_fragment((3,), "float32")
                T.copy(X[block * 3, 0], x)
                for i, j in T.Parallel(3, width):
                    squares[i, j] = x[i, j] * x[i, j]
                T.reduce_sum(squares, total, dim=1)
                for i, j in T.Parallel(3, width):
                    x[i, j] = x[i, j] * T.rsqrt(total[i] / width + 1e-6)
                T.copy(x, Y[block * 3, 0])

        return main

    x = torch.randn(8, width)
    want = x.double() * (x.double().square().mean(1, keepdim=True) + 1e-6).rsqrt()
    check(make()(x.to(device)), want, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("stages, steps", [(0, 5), (2, 5), (3, 5), (3, 1)])
def test_ordering_pipeline_with_address_computed_in_the_loop(target, device, stages, steps):
    """num_stages never changes the answer, even when a load's address comes from a variable."""

    @tw.jit(out_idx=[-1], target=target)
    def make():
        @T.prim_func
        def main(
            Pool: T.Tensor((9 * 16, 32), "float32"),
            Pages: T.Tensor((2, steps), "int32"),
            Y: T.Tensor((2, 16, 32), "float32"),
        ):
            with T.Kernel(2, threads=128) as seq:
                page = T.alloc_shared((16, 32), "float32")
                acc = T.alloc_fragment((16, 32), "float32")
                first_row = T.alloc_var("int32")
                T.clear(acc)
                for step in T.Pipelined(steps, num_stages=stages):
                    first_row = Pages[seq, step] * 16
                    T.copy(Pool[first_row, 0], page)
                    for i, j in T.Parallel(16, 32):
                        acc[i, j] = acc[i, j] * 2 + page[i, j]
                T.copy(acc, Y[seq, :, :])

        return main

    pool = whole(9 * 16, 32)
    pages = torch.stack([torch.randperm(9)[:steps] for _ in range(2)])
    want = torch.zeros(2, 16, 32, dtype=torch.float64)
    for step in range(steps):
        want = want * 2 + pool.view(9, 16, 32)[pages[:, step]]
    check(make()(pool.to(device), pages.int().to(device)), want)


def test_ordering_shared_values_written_by_some_threads_and_read_by_all(target, device):
    """Barriers are the compiler's job: after the guarded write, and before the next round's write."""

    @tw.jit(out_idx=[-1], target=target)
    def make():
        @T.prim_func
        def main(X: T.Tensor((4, 32), "float32"), Y: T.Tensor((4, 256), "float32")):
            with T.Kernel(1, threads=256):
                board = T.alloc_shared((32,), "float32")
                me = T.get_thread_binding()
                for turn in T.serial(4):
                    if me >= 224:
                        board[me - 224] = X[turn, me - 224]
                    Y[turn, me] = board[(me * 7) % 32]

        return main

    x = torch.arange(1.0, 129.0).view(4, 32)
    check(make()(x.to(device)), x[:, torch.arange(256) * 7 % 32])


def test_dynamic_length_with_a_partial_last_block(target, device):
    """One kernel serves every length, and touches nothing past the end."""

    @tw.jit(target=target)
    def make():
        n = T.dynamic("n")

        @T.prim_func
        def main(A: T.Tensor((n,), "float16"), B: T.Tensor((n,), "float16"), C: T.Tensor((n,), "float16")):
            with T.Kernel(T.ceildiv(n, 512), threads=64) as block:
                for i in T.Parallel(512):
                    C[block * 512 + i] = A[block * 512 + i] - B[block * 512 + i]

        return main

    kernel = make()
    for length in (512, 1, 7, 511, 513, 1030):
        a, b = whole(length, dtype=torch.float16), whole(length, dtype=torch.float16)
        c = fenced(torch.full((length,), 0.5, dtype=torch.float16), device)
        kernel(a.to(device), b.to(device), c)
        check(c, a.double() - b.double())
        check_fence(c)


def test_numerics_every_math_function_takes_float16(target, device):
    names = ["sin", "cos", "tanh", "exp", "log", "sqrt", "rsqrt", "erf"]

    @tw.jit(out_idx=[-1], target=target)
    def make():
        @T.prim_func
        def main(X: T.Tensor((512,), "float16"), Y: T.Tensor((len(names), 512), "float16")):
            with T.Kernel(1, threads=64):
                x = T.alloc_fragment((512,), "float16")
                for row, name in enumerate(names):
                    T.copy(X, x)
                    for i in T.Parallel(512):
                        x[i] = T.if_then_else(i % 5 == 0, x[i], getattr(T, name)(x[i]))
                    T.copy(x, Y[row, :])

        return main

    x = torch.linspace(0.25, 3.25, 512).half()
    want = [torch.where(torch.arange(512) % 5 == 0, x.double(), getattr(torch, name)(x.double())) for name in names]
    got = make()(x.to(device))
    assert got.dtype == torch.float16
    check(got, torch.stack(want), rtol=4e-3, atol=1e-3)  # about four units in the last place


def test_limits_offset_past_two_to_the_31(target, device):
    """The row number fits 32 bits; row * width does not. Reserves 4 GiB but touches only four rows."""
    rows, width = 2**21 + 3, 1024

    @tw.jit(out_idx=[-1], target=target)
    def make():
        @T.prim_func
        def main(
            Table: T.Tensor((rows, width), "int8"), Pick: T.Tensor((4,), "int32"), Y: T.Tensor((4, width), "int8")
        ):
            with T.Kernel(4, threads=128) as block:
                for j in T.Parallel(width):
                    Y[block, j] = Table[Pick[block], j]

        return main

    # The 2 GiB in front turn a wrapped offset into a wrong value instead of a crash.
    table = torch.empty(2**31 + rows * width, dtype=torch.int8, device=device)[2**31 :].view(rows, width)
    pick = [rows - 1, 0, 2**21, 2**21 - 1]
    want = whole(4, width, dtype=torch.int8, lo=1, hi=100)
    for row, values in zip(pick, want, strict=True):
        table[row].copy_(values)
    check(make()(table, torch.tensor(pick, dtype=torch.int32, device=device)), want)


def test_limits_more_shared_memory_than_a_gpu_has(target, device):
    @tw.jit(out_idx=[-1], target=target)
    def make():
        @T.prim_func
        def main(X: T.Tensor((384, 256), "float32"), Y: T.Tensor((256, 384), "float32")):
            with T.Kernel(1, threads=128):
                tile = T.alloc_shared((384, 256), "float32")  # 384 KiB
                T.copy(X, tile)
                for i, j in T.Parallel(256, 384):
                    Y[i, j] = tile[j, i]

        return main

    x = whole(384, 256)
    right_or_refused(lambda: make()(x.to(device)), x.T, cause="shared")


def test_state_same_source_with_different_captured_values(target, device):
    """The kernels have the same name, text and arguments; only a captured constant differs."""

    def scale_by(factor):
        @tw.jit(out_idx=[-1], target=target)
        def make():
            @T.prim_func
            def main(X: T.Tensor((64,), "float32"), Y: T.Tensor((64,), "float32")):
                with T.Kernel(1, threads=64):
                    for i in T.Parallel(64):
                        Y[i] = X[i] * factor

            return main

        return make()

    factors = [2.0, 2.0 + 2.0**-20, -1.0, -2.0]  # Python hashes the last two alike
    kernels = [scale_by(factor) for factor in factors]
    x = whole(64)
    for factor, kernel in zip(factors, kernels, strict=True):
        check(kernel(x.to(device)), x.double() * factor)


def add_kernel(target):
    @tw.jit(out_idx=[-1], target=target)
    def make():
        n = T.dynamic("n")

        @T.prim_func
        def main(A: T.Tensor((n, 32), "float32"), B: T.Tensor((n, 32), "float32"), C: T.Tensor((n, 32), "float32")):
            with T.Kernel(n, threads=32) as row:
                for j in T.Parallel(32):
                    C[row, j] = A[row, j] + B[row, j]

        return main

    return make()


@pytest.mark.parametrize(
    "shape, dtype, cause",
    [
        ((1, 6, 32), torch.float32, "shape|rank|dim"),
        ((6, 48), torch.float32, "shape|size|dim"),
        ((9, 32), torch.float32, "shape|size|dim"),
        ((6, 32), torch.int32, "dtype|int32"),
    ],
    ids=["rank", "fixed-size", "shared-symbol", "dtype"],
)
def test_boundary_mismatched_argument_is_refused(target, device, shape, dtype, cause):
    kernel = add_kernel(target)
    good = whole(6, 32).to(device)
    check(kernel(good, good), 2 * good)
    with pytest.raises(tw.TilewrightError, match=f"(?i){cause}"):
        kernel(good, whole(*shape, dtype=dtype).to(device))
    check(kernel(good, good), 2 * good)


def test_boundary_strided_view_is_never_read_as_dense(target, device):
    @tw.jit(out_idx=[-1], target=target)
    def make():
        down, across = T.dynamic("down"), T.dynamic("across")

        @T.prim_func
        def main(X: T.StridedTensor((6, 32), (down, across), "float32"), Y: T.Tensor((6, 32), "float32")):
            with T.Kernel(6, threads=32) as row:
                for j in T.Parallel(32):
                    Y[row, j] = X[row, j] + 1

        return main

    dense, strided = add_kernel(target), make()
    base = torch.arange(32.0 * 64).view(32, 64).to(device)
    ones = torch.ones(6, 32, device=device)
    for view in (base[:6, :32], base[:6, ::2], base[:, :6].T, base[:1, :32].expand(6, 32)):
        check(strided(view), view + 1)
        right_or_refused(lambda view=view: dense(view, ones), view + 1, cause="stride|contiguous")


def test_boundary_launch_follows_the_current_stream(target, device):
    """A launch on any other stream would be missing from the captured graph."""
    if device != "cuda":
        pytest.skip("streams exist only on a GPU")
    kernel = add_kernel(target)
    a, b = whole(6, 32).to(device), whole(6, 32).to(device)
    kernel(a, b)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        c = kernel(a, b)
    a.add_(100)
    graph.replay()
    torch.cuda.synchronize()
    check(c, a + b)


def test_aliasing_named_value_survives_a_store_to_its_source(target, device):
    @tw.jit(target=target)
    def make():
        @T.prim_func
        def main(A: T.Tensor((200,), "float32"), B: T.Tensor((200,), "float32")):
            with T.Kernel(1, threads=64):
                for i in T.Parallel(200):
                    low = T.min(A[i], B[i])
                    high = T.max(A[i], B[i])
                    A[i] = low
                    B[i] = high

        return main

    a, b = whole(200, lo=-50, hi=50), whole(200, lo=-50, hi=50)
    got_a, got_b = a.clone().to(device), b.clone().to(device)
    make()(got_a, got_b)
    check(got_a, torch.minimum(a, b))
    check(got_b, torch.maximum(a, b))


@pytest.mark.parametrize("scope", ["fragment", "shared"])
def test_option_reduce_without_clear_keeps_the_old_value(target, device, scope):
    """The old value is counted exactly once, wherever the buffers live."""
    alloc = getattr(T, f"alloc_{scope}")

    @tw.jit(out_idx=[-1], target=target)
    def make():
        @T.prim_func
        def main(X: T.Tensor((8, 192), "float32"), Y: T.Tensor((8,), "float32")):
            with T.Kernel(1, threads=128):
                part = alloc((8, 64), "float32")
                total = alloc((8,), "float32")
                T.fill(total, 1000)
                for step in T.serial(3):
                    T.copy(X[0, step * 64], part)
                    T.reduce_sum(part, total, dim=1, clear=False)
                T.copy(total, Y)

        return main

    x = whole(8, 192)
    check(make()(x.to(device)), 1000 + x.double().sum(1))
