"""The CUDA driver, and PyTorch's current device and stream.

ctypes calls the driver with arguments built beforehand. That spares each launch the conversions of cuda-bindings, and
each process its import. ctypes passes a bare Python int as a C int, so every pointer and size here is wrapped.
Structures and constants are those of cuda.h.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch

from tilewright import torch_private
from tilewright.backends.cuda.chips import CHIPS, Chip
from tilewright.backends.cuda.module import Launch, TensorMap
from tilewright.errors import KernelFault, TilewrightError, ToolchainError
from tilewright.runtime import nvrtc

_ABI_VERSION = 12000  # Entry points are asked for as CUDA 12.0 declares them, the first with clusters and tensor maps.
EDGE_DATA_VERSION = 12030  # From this one on, an edge of a graph can allow programmatic dependent launch.
_LATER_ABI = {"cuGraphAddDependencies": EDGE_DATA_VERSION}
_LEGACY_STREAM = 1  # CU_GET_PROC_ADDRESS_LEGACY_STREAM: stream 0 means what it means to PyTorch.
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _SHARED_BYTES_OPT_IN = 16, 75, 76, 97  # CUdevice_attribute
_CLOCK_KHZ, _MEMORY_CLOCK_KHZ, _MEMORY_BUS_BITS = 13, 36, 37  # CUdevice_attribute
_COOPERATIVE, _CLUSTER_DIMENSION, PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6  # CUlaunchAttributeID
_CAPTURE_RELAXED = 2  # CUstreamCaptureMode
# CUtensorMapDataType. With these, loads and stores only move bits. Four bytes are a float32, which a reduction adds.
_TYPE_BY_WIDTH = {1: 0, 2: 1, 4: 7, 8: 4}
_TFLOAT32 = 11  # CUtensorMapDataType. With this, a load rounds float32 to TF32.
_SWIZZLE_BY_SPAN = {16: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZERO = 0, 2, 0
_NO_DEVICE = 100  # CUresult
_FAULTS = (700, 710, 714, 715, 716, 717, 718, 719)  # CUresult: a kernel broke a rule, and the context is lost.
_WITHOUT_A_GPU = 'target="cpu" and target="sim" run without a GPU, and target="cuda -arch=sm_90a" compiles without one'

# What PyTorch's own generated code calls: the public forms cost microseconds. A CPU build lacks the first two.
current_device: Any = getattr(torch_private, "cuda_device", None)
current_stream: Any = getattr(torch_private, "cuda_raw_stream", None)
empty_strided: Any = torch_private.empty_strided_cuda


def _address(name: str) -> int:
    try:
        find = getattr(ctypes.CDLL("libcuda.so.1"), "cuGetProcAddress_v2", None)
    except OSError as error:
        raise ToolchainError("no NVIDIA driver was found", note=str(error).strip(), help=_WITHOUT_A_GPU) from None
    address, abi = c_void_p(), _LATER_ABI.get(name, _ABI_VERSION)
    if find is None or find(name.encode(), byref(address), abi, c_uint64(_LEGACY_STREAM), None) or not address:
        raise ToolchainError(f"the NVIDIA driver lacks {name}", help="install a driver for CUDA 12 or later")
    return address.value or 0


@cache
def entry(name: str) -> Callable[..., int]:
    """A function of the driver, which returns its status."""
    return ctypes.CFUNCTYPE(c_int)(_address(name))


def failure(status: int, action: str) -> TilewrightError:
    name = c_char_p()
    entry("cuGetErrorName")(status, byref(name))
    message = f"{action} failed with {name.value.decode() if name.value else f'CUDA error {status}'}"
    if status in _FAULTS:
        return KernelFault(
            message,
            note="an earlier kernel faulted or failed an assertion, and this process can no longer use the GPU",
            help='target="sim" names the line at fault',
        )
    return ToolchainError(message)


def call(name: str, *arguments: object) -> None:
    if status := entry(name)(*arguments):
        raise failure(status, name)


def _query(name: str, *arguments: object) -> int:
    result = c_int()
    call(name, byref(result), *arguments)
    return result.value


# ---- Devices ----


def version() -> int:
    """The latest CUDA that the driver supports, such as 12040 for 12.4."""
    return _query("cuDriverGetVersion")


def has_gpu() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_available()


def require_gpu() -> None:
    """Raises an error that says what is missing, unless PyTorch can use an NVIDIA GPU."""
    if has_gpu():
        return
    status = entry("cuInit")(0)
    if status == _NO_DEVICE:
        raise ToolchainError("the NVIDIA driver sees no GPU", help=_WITHOUT_A_GPU)
    if status:
        raise failure(status, "starting the NVIDIA driver")
    raise ToolchainError(
        f"there is a GPU, but PyTorch {torch.__version__} cannot use it",
        help="install a CUDA build of PyTorch that this driver supports",
    )


@cache
def _attribute(device: int, attribute: int) -> int:
    call("cuInit", 0)
    return _query("cuDeviceGetAttribute", attribute, _query("cuDeviceGet", device))


def capability(device: int) -> tuple[int, int]:
    return _attribute(device, _CAPABILITY_MAJOR), _attribute(device, _CAPABILITY_MINOR)


def runs_code_for(built: Sequence[int], device: int) -> bool:
    """Machine code runs on its own compute capability, and on the later ones of that major version."""
    major, minor = capability(device)
    return built[0] == major and built[1] <= minor


def multiprocessors(device: int) -> int:
    return _attribute(device, _MULTIPROCESSOR_COUNT)


def clock_hertz(device: int) -> float:
    """The highest clock of the SMs."""
    return 1e3 * _attribute(device, _CLOCK_KHZ)


def memory_bandwidth(device: int) -> float:
    """In bytes a second. The bus moves data twice a clock. It is 0 where the driver does not know."""
    return 2e3 * _attribute(device, _MEMORY_CLOCK_KHZ) * _attribute(device, _MEMORY_BUS_BITS) / 8


def shared_bytes(device: int) -> int:
    """The most shared memory that a block may have."""
    return _attribute(device, _SHARED_BYTES_OPT_IN)


def chip(device: int) -> Chip:
    """The description that gets the most out of a GPU. For one that is not listed, the nearest that NVRTC knows."""
    major, minor = own = capability(device)
    if listed := [each for each in CHIPS.values() if each.capability == own]:
        return max(listed, key=lambda each: len(each.features))
    known = (each for each in nvrtc.capabilities() if each >= CHIPS["sm_75"].capability and runs_code_for(each, device))
    rows = (CHIPS[f"sm_{major}{lower}"] for _, lower in sorted(known, reverse=True))
    if not (nearest := next((each for each in rows if each.shared_bytes <= shared_bytes(device)), None)):
        raise ToolchainError(
            f"GPU {device} is an sm_{major}{minor}, which Tilewright does not support",
            note="it needs sm_75 or later, and a chip that NVRTC {}.{} can compile for".format(*nvrtc.version()),
            help='target="cpu" runs anywhere',
        )
    return nearest


def enter_context(device: int) -> None:
    """Gives this thread the context of `device`, its current one. A new thread starts with none."""
    context = c_void_p()
    call("cuCtxGetCurrent", byref(context))
    handle = _query("cuDeviceGet", device)
    # PyTorch may also have put off its switch to `device`, if that had no context at the time.
    if not context.value or _query("cuCtxGetDevice") != handle:
        call("cuDevicePrimaryCtxRetain", byref(context), handle)
        call("cuCtxSetCurrent", context)


@contextmanager
def outside_capture() -> Iterator[None]:
    """Lets this thread make calls that anyone's capture of a CUDA graph would forbid, but that cannot harm it."""
    mode = c_int(_CAPTURE_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


# ---- Kernels ----


DIMENSIONS = ("blocks", "grid_y", "grid_z", "threads", "block_y", "block_z", "shared_bytes")  # Of a launch.


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        *((name, c_uint) for name in DIMENSIONS),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


def launch_config(launch: Launch, *, dependent: bool) -> LaunchConfig:
    """A configuration for one cluster of blocks, on stream 0."""
    settings: dict[int, tuple[int, ...]] = {}
    if launch.cluster > 1:
        settings[_CLUSTER_DIMENSION] = (launch.cluster, 1, 1)
    if launch.cooperative:
        settings[_COOPERATIVE] = (1,)
    if dependent:
        settings[PROGRAMMATIC_STREAM_SERIALIZATION] = (1,)
    attributes = _array(_LaunchAttribute, [(name, 0, value) for name, value in settings.items()])
    grid, block = (launch.cluster, 1, 1), (launch.threads, 1, 1)
    return LaunchConfig(*grid, *block, launch.shared_bytes, None, attributes if settings else None, len(settings))


def resident_blocks(function: c_void_p, launch: Launch, device: int) -> int:
    """How many blocks run at once. Clusters leave some SMs idle, and only the driver knows how many."""
    if launch.cluster > 1:
        config = launch_config(launch, dependent=False)
        return launch.cluster * _query("cuOccupancyMaxActiveClusters", function, byref(config))
    resources = launch.threads, c_size_t(launch.shared_bytes)
    return multiprocessors(device) * _query("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, *resources)


def tensor_map_codes(description: TensorMap) -> tuple[int, int]:
    """Its CUtensorMapDataType and its CUtensorMapSwizzle."""
    kind = _TFLOAT32 if description.tf32 else _TYPE_BY_WIDTH[description.element_bytes]
    return kind, _SWIZZLE_BY_SPAN[description.swizzle]


class TensorMapSlot:
    """The 128 bytes of a CUtensorMap, at `pointer`."""

    def __init__(self, description: TensorMap) -> None:
        self._storage = ctypes.create_string_buffer(256)
        self.pointer = c_void_p((ctypes.addressof(self._storage) + 127) // 128 * 128)
        self._kind, swizzle = tensor_map_codes(description)
        rank = len(description.sizes)
        self._sizes, self._strides = _array(c_uint64, [0] * rank), _array(c_uint64, [0] * rank)
        shape: tuple[object, ...]
        if mode := description.im2col:
            self._encoder = "cuTensorMapEncodeIm2col"
            shape = _array(c_int, mode.lower), _array(c_int, mode.upper), *description.box, _array(c_uint, mode.steps)
        else:
            self._encoder = "cuTensorMapEncodeTiled"
            shape = _array(c_uint, description.box), _array(c_uint, [1] * rank)
        self._rest = *shape, _NO_INTERLEAVE, swizzle, _PROMOTE_128_BYTES, _FILL_WITH_ZERO

    def encode(self, address: int, sizes: Sequence[int], strides: Sequence[int]) -> None:
        self._sizes[:], self._strides[: len(strides)] = sizes, strides
        tensor = self._kind, len(sizes), c_void_p(address), self._sizes, self._strides
        if status := entry(self._encoder)(self.pointer, *tensor, *self._rest):
            raise failure(status, f"describing a tensor of sizes {sizes} and byte strides {strides} to TMA")


def _array(element: Any, values: Sequence[object]) -> Any:
    return (element * len(values))(*values)
