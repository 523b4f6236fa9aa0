"""Helpers for tests of kernels. They need pytest."""

import importlib.util
import operator
import random
import sys
from typing import Literal, NoReturn

import numpy as np
import pytest
import torch

from tilewright.compiler.targets import Target
from tilewright.compiler.tuning.comparison import torch_assert_close as torch_assert_close
from tilewright.integrations.tilelang.contrib.nvcc import get_target_compute_version, parse_compute_version

Mode = Literal["ge", "gt", "eq", "le", "lt"]

# Under `tilewright run`, "cuda" may mean a target that needs no GPU.
_HAS_CUDA = Target.parse("cuda").kind != "cuda" or Target.parse("auto").resolve().kind == "cuda"

requires_cuda = requires_cuda_or_cdna = pytest.mark.skipif(not _HAS_CUDA, reason="needs an NVIDIA GPU")
requires_rocm = requires_metal = requires_cdna = requires_gfx950 = requires_llvm = pytest.mark.skip(
    reason="needs a target that Tilewright does not have"
)


def main() -> NoReturn:
    """Runs pytest on the calling file."""
    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def set_random_seed(seed: int = 42) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def requires_package(*names: str) -> pytest.MarkDecorator:
    missing = [name for name in names if importlib.util.find_spec(name.partition(".")[0]) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def requires_cuda_compute_version(major: int, minor: int = 0, mode: Mode = "ge") -> pytest.MarkDecorator:
    compare = getattr(operator, mode)
    met = _HAS_CUDA and compare(parse_compute_version(get_target_compute_version()), (major, minor))
    return pytest.mark.skipif(not met, reason=f"needs a GPU whose compute capability is {mode} {major}.{minor}")


def requires_cuda_compute_version_ge(major: int, minor: int = 0) -> pytest.MarkDecorator:
    return requires_cuda_compute_version(major, minor, "ge")


def requires_cuda_compute_version_gt(major: int, minor: int = 0) -> pytest.MarkDecorator:
    return requires_cuda_compute_version(major, minor, "gt")


def requires_cuda_compute_version_eq(major: int, minor: int = 0) -> pytest.MarkDecorator:
    return requires_cuda_compute_version(major, minor, "eq")


def requires_cuda_compute_version_le(major: int, minor: int = 0) -> pytest.MarkDecorator:
    return requires_cuda_compute_version(major, minor, "le")


def requires_cuda_compute_version_lt(major: int, minor: int = 0) -> pytest.MarkDecorator:
    return requires_cuda_compute_version(major, minor, "lt")
