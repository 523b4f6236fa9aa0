"""What a closed set of schedules promises: few kernels, little loss, and nothing that depends on the example."""

import math
import random
from bisect import bisect_left
from dataclasses import replace
from itertools import product

import pytest
import torch

from tilewright.executor.executable import leaves
from tilewright.graph.codegen.recorder import Recorder
from tilewright.ir.shape_env import ShapeEnv
from tilewright.ir.size import round_up, value_at
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Epilogue, first_operand
from tilewright.kernels.core.launch import build
from tilewright.kernels.core.schedules import by_class, cases, picked, up_to
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.elementwise.pointwise import run_pointwise
from tilewright.kernels.flash_attention import heuristics as attention
from tilewright.kernels.gemm import heuristics as gemm
from tilewright.kernels.gemm.accuracy import is_as_accurate_as_cublas
from tilewright.kernels.gemm.cost_model import cycles
from tilewright.kernels.gemm.schedule import GemmProblem, ping_pong_stages
from tilewright.kernels.gemm.template import MOST_GEMMS, Gemm

HOPPER, AMPERE = (Machine.find(f"cuda -arch={chip}", torch.device("meta")) for chip in ("sm_90a", "sm_80"))


def linear(m, n, k, share=1 / 16):
    return GemmProblem(1, m, n, k, 1, 2, False, 0, False, False, 0, True, 0, 1, 2, (2, 2, 2), share=share)


def chosen(schedules, **sizes):
    every = cases(schedules)
    return every[value_at(picked(schedules, every.index), sizes)]


def spread(r, low, high):
    return round(math.exp(r.uniform(math.log(low), math.log(high))))


def test_a_table_picks_by_its_rules_and_has_no_case_that_cannot_be_reached():
    env = ShapeEnv()
    m, n = env.symbol("m", 5, high=40), env.symbol("n", 5)
    classes = by_class(m, (4, 16, 64), lambda most: most)
    schedules = up_to(m, 16, up_to(n, 7, classes, up_to(m, 20, "wide", "never")), classes)
    assert set(cases(schedules)) == {4, 16, 40, "wide"}
    for rows in range(2, 41):
        for columns in (7, 8):
            wanted = "wide" if rows <= 16 and columns > 7 else (4, 16, 40)[bisect_left((4, 16), rows)]
            assert chosen(schedules, m=rows, n=columns) == wanted


@pytest.mark.parametrize("machine", [HOPPER, AMPERE], ids=["sm_90a", "sm_80"])
@pytest.mark.parametrize(("n", "k"), [(520, 520), (1000, 6000), (9000, 2000)])
def test_a_gemms_set_loses_little_by_the_cost_model(machine, n, k):
    [schedules], r = gemm.gemm_schedules(linear(ShapeEnv().symbol("m", 2), n, k), machine), random.Random(0)

    def loss(m):
        problem = replace(linear(m, n, k), stores_boxes=False)  # That leaves out the tiles which are cut for one shape.
        both = [chosen(schedules, m=m), gemm.gemm_schedules(problem, machine)[0]]
        ours, best = cycles(problem, machine, both)[:, 0]
        return ours / best - 1

    assert sum(loss(spread(r, 64, 2**16)) for _ in range(40)) / 40 < 0.02
    assert max(map(loss, (2, 17, 2**20 + 1, 2**26))) < 2


@pytest.mark.parametrize("chip", ["sm_75", "sm_86", "sm_90a", "sm_120"])
@pytest.mark.parametrize("gemms", range(1, MOST_GEMMS + 1))
def test_float32_has_a_schedule_for_any_number_of_accumulators(chip, gemms):
    machine = Machine.find(f"cuda -arch={chip}", torch.device("meta"))
    for m, width in product((2048, ShapeEnv().symbol("m", 2)), (32, 512)):
        problem = replace(linear(m, width, width), gemms=gemms, element_bytes=4, exact=True, output_bytes=4 * gemms)
        both = cases(gemm.gemm_schedules(problem, machine)[0])
        assert both and math.isfinite(cycles(problem.at(1, 2048, width, width), machine, both).min())


def test_an_epilogue_with_much_arithmetic_gets_ping_pong_consumers_to_hide_it():
    def ping_pongs(instructions):
        problem = replace(linear(4096, 1024, 2048), gemms=2, instructions=instructions)
        return ping_pong_stages(problem, HOPPER, gemm.gemm_schedules(problem, HOPPER)[0]) > 0

    assert ping_pongs(60) and not ping_pongs(0)


def test_attentions_set_loses_little_and_splits_a_long_cache():
    env, r = ShapeEnv(), random.Random(0)
    step = attention.AttentionProblem(8 * env.symbol("b", 2), 1, env.symbol("n", 2), 96, 96, 2, 0, False, False)
    [schedules] = attention.attention_schedules(step, HOPPER, may_decode=False)
    assert chosen(schedules, b=2, n=30000).splits > 1 and chosen(schedules, b=200, n=300).splits == 1

    def loss(b, n):
        problem = step.at(8 * b, 1, n)
        both = [chosen(schedules, b=b, n=n), attention.attention_schedules(problem, HOPPER, may_decode=False)[0]]
        ours, best = attention.cycles(problem, HOPPER, both)[:, 0]
        return ours / best - 1

    assert sum(loss(spread(r, 2, 64), r.choice((2, 3)) << r.randint(5, 12)) for _ in range(40)) / 40 < 0.03


def test_cross_attention_pads_a_few_keys_only_to_the_next_tile():
    env = ShapeEnv()
    sizes = 8 * env.symbol("b", 2), env.symbol("m", 2), env.symbol("n", 2)
    [schedules] = attention.attention_schedules(attention.AttentionProblem(*sizes, 64, 64, 2, 0, False, False), HOPPER)
    assert [round_up(n, chosen(schedules, b=3, m=5000, n=n).keys) for n in (65, 80, 81, 96)] == [80, 80, 96, 96]


def test_tight_bounds_and_a_small_share_make_a_smaller_set():
    def count(share=1 / 16, **bounds):
        problem = linear(ShapeEnv().symbol("m", 1000, **bounds), 1000, 6000, share)
        return len(cases(gemm.gemm_schedules(problem, HOPPER)[0]))

    assert count(low=900, high=1100) < count(share=1 / 256) < count() <= 16


def recorded(example, machine=HOPPER, **bounds):
    env, queue = ShapeEnv(), Recorder(machine)
    m = env.symbol("m", example, **bounds)
    a, b, out = (queue.empty(shape, torch.float16) for shape in ((m, 2048), (520, 2048), (m, 520)))
    Gemm(torch.float16).run(queue, Arguments([a, replace(b, is_weight=True)], [Epilogue.storing(out)]))
    return queue.steps, env.guards


def test_a_call_is_recorded_alike_whichever_size_came_first():
    forms = set()
    for example in (2, 16, 300, 10**6):
        [choice], guards = recorded(example)
        forms.add((choice.selector, *(step.spec for step in leaves([choice])), guards))
    assert len(forms) == 1


def test_no_kernel_of_a_set_spills_or_loses_its_wgmma():
    for step in leaves(recorded(100, low=33, high=3000)[0]):
        [kernel] = build(step.spec, HOPPER.target).report().kernels
        assert not (kernel.spill_bytes or kernel.serialised or kernel.remarks)
        assert "TMA load" in kernel.instructions and any(each.startswith("wgmma") for each in kernel.instructions)


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_pointwise_kernel_divides_by_its_sizes_without_signs(is_flat):
    env, queue = ShapeEnv(), Recorder(HOPPER)
    shape = tuple(env.symbol(name, 5) for name in "abc")
    x, out = (queue.empty(shape, torch.float16) for _ in range(2))
    y = queue.empty(shape[::-1], torch.float16).permute((2, 1, 0))
    run_pointwise(queue, Epilogue(shape, (first_operand,), (out,), (x if is_flat else y,)))
    for step in leaves(queue.steps):
        source = build(step.spec, HOPPER.target).get_kernel_source()
        assert "store_vector<8>" in source and "floor_" not in source and (" % " in source) != is_flat


def test_a_float32_set_splits_its_operands_only_where_one_shape_would():
    def exact(m):
        return replace(linear(m, 1024, 4096), element_bytes=4, exact=True, output_bytes=4, traffic=(4, 4, 4))

    [schedules] = gemm.gemm_schedules(exact(ShapeEnv().symbol("m", 2)), HOPPER)
    picks = {m: chosen(schedules, m=m) for m in (2, 16, 17, 100, 513, 1000, 1025, 5000)}
    assert all(each.fma or is_as_accurate_as_cublas(exact(m), each) for m, each in picks.items())
    assert not picks[5000].fma


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("machine", [HOPPER, AMPERE], ids=["sm_90a", "sm_80"])
@pytest.mark.parametrize("kind", [{"element_bytes": 4, "exact": True}, {"element_bytes": 1}, {"code_bits": 4}], ids=str)
def test_every_size_has_a_schedule(machine, kind):
    for (n, k), gemms in product(((3, 40), (32, 32), (3000, 20000)), (1, 3, 4)):
        for m in (ShapeEnv().symbol("m", 2), 1, 70, 100000):
            assert gemm.gemm_schedules(replace(linear(m, n, k), gemms=gemms, **kind), machine)
