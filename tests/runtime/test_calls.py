"""What a call of a kernel checks, allocates and returns."""

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tilewright.errors import ArgumentError, ResourceError, ToolchainError

n, down, across = T.dynamic("n, down, across")


@T.prim_func
def add(A: T.Tensor((n, 8)), B: T.Tensor((n, 8)), C: T.Tensor((n, 8))):
    with T.Kernel(n, threads=32) as row:
        for j in T.Parallel(8):
            C[row, j] = A[row, j] + B[row, j]


@T.prim_func
def strided(X: T.StridedTensor((n, 8), (down, across)), Y: T.StridedTensor((n, 8), (T.dynamic("pitch"), 1))):
    with T.Kernel(n, threads=32) as row:
        for j in T.Parallel(8):
            Y[row, j] = X[row, j] + 1


@T.prim_func
def affine(X: T.Tensor((n,)), gain: T.float32, shift: T.int8, negate: T.bool, Y: T.Tensor((n,))):
    with T.Kernel(n, threads=32) as i:
        for _ in T.Parallel(1):
            Y[i] = T.if_then_else(negate, -X[i], X[i]) * gain + shift


def on_cpu(func, out_idx=None):
    return tw.compile(func, out_idx, target="cpu")


GOOD = torch.ones(6, 8)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (torch.ones(1, 6, 8), r"`B` of `add` has shape \(1, 6, 8\), of rank 3, but is declared of rank 2"),
        (torch.ones(6, 9), r"`B` of `add` has shape \(6, 9\), but is declared \(n, 8\), which is \(6, 8\)"),
        (torch.ones(7, 8), r"(?s)`B` of `add` has shape \(7, 8\).*`n` is read from `A`"),
        (GOOD.int(), "`B` of `add` has dtype int32, but is declared float32"),
        (torch.ones(8, 6).T, r"`B` of `add` is not contiguous.*\(1, 6\)"),
        (GOOD.to("meta"), "`B` of `add` is on device meta, but `A` is on cpu"),
        (GOOD.tolist(), "`B` of `add` must be a torch.Tensor or a DLPack array, not list"),
        (None, "`B` of `add` is None, but the kernel uses it"),
        (GOOD.to_sparse(), "only ordinary tensors"),
    ],
    ids=["rank", "extent", "symbol", "dtype", "strides", "device", "array", "none", "sparse"],
)
def test_a_misfit_is_named_with_its_cause_and_line(bad, message):
    kernel = on_cpu(add, -1)
    with pytest.raises(ArgumentError, match=message) as caught:
        kernel(GOOD, bad)
    assert "def add(" in caught.value.span.text or "@T.prim_func" in caught.value.span.text
    assert torch.equal(kernel(GOOD, GOOD), 2 * GOOD)


def test_arguments_are_counted_and_positional():
    with pytest.raises(ArgumentError, match=r"(?s)takes 2 argument\(s\) \(A, B\), but was given 3.*return C"):
        on_cpu(add, -1)(GOOD, GOOD, GOOD)
    with pytest.raises(ArgumentError, match="by position"):
        on_cpu(add, -1)(GOOD, B=GOOD)


def test_outputs_come_in_the_order_of_out_idx():
    @T.prim_func
    def split(Low: T.Tensor((n,), "int8"), X: T.Tensor((n + 1,), "int32"), High: T.Tensor((2 * n,), "int32")):
        with T.Kernel(n, threads=32) as i:
            for k in T.Parallel(2):
                High[2 * i + k] = X[i + k]
                if k == 0:
                    Low[i] = X[i]

    x = torch.tensor([5, 6, 7], dtype=torch.int32)
    high, low = on_cpu(split, [-1, 0])(x)
    assert (high.tolist(), low.tolist(), low.dtype) == ([5, 6, 6, 7], [5, 6], torch.int8)
    assert on_cpu(split)(low, x, high) is None
    with pytest.raises(ArgumentError, match=r"`High` of `split` has shape \(3,\), but is declared .*\(4,\)"):
        on_cpu(split)(low, x, x)
    with pytest.raises(ArgumentError, match="size `n` of `split` is -1"):
        on_cpu(split, [-1, 0])(x[:0])


@pytest.mark.parametrize(
    ("out_idx", "message"),
    [
        (5, "out of range"),
        ([4, -1], "twice"),
        (1, "`gain`, which is not a tensor"),
        ("Y", "list of ints"),
        ([0, 4], "`n`"),
    ],
)
def test_a_bad_out_idx_is_refused_when_compiling(out_idx, message):
    with pytest.raises(ArgumentError, match=message):
        on_cpu(affine, out_idx)


def test_scalars_may_be_numpys_but_must_fit():
    kernel, x = on_cpu(affine, -1), torch.tensor([1.0, 2.0])
    assert kernel(x, 2, np.int64(-128), np.True_).tolist() == [-130, -132]
    assert kernel(x, np.float32(0.5), True, 0).tolist() == [1.5, 2]
    for scalars, message in [
        ((1.0, 128, False), r"`shift` of `affine` is 128, outside its int8 range \[-128, 127\]"),
        ((1.0, 1.5, False), "`shift` of `affine` must be a Python number of type int8, not 1.5"),
        ((x[0], 1, False), "`gain` .* not a tensor"),
        (("1", 1, False), "`gain` .* not '1'"),
        ((1.0, 1, 2), "`negate` .* bool, not 2"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            kernel(x, *scalars)


def test_a_size_that_overflows_its_type_is_refused():
    with pytest.raises(ArgumentError, match=r'(?s)size `n` of `strided` is 2147483648.*T.dynamic\("n", "int64"\)'):
        on_cpu(strided, -1)(torch.ones(1, 8).expand(2**31, 8))


def test_empty_offset_and_strided_views(target, device):
    dense, general = (tw.compile(func, -1, target=target) for func in (add, strided))
    store = torch.arange(200.0, device=device)
    for rows, offset in [(6, 0), (6, 1), (0, 0), (1, 3)]:
        x = store[offset : offset + 8 * rows].view(rows, 8)
        assert torch.equal(dense(x, x), 2 * x)
    for strides in [(12, 1), (9, 2), (1, 6), (0, 1)]:
        x = store.as_strided((6, 8), strides)
        assert torch.equal(general(x), x + 1)


def test_declared_strides_are_checked_only_where_they_mean_something():
    @T.prim_func
    def alike(X: T.StridedTensor((n, 8), (down, 1)), Y: T.StridedTensor((T.dynamic("m"), 8), (down, 1))):
        with T.Kernel(Y.shape[0], threads=32) as row:
            for j in T.Parallel(8):
                Y[row, j] = X[0, j]

    kernel, x, y = on_cpu(alike), torch.arange(8.0).view(1, 8), torch.zeros(3, 20)
    kernel(x, y[:, :8])
    assert torch.equal(y, torch.nn.functional.pad(x, (0, 12)).expand(3, 20))
    with pytest.raises(ArgumentError, match=r"`Y` of `alike` has strides \(20, 1\), but .* \(8, 1\)"):
        kernel(GOOD, y[:, :8])


@pytest.mark.parametrize("pitch", [0, 7])
def test_a_written_tensor_may_not_overlap_itself(pitch):
    with pytest.raises(ArgumentError, match="`Y` of `strided` is written, but its elements may overlap"):
        on_cpu(strided)(GOOD, torch.zeros(64).as_strided((6, 8), (pitch, 1)))


def test_a_lazily_negated_view_is_not_read_as_its_storage():
    @T.prim_func
    def single(X: T.Tensor((1,), "float32")):
        with T.Kernel(1):
            X[0] = 1

    with pytest.raises(ArgumentError, match="negated"):
        tw.compile(single, target="cpu")(torch.tensor([2j]).conj().imag)
    with pytest.raises(ArgumentError, match="negated"):
        on_cpu(strided, -1)(torch.ones(6, 8, dtype=torch.complex64).conj().imag)


def test_none_stands_for_an_unused_tensor(target, device):
    @T.prim_func
    def count(Unused: T.Tensor((n, T.dynamic("width"))), Sized: T.Tensor((down,)), X: T.Tensor((n,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                X[i] = down

    kernel, x = tw.compile(count, target=target), torch.zeros(2, dtype=torch.int32, device=device)
    kernel(None, torch.ones(5, device=device), x)
    assert x.tolist() == [5, 5]
    with pytest.raises(ArgumentError, match="`Unused` of `count` has shape"):
        kernel(torch.ones(3, 1, device=device), torch.ones(5, device=device), x)
    with pytest.raises(ArgumentError, match="`down` of `count` is read from `Sized`, which therefore cannot be None"):
        kernel(None, None, x)


def test_results_and_scratch_are_allocated_for_each_call(target, device):
    @T.prim_func
    def reverse(X: T.Tensor((n,))):
        doubled = T.alloc_global((n,), "float32")
        same, backward = T.empty((n,), "float32"), T.empty((n,), "float32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                doubled[i] = 2 * X[i]
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                same[i] = doubled[i]
                backward[i] = doubled[n - 1 - i]
        return backward, same

    kernel, x = tw.compile(reverse, target=target), torch.arange(3.0, device=device)
    first, _ = kernel(x), kernel(x + 1)
    assert [each.tolist() for each in first] == [[4, 2, 0], [0, 2, 4]]
    with pytest.raises(ArgumentError, match="takes no out_idx"):
        tw.compile(reverse, 0, target=target)


def test_thread_level_code_runs_on_cpu():
    @T.prim_func
    def rotate(Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            board = T.alloc_shared((64,), "int32")
            me = T.get_thread_binding()
            board[me] = me
            Y[me] = board[(me + 1) % 64]

    assert on_cpu(rotate, 0)().tolist() == [*range(1, 64), 0]


def test_too_much_shared_memory_is_found_when_compiling():
    @T.prim_func
    def transpose(X: T.Tensor((192, 192)), Y: T.Tensor((192, 192))):
        with T.Kernel(1):
            tile = T.alloc_shared((192, 192), "float32")
            T.copy(X, tile)
            for i, j in T.Parallel(192, 192):
                Y[i, j] = tile[j, i]

    with pytest.raises(ResourceError, match="shared memory"):
        tw.compile(transpose, target="cuda -arch=sm_89")
    kernels = tw.par_compile([transpose, add], target="cuda -arch=sm_89", ignore_error=True)
    assert [kernel and kernel.program.name for kernel in kernels] == [None, "add"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_without_a_gpu_auto_means_cpu_and_cuda_only_compiles():
    assert tw.compile(add).target == "cpu"
    kernel = tw.compile(add, -1, target={"kind": "cuda", "arch": "sm_89"})
    assert kernel.target == "cuda -arch=sm_89"
    for run in (lambda: kernel(GOOD, GOOD), lambda: tw.compile(add, target="cuda")):
        with pytest.raises(ToolchainError, match=r"driver|GPU"):
            run()


def test_bad_options_are_refused_and_unknown_hints_warn():
    for options, message in [
        ({"target": "hip"}, "unknown target 'hip'"),
        ({"target": "cpu -arch=sm_80"}, "unknown target"),
        ({"target": "cuda -arch=sm_70"}, "unknown chip sm_70"),
        ({"execution_backend": "metal"}, "execution_backend"),
        ({"pass_configs": {"tw.schedule": 3}}, "must map names to integers"),
        ({"target": "cuda -arch=sm_80", "compile_flags": "--fmad=maybe"}, "refuses the compile flags"),
    ]:
        with pytest.raises(tw.TilewrightError, match=message):
            tw.compile(add, **options)
    with pytest.raises(ArgumentError, match=r"only a @T\.prim_func"):
        tw.compile(lambda: add)
    with pytest.warns(UserWarning, match="tl.no_such_pass"):
        tw.compile(add, target="cpu", pass_configs={"tl.no_such_pass": True})
    with pytest.warns(UserWarning, match="--no-such-flag"):
        tw.compile(add, target="cpu", compile_flags=["-O3 --expt-relaxed-constexpr", "--no-such-flag"])
