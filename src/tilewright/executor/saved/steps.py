"""The steps of a manifest as functions. `address(place)` gives where a place of the manifest now is."""

import ctypes
import platform
import struct
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes import c_void_p

from torch import Tensor

from tilewright.backends.cuda.module import Im2colMode, Launch, TensorMap
from tilewright.errors import ArgumentError, ToolchainError
from tilewright.executor.saved.file import Json
from tilewright.ir import host
from tilewright.runtime import cpu, cxx, driver
from tilewright.runtime.cuda_graph import launch_function
from tilewright.runtime.gpu_module import GpuModule, check_fit

Address = Callable[[Json], int]
LAUNCH_FIELDS = ("threads", "shared_bytes", "cluster", "persistent", "dependent", "may_halve")


def cpu_libraries(manifest: Json, code: Mapping[str, bytes]) -> list[ctypes.CDLL]:
    """The stored binaries if this processor has all that theirs had. Otherwise the stored source is compiled."""
    target, features = manifest["target"], cxx.processor_features()
    fits = target["machine"] == platform.machine() and bool(features) and features >= {*target["features"]} > set()

    def load(library: Json) -> ctypes.CDLL:
        if fits:
            with suppress(ToolchainError):  # It may need a newer C library.
                return cxx.load_library(code[library["binary"]])
        return cxx.build_library(code[library["source"]].decode(), flags=library["flags"])

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(load, manifest["libraries"]))


def cpu_call(step: Json, libraries: Sequence[ctypes.CDLL], address: Address) -> Callable[[], None]:
    """The caller keeps `libraries` loaded."""

    def slot(parameter: Json) -> int:
        if "multiply" in parameter:
            return cxx.address(libraries[parameter["multiply"]], "multiply")
        return address(parameter["address"]) if "address" in parameter else int(parameter["integer"] % 2**64)

    entry = cpu.Entry(libraries[step["library"]], step["name"], None, [(text, None) for text in step["faults"]])
    slots = struct.pack(f"{len(step['parameters'])}Q", *map(slot, step["parameters"]))
    return lambda: entry(slots)


def check_range(step: Json, indices: Tensor) -> None:
    outside = indices[(indices < step["low"]) | (indices >= step["end"])]
    if outside.numel():
        raise ArgumentError(f"index {int(outside[0])} is out of range, as it selects from {step['end']} entries")


def check_gpu(manifest: Json, code: Mapping[str, bytes], device: int) -> None:
    """Refuses before anything is put on the GPU."""
    target = manifest["target"]
    if not driver.runs_code_for(target["capability"], device):
        raise ToolchainError(
            "the engine was saved for {}, but GPU {} is an sm_{}{}".format(
                target["arch"], device, *driver.capability(device)
            ),
            help="compile the model and save it again on this GPU",
        )
    largest = sorted((step for plan in manifest["plans"] for step in plan["steps"]), key=lambda x: x["shared_bytes"])
    for name, step in {step["cubin"]: step for step in largest}.items():
        check_fit(code[name], [_launch(step)], device)


def _launch(step: Json) -> Launch:
    return Launch(step["name"], (), host.from_tree(step["blocks"]), **{name: step[name] for name in LAUNCH_FIELDS})


class GpuLaunch:
    """Launches on the current stream. It is made, and called, with the context of `device` current."""

    def __init__(self, step: Json, cubin: bytes, address: Address, device: int) -> None:
        self._name, self._module = step["name"], GpuModule.load(cubin, [_launch(step)], device)
        self._config, resident = self._module.configure(_launch(step))
        self._config.blocks = min(step["blocks"], resident or step["blocks"])
        self._values: list[object] = []
        pointers = [self._store(parameter, address) for parameter in step["parameters"]]
        self._table = (c_void_p * len(pointers))(*pointers) if pointers else None

    def _store(self, parameter: Json, address: Address) -> int | None:
        if spec := parameter.get("tensor_map"):
            mode = spec["im2col"] and Im2colMode(*(tuple(spec["im2col"][key]) for key in ("lower", "upper", "steps")))
            sizes, strides = (tuple(map(host.from_tree, spec[key])) for key in ("sizes", "strides"))
            layout = sizes, strides, tuple(spec["box"]), spec["swizzle"], mode
            description = TensorMap(0, spec["element_bytes"], *layout, spec["tf32"])
            slot = driver.TensorMapSlot(description)
            slot.encode(address(spec["address"]), spec["sizes"], spec["strides"])
            self._values.append(slot)
            return slot.pointer.value
        if "address" in parameter:
            cell = c_void_p(address(parameter["address"]))
        else:
            cell = getattr(ctypes, f"c_uint{8 * parameter['bytes']}")(parameter["integer"])
        self._values.append(cell)
        return ctypes.addressof(cell)

    def __call__(self) -> None:
        self._config.stream = stream = driver.current_stream(self._module.device)
        launch, function = launch_function(self._module, stream), self._module.functions[self._name]
        if status := launch(ctypes.pointer(self._config), function, self._table, None):
            raise driver.failure(status, f"launching `{self._name}`")
