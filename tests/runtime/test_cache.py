"""The disk cache, alone and under the compiler."""

import runpy
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.backends.cuda import pipeline
from tilewright.backends.cuda.module import CudaModule, Launch
from tilewright.errors import Remark
from tilewright.ir.expr import ONE
from tilewright.runtime import cache

SCRIPT = """
import tilewright.language as T

@T.prim_func
def scale(X: T.Tensor((64,))):
    with T.Kernel(1, threads=64):
        for i in T.Parallel(64):
            X[i] *= 2.0
"""
CHIP = "cuda -arch=sm_80"


def program_in(path, text=SCRIPT):
    path.write_text(text)
    return runpy.run_path(str(path))["scale"]


def entries(folder):
    return [path for path in folder.glob("*/*") if path.suffix != ".lock"]


@pytest.fixture
def lowered(monkeypatch, empty_cache):
    """The options of each lowering, by a compiler that remarks on the program's first statement."""
    calls = []

    def lower(program, options):
        calls.append(options)
        span = program.kernels[0].body[0].span
        launch = Launch("scale", (), ONE, 64, 0, remarks=(Remark("a remark", span),))
        return CudaModule(options.chip.arch, 'extern "C" __global__ void scale() {}', "", (launch,), (span,))

    monkeypatch.setattr(pipeline, "lower_for_cuda", lower)
    return calls


def test_a_hit_skips_lowering_and_points_at_the_lines_of_now(lowered, tmp_path):
    before = tw.compile(program_in(tmp_path / "old.py"), target=CHIP).report()
    after = tw.compile(program_in(tmp_path / "nüe.py", "# A comment.\n\n" + SCRIPT), target=CHIP).report()
    assert len(lowered) == 1
    old, new = before.remarks[0].span, after.remarks[0].span
    assert (Path(new.file).name, new.line, new.text) == ("nüe.py", old.line + 2, "for i in T.Parallel(64):")
    assert f"nüe.py:{new.line}" in str(after)


def test_each_constant_option_and_chip_has_an_entry_of_its_own(lowered, tmp_path):
    program = program_in(tmp_path / "a.py")
    variations = [
        {},
        {"target": "cuda -arch=sm_86"},
        {"pass_configs": {tw.PassConfigKey.TL_ENABLE_FAST_MATH: True}},
        {"target": "cuda -arch=sm_90a", "pass_configs": {"tl.disable_tma_lower": True}},
        {"target": "cuda -arch=sm_90a", "pass_configs": {"tl.disable_wgmma": True}},
        {"pass_configs": {"tl.disable_thread_storage_sync": True}},
        {"pass_configs": {"tw.schedule": {"stages": 2}}},
    ]
    for options in variations * 2:
        tw.compile(program, **{"target": CHIP, **options})
    assert len(set(lowered)) == len(lowered) == len(variations)
    tw.compile(program_in(tmp_path / "b.py", SCRIPT.replace("2.0", "2.000001")), target=CHIP)
    assert len(lowered) == len(variations) + 1


@pytest.mark.parametrize("damage", [lambda old: old[: len(old) // 2], lambda old: b"", lambda old: old[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(lowered, empty_cache, tmp_path, damage):
    program = program_in(tmp_path / "a.py")
    report = tw.compile(program, target=CHIP).report()
    for path in entries(empty_cache):
        path.write_bytes(damage(path.read_bytes()))
    assert tw.compile(program, target=CHIP).report() == report
    assert len(lowered) == 2


def test_an_unwritable_folder_does_not_stop_a_compile(lowered, empty_cache, tmp_path):
    empty_cache.write_text("a file stands where the folder should be")
    assert tw.compile(program_in(tmp_path / "a.py"), target=CHIP).report().registers > 0


def test_a_disabled_cache_is_neither_read_nor_written(empty_cache):
    cache.cached(["old"], lambda: b"stored")
    tw.disable_cache()
    try:
        assert not tw.is_cache_enabled()
        assert [cache.cached([key], lambda: b"fresh") for key in ("old", "new")] == [b"fresh"] * 2
    finally:
        tw.enable_cache()
    assert len(entries(empty_cache)) == 1
    assert cache.cached(["old"], lambda: b"fresh") == b"stored"


def test_threads_that_want_one_entry_build_it_once(empty_cache):
    builders = []

    def build():
        builders.append(threading.get_ident())
        time.sleep(0.05)
        return b"content"

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: cache.cached(["key"], build), range(4))) == [b"content"] * 4
    assert len(builders) == 1


@pytest.mark.slow
def test_two_processes_share_the_cache(empty_cache):
    script = f"""
import os, runpy, time
cached = runpy.run_path({cache.__file__!r})["cached"]
for key in "abcd":
    print(cached([key], lambda: time.sleep(0.1) or str(os.getpid()).encode()))
"""
    processes = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (process.communicate()[0].split() for process in processes)
    assert first == second
    assert len(first) == len(entries(empty_cache)) == 4


def test_no_lock_outlasts_a_build(empty_cache):
    with pytest.raises(ZeroDivisionError):
        cache.cached(["fails"], lambda: bytes(1 // 0))
    assert cache.cached(["works"], lambda: b"content") == b"content"
    assert [path.suffix for path in empty_cache.glob("*/*")] == [""]


def test_a_trim_removes_the_lock_of_a_build_that_was_killed(empty_cache):
    cache.cached(["key"], lambda: b"content")
    [entry] = entries(empty_cache)
    entry.with_name("0" * 62 + ".lock").touch()
    entry.with_name("someone.lock").touch()
    cache.trim(cache.limit())
    assert {path.name for path in entry.parent.iterdir()} == {entry.name, "someone.lock"}
