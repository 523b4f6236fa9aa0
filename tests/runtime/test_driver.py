"""What the runtime asks of the driver. The modules are written by hand, so that each feature is sure to be met."""

import ctypes
import gc
import runpy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tests.runtime.fake_gpu import BLOCKS_PER_MULTIPROCESSOR, MULTIPROCESSORS, RESIDENT_CLUSTERS, on_gpu
from tilewright.backends.cuda import pipeline
from tilewright.backends.cuda.module import CudaModule, Im2colMode, Launch, TensorMap
from tilewright.compiler.targets import Target
from tilewright.errors import ArgumentError, KernelFault, ResourceError, ToolchainError
from tilewright.ir import host
from tilewright.ir.dtypes import FLOAT16, DType
from tilewright.ir.expr import ONE, ZERO, Buffer, Var, dense_strides, exprs
from tilewright.ir.program import Kernel, Program
from tilewright.ir.stmt import Store
from tilewright.runtime import driver
from tilewright.runtime.cuda import CudaExecutable
from tilewright.runtime.cuda_graph import CudaGraph

SOURCE = 'extern "C" __global__ void first() {}\nextern "C" __global__ void second() {}\n'
ROWS = host.argument(2)
ROWS_OF_X = TensorMap(0, 2, exprs((64, ROWS)), exprs((128,)), (64, 8), 128)
PLAIN = Launch("first", (ROWS_OF_X, 1, 2), (ROWS + 7) // 8, 256, 100_000)


def copy_program(*scalars):
    """Its arguments are X, Y, the scalars, and the number of rows."""
    shape = exprs((Var("rows", low=0), 64))
    x, y = (Buffer(name, shape, FLOAT16, "global", dense_strides(shape)) for name in "XY")
    body = (Store(y, (ZERO, ZERO), x[0, 0]),)
    return Program("copy", (x, y, *scalars), (Kernel("copy", shape[:1], (Var("b"),), 32, Var("t"), body),))


def half(rows, device=0):
    return on_gpu(torch.empty(rows, 64, dtype=torch.float16), device)


@pytest.fixture
def compile_as(gpu, monkeypatch, empty_cache):
    """Compiles the program, with the given launches as what the compiler makes of it."""

    def compile_as(*launches, target="cuda"):
        def lower(program, options):
            gpu.lowered.append((options.chip.arch, sorted(options.irregular)))
            general = (replace(PLAIN, parameters=(0, 1, 2)),)
            return CudaModule(options.chip.arch, SOURCE, "", general if options.irregular else launches)

        monkeypatch.setattr(pipeline, "lower_for_cuda", lower)
        return tw.compile(SimpleNamespace(program=copy_program(), pass_configs={}, compile_flags=[]), 1, target=target)

    gpu.lowered, gpu.parameter_types = [], [None, ctypes.c_void_p, ctypes.c_int32]
    return compile_as


def test_a_launch_carries_its_grid_stream_and_parameters(gpu, compile_as):
    gpu.thread.stream = 0x7F12_3456_7890
    x = half(20)
    y = compile_as(PLAIN)(x)
    (launch,) = gpu.launches
    assert (launch.grid, launch.block, launch.shared_bytes) == ((3, 1, 1), (256, 1, 1), 100_000)
    assert (launch.stream, launch.cluster, launch.dependent) == (0x7F12_3456_7890, None, False)
    assert gpu.attributes == {("first", "MAX_DYNAMIC_SHARED_SIZE_BYTES"): 100_000}
    assert launch.parameters[1:] == [y.data_ptr(), 20]
    assert launch.parameters[0] == {
        "kind": "UINT16",
        "address": x.data_ptr(),
        "sizes": [64, 20],
        "strides": [128],
        "box": [64, 8],
        "steps": [1, 1],
        "modes": ["INTERLEAVE_NONE", "SWIZZLE_128B", "L2_PROMOTION_L2_128B", "FLOAT_OOB_FILL_NONE"],
    }


@pytest.mark.parametrize(("width", "span"), [(1, 16), (2, 32), (4, 64), (8, 128)])
def test_an_im2col_map_of_each_width_and_swizzle(gpu, compile_as, width, span):
    mode = Im2colMode((-1, -2), (-3, 4), (1, 2, 3, 1))
    image = TensorMap(0, width, exprs((16, 2, 2, ROWS)), exprs((32, 64, 2**33)), (16, 128), span, mode)
    compile_as(replace(PLAIN, parameters=(image, 1, 2)))(half(5))
    seen = gpu.launches[0].parameters[0]
    kind = "FLOAT32" if width == 4 else f"UINT{8 * width}"
    assert (seen["kind"], seen["modes"][1]) == (kind, f"SWIZZLE_{span}B".replace("16B", "NONE"))
    assert (seen["sizes"], seen["strides"], seen["box"]) == ([16, 2, 2, 5], [32, 64, 2**33], [16, 128])
    assert (seen["lower"], seen["upper"], seen["steps"]) == ([-1, -2], [-3, 4], [1, 2, 3, 1])


def test_a_tensor_map_is_redone_only_as_far_as_it_has_changed(gpu, compile_as):
    kernel, first, moved = compile_as(PLAIN), half(16), half(16)
    kernel(first)
    encode, move = ["cuTensorMapEncodeTiled"], ["cuTensorMapReplaceAddress"]
    for x, work in [(first, []), (moved, move), (on_gpu(moved[:8]), encode), (first, encode), (moved, move)]:
        gpu.calls.clear()
        kernel(x)
        assert gpu.calls == [*work, "cuLaunchKernelEx"]
        seen = gpu.launches[-1].parameters[0]
        assert (seen["address"], seen["sizes"]) == (x.data_ptr(), [64, len(x)])


@pytest.mark.parametrize("cluster", [1, 2, 16])
def test_a_persistent_grid_is_what_fits_at_once(gpu, compile_as, cluster):
    kernel = compile_as(replace(PLAIN, blocks=ROWS * cluster, cluster=cluster, persistent=True, dependent=True))
    kernel(half(1000))
    kernel(half(3))
    resident = RESIDENT_CLUSTERS * cluster if cluster > 1 else MULTIPROCESSORS * BLOCKS_PER_MULTIPROCESSOR
    assert [launch.grid[0] for launch in gpu.launches] == [resident, 3 * cluster]
    assert gpu.launches[0].cluster == ((cluster, 1, 1) if cluster > 1 else None)
    assert gpu.launches[0].dependent
    assert gpu.attributes.get(("first", "NON_PORTABLE_CLUSTER_SIZE_ALLOWED"), 0) == (cluster > 8)


def test_grids_and_clusters_that_cannot_run_are_refused(gpu, compile_as):
    with pytest.raises(ResourceError, match="4294967296 blocks"):
        compile_as(replace(PLAIN, blocks=ROWS * 2**31))(half(2))
    gpu.clusters = 0
    with pytest.raises(ResourceError, match="cannot hold 4 block"):
        compile_as(replace(PLAIN, cluster=4), target="cuda -arch=sm_90")(half(2))
    assert not gpu.launches


def test_kernels_run_in_order_and_an_empty_grid_is_skipped(gpu, compile_as):
    kernel = compile_as(replace(PLAIN, blocks=ROWS - 4), replace(PLAIN, name="second"))
    kernel(half(3))
    kernel(half(5))
    assert [launch.name for launch in gpu.launches] == ["second", "first", "second"]


def test_an_irregular_tensor_gets_its_own_module_on_first_need(gpu, compile_as):
    kernel = compile_as(PLAIN)
    assert gpu.lowered == [("sm_90a", [])]
    gpu.parameter_types[0] = ctypes.c_void_p
    shifted = on_gpu(torch.empty(129, dtype=torch.float16)[1:].view(2, 64))
    for x in (shifted, shifted, half(0)):
        assert kernel(x).shape == x.shape
    assert gpu.lowered[1:] == [("sm_90a", [0]), ("sm_90a", [0, 1])]
    assert [launch.parameters[0] for launch in gpu.launches] == [shifted.data_ptr()] * 2


def test_the_first_call_may_be_inside_a_capture(gpu, compile_as):
    gpu.capturing = True
    compile_as(PLAIN)(half(8))
    assert len(gpu.launches) == 1
    assert gpu.thread.capture_mode == 0


def test_each_thread_has_a_context_a_stream_and_parameters_of_its_own(gpu, compile_as):
    kernel = compile_as(PLAIN)

    def work(rows):
        gpu.thread.stream = rows
        x = half(rows)
        for _ in range(50):
            kernel(x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))
    assert len(gpu.launches) == 200
    assert all(each.stream == each.parameters[2] == each.parameters[0]["sizes"][1] for each in gpu.launches)


def test_a_call_runs_on_its_tensors_device_with_code_for_that_chip(gpu, compile_as):
    gpu.capabilities[1] = (8, 9)
    kernel = compile_as(PLAIN, target="auto")
    assert [kernel(half(8, device)).device.index for device in (1, 0, 1)] == [1, 0, 1]
    assert [launch.device for launch in gpu.launches] == [1, 0, 1]
    assert [arch for arch, _ in gpu.lowered] == ["sm_90a", "sm_89"]
    assert gpu.thread.device == 0


def test_a_context_left_over_from_another_device_is_replaced(gpu, compile_as):
    gpu.thread.context = gpu.context_of(1)
    compile_as(PLAIN)(half(8, 0))
    assert gpu.launches[0].device == 0


def test_auto_follows_tensors_to_the_cpu_and_cuda_does_not(gpu, compile_as):
    x = torch.full((1, 64), 3.0, dtype=torch.float16)
    assert compile_as(PLAIN, target="auto")(x)[0, 0] == 3
    with pytest.raises(ArgumentError, match=r"`X` of `copy` is on device cpu, but target .cuda"):
        compile_as(PLAIN)(x)
    assert not gpu.launches


@pytest.mark.parametrize("target", ["auto", "cuda"])
def test_tensors_on_two_devices_are_refused(gpu, compile_as, target):
    kernel = tw.compile(compile_as(PLAIN).prim_func, target=target)
    with pytest.raises(ArgumentError, match="`Y` of `copy` is on device cuda:1, but `X` is on cuda:0"):
        kernel(half(8, 0), half(8, 1))
    with pytest.raises(ArgumentError, match="`Y` of `copy` is on device cpu, but `X` is on cuda:0"):
        kernel(half(8, 0), torch.empty(8, 64, dtype=torch.float16))


def test_scalars_are_passed_in_their_own_types(gpu):
    cases = [
        ("int8", -128, ctypes.c_int8, -128),
        ("int64", -(2**40), ctypes.c_int64, -(2**40)),
        ("uint64", 2**64 - 1, ctypes.c_uint64, 2**64 - 1),
        ("bool", True, ctypes.c_bool, True),
        ("float32", 0.75, ctypes.c_float, 0.75),
        ("float64", 0.1, ctypes.c_double, 0.1),
        ("float16", -1.5, ctypes.c_uint16, 0xBE00),
        ("bfloat16", -1.5, ctypes.c_uint16, 0xBFC0),
        ("float8_e4m3fn", 1e9, ctypes.c_uint8, 0x7E),
    ]
    dtypes, values, gpu.parameter_types, wanted = zip(*cases, strict=True)
    program = copy_program(*(Var(dtype, DType(dtype)) for dtype in dtypes))
    launch = Launch("first", tuple(range(2, 2 + len(cases))), ONE, 32, 0)
    CudaExecutable(program, CudaModule("sm_90a", SOURCE, "", (launch,)))(half(1), half(1), *values, 1)
    assert gpu.launches[0].parameters == list(wanted)


def test_code_for_another_chip_is_refused_unless_it_runs_there(gpu, compile_as):
    gpu.capabilities[1] = (8, 6)
    kernel = compile_as(PLAIN, target="cuda -arch=sm_80")
    kernel(half(8, 1))
    with pytest.raises(ToolchainError, match="compiled for sm_80, but GPU 0 is an sm_90"):
        kernel(half(8, 0))


def test_an_unsupported_chip_is_named(gpu, compile_as):
    gpu.capabilities[0] = (7, 0)
    with pytest.raises(ToolchainError, match="sm_70, which Tilewright does not support"):
        compile_as(PLAIN)


@pytest.mark.parametrize(
    ("capability", "shared_bytes", "arch"),
    [((7, 5), 64, "sm_75"), ((11, 0), 227, "sm_110"), ((12, 9), 99, "sm_121")],
)
def test_a_chip_takes_the_nearest_row_that_nvrtc_knows_and_that_it_has_room_for(gpu, capability, shared_bytes, arch):
    gpu.capabilities[0], gpu.shared_bytes = capability, shared_bytes << 10
    chip = driver.chip(0)
    assert chip.arch == arch and chip.shared_bytes <= gpu.shared_bytes
    assert Target.parse(f"cuda -arch={arch}").chip == chip


def test_a_fault_on_the_gpu_is_reported_by_name(gpu, compile_as):
    gpu.launch_status = 700
    with pytest.raises(KernelFault, match="launching `first` failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
        compile_as(PLAIN)(half(8))


def test_a_driver_without_a_usable_gpu_says_what_is_missing(gpu, compile_as, monkeypatch):
    monkeypatch.setattr(driver, "has_gpu", lambda: False)
    with pytest.raises(ToolchainError, match="install a CUDA build of PyTorch"):
        compile_as(PLAIN)
    gpu.capabilities.clear()
    with pytest.raises(ToolchainError, match="sees no GPU"):
        compile_as(PLAIN)


def executable(*launches):
    return CudaExecutable(copy_program(), CudaModule("sm_90a", SOURCE, "", launches))


def test_a_graph_replays_what_its_launches_would_have_done(gpu, compile_as):
    second = replace(PLAIN, name="second", blocks=ROWS * 4, cluster=4, persistent=True, dependent=True)
    kernel, y = executable(PLAIN, second), half(50)
    launches = [lambda x=x: kernel(x, y, len(x)) for x in (half(50), half(3))]
    graph = CudaGraph(launches, 0)
    assert not gpu.launches and not gpu.graphs
    gpu.thread.stream = 0x7F12_3456_7890
    for launch in (graph, *launches):
        launch()
    assert len(gpu.launches) == 8 and gpu.launches[:4] == gpu.launches[4:]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(graph).result()
    assert len(gpu.launches) == 12


def test_a_driver_without_programmatic_edges_gets_plain_ones(gpu, compile_as):
    kernel = executable(replace(PLAIN, dependent=True))
    kernel(half(8), half(8), 8)
    gpu.version = 12020
    CudaGraph([lambda: kernel(half(8), half(8), 8)] * 2, 0)()
    assert [launch.dependent for launch in gpu.launches] == [True, False, False]


def test_a_graph_takes_no_launch_of_another_thread_or_after_a_failure(gpu, compile_as):
    kernel = compile_as(PLAIN)
    with ThreadPoolExecutor(1) as pool:
        graph = CudaGraph([lambda: kernel(half(1)), lambda: pool.submit(kernel, half(2)).result()], 0)
    with pytest.raises(ArgumentError):
        CudaGraph([kernel], 0)
    kernel(half(3))
    graph()
    assert [launch.parameters[2] for launch in gpu.launches] == [2, 3, 1] and not gpu.graphs


def test_equal_cubins_keep_their_own_shared_memory(gpu, compile_as):
    large, small = executable(PLAIN), executable(replace(PLAIN, shared_bytes=512))
    for kernel in (large, small, large):
        kernel(half(8), half(8), 8)
    assert [launch.shared_bytes for launch in gpu.launches] == [100_000, 512, 100_000]


def test_code_is_unloaded_after_its_last_user_but_never_by_the_collector(gpu, compile_as):
    def launch(shared_bytes):
        executable(replace(PLAIN, shared_bytes=shared_bytes))(half(8), half(8), 8)
        gpu.calls.clear()
        gc.collect()
        assert not gpu.calls

    graph = CudaGraph([lambda: launch(16)], 0)
    launch(32)
    launch(48)
    graph()
    assert (len(gpu.modules), len(gpu.executables)) == (2, 1)
    del graph
    gpu.capturing = True
    launch(64)
    assert (len(gpu.modules), len(gpu.executables)) == (1, 0)


@pytest.mark.parametrize("capturing", [False, True])
def test_code_that_the_user_captured_stays_loaded(gpu, compile_as, capturing):
    gpu.thread.stream, gpu.capturing = 7, capturing
    executable(PLAIN)(half(8), half(8), 8)
    gc.collect()
    CudaGraph([], 0)
    assert len(gpu.modules) == capturing


def test_a_gpu_with_less_shared_memory_is_refused_before_loading(gpu, compile_as):
    gpu.shared_bytes = 64 << 10
    with pytest.raises(ResourceError, match="needs 100000 bytes of shared memory, but GPU 0 allows a block 65536"):
        compile_as(PLAIN)(half(8))
    assert not gpu.modules


def test_a_compiled_product_describes_its_operands_to_tma(gpu):
    make = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gemm.py"))["make"]
    a, b = (on_gpu(torch.empty(shape, dtype=torch.float16)) for shape in ((200, 136), (136, 264)))
    c = make(200, 264, 136)(a, b)
    described = {each["address"]: (each["sizes"], each["strides"]) for each in gpu.maps.values()}
    assert described == {x.data_ptr(): ([x.shape[1], x.shape[0]], [2 * x.shape[1]]) for x in (a, b, c)}
    assert len(gpu.launches) == 1
