"""Fixtures for every test: the targets to run on, and a cache folder that starts empty."""

import gc
import os
import re
import shutil
import tempfile
from collections import defaultdict

import pytest
import torch

from tests.runtime.fake_gpu import FakeGpu
from tilewright.graph import pipeline
from tilewright.runtime import driver, gpu_module

HOST_TARGETS = ["cpu", "sim", "sim -arch=sm_80"]
# These have no path for Ampere that other tests do not cover, so they run on it only if `--targets` asks.
ALIKE_ON_AMPERE = (
    "graph/", "integrations/", "ir/", "kernels/reduction/", "kernels/sorting/", "language/frontend/", "language/types/",
    "language/ops/test_scalars", "language/ops/test_generator", "language/ops/test_casts", "passes/test_scans",
)  # fmt: skip
# The cases of a test in these folders go to sim and to cpu in turn, unless `--targets` asks for both.
IN_TURNS = ("backends/cuda/", "graph/", "kernels/")


def gpu_targets():
    if not torch.cuda.is_available():
        return []
    return ["cuda", "cuda -arch=sm_90"] if torch.cuda.get_device_capability() == (9, 0) else ["cuda"]


def pytest_addoption(parser):
    parser.addoption("--renew-golden", action="store_true", help="rewrite the golden CUDA files")
    parser.addoption(
        "--targets",
        default=os.environ.get("TW_TARGET"),
        help='the targets to run on, separated by commas, such as "cpu,sim -arch=sm_80" (default: TW_TARGET, or all)',
    )


def pytest_configure(config):
    os.environ.setdefault("TILEWRIGHT_VERIFY_IR", "1")
    # Workers of pytest-xdist inherit these. Their OpenMP threads must not spin on each other's cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if not os.environ.get("TILEWRIGHT_CACHE_DIR"):
        folder = os.environ["TILEWRIGHT_CACHE_DIR"] = tempfile.mkdtemp(prefix="tilewright-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def spare_cases(items):
    """Those that the default run has no time for."""
    cases = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and (target := item.callspec.params.get("target")) in HOST_TARGETS:
            cases[item.function, target].append(item)
    for (function, target), own in cases.items():
        path = own[0].nodeid.removeprefix("tests/")
        is_on_both = len(cases.get((function, "cpu"), ())) == len(cases.get((function, "sim"), ()))
        if target == "sim -arch=sm_80" and path.startswith(ALIKE_ON_AMPERE):
            yield from own
        elif is_on_both and path.startswith(IN_TURNS):
            yield from own[target == "sim" :: 2]


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--targets"):
        spare = dict.fromkeys(spare_cases(items))
        config.hook.pytest_deselected(items=[*spare])
        items[:] = [item for item in items if item not in spare]


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise walk torch, transformers and diffusers.


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0].replace(" ", "").split(",") if isinstance(mark.args[0], str) else mark.args[0]
        if "target" in names:
            return
    chosen = metafunc.config.getoption("--targets")
    targets = (
        [name.strip() for name in re.split(r",(?=\s*(?:cpu|sim|cuda))", chosen)]
        if chosen
        else HOST_TARGETS + gpu_targets()
    )
    metafunc.parametrize("target", targets, ids=[name.replace(" -arch=", "-") for name in targets])


@pytest.fixture
def device(target):
    """Where the tensors of a kernel for `target` live."""
    return "cuda" if target.startswith("cuda") else "cpu"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def plans_are_made_anew(request, monkeypatch):
    """Tests replace parts of the compiler, which no key of the disk cache sees. Those of the cache start empty."""
    if "empty_cache" not in request.fixturenames:
        monkeypatch.setattr(pipeline, "fingerprint", lambda *_: None)


def forget_the_driver():
    for function in (driver.entry, driver._attribute):
        function.cache_clear()
    for handles in (gpu_module._loaded, gpu_module._retired, gpu_module._in_users_graphs):
        handles.clear()


@pytest.fixture
def gpu(monkeypatch):
    """Two H100s behind a driver that only records."""
    fake = FakeGpu()
    forget_the_driver()
    fake.install(monkeypatch)
    yield fake
    forget_the_driver()


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def exact_inference():
    """PyTorch lets float32 convolutions use TF32 by default, and engines follow it."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    with torch.no_grad():
        yield
    torch.backends.cudnn.allow_tf32 = before


@pytest.fixture(scope="session")
def default_target():
    """One target and its device, for the tests that are too long to run on each."""
    return ("cuda", "cuda") if torch.cuda.is_available() else ("cpu", "cpu")
