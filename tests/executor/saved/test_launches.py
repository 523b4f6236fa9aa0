"""A saved engine asks of the driver exactly what the kernels' own launchers do."""

import ctypes
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tests.runtime.fake_gpu import on_gpu
from tilewright.backends.cuda.module import TensorMap
from tilewright.executor.executor import Executor
from tilewright.executor.replay import Replayer
from tilewright.executor.saved import file, format_1
from tilewright.executor.saved.engine import check_gpu
from tilewright.executor.saved.manifest import decode_executable, decode_kernels
from tilewright.ir import host
from tilewright.ir.dtypes import INT32
from tilewright.kernels.core.device import Machine
from tilewright.runtime import driver

FORMAT_1 = Path(__file__).parent / "format_1"


def read(path, **sizes):
    """The file's first plan, with host memory standing in for the GPU's."""
    with file.read(path) as (stored, code, state):
        manifest = format_1.upgraded(stored)
        kernels = decode_kernels(manifest, code)
        executable, names = decode_executable(manifest["plans"][0]["executable"], kernels)
        state = {block: state[name].clone() for block, name in names.items()}
    inputs = [
        torch.empty_strided(x.shape, x.strides, dtype=x.dtype).zero_() for x in (x.at(sizes) for x in executable.inputs)
    ]
    instance = Executor(executable, torch.device("cpu")).instance(inputs)
    return SimpleNamespace(
        stored=stored, kernels=kernels, executable=executable, instance=instance, state=state, inputs=inputs
    )


def parameter_types(kernel):
    [launch] = kernel.launches
    types = [each if isinstance(each, TensorMap) else kernel.types[each] for each in launch.parameters]
    return [None if isinstance(x, TensorMap) else getattr(ctypes, f"c_int{x.bits if x else 64}") for x in types]


@pytest.mark.parametrize(("dtype", "kind"), [(torch.float16, "UINT16"), (torch.float32, "TFLOAT32")])
def test_launches_are_those_of_the_kernels_own_launchers(gpu, tmp_path, monkeypatch, dtype, kind):
    monkeypatch.setattr(Machine, "allows_tf32", lambda self, convolution=False: True)
    module, x = torch.nn.Conv2d(64, 64, 3, padding=1, dtype=dtype), torch.randn(2, 64, 24, 24, dtype=dtype)
    engine = tw.compile_model(
        module, (x,), target="sim", dynamic_shapes=({0: torch.export.Dim("batch", min=2, max=3)},)
    )
    engine.save(tmp_path / "engine")
    [entry], saved = engine._entries, read(tmp_path / "engine", s0_0=3)
    entry.plan.build_for(saved.instance.sizes)
    memory = saved.instance.memory([*saved.inputs, *saved.instance.new_results()], saved.state)
    steps = zip(entry.plan.launches, saved.instance.tasks, saved.instance.actions(memory), strict=True)
    for live, (stored, *_), action in steps:
        kernel = tw.compile(entry.plan.kernels[live.spec].prim_func, target="cuda", check_overlap=False)
        gpu.parameter_types, given = parameter_types(stored.kernel), stored.arguments[: len(live.arguments)]
        assert [getattr(x, "shape", x) for x in given] == [getattr(x, "shape", x) for x in live.arguments]
        kernel(*(on_gpu(x) if torch.is_tensor(x) else x for x in map(memory.argument, given)))
        action()
        assert gpu.launches[-1] == gpu.launches[-2]
        [launch] = kernel._builds.module(kernel._target).launches
        assert stored.kernel.launches == (replace(launch, allocations=(), instructions=(), schedule=(), remarks=()),)
    parameters = [each for launch in gpu.launches for each in launch.parameters]
    assert {each["kind"] for each in parameters if isinstance(each, dict) and "lower" in each} == {kind}
    assert 3 in parameters


@pytest.mark.parametrize("name", ["sm_80", "sm_90a"])
def test_format_1_launches_what_its_steps_say(gpu, name):
    gpu.capabilities[0] = (int(name[3]), 0)
    saved = read(FORMAT_1 / f"{name}.engine")
    [plan], executable = saved.stored["plans"], saved.executable
    memory = saved.instance.memory([*saved.inputs, *saved.instance.new_results()], saved.state)
    addresses = {block: memory[block].data_ptr() for block in saved.instance.dispatcher.numbers}
    starts = {block.name: start for block, start in addresses.items()}
    ends = list(zip((*plan["inputs"], *plan["outputs"]), (*executable.inputs, *executable.results), strict=True))

    def address(buffer, offset):
        for end, view in ends if buffer == "arena" else ():
            if 0 <= offset - end["offset"] < view.block.bytes:
                return addresses[view.block] + offset - end["offset"]
        return starts[buffer] + offset

    for step, linked, action in zip(plan["steps"], executable.steps, saved.instance.actions(memory), strict=True):
        gpu.parameter_types = parameter_types(linked.kernel)
        action()
        seen = gpu.launches[-1]
        assert (seen.name, seen.grid[0], seen.block[0]) == (step["name"], step["blocks"], step["threads"])
        for found, wanted in zip(seen.parameters, step["parameters"], strict=True):
            if wanted := wanted.get("tensor_map", wanted):
                assert "sizes" not in wanted or all(found[key] == wanted[key] for key in ("sizes", "strides", "box"))
                found = found["address"] if isinstance(found, dict) else found
                assert found == (address(**wanted["address"]) if "address" in wanted else wanted["integer"])
    assert bool(gpu.maps) == (name == "sm_90a")


def test_tensor_maps_are_encoded_once_and_a_graph_repeats_the_launches(gpu, streams):
    saved, replayer, calls = read(FORMAT_1 / "sm_90a.engine"), Replayer(), []
    for _ in range(3):
        gpu.calls.clear()
        gpu.launches.clear()
        replayer.run(("owner",), saved.instance, saved.inputs, saved.state)
        calls.append((set(gpu.calls), [(each.function, each.grid) for each in gpu.launches]))
    (first, launched), (second, recorded), (third, replayed) = calls
    assert "cuTensorMapEncodeTiled" in first - second and "cuGraphCreate" in second and third == {"cuGraphLaunch"}
    assert launched == recorded == replayed and len(launched) == len(saved.executable.steps)
    replayer.forget("owner")
    assert replayer._arena is None


def test_a_gpu_that_cannot_run_the_code_is_refused(gpu):
    saved = read(FORMAT_1 / "sm_90a.engine")
    target = saved.stored["target"]
    check_gpu(target, saved.kernels, 0)
    gpu.capabilities[1:] = [(8, 9), (9, 0)]
    with pytest.raises(tw.TilewrightError, match="saved for sm_90a, but GPU 1 is an sm_89"):
        check_gpu(target, saved.kernels, 1)
    gpu.version = 12080
    with pytest.raises(tw.TilewrightError, match="compiled by CUDA 13, but the NVIDIA driver is for CUDA 12"):
        check_gpu(target, saved.kernels, 0)
    gpu.version, gpu.shared_bytes = 13000, 1024
    with pytest.raises(tw.TilewrightError, match="shared memory, but GPU 2 allows a block 1024"):
        check_gpu(target, saved.kernels, 2)


def test_a_launch_takes_the_shared_memory_that_spreads_it_only_if_each_block_has_an_sm(gpu):
    kernel = read(FORMAT_1 / "sm_90a.engine").kernels[0]
    launch = replace(kernel.launches[0], blocks=host.argument(0), shared_bytes=64, lone_bytes=120_000, parameters=())
    run = replace(kernel, types=(INT32,), launches=(replace(launch, persistent=False),)).bind(0)
    for blocks in (driver.multiprocessors(0), driver.multiprocessors(0) + 1, 1):
        run(blocks)
    assert [launch.shared_bytes for launch in gpu.launches] == [120_000, 64, 120_000]


def test_a_saved_launch_halves_its_clusters_to_fit_one_wave(gpu, monkeypatch):
    monkeypatch.setattr(driver, "resident_blocks", lambda function, launch, device: {4: 120, 2: 132}[launch.cluster])
    kernel = read(FORMAT_1 / "sm_90a.engine").kernels[0]
    for may_halve in (False, True):
        launch = replace(kernel.launches[0], blocks=host.argument(0), cluster=4, may_halve=may_halve, parameters=())
        run = replace(kernel, types=(INT32,), launches=(launch,)).bind(0)
        for blocks in (120, 128, 136):
            run(blocks)
    assert [launch.cluster[0] for launch in gpu.launches] == [4, 4, 4, 4, 2, 4]
