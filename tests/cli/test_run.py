"""`tilewright run` runs what was written for TileLang and a GPU."""

import pytest

from tilewright.compiler.targets import Target

KERNEL = """
import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1], target="cuda")
def doubler(n):
    @T.prim_func
    def double(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                y[i] = 2 * x[i]  # déjà vu

    return double


def check():
    import torch

    assert doubler(4)(torch.ones(4, device="cuda")).sum() == 8
"""

SCRIPT = """
import subprocess, sys, threading
import torch
import tilelang.carver.arch.driver, tilewright
from tilelang.autotuner import *
from tilelang.cuda.intrinsics.mma_macro_generator import TensorCoreIntrinEmitter
from tilelang import tvm as inner
import tvm
from tvm.tir import const
from tvm.target import Target
from kernel import T, doubler

assert tilelang is tilewright and T is tilewright.language and tvm is inner and autotune is tilewright.autotune
assert tvm.DataType("int8").bits == 8 and const is tvm.tirx.const and tilelang.carver.arch.driver.get_num_sms() > 0
kernel, x = doubler(4), torch.arange(4.0, device="cuda:0")
made = [x.cuda(), x.to("cuda"), x.to(torch.device("cuda", 0)), torch.nn.Linear(1, 4).to("cuda").bias]
thread = threading.Thread(target=lambda: made.append(torch.ones(4, device="cuda")))
thread.start(), thread.join()
with torch.device("cuda"):
    made.append(torch.ones(4))
assert len(made) == 6 and all(each.is_cuda and torch.equal(kernel(each), 2 * each) for each in made)
torch.cuda.synchronize()
print(__name__, sys.argv[1:], kernel.target, torch.cuda.get_device_capability(), flush=True)
assert torch.compile(lambda x: kernel(x + torch.ones(4, device="cuda")), backend="eager")(x).sum() == 20
child = "import importlib.util, os; print(bool(importlib.util.find_spec('tilelang')), os.environ['TILEWRIGHT_TARGET'])"
subprocess.run([sys.executable, "-c", child], check=True)
raise ValueError("the script's own")
"""

TESTS = """
import multiprocessing, tilelang.testing
from kernel import check

@tilelang.testing.requires_cuda
@tilelang.testing.requires_cuda_compute_version(9, 0)
def test_that_runs():
    child = multiprocessing.get_context("spawn").Process(target=check)
    child.start(), child.join()
    assert child.exitcode == 0

def test_that_fails():
    import tilelang.no_such_module
"""


def test_a_script_and_its_children_run_unchanged(command):
    files = {"kernel.py": "\ufeff" + KERNEL.replace("\n", "\r\n").replace("    ", "\t"), "script.py": SCRIPT}
    done = command("run", "--target", "cpu", "script.py", "--target", "-m", "--help", files=files)
    assert done.stdout == "__main__ ['--target', '-m', '--help'] cpu (9, 0)\nTrue cpu\n", done.stderr
    assert "kept on the CPU" in done.stderr
    assert done.returncode == 1 and done.stderr.endswith("ValueError: the script's own\n")
    assert done.stderr.count('  File "') == 1


@pytest.mark.slow
def test_pytest_runs_as_a_module_and_its_status_is_kept(command):
    files = {"kernel.py": KERNEL, "test_it.py": TESTS}
    done = command("run", "--target", "cpu", "-m", "pytest", "-q", "-m", "not slow", files=files)
    assert done.returncode == 1 and "1 failed, 1 passed" in done.stdout, done.stdout + done.stderr
    assert "No module named 'tilelang.no_such_module'" in done.stdout


def test_a_mistake_gets_a_message_and_no_traceback(command):
    done = command("run", "missing.py")
    assert done.returncode == 1 and done.stderr.startswith("error: there is no file missing.py")


@pytest.mark.parametrize(
    ("chosen", "asked", "used"),
    [
        ("sim", "auto", "sim"),
        ("cpu", "cuda", "cpu"),
        ("cpu", "cuda -arch=sm_80", "sim -arch=sm_80"),
        ("cuda -arch=sm_90", "cuda", "cuda -arch=sm_90"),
        ("cuda", "cuda -arch=sm_80", "cuda -arch=sm_80"),
        ("sim", "cpu", "cpu"),
        ("", "cuda", "cuda"),
    ],
)
def test_the_chosen_target_replaces_what_would_need_a_gpu(chosen, asked, used, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", chosen)
    assert str(Target.parse(asked)) == used
