"""CUDA graphs of our own kernels, built node by node.

Stream capture is never used. While one is under way, it takes in whatever another thread puts on its stream, and
another thread's device-wide wait, or its random numbers, fail and end it.
"""

import ctypes
import threading
from collections.abc import Callable, Iterable
from ctypes import byref, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

from tilewright.runtime import driver
from tilewright.runtime.gpu_module import GpuModule, destroy_after, destroy_retired

_PROGRAMMATIC_PORT, _PROGRAMMATIC_DEPENDENCY = 1, 1  # CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, CUgraphDependencyType
_INVALID_CONTEXT = 201  # CUresult

builders: dict[int, "_Builder"] = {}  # By thread. A launch need only see that this is empty.


def launch_function(module: GpuModule, stream: int) -> Callable[..., int]:
    """What launches a kernel of `module` now: `cuLaunchKernelEx`, or one like it that adds to this thread's graph."""
    if builder := builders.get(threading.get_ident()):
        builder.modules.add(module)
        return builder.add_kernel
    if stream:  # The default stream cannot be captured.
        module.keep_if_captured(stream)
    return driver.entry("cuLaunchKernelEx")


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        *((name, c_uint) for name in driver.DIMENSIONS),
        *((name, c_void_p) for name in ("parameters", "extra", "kernel", "context")),
    )


class _Builder:
    """A chain of kernel nodes. The driver copies each one's parameters, tensor maps included."""

    def __init__(self) -> None:
        self.graph, self.modules, self._last = c_void_p(), set[GpuModule](), c_void_p()
        driver.call("cuGraphCreate", byref(self.graph), 0)

    def add_kernel(self, config_pointer: Any, function: c_void_p, table: Any, extra: None) -> int:
        config: driver.LaunchConfig = config_pointer.contents
        attributes = {each.id: each.value for each in config.attributes[: config.attribute_count]}
        is_dependent = attributes.pop(driver.PROGRAMMATIC_STREAM_SERIALIZATION, None) is not None
        overlaps = is_dependent and bool(self._last) and driver.version() >= driver.EDGE_DATA_VERSION
        sizes = (getattr(config, name) for name in driver.DIMENSIONS)
        node, description = c_void_p(), _KernelNode(function, *sizes, table and ctypes.addressof(table))
        after = (byref(self._last), c_size_t(1)) if self._last and not overlaps else (None, c_size_t(0))
        driver.call("cuGraphAddKernelNode", byref(node), self.graph, *after, byref(description))
        for name, value in attributes.items():
            driver.call("cuGraphKernelNodeSetAttribute", node, name, value)
        if overlaps:
            edge = (c_ubyte * 8)(_PROGRAMMATIC_PORT, 0, _PROGRAMMATIC_DEPENDENCY)  # CUgraphEdgeData
            driver.call("cuGraphAddDependencies", self.graph, byref(self._last), byref(node), edge, c_size_t(1))
        self._last = node
        return 0


class CudaGraph:
    """The kernels that `launches` would start on `device`, which is current. A call replays them on its stream.

    Only our own launches are taken in: other work is done at once. The tensors must outlive the graph's last replay.
    """

    def __init__(self, launches: Iterable[Callable[[], object]], device: int) -> None:
        self._device, self._executable = device, c_void_p()
        driver.enter_context(device)
        with driver.outside_capture():
            destroy_retired(device)
            builder = builders[threading.get_ident()] = _Builder()
            try:
                for launch in launches:
                    launch()
                driver.call("cuGraphInstantiateWithFlags", byref(self._executable), builder.graph, c_uint64(0))
            finally:
                del builders[threading.get_ident()]
                driver.call("cuGraphDestroy", builder.graph)
        destroy_after(self, "cuGraphExecDestroy", self._executable, device, needs=builder.modules)

    def __call__(self) -> None:
        launch, stream = driver.entry("cuGraphLaunch"), c_void_p(driver.current_stream(self._device))
        if (status := launch(self._executable, stream)) == _INVALID_CONTEXT:  # This thread is new to the GPU.
            driver.enter_context(self._device)
            status = launch(self._executable, stream)
        if status:
            raise driver.failure(status, "replaying a CUDA graph")
