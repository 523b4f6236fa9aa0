"""Checks what each target needs, by using it, and says how to mend what is missing."""

import platform
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import torch

import tilewright as tw
import tilewright.language as T
from tilewright.errors import TilewrightError, ToolchainError
from tilewright.runtime import cache, cxx, driver, nvrtc


@dataclass(frozen=True)
class Finding:
    subject: str
    is_fine: bool
    text: str


def _probe(target: str) -> tw.JITKernel:
    @T.prim_func
    def add_one(x: T.Tensor((100,), "float32"), y: T.Tensor((100,), "float32")):  # type: ignore[no-untyped-def, valid-type]
        with T.Kernel(1, threads=128):
            for i in T.Parallel(100):
                y[i] = x[i] + 1

    return tw.compile(add_one, out_idx=[-1], target=target)


def _run_probe(target: str) -> None:
    kernel = _probe(target)
    x = torch.arange(100.0, device=kernel.device_kind)
    if not torch.equal(kernel(x), x + 1):
        raise ToolchainError(f'a small kernel gives the wrong answer on "{target}"', help="please report this")


def _driver() -> str:
    version = driver.version()
    return f"for CUDA {version // 1000}.{version % 1000 // 10}"


def _gpu() -> str:
    driver.require_gpu()
    _run_probe("cuda")
    return ", ".join(
        f"{torch.cuda.get_device_name(index)} ({driver.chip(index).arch})" for index in range(torch.cuda.device_count())
    )


def _nvrtc() -> str:
    _probe("cuda -arch=sm_90a")
    return "{}.{}".format(*nvrtc.version())


def _cxx() -> str:
    _run_probe("cpu")
    return " ".join(cxx.find_compiler())


def _cache() -> str:
    cache.limit()
    try:
        cache.folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.folder()).close()
    except OSError as error:
        message = f"{cache.folder()} cannot be written ({error.strerror}), so every process builds its kernels again"
        raise ToolchainError(message, help="set TILEWRIGHT_CACHE_DIR to another folder") from None
    return str(cache.folder())


_CHECKS: dict[str, Callable[[], str]] = {
    "Tilewright": lambda: f"{tw.__version__}, on Python {platform.python_version()} and PyTorch {torch.__version__}",
    "Driver": _driver,
    "GPU": _gpu,
    "NVRTC": _nvrtc,
    "C++ compiler": _cxx,
    "Cache": _cache,
}
_NEEDS = {"cuda": ("Driver", "GPU", "NVRTC"), "cpu": ("C++ compiler",), "sim": ("C++ compiler",)}


def examine() -> list[Finding]:
    """The disk cache is left out of the builds, since a hit would prove nothing."""
    findings, was_enabled = [], cache.is_cache_enabled()
    cache.disable_cache()
    try:
        for subject, check in _CHECKS.items():
            try:
                findings.append(Finding(subject, True, check()))
            except TilewrightError as error:
                is_repeat = findings[-1].text == str(error)
                findings.append(Finding(subject, False, "as above" if is_repeat else str(error)))
    finally:
        if was_enabled:
            cache.enable_cache()
    return findings


def working_targets(findings: list[Finding]) -> list[str]:
    fine = {finding.subject for finding in findings if finding.is_fine}
    return [target for target, needs in _NEEDS.items() if fine.issuperset(needs)]
