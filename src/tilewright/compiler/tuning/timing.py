"""How long a function takes."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tilewright.errors import ArgumentError
from tilewright.runtime import driver
from tilewright.torch_private import cuda_sleep

Action = Callable[[], object]
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "min": min,
    "max": max,
}
_BACKENDS = ("event", "cupti", "cudagraph")
_FLUSH_BYTES = 256 << 20  # Several times any GPU's L2.
_MOST_CALLS = 10_000
_CYCLES_PER_MS = 3_000_000  # More than any GPU's clock has.


def do_bench(
    fn: Action,
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
    *,
    device: str | None = None,
) -> Any:
    """The milliseconds that `fn()` takes, or a list of them at `quantiles`.

    `warmup` and `rep` are budgets in milliseconds; `_n_warmup` and `_n_repeat` set the numbers of calls instead.
    On a GPU, L2 is flushed before each timed call, and `backend` is "event", "cupti" (the kernels' own time) or
    "cudagraph" (without the host's time, as in a graph's replay). `device="cpu"` uses the host's clock, as does a
    process that has not touched a GPU.
    """
    if backend not in _BACKENDS:
        raise ArgumentError(f"backend must be one of {_BACKENDS}, not {backend!r}")
    if return_mode not in _SUMMARIES:
        raise ArgumentError(f"return_mode must be one of {tuple(_SUMMARIES)}, not {return_mode!r}")
    fn()  # The first call may compile.
    on_gpu = device == "cuda" if device else driver.has_gpu() and torch.cuda.is_initialized()
    sample = _gpu_sampler(fn, backend) if on_gpu else partial(_by_clock, fn)
    estimate = max(_rough_time(fn, on_gpu), 1e-3)
    for _ in range(_n_warmup or min(int(warmup / estimate), _MOST_CALLS)):
        fn()
    # A timed call on a GPU also pays for its flush, which takes about 0.1 ms.
    times = sample(_n_repeat or max(1, min(int(rep / (estimate + 0.1 * on_gpu)), _MOST_CALLS)))
    if quantiles is not None:
        return [float(each) for each in np.quantile(times, quantiles)]
    return _SUMMARIES[return_mode](times)


def _rough_time(fn: Action, on_gpu: bool) -> float:
    if not on_gpu:
        return _by_clock(fn, 1)[0]
    return min(_by_events(fn, lambda: None, 3))


def _by_clock(fn: Action, count: int) -> list[float]:
    times = []
    for _ in range(count):
        started = time.perf_counter()
        fn()
        times.append(1e3 * (time.perf_counter() - started))
    return times


def _gpu_sampler(fn: Action, backend: str) -> Callable[[int], list[float]]:
    flush = torch.empty(_FLUSH_BYTES // 8, dtype=torch.int64, device="cuda").bitwise_not_
    if backend == "cudagraph":
        # A capture would disturb other threads. Instead the GPU is held up until the host has queued the whole call.
        head_start = int(2 * statistics.median(_by_clock(fn, 3)) * _CYCLES_PER_MS)
        return partial(_by_events, fn, lambda: (cuda_sleep(head_start), flush()))
    return partial(_by_trace if backend == "cupti" else _by_events, fn, flush)


def _by_events(fn: Action, flush: Action, count: int) -> list[float]:
    pairs: list[Any] = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in pairs:
        flush()
        start.record()
        fn()
        end.record()
    _wait_for_stream()
    with driver.outside_capture():
        return [start.elapsed_time(end) for start, end in pairs]


def _wait_for_stream() -> None:
    """Waiting for the whole device would end another thread's capture."""
    with driver.outside_capture():
        torch.cuda.current_stream().synchronize()


def _by_trace(fn: Action, flush: Action, count: int) -> list[float]:
    """Adds up what ran on the GPU between one flush and the next."""
    _wait_for_stream()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(count):
            flush()
            fn()
        _wait_for_stream()
    events = [event for event in trace.events() or () if event.device_type.name == "CUDA"]
    times: list[float] = []
    for event in sorted(events, key=lambda event: event.time_range.start):
        if "bitwise_not" in event.name:
            times.append(0.0)
        elif times:
            times[-1] += event.time_range.elapsed_us() / 1e3
    # The count is off if CUPTI is not allowed here, or if `fn` runs the very kernel that flushes.
    return times if len(times) == count else _by_events(fn, flush, count)
