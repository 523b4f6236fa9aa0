"""Building many kernels: in forked processes, and as few as possible for a new size."""

import os
import pickle
import time
from functools import partial

import pytest
import torch

from tilewright.backends.cuda import pipeline
from tilewright.backends.cuda.module import CudaOptions
from tilewright.compiler.workers import forks
from tilewright.graph.codegen import build as building
from tilewright.graph.codegen.habits import Habits
from tilewright.graph.codegen.recorder import Recorder
from tilewright.ir.pickling import pickled
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.elementwise.pointwise import run_copy
from tilewright.kernels.gemm.template import Gemm

pytestmark = pytest.mark.usefixtures("exact_inference")

HOPPER = Machine.find("cuda -arch=sm_90a", torch.device("meta"))


@pytest.fixture
def build_copies(monkeypatch, tmp_path):
    """Builds a kernel for each width, and gives the number of them that this process had to lower itself."""
    lowered, lower = [], pipeline.lower_for_cuda
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(building, "worker_count", lambda: 3)
    monkeypatch.setattr(building, "FEWEST_PROCESSES", 3)
    monkeypatch.setattr(pipeline, "lower_for_cuda", lambda *args: lowered.append(args) or lower(*args))

    def build(widths):
        queue = Recorder(HOPPER, generic=True, tuner=None)
        for width in widths:
            run_copy(queue, queue.empty((5, width), torch.int16), queue.empty((5, width), torch.int64))
        assert len(building.build_all([step.spec for step in queue.steps], HOPPER.target)) == len(widths)
        return len(lowered)

    return build


def test_forked_processes_do_the_lowering(build_copies):
    assert build_copies([101, 102, 103]) == 0


@pytest.mark.parametrize(("widths", "fate"), [([104, 105, 106], 0), ([107, 108, 109], 600)], ids=["dies", "hangs"])
def test_what_a_forked_process_leaves_undone_is_still_built(build_copies, monkeypatch, widths, fate):
    monkeypatch.setattr(forks, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(forks, "_lead", lambda *_: (time.sleep(fate), os._exit(1)))
    assert build_copies(widths) == 3


def test_each_job_is_done_once_and_no_process_is_left():
    def job(number):
        time.sleep(0.02)
        return f"{number} {os.getpid()}".encode()

    found = sorted(forks.forked([partial(job, number) for number in range(40)], processes=5))
    assert [(position, int(result.split()[0])) for position, result in found] == [(k, k) for k in range(40)]
    workers = {int(result.split()[1]) for _, result in found}
    assert 1 < len(workers) <= 5 and os.getpid() not in workers
    while any(os.path.exists(f"/proc/{worker}") for worker in workers):  # A hang fails the run.
        time.sleep(0.01)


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
