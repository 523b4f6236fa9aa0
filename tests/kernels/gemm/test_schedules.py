"""The kinds of schedule that a dense GEMM may get: each is right, and takes what the cost model expects of an SM."""

import re
from dataclasses import replace

import pytest
import torch
from torch.export import Dim

import tilewright as tw
from tests.graph.helpers import Function, check
from tests.kernels.gemm.extremes import assert_like_fmas, extreme_operands
from tilewright.compiler.kernel import JITKernel
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.core.launch import Queue
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.core.view import View
from tilewright.kernels.gemm.columns import Columns
from tilewright.kernels.gemm.dense import DenseGemm
from tilewright.kernels.gemm.schedule import GemmSchedule, ping_pong_stages, stages_that_fit
from tilewright.kernels.gemm.template import Gemm

HOPPER = Machine.find("cuda -arch=sm_90a", torch.device("meta"))
HALF, FLOAT = torch.float16, torch.float32


class Pair(Function):
    def forward(self, a, b):
        return self.function(a, b)


def arguments(a, b, out):
    return Arguments([View.of(a), View.of(b)], [Epilogue.storing(View.of(out))])


def columns(b):
    return ((Columns(0, 0, (b.shape[-2],)),),)


@pytest.mark.parametrize(
    ("dtype", "schedule"),
    [
        (HALF, GemmSchedule(64, 40, 256, one_wave=True)),
        (HALF, GemmSchedule(56, 64, 64, split=3, transposed=True, one_wave=True, blocks=2)),
        (HALF, GemmSchedule(128, 128, 64, split=8, one_wave=True)),
        (HALF, GemmSchedule(64, 96, 64, split=8, one_wave=True)),
        (FLOAT, GemmSchedule(16, 64, 64, split=2, transposed=True, one_wave=True)),
        (FLOAT, GemmSchedule(64, 32, 128, split=2, one_wave=True, fine=True)),
        (FLOAT, GemmSchedule(8, 32, 64, 64, split=4, one_wave=True, fma=True)),
    ],
    ids=["narrow", "tall and transposed", "shared epilogue", "idle ranks", "bf16x6", "fine", "fma"],
)
@pytest.mark.parametrize("target", ["sim", *["cuda"] * torch.cuda.is_available()])
def test_each_kind_of_schedule_is_right_on_ragged_sizes(target, device, dtype, schedule):
    a, b, out = (torch.randn(shape, dtype=dtype, device=device) for shape in ((29, 520), (72, 520), (29, 72)))
    machine = Machine.find(target, torch.device(device))
    Gemm(dtype, segments=columns(b)).emit(Queue(machine), arguments(a, b, out), schedule)
    check(out, a.double() @ b.double().T, dtype, {HALF: 1e-3, FLOAT: 1e-6}[dtype])


@pytest.mark.parametrize(
    ("m", "n", "k", "ways"),
    [
        (8, 4096, 4096, {"fma"}),
        (4096, 4096, 32, {"fma"}),
        (4096, 4096, 128, {"fma", "fine"}),
        (512, 512, 16384, {"fma", "fine"}),
        (2048, 2048, 1024, {"fma", "fine", "coarse"}),
    ],
)
def test_float32_is_split_only_where_cublas_is_no_more_accurate(m, n, k, ways):
    a, b, out = (torch.empty(shape, device="meta") for shape in ((m, k), (n, k), (m, n)))
    schedules = DenseGemm(arguments(a, b, out), columns(b), FLOAT, None, HOPPER).schedules
    assert {"fma" if each.fma else "fine" if each.fine else "coarse" for each in schedules} == ways


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("target", ["sim", *["cuda"] * torch.cuda.is_available()])
def test_a_presplit_gemm_takes_any_strides_and_special_values(target, device, transposed):
    a, b = torch.randn(2, 70, 21, device=device).mT, torch.randn(70, 13, device=device).T
    a[0, 0, 0], a[1, 2, 3], b[6, 5], a[1, 4] = torch.inf, torch.nan, -torch.inf, a[1, 4] * 1e-37
    b, out, want = b.expand(2, -1, -1), a.new_empty(2, 21, 13), (a.double() @ b.double().mT).float()
    queue, schedule = (
        Queue(Machine.find(target, a.device)),
        GemmSchedule(64, 64, 64, transposed=transposed, presplit=True),
    )
    Gemm(FLOAT, segments=columns(b)).emit(queue, arguments(a, b, out), schedule)
    torch.testing.assert_close(out, want, equal_nan=True, rtol=1e-6, atol=3e-6)
    torch.testing.assert_close(out[1, 4], want[1, 4], rtol=1e-6, atol=3e-43)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("target", ["sim", *["cuda"] * torch.cuda.is_available()])
def test_a_long_presplit_gemm_keeps_what_its_additions_round_off(target, device, transposed):
    """Every chunk but the first adds a quarter of the total's last place."""
    a, b = torch.zeros(2, 130 * 64, device=device), torch.ones(2, 130 * 64, device=device)
    a[:, ::64], a[:, 0] = 2.0**-25, 1
    out, schedule = a.new_empty(2, 2), GemmSchedule(64, 64, 64, transposed=transposed, presplit=True)
    Gemm(FLOAT, segments=columns(b)).emit(Queue(Machine.find(target, a.device)), arguments(a, b, out), schedule)
    assert torch.equal(out, (a.double() @ b.double().T).float())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("target", ["sim", *["cuda"] * torch.cuda.is_available()])
def test_a_presplit_gemm_gives_what_fmas_do_for_extreme_operands(target, device, transposed):
    a, b = (each.to(device) for each in extreme_operands(21, 13, 72))
    out, schedule = a.new_empty(21, 13), GemmSchedule(64, 64, 64, transposed=transposed, presplit=True)
    Gemm(FLOAT, segments=columns(b)).emit(Queue(Machine.find(target, a.device)), arguments(a, b, out), schedule)
    assert_like_fmas(out, a, b)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("target", ["sim", *["cuda"] * torch.cuda.is_available()])
def test_the_rows_that_a_ragged_tile_fetches_in_place_of_zeros_reach_no_result(target, device, dynamic, monkeypatch):
    schedule = GemmSchedule(128, 96, 64, 256)
    monkeypatch.setattr("tilewright.kernels.gemm.dense.gemm_schedules", lambda *_: [schedule])
    a, b = torch.randn(137, 64, dtype=HALF, device=device), torch.randn(104, 64, dtype=HALF, device=device)
    a[0], b[1] = torch.nan, torch.inf

    def sums(a, b):
        product = a @ b.T
        return product, product[:, 2:].sum(1), product[1:].sum(0)

    shapes = {"dynamic_shapes": ({0: Dim("m", min=2)}, None)} if dynamic else {}
    engine = tw.compile_model(Pair(sums), (a, b), target=target, **shapes)
    for got, want in zip(engine(a, b), sums(a.float(), b.float()), strict=True):
        torch.testing.assert_close(got.float(), want, equal_nan=True, rtol=2e-3, atol=0.2)


class Reporter(Queue):
    def run(self, spec, arguments):
        self.report = str(JITKernel(spec.program(), target=self.machine.target).report())


@pytest.mark.parametrize(
    ("dtype", "m", "schedule"),
    [
        (HALF, 8192, GemmSchedule(128, 256, 64, 256)),
        (HALF, 8192, GemmSchedule(128, 184, 64)),
        (HALF, 64, GemmSchedule(64, 64, 128, split=4, one_wave=True, blocks=2)),
        (FLOAT, 8192, GemmSchedule(128, 96, 64, 256, stages=2)),
    ],
)
def test_the_planner_finds_room_for_as_many_stages_as_the_cost_model(dtype, m, schedule):
    a, b, out = (torch.empty(shape, dtype=dtype, device="meta") for shape in ((m, 4096), (2048, 4096), (m, 2048)))
    gemm, queue = DenseGemm(arguments(a, b, out), columns(b), dtype, None, HOPPER), Reporter(HOPPER)
    gemm.emit(queue, schedule)
    expected = ping_pong_stages(gemm.problem, HOPPER, schedule) or stages_that_fit(gemm.problem, HOPPER, schedule)
    assert int(re.search(r"a_tile.*?: (\d) stages", queue.report)[1]) == expected


def test_the_memorys_rate_is_the_devices(gpu):
    gpu.memory_kilohertz //= 2
    found = Machine.find("cuda", torch.device("cuda", 0)).rates
    assert found == replace(HOPPER.rates, dram_bytes=6.4)
