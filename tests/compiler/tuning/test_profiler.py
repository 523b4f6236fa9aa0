"""The kernel object's inspection, the profiler, and TileLang's module names."""

import importlib
import shutil
import time

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tilewright.backends.cuda.module import CudaModule
from tilewright.errors import ArgumentError, InternalError, ProgramError, Span
from tilewright.runtime import nvrtc

n = T.dynamic("n")


@T.prim_func
def double(X: T.Tensor((500,)), Y: T.Tensor((500,))):
    with T.Kernel(1, threads=64):
        for i in T.Parallel(500):
            Y[i] = 2 * X[i]


@T.prim_func
def increment(X: T.Tensor((n,), "int32")):
    with T.Kernel(1, threads=64):
        for i in T.Parallel(n):
            X[i] += 1


def test_the_profiler_times_a_kernel_a_function_of_its_inputs_and_a_closure(target):
    profiler, seen = tw.compile(double, -1, target=target).get_profiler(), []
    assert profiler.do_bench(warmup=1, rep=1) > 0
    profiler.do_bench(lambda x: seen.append(x.shape), n_warmup=1, n_repeat=2)
    profiler.do_bench(lambda: seen.append("closure"), n_warmup=1, n_repeat=2)
    assert set(seen) == {(500,), "closure"}


def test_do_bench_gives_milliseconds_and_quantiles():
    low, high = tw.profiler.do_bench(lambda: time.sleep(0.002), _n_repeat=5, quantiles=[0, 1], device="cpu")
    assert 2 <= low <= high
    with pytest.raises(ArgumentError, match="return_mode"):
        tw.profiler.do_bench(print, return_mode="mode")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("backend", ["event", "cupti", "cudagraph"])
def test_each_way_of_timing_a_gpu_sees_the_work(backend):
    cycles = 2_000_000  # Half a millisecond or more, at any clock below 4 GHz.
    assert tw.profiler.do_bench(lambda: torch.cuda._sleep(cycles), 1, 5, backend=backend, device="cuda") > 0.5


def test_assert_allclose_passes_the_right_reference_and_fails_a_wrong_one():
    profiler = tw.compile(double, -1, target="cpu").get_profiler()
    profiler.assert_allclose(lambda x: 2 * x)
    profiler.assert_consistent(2)
    with pytest.raises(AssertionError, match="of 500 elements differ"):
        profiler.assert_allclose(lambda x: 3 * x)


def test_a_kernel_that_works_in_place_is_judged_by_what_it_writes():
    profiler, x = tw.compile(increment, target="cpu").get_profiler(), torch.arange(5, dtype=torch.int32)
    profiler.assert_allclose(lambda x: x + 1, [x])
    with pytest.raises(AssertionError):
        profiler.assert_allclose(lambda x: None, [x])
    assert x.tolist() == [0, 1, 2, 3, 4]


def test_a_run_time_size_needs_a_value():
    profiler, sizes = tw.compile(increment, target="cpu").get_profiler(), set()
    with pytest.raises(ArgumentError, match=r"(?s)`n` is only known at run time.*dynamic_symbolic_constraints"):
        profiler.do_bench()
    profiler.do_bench(lambda x: sizes.add(len(x)), n_warmup=1, n_repeat=1, dynamic_symbolic_constraints={"n": 7})
    assert sizes == {7}


@pytest.mark.parametrize(
    ("supply", "mean", "deviation"),
    [("Auto", 0, 0.58), ("Integer", 0, 1.41), ("Normal", -1, 1), ("Randn", 0, 1), ("Zero", 0, 0), ("One", 1, 0)],
)
def test_each_supply_has_its_distribution(supply, mean, deviation):
    x = tw.compile(double, -1, target="cpu").get_profiler(tw.TensorSupplyType[supply]).run_once() / 2
    assert (x.mean(), x.std()) == pytest.approx((mean, deviation), abs=0.2)


def test_sources_and_ptx_are_exported_without_a_gpu(tmp_path, capsys):
    kernel = tw.compile(double, -1, target="cuda -arch=sm_89")
    assert [(param.shape, param.dtype) for param in kernel.params] == [([500], torch.float32)] * 2
    assert kernel.out_idx == [1]
    kernel.export_sources(tmp_path / "new" / "kernel.cu", tmp_path / "host.py")
    kernel.export_ptx(tmp_path / "kernel.ptx")
    kernel.show_source()
    assert (tmp_path / "new" / "kernel.cu").read_text().strip() == capsys.readouterr().out.strip()
    assert "launch_kernel" in (tmp_path / "host.py").read_text()
    assert ".target sm_89" in (tmp_path / "kernel.ptx").read_text()
    assert "registers" in str(kernel.report())
    with pytest.raises(ArgumentError, match="no GPU code"):
        tw.compile(double, target="cpu").export_ptx(tmp_path / "none.ptx")


def test_sass_is_exported_where_there_is_a_disassembler(tmp_path):
    kernel = tw.compile(double, -1, target="cuda -arch=sm_89")
    try:
        kernel.export_sass(tmp_path / "kernel.sass")
    except tw.TilewrightError as error:
        assert "nvdisasm was not found" in str(error)
        assert not shutil.which("nvdisasm")
    else:
        assert "EXIT" in (tmp_path / "kernel.sass").read_text()


def test_ptxas_is_heard_on_spills_stack_frames_and_serialised_wgmma():
    source = r"""
extern "C" __global__ void clean(float* p) { *p = 1; }
extern "C" __global__ void __launch_bounds__(1024, 2) clean_not(volatile float* p) {
  float held[64];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) held[i] = p[i];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) p[i] = held[63 - i];
}
extern "C" __global__ void spoilt(float* p, unsigned long long tile) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile));
  asm volatile("wgmma.commit_group.sync.aligned;");
  printf("%f", p[0]);
  asm volatile("wgmma.wait_group.sync.aligned 0;");
  p[0] = d[0];
}"""
    binary = nvrtc.build(CudaModule("sm_90a", source, "", ()))
    clean, spilling, spoilt = map(binary.usage, ("clean", "clean_not", "spoilt"))
    assert (clean.spill_bytes, clean.stack_bytes, clean.serialised) == (0, 0, ())
    assert spilling.registers == 32
    assert spilling.spill_bytes > 0 < spilling.stack_bytes
    assert "C75" in spoilt.serialised[0]


def test_code_that_nvrtc_rejects_is_our_bug_at_the_users_line():
    with pytest.raises(InternalError, match="bug in Tilewright") as caught:
        nvrtc.build(CudaModule("sm_80", "\nint x = missing;", "", (), (None, Span("mine.py", 7))))
    assert caught.value.span == Span("mine.py", 7)


def test_torch_assert_close_allows_only_its_share_of_mismatches():
    a = torch.zeros(1000)
    b = a.index_fill(0, torch.tensor([3]), float("nan"))
    tw.testing.torch_assert_close(a, b)
    b[700] = 0.5
    for other, message in [(b, "2 of 1000 elements differ"), (a.half(), "dtype"), (a[:1], "shape")]:
        with pytest.raises(AssertionError, match=message):
            tw.utils.tensor.torch_assert_close(a, other)


def test_tilelangs_helpers():
    assert [tw.cdiv(7, 2), tw.math.cdiv(8, 2)] == [4, 4]
    assert list(map(tw.next_power_of_2, (0, 1, 5, 8))) == [1, 1, 8, 8]
    assert tw.transform.PassConfigKey.TL_ENABLE_FAST_MATH == "tl.enable_fast_math"
    assert tw.tileop.base.GemmWarpPolicy is T.GemmWarpPolicy
    assert tw.DataType("float16").bits == tw.tvm.DataType("int16").bits == 16
    nvcc = tw.contrib.nvcc
    assert nvcc.parse_compute_version(nvcc.get_target_compute_version("cuda -arch=sm_89")) == (8, 9)
    assert tw.testing.requires_package("no_such_package").args == (True,)
    assert not hasattr(tw, "no_such_name")
    names = {}
    exec("from tilewright.autotuner import *\nfrom tilewright import *", names)
    assert {"autotune", "AutoTuner", "set_autotune_inputs", "jit"} <= names.keys()


def test_queries_of_the_gpu(gpu, empty_cache):
    assert tw.carver.arch.driver.get_num_sms() == 132
    assert tw.contrib.nvcc.get_target_compute_version() == "9.0"
    assert str(empty_cache) == tw.env.TILELANG_CACHE_DIR


def test_layout_hints_are_accepted():
    @T.prim_func
    def staged(X: T.Tensor((8, 8)), Y: T.Tensor((8, 8))):
        with T.Kernel(1):
            tile = T.alloc_shared((8, 8), "float32")
            T.annotate_layout({tile: tw.layout.make_swizzled_layout(tile)})
            T.annotate_layout({tile: tw.cuda.intrinsics.make_mma_swizzle_layout(tile)})
            T.copy(X, tile)
            T.copy(tile, Y)

    tw.compile(staged, -1, target="cpu").get_profiler().assert_allclose(lambda x: x)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("tilewright", "lower"),
        ("tilewright.carver.template", "MatmulTemplate"),
        ("tilewright.carver.arch", "CUDA"),
        ("tilewright.cuda.intrinsics.macro.mma_macro_generator", "TensorCoreIntrinEmitter"),
        ("tilewright.engine.callback", "register_cuda_postproc_callback"),
    ],
)
def test_an_unsupported_name_imports_and_refuses_when_called(module, name):
    found = getattr(importlib.import_module(module), name)
    with pytest.raises(ProgramError, match=f"{name} is not supported") as caught:
        found(1, key=2)
    assert caught.value.span.text == "found(1, key=2)"
