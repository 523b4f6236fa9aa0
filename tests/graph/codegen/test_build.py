"""Building many kernels: in workers, and as few as possible for a new size."""

import pickle
from dataclasses import replace

import pytest
import torch

from tilewright.backends.cuda import pipeline
from tilewright.backends.cuda.module import CudaOptions
from tilewright.compiler.workers import pool
from tilewright.graph.codegen import build as building
from tilewright.graph.codegen.habits import Habits
from tilewright.graph.codegen.recorder import Recorder
from tilewright.ir.pickling import pickled
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.elementwise.pointwise import run_copy
from tilewright.kernels.gemm.template import Gemm
from tilewright.runtime import nvrtc

pytestmark = pytest.mark.usefixtures("exact_inference")

HOPPER = Machine.find("cuda -arch=sm_90a", torch.device("meta"))


def copies(widths):
    queue = Recorder(HOPPER, generic=True, tuner=None)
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
    queue = Recorder(HOPPER, generic=True, tuner=None)
    a, b, out = (queue.empty(shape, torch.float16) for shape in ((300, 520), (520, 200), (300, 200)))
    Gemm(torch.float16).run(queue, Arguments([a, b.mT], [Epilogue.storing(out)]))
    program, options = queue.steps[0].spec.program().program, CudaOptions(HOPPER.target.chip)
    copy = pickle.loads(pickled(program))
    assert copy.params[0] is not program.params[0]
    assert pipeline.lower_for_cuda(copy, options) == pipeline.lower_for_cuda(program, options)


def planned(habits, **work):
    """`work` has the cycles of each family under each schedule, in millions."""
    costs = {family: {name: 1e6 * each for name, each in cycles.items()} for family, cycles in work.items()}
    return habits.settle(lambda: [habits.choose(family, min(x, key=x.get), x.get) for family, x in costs.items()])


def test_a_plan_takes_only_the_new_schedules_that_it_would_be_much_slower_without():
    habits = Habits()
    assert planned(habits, a={"small": 1}, b={"small": 1}, c={"small": 1}) == ["small"] * 3
    near = {"a": {"small": 2.2, "large": 2}, "b": {"small": 2.1, "large": 2}, "c": {"small": 2.1, "large": 2}}
    assert planned(habits, **near) == ["small"] * 3
    far = {"a": {"small": 5.5, "large": 5}, "b": {"small": 8, "large": 5}, "c": {"small": 5.5, "large": 5}}
    assert planned(habits, **far, new={"large": 5}) == ["small", "large", "small", "large"]
    assert planned(habits, **near) == ["small"] * 3  # As before, though `b` now knows a better one.


@pytest.mark.parametrize(("first", "second", "new"), [(1, 100, 37), (100, 1, 12)], ids=["larger", "smaller"])
def test_only_a_plan_as_long_as_any_takes_many_new_schedules(first, second, new):
    habits, families = Habits(), [f"family{number}" for number in range(40)]
    planned(habits, **{family: {"old": first} for family in families})
    assert planned(habits, **{family: {"old": 3 * second, "new": second} for family in families}).count("new") == new
