"""A library that was built with no GPU asks of the driver just what the executor does."""

import ctypes
import subprocess
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as cu
from torch.export import Dim

import tilewright as tw
from tests.executor.library.binding import CUDA, Failure, Library
from tests.executor.saved.test_launches import parameter_types, read
from tests.runtime.fake_gpu import INT, POINTER_TO_POINTER, FakeGpu, takes

FORWARDER = """
int (*find)(const char *, void **);
int cuGetProcAddress_v2(const char *name, void **address, int version, long flags, void *status) {
  return find(name, address);
}
"""
INVALID = cu.CUresult.CUDA_ERROR_INVALID_VALUE


class WholeGpu(FakeGpu):
    """With the functions that PyTorch calls for the executor. Its memory is the host's, and it runs no kernel."""

    def __init__(self):
        super().__init__()
        self.kernels, self.memory, self.free_bytes, self.events, self.retained = [], {}, 1 << 30, set(), 0
        self.host_addresses, self._kernels, self._stack = set(), {}, []

    def describe(self, launch, function, table):
        self.parameter_types = parameter_types(self._kernels[self.functions[function][1]])
        return super().describe(launch, function, table)

    @takes(POINTER_TO_POINTER, c_void_p)
    def cuModuleLoadData(self, module, image):
        status = super().cuModuleLoadData(module, image)
        self._kernels[module[0]] = next(x for x in self.kernels if ctypes.string_at(image, len(x.cubin)) == x.cubin)
        return status

    @takes(INT)
    def cuDeviceGetCount(self, count):
        count[0] = len(self.capabilities)

    @takes(POINTER_TO_POINTER, c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        self.retained += 1
        super().cuDevicePrimaryCtxRetain(context, device)

    @takes(c_int)
    def cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1

    @takes(c_void_p)
    def cuCtxPushCurrent(self, context):
        self._stack.append(self.thread.context)
        self.thread.context = context

    @takes(POINTER_TO_POINTER)
    def cuCtxPopCurrent(self, context):
        context[0], self.thread.context = self.thread.context, self._stack.pop()

    @takes(POINTER_TO_POINTER, c_size_t)
    def cuMemAlloc(self, address, size):
        if size > self.free_bytes:
            return cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        tensor = torch.empty(size, dtype=torch.uint8)
        address[0], self.memory[tensor.data_ptr()] = tensor.data_ptr(), tensor

    @takes(c_void_p)
    def cuMemFree(self, address):
        del self.memory[address]

    @takes(c_void_p, c_void_p, c_size_t)
    def cuMemcpy(self, to, source, size):
        if not any(start <= to and to + size <= start + len(x) for start, x in self.memory.items()):
            return INVALID
        ctypes.memmove(to, source, size)

    @takes(INT, c_int, c_void_p)
    def cuPointerGetAttribute(self, value, attribute, address):
        if attribute != cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL or address in self.host_addresses:
            return INVALID
        value[0] = 0

    @takes(POINTER_TO_POINTER, c_uint)
    def cuEventCreate(self, event, flags):
        event[0] = next(self._handles)
        self.events.add(event[0])

    @takes(c_void_p)
    def cuEventDestroy(self, event):
        self.events.remove(event)

    @takes(c_void_p, c_void_p, c_void_p)
    def cuGraphExecKernelNodeSetParams(self, executable, node, description):
        kernel = cu.CUDA_KERNEL_NODE_PARAMS_v2(_ptr=description)
        self.describe(self._nodes[node], int(kernel.func), ctypes.cast(kernel.kernelParams, POINTER_TO_POINTER))

    @takes()
    def cuCtxSynchronize(self):
        pass

    cuStreamSynchronize = cuStreamWaitEvent = cuEventRecord = cuEventSynchronize = cuCtxSynchronize


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = torch.nn.Conv2d(64, 64, 3, padding=1), torch.nn.Linear(4096, 64)

    def forward(self, x):
        return self.head(self.conv(x).relu().flatten(1)).softmax(1)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("cross") / "block", Block().half()
    sizes = ({0: Dim("batch", min=20, max=24)},)
    engine = tw.compile_model(module, (images(20),), target="cuda -arch=sm_90a", dynamic_shapes=sizes)
    engine.export_library(folder)
    engine.save(folder / "engine")
    (folder / "forwarder.c").write_text(FORWARDER)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "forwarder.so", "forwarder.c"], cwd=folder, check=True)
    option = f"""CFLAGS=-O0 -Wall -Wextra -Werror -DTW_DRIVER='"{folder}/forwarder.so"'"""
    subprocess.run(["make", "-s", option], cwd=folder / "block_source", check=True)
    return SimpleNamespace(folder=folder, engine=engine, module=module, forwarder=ctypes.CDLL(folder / "forwarder.so"))


@pytest.fixture
def whole(built, gpu, monkeypatch):
    fake = WholeGpu()
    fake.install(monkeypatch)
    fake.kernels = read(built.folder / "engine", s0_0=20).kernels

    @ctypes.CFUNCTYPE(c_int, c_char_p, POINTER(c_uint64))
    def find(name, address):
        address[0] = fake.address(name.decode())
        return 0

    c_void_p.in_dll(built.forwarder, "find").value = ctypes.cast(find, c_void_p).value
    yield fake


def images(batch):
    return torch.randn(batch, 64, 8, 8).half()


def opened(built, **options):
    return Library(built.folder, binary=built.folder / "block_source" / "libblock.so", device_type=CUDA, **options)


def launches_of(gpu, action, tensors):
    """An address is known by the tensor that it is in, or else by whether it is in a weight that starts so."""

    def plain(value):
        if isinstance(value, dict):
            return value | {"address": plain(value["address"])}
        return tensors.get(value, "elsewhere") if value > 1 << 32 else value

    gpu.launches.clear()
    action()
    fields = "name", "grid", "block", "shared_bytes", "cluster"
    found = [([getattr(x, name) for name in fields], [*map(plain, x.parameters)], x.dependent) for x in gpu.launches]
    return [(*found[0][:2], False), *found[1:]]


def test_an_engine_for_a_chip_that_is_not_there_cannot_be_called(built):
    with pytest.raises(tw.TilewrightError, match="this engine can be saved or exported"):
        built.engine(images(20))


def test_the_library_needs_only_libc(built):
    linked = subprocess.run(["ldd", built.folder / "libblock.so"], capture_output=True, text=True, check=True).stdout
    assert {word.split(".")[0] for word in linked.split() if word[:3] == "lib"} <= {"libc", "libdl", "libpthread"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a driver")
def test_no_driver_is_an_error(built):
    with pytest.raises(Failure, match=r"NO_DRIVER: no NVIDIA driver was found|WRONG_DEVICE: .* sees no GPU"):
        Library(built.folder)


@pytest.mark.parametrize("batch", [20, 23])
def test_launches_and_graphs_are_the_executors(built, whole, batch):
    saved, library = read(built.folder / "engine", s0_0=batch), opened(built)
    ends = [*saved.inputs, *saved.instance.new_results()]
    memory = saved.instance.memory(ends, saved.state)
    weights = {x.data_ptr(): x.numpy().tobytes() for x in saved.state.values()}
    names = {x.data_ptr(): k for k, x in enumerate(ends)} | {x: hash(content) for x, content in weights.items()}
    wanted = launches_of(whole, lambda: [action() for action in saved.instance.actions(memory)], names)
    assert any(cluster for (*_, cluster), _, _ in wanted) and any(dependent for *_, dependent in wanted)
    assert {"lower" in x for _, parameters, _ in wanted for x in parameters if isinstance(x, dict)} == {True, False}

    [(start, loaded)] = whole.memory.items()
    names = {start + loaded.numpy().tobytes().index(content): hash(content) for content in weights.values()}
    sets = [[images(batch), *library.prepare(images(batch))[0]] for _ in range(2)]
    for run, (x, y) in enumerate([sets[0]] * 4 + sets[::-1]):
        whole.calls.clear()
        named = names | {x.data_ptr(): 0, y.data_ptr(): 1}
        assert launches_of(whole, lambda x=x, y=y: library.run([x], [y], stream=5), named) == wanted
        assert {launch.stream for launch in whole.launches} == {5}
        assert ("cuGraphLaunch" in whole.calls, "cuLaunchKernelEx" in whole.calls) == (run >= 2, run < 2)
        assert whole.calls.count("cuGraphExecKernelNodeSetParams") == 2 * (run >= 4)


def test_all_is_given_back_and_the_threads_context_is_kept(built, whole):
    library = opened(built)
    for batch in (20, 20, 20, 24):
        library(images(batch))
    assert whole.executables and whole.thread.context is None and whole.thread.capture_mode == 0
    library.close()
    assert not (whole.memory or whole.modules or whole.graphs or whole.executables or whole.events or whole.retained)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("capabilities", [(8, 0)], "WRONG_DEVICE: the library was built for sm_90a, but GPU 0 is an sm_80"),
        ("capabilities", [], "WRONG_DEVICE: the NVIDIA driver sees no GPU"),
        (
            "shared_bytes",
            1024,
            r"WRONG_DEVICE: a kernel needs \d+ bytes of shared memory, but GPU 0 allows a block 1024",
        ),
        ("version", 11080, r"NO_DRIVER: the kernels were compiled by CUDA 1\d, but the NVIDIA driver is for CUDA 11"),
        ("free_bytes", 1000, r"OUT_OF_MEMORY: GPU 0 has not enough memory for \d+ bytes of weights"),
    ],
)
def test_a_gpu_that_does_not_suit_is_named(built, whole, field, value, message):
    setattr(whole, field, value)
    with pytest.raises(Failure, match=message):
        opened(built)
    assert not (whole.memory or whole.retained)


def test_a_context_outlives_errors(built, whole):
    library, x = opened(built), images(20)
    whole.free_bytes = 0
    with pytest.raises(Failure, match=r"OUT_OF_MEMORY: GPU 0 has not enough memory for \d+ bytes of workspace"):
        library(x)
    whole.free_bytes, whole.capturing = 1 << 30, True
    with pytest.raises(Failure, match="being captured needs a workspace"):
        library(x, stream=5)
    whole.capturing, whole.host_addresses = False, {x.data_ptr()}
    with pytest.raises(Failure, match="input `x` does not lie in the memory of the model's device"):
        library(x)
    assert not whole.launches
    library(images(20))
    whole.launch_status = cu.CUresult.CUDA_ERROR_ASSERT
    with pytest.raises(Failure, match="KERNEL_FAULT: cuLaunchKernelEx failed with CUDA_ERROR_ASSERT"):
        library(images(20))
