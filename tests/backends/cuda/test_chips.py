"""An H100 that is held to fewer features uses none of the others, and stays right. That runs other chips' paths."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.backends.cuda.test_schedules import attention, check_linear, hopper, linear, run, whole  # noqa: F401
from tilewright.backends.cuda import resources
from tilewright.backends.cuda.chips import CHIPS, Feature
from tilewright.compiler.targets import Target
from tilewright.errors import ArgumentError
from tilewright.kernels import functional

# What in the CUDA text shows that a feature is used.
USES = {
    "tma": "tw::tma_",
    "wgmma": "tw::wgmma",
    "clusters": "sync_cluster",
    "multicast": "tma_multicast",
    "stmatrix": "store_matrices",
    "ldmatrix": "load_matrices",
    "setmaxnreg": "grow_registers",
    "dependent_launch": "previous_kernel",
    "cp_async": "copy_async<",
}
SUBSETS = [
    "wgmma,setmaxnreg,multicast",  # What Blackwell has.
    "wgmma",
    "tma",
    "clusters",
    "multicast,stmatrix,setmaxnreg,dependent_launch",
    "tma,wgmma,cp_async,ldmatrix",
]


def sources(target):
    """Kernels that between them use every feature that the chip has."""
    cases = [
        (linear(512, 256, 128, tile=(128, 64, 32), threads=256), {"multicast": 2}),
        (linear(64, 64, 512, split=2), {}),
        (linear(48, 24, 70, tile=(48, 24, 16), threads=96), {}),
        (attention(128, False, 128), {}),
    ]
    kernels = (tw.compile(program, target=target, pass_configs={"tw.schedule": each}) for program, each in cases)
    return "".join(kernel.get_kernel_source() for kernel in kernels)


@pytest.mark.parametrize("without", ["", *SUBSETS])
def test_a_chip_uses_exactly_the_features_that_it_has(without):
    target = "sim -arch=sm_90a" + f" -without={without}" * bool(without)
    chip, text = Target.parse(target).chip, sources(target)
    optional = set() if chip.has(Feature.TMA) else {"setmaxnreg", "stmatrix"}  # They serve TMA's producer and epilogue.
    features = {name for name in USES if chip.has(Feature[name.upper()])}
    assert features - optional <= {name for name, use in USES.items() if use in text} <= features


@pytest.mark.parametrize("without", SUBSETS)
def test_gemms_are_right_on_a_subset(hopper, without):  # noqa: F811
    target = f"{hopper} -arch=sm_90a -without={without} -sms=4"
    check_linear(target, 300, 200, 104, schedule={"multicast": 2}, tile=(128, 64, 32), threads=256)
    check_linear(target, 70, 40, 352, split=2)


@pytest.mark.parametrize("without", SUBSETS[:3])
def test_the_library_is_right_on_a_subset(hopper, without):  # noqa: F811
    target, device = f"{hopper} -arch=sm_90a -without={without}", "cuda" if hopper == "cuda" else "cpu"
    x, w = whole(70, 1032), whole(136, 1032)
    got = functional.matmul(x.to(device), w.to(device).T, target=target)
    assert torch.equal(got.cpu(), (x.float() @ w.float().T).half())
    q, k, v = torch.randn(3, 1, 2, 150, 64).half()
    got = functional.attention(q.to(device), k.to(device), v.to(device), causal="top_left", target=target)
    wanted = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    torch.testing.assert_close(got.cpu().float(), wanted, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_blackwell_feeds_mma_sync_by_tma(arch):
    report = tw.compile(linear(512, 256, 128), target=f"cuda -arch={arch}").report()
    assert all(words in str(report) for words in ("mma.sync", "TMA load", "TMA store")), report
    assert not report.stack_bytes


def test_a_target_reads_back_from_its_text():
    target = Target.parse({"kind": "sim", "arch": "sm_90a", "without": "clusters", "sms": 114})
    assert str(target) == "sim -arch=sm_90a -without=clusters,multicast -sms=114"
    assert Target.parse(str(target)) == target
    with pytest.raises(ArgumentError, match="unknown feature 'tmem'"):
        Target.parse("sim -arch=sm_90a -without=tmem")


def test_the_planner_fills_the_sms_that_there_are():
    reports = [tw.compile(linear(512, 512, 64), target=f"sim -arch=sm_90a -sms={n}").report() for n in (63, 64)]
    assert ["persistent grid" in str(report) for report in reports] == [True, False]


def test_a_gpu_gives_its_own_sm_count(gpu, monkeypatch):
    monkeypatch.setattr("tilewright.runtime.driver.multiprocessors", lambda device: 114)
    for text in ("cuda", "cuda -arch=sm_90"):
        assert Target.parse(text).resolve(torch.device("cuda:0")).chip.sms == 114


@pytest.mark.parametrize(
    "threads, registers, shared_bytes, blocks",
    [(128, 96, 1024, 4), (128, 104, 1024, 3), (128, 32, 113 * 1024, 2), (128, 32, 113 * 1024 + 1, 1), (992, 16, 0, 2)],
)
def test_blocks_on_an_sm_are_limited_by_registers_shared_memory_and_threads(threads, registers, shared_bytes, blocks):
    assert resources.resident_blocks(CHIPS["sm_90a"], threads, registers, shared_bytes) == blocks
