"""A saved engine asks of the driver exactly what the live one does."""

import ctypes
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.runtime.fake_gpu import on_gpu
from tilewright.backends.cuda.module import TensorMap
from tilewright.executor.executable import View
from tilewright.executor.saved import file, steps, writer
from tilewright.ir.expr import Buffer
from tilewright.kernels.core.device import Machine
from tilewright.runtime import driver

FORMAT_1 = Path(__file__).parent / "format_1"


def parameter_types(kernel, launch):
    arguments = [each if isinstance(each, TensorMap) else kernel.program.arguments[each] for each in launch.parameters]
    widths = [
        8 if isinstance(each, Buffer) else 0 if isinstance(each, TensorMap) else each.dtype.bytes for each in arguments
    ]
    return [getattr(ctypes, f"c_int{8 * width}", None) for width in widths]


@pytest.mark.parametrize(("dtype", "kind"), [(torch.float16, "UINT16"), (torch.float32, "TFLOAT32")])
def test_launches_are_those_of_the_live_engine(gpu, tmp_path, monkeypatch, dtype, kind):
    monkeypatch.setattr(Machine, "allows_tf32", lambda self, convolution=False: True)
    module, x = torch.nn.Conv2d(64, 64, 3, padding=1, dtype=dtype), torch.randn(2, 64, 24, 24, dtype=dtype)
    engine = tw.compile_model(module, (x,), target="sim", dynamic_shapes=({0: torch.export.Dim("batch")},))
    engine.save(tmp_path / "engine")
    (entry,) = engine._entries.values()
    with file.read(tmp_path / "engine") as (manifest, code, state):
        buffers = {name: tensor.clone() for name, tensor in state.items()}
    buffers["arena"] = torch.empty(manifest["plans"][0]["arena_bytes"], dtype=torch.uint8)
    places = writer._PlanWriter(entry.plan, writer._Contents(), is_alone=True).places
    memory = {block: buffers[name][offset:] for block, (name, offset) in places.items()}
    driver.enter_context(0)
    for live, stored in zip(entry.plan.launches, manifest["plans"][0]["steps"], strict=True):
        kernel = tw.compile(entry.plan.kernels[live.spec].prim_func, target="cuda")
        gpu.parameter_types = parameter_types(kernel, kernel._builds.module(kernel._target).launches[0])
        kernel(*(on_gpu(each.of(memory)) if isinstance(each, View) else each for each in live.arguments))
        steps.GpuLaunch(stored, code[stored["cubin"]], lambda at: buffers[at["buffer"]].data_ptr() + at["offset"], 0)()
        assert gpu.launches[-1] == gpu.launches[-2]
        assert stored["may_halve"] == kernel._builds.module(kernel._target).launches[0].may_halve
    parameters = [each for launch in gpu.launches for each in launch.parameters]
    assert {each["kind"] for each in parameters if isinstance(each, dict) and "lower" in each} == {kind}
    assert 2 in parameters


def test_format_1_still_launches_and_names_the_chip_that_it_needs(gpu):
    with file.read(FORMAT_1 / "sm_90a.engine") as (manifest, code, _):
        driver.enter_context(0)
        for step in manifest["plans"][0]["steps"]:
            steps.GpuLaunch(step, code[step["cubin"]], lambda place: (1 << 32) + place["offset"], 0)()
    assert len(gpu.launches) == len(manifest["plans"][0]["steps"]) and gpu.maps
    gpu.capabilities[1] = (8, 9)
    steps.check_gpu(manifest, code, 0)
    with pytest.raises(tw.TilewrightError, match="saved for sm_90a, but GPU 1 is an sm_89"):
        steps.check_gpu(manifest, code, 1)


def test_too_little_shared_memory_and_too_old_a_driver_are_refused(gpu):
    with file.read(FORMAT_1 / "sm_90a.engine") as (manifest, code, _):
        gpu.version = 12080
        with pytest.raises(tw.TilewrightError, match="compiled by CUDA 13, but the NVIDIA driver is for CUDA 12"):
            steps.check_gpu(manifest, code, 0)
        gpu.version, gpu.shared_bytes = 13000, 1024
        with pytest.raises(tw.TilewrightError, match="shared memory, but GPU 1 allows a block 1024"):
            steps.check_gpu(manifest, code, 1)


def test_a_saved_launch_halves_its_clusters_to_fit_one_wave(gpu, monkeypatch):
    monkeypatch.setattr(driver, "resident_blocks", lambda function, launch, device: {4: 120, 2: 132}[launch.cluster])
    with file.read(FORMAT_1 / "sm_90a.engine") as (manifest, code, _):
        driver.enter_context(0)
        for may_halve in (False, True):
            step = manifest["plans"][0]["steps"][0] | {"blocks": 128, "cluster": 4, "may_halve": may_halve}
            steps.GpuLaunch(step, code[step["cubin"]], lambda place: 1 << 32, 0)()
    assert [launch.cluster[0] for launch in gpu.launches] == [4, 2]
