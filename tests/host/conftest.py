import pytest
from fake_gpu import FakeGpu

from tilewright.runtime import driver, gpu_module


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
