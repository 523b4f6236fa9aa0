"""Building many kernels: in workers, and with their traces cached."""

import pickle
from dataclasses import replace

import pytest
import torch

from tilewright.backends.cuda import pipeline
from tilewright.backends.cuda.module import CudaOptions
from tilewright.compiler.workers import pool
from tilewright.graph.codegen import build as building
from tilewright.graph.codegen.kernel_set import KernelSet
from tilewright.graph.codegen.recorder import Recorder
from tilewright.ir.pickling import pickled
from tilewright.ir.shape_env import ShapeEnv
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.core.launch import is_built
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.elementwise.pointwise import run_copy
from tilewright.kernels.gemm.template import Gemm
from tilewright.runtime import nvrtc

pytestmark = pytest.mark.usefixtures("exact_inference")

HOPPER = Machine.find("cuda -arch=sm_90a", torch.device("meta"))


def copies(widths):
    queue = Recorder(HOPPER)
    for width in widths:
        run_copy(queue, queue.empty((5, width), torch.int16), queue.empty((5, width), torch.int64))
    return [step.spec for step in queue.steps]


def test_workers_lower_and_compile_even_specs_that_hold_lambdas(empty_cache, monkeypatch):
    monkeypatch.setattr(pool, "FEWEST_WORKERS", 1)
    assert pool._pool.server().is_ready(60)
    specs = copies(range(101, 105))
    specs[0] = replace(specs[0], factory=lambda *args, factory=specs[0].factory: factory(*args))
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "lower_for_cuda", None)
        patch.setattr(nvrtc, "_call", None)
        kernels = building.build_all(specs, HOPPER.target)
    for kernel in (kernels[spec] for spec in specs):
        assert kernel._cuda_module() == pipeline.lower_for_cuda(kernel.program, CudaOptions(HOPPER.target.chip))


def test_a_program_from_another_process_lowers_to_the_same_code():
    queue = Recorder(HOPPER)
    a, b, out = (queue.empty(shape, torch.float16) for shape in ((300, 520), (520, 200), (300, 200)))
    Gemm(torch.float16).run(queue, Arguments([a, b.mT], [Epilogue.storing(out)]))
    program, options = queue.steps[0].spec.program().program, CudaOptions(HOPPER.target.chip)
    copy = pickle.loads(pickled(program))
    assert copy.params[0] is not program.params[0]
    assert pipeline.lower_for_cuda(copy, options) == pipeline.lower_for_cuda(program, options)


def test_the_traced_sizes_kernels_are_built_during_lowering_and_no_others(empty_cache, monkeypatch):
    monkeypatch.setattr(pool, "FEWEST_WORKERS", 1)
    specs, early = copies(range(111, 114)), KernelSet(HOPPER.target)
    with early.building_early(3) as foresee:
        cases = [lambda queue, spec=spec: queue.run(spec, ()) for spec in specs]
        Recorder(HOPPER, foresee=foresee).switch(ShapeEnv().symbol("n", 4, source=(0, 0)) % 3, cases)
    assert [is_built(spec, HOPPER.target) for spec in specs] == [False, True, False]
