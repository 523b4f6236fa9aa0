"""A forked child works, whatever the parent's other threads were doing."""

import multiprocessing
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tilewright.ir.locks import delaying_forks, fork_safe
from tilewright.runtime import cache

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")


def works_in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    status = child.exitcode
    child.kill()
    return status == 0


@contextmanager
def beside(work):
    """Another thread repeats `work(stop)`, and has begun to."""
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            work(stop)

    thread = threading.Thread(target=repeat)
    thread.start()
    time.sleep(0.05)
    try:
        yield
    finally:
        stop.set()
        thread.join()


def doubler(blocks, target):
    @T.prim_func
    def double(x: T.Tensor((blocks, 256), "float32"), y: T.Tensor((blocks, 256), "float32")):
        with T.Kernel(blocks, threads=32) as block:
            for i in T.Parallel(256):
                y[block, i] = x[block, i] * 2

    return tw.compile(double, out_idx=[1], target=target)


def check(kernel, x):
    assert (kernel(x).numpy() == x.numpy() * 2).all()


@pytest.mark.parametrize("kind", [threading.Lock, threading.RLock])
def test_another_threads_lock_is_free_in_the_child(kind):
    lock = fork_safe(kind())

    def hold(stop):
        with lock:
            stop.wait()

    with beside(hold):
        assert works_in_a_child(lock.acquire) and not lock.acquire(blocking=False)


def test_a_fork_waits_for_native_code_to_return():
    inside = []

    def native(stop):
        with delaying_forks():
            inside.append(1)
            time.sleep(0.02)
            inside.pop()

    def look():
        with delaying_forks():
            assert not inside

    with beside(native):
        assert all(works_in_a_child(look) for _ in range(3))


def test_a_child_builds_the_entry_that_another_thread_was_building(empty_cache):
    def build(stop):
        cache.cached(["key"], lambda: bytes(stop.wait(0.5)))

    with beside(build):
        assert works_in_a_child(lambda: cache.cached(["key"], lambda: b""))


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_a_child_runs_a_kernel_that_its_parent_is_running(target):
    blocks, threads = 4096 if target == "cpu" else 64, torch.get_num_threads()
    kernel, x = doubler(blocks, target), torch.randn(blocks, 256)
    torch.set_num_threads(2)
    try:
        check(kernel, x)  # This thread now has an OpenMP pool, which the child will lack.
        with beside(lambda stop: kernel(x)):
            assert works_in_a_child(lambda: check(kernel, x))
        check(kernel, x)
    finally:
        torch.set_num_threads(threads)


def test_a_child_that_is_the_first_to_import_us_can_fork_again():
    script = """
import os, signal, torch
torch.set_num_threads(2)
torch.ones(1 << 20).sum()
if not os.fork():
    signal.alarm(60)
    import tilewright.runtime.cpu
    os.fork()
    os._exit(0)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_child_compiles_while_its_parent_does():
    sizes = iter(range(3, 1000))
    with beside(lambda stop: doubler(next(sizes), "cuda -arch=sm_90a")):
        assert all(works_in_a_child(lambda size=size: doubler(size, "cuda -arch=sm_90a")) for size in (1, 2))
