"""A stand-in for the CUDA driver that records what it is asked to do.

It reads structures and constants through cuda-bindings, so it checks the runtime's own definitions against NVIDIA's.
"""

import ctypes
import itertools
import threading
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import torch
from cuda.bindings import driver as cu

from tilewright.runtime import driver

MULTIPROCESSORS, BLOCKS_PER_MULTIPROCESSOR, RESIDENT_CLUSTERS = 132, 2, 7
INT, POINTER_TO_POINTER, SIZES = POINTER(c_int), POINTER(c_void_p), POINTER(c_uint64)
TENSOR = c_void_p, c_int, c_uint, c_void_p, SIZES, SIZES
MODES = c_int, c_int, c_int, c_int


class OnGpu(torch.Tensor):
    """Host memory that claims to be on a GPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu = True, False

    def get_device(self):
        return self.ordinal

    @property
    def device(self):
        return torch.device("cuda", self.ordinal)


def on_gpu(tensor, ordinal=0):
    tensor = tensor.as_subclass(OnGpu)
    tensor.ordinal = ordinal
    return tensor


def takes(*types):
    def declare(method):
        method.prototype = ctypes.CFUNCTYPE(c_int, *types)
        return method

    return declare


class ThreadState(threading.local):
    device, context, stream, capture_mode = 0, None, 0, 0


class FakeGpu:
    """`parameter_types` says how to read a launch's parameters: as a ctypes type, or None for a tensor map."""

    def __init__(self, capabilities=((9, 0), (9, 0))):
        self.capabilities, self.thread = list(capabilities), ThreadState()
        self.calls, self.launches, self.maps, self.attributes, self.functions = [], [], {}, {}, {}
        self.parameter_types, self.capturing, self.launch_status, self.clusters = [], False, 0, RESIDENT_CLUSTERS
        self.version, self.shared_bytes, self.modules, self.graphs, self.executables = 13000, 227 << 10, {}, {}, {}
        self.memory_kilohertz = 2_619_000
        self._callbacks, self._allowed, self._nodes, self._handles = [], {}, {}, itertools.count(1 << 42)

    def install(self, monkeypatch):
        monkeypatch.setattr(driver, "_address", self.address)
        monkeypatch.setattr(driver, "has_gpu", lambda: True)
        monkeypatch.setattr(driver, "current_device", lambda: self.thread.device)
        monkeypatch.setattr(driver, "current_stream", lambda device: self.thread.stream)
        monkeypatch.setattr(driver, "empty_strided", self.empty_strided)
        monkeypatch.setattr(torch.cuda, "device", self.on_device)

    def address(self, name):
        method = getattr(self, name)

        def recorded(*arguments):
            self.calls.append(name)
            return int(method(*arguments) or 0)

        self._callbacks.append(method.prototype(recorded))
        return ctypes.cast(self._callbacks[-1], c_void_p).value

    def empty_strided(self, *arguments):
        return on_gpu(torch._C._dynamo.guards._empty_strided_cpu(*arguments), self.thread.device)

    @contextmanager
    def on_device(self, device):
        before = self.thread.device, self.thread.context
        if device == before[0]:
            yield
            return
        self.thread.device, self.thread.context = device, self.context_of(device)
        yield
        self.thread.device, self.thread.context = before

    @staticmethod
    def context_of(device):
        return (1 << 40) + device

    @takes(c_uint)
    def cuInit(self, flags):
        return 0 if self.capabilities else cu.CUresult.CUDA_ERROR_NO_DEVICE

    @takes(c_int, POINTER(c_char_p))
    def cuGetErrorName(self, status, name):
        self.error_name = name[0] = cu.CUresult(status).name.encode()

    @takes(INT)
    def cuDriverGetVersion(self, version):
        version[0] = self.version

    @takes(INT, c_int)
    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    @takes(INT, c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = {
            "MULTIPROCESSOR_COUNT": MULTIPROCESSORS,
            "CLOCK_RATE": 1_980_000,
            "MEMORY_CLOCK_RATE": self.memory_kilohertz,
            "GLOBAL_MEMORY_BUS_WIDTH": 5120,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.shared_bytes,
            "COMPUTE_CAPABILITY_MAJOR": self.capabilities[device][0],
            "COMPUTE_CAPABILITY_MINOR": self.capabilities[device][1],
        }[cu.CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @takes(POINTER_TO_POINTER)
    def cuCtxGetCurrent(self, context):
        context[0] = self.thread.context

    @takes(INT)
    def cuCtxGetDevice(self, device):
        device[0] = self.thread.context - self.context_of(0)

    @takes(POINTER_TO_POINTER, c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = self.context_of(device)

    @takes(c_void_p)
    def cuCtxSetCurrent(self, context):
        self.thread.context = context

    @takes(INT)
    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.thread.capture_mode = self.thread.capture_mode, mode[0]

    def breaks_a_capture(self):
        return self.capturing and self.thread.capture_mode != cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    @takes(c_void_p, INT)
    def cuStreamIsCapturing(self, stream, status):
        status[0] = self.capturing

    @takes(POINTER_TO_POINTER, c_void_p)
    def cuModuleLoadData(self, module, image):
        if self.breaks_a_capture():
            return cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        if not self.thread.context or ctypes.string_at(image, 4) != b"\x7fELF":
            return cu.CUresult.CUDA_ERROR_INVALID_VALUE
        module[0] = next(self._handles)
        self.modules[module[0]] = self.thread.context

    @takes(c_void_p)
    def cuModuleUnload(self, module):
        if self.breaks_a_capture() or self.modules.pop(module) != self.thread.context:
            return cu.CUresult.CUDA_ERROR_INVALID_VALUE

    @takes(POINTER_TO_POINTER, c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        known = (handle for handle, each in self.functions.items() if each == (name.decode(), module))
        function[0] = next(known, (1 << 41) + len(self.functions))
        self.functions[function[0]] = name.decode(), module

    @takes(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        name = cu.CUfunction_attribute(attribute).name.removeprefix("CU_FUNC_ATTRIBUTE_")
        self.attributes[self.functions[function][0], name] = self._allowed[function, name] = value

    @takes(INT, c_void_p, c_int, c_size_t)
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, count, function, threads, shared_bytes):
        allowed = self.attributes[self.functions[function][0], "MAX_DYNAMIC_SHARED_SIZE_BYTES"]
        count[0] = BLOCKS_PER_MULTIPROCESSOR * (shared_bytes == allowed)

    @takes(INT, c_void_p, c_void_p)
    def cuOccupancyMaxActiveClusters(self, count, function, config):
        config = read_config(config)
        count[0] = self.clusters * (config.grid[0] % config.cluster[0] == 0)

    def encode(self, address, kind, rank, tensor, sizes, strides, modes, **shape):
        if address % 64 or tensor % 16 or not self.thread.context:
            return cu.CUresult.CUDA_ERROR_INVALID_VALUE
        enums = cu.CUtensorMapInterleave, cu.CUtensorMapSwizzle, cu.CUtensorMapL2promotion, cu.CUtensorMapFloatOOBfill
        self.maps[address] = {
            "kind": cu.CUtensorMapDataType(kind).name.removeprefix("CU_TENSOR_MAP_DATA_TYPE_"),
            "address": tensor,
            "sizes": sizes[:rank],
            "strides": strides[: rank - 1],
            "modes": [enum(mode).name.removeprefix("CU_TENSOR_MAP_") for enum, mode in zip(enums, modes, strict=True)],
            **shape,
        }

    @takes(*TENSOR, POINTER(c_uint), POINTER(c_uint), *MODES)
    def cuTensorMapEncodeTiled(self, address, kind, rank, tensor, sizes, strides, box, steps, *modes):
        return self.encode(address, kind, rank, tensor, sizes, strides, modes, box=box[:rank], steps=steps[:rank])

    @takes(*TENSOR, INT, INT, c_uint, c_uint, POINTER(c_uint), *MODES)
    def cuTensorMapEncodeIm2col(self, address, kind, rank, tensor, sizes, strides, lower, upper, *rest):
        channels, pixels, steps, *modes = rest
        shape = {"lower": lower[: rank - 2], "upper": upper[: rank - 2], "box": [channels, pixels]}
        return self.encode(address, kind, rank, tensor, sizes, strides, modes, steps=steps[:rank], **shape)

    @takes(c_void_p, c_void_p)
    def cuTensorMapReplaceAddress(self, address, tensor):
        self.maps[address] = self.maps[address] | {"address": tensor}

    def describe(self, launch, function, table):
        launch.name, launch.module = self.functions[function]
        launch.function, launch.device = function, self.thread.context - self.context_of(0)
        launch.parameters = [
            kind.from_address(table[index]).value if kind else self.maps[table[index]]
            for index, kind in enumerate(self.parameter_types)
        ]
        return launch

    def start(self, launch):
        if self.modules.get(launch.module) != self.thread.context:
            return cu.CUresult.CUDA_ERROR_INVALID_HANDLE
        if launch.shared_bytes > self._allowed[launch.function, "MAX_DYNAMIC_SHARED_SIZE_BYTES"]:
            return cu.CUresult.CUDA_ERROR_INVALID_VALUE
        self.launches.append(launch)
        return self.launch_status

    @takes(c_void_p, c_void_p, POINTER_TO_POINTER, c_void_p)
    def cuLaunchKernelEx(self, config, function, table, extra):
        if extra:
            return cu.CUresult.CUDA_ERROR_INVALID_VALUE
        return self.start(self.describe(read_config(config), function, table))

    @takes(POINTER_TO_POINTER, c_uint)
    def cuGraphCreate(self, graph, flags):
        graph[0] = next(self._handles)
        self.graphs[graph[0]] = {}

    @takes(POINTER_TO_POINTER, c_void_p, POINTER_TO_POINTER, c_size_t, c_void_p)
    def cuGraphAddKernelNode(self, node, graph, dependencies, count, description):
        kernel = cu.CUDA_KERNEL_NODE_PARAMS_v2(_ptr=description)
        grid, block = (tuple(getattr(kernel, f"{part}Dim{axis}") for axis in "XYZ") for part in ("grid", "block"))
        launch = SimpleNamespace(grid=grid, block=block, shared_bytes=kernel.sharedMemBytes, cluster=None)
        launch.dependent, launch.cooperative, node[0] = False, False, next(self._handles)
        table = ctypes.cast(kernel.kernelParams, POINTER_TO_POINTER)
        self._nodes[node[0]] = self.describe(launch, int(kernel.func), table)
        self.graphs[graph][node[0]] = dependencies[:count]

    @takes(c_void_p, c_int, c_void_p)
    def cuGraphKernelNodeSetAttribute(self, node, attribute, value):
        if attribute == cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
            self._nodes[node].cooperative = cu.CUlaunchAttributeValue(_ptr=value).cooperative == 1
            return None
        if attribute != cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
            return cu.CUresult.CUDA_ERROR_INVALID_VALUE
        cluster = cu.CUlaunchAttributeValue(_ptr=value).clusterDim
        self._nodes[node].cluster = cluster.x, cluster.y, cluster.z

    @takes(c_void_p, POINTER_TO_POINTER, POINTER_TO_POINTER, c_void_p, c_size_t)
    def cuGraphAddDependencies(self, graph, source, sink, data, count):
        edge = cu.CUgraphEdgeData(_ptr=data)
        programmatic = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        if (count, edge.from_port, edge.type) != (1, cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, programmatic):
            return cu.CUresult.CUDA_ERROR_INVALID_VALUE
        self.graphs[graph][sink[0]].append(source[0])
        self._nodes[sink[0]].dependent = True

    @takes(POINTER_TO_POINTER, c_void_p, c_uint64)
    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        """Only a chain will do, since any other graph lets kernels run out of order."""
        nodes = list(self.graphs[graph])
        if self.breaks_a_capture() or any(self.graphs[graph][x] != nodes[:k][-1:] for k, x in enumerate(nodes)):
            return cu.CUresult.CUDA_ERROR_INVALID_VALUE
        executable[0] = next(self._handles)
        self.executables[executable[0]] = [self._nodes[node] for node in nodes]

    @takes(c_void_p, c_void_p)
    def cuGraphLaunch(self, executable, stream):
        if not self.thread.context:
            return cu.CUresult.CUDA_ERROR_INVALID_CONTEXT
        launches = [SimpleNamespace(**vars(node), stream=stream or 0) for node in self.executables[executable]]
        return max(map(self.start, launches), default=0)

    @takes(c_void_p)
    def cuGraphDestroy(self, graph):
        del self.graphs[graph]

    @takes(c_void_p)
    def cuGraphExecDestroy(self, executable):
        del self.executables[executable]
        return self.breaks_a_capture()


def read_config(address):
    config = cu.CUlaunchConfig(_ptr=address)
    launch = SimpleNamespace(
        grid=(config.gridDimX, config.gridDimY, config.gridDimZ),
        block=(config.blockDimX, config.blockDimY, config.blockDimZ),
        shared_bytes=config.sharedMemBytes,
        stream=int(config.hStream),
        cluster=None,
        dependent=False,
        cooperative=False,
    )
    # The bindings free the array of attributes that they wrap, so it is walked here, by their size and offset.
    first = c_void_p.from_address(config.hStream.getPtr() + ctypes.sizeof(c_void_p)).value
    for index in range(config.numAttrs):
        attribute = cu.CUlaunchAttribute(_ptr=first + index * attribute_size())
        match attribute.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_"):
            case "CLUSTER_DIMENSION":
                launch.cluster = tuple(getattr(attribute.value.clusterDim, axis) for axis in "xyz")
            case "COOPERATIVE":
                launch.cooperative = attribute.value.cooperative == 1
            case "PROGRAMMATIC_STREAM_SERIALIZATION":
                launch.dependent = attribute.value.programmaticStreamSerializationAllowed == 1
    return launch


def attribute_size():
    attribute = cu.CUlaunchAttribute()
    return attribute.value.getPtr() - attribute.getPtr() + len(attribute.value.pad)
