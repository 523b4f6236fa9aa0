"""The pool of workers: what it survives, and what it leaves behind."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tilewright.compiler.workers import pool
from tilewright.ir.pickling import pickled
from tilewright.runtime import cache


@pytest.fixture
def workers(monkeypatch):
    """A pool of its own, in the midst of a build."""
    monkeypatch.setattr(pool, "FEWEST_WORKERS", 1)
    monkeypatch.setattr(pool, "_pool", own := pool._Pool())
    with pool.building(1):
        yield own
    own.close()


def has_ended(process):
    for _ in range(3000):
        try:
            if Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2].startswith("Z"):
                return True
        except OSError:
            return True
        time.sleep(0.01)
    return False


def test_a_worker_has_our_environment_but_neither_pytorch_nor_threads(workers, monkeypatch):
    assert workers.server().is_ready(60)
    monkeypatch.setenv("SET_LATER", "yes")
    assert pool.call(os.getppid) == workers.server().process.pid and pool.call(os.getenv, "SET_LATER") == "yes"
    assert not pool.call(eval, "'torch' in __import__('sys').modules")
    assert len(os.listdir(f"/proc/{workers.server().process.pid}/task")) == 1


def test_a_job_that_crashes_raises_or_cannot_be_sent_is_done_here(workers):
    assert workers.server().is_ready(60)
    crash = f"(os := __import__('os')).getpid() == {os.getpid()} or os.kill(os.getpid(), {signal.SIGKILL:d})"
    assert pool.call(eval, crash) is True and pool.call(lambda: os.getpid()) == os.getpid()
    with pytest.raises(ZeroDivisionError):
        pool.call(divmod, 1, 0)
    assert pool.call(os.getpid) != os.getpid()


def test_a_server_that_dies_is_replaced(workers):
    server = workers.server()
    assert server.is_ready(60)
    server.process.kill()
    server.process.wait()
    assert workers.server().is_ready(60) and pool.call(os.getppid) == workers.server().process.pid


@pytest.mark.parametrize("fault", ["no Python", "not Python", "other source"])
def test_work_is_done_here_if_the_server_is_of_no_use(workers, monkeypatch, fault):
    if fault == "other source":
        monkeypatch.setattr(pool, "package_digest", lambda: "0" * 64)
    else:
        monkeypatch.setattr(sys, "executable", "/no/such/python" if fault == "no Python" else "/bin/true")
    with pytest.raises(OSError):
        workers.server().is_ready(60)
    assert pool.call(os.getpid) == os.getpid()


def test_workers_end_with_the_build_and_one_that_overruns_is_killed(workers):
    worker = pool.Worker()
    overrunning = worker.run(pickled((os.getpid, ())))
    with pytest.raises(TimeoutError):
        worker.run(pickled((time.sleep, (600,))), 0.05)
    idle = pool.call(os.getpid)
    workers.count_builds(-1)
    assert has_ended(overrunning) and has_ended(idle)
    workers.count_builds(1)


def test_an_unguarded_script_runs_once_and_leaves_nothing_even_if_it_is_killed(tmp_path):
    (tmp_path / "script.py").write_text("""
import multiprocessing, os, signal, time
from tilewright.compiler.workers import pool
from tilewright.ir.pickling import pickled
from tilewright.runtime import cache

def occupy_a_worker():
    worker = pool.Worker()
    print(*(worker.run(pickled((each, ()))) for each in (os.getpid, os.getppid)), flush=True)
    worker._channel.send_bytes(pickled((time.sleep, (600,))))

occupy_a_worker()
daemon = multiprocessing.get_context("fork").Process(target=occupy_a_worker, daemon=True)
daemon.start()
daemon.join()
os.kill(os.getpid(), signal.SIGKILL)
""")
    printed = subprocess.run([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, timeout=120).stdout
    processes = list(map(int, printed.split()))
    assert len(set(processes)) == len(processes) == 4 and all(map(has_ended, processes))


def test_a_worker_stores_nothing_while_the_cache_is_disabled(workers, empty_cache, monkeypatch):
    assert workers.server().is_ready(60)
    monkeypatch.setattr(cache, "_enabled", False)
    assert pool.call(os.getpid) != os.getpid() and pool.call(cache.is_cache_enabled) is False
