"""A few kernels' CUDA, as it should look. After a change that is meant, run this file with `--renew-golden`."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw

EXAMPLES, GOLDEN = Path(__file__).parents[3] / "examples", Path(__file__).parent / "golden"


def example(name, arch):
    names = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    return names["make"].with_options(target=f"cuda -arch={arch}")(**names["FULL"])


class AddAndNormalise(nn.Module):
    def forward(self, x, skip, gain):
        return F.rms_norm(x + skip, gain.shape, gain, eps=1e-6)


def fused_reduction():
    args = [torch.ones(shape, dtype=torch.float16) for shape in ((512, 1024), (512, 1024), (1024,))]
    [launch] = tw.compile_model(AddAndNormalise().eval(), args, target="sim -arch=sm_90a").report().kernels
    return launch.kernel


KERNELS = {
    "gemm_sm_90a": lambda: example("gemm", "sm_90a"),
    "gemm_sm_80": lambda: example("gemm", "sm_80"),
    "attention_sm_90a": lambda: example("attention", "sm_90a"),
    "add_rms_norm_sm_90a": fused_reduction,
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernels_cuda_is_as_in_its_golden_file(name, request, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    source, path = KERNELS[name]().get_kernel_source(), GOLDEN / f"{name}.cu"
    if request.config.getoption("--renew-golden"):
        path.write_text(source, encoding="utf-8")
    assert source == path.read_text(encoding="utf-8"), "if this is meant, run with --renew-golden and read the diff"
