"""Machine code that is loaded on a GPU, for as long as something may launch it."""

import re
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_int, c_void_p
from dataclasses import replace

from tilewright.backends.cuda.module import Launch
from tilewright.errors import ResourceError, ToolchainError
from tilewright.runtime import driver

_MAX_DYNAMIC_SHARED_BYTES, _NON_PORTABLE_CLUSTER_SIZE = 8, 14  # CUfunction_attribute
_PORTABLE_CLUSTER = 8

_loaded: weakref.WeakValueDictionary[object, "GpuModule"] = weakref.WeakValueDictionary()
_in_users_graphs: set["GpuModule"] = set()
_retired: defaultdict[int, deque[tuple[str, c_void_p, object]]] = defaultdict(deque)


def destroy_after(owner: object, destructor: str, handle: c_void_p, device: int, needs: object = None) -> None:
    """Once `owner` is gone, the next `destroy_retired` passes `handle` to the driver's `destructor`, and drops `needs`.

    The garbage collector runs anywhere: under another device, in a forked child, or amid work that an unload would
    have to wait for. So it makes no call to the driver itself.
    """
    weakref.finalize(owner, _retired[device].append, (destructor, handle, needs)).atexit = False


def destroy_retired(device: int) -> None:
    """Called before anything new is put on `device`, which is current, and under `driver.outside_capture`."""
    with suppress(IndexError):
        while True:
            driver.call(*_retired[device].popleft()[:2])


def release_of(cubin: bytes) -> int:
    """The major version of CUDA that ptxas notes, or 0. The cubin loads under any driver of that or a later one."""
    release = re.search(rb"Cuda compilation tools, release (\d+)\.", cubin)
    return int(release[1]) if release else 0


def check_fit(cubin: bytes, launches: Sequence[Launch], device: int) -> None:
    """Code that suits the GPU's compute capability may still ask too much of its shared memory or its driver."""
    for launch in launches:
        if launch.shared_bytes > driver.shared_bytes(device):
            raise ResourceError(
                f"`{launch.name}` needs {launch.shared_bytes} bytes of shared memory, but GPU {device} allows a block "
                f"{driver.shared_bytes(device)}",
                help="compile it for this GPU",
            )
    release, supported = release_of(cubin), driver.version() // 1000
    if release > supported:
        raise ToolchainError(
            f"the code was compiled by CUDA {release}, but the NVIDIA driver is for CUDA {supported}",
            help=f"upgrade the driver, or compile with the NVRTC of CUDA {supported}",
        )


class GpuModule:
    """A cubin on one device, whose context is current. `functions` has the kernel of each launch, by name."""

    def __init__(self, cubin: bytes, launches: Sequence[Launch], device: int) -> None:
        check_fit(cubin, launches, device)
        destroy_retired(device)
        self.device, handle = device, c_void_p()
        driver.call("cuModuleLoadData", byref(handle), cubin)
        destroy_after(self, "cuModuleUnload", handle, device)
        self.functions = {launch.name: c_void_p() for launch in launches}
        for launch in launches:
            function = self.functions[launch.name]
            driver.call("cuModuleGetFunction", byref(function), handle, launch.name.encode())
            driver.call(
                "cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, launch.lone_bytes or launch.shared_bytes
            )
            if launch.cluster > _PORTABLE_CLUSTER:
                driver.call("cuFuncSetAttribute", function, _NON_PORTABLE_CLUSTER_SIZE, 1)

    @staticmethod
    def load(cubin: bytes, launches: Sequence[Launch], device: int) -> "GpuModule":
        """Attributes belong to a loaded function, so equal cubins share a module only if they set the same ones."""
        key = cubin, tuple((each.name, each.shared_bytes, each.lone_bytes, each.cluster) for each in launches), device
        with driver.outside_capture():
            return _loaded.get(key) or _loaded.setdefault(key, GpuModule(cubin, launches, device))

    def configure(self, launch: Launch) -> tuple[driver.LaunchConfig, int | None]:
        """The configuration, but for its grid and stream, and the largest grid that a persistent kernel should get."""
        function, device = self.functions[launch.name], self.device
        with driver.outside_capture():
            is_limited = launch.persistent or launch.cluster > 1
            resident = driver.resident_blocks(function, launch, device) if is_limited else None
        if resident == 0:
            raise ResourceError(
                f"GPU {device} cannot hold {launch.cluster} block(s) of `{launch.name}` at once",
                note=f"each has {launch.threads} threads and {launch.shared_bytes} bytes of shared memory",
            )
        return driver.launch_config(launch, dependent=launch.dependent), resident if launch.persistent else None

    def halved(self, launch: Launch) -> tuple[range, driver.LaunchConfig]:
        """The grids for which clusters of half the size save a second wave, and the configuration with those."""
        function, halved = self.functions[launch.name], replace(launch, cluster=launch.cluster // 2)
        with driver.outside_capture():
            whole, half = (driver.resident_blocks(function, each, self.device) for each in (launch, halved))
        return range(whole + 1, half + 1), driver.launch_config(halved, dependent=launch.dependent)

    def keep_if_captured(self, stream: int) -> None:
        """A graph that the user captures may replay a kernel at any later time, so its module is never unloaded."""
        if self not in _in_users_graphs:
            status = c_int()
            driver.call("cuStreamIsCapturing", c_void_p(stream), byref(status))
            if status.value:
                _in_users_graphs.add(self)
