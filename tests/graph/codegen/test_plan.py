"""Plans with symbolic sizes: their choices, the variants of their kernels, and when those are built."""

from dataclasses import replace

import pytest
import torch

import tilewright.language as T
from tilewright.errors import InternalError
from tilewright.executor.executable import Choice, leaves
from tilewright.executor.replay import Replayer
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.codegen.recorder import Recorder
from tilewright.graph.codegen.steps import Steps
from tilewright.ir.shape_env import ShapeEnv
from tilewright.ir.size import lookup
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import KernelSpec, TensorType

ROWS = TensorType((None, None), (None, 1), "float32", "int32")


def adding(annotations, number):
    @T.prim_func
    def add(x: annotations[0], y: annotations[1]):
        with T.Kernel(y.shape[0], T.ceildiv(y.shape[1], 128), threads=32) as (row, block):
            for i in T.Parallel(128):
                y[row, block * 128 + i] = x[row, block * 128 + i] + number

    return add


def add(queue, x, y, number):
    queue.run(KernelSpec(adding, (ROWS, ROWS), (number,)), (x, y))


def plan_of(machine, *, unit=1, rows=float("inf")):
    """Adds 1 to up to 4 rows, 2 and then 3 to up to 8, and 7 to more."""
    env, queue = ShapeEnv(), Recorder(machine)
    shape = env.symbol("m", 3, high=rows, source=(0, 0)), env.symbol("n", 8, high=rows * 100, source=(0, 1))
    assert not shape[1] % unit
    x, y = (queue.empty(shape, torch.float32) for _ in range(2))

    def twice(queue):
        add(queue, x, scratch := queue.empty(shape, torch.float32), 2)
        add(queue, scratch, y, 3)

    cases = lambda queue: add(queue, x, y, 1), twice, lambda queue: add(queue, x, y, 7)
    queue.switch(lookup(shape[0], (4, 8), (0, 1, 2)), cases)
    steps = Steps([], queue.steps, [queue.view(x)], [queue.view(y)], symbols=env.sources, guards=env.guards)
    return Plan(steps, machine, [machine.device])


def built(plan):
    return sorted(
        (spec.options[0], bool(irregular)) for spec, x in plan.kernels.built.items() for irregular in x.variants
    )


def test_each_shape_takes_its_own_case_and_variant(target, device):
    plan = plan_of(Machine.find(target, torch.device(device)))
    for rows, columns, added in ((3, 8, 1), (6, 131, 5), (9, 8, 7), (4, 5, 1), (5, 256, 5)):
        x = torch.randint(100, (rows, columns), device=device).float()
        plan.build_for(plan.serves([x]))
        assert torch.equal(plan.executor.call([x], {}, Replayer())[0], x + added)
        assert (len(plan.launches), plan.instance.arena_bytes > 0) == ((2, True) if added == 5 else (1, False))
    assert plan.serves([torch.ones(1, 8)]) is plan.serves([torch.ones(8)]) is None


def test_a_gpu_stalls_twice_and_other_targets_build_only_what_a_shape_needs():
    on_gpu = plan_of(replace(Machine.find("cuda -arch=sm_90a", torch.device("meta")), device=torch.device("cpu")))
    on_cpu = plan_of(Machine.find("cpu", torch.device("cpu")))
    for plan in (on_gpu, on_cpu):
        plan.build_for({"m": 3, "n": 8})
        assert built(plan) == [(1, False)]
        plan.build_for({"m": 9, "n": 8})
    assert built(on_cpu) == [(1, False), (7, False)]
    assert built(on_gpu) == [(number, irregular) for number in (1, 2, 3, 7) for irregular in (False, True)]
    on_gpu.build_for({"m": 2**28 + 1, "n": 4})
    assert len(built(on_gpu)) == 9
    with pytest.raises(InternalError, match="cannot take"):
        on_gpu.build_for({"m": 2**31, "n": 4})


def test_what_is_proved_is_not_tested_at_launch():
    plan = plan_of(Machine.find("sim", torch.device("cpu")), unit=4, rows=4)
    plan.build_all()
    [step] = plan.executor.executable.steps
    assert not any(isinstance(x, Choice) for x in (step.cases[0] if isinstance(step, Choice) else ()))
    assert len(list(leaves([step]))) == 1
